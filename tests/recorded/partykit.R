# Responses, and partykit's fitters called with jaxtree's options.

suppressMessages({ library(partykit); library(survival) })
source("tests/recorded/recording.R")

responses <- function(kind, signal, size = function(sizes) sample(sizes, 1)) {
  y <- function() round(signal * runif(1, 0.6, 1.4) + rnorm(length(signal)), 3)
  classes <- function(k, ...) as_factor(bin(y(), k), k, ...)
  switch(kind,
    numeric = list(y = y()),
    binary = list(y = classes(2)),
    nominal = list(y = classes(size(3:7))),
    ordered = list(y = classes(size(3:5), ordered = TRUE)),
    several = { k <- size(2:6); setNames(replicate(k, y(), FALSE), paste0("y", 1:k)) },
    mixed = list(y1 = y(), y2 = classes(3), y3 = classes(4, ordered = TRUE)))
}

fit_ctree <- function(formula, data, options) {
  call <- list(as.formula(formula), data, scores = options$scores)
  for (name in intersect(c("weights", "cluster"), names(options))) call[[name]] <- data[[options[[name]]]]
  options$MIA <- options$mia
  options[c("weights", "cluster", "scores", "mia")] <- NULL
  if (!is.null(options$testtype)) options$testtype <- tools::toTitleCase(options$testtype)
  precise <- mvtnorm::GenzBretz(maxpts = 2e5, abseps = 1e-5)
  call$control <- do.call(ctree_control, c(options, majority = is.null(options$MIA), pargs = list(precise)))
  do.call(ctree, call)
}

fit_mob <- function(fitter, formula, data, options) {
  options$like_r <- NULL
  for (name in intersect(c("weights", "offset", "cluster"), names(options))) options[[name]] <- as.name(options[[name]])
  if (!is.null(options$maxdepth)) options$maxdepth <- options$maxdepth + 1
  if (!is.null(options$prune)) options$prune <- toupper(options$prune)
  if (!is.null(options$family)) {
    options$family <- get(sub("gamma", "Gamma", options$family))(options$link)
    options <- modifyList(options, list(link = NULL, epsilon = 1e-14, maxit = 200))
  }
  suppressWarnings(do.call(fitter, c(list(as.formula(formula), data), options)))
}

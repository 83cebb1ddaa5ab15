# Times one R peer on the case that run.py wrote, and prints the median seconds.
#
#   Rscript peers.R FOLDER party|partykit|ranger|lme4

arguments <- commandArgs(trailingOnly = TRUE)
peer <- arguments[2]
suppressMessages(library(peer, character.only = TRUE))
case <- jsonlite::read_json(file.path(arguments[1], "case.json"), simplifyVector = TRUE)
datasets <- max(case$datasets, 1)

columns <- sapply(case$names, simplify = FALSE, function(name) {
  values <- readBin(file.path(arguments[1], name), "double", datasets * case$rows)
  values[is.nan(values)] <- NA
  labels <- case$levels[[name]]
  if (is.null(labels)) values else factor(values, seq_along(labels) - 1, labels)
})
frames <- lapply(seq_len(datasets), function(i)
  as.data.frame(lapply(columns, `[`, (i - 1) * case$rows + seq_len(case$lengths[i]))))

options <- as.list(case$options)
formula <- as.formula(case$formula)
if (peer == "lme4") {
  fit <- function(data) suppressWarnings(suppressMessages(do.call(case$fitter, c(list(formula, quote(data)), options))))
} else if (peer == "ranger") {
  importance <- if (case$task == "importance") "permutation" else "none"
  threads <- if (datasets > 1) 1 else case$cores
  fit <- function(data) ranger(formula, data, num.threads = threads, importance = importance, verbose = FALSE)
} else if (case$fitter != "ctree") {
  family <- if (!is.null(options$family)) do.call(sub("gamma", "Gamma", options$family), as.list(options$link))
  fit <- function(data) if (is.null(family)) lmtree(formula, data) else glmtree(formula, data, family = family)
  if (case$fitter == "mob") {
    squares <- function(y, x, start = NULL, weights = NULL, offset = NULL, ..., estfun = FALSE, object = FALSE) {
      model <- lm.fit(x, y)
      list(coefficients = model$coefficients, objfun = sum(model$residuals^2) / 2, estfun = if (estfun) model$residuals * x)
    }
    fit <- function(data) mob(formula, data, fit = squares)
  }
  if (case$clusters > 0) {
    # A stand-in for glmertree: trees and mixed models in turn, until the log-likelihood settles.
    formula <- as.formula(sub("| g |", "|", case$formula, fixed = TRUE))
    fit <- function(data) {
      data$effect <- 0
      logliks <- c(-Inf, -Inf)
      repeat {
        grown <- if (is.null(family)) lmtree(formula, data, offset = effect) else glmtree(formula, data, offset = effect, family = family)
        data$leaf <- factor(predict(grown, type = "node"))
        model <- if (nlevels(data$leaf) > 1) y ~ leaf + leaf:w0 + (1 | g) else y ~ w0 + (1 | g)
        mixed <- suppressMessages(if (is.null(family)) lme4::lmer(model, data) else lme4::glmer(model, data, family))
        data$effect <- lme4::ranef(mixed, condVar = FALSE)$g[as.character(data$g), 1]
        logliks <- c(as.numeric(logLik(mixed)), logliks)
        if (any(abs(logliks[1] - logliks[2:3]) < 0.001) || length(logliks) > 100) return(list(grown = grown, mixed = mixed))
      }
    }
  }
} else {
  if (!is.null(options$testtype)) options$testtype <- "MonteCarlo"
  if (peer == "party" && !is.null(options$teststat)) options$teststat <- "max"
  if (case$censored) library(survival)
  names(options) <- sub("^mia$", "MIA", names(options))
  options$cluster <- NULL
  control <- do.call(ctree_control, options)
  fit <- function(data) if (peer == "party") ctree(formula, data, controls = control) else ctree(formula, data, control = control)
  if (case$clusters > 0) fit <- function(data) ctree(formula, data, cluster = g, control = control)
}

if (case$task == "predict") {
  trees <- lapply(frames, fit)
  one <- function(i) predict(trees[[i]], frames[[i]])
  if (case$fitter %in% c("lmertree", "glmertree")) one <- function(i) {
    data <- cbind(frames[[i]], effect = 0)
    data$leaf <- factor(predict(trees[[i]]$grown, data, type = "node"))
    predict(trees[[i]]$mixed, data, type = "response")
  }
} else {
  # Only a number comes back from each worker, so that copying trees between processes is not timed.
  one <- function(i) length(list(fit(frames[[i]])))
}
work <- function() if (datasets > 1) parallel::mclapply(seq_len(datasets), one, mc.cores = case$cores) else one(1)

timed <- function() { start <- Sys.time(); work(); as.numeric(Sys.time() - start, units = "secs") }
if (datasets > 1) invisible(one(1))
seconds <- timed()
# The first run counts as a warm-up, unless it is so long that warming up cannot matter.
if (seconds < 2) {
  seconds <- c()
  while (length(seconds) < 3 || sum(seconds) < 1) seconds <- c(seconds, timed())
}
cat(median(seconds))

# Records partykit's model-based trees on simulated data sets with mixed options.
#
#   Rscript tests/recorded/record_mob.R [cases = 48] [seed = 1] [file = tests/recorded/mob.json.gz]

source("tests/recorded/partykit.R")

models <- list(
  list("lmtree"), list("glmtree", "binomial", "logit"), list("lmtree"), list("glmtree", "poisson", "log"),
  list("lmtree"), list("glmtree", "gamma", "log"), list("glmtree", "gaussian", "identity"),
  list("glmtree", "binomial", "logit"), list("lmtree"), list("glmtree", "binomial", "probit"),
  list("lmtree"), list("glmtree", "gamma", "inverse"))

simulate_case <- function(i) {
  model <- models[[(i - 1) %% length(models) + 1]]
  linear <- length(model) == 1
  n <- if (linear) pick(120, 200, 350) else pick(250, 350)
  like_r <- runif(1) < 0.6
  kinds <- c("normal", "skewed", "count", "constant", "binary", "nominal", "wide", "ordered")
  kinds <- c("normal", sample(kinds, sample(1:3, 1), TRUE, c(2, 2, 2 * like_r, 0.5, 2, 3, 0.5 * linear, 2)))
  z <- setNames(lapply(sample(kinds), predictor, n), paste0("z", seq_along(kinds)))
  # Without like_r the two programs agree where no numeric variable has ties.
  if (!like_r) z <- lapply(z, function(v) if (is.factor(v) || all(v == v[1])) v else v + sample(n) * 1e-7)
  data <- data.frame(z, x = round(rnorm(n), 3), arm = as_factor(sample(2, n, TRUE), 2), e = round(runif(n), 2))
  regressors <- if (linear) pick("1", "x", "arm", "x + arm") else pick("x", "arm")
  slope <- if (regressors == "arm") as.numeric(data$arm) - 1.5 else data$x / 2
  eta <- effect(z[[1]]) + effect(z[[2]]) * slope
  eta <- as.vector(scale(eta))
  data$y <- switch(if (linear) "gaussian" else model[[2]],
    gaussian = round(eta + rnorm(n), 3), binomial = rbinom(n, 1, plogis(0.8 * eta)),
    poisson = rpois(n, exp(1 + eta / 3)), gamma = signif(rgamma(n, 4) * exp(eta / 3), 5))
  options <- list(like_r = like_r)
  if (!linear) options <- c(options, family = model[[2]], link = model[[3]], minsize = pick(40, 60))
  if (like_r && runif(1) < 0.3) data[runif(n) < 0.1, "z1"] <- NA
  if (like_r && runif(1) < 0.3) {
    data$w <- sample(3, n, TRUE)
    options$weights <- "w"
  } else if (runif(1) < 0.25) {
    data$g <- sample(n / 2, n, TRUE)
    options$cluster <- "g"
  }
  if (runif(1) < 0.25 && !identical(options$link, "inverse")) options$offset <- "e"
  if (runif(1) < 0.4) options$alpha <- pick(0.01, 0.3, 0.6)
  if (runif(1) < 0.2) options$bonferroni <- FALSE
  if (linear && runif(1) < 0.3) options$minsize <- pick(15, 35)
  if (runif(1) < 0.3) options$trim <- pick(0.05, 0.23, 45)
  if (runif(1) < 0.3) options$maxdepth <- pick(1, 2)
  if (regressors != "1" && runif(1) < 0.3) options$parm <- pick(1, 2)
  if (runif(1) < 0.3) options[c("prune", "alpha")] <- list(pick("aic", "bic"), 0.7)
  list(fitter = model[[1]], formula = paste("y ~", regressors, "|", paste(names(z), collapse = " + ")),
       data = data, options = options, variables = names(z))
}

fit <- function(case) {
  data <- na.omit(case$data)
  options <- case$options
  # With weights, partykit's Gaussian and gamma likelihoods and its BIC are not those of repeated rows.
  repeated <- !is.null(data$w) && any(c(options$family, options$prune) %in% c("gaussian", "gamma", "bic"))
  if (repeated) data <- data[rep(seq_len(nrow(data)), data$w), ]
  if (repeated) options$weights <- NULL
  list(tree = fit_mob(case$fitter, case$formula, data, options), repeated = repeated)
}

record <- function(i) {
  case <- simulate_case(i)
  fitted <- fit(case)
  tree <- fitted$tree
  if (fitted$repeated) {  # then the rows themselves are repeated in both programs
    case$data <- na.omit(case$data)
    case$data <- case$data[rep(seq_len(nrow(case$data)), case$data$w), names(case$data) != "w"]
    case$options$weights <- NULL
  }
  describe <- function(node) {
    info <- info_node(node)
    split <- split_node(node)
    list(variable = if (!is.null(split)) names(tree$data)[varid_split(split)], coef = I(unname(info$coefficients)),
         statistic = unname(info$test[1, ]), p_value = unname(info$test[2, ]))
  }
  plain <- is.null(case$options$weights) && is.null(case$options$cluster)
  leaves <- nodeids(tree, terminal = TRUE)
  se <- function(node) summary(info_node(node)$object)$coefficients[, 2]
  c(describe_data(case$data), case[c("fitter", "formula", "options")],
    list(nodes = unname(nodeapply(tree, nodeids(tree), describe)), leaf = unname(predict(tree, type = "node")),
         loglik = if (plain) as.numeric(logLik(tree)), se = if (plain) I(unname(unlist(nodeapply(tree, leaves, se))))))
}

record_all(function(i) suppressWarnings(record(i)), "partykit", 48, "tests/recorded/mob.json.gz")

# Draws data sets and options for tree_agreement.py, and records partykit's trees node by node.
#
#   Rscript benchmarks/tree_agreement.R CASES SEED FILE
#
# Every fourth case is a model-based tree. There are few layouts of columns, as jaxtree compiles for each.

source("tests/recorded/partykit.R")

new_rows <- 40  # they follow the training rows, and are only predicted
chance <- function(p) runif(1) < p
draw_rows <- function(weights) sample(c(30, 60, 120, 250, 500, 1000, 2000), 1, prob = weights)
standard <- function(v) if (sd(v) > 0) as.vector(scale(v)) else 0 * v
scalars <- function(k) sample(c("normal", "skewed", "count", "constant", "binary", "ordered"), k, TRUE, c(3, 2, 2, 0.3, 2, 2))

# Each option is set with its chance, to one of the values that follow it.
draw_options <- function(...) {
  offers <- Filter(function(offer) chance(offer[[1]]), list(...))
  lapply(offers, function(offer) do.call(pick, offer[-1]))
}

lose_values <- function(data, names) {
  for (name in names) data[runif(nrow(data)) < runif(1, 0.03, 0.3), name] <- NA
  data
}

ctree_case <- function() {
  options <- draw_options(
    alpha = list(0.4, 0.01, 0.2, 0.5), testtype = list(0.3, "univariate", "teststatistic"),
    teststat = list(0.12, "maximum"), splitstat = list(0.25, "maximum"), minsplit = list(0.3, 10, 45),
    minbucket = list(0.3, 3, 15, 25), minprob = list(0.2, 0.1, 0.3), maxdepth = list(0.3, 1, 2, 3),
    maxsurrogate = list(0.2, 1, 3), mia = list(0.15, TRUE), multiway = list(0.15, TRUE), intersplit = list(0.2, TRUE),
    weights = list(0.25, "w"), cluster = list(0.15, "g"), scores = list(0.08, list(x1 = c(0, 5, 3, 12))))
  if (!is.null(options$multiway)) options$maxsurrogate <- NULL
  if (is.null(options$maxdepth) && any(c("teststatistic", "maximum") %in% options[c("testtype", "teststat")])) options$maxdepth <- 3
  n <- draw_rows(c(2, 3, 4, 4, 2, 1, 0.7)) + new_rows
  x <- lapply(c("normal", scalars(3), "nominal", if (is.null(options$teststat) && chance(0.5)) "wide"), predictor, n)
  x <- setNames(x, paste0("x", seq_along(x)))
  x[c(1, 2)] <- x[c(2, 1)]
  if (!is.null(options$scores)) x$x1 <- as_factor(sample(4, n, TRUE), 4, ordered = TRUE)
  if (chance(0.4)) x$x3 <- round(x$x2 * pick(-2, 1) + rnorm(n), pick(0, 2))
  if (!is.null(x$x6) && chance(0.08)) x$x6 <- as_factor(sample(18, n, TRUE), 18)
  signal <- effect(x$x2) + effect(x[[sample(length(x), 1)]]) * pick(1, effect(x$x1)) + effect(x[[length(x)]]) * pick(0, 1)
  kind <- pick("numeric", "counts", "censored", "binary", "nominal", "ordered", "several", "mixed")
  y <- switch(kind,
    counts = list(y = rpois(n, exp(standard(signal) / 2))),
    censored = list(y = ceiling(rexp(n, exp(standard(signal))) * pick(8, 1000)), event = rbinom(n, 1, pick(0.4, 0.8))),
    responses(kind, signal, size = function(sizes) 3))
  if (kind == "ordered" && !is.null(options$scores)) options$scores$y <- c(1, 2, 7)
  data <- data.frame(y, x)
  # partykit fails on most missing values with multiway, and with MIA on those of a factor.
  if (chance(if (!is.null(options$multiway)) 0.1 else if (any(c("mia", "maxsurrogate") %in% names(options))) 0.9 else 0.3)) {
    eligible <- if (is.null(options$mia) || chance(0.1)) names(x) else names(Filter(is.numeric, x))
    data <- lose_values(data, eligible[runif(length(eligible)) < 0.7])
  }
  if (!is.null(options$weights)) data$w <- sample(pick(0:4, 1:2), n, TRUE)
  if (!is.null(options$cluster)) data$g <- as_factor(sample(k <- pick(2, 3, 6), n, TRUE), k)
  left <- if (kind == "censored") "Surv(y, event)" else paste(names(y), collapse = " + ")
  list(fitter = "ctree", formula = paste(left, "~", paste(names(x), collapse = " + ")), data = data,
       options = options, response = kind, variables = names(x))
}

mob_case <- function() {
  model <- if (chance(0.45)) NULL else pick(
    c("binomial", "logit"), c("binomial", "logit"), c("binomial", "probit"), c("poisson", "log"), c("poisson", "log"),
    c("gaussian", "identity"), c("gamma", "log"), c("gamma", "inverse"))
  linear <- is.null(model)
  regressors <- if (linear) pick("1", "x", "arm", "x + arm") else pick("x", "arm")
  options <- c(like_r = TRUE, family = as.list(model[1]), link = as.list(model[2]), draw_options(
    alpha = list(0.4, 0.01, 0.3, 0.6), bonferroni = list(0.2, FALSE), minsize = list(0.4, 12, 35, 60),
    trim = list(0.3, 0.05, 0.23, 45), maxdepth = list(0.3, 1, 2), parm = list(0.3 * (regressors != "1"), 1, 2),
    prune = list(0.25, "aic", "bic"), weights = list(0.25, "w"), cluster = list(0.2, "g"),
    offset = list(0.25 * !identical(model[2], "inverse"), "e")))
  n <- draw_rows(if (linear) c(1, 2, 4, 4, 2, 1, 1) else c(0.5, 2, 5, 5, 1.5, 0.4, 0.3)) + new_rows
  z <- setNames(lapply(sample(c("normal", scalars(2), "nominal")), predictor, n), paste0("z", 1:4))
  if (linear && chance(0.1)) z$z4 <- as_factor(sample(9, n, TRUE), 9)
  # partykit fits two models for every cut.
  if (n > 500) z <- lapply(z, function(v) if (is.factor(v)) v else round(signif(v, 2), 1))
  data <- data.frame(z, x = round(rnorm(n), 3), arm = as_factor(sample(2, n, TRUE), 2), e = round(runif(n), 2))
  eta <- effect(z$z1) + effect(z$z2) * if (regressors == "arm") as.numeric(data$arm) - 1.5 else data$x / 2
  eta <- (eta - mean(eta)) / max(sd(eta), 0.1)
  data$y <- switch(c(model, "gaussian")[1],
    gaussian = round(eta + rnorm(n), 3), binomial = rbinom(n, 1, plogis(1.2 * eta)),
    poisson = rpois(n, exp(1 + eta / 2)), gamma = signif(rgamma(n, 4) * exp(eta / 2), 5))
  if (chance(0.25)) data <- lose_values(data, "z1")
  if (!is.null(options$weights)) data$w <- sample(3, n, TRUE)
  if (!is.null(options$cluster)) data$g <- sample(n / pick(2, 5), n, TRUE)
  list(fitter = if (linear) "lmtree" else "glmtree", formula = paste("y ~", regressors, "|", paste(names(z), collapse = " + ")),
       data = data, options = options, response = c(model, "gaussian")[1], variables = names(z))
}

describe_split <- function(split, tree) if (!is.null(split)) list(
  variable = names(tree$data)[varid_split(split)], breaks = as.list(breaks_split(split)), index = as.list(index_split(split)),
  levels = as.list(levels(tree$data[[varid_split(split)]])))

describe_node <- function(node, tree, case) {
  info <- info_node(node)
  tests <- if (case$fitter == "ctree") info$criterion else info$test
  column <- function(row) if (!is.null(tests)) unname(tests[row, ][match(case$variables, colnames(tests))])
  list(children = lapply(unname(kids_node(node)), id_node), split = describe_split(split_node(node), tree),
       surrogates = lapply(unname(surrogates_node(node)), describe_split, tree),
       statistic = column("statistic"), p_value = column("p.value"), coef = as.list(unname(info$coefficients)))
}

# The tree of the training `rows`, with the leaf and prediction of every row. Or partykit's error.
describe_tree <- function(case, rows, options) tryCatch({
  data <- case$data
  ctree <- case$fitter == "ctree"
  tree <- if (ctree) fit_ctree(case$formula, data[rows, ], options) else fit_mob(case$fitter, case$formula, na.omit(data[rows, ]), options)
  # A level that the tree has not seen becomes a missing value, as it does in jaxtree.
  for (name in intersect(case$variables, names(Filter(is.factor, tree$data))))
    data[[name]] <- factor(data[[name]], levels(tree$data[[name]]))
  seed <- sample(1e6, 1)
  predicted <- function(type) { set.seed(seed); predict(tree, data, type = type) }  # the same random routes each time
  prediction <- unname(data.matrix(as.data.frame(predicted(if (is.factor(data[["y"]])) "prob" else "response"))))
  list(nodes = unname(nodeapply(tree, nodeids(tree), function(node) describe_node(node, tree, case))),
       leaf = unname(predicted("node")), prediction = replace(prediction, is.infinite(prediction), NA))
}, error = function(e) list(error = conditionMessage(e)))

record <- function(i) {
  set.seed(as.integer(commandArgs(trailingOnly = TRUE)[2]) * 1e5 + i)
  case <- if (i %% 4) ctree_case() else mob_case()
  rows <- seq_len(nrow(case$data) - new_rows)
  trees <- list(tree = describe_tree(case, rows, case$options))
  if (!is.null(case$options$weights))
    trees$repeated <- describe_tree(case, rep(rows, case$data$w[rows]), modifyList(case$options, list(weights = NULL)))
  c(describe_data(case$data), case[names(case) != "data"], trees, number = i, rows = length(rows))
}

record_all(function(i) suppressWarnings(record(i)), "partykit", 1200, "")

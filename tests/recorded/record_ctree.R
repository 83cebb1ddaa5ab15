# Records partykit's trees on simulated data sets with mixed options.
#
#   Rscript tests/recorded/record_ctree.R [cases = 72] [seed = 1] [file = tests/recorded/ctree.json.gz]

source("tests/recorded/partykit.R")

simulate_case <- function(i) {
  n <- pick(60, 120, 200, 350)
  kinds <- c("normal", "skewed", "count", "constant", "binary", "nominal", "wide", "ordered")
  kinds <- c("normal", sample(kinds, sample(1:5, 1), TRUE, c(2, 2, 2, 0.5, 2, 3, 1, 2)))
  x <- setNames(lapply(sample(kinds), predictor, n), paste0("x", seq_along(kinds)))
  signal <- effect(x[[1]]) + effect(x[[2]]) * pick(1, effect(x[[length(x)]]))
  y <- responses(c("numeric", "binary", "nominal", "ordered", "several", "mixed")[i %% 6 + 1], signal)
  data <- data.frame(y, x)
  options <- setNames(list(), character())
  if (runif(1) < 0.35) for (name in sample(names(x), 2)) data[runif(n) < runif(1, 0.05, 0.3), name] <- NA
  if (runif(1) < 0.3) {
    data$w <- sample(0:4, n, TRUE)
    options$weights <- "w"
  }
  if (runif(1) < 0.4) options$alpha <- pick(0.01, 0.2, 0.5)
  if (runif(1) < 0.3) options$testtype <- pick("univariate", "teststatistic")
  if (runif(1) < 0.3) options$minsplit <- pick(10, 45)
  if (runif(1) < 0.3) options$minbucket <- pick(3, 15, 25)
  if (runif(1) < 0.2) options$minprob <- pick(0.1, 0.3)
  if (runif(1) < 0.3 || identical(options$testtype, "teststatistic")) options$maxdepth <- pick(2, 3)
  if (runif(1) < 0.25) options$splitstat <- "maximum"
  if (runif(1) < 0.2) options$teststat <- "maximum"
  list(formula = paste(paste(names(y), collapse = " + "), "~", paste(names(x), collapse = " + ")),
       data = data, options = options, predictors = names(x))
}

fit <- function(case) {
  data <- case$data
  options <- case$options
  # In two places partykit does not treat weights as repeated rows, which jaxtree does: missing values
  # follow the child with more rows, and a level seen only with weight 0 takes up a score.
  idle_level <- function(f) is.ordered(f) && !all(f %in% f[data$w > 0])
  repeated <- !is.null(options$weights) && (anyNA(data) || any(sapply(data, idle_level)))
  rows <- rep(seq_len(nrow(data)), if (repeated) data$w else 1)
  if (repeated) options$weights <- NULL
  list(tree = fit_ctree(case$formula, data[rows, ], options),
       rows = match(which(if (is.null(data$w)) rows > 0 else data$w > 0), rows))
}

describe <- function(node, tree, case) {
  tests <- info_node(node)$criterion
  split <- split_node(node)
  column <- function(row) if (!is.null(tests)) unname(tests[row, ][match(case$predictors, colnames(tests))])
  list(variable = if (!is.null(split)) names(tree$data)[varid_split(split)],
       statistic = column("statistic"), p_value = column("p.value"))
}

# Leaves and predictions are those of the rows with a positive weight.
record <- function(i) {
  case <- simulate_case(i)
  fitted <- fit(case)
  tree <- fitted$tree
  predicted <- function(type) unname(as.matrix(predict(tree, type = type))[fitted$rows, ])
  single <- "y" %in% names(case$data)
  results <- list(formula = case$formula, options = case$options,
       nodes = unname(nodeapply(tree, nodeids(tree), function(node) describe(node, tree, case))),
       leaf = predicted("node"),
       prediction = if (single) predicted(if (is.factor(case$data$y)) "prob" else "response"))
  c(describe_data(case$data), results)
}

record_all(record, "partykit", 72, "tests/recorded/ctree.json.gz")

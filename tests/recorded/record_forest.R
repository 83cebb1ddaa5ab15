# Records partykit's forests, with given subsamples and every variable tried in every node.
#
#   Rscript tests/recorded/record_forest.R [cases = 12] [seed = 1] [file = tests/recorded/forest.json.gz]

suppressMessages({ library(partykit); library(survival) })
source("tests/recorded/recording.R")

TREES <- 6
# All cases have the same kinds of predictors, so that jaxtree compiles little.
KINDS <- list(
  list(response = "y"),
  list(response = "y", bootstrap = TRUE),
  list(response = "c"),
  list(response = "y", options = list(minbucket = 3, minsplit = 12, maxdepth = 5)),
  list(response = "Surv(time, event)"),
  list(response = "y", missing = TRUE))

simulate_data <- function(n, missing) {
  x <- data.frame(x = predictor("normal", n), z = predictor("skewed", n),
                  f = as_factor(sample(5, n, TRUE), 5), o = as_factor(sample(4, n, TRUE), 4, ordered = TRUE))
  signal <- Reduce(`+`, lapply(x, effect))
  if (missing) for (name in c("x", "z")) x[runif(n) < 0.1, name] <- NA
  data.frame(x, y = round(signal + rnorm(n), 4), c = as_factor(bin(signal + rnorm(n), 3), 3),
             time = round(rexp(n, exp((signal - mean(signal)) / 2)), 3) + 0.001, event = rbinom(n, 1, 0.75))
}

describe_tree <- function(tree, leaf, counts) {
  variable <- function(node) if (!is.terminal(node)) names(tree$data)[varid_split(split_node(node))] else NA
  size <- function(id) sum(counts[leaf %in% nodeids(tree, id, terminal = TRUE)])
  list(variable = I(unname(unlist(nodeapply(tree, nodeids(tree), variable)))),
       n = I(sapply(nodeids(tree), size)), leaf = leaf)
}

record <- function(i) {
  kind <- KINDS[[(i - 1) %% length(KINDS) + 1]]
  n <- 200
  data <- simulate_data(n, isTRUE(kind$missing))
  bootstrap <- isTRUE(kind$bootstrap)
  counts <- replicate(TREES, tabulate(sample(n, if (bootstrap) n else 0.632 * n, bootstrap), n))
  # Where a node lacks a level, partykit sends it to the child with more distinct rows, not more cases.
  formula <- paste(kind$response, "~", if (bootstrap) "x + z + o" else "x + z + f + o")
  defaults <- list(teststat = "quad", testtype = "Univariate", mincriterion = 0, majority = TRUE)
  forest <- cforest(as.formula(formula), data, weights = counts, ntree = TREES, mtry = Inf,
                    control = do.call(ctree_control, c(defaults, kind$options)))
  leaves <- predict(forest, data, type = "node")
  type <- if (kind$response == "c") "prob" else "response"
  weights <- predict(forest, data, type = "weights") / TREES
  out_of_bag <- which(rowSums(counts == 0) > 0)
  results <- list(
    formula = formula, options = as.list(kind$options), subsamples = t(counts),
    trees = lapply(seq_len(TREES), function(b) describe_tree(gettree(forest, b), leaves[[b]], counts[, b])),
    type = type, prediction = unname(as.matrix(predict(forest, data, type = type))),
    oob_rows = out_of_bag - 1,
    oob_prediction = if (!startsWith(kind$response, "Surv"))
      unname(as.matrix(predict(forest, OOB = TRUE, type = type))[out_of_bag, , drop = FALSE]),
    weights = unname(t(weights[, 1:5])))
  c(describe_data(data), results)
}

record_all(record, "partykit", 12, "tests/recorded/forest.json.gz")

# For shapes.R. Times the steps of discover_confirm: imputing, growing and confirming.

suppressMessages({ library(mice); library(partykit) })
M <- case$m

# The ids of the inner nodes in whose subtree some split passes.
supported <- function(tree, inner, passes)
  Filter(function(id) any(passes[inner %in% nodeids(tree, from = id)]), inner)
inner_nodes <- function(tree) setdiff(nodeids(tree), nodeids(tree, terminal = TRUE))
keep_supported <- function(tree, passes) {
  inner <- inner_nodes(tree)
  failed <- setdiff(inner, supported(tree, inner, passes))
  if (length(failed)) nodeprune(tree, failed) else tree
}

grow <- function(stack) {
  control <- ctree_control(testtype = "Univariate", minsplit = 20 * M, minbucket = 7 * M)
  tree <- ctree(reformulate(setdiff(case$names, "y"), "y"), stack, control = control)
  keep_supported(tree, unlist(nodeapply(tree, inner_nodes(tree), function(node) {
    statistics <- na.omit(info_node(node)$criterion["statistic", ])
    pchisq(max(statistics) / M, 1)^length(statistics) > 0.95
  })))
}

confirm <- function(tree, held_out) {
  held_out$leaf <- predict(tree, held_out, type = "node")
  if (length(unique(held_out$leaf)) == 1) return(tree)
  model <- if (is.factor(held_out$y)) function(...) nnet::multinom(..., trace = FALSE, Hess = TRUE) else lm
  fit_all <- function(formula, rows) as.mira(lapply(split(rows, rows$.imp), function(d) model(formula, d)))
  # A small leaf can lack rows, and D1 takes no multinomial model.
  try(D1(fit_all(y ~ factor(leaf), held_out), fit_all(y ~ 1, held_out)), silent = TRUE)
  p <- sapply(inner_nodes(tree), function(id) {
    rows <- held_out[held_out$leaf %in% nodeids(tree, from = id), ]
    rows$right <- !rows$leaf %in% nodeids(tree, from = id + 1)
    tryCatch(summary(pool(fit_all(y ~ right, rows)), conf.int = TRUE)$p.value[2], error = function(e) NA)
  })
  keep_supported(tree, (p.adjust(p, "holm") < 0.05) %in% TRUE)
}

step_times(function(data) {
  set.seed(1)
  half <- sample(nrow(data), nrow(data) / 2)
  imputing <- seconds({ discover <- impute(data[half, ]); held_out <- impute(data[-half, ]) })
  imputing <- imputing + 2 * other_sweeps(data[half, ], imputing / 2)
  imputing <- imputing + seconds({ stack <- complete(discover, "long"); held_out <- complete(held_out, "long") })
  if (any(sapply(data, nlevels) > 30)) return(c(imputing, NA, NA))  # partykit refuses such a predictor
  c(imputing, seconds(tree <- grow(stack)), seconds(confirm(tree, held_out)))
})

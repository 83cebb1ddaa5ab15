# Records partykit's trees with surrogates, MIA, censored responses, clusters, multiway splits, intersplit
# and scores. All cases have the same kinds of columns, so that the tests compile little.
#
#   Rscript tests/recorded/record_ctree_options.R [cases = 42] [seed = 1] [file = tests/recorded/ctree_options.json.gz]

source("tests/recorded/partykit.R")

topics <- c("maxsurrogate", "mia", "survival", "cluster", "multiway", "intersplit", "scores")

simulate_case <- function(topic, round) {
  n <- pick(150, 250)
  z <- rnorm(n)
  near <- function() pick(1, -1) * z + rnorm(n)
  k <- sample(4:7, 1)
  x <- data.frame(x1 = round(near(), 3), x2 = round(near() * 2), x3 = as_factor(bin(near(), 2), 2),
                  x4 = as_factor(bin(near(), 4), 4, ordered = TRUE),
                  x5 = as_factor(sample(k)[bin(near(), k)], k))
  signal <- effect(x$x1) + effect(x[[sample(2:4, 1)]]) + effect(x$x5)
  options <- list(alpha = pick(0.05, 0.3), maxdepth = 3)
  y <- round(signal + rnorm(n), 3)
  if (topic == "scores" || (topic == "cluster" && round %% 2 == 0)) y <- as_factor(bin(y, 3), 3, ordered = topic == "scores")
  data <- data.frame(y, x)
  left <- "y"
  # partykit fails on multiway splits with missing values, and on MIA with a factor.
  for (name in switch(topic, multiway = NULL, mia = c("x1", "x2"), names(x))) {
    lost <- runif(n) < runif(1, 0.05, 0.25)
    data[lost, name] <- NA
    if (topic == "mia") data$y <- data$y + lost * pick(-4, -1, 1, 4)
  }
  switch(topic,
    maxsurrogate = { options$maxsurrogate <- 3; options$intersplit <- round %% 3 == 0 },
    survival = {
      data$y <- ceiling(rexp(n, exp(signal - mean(signal))) * pick(8, 1000))
      data$event <- rbinom(n, 1, pick(0.4, 0.8))
      left <- "Surv(y, event)"
    },
    cluster = {
      data$g <- as_factor(sample(k <- pick(3, 6), n, TRUE), k)
      if (is.numeric(y)) data$y <- data$y + round(rnorm(k), 2)[data$g]
      options$cluster <- "g"
      if (round %% 4 == 0) options$splitstat <- "maximum"
    },
    scores = options$scores <- list(x4 = c(0, 5, 3, 12), y = c(1, 2, 7)),
    options[[topic]] <- TRUE)
  if (topic == "multiway") options$minbucket <- pick(7, 15)
  list(topic = topic, formula = paste(left, "~", paste(names(x), collapse = " + ")), data = data, options = options)
}

describe <- function(node, tree) {
  tests <- info_node(node)$criterion
  variable <- function(split) names(tree$data)[varid_split(split)]
  column <- function(row) if (!is.null(tests)) unname(tests[row, ][match(paste0("x", 1:5), colnames(tests))])
  split <- split_node(node)
  list(variable = if (!is.null(split)) variable(split),
       cut = if (!is.null(split) && is.numeric(tree$data[[variable(split)]])) breaks_split(split),
       surrogates = lapply(surrogates_node(node), variable),
       statistic = column("statistic"), p_value = column("p.value"))
}

# partykit goes wrong in two places: its statistics change with the origin of the variables if a cluster has
# one row in a node, and now and then a surrogate sends every row the same way.
is_sound <- function(tree, case) all(unlist(nodeapply(tree, nodeids(tree), function(node) {
  rows <- case$data[predict(tree, type = "node") %in% nodeids(node), ]
  lonely <- function(x) any(table(rows$g[!is.na(x)]) == 1)
  one_sided <- function(split) length(table(kidids_split(split, rows[!is.na(rows[[varid_split(split_node(node))]]), ]))) < 2
  !(case$topic == "cluster" && !is.null(info_node(node)$criterion) && any(sapply(rows, lonely))) &&
    !any(unlist(lapply(surrogates_node(node), one_sided)))
})))

record <- function(i) {
  case <- simulate_case(topics[(i - 1) %% length(topics) + 1], (i - 1) %/% length(topics) + 1)
  # Data sets on which partykit fails, as it can with MIA and multiway, or goes wrong are drawn again.
  tree <- tryCatch(fit_ctree(case$formula, case$data, case$options),
                   error = function(e) { message(case$topic, ": ", conditionMessage(e)); NULL })
  if (is.null(tree) || !is_sound(tree, case)) return(record(i))
  predicted <- function(type, ...) unname(as.matrix(predict(tree, type = type, ...))[, ])
  number <- !is.factor(case$data$y) && case$topic != "survival"
  prediction <- predicted(if (is.factor(case$data$y)) "prob" else "response")
  c(describe_data(case$data), case[c("topic", "formula", "options")],
    list(nodes = unname(nodeapply(tree, nodeids(tree), function(node) describe(node, tree))),
         leaf = predicted("node"), prediction = replace(prediction, is.infinite(prediction), NA),
         quantiles = if (number) predicted("quantile", at = c(0.1, 0.5, 0.75))[1:20, ]))
}

record_all(record, "partykit", 42, "tests/recorded/ctree_options.json.gz")

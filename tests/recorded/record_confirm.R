# Records the tests of a fixed tree on fixed imputations: fits from stats, MASS and nnet, cluster-robust
# variances from sandwich, and pooling by mice and mitml.
#
#   Rscript tests/recorded/record_confirm.R [cases = 1] [seed = 1] [file = tests/recorded/confirm.json.gz]
#
# The tree splits at a > 0, and on the right again at b > 0.

suppressMessages({ library(mice); library(MASS); library(nnet); library(sandwich) })
source("tests/recorded/recording.R")

M <- 5
OUTCOMES <- c("number", "event", "grade", "kind")

simulate_data <- function(n = 330, clusters = 24) {
  g <- sample(clusters, n, TRUE, prob = runif(clusters, 0.4, 1))
  d <- data.frame(g = g, s = sample(4, n, TRUE), a = round(rnorm(n) + 0.4 + 0.5 * rnorm(clusters)[g], 2), b = round(rnorm(n), 2))
  eta <- 0.7 * (d$a > 0) + 0.5 * (d$a > 0) * (d$b > 0) + 0.5 * rnorm(clusters)[g] + 0.2 * d$s - 1
  d$number <- round(eta + rnorm(n), 3)
  d$event <- factor(eta + rlogis(n) > 0, labels = c("no", "yes"))
  d$grade <- cut(eta + rlogis(n), c(-Inf, -1, 0.2, 1.2, Inf), c("none", "mild", "bad", "worst"), ordered_result = TRUE)
  d$kind <- factor(max.col(cbind(0, eta, -eta / 2) - log(-log(matrix(runif(3 * n), n)))), labels = c("u", "v", "w"))
  for (name in c("a", "b", "grade")) d[runif(n) < 0.15, name] <- NA
  d
}

# nnet gives sandwich no scores, so they are spelled out.
estfun.multinom <- function(x, ...) {
  design <- model.matrix(x$terms, x$model)
  do.call(cbind, lapply(2:ncol(x$residuals), function(level) x$residuals[, level] * design))
}
bread.multinom <- function(x, ...) vcov(x) * nrow(x$residuals)

# The group's coefficients, their covariance, and the complete-data degrees of freedom.
fit_one <- function(d, outcome, design) {
  formula <- reformulate(c("group", if (!is.null(design$fixed)) sprintf("factor(%s)", design$fixed)), outcome)
  fit <- switch(outcome,
    number = lm(formula, d),
    event = glm(formula, binomial, d, control = list(epsilon = 1e-14, maxit = 100)),
    grade = polr(formula, d, Hess = TRUE, control = list(reltol = 1e-15, maxit = 5000)),
    kind = multinom(formula, d, Hess = TRUE, model = TRUE, trace = FALSE, reltol = 1e-15, maxit = 5000))
  covariance <- vcov(fit)
  estimates <- if (outcome == "kind") c(t(coef(fit))) else c(coef(fit), fit$zeta)
  wanted <- grep("group", rownames(covariance))
  df <- nrow(d) - length(estimates)
  if (!is.null(design$cluster)) {
    covariance <- vcovCL(fit, cluster = factor(d[[design$cluster]]), type = "HC1")
    df <- length(unique(d[[design$cluster]])) - 1
  }
  list(estimates = unname(estimates[wanted]), covariance = unname(covariance[wanted, wanted, drop = FALSE]), df = df)
}

pool_all <- function(frames, outcome, design) {
  fits <- lapply(frames, fit_one, outcome, design)
  k <- length(fits[[1]]$estimates)
  estimates <- matrix(sapply(fits, `[[`, "estimates"), k, dimnames = list(paste0("b", 1:k), NULL))
  covariances <- array(sapply(fits, `[[`, "covariance"), c(k, k, M), list(rownames(estimates), rownames(estimates), NULL))
  df <- mean(sapply(fits, `[[`, "df"))
  largest <- which.max(abs(rowMeans(estimates)))
  one <- pool.scalar(estimates[largest, ], covariances[largest, largest, ], n = df + 1, k = 1)
  result <- list(contrast = one$qbar, se = sqrt(one$t), df = one$df, upper = one$qbar + qt(0.975, one$df) * sqrt(one$t),
                 p = 2 * pt(-abs(one$qbar) / sqrt(one$t), one$df))
  if (k == 1) return(result)
  test <- mitml::testConstraints(qhat = estimates, uhat = covariances, constraints = rownames(estimates), method = "D1", df.com = df)$test
  modifyList(result, list(F = test[1], df1 = test[2], df2 = test[3], p = test[4], riv = test[5]))
}

record_case <- function(i) {
  data <- simulate_data()
  frames <- unclass(complete(mice(data, m = M, printFlag = FALSE), "all"))
  grouped <- function(rows, group) lapply(frames, function(d) { d <- d[rows(d), ]; d$group <- factor(group(d)); d })
  everyone <- function(d) TRUE
  comparisons <- list(omnibus = grouped(everyone, function(d) (d$a > 0) * (1 + (d$b > 0))),
                      first = grouped(everyone, function(d) d$a > 0),
                      second = grouped(function(d) d$a > 0, function(d) d$b > 0))
  designs <- list(plain = setNames(list(), character()), cluster = list(cluster = "g"), fixed = list(fixed = "s"),
                  crossed = list(cluster = "g", fixed = "s"))
  results <- lapply(designs, function(design) list(
    options = design,
    tests = sapply(OUTCOMES, simplify = FALSE, function(outcome) lapply(comparisons, pool_all, outcome, design))))
  c(describe_data(do.call(rbind, frames)), list(m = M, designs = results))
}

record_all(record_case, "mice", 1, "tests/recorded/confirm.json.gz")

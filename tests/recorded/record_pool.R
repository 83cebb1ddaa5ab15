# Records mice's imputations of simulated data, and its pooled tables and D1 tests of lm, glm and lmer fits.
#
#   Rscript tests/recorded/record_pool.R [cases = 12] [seed = 1] [file = tests/recorded/pool.json.gz]

suppressMessages({ library(mice); library(lme4) })
source("tests/recorded/recording.R")

record <- function(i) {
  fitter <- c("lm", "glm", "lm", "lmer")[(i - 1) %% 4 + 1]
  n <- if (fitter == "lm") pick(24, 40, 90) else 120
  m <- pick(4, 5, 8)
  d <- data.frame(x = round(rnorm(n), 2), z = round(rnorm(n), 2), f = factor(sample(rep_len(c("p", "q", "r"), n))),
                  g = rep_len(1:12, n))
  eta <- 0.6 * d$x + 0.4 * (d$f == "q") + (fitter == "lmer") * rnorm(12)[d$g]
  d$y <- if (fitter == "glm") as.numeric(eta > rlogis(n)) else round(eta + rnorm(n), 2)
  for (name in c("x", "f")) d[[name]][sample(n, n * pick(0.1, 0.25))] <- NA
  frames <- complete(mice(d, m = m, method = "pmm", printFlag = FALSE), "all")
  random <- if (fitter == "lmer") " + (1 | g)" else ""
  fit <- function(terms) lapply(frames, function(data) {
    formula <- as.formula(paste0("y ~ ", terms, random))
    switch(fitter, lm = lm(formula, data), lmer = lmer(formula, data),
           glm = glm(formula, binomial, data, control = list(epsilon = 1e-14)))
  })
  fits <- fit("x + z + f")
  if (fitter == "lmer") {
    # mice needs broom.mixed to read these fits, so they go through its function for one estimate.
    dfcom <- pick(11, 50, Inf)
    rows <- lapply(1:5, function(j) pool.scalar(sapply(fits, function(f) fixef(f)[j]), sapply(fits, function(f) vcov(f)[j, j]),
                                                n = dfcom + 1, k = 1))
    part <- function(name) sapply(rows, `[[`, name)
    table <- list(estimate = part("qbar"), se = sqrt(part("t")), df = part("df"), riv = part("r"), fmi = part("fmi"))
    extra <- list(dfcom = as.character(dfcom))
  } else {
    pooled <- pool(fits)
    shown <- summary(pooled, conf.int = TRUE)
    table <- list(estimate = shown$estimate, se = shown$std.error, df = shown$df, p_value = shown$p.value,
                  riv = pooled$pooled$riv, fmi = pooled$pooled$fmi, lower = shown$`2.5 %`, upper = shown$`97.5 %`)
    test <- function(tested, rest, dfcom = NULL)
      list(terms = I(tested), dfcom = if (!is.null(dfcom)) as.character(dfcom),
           result = as.numeric(D1(as.mira(fits), as.mira(fit(rest)), dfcom = dfcom)$result))
    extra <- list(tests = list(test("f", "x + z"), test(c("x", "z", "f"), "1"), test("x", "z + f"),
                               test("f", "x + z", 1e12)))
  }
  c(list(fitter = fitter, formula = paste0("y ~ x + z + f", random), table = table,
         imputations = unname(lapply(frames, describe_data))), extra)
}

record_all(record, "mice", 12, "tests/recorded/pool.json.gz")

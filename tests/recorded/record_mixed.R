# Records lme4's fits (with lmerTest's Satterthwaite tests) on simulated designs: unbalanced, with clusters
# of one, variances near or at zero, and badly scaled predictors.
#
#   Rscript tests/recorded/record_mixed.R [cases = 36] [seed = 1] [file = tests/recorded/mixed.json.gz]

suppressMessages(library(lmerTest))
source("tests/recorded/recording.R")

LINEAR <- c("x + (1 | g)", "x * f + (x | g)", "x + o + (x || g)", "x + z + (1 | s/g)", "x + f + (1 | g) + (1 | h)",
            "x + z + (x + z | g)", "0 + f + x:f + (x | g) + (1 | h)", "I(x^2) + x + (1 | g) + (x | s)",
            "x + (1 | g) + (1 | h) + (1 | s)", "b + x + (b | g) + (b | h)", "x + (1 | g:b) + (1 | g) + (1 | s)", "z + (0 + z | g)")
GENERALISED <- c("x + (1 | g)", "x + f + (1 | g)", "z + (z | g)", "x + (1 | g) + (1 | h)", "b + (1 | s/g)", "z + (1 | g)")

simulate_case <- function(i) {
  linear <- i %% 3 != 0
  terms <- if (linear) LINEAR[(i - 1 - (i - 1) %/% 3) %% 12 + 1] else GENERALISED[(i %/% 3) %% 6 + 1]
  clusters <- pick(8, 16, 40)
  sizes <- pick(rep(8, clusters), 1 + rpois(clusters, 7), pmax(1, round(rexp(clusters, 0.08))), rep(c(1, 15), clusters / 2))
  g <- rep(seq_len(clusters), sizes)
  n <- length(g)
  d <- data.frame(g = g, s = (g - 1) %/% pick(2, 3), h = sample(pick(4, 7, n %/% 5), n, TRUE), x = round(rnorm(n), 3),
                  z = round(rnorm(n), 3), b = runif(n) < 0.5, f = factor(sample(c("p", "q", "r"), n, TRUE)),
                  o = ordered(sample(c("k", "l", "m", "n"), n, TRUE)))
  effect <- function(codes) rnorm(max(codes) + 1, sd = if (linear) pick(0, 0.05, 0.5, 1, 10) else pick(0, 0.3, 0.6))[codes + 1]
  eta <- 0.4 * d$x + 0.3 * (d$f == "q") + effect(d$g)
  if (grepl("[xz] \\|", terms)) eta <- eta + effect(d$g) * d$x + effect(d$g) * d$z / 2
  if (grepl("h)", terms, fixed = TRUE)) eta <- eta + effect(d$h)
  if (grepl("s[/)]", terms)) eta <- eta + effect(d$s)
  options <- setNames(list(), character())
  response <- "y"
  if (runif(1) < 0.2) {
    d$e <- round(runif(n, -0.5, 0.5), 2)
    options$offset <- "e"
    eta <- eta + d$e
  }
  if (linear) {
    d$y <- signif((eta + rnorm(n)) * pick(1, 1, 1e-3, 1e4) + pick(0, 0, 20), 8)
    options$reml <- runif(1) < 0.7
    if (runif(1) < 0.25) { d$w <- round(rexp(n) + 0.1, 2); options$weights <- "w" }
    d$x <- pick(d$x, d$x, d$x * 1e4, d$x * 1e-4, d$x + 50)
  } else {
    options$family <- pick("binomial", "binomial", "poisson")
    if (options$family == "poisson") {
      options$link <- pick("log", "log", "sqrt")
      d$y <- rpois(n, if (options$link == "log") exp(eta) else (eta + 5)^2)
    } else {
      options$link <- pick("logit", "logit", "probit", "cloglog", "cauchit")
      trials <- pick(rep(1, n), sample(1:9, n, TRUE))
      d$y <- rbinom(n, trials, binomial(options$link)$linkinv(eta))
      if (any(trials > 1)) {
        d$n <- trials
        if (runif(1) < 0.5) response <- "cbind(y, n - y)" else { d$y <- d$y / trials; options$weights <- "n" }
      }
    }
    if (grepl("^[^|]*\\(1 \\| g\\)$", terms)) options$nagq <- pick(1, 7)
  }
  if (runif(1) < 0.2) d$x[sample(n, 3)] <- NA
  formula <- paste(response, "~", terms)
  list(formula = formula, data = d[c(all.vars(as.formula(formula)), options$weights, options$offset)], options = options)
}

fit <- function(case) {
  options <- case$options
  data <- case$data
  for (name in intersect(c("g", "h", "s"), names(data))) data[[name]] <- factor(data[[name]])
  call <- list(as.formula(case$formula), data)
  for (name in intersect(c("weights", "offset"), names(options))) call[[name]] <- data[[options[[name]]]]
  if (is.null(options$family)) {
    control <- lmerControl(optCtrl = list(xtol_abs = 1e-10, ftol_abs = 1e-12))
    return(do.call(lmer, c(call, REML = options$reml, control = list(control))))
  }
  control <- glmerControl("bobyqa", tolPwrss = 1e-12, optCtrl = list(rhoend = 1e-9))
  do.call(glmer, c(call, family = list(get(options$family)(options$link)), nAGQ = max(options$nagq, 1), control = list(control)))
}

record <- function(i) {
  case <- simulate_case(i)
  model <- try(suppressWarnings(suppressMessages(fit(case))), silent = TRUE)
  if (inherits(model, "try-error")) return(record(i))
  table <- suppressWarnings(coef(summary(model)))
  modes <- as.data.frame(ranef(model))
  results <- list(formula = case$formula, options = case$options,
       loglik = as.numeric(logLik(model)), sigma = sigma(model), singular = isSingular(model),
       coefficients = as.list(data.frame(term = rownames(table), estimate = table[, 1], se = table[, 2],
                                         df = if (isLMM(model)) table[, 3] else NA)),
       varcorr = lapply(VarCorr(model), function(v) I(as.vector(v))),
       ranef = list(group = modes$grpvar, term = modes$term, level = modes$grp, estimate = modes$condval, se = modes$condsd),
       f = if (isLMM(model)) I(anova(model, ddf = "lme4")[["F value"]]),
       fitted = unname(fitted(model)), residuals = unname(head(residuals(model), 10)))
  c(describe_data(case$data), results)
}

record_all(record, "lme4", 36, "tests/recorded/mixed.json.gz")

# For shapes.R. Without a term it times mice, and then pool. With one it gives each frame's pooled interval.

suppressMessages(library(mice))
fit_all <- function(imputed, formula) lapply(complete(imputed, "all"), function(frame) lm(formula, frame))

if (is.null(case$term)) {
  step_times(function(frame) {
    imputing <- seconds(imputed <- impute(frame))
    imputing <- imputing + other_sweeps(frame, imputing) + seconds(complete(imputed, "all"))
    fits <- fit_all(imputed, reformulate(tail(names(frame), 2), "y"))
    c(imputing, seconds(summary(pool(fits))))
  })
} else {
  parallel::mclapply(seq_along(frames), mc.cores = case$cores, function(i) {
    table <- summary(pool(fit_all(impute(frames[[i]], seed = i), as.formula(case$formula))), conf.int = TRUE)
    as.numeric(table[table$term == case$term, c("estimate", "2.5 %", "97.5 %")])
  })
}

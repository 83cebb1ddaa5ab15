# Reads the frames that shapes.py wrote, runs a script on them, and prints its value as JSON.
#
#   Rscript shapes.R FOLDER SCRIPT

arguments <- commandArgs(trailingOnly = TRUE)
case <- jsonlite::read_json(file.path(arguments[1], "case.json"), simplifyVector = TRUE)
frames <- split(as.data.frame(sapply(case$names, simplify = FALSE, function(name) {
  values <- readBin(file.path(arguments[1], name), "double", sum(case$lengths))
  values[is.nan(values)] <- NA
  levels <- case$levels[[name]]
  if (is.null(levels)) values else factor(values, seq_len(levels) - 1, ordered = name %in% case$ordered)
})), rep(seq_along(case$lengths), case$lengths))

# As jaxtree does, a factor of over 50 levels is matched, and predicts nothing.
impute <- function(frame, sweeps = case$sweeps, seed = 1) {
  crowded <- sapply(frame, nlevels) > 50
  method <- mice::make.method(frame)
  method[crowded & method != ""] <- "pmm"
  predictors <- mice::make.predictorMatrix(frame)
  predictors[, crowded] <- 0
  mice::mice(frame, case$m, method, predictors, maxit = sweeps, printFlag = FALSE, seed = seed)
}

seconds <- function(work) system.time(work, gcFirst = FALSE)[["elapsed"]]

# What the sweeps that were not run would add to a time that imputing took.
other_sweeps <- function(frame, imputing) {
  if (case$sweeps == 5) return(0)
  (imputing - seconds(impute(frame, 0))) * (5 / case$sweeps - 1)
}

# `steps(frame)` gives the seconds of each step. A batch's elapsed time is divided by the number of cores.
step_times <- function(steps) {
  once <- function() Reduce(`+`, lapply(frames, steps)) / min(length(frames), case$cores)
  first <- once()
  # The first run counts as a warm-up, unless it is so long that warming up cannot matter.
  if (sum(first, na.rm = TRUE) > 3) first else once()
}

cat(jsonlite::toJSON(suppressWarnings(source(arguments[2])$value), digits = NA, na = "null"))

# Prints a public data set, and partykit's out-of-bag errors on it, as JSON for forest.py.
#
#   Rscript forest.R PACKAGE DATA RESPONSE SEEDS

partykit_error <- function(package, name, response, seeds) {
  source("tests/recorded/recording.R", local = TRUE)
  data <- get(data(list = name, package = package))
  y <- data[[response]]
  error <- function(seed) {
    set.seed(seed)
    predicted <- predict(partykit::cforest(reformulate(".", response), data), OOB = TRUE)
    mean(if (is.factor(y)) predicted != y else (predicted - y)^2)
  }
  c(describe_data(data), list(errors = sapply(seq_len(as.integer(seeds)), error)))
}

result <- do.call(partykit_error, as.list(commandArgs(trailingOnly = TRUE)))
cat(jsonlite::toJSON(result, auto_unbox = TRUE, digits = NA, na = "null"))

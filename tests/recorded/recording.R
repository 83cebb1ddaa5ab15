# What the recording scripts share. They run from the repository's root.

pick <- function(...) { choices <- list(...); choices[[sample(length(choices), 1)]] }

as_factor <- function(codes, k, ...) factor(codes, 1:k, sprintf("%s%02d", sample(letters, 1), 1:k), ...)
bin <- function(v, k) cut(rank(v, ties.method = "first"), k, labels = FALSE)

predictor <- function(kind, n) switch(kind,
  normal = round(rnorm(n), 3),
  skewed = round(rexp(n)^2 * 100, 2),
  count = rpois(n, 2),
  constant = rep(3, n),
  binary = as_factor(sample(2, n, TRUE, c(0.3, 0.7)), 2),
  nominal = { k <- sample(3:7, 1); as_factor(sample(k, n, TRUE, runif(k) + 0.1), k) },
  wide = { k <- sample(9:14, 1); as_factor(sample(k, n, TRUE), k) },
  ordered = { k <- sample(3:8, 1); as_factor(sample(k, n, TRUE, rexp(k)), k, ordered = TRUE) })

effect <- function(x) {
  if (is.factor(x) && !is.ordered(x)) return(rnorm(nlevels(x))[x])
  x <- as.numeric(x)
  pick(1, -1) * pick((x > quantile(x, runif(1, 0.2, 0.7))) * 1.5, rank(x) / length(x) * 2.5)
}

describe_data <- function(data) list(
  data = as.list(data),
  levels = lapply(Filter(is.factor, data), function(f) list(levels = levels(f), ordered = is.ordered(f))))

# The command line may replace the number of cases, the seed and the file, in that order.
record_all <- function(record, package, cases, file) {
  arguments <- c(cases, 1, file)
  given <- commandArgs(trailingOnly = TRUE)
  arguments[seq_along(given)] <- given
  set.seed(as.integer(arguments[2]))
  recorded <- list(package = package, version = as.character(packageVersion(package)),
                   cases = lapply(seq_len(as.integer(arguments[1])), record))
  connection <- gzfile(arguments[3], "w")
  writeLines(jsonlite::toJSON(recorded, auto_unbox = TRUE, digits = I(13), na = "null", null = "null"), connection)
  close(connection)
}

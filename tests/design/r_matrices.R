# Writes r_matrices.json: R's model matrix for each formula, as its names and its product with one vector.
# Run it in this directory: Rscript r_matrices.R
d <- expand.grid(a = c("p", "q", "r"), b = c("u", "v"), k = c(2, 10, 1), stringsAsFactors = FALSE)
d$x <- seq_len(nrow(d)) / 4
d$z <- (seq_len(nrow(d)) * 7) %% 5 - 2
d$flag <- d$z > 0
d$`my x` <- d$x^2
formulas <- c(
  "a * b", "b:a + a", "a:b", "0 + a:b", "0 + a + b", "0 + x + b + a", "a * x - 1", "x:a", "0 + x:a + b",
  "a/b", "a/x", "(a + b)/x", "a + b %in% a", "x %in% a", "a/b/x", "(a + b + x)^2", "(a + b + x + z)^3 - a:b",
  "a * b * x - a:b:x", "a * b - a", "x:z + a + z", "a:b + a:x", "a:b:x + a:b", "x:b + x:a", "(a + b) * (x + z)",
  "(a + b):(x + z)", "factor(k) * b", "flag * x", "0 + flag", "I(x > 2) + I(z == 0):x", "x + 0 + 1", "-1 + x",
  "x - 0", "1", "x + x + x:x", "x^2 + I(-x^2)", "`my x` * b + `z`", "(1 + x) * b", "a + x - x + z:x",
  "log(x) + log2(x) + log10(x) + log1p(x) + log(x, base = 3)", "sqrt(abs(z)) + exp(-x) + sin(pi * x):cos(z)",
  "pmin(x, 2, z + 3) + pmax(z, 0)", "I(x > 1 & !z < 0 | z == -2)", "ifelse(z > 0, log(abs(z)), x)",
  "I(a == 'q') + ifelse(b != 'u', x, 0)", "I(2^-x^2/3 * z - 1 - x)", "factor(abs(z))", "I((x > 2) * z)"
)
entries <- sapply(formulas, function(f) {
  m <- model.matrix(as.formula(paste("~", f)), d)
  sprintf('"%s": {"names": [%s], "sums": [%s]}', f,
          paste0('"', gsub('"', "'", colnames(m)), '"', collapse = ", "),
          paste(sprintf("%.13g", sqrt(seq_len(nrow(d))) %*% m), collapse = ", "))
})
writeLines(c("{", paste(entries, collapse = ",\n"), "}"), "r_matrices.json")

# Rscript geepack.R TABLE prints the milliseconds of one exchangeable logistic fit.
suppressMessages(library(geepack))
rows <- read.csv(commandArgs(trailingOnly = TRUE)[1])
taken <- system.time(geeglm(y ~ x1 + x2 + x3 + x4, binomial, rows, id = id, corstr = "exchangeable"))
cat(1000 * taken[["elapsed"]], "\n")

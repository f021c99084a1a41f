# Rscript lme4.R TABLE FORMULA FAMILY NODES THETA... prints the median milliseconds of one call of the
# prepared deviance function, with new parameters each time, and then its deviance at the given ones.
suppressMessages(library(lme4))
arguments <- commandArgs(trailingOnly = TRUE)
rows <- read.csv(arguments[1])
model <- as.formula(arguments[2])
parameters <- as.numeric(arguments[-(1:4)])
deviance <- if (arguments[3] == "gaussian") {
  lmer(model, rows, REML = FALSE, devFunOnly = TRUE)
} else {
  # The modular steps, since glmer would first run a whole fit to find its start.
  parsed <- glFormula(model, rows, family = arguments[3])
  updateGlmerDevfun(do.call(mkGlmerDevfun, parsed), parsed$reTrms, nAGQ = as.integer(arguments[4]))
}
value <- deviance(parameters)
times <- sapply(1:15, function(i) {
  start <- Sys.time()
  deviance(parameters * (1 + 0.01 * ((i * 0.618) %% 1)))
  as.numeric(Sys.time() - start, units = "secs")
})
cat(1000 * median(times), format(value, digits = 15), "\n")

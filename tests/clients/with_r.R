library(marglik, lib.loc = ".")

arguments <- commandArgs(trailingOnly = TRUE)
api <- DefaultApi$new(ApiClient$new(base_path = arguments[1], bearer_token = arguments[2]))

stored <- api$Upload(Upload$new(base64 = base64enc::base64encode(arguments[3])))
data <- Data$new(dataset = stored$id)
model <- ModelSpec$new(formula = "response ~ treatment + period + (1 | id)", family = "binomial")
parameters <- list("(Intercept)" = -3, treatment = 1.23456789, period = -1, "sd(1|id)" = 5)

value <- api$Likelihood(
  LikelihoodRequest$new(data, model, parameters = parameters, output = Output$new(gradient = TRUE))
)
fit <- api$Fit(FitRequest$new(data, model))
rows <- api$Predict(PredictionsRequest$new(
  Data$new(columns = list(treatment = c(0, 1), period = c(1, 1))),
  fit$model,
  parameters = fit$parameters,
  parameter_covariance = fit$parameter_covariance
))$rows
# With two periods there is one pair of times, so both working correlations have the same estimate.
exchangeable <- api$Gee(GeeRequest$new(data, model))
unstructured <- api$Gee(GeeRequest$new(data, model, working_correlation = "unstructured", time = "period"))
stopifnot(all.equal(exchangeable$correlation, unlist(unstructured$pairwise_correlations$correlation)))
failure <- api$Likelihood(LikelihoodRequest$new(data, model, parameters = list(treatment = 1)))
code <- Problem$new()$fromJSON(failure$response$response_as_text())$code
invisible(api$DeleteDataset(stored$id))

results <- list(value$log_likelihood, value$gradient[["sd(1|id)"]], fit$parameters$treatment, rows$upper[[2]], code)
cat(jsonlite::toJSON(results, auto_unbox = TRUE, digits = NA))

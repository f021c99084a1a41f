import json
import sys

from marglik_client import AuthenticatedClient
from marglik_client import models as m
from marglik_client.api.default import delete_dataset, fit, likelihood, predict, upload
from marglik_client.types import File

url, key, table = sys.argv[1:]
client = AuthenticatedClient(url, key)

with open(table, "rb") as file:
    stored = upload.sync(client=client, body=File(file))
data = m.Data(dataset=stored.id)
model = m.ModelSpec(formula="response ~ treatment + period + (1 | id)", family=m.ModelSpecFamily.BINOMIAL)


def evaluate(parameters):
    parameters = m.LikelihoodRequestParameters.from_dict(parameters)
    request = m.LikelihoodRequest(data, model, parameters=parameters, output=m.Output(gradient=True))
    return likelihood.sync(client=client, body=request)


value = evaluate({"(Intercept)": -3, "treatment": 1.23456789, "period": -1, "sd(1|id)": 5})
fitted = fit.sync(client=client, body=m.FitRequest(data, model))
request = m.PredictionsRequest(
    m.Data(columns=m.DataColumns.from_dict({"treatment": [0, 1], "period": [1, 1]})),
    fitted.model,
    parameters=m.PredictionsRequestParameters.from_dict(fitted.parameters.to_dict()),
    parameter_covariance=fitted.parameter_covariance,
)
rows = predict.sync(client=client, body=request).rows
problem = evaluate({"treatment": 1})
delete_dataset.sync(stored.id, client=client)

numbers = [value.log_likelihood, value.gradient["sd(1|id)"], fitted.parameters["treatment"], rows.upper[1]]
print(json.dumps([*numbers, problem.code]))

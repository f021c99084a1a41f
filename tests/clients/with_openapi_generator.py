import base64
import json
import sys
from pathlib import Path

import openapi_client as m

url, key, table = sys.argv[1:]
api = m.DefaultApi(m.ApiClient(m.Configuration(host=url, access_token=key)))

stored = api.upload(m.Upload(var_base64=base64.b64encode(Path(table).read_bytes()).decode()))
data = m.Data(dataset=stored.id)
model = m.ModelSpec(formula="response ~ treatment + period + (1 | id)", family="binomial")
parameters = {"(Intercept)": -3, "treatment": 1.23456789, "period": -1, "sd(1|id)": 5}

value = api.likelihood(
    m.LikelihoodRequest(data=data, model=model, parameters=parameters, output=m.Output(gradient=True))
)
fit = api.fit(m.FitRequest(data=data, model=model))
rows = api.predict(
    m.PredictionsRequest(
        data=m.Data(columns={"treatment": [0, 1], "period": [1, 1]}),
        model=fit.model,
        parameters=fit.parameters,
        parameter_covariance=fit.parameter_covariance,
    )
).rows
try:
    api.likelihood(m.LikelihoodRequest(data=data, model=model, parameters={"treatment": 1}))
except m.ApiException as error:
    code = error.data.code
api.delete_dataset(stored.id)

numbers = [value.log_likelihood, value.gradient["sd(1|id)"], fit.parameters["treatment"], rows.upper[1]]
print(json.dumps([*numbers, code]))

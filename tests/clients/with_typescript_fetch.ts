import { readFileSync } from "node:fs";
import { Configuration, DefaultApi, ModelSpec, ProblemFromJSON, ResponseError } from "./index";

async function main(url: string, key: string, table: string) {
  const api = new DefaultApi(new Configuration({ basePath: url, accessToken: key }));

  const stored = await api.upload({ upload: { base64: readFileSync(table, "base64") } });
  const data = { dataset: stored.id };
  const model: ModelSpec = { formula: "response ~ treatment + period + (1 | id)", family: "binomial" };
  const parameters = { "(Intercept)": -3, treatment: 1.23456789, period: -1, "sd(1|id)": 5 };

  const value = await api.likelihood({
    likelihoodRequest: { data, model, parameters, output: { gradient: true } },
  });
  const fit = await api.fit({ fitRequest: { data, model } });
  const { rows } = await api.predict({
    predictionsRequest: {
      data: { columns: { treatment: [0, 1], period: [1, 1] } },
      model: fit.model,
      parameters: fit.parameters,
      parameterCovariance: fit.parameterCovariance,
    },
  });
  const code = await api
    .likelihood({ likelihoodRequest: { data, model, parameters: { treatment: 1 } } })
    .catch(async (error: ResponseError) => ProblemFromJSON(await error.response.json()).code);
  await api.deleteDataset({ id: stored.id });

  const numbers = [value.logLikelihood, value.gradient!["sd(1|id)"], fit.parameters.treatment, rows.upper![1]];
  console.log(JSON.stringify([...numbers, code]));
}

main(process.argv[2], process.argv[3], process.argv[4]);

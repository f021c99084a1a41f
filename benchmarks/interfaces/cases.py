"""The tables, models and requests that are timed."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from benchmarks.harness import SEED, perturb_parameters
from benchmarks.lme4_race import FAMILIES
from benchmarks.nlmixr2 import studies
from benchmarks.workloads import COEFFICIENTS, WORKLOADS, Workload

BINARY = WORKLOADS["binary"]


@dataclass(frozen=True)
class Case:
    name: str
    columns: dict[str, np.ndarray]
    model: dict[str, Any]
    parameters: dict[str, float]
    options: dict[str, Any] = field(default_factory=dict)

    def head(self, rows: int) -> Case:
        return replace(self, columns={name: column[:rows] for name, column in self.columns.items()})

    def request(self, path: str, i: int) -> dict[str, Any]:
        """All but the data. Each `i` has parameters of its own."""
        match path:
            case "model" | "gee":
                fields = {}
            case "fit":  # a nonlinear mean has no default start
                fields = {"start": self.parameters} if self.model["formula"].count("~") == 2 else {}
            case "likelihood/batch":
                fields = {"parameter_sets": [perturb_parameters(self.parameters, 10 * i + k) for k in range(10)]}
            case "conditional-logistic":  # x4 is constant within a subject
                fields = {"model": self.model | {"formula": "y ~ x1 + x2 + x3 + (1 | id)"}}
            case "comparison" | "plots/estimands":
                fields = {"term": "x1"}
            case _:
                fields = {"parameters": perturb_parameters(self.parameters, i)}
        return {"model": self.model} | fields | self.options


def list_table_shapes(rows: int) -> Iterator[Case]:
    """The binary model on difficult tables. The reply is the least there is, so that it hides nothing."""
    return (replace(case, options={"output": {"subjects": False}}) for case in _generate_table_shapes(rows))


def _generate_table_shapes(rows: int) -> Iterator[Case]:
    rng = np.random.default_rng(SEED + rows)
    columns = replace(BINARY, subjects=rows // 10).simulate(SEED + rows)
    n, model, parameters = len(columns["y"]), BINARY.model, BINARY.parameters

    def adding(terms: str) -> dict[str, Any]:
        return model | {"formula": model["formula"].replace("~", f"~ {terms} +")}

    yield Case("plain", columns, model, parameters)
    yield Case("text ids", columns | {"id": np.char.add("patient-", columns["id"].astype(str))}, model, parameters)
    order = rng.permutation(n)
    yield Case("shuffled rows", {name: column[order] for name, column in columns.items()}, model, parameters)
    yield Case("very unequal clusters", columns | {"id": np.sort(rng.zipf(1.3, n) % n)}, model, parameters)
    yield Case("sd 20", columns, model, parameters | {"sd(1|id)": 20.0})
    sites = np.array([f"s{k:03}" for k in range(min(100, rows // 10))])
    site, levels = sites[columns["id"] % len(sites)], {f"site{site}": 0.01 for site in sites[1:]}
    yield Case("a factor of 100 levels", columns | {"site": site}, adding("site"), parameters | levels)
    more = {f"w{k}": rng.standard_normal(n).round(3) for k in range(46)}
    yield Case("50 covariates", columns | more, adding(" + ".join(more)), parameters | dict.fromkeys(more, 0.01))


def list_model_kinds(rows: int) -> Iterator[Case]:
    """Every family, effect law and structure, the plain binary model first."""
    rng, counts = np.random.default_rng(SEED + rows), replace(WORKLOADS["counts"], subjects=rows // 10)
    columns, eta = counts.predictor(rng)
    visit, time = {"visit": np.arange(len(eta)) % 2}, {"time": np.arange(len(eta)) * 1.0}
    nested, inner = {"formula": BINARY.model["formula"].replace("| id", "| id/visit")}, {"sd(1|id:visit)": 0.3}

    def law(distribution: str, **rest: Any) -> dict[str, Any]:
        return {"random_effects": {"id": {"distribution": distribution, **rest}}}

    binary, points = columns | {"y": (rng.logistic(eta) > 0) * 1}, {"points": [[-1], [1]], "probabilities": [0.5, 0.5]}
    yield Case("binary", binary, BINARY.model, counts.parameters)
    yield Case("nested binary", binary | visit, BINARY.model | nested, counts.parameters | inner)
    slope = Workload("binomial", rows // 10, 10, (1.5, 0.7))
    yield Case("binary with a slope", slope.simulate(SEED + rows), slope.model, slope.parameters)
    yield Case("marginalized", binary, BINARY.model | {"marginalized": True}, counts.parameters)
    heavy = columns | {"y": (rng.logistic(eta + rng.standard_t(2, rows // 10)[columns["id"]]) > 0) * 1}
    yield Case("t effect", heavy, BINARY.model | law("student_t"), COEFFICIENTS | {"scale(1|id)": 0.7, "df(1|id)": 5})
    yield Case("mixture", binary, BINARY.model | law("mixture", **points), counts.parameters)
    yield Case("discrete effect", binary, BINARY.model | law("discrete", **points), COEFFICIENTS)

    poisson = columns | {"y": rng.poisson(np.exp(eta))}
    yield Case("poisson", poisson, counts.model, counts.parameters)
    yield Case("gamma effect", poisson, counts.model | law("gamma"), COEFFICIENTS | {"shape(1|id)": 2})
    for family, (own, draw) in FAMILIES.items():
        parameters = {k: v for k, v in (counts.parameters | own).items() if k != "(Intercept)" or family != "ordinal"}
        yield Case(family, columns | {"y": draw(rng, eta)}, counts.model | {"family": family}, parameters)

    columns = columns | {"y": rng.normal(eta)}
    gaussian, normal = counts.model | {"family": "gaussian"}, counts.parameters | {"sd(residual)": 1.0}
    yield Case("gaussian", columns, gaussian, normal)
    yield Case("censored", columns | {"below": (columns["y"] < -1) * 1}, gaussian | {"censoring": "below"}, normal)
    ar1 = {"residual_correlation": {"structure": "ar1", "time": "time"}}
    yield Case("ar1", columns | time, gaussian | ar1, normal | {"cor(residual)": 0.3})
    yield Case("nested gaussian", columns | visit, gaussian | nested, normal | inner)
    curve = {"formula": "y ~ a / (1 + exp(-b - x1)) ~ (b | id)", "family": "gaussian"}
    logistic = columns | {
        "y": rng.normal(5 / (1 + np.exp(-rng.normal(0.2, 0.8, rows // 10)[columns["id"]] - columns["x1"])))
    }
    yield Case("nonlinear mean", logistic, curve, {"a": 5.0, "b": 0.2, "sd(b|id)": 0.8, "sd(residual)": 1.0})
    dosing = {"formula": "DV ~ pk1(ka = exp(lka), cl = exp(lcl), v = exp(lv)) ~ (lcl | ID)", "family": "gaussian"}
    values = {"lka": 0.3, "lcl": 1.2, "lv": 3.4, "sd(lcl|ID)": 0.3, "sd(residual)": 1.0}
    yield Case("dosing", studies.simulate_oral_study(rows // 9, SEED + rows), dosing, values)

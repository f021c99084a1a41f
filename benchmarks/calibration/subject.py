"""One subject under one model: enough to write a request, and to integrate without the service."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from marglik.analysis.likelihood import evaluate_likelihood
from marglik.analysis.options import Output
from marglik.language.spec import ModelSpec
from marglik.likelihood.options import Integration
from marglik.tables.inline import read_columns

DOSE = 100.0


@dataclass(frozen=True)
class ReferenceMean:
    """A nonlinear mean, as a formula and as a function of (parameters, times)."""

    formula: str
    function: Callable


@dataclass(frozen=True)
class CalibrationSubject:
    """Its predictor is `(Intercept)` + `x` times that column, unless it has a `mean`.

    The column `visit` adds a nested intercept. The column `factor` says that the rows with
    each of its values depend on their own combination of the effects, independent of the others.
    """

    columns: dict[str, np.ndarray]
    model: dict  # without the formula
    parameters: dict[str, float]
    terms: tuple[str, ...] = ("1",)
    mean: ReferenceMean | None = None
    integration: dict = field(default_factory=dict)
    construction: str = "subject"
    needs_dense_reference: bool = False  # a narrow mode may lie anywhere, with no slope towards it

    @property
    def n_rows(self):
        return len(self.columns["y"])

    @property
    def effect_distribution(self):
        return self.model.get("random_effects", {}).get("id", {"distribution": "normal"})

    def select_rows(self, chosen):
        return replace(self, columns={name: cells[chosen] for name, cells in self.columns.items()})

    def with_parameters(self, parameters):
        return replace(self, parameters=self.parameters | parameters)

    def build_effect_design(self):
        return np.column_stack([self.columns.get(term, np.ones(self.n_rows)) for term in self.terms])

    def compute_fixed_predictor(self):
        """Return x' beta in long doubles."""
        x = self.columns["x"].astype(np.longdouble)
        return self.parameters.get("(Intercept)", 0.0) + self.parameters["x"] * x

    def build_covariance(self):
        sds = np.array([self.parameters.get(f"sd({term}|id)", 0.0) for term in self.terms])
        matrix = np.eye(len(sds))
        for (i, a), (j, b) in itertools.combinations(enumerate(self.terms), 2):
            matrix[i, j] = matrix[j, i] = self.parameters.get(f"cor({a},{b}|id)", 0.0)
        return matrix * np.outer(sds, sds)

    def build_spec(self):
        response = "cbind(y, failures)" if "failures" in self.columns else "y"
        terms = " + ".join(self.terms)
        if self.mean:
            return ModelSpec(formula=f"{response} ~ {self.mean.formula} ~ ({terms} | id)", **self.model)
        nested = " + (1 | id:visit)" * ("visit" in self.columns)
        formula = f"{response} ~ x + ({'0 + ' * ('1' not in self.terms)}{terms} | id){nested}"
        return ModelSpec(formula=formula, **self.model)

    def build_columns(self):
        cells = {"id": [1] * self.n_rows} | {name: column.tolist() for name, column in self.columns.items()}
        if self.mean and "pk1" in self.mean.formula:
            cells["AMT"] = [0] * self.n_rows
            dose = {"id": cells["id"][0], "AMT": DOSE, "y": None}
            cells = {name: [dose.get(name, 0), *column] for name, column in cells.items()}
        return cells

    def request_likelihood(self, **output):
        """Return the service's response."""
        return evaluate_likelihood(
            read_columns(self.build_columns()),
            self.build_spec(),
            self.parameters,
            construction=self.construction,
            integration=Integration(**self.integration),
            output=Output(**output),
        )

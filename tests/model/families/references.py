"""Each family as a scipy.stats distribution, and its own log density as an array function."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special, stats

from marglik.language.spec import ModelSpec
from marglik.model.families import FAMILIES, create_family
from marglik.model.families.base import TRIALS
from marglik.model.links import SymbolicPredictor
from marglik.model.preparation import prepare_design
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.symbolic import ZERO, symbol
from marglik.tables.inline import read_columns

ETA = symbol("test", "eta")
INVERSE_LINKS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "log": np.exp,
    "identity": np.positive,
}
THRESHOLDS = {"threshold(1)": -0.8, "threshold(2)": 0.1, "threshold(3)": 1.2}


def create_ordinal_distribution(case, eta):
    cumulative = INVERSE_LINKS[case.link](np.array(list(case.parameters.values())) - eta)
    return stats.rv_discrete(values=(np.arange(len(cumulative) + 1), np.diff(np.r_[0, cumulative, 1])))


# Functions of h(eta), the number of trials, and the family's parameters by their short names.
DISTRIBUTIONS = {
    "binomial": lambda mean, trials: stats.binom(trials, mean),
    "poisson": lambda mean, _: stats.poisson(mean),
    "gaussian": lambda mean, _, sd=0, cv=0: stats.norm(mean, np.hypot(sd, cv * mean)),
    "lognormal": lambda median, _, sd: stats.lognorm(sd, scale=median),
    "negative_binomial": lambda mean, _, size: stats.nbinom(size, size / (size + mean)),
    "gamma": lambda mean, _, shape: stats.gamma(shape, scale=mean / shape),
    "beta": lambda mean, _, precision: stats.beta(mean * precision, (1 - mean) * precision),
    "negative_binomial_1": lambda mean, _, overdispersion: stats.nbinom(
        mean / overdispersion, 1 / (1 + overdispersion)
    ),
    "beta_binomial": lambda mean, trials, precision: stats.betabinom(trials, mean * precision, (1 - mean) * precision),
}
PARAMETER_VALUES = {"sd": 0.7, "cv": 0.3, "size": 2.5, "shape": 3.0, "precision": 9.0, "overdispersion": 1.5}


@dataclass(frozen=True)
class FamilyCase:
    name: str
    link: str
    trials: int = 1
    options: dict = field(default_factory=dict)
    overrides: dict = field(default_factory=dict)  # parameter values by short name

    def __str__(self):
        return "-".join(map(str, [self.name, self.link, self.trials, *self.options.values()]))

    @property
    def support(self):
        return FAMILIES[self.name].support

    @property
    def spec(self):
        formula = "cbind(y, n - y) ~ 1" if self.trials > 1 else "y ~ 1"
        levels = {"y": ["0", "1", "2", "3"]} if self.support.has_ordered_categories else None
        return ModelSpec(formula=formula, family=self.name, link=self.link, levels=levels, **self.options)

    @property
    def family(self):
        return create_family(self.spec, (len(THRESHOLDS) + 1) * self.support.has_ordered_categories)

    @property
    def predictor(self):
        return SymbolicPredictor(self.family.link, ETA, ZERO)

    @property
    def parameters(self):
        values = {f"{name}(residual)": value for name, value in (PARAMETER_VALUES | self.overrides).items()}
        return {parameter.name: (values | THRESHOLDS)[parameter.name] for parameter in self.family.parameters}

    def build_inputs(self, eta):
        inputs = {symbol("parameter", name): value for name, value in self.parameters.items()}
        return inputs | {ETA: eta} | ({TRIALS: float(self.trials)} if self.trials > 1 else {})

    def create_distribution(self, eta):
        if self.support.has_ordered_categories:
            return create_ordinal_distribution(self, eta)
        parameters = {name.removesuffix("(residual)"): value for name, value in self.parameters.items()}
        return DISTRIBUTIONS[self.name](INVERSE_LINKS[self.link](eta), self.trials, **parameters)

    def prepare_design(self, y):
        return prepare_design(read_columns({"y": np.asarray(y).tolist(), "n": [self.trials] * len(y)}), self.spec)

    def evaluate_by_kind(self, expressions, y, eta):
        """Return, for each row, the value of the expression of its kind."""
        family, design = self.family, self.prepare_design(y)
        inputs = self.build_inputs(np.broadcast_to(eta, len(y))) | family.get_columns(design)
        for column, matrix in family.build_channels(design).items():
            inputs[column] = np.array(list(self.parameters.values())) @ matrix
        kinds = family.get_row_kinds(design)
        used_kinds, indices = np.unique(kinds, return_inverse=True)
        return evaluate_expressions([expressions[kind] for kind in used_kinds], inputs)[indices, np.arange(len(y))]

    def compute_log_density(self, y, eta):
        return self.evaluate_by_kind(self.family.build_log_densities(self.predictor), y, eta)


CASES = [
    FamilyCase(name, link, trials, options)
    for name, family in FAMILIES.items()
    for link in family.links
    for trials in ((1, 12) if family.support.has_trials else (1,))
    for options in [{}]
    + [{"residual_error": error} for error in ("proportional", "combined") if "residual_error" in family.options]
]

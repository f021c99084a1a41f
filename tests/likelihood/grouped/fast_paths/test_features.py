"""A feature that no fast path declares selects the general path, without being listed anywhere."""

import copy
import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

from marglik.analysis.likelihood import evaluate_likelihood
from marglik.analysis.options import Output
from marglik.design.design import Design, Grouping
from marglik.language.spec import EffectLaw, ModelSpec
from marglik.likelihood.grouped.fast_paths import select_fast_paths
from marglik.likelihood.grouped.fast_paths.features import COMMON_FEATURES
from marglik.model import model as model_module
from marglik.model.block import Block
from marglik.model.effects import Normal
from marglik.model.families import FAMILIES
from marglik.model.model import Model, get_model
from marglik.model.predictors import LinearPredictor
from marglik.model.preparation import prepare_design
from marglik.numerics import symbolic as sym
from marglik.tables.inline import read_columns

COUNTS = np.array([[0, 0, 1, 0], [2, 0, 5, 3], [0, 1, 1, 2]])  # (subjects, rows)
COLUMNS = {"id": np.arange(3).repeat(4).tolist(), "y": COUNTS.ravel().tolist(), "cens": [0, 1] * 6}
MODEL = {"formula": "y ~ 1 + (1 | id)", "family": "poisson"}
INTERCEPT, SD = 0.2, 0.8
Poisson = FAMILIES["poisson"]


@pytest.fixture(autouse=True)
def uncached_models(monkeypatch):
    """These tests change the classes that a cached model was built from."""
    monkeypatch.setattr(model_module, "_get_cached_model", Model)


def integrate_on_dense_grid(compute_log_density, intercept):
    u, step = np.linspace(-10, 10, 2001, retstep=True)
    by_row = compute_log_density(COUNTS[:, :, None], np.exp(intercept + SD * u))
    return logsumexp(by_row.sum(axis=1) + stats.norm.logpdf(u), axis=1) + np.log(step)


def assert_equals_dense_grid(spec, compute_log_density):
    parameters = {"(Intercept)": INTERCEPT, "sd(1|id)": SD}
    response = evaluate_likelihood(read_columns(COLUMNS), spec, parameters, output=Output(scores=True))
    below, expected, above = (integrate_on_dense_grid(compute_log_density, INTERCEPT + h) for h in (-1e-5, 0, 1e-5))
    assert_allclose(response["subjects"]["log_likelihood"], expected, rtol=0, atol=1e-8)
    assert_allclose(response["scores"]["(Intercept)"], (above - below) / 2e-5, rtol=0, atol=1e-6)


def test_a_new_option_takes_the_general_path(monkeypatch, algorithms):
    """The family still declares the Poisson kernel, so only the option itself can exclude the fast paths."""

    class TemperedSpec(ModelSpec):
        power: float = 1.0  # of each row's density

    build_untempered = Poisson.build_log_densities

    def build_tempered(family, predictor):
        return tuple(family.spec.power * term for term in build_untempered(family, predictor))

    monkeypatch.setattr(model_module, "ModelSpec", TemperedSpec)
    monkeypatch.setattr(Poisson, "build_log_densities", build_tempered)

    assert_equals_dense_grid(TemperedSpec(**MODEL), stats.poisson.logpmf)
    assert algorithms == {"bounded_poisson"}
    algorithms.clear()
    assert_equals_dense_grid(TemperedSpec(**MODEL, power=0.5), lambda y, mean: 0.5 * stats.poisson.logpmf(y, mean))
    assert algorithms == {"general"}


def test_a_subclass_of_a_family_takes_the_general_path(monkeypatch, algorithms):
    class ZeroInflatedPoisson(Poisson):
        def build_log_densities(self, predictor):
            zero, positive = super().build_log_densities(predictor)
            return sym.log(0.3 + 0.7 * sym.exp(zero)), positive + np.log(0.7).item()

    monkeypatch.setitem(FAMILIES, "poisson", ZeroInflatedPoisson)
    with np.errstate(divide="ignore"):
        assert_equals_dense_grid(
            ModelSpec(**MODEL), lambda y, mean: np.log(0.3 * (y == 0) + 0.7 * stats.poisson.pmf(y, mean))
        )
    assert algorithms == {"general"}


def build_block(construction="subject", **model):
    design = prepare_design(read_columns(COLUMNS), ModelSpec(**MODEL | model))
    return Block(get_model(design, construction), design)


def list_path_names(block, method="auto"):
    return [path.name for path in select_fast_paths(block, method)]


def add_optional_field(record, value):
    extended = dataclasses.make_dataclass("Extended", [("added", object, None)], bases=(type(record),), frozen=True)
    return extended(**{field.name: getattr(record, field.name) for field in dataclasses.fields(record)}, added=value)


@pytest.mark.parametrize(("value", "expected"), [(None, ["bounded_poisson"]), (np.zeros(12), []), (0, [])])
def test_a_new_design_field_is_a_feature_if_present(value, expected):
    block = build_block()
    groupings = (add_optional_field(block.design.groupings[0], value),)
    for design in (add_optional_field(block.design, value), dataclasses.replace(block.design, groupings=groupings)):
        assert list_path_names(Block(block.model, design)) == expected


@pytest.mark.parametrize(("column", "expected"), [(None, ["bounded_poisson"]), ("cens", [])])
def test_a_new_option_of_an_effect_distribution_is_a_feature_if_set(column, expected):
    class StratifiedLaw(EffectLaw):
        variance_by: str | None = None

    block = build_block()
    spec = block.design.spec.model_copy(update={"random_effects": {"id": StratifiedLaw(variance_by=column)}})
    assert list_path_names(Block(block.model, dataclasses.replace(block.design, spec=spec))) == expected


@pytest.mark.parametrize("base", [LinearPredictor, Normal])
def test_a_subclass_of_a_predictor_or_distribution_is_a_new_feature(base):
    block = build_block()
    instance = block.model.predictor if base is LinearPredictor else block.model.distributions[0]
    instance.__class__ = type("Subclass", (base,), {})
    assert list_path_names(block) == []


def test_a_new_construction_is_a_new_feature():
    block = build_block()
    block.model = copy.copy(block.model)
    block.model.construction = "pairwise"
    assert list_path_names(block) == []


@pytest.mark.parametrize(
    "options",
    [
        {"marginalized": True},
        {"construction": "observation"},
        {"formula": "y ~ exp(a) ~ (a | id)"},
        {"random_effects": {"id": {"distribution": "student_t"}}},
        {"family": "negative_binomial"},
        {"family": "gaussian", "link": "log"},
        {"family": "gaussian", "censoring": "cens"},
        {"family": "gaussian", "residual_error": "combined"},
        {"family": "gaussian", "residual_correlation": {"structure": "exchangeable"}},
        {"family": "binomial", "formula": "cbind(y, cens) ~ 1 + (1 | id)"},
    ],
    ids=str,
)
def test_existing_features_that_no_fast_path_declares(options):
    assert list_path_names(build_block(**options)) == []


def test_a_named_method_has_no_fast_path():
    assert list_path_names(build_block(), "quasi_monte_carlo") == []


def test_the_common_features_name_existing_fields():
    """A renamed field would otherwise disable the fast paths for the models that set it."""
    names = {f"spec.{name}" for name in ModelSpec.model_fields}
    names |= {f"spec.random_effects.{name}" for name in EffectLaw.model_fields}
    names |= {f"{owner.__name__.lower()}.{f.name}" for owner in (Design, Grouping) for f in dataclasses.fields(owner)}
    assert {name for name in COMMON_FEATURES if "." in name} <= names

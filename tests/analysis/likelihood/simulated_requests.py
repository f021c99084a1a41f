"""Small ordinary subjects, requests on several of them, and derivatives by differences."""

from dataclasses import replace

import numpy as np

from benchmarks.calibration import kinds
from marglik.analysis.likelihood import evaluate_likelihood
from marglik.analysis.options import Output
from marglik.language.spec import ModelSpec
from marglik.likelihood.options import Integration
from marglik.tables.inline import read_columns


def simulate_subject(family="binomial", link="logit", n_rows=6, d=1, seed=0, nested=False):
    rng = np.random.default_rng(seed)
    subject = kinds.add_normal_effects(rng, kinds.draw_base_subject(rng, family, n_rows, link), d, sds=(0.5, 1.5))
    if nested:
        subject = kinds.extend_subject(subject, {"visit": 2 * np.arange(n_rows) // n_rows}, {"sd(1|id:visit)": 0.8})
    return kinds.add_responses(rng, subject)


def simulate_cohort(count, n_rows=6, **options):
    """Subjects of unequal sizes under one model and one set of parameters."""
    first = simulate_subject(n_rows=n_rows, **options)
    others = [simulate_subject(n_rows=2 + (3 * i) % n_rows, seed=i, **options) for i in range(1, count)]
    shared = [replace(other, model=first.model, parameters=first.parameters) for other in others]
    return [first, *(kinds.add_responses(np.random.default_rng(i), other) for i, other in enumerate(shared))]


def stack_subjects(subjects):
    cells = [subject.build_columns() for subject in subjects]
    columns = {name: [cell for extra_values in cells for cell in extra_values[name]] for name in cells[0]}
    return columns | {"id": [f"s{i}" for i, extra_values in enumerate(cells) for _ in extra_values["id"]]}


def request_likelihood(columns, model, parameters, integration=None, construction="subject", at_effects=None, **output):
    return evaluate_likelihood(
        read_columns(columns),
        ModelSpec(**model) if isinstance(model, dict) else model,
        parameters,
        construction=construction,
        at_effects=at_effects and read_columns(at_effects),
        integration=Integration(**integration or {}),
        output=Output(**output),
    )


def request_subjects(subjects, /, parameters=None, **options):
    return request_likelihood(
        stack_subjects(subjects), subjects[0].build_spec(), parameters or subjects[0].parameters, **options
    )


def compute_directional_derivative(function, parameters, direction, step=1e-3):
    """Fourth-order central differences along a map from names to rates of change."""
    values = [
        np.asarray(function({name: v + k * step * direction.get(name, 0) for name, v in parameters.items()}))
        for k in (-2, -1, 1, 2)
    ]
    return (values[0] - 8 * values[1] + 8 * values[2] - values[3]) / (12 * step)


def get_gradient(response, names):
    return np.array([response["gradient"][name] for name in names])


def get_hessian(response, names):
    order = [list(response["hessian"]["names"]).index(name) for name in names]
    return np.asarray(response["hessian"]["values"])[np.ix_(order, order)]

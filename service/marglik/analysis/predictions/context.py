"""The rows to predict, with their model and parameter values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from marglik.design.design import Design
from marglik.design.dosing.carry_over import carry_over_doses
from marglik.errors import MarglikError
from marglik.language import parse_formula
from marglik.language.spec import ModelSpec
from marglik.model.families import FAMILIES
from marglik.model.model import Model, get_model
from marglik.model.parameters import ParameterValues
from marglik.model.preparation import prepare_design, prepare_without_data
from marglik.moments.synthetic.terms import build_target_predictor
from marglik.numerics.symbolic import find_symbols
from marglik.tables.cells import format_list, quote_text
from marglik.tables.table import Table, fold_name

_THRESHOLD_PATTERN = re.compile(r"threshold\(\d+\)")
_PLACEHOLDER_VALUE = 0.5  # valid for every residual parameter; no reported value depends on it
_MAX_LISTED_NAMES = 20


@dataclass(frozen=True)
class PredictionContext:
    design: Design
    model: Model
    values: ParameterValues
    has_variance: bool  # False if the family's dispersion parameter was omitted, as in the parameters from GEE

    @staticmethod
    def build(
        table: Table | None, spec: ModelSpec, parameters: Mapping[str, float], history: Table | None = None
    ) -> PredictionContext:
        """Under dosing, the doses in `history` carry over into the rows that continue it."""
        if table is None:
            design = prepare_without_data(spec, parameters)
        else:
            design = prepare_design(table, spec, response=False)
        support = FAMILIES[spec.family].support
        if history is not None and design.has_dosing:
            design = carry_over_doses(design, history, support)
        if support.has_ordered_categories and not design.n_categories:
            threshold_count = sum(bool(_THRESHOLD_PATTERN.fullmatch("".join(name.split()))) for name in parameters)
            design = replace(design, n_categories=max(threshold_count, 1) + 1)
        if design.n_categories == 1:
            raise MarglikError("invalid_request", "An ordinal response needs two levels or more.", "/model/levels")
        model = get_model(design)
        transform = model.parameter_space.get_transform(tuple(parameters))
        if transform.unknown:
            _require_complete_levels(design, spec, transform.unknown)
        omitted = _find_optional_parameters(model, transform.missing)
        values = model.read_parameters({**parameters, **dict.fromkeys(omitted, _PLACEHOLDER_VALUE)})
        return PredictionContext(design, model, values, has_variance=not omitted)

    def merge_subjects(self) -> PredictionContext:
        """Return a context whose rows all belong to one subject. Inner groups stay distinct."""
        subjects, *inner = self.design.groupings
        merged = replace(subjects, labels=subjects.labels[:1], starts=subjects.starts[[0, -1]])
        return replace(self, design=replace(self.design, groupings=(merged, *inner), weights=np.ones(1)))

    @property
    def predicted_indices(self) -> np.ndarray | slice:
        """Selects the design's rows that are not doses or other events."""
        return slice(None) if self.design.scored is None else self.design.scored

    @property
    def rows(self) -> np.ndarray:
        """The table row number of each predicted row, as in `Design.rows`."""
        return self.design.rows[self.predicted_indices]

    @property
    def weights(self) -> np.ndarray:
        """The subject weight of each predicted row."""
        return self.design.row_weights[self.predicted_indices]

    @property
    def categories(self) -> list[str]:
        response = parse_formula(self.design.spec.formula).response
        levels = (self.design.spec.levels or {}).get(response[0].name) if response else None
        return levels or [str(index + 1) for index in range(self.design.n_categories)]


def _find_optional_parameters(model: Model, missing: list[str]) -> list[str]:
    """In a model without random terms, return the `missing` residual parameters that the mean does not read."""
    if model.distributions or not missing:
        return []
    required = find_symbols(model.family.build_mean(build_target_predictor(model)))
    residual = model.parameter_space.residual
    return [parameter.name for parameter in residual if parameter.name in missing and parameter.symbol not in required]


def _require_complete_levels(design: Design, spec: ModelSpec, unknown: list[str]) -> None:
    """Raise if the `unknown` parameters belong to a factor whose levels were inferred from only some of its values."""
    listed = set(map(fold_name, spec.levels or ()))
    for variable in parse_formula(spec.formula).covariates:
        levels = (design.spec.levels or {}).get(variable.name)
        names = [name for name in unknown if any(part.strip().startswith(variable.label) for part in name.split(":"))]
        if levels and names and fold_name(variable.name) not in listed:
            detail = (
                f"Unknown: {', '.join(names[:_MAX_LISTED_NAMES])}. In these rows {quote_text(variable.name)} has the "
                f"levels {format_list(levels)}, with the first as reference. List all of its levels in model.levels, "
                "reference first, or send the `model` that the fit returned."
            )
            raise MarglikError("invalid_parameters", detail, "/parameters")

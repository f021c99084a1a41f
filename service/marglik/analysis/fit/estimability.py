"""The conditions for a unique finite estimate that can be checked on the design, before any search."""

import numpy as np

from marglik.analysis.clusters import find_counted_rows
from marglik.analysis.collinearity import require_finite_squares, require_full_rank
from marglik.analysis.estimates import format_names
from marglik.analysis.fit.partial_parameters import PartialParameters
from marglik.analysis.separation import require_no_separation
from marglik.errors import MarglikError
from marglik.language import parse_formula
from marglik.likelihood.protocol import Likelihood


def require_estimable(likelihood: Likelihood, held: PartialParameters) -> None:
    design, model = likelihood.design, likelihood.model
    is_counted = find_counted_rows(design)
    if not is_counted.any():
        raise MarglikError("not_identified", "No row with a weight above 0 is left to estimate from.", "/data")
    if model.family.support.is_real_line:
        y = design.y if design.scored is None else design.y[design.scored]
        require_finite_squares(y[None], [parse_formula(design.spec.formula).response[0].label])
    if not model.predictor.is_linear:
        return
    rows = slice(None) if is_counted.all() else is_counted
    free = np.flatnonzero(~held.is_known[: len(design.x)])
    x = (design.x if len(free) == len(design.x) else design.x[free])[:, rows]
    names, signs = [design.fixed_names[index] for index in free], model.family.get_separation_signs(design)[rows]
    if model.family.support.has_ordered_categories:
        x, names, signs = _expand_thresholds(design.y[rows], x, names, held)
    require_finite_squares(x, names)
    require_full_rank(x, names)
    require_no_separation(x, signs, names)
    for grouping in design.groupings:
        for block in grouping.blocks:
            terms = slice(block[0], block[-1] + 1)
            if grouping.terms[terms] != ("1",):
                z, effect_names = grouping.z[terms, rows], [f"{term}|{grouping.name}" for term in grouping.terms[terms]]
                require_finite_squares(z, effect_names)
                require_full_rank(z, effect_names)


def _expand_thresholds(
    y: np.ndarray, x: np.ndarray, names: list[str], held: PartialParameters
) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Return the design matrix, names and separation signs of the binary problem that an ordinal one implies.

    The probability of level k increases with threshold[k] - eta and decreases with threshold[k - 1] - eta, so each
    row becomes one row for each adjacent threshold.
    """
    indices = np.flatnonzero(held.match_kind("threshold"))
    free_names = {k: held.parameters[index].name for k, index in enumerate(indices) if not held.is_known[index]}
    for level in np.flatnonzero(np.bincount(y.astype(int), minlength=len(indices) + 1) == 0).tolist():
        if adjacent := [free_names[k] for k in (level - 1, level) if k in free_names]:
            detail = (
                f"No row is at level {level + 1} of the response, so {format_names(adjacent)} cannot be estimated. "
                "Leave that level out of `levels`."
            )
            raise MarglikError("no_finite_estimate", detail, "/model/levels")
    has_upper, has_lower = np.flatnonzero(y < len(indices)), np.flatnonzero(y > 0)
    indicators = np.r_[y[has_upper], y[has_lower] - 1] == np.array(list(free_names))[:, None]
    signs = np.r_[np.ones(len(has_upper)), -np.ones(len(has_lower))]
    return np.vstack([indicators, -x[:, np.r_[has_upper, has_lower]]]), [*free_names.values(), *names], signs

"""Each parameter's natural scale, which makes finite-difference steps independent of the units of the data."""

import numpy as np

from marglik.design.design import Grouping
from marglik.likelihood.protocol import Likelihood
from marglik.model.effects import Normal
from marglik.model.parameters import ParameterValues
from marglik.model.predictors import LinearPredictor, NonlinearPredictor

# A heuristic for the parameters of a nonlinear mean. A large one is scaled by a share of its magnitude. One of ordinary
# size may be a logarithm, whose magnitude says nothing about its scale, so that share is kept within a range.
MAGNITUDE_SHARE, _MAX_LOGARITHM, _LOGARITHM_SCALE_RANGE = 0.3, 10, (0.1, 0.5)


def estimate_nonlinear_scales(parameters: np.ndarray) -> np.ndarray:
    scales = MAGNITUDE_SHARE * np.abs(parameters)
    return np.where(np.abs(parameters) > _MAX_LOGARITHM, scales, np.clip(scales, *_LOGARITHM_SCALE_RANGE))


def compute_effect_scales(likelihood: Likelihood, values: ParameterValues) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the changes in the fixed effects, and in each grouping's effects, that change a density appreciably."""
    model, design = likelihood.model, likelihood.design
    groupings = [grouping for grouping in design.groupings if grouping.terms]
    match model.predictor:
        case LinearPredictor():
            return _compute_linear_scales(likelihood, values, groupings)
        case NonlinearPredictor():
            fixed = estimate_nonlinear_scales(values.named[values.transform.sections.fixed])
            return fixed, [fixed[[design.fixed_names.index(term) for term in grouping.terms]] for grouping in groupings]
        case other:
            raise other.build_unsupported_error("parameter scales")


def _compute_linear_scales(
    likelihood: Likelihood, values: ParameterValues, groupings: list[Grouping]
) -> tuple[np.ndarray, list[np.ndarray]]:
    model, design = likelihood.model, likelihood.design
    predictor_scale, z_sizes = 1.0, [_compute_root_mean_squares(grouping.z) for grouping in groupings]
    if model.predictor.is_additive:  # the predictor has the response's unit
        predictor_scale = model.family.compute_residual_scale(design, model.get_residual_values(values))
        for distribution, sizes in zip(model.distributions, z_sizes, strict=True):
            for (i, _), entry in distribution.factor.items() if isinstance(distribution, Normal) else ():
                predictor_scale = max(predictor_scale, abs(values.inputs[entry]) * sizes[i])
    return predictor_scale / _compute_root_mean_squares(design.x), [predictor_scale / sizes for sizes in z_sizes]


def compute_parameter_scales(likelihood: Likelihood, values: ParameterValues) -> np.ndarray:
    """Return a scale for each parameter, in the form (sd or var, cor or cov) in which `values` names it."""
    fixed_scales, grouping_scales = compute_effect_scales(likelihood, values)
    parameters, named = values.transform.parameters, values.named
    is_positive = np.array([parameter.kind in ("sd", "var", "positive") for parameter in parameters], bool)
    scales = np.where(is_positive & (named != 0), np.abs(named), 1.0)
    scales[: len(fixed_scales)] = fixed_scales
    distributions, sections = likelihood.model.distributions, values.transform.sections.distributions
    for distribution, section, effect_scales in zip(distributions, sections, grouping_scales, strict=True):
        if isinstance(distribution, Normal):
            diagonal = slice(section.start, section.start + len(effect_scales))
            powers = np.array([1 + (parameter.kind == "var") for parameter in parameters[diagonal]])
            sds = named[diagonal] ** (1 / powers)
            scales[diagonal] = np.maximum(sds, effect_scales) ** powers
            for index, (a, b) in enumerate(distribution.correlations, diagonal.stop):
                is_covariance = parameters[index].kind == "cov"
                scales[index] = (sds[a] * sds[b] or effect_scales[a] * effect_scales[b]) if is_covariance else 1.0
    return scales


def _compute_root_mean_squares(matrix: np.ndarray) -> np.ndarray:
    """Return each row's root mean square, or 1 for a row of zeros."""
    sizes = np.sqrt(np.einsum("ij,ij->i", matrix, matrix) / max(matrix.shape[1], 1))
    return np.where(sizes > 0, sizes, 1.0)

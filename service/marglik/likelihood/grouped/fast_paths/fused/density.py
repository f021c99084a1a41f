"""Replaces an integrand's interpreted log density with the fused kernel, for the models that it supports."""

import functools
from dataclasses import replace

import numpy as np
from scipy.special import gammaln, logit

from marglik.likelihood.grouped.fast_paths.features import (
    ANY_VALUE,
    COMMON_FEATURES,
    SupportedFeatures,
    has_only_supported_features,
)
from marglik.likelihood.grouped.fast_paths.fused.density_kernel import evaluate_log_density
from marglik.likelihood.grouped.fast_paths.fused.predictors import FusedRows
from marglik.likelihood.grouped.fast_paths.kernel_codes import BETA, CLOGLOG, LOGIT, POISSON, PROBIT
from marglik.model.block import Block
from marglik.model.construction import Construction
from marglik.model.effects import Discrete, LogGamma, Mixture, Normal
from marglik.model.families import DensityKernel
from marglik.model.families.expressions import BETA_NORMALISER, BETA_PRECISION
from marglik.model.model import Model
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.calculus import differentiate
from marglik.numerics.constants import EPSILON
from marglik.numerics.lanes import LANES
from marglik.numerics.special import FAST_EXP_ERROR
from marglik.numerics.symbolic import ONE, Expr, substitute
from marglik.quadrature.integrand import Integrand, make_node_symbol

_KERNEL_CODES = {
    DensityKernel.BERNOULLI_LOGIT: LOGIT,
    DensityKernel.BERNOULLI_PROBIT: PROBIT,
    DensityKernel.BERNOULLI_CLOGLOG: CLOGLOG,
    DensityKernel.POISSON_LOG: POISSON,
    DensityKernel.BETA_LOGIT: BETA,
}
FUSED_DENSITY_FEATURES: SupportedFeatures = {
    **COMMON_FEATURES,
    "density_kernel": _KERNEL_CODES,
    "construction": (Construction.SUBJECT, Construction.OBSERVATION),
    "level_count": ANY_VALUE,
    # The effects must be affine in the coordinates, and have light tails: at a huge eta, y eta cancels every digit.
    "distribution": (Normal, Mixture, Discrete, LogGamma),
    "spec.random_effects.points": ANY_VALUE,
    "spec.random_effects.probabilities": ANY_VALUE,
}

# The kernel cancels terms that the interpreted density never forms, such as y eta against log y!. Their magnitudes are
# estimated heuristically, for predictors up to about _TYPICAL_PREDICTOR, and scaled up where a loading is larger.
# The calibration benchmark checks that the resulting error estimates cover the true errors.
_TYPICAL_PREDICTOR = 4
_ROW_MAGNITUDE = 8  # of a Bernoulli or Poisson row's terms other than y eta and log y!
_BETA_ROW_MAGNITUDE = 32  # of Stirling's remainders; a beta row's other terms are proportional to the precision
_MAX_ROUNDING_SHARE = 1 / 8  # of the tolerance; above it the interpreter is used
# Logit rows use `fast_exp` for integrals that are sampled, if its error over the longest group is this small a share.
_MAX_FAST_EXP_SHARE, _MAX_UNSAMPLED_EFFECTS = 1 / 50, 4


class _FusedColumns:
    """The kernel's inputs that do not depend on the parameters."""

    def __init__(self, block: Block, kernel_code: int) -> None:
        design, self.kernel_code = block.design, kernel_code
        starts, stops = block.step_ranges[:, 0], block.step_ranges[:, 1]
        self.y, self.constants, row_magnitudes = design.y, None, _ROW_MAGNITUDE + _TYPICAL_PREDICTOR * design.y
        if kernel_code == POISSON:
            self.constants = -gammaln(design.y + 1)
            row_magnitudes -= self.constants
        elif kernel_code == BETA:
            self.y, self.log_complements = logit(design.y), np.log1p(-design.y)
            row_magnitudes = 1 - self.log_complements
        self.magnitudes = np.add.reduceat(row_magnitudes, starts)
        self.max_rounding = 4 * EPSILON * self.magnitudes.max()
        self.row_capacity = -(-int((stops - starts).max()) // LANES) * LANES
        terms = [(term, z) for grouping in design.groupings for term, z in zip(grouping.terms, grouping.z, strict=True)]
        self.z_addresses = np.array([0 if term == "1" else z.ctypes.data for term, z in terms], np.int64)


def fuse_density(block: Block, integrand: Integrand, tolerance: float) -> Integrand:
    """Return `integrand` unchanged if the model is unsupported, or if the kernel's rounding error is too large."""
    columns = block.get_prepared(_build_columns)
    if columns is None:
        return integrand
    model, capacity = block.model, columns.row_capacity
    symbols = model.parameter_space.internal_symbols[block.design.fixed.width :]
    parameters = {parameter: integrand.inputs[parameter] for parameter in symbols}
    loadings = evaluate_expressions(_build_loadings(model), parameters)
    magnitude_scale = max(1.0, np.abs(loadings).max() / _TYPICAL_PREDICTOR)
    constants, precision = columns.constants, 0.0
    if columns.kernel_code == BETA:
        precision = float(integrand.inputs[BETA_PRECISION])
        normaliser = evaluate_expressions([BETA_NORMALISER], parameters)[0]
        constants = normaliser + (precision - 2) * columns.log_complements - columns.y
        magnitude_scale *= _BETA_ROW_MAGNITUDE + precision
    if columns.max_rounding * magnitude_scale > _MAX_ROUNDING_SHARE * tolerance:
        return integrand

    use_fast_exp = (
        columns.kernel_code == LOGIT
        and model.integrated_effect_count > _MAX_UNSAMPLED_EFFECTS
        and capacity * FAST_EXP_ERROR < _MAX_FAST_EXP_SHARE * float(tolerance)
    )
    magnitudes = columns.magnitudes * magnitude_scale + use_fast_exp * capacity * FAST_EXP_ERROR / (4 * EPSILON)

    def build_rows() -> FusedRows:
        rows = FusedRows(
            kernel_code=columns.kernel_code,
            use_fast_exp=use_fast_exp,
            eta=integrand.inputs[model.predictor.column],
            y=columns.y,
            constants=constants,
            precision=precision,
            term_count=len(columns.z_addresses),
            z=columns.z_addresses,
            has_only_intercepts=not columns.z_addresses.any(),
            loadings=loadings,
            row_capacity=capacity,
        )
        rows.allocate_fields(
            base=capacity,
            factors=2 * capacity,
            slopes=model.coordinate_count * capacity,
            lattice_table=LANES * capacity,
            table=LANES * capacity,
            linear_coefficients=model.coordinate_count,
        )
        return rows

    return replace(integrand, fused_density=(evaluate_log_density(), build_rows), magnitudes=magnitudes)


def _build_columns(block: Block) -> _FusedColumns | None:
    density_kernel = block.model.family.density_kernel
    if density_kernel is None or not has_only_supported_features(block, FUSED_DENSITY_FEATURES):
        return None
    return _FusedColumns(block, _KERNEL_CODES[density_kernel])


@functools.lru_cache(256)
def _build_loadings(model: Model) -> list[Expr]:
    """Return, for each random term, its effect's slope in each coordinate and then its value at 0."""
    effects = [effect for slots in model.layout.effects for effect in slots[0]]
    coordinates = [make_node_symbol(c) for c in range(model.coordinate_count)]
    columns = [differentiate(effects, {coordinate: ONE}) for coordinate in coordinates]
    columns.append(substitute(effects, dict.fromkeys(coordinates, 0)))
    return [column[term] for term in range(len(effects)) for column in columns]

"""The map from a fit's coordinates to the model's parameters.

The coordinates have no bounds and do not depend on the units of the data. A boundary, such as a variance of 0, is an
interior point about which the likelihood is symmetric, so the optimiser can converge to it.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from marglik.analysis.fit.parameterisation.axes import AxisList, ParameterAxis
from marglik.analysis.fit.parameterisation.cholesky import CholeskyBlock, build_factor, build_named_parameter
from marglik.analysis.fit.parameterisation.serial_correlation import SerialCorrelation
from marglik.analysis.fit.partial_parameters import PartialParameters, build_index_matrix
from marglik.analysis.fit.starting_values.initial_estimate import InitialEstimate
from marglik.errors import MarglikError
from marglik.likelihood.protocol import Likelihood
from marglik.model.effects import Normal
from marglik.model.parameters import ParameterValues
from marglik.numerics import symbolic as sym
from marglik.numerics.calculus import ChangeOfVariables
from marglik.numerics.symbolic import Expr

# Heuristic limits on an sd under a nonlinear link. At such sds the inverse link acts as a step function, so larger ones
# change nothing. The limit is lower with several effects, whose integrals are then expensive.
_MAX_SINGLE_SD_DISTANCE, _MAX_JOINT_SD_DISTANCE = 1000, 100


class FitCoordinates:
    """The leading axes are orthonormal combinations of the free fixed effects. The other parameters are expressions
    of the remaining axes.
    """

    def __init__(
        self, likelihood: Likelihood, start: ParameterValues, held: PartialParameters, initial: InitialEstimate
    ) -> None:
        model, transform = likelihood.model, start.transform
        self.start, self._model, self._basis = start, model, initial.fixed_basis
        self._fixed_count, self._free_count = transform.fixed_count, self._basis.shape[1]
        builder = _AxisBuilder(likelihood, start, held, initial)
        self._to_internal = ChangeOfVariables(builder.internal_expressions, builder.axes.symbols)
        self._to_named = ChangeOfVariables(builder.named_expressions, builder.axes.symbols)
        self.serial_correlation = builder.serial_correlation
        free = [transform.parameters[index] for index in np.flatnonzero(~held.is_known[transform.sections.fixed])]
        self.axes = [*(ParameterAxis(parameter.name, parameter=parameter) for parameter in free), *builder.axes]
        self.origin = np.array([axis.start for axis in self.axes])
        self.requested_point = np.array(
            [a.start if a.requested_start is None else a.requested_start for a in self.axes]
        )
        self.linear_axis_count = self._free_count if model.predictor.is_linear else 0
        # A random effect on a parameter smooths the likelihood in it.
        random_terms = {term for distribution in model.distributions for term in distribution.effects.terms}
        self.nonsmooth_axes = [
            index
            for index, parameter in enumerate(free)
            if parameter.symbol in likelihood.nonsmooth_parameters and parameter.name not in random_terms
        ]

    def get_axis_index(self, name: str) -> int | None:
        return next((index for index, axis in enumerate(self.axes) if axis.name == name), None)

    def convert_fixed_change(self, change: np.ndarray) -> np.ndarray:
        """Return the step along the axes that changes the free fixed effects by `change`."""
        step = np.zeros(len(self.axes))
        step[: self._free_count] = np.linalg.lstsq(self._basis[: self._fixed_count], change, rcond=0)[0]
        return step

    def build_point(self, point: np.ndarray) -> FitPoint:
        """Raise `invalid_parameters` if `point` gives no valid model."""
        internal, space = self.compute_internal(point), self._model.parameter_space
        if not np.isfinite(internal).all():
            raise MarglikError("invalid_parameters", "The held values make no covariance matrix.", "/hold")
        residual = zip(space.residual, internal[space.sections.residual].tolist(), strict=True)
        self._model.family.validate_parameters({parameter.name: value for parameter, value in residual})
        return FitPoint(self, point, internal)

    def compute_internal(self, point: np.ndarray) -> np.ndarray:
        return self._compute_values(point, self._to_internal)

    def compute_named(self, point: np.ndarray) -> np.ndarray:
        return self._compute_values(point, self._to_named)

    def compute_internal_jacobian(self, point: np.ndarray) -> np.ndarray:
        return self._compute_jacobian(point, self._to_internal)

    def compute_named_jacobian(self, point: np.ndarray) -> np.ndarray:
        return self._compute_jacobian(point, self._to_named)

    def compute_curvature_term(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the sum over k of gradient[k] times the Hessian of internal parameter k in the coordinates."""
        matrix, rest = np.zeros((len(point),) * 2), slice(self._free_count, None)
        matrix[rest, rest] = self._to_internal.compute_curvature_term(point[rest], gradient[self._fixed_count :])
        return matrix

    def _compute_values(self, point: np.ndarray, change: ChangeOfVariables) -> np.ndarray:
        values = np.concatenate(
            [self.start.named[: self._fixed_count], change.compute_value(point[self._free_count :])]
        )
        values[: len(self._basis)] += self._basis @ point[: self._free_count]
        return values

    def _compute_jacobian(self, point: np.ndarray, change: ChangeOfVariables) -> np.ndarray:
        rest = change.compute_jacobian(point[self._free_count :])
        matrix = np.zeros((self._fixed_count + len(rest), len(point)))
        matrix[: len(self._basis), : self._free_count] = self._basis
        matrix[self._fixed_count :, self._free_count :] = rest
        return matrix


@dataclass(frozen=True)
class FitPoint:
    """A point in a fit's coordinates, as the `ParameterPoint` that `likelihood.derivatives` differentiates at."""

    coordinates: FitCoordinates
    point: np.ndarray
    internal: np.ndarray

    @functools.cached_property
    def _jacobian(self) -> np.ndarray:
        return self.coordinates.compute_internal_jacobian(self.point)

    def compute_jacobian(self) -> np.ndarray:
        return self._jacobian

    def transform_hessian(self, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        curvature_term = self.coordinates.compute_curvature_term(self.point, gradient)
        return self._jacobian.T @ hessian @ self._jacobian + curvature_term


class _AxisBuilder:
    """Creates the axes of the free parameters other than the fixed effects, and expresses those parameters in them."""

    def __init__(
        self, likelihood: Likelihood, start: ParameterValues, held: PartialParameters, initial: InitialEstimate
    ) -> None:
        self._model, self._design, self._start, self._held = likelihood.model, likelihood.design, start, held
        self.axes = AxisList()
        self.serial_correlation: SerialCorrelation | None = None
        self._expressions: dict[int, Expr] = {}  # by the named parameter's index; an sd may have either sign
        self._factor_entries: dict[Expr, Expr] = {}  # by the internal parameter's symbol
        transform = start.transform
        sections, indices = transform.sections, range(len(transform.parameters))
        for index in indices[sections.residual]:
            self._add_parameter(index, initial.values[index])
        for distribution, section, basis in zip(
            self._model.distributions, sections.distributions, initial.effect_bases, strict=True
        ):
            if isinstance(distribution, Normal):
                self._add_normal_effects(distribution, section.start, basis)
                continue
            for index in indices[section]:  # the first parameter is the scale, and the others are shapes
                scale_name = transform.names[section.start] if index > section.start else None
                self._add_parameter(index, basis[0, 0], scale_name)

        held_values = {int(index): sym.as_expression(held.values[index]) for index in np.flatnonzero(held.is_known)}
        named = [(self._expressions | held_values)[index] for index in indices[sections.non_fixed]]
        internal = sym.substitute(transform.internal_expressions, dict(zip(transform.symbols, named, strict=True)))
        symbols = transform.space.internal_symbols[sections.fixed.stop :]
        self.internal_expressions = [
            self._factor_entries.get(s, value) for s, value in zip(symbols, internal, strict=True)
        ]
        self.named_expressions = [
            sym.absolute(value) if parameter.kind == "sd" else value
            for parameter, value in zip(transform.parameters[sections.non_fixed], named, strict=True)
        ]

    def _add_parameter(self, index: int, unit: float, scaled_by: str | None = None) -> None:
        parameter, value = self._start.transform.parameters[index], float(self._start.named[index])
        if self._held.is_known[index]:
            expression = sym.as_expression(value)
        elif parameter.kind == "threshold" and index - 1 in self._expressions:
            increment = self.axes.add_excess(parameter, value, self._start.named[index - 1])
            expression = self._expressions[index - 1] + increment
        elif parameter.kind == "threshold":
            expression = self.axes.add_axis(parameter, value)
        elif parameter.kind == "cor":
            expression = self._add_residual_correlation(index)
        elif parameter.kind == "sd" and not parameter.has_strict_bounds:
            expression = self.axes.add_scale(parameter, value, unit)
        else:
            expression = parameter.minimum + self.axes.add_excess(parameter, value, parameter.minimum, scaled_by)
        self._expressions[index] = expression

    def _add_residual_correlation(self, index: int) -> Expr:
        parameter, value = self._held.parameters[index], float(self._start.named[index])
        if self._model.correlation == "exchangeable":  # positive definite for n rows if cor > -1 / (n - 1)
            lower = -1 / max(self._design.count_observations().max() - 1, 1)
            return self.axes.add_correlation(parameter, value, lower)
        self.serial_correlation = SerialCorrelation.from_design(self._design)
        return self.serial_correlation.add_axis(self.axes, parameter, value)

    def _add_normal_effects(self, distribution: Normal, first: int, basis: np.ndarray) -> None:
        start_factor, parameters = np.zeros_like(basis), np.array(self._start.transform.parameters, object)
        for position, entry in distribution.factor.items():
            start_factor[position] = self._start.inputs[entry]
        max_distance = self._get_max_sd_distance()
        for terms in distribution.effects.blocks:
            square = np.ix_(terms, terms)
            indices = build_index_matrix(distribution, first)[square]
            held = self._held.values[indices]
            block = CholeskyBlock(parameters[indices], held, start_factor[square], basis[square], max_distance)
            rows = build_factor(self.axes, block)
            for i, row in enumerate(rows):
                for j, entry in enumerate(row):
                    self._factor_entries[distribution.factor[terms[i], terms[j]]] = entry
                    self._expressions[indices[i, j]] = build_named_parameter(rows, i, j)

    def _get_max_sd_distance(self) -> float:
        model = self._model
        if not model.predictor.is_linear or model.predictor.is_additive or model.family.is_quadratic:
            return math.inf
        return _MAX_SINGLE_SD_DISTANCE if model.integrated_effect_count == 1 else _MAX_JOINT_SD_DISTANCE

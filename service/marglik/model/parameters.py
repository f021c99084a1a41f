"""Transforms a request's named parameters to the internal ones that the integrand reads, and derivatives back.

The two vectors differ only in the parameters of the random effects. A request may give sds or variances, and
correlations or covariances; internally a normal distribution is the Cholesky factor of its covariance matrix.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marglik.errors import MarglikError
from marglik.model.effects import Normal, RandomEffectDistribution
from marglik.model.naming import ParameterMatcher, get_request_symbol
from marglik.model.parameter import Parameter
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.calculus import ChangeOfVariables
from marglik.numerics.symbolic import Expr, find_symbols

# The smallest eigenvalue of a correlation matrix may be this far below 0, since its entries are rounded.
_EIGENVALUE_TOLERANCE = 1e-12
# The derivatives of a Cholesky factor diverge as the smallest eigenvalue tends to 0. Below this heuristic threshold
# the likelihood is differentiated in the matrix's correlations by finite differences.
_SINGULAR_EIGENVALUE = 1e-4
_MAX_LISTED_NAMES = 200
_MAX_LISTED_CHARACTERS = 20 * _MAX_LISTED_NAMES


@dataclass(frozen=True)
class ParameterSections:
    """The slices of a parameter vector. Its order is: fixed, family, correlation, then each of `distributions`."""

    fixed: slice  # the parameters of the predictor
    family: slice
    thresholds: slice  # the leading part of `family`, for an ordinal response
    correlation: slice  # of the residuals
    distributions: tuple[slice, ...]  # of each grouping's effects

    @property
    def locations(self) -> slice:
        """`fixed` and `thresholds`."""
        return slice(self.fixed.start, self.thresholds.stop)

    @property
    def residual(self) -> slice:
        """`family` and `correlation`."""
        return slice(self.family.start, self.correlation.stop)

    @property
    def effects(self) -> slice:
        """All of `distributions`."""
        return slice(self.correlation.stop, (self.correlation, *self.distributions)[-1].stop)

    @property
    def non_fixed(self) -> slice:
        """`residual` and `effects`."""
        return slice(self.fixed.stop, self.effects.stop)


class ParameterSpace:
    """A model's parameters under their default names, and the symbols and sections of the internal vector."""

    def __init__(
        self,
        fixed: Sequence[Parameter],
        family: Sequence[Parameter],
        correlation: Sequence[Parameter],
        distributions: Sequence[RandomEffectDistribution],
    ) -> None:
        self.fixed, self.residual, self.distributions = list(fixed), [*family, *correlation], distributions
        self._counts = (len(fixed), len(family), len(correlation))
        self._threshold_count = sum(parameter.kind == "threshold" for parameter in family)
        self.parameters = [*fixed, *self.residual]
        self.internal_symbols = [parameter.symbol for parameter in self.parameters]
        for distribution in distributions:
            self.parameters += distribution.parameters
            self.internal_symbols += distribution.internal_symbols
        self.sections = self.build_sections([len(distribution.internal_symbols) for distribution in distributions])
        self.names = frozenset(parameter.name for parameter in self.parameters)
        if len(self.names) < len(self.parameters):
            name = Counter(parameter.name for parameter in self.parameters).most_common(1)[0][0]
            detail = f"Two of the model's parameters are both named {name}. Rename a column or a level."
            raise MarglikError("invalid_parameters", detail, "/model/formula")
        self.get_transform = functools.lru_cache(8)(functools.partial(ParameterTransform, self))

    def build_sections(self, distribution_sizes: Sequence[int]) -> ParameterSections:
        """Return the sections of a vector that has `distribution_sizes` entries for the distributions."""
        bounds = itertools.accumulate([*self._counts, *distribution_sizes], initial=0)
        fixed, family, correlation, *distributions = itertools.starmap(slice, itertools.pairwise(bounds))
        thresholds = slice(family.start, family.start + self._threshold_count)
        return ParameterSections(fixed, family, thresholds, correlation, tuple(distributions))

    def read_parameters(self, parameters: Mapping[str, float], pointer: str = "/parameters") -> ParameterValues:
        transform = self.get_transform(tuple(parameters), pointer)
        transform.validate_names()
        return transform.build_values(np.array([parameters[name] for name in transform.names], np.float64))


class ParameterTransform:
    """The map from the named vector to the internal one, for the parameter `names` of one request.

    A parameter that `names` lacks is listed in `missing`, and has its default name in the named vector.
    """

    def __init__(self, space: ParameterSpace, names: Sequence[str], pointer: str = "/parameters") -> None:
        self.space, self.pointer, self.fixed_count = space, pointer, len(space.fixed)
        matcher = ParameterMatcher(names, space.names, pointer)
        for parameter in space.fixed:
            matcher.match_parameter(parameter)
        # The fixed parameters can number thousands and are only copied, so they have no expressions.
        self.internal_expressions = [matcher.match_parameter(parameter) for parameter in space.residual]
        self._correlation_blocks: list[tuple[int, list[Expr]]] = []  # each matrix's size and strict upper triangle
        sizes = [self._match_distribution(distribution, matcher) for distribution in space.distributions]
        self.sections = space.build_sections(sizes)
        self.parameters, self.missing, self.unknown = matcher.matched, matcher.missing, matcher.unknown
        self.names = [parameter.name for parameter in self.parameters]
        self.symbols = [get_request_symbol(name) for name in self.names[self.sections.non_fixed]]
        correlations = [entry for _, triangle in self._correlation_blocks for entry in triangle]
        self._outputs = [*self.internal_expressions, *correlations]

    def _match_distribution(self, distribution: RandomEffectDistribution, matcher: ParameterMatcher) -> int:
        """Append the distribution's internal expressions, and return its number of named parameters."""
        previous_count = len(matcher.matched)
        if isinstance(distribution, Normal):
            sds, correlations = distribution.match_covariance_parameters(matcher)
            self.internal_expressions += distribution.build_cholesky_factor(sds, correlations)
            self._correlation_blocks += [
                (len(block), [entry for (row, _), entry in correlations.items() if row in block])
                for block in distribution.effects.blocks
                if len(block) > 1
            ]
        else:
            self.internal_expressions += distribution.match_parameters(matcher)
        return len(matcher.matched) - previous_count

    def validate_names(self, *, allow_missing: bool = False) -> None:
        messages = [f"Unknown: {_format_names(self.unknown)}."] if self.unknown else []
        messages += [f"Missing: {_format_names(self.missing)}."] if self.missing and not allow_missing else []
        if messages:
            expected = _format_names([parameter.name for parameter in self.space.parameters])
            detail = f"{' '.join(messages)} The model's parameters are: {expected}."
            raise MarglikError("invalid_parameters", detail, self.pointer)

    def build_values(self, named: np.ndarray) -> ParameterValues:
        """Transform `named`. Raises if a value is out of bounds or a covariance matrix is indefinite."""
        non_fixed = self.sections.non_fixed
        values = named[non_fixed].tolist()
        for parameter, value in zip(self.parameters[non_fixed], values, strict=True):
            if not parameter.is_within_bounds(value):
                detail = f"{parameter.name} is {value!r}, but must be {parameter.describe_bounds()}."
                raise MarglikError("invalid_parameters", detail, self.pointer)
        outputs = evaluate_expressions(self._outputs, dict(zip(self.symbols, values, strict=True)))[:, 0]
        count = len(self.internal_expressions)
        internal = np.concatenate([named[self.sections.fixed], outputs[:count]])
        return ParameterValues(self, named, internal, self._validate_correlations(outputs[count:]))

    def _validate_correlations(self, correlations: np.ndarray) -> frozenset[str]:
        """Require positive semi-definite matrices, and return the parameter names of the nearly singular ones."""
        singular_names: list[str] = []
        for size, triangle in self._correlation_blocks:
            entries, correlations = correlations[: len(triangle)], correlations[len(triangle) :]
            eigenvalue = _compute_min_eigenvalue(size, entries)
            if eigenvalue >= _SINGULAR_EIGENVALUE:
                continue
            names = [symbol.value[1] for symbol in find_symbols(*triangle)]
            if eigenvalue < -_EIGENVALUE_TOLERANCE:
                detail = f"{_format_names(names)} do not make a covariance matrix: it is not positive semi-definite."
                raise MarglikError("invalid_parameters", detail, self.pointer)
            singular_names += names
        return frozenset(singular_names)

    @functools.cached_property
    def jet(self) -> ChangeOfVariables:
        """The map without `sections.locations`, where it is the identity. Its Hessians take cubic memory."""
        threshold_count = self.sections.thresholds.stop - self.sections.thresholds.start
        return ChangeOfVariables(self.internal_expressions[threshold_count:], self.symbols[threshold_count:])


@dataclass(frozen=True)
class ParameterValues:
    """One valid point of the parameter space, as both vectors."""

    transform: ParameterTransform
    named: np.ndarray
    internal: np.ndarray
    singular_names: frozenset[str]  # the named parameters of each singular or nearly singular correlation matrix

    @property
    def names(self) -> list[str]:
        return self.transform.names

    @functools.cached_property
    def inputs(self) -> dict[Expr, float]:
        """The internal values by symbol."""
        return dict(zip(self.transform.space.internal_symbols, self.internal.tolist(), strict=True))

    def compute_jacobian(self) -> np.ndarray:
        """Return d internal / d named."""
        return self.transform.jet.compute_jacobian(self.named, leading=self.transform.sections.locations.stop)

    def transform_hessian(self, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        """Return a function's Hessian in the named parameters, from its derivatives in the internal ones."""
        identity_count = self.transform.sections.locations.stop
        return self.transform.jet.transform_hessian(self.named, gradient, hessian, leading=identity_count)


def _compute_min_eigenvalue(size: int, triangle: np.ndarray) -> float:
    """Return the smallest eigenvalue of the correlation matrix with this upper `triangle`; -inf if it is not finite."""
    if not np.isfinite(triangle).all():
        return -np.inf
    if size == 2:
        return 1 - abs(triangle[0])
    matrix = np.eye(size)
    matrix[np.triu_indices(size, 1)] = triangle
    return np.linalg.eigvalsh(matrix, UPLO="U")[0]


def _format_names(names: Sequence[str]) -> str:
    """List `names`, truncated by count and by length, since a batch repeats the message for each parameter set."""
    lengths = itertools.accumulate(map(len, names[:_MAX_LISTED_NAMES]))
    count = max(1, sum(length <= _MAX_LISTED_CHARACTERS for length in lengths))
    text = ", ".join(name[:_MAX_LISTED_CHARACTERS] for name in names[:count])
    return text + (f" and {len(names) - count} more" if len(names) > count else "")

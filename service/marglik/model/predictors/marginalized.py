"""The predictor of a marginalized model (Heagerty 1999)."""

from collections.abc import Mapping, Sequence
from typing import override

import numpy as np

from marglik.design.design import Design
from marglik.errors import MarglikError
from marglik.model.effects import Discrete, LogGamma, Normal, RandomEffectDistribution, StudentT
from marglik.model.effects.layout import list_z_columns
from marglik.model.families import Family
from marglik.model.marginalized.inversion import TaylorCoefficients, solve_conditional_predictor
from marglik.model.marginalized.location import build_closed_form_location, require_moment
from marglik.model.marginalized.shift import RandomShift
from marglik.model.predictors.linear import LinearPredictor
from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.symbolic import ZERO, Expr, symbol

# Besides normal and discrete effects: the distribution for which each link has a closed form.
_CLOSED_FORM_DISTRIBUTIONS = {"log": LogGamma, "identity": StudentT}


class MarginalizedPredictor(LinearPredictor):
    """link(E[Y | b]) = delta + z'b, where delta solves E[h(delta + z'b)] = h(eta) for the inverse link h.

    The column holds eta = x'beta + offset. With v = z'Gz, delta is eta - E[z'b] under the identity link,
    eta - log E[exp(z'b)] under the log link, and eta sqrt(1 + v) under the probit link with normal effects.
    Otherwise it is solved numerically for each row, and the integrand reads its second-order Taylor expansion in
    (eta, v) about the current values. That is exact for the value, the gradient and the Hessian.
    """

    has_marginal_coefficients = True

    def __init__(
        self,
        name: str,
        coefficient_names: Sequence[str],
        family: Family,
        distributions: Sequence[RandomEffectDistribution],
    ) -> None:
        _require_supported(family, distributions)
        super().__init__(name, coefficient_names, family.link)
        z = [list_z_columns(distribution, group) for group, distribution in enumerate(distributions)]
        self._shift, self._mean_shift = RandomShift.from_sequences(distributions, z), family.mean_shift
        self._closed_form_at_zero = build_closed_form_location(self.link, self._shift, ZERO)
        self._taylor_columns = [symbol("column", "predictor", name, field) for field in TaylorCoefficients._fields]

    @override
    def build_fixed_part(self) -> Expr:
        eta, variance = self.column, self._shift.normal_variance
        if self._closed_form_at_zero is not None:
            if self.link.name == "probit":
                return eta * sym.sqrt(1 + variance)
            return eta - (self._closed_form_at_zero + self._mean_shift)
        value, d_e, d_v, d_ee, d_ev, d_vv = self._taylor_columns
        # The displacements have the value 0, and the derivatives of eta and v.
        e, v = eta - sym.stop_gradient(eta), ZERO if variance is ZERO else variance - sym.stop_gradient(variance)
        return value + e * (d_e + 0.5 * d_ee * e + d_ev * v) + v * (d_v + 0.5 * d_vv * v)

    @override
    def compute_columns(
        self, design: Design, coefficients: np.ndarray, inputs: Mapping[Expr, np.ndarray | float]
    ) -> dict[Expr, np.ndarray]:
        columns = super().compute_columns(design, coefficients, inputs)
        return columns | self._compute_taylor_columns({**inputs, **columns})

    @override
    def compute_fixed_part(self, inputs: Mapping[Expr, np.ndarray | float]) -> np.ndarray:
        return evaluate_expressions([self.build_fixed_part()], {**inputs, **self._compute_taylor_columns(inputs)})[0]

    def _compute_taylor_columns(self, inputs: Mapping[Expr, np.ndarray | float]) -> dict[Expr, np.ndarray]:
        if self._closed_form_at_zero is not None:
            require_moment("mean", self.link, self._shift, inputs)
            return {}
        coefficients = solve_conditional_predictor(self.link, self._shift, inputs, np.asarray(inputs[self.column]))
        return dict(zip(self._taylor_columns, coefficients, strict=True))


def _require_supported(family: Family, distributions: Sequence[RandomEffectDistribution]) -> None:
    link_name = family.link.name
    supported = (Normal, Discrete, _CLOSED_FORM_DISTRIBUTIONS.get(link_name, Normal))
    unsupported = [each.spec.distribution for each in distributions if not isinstance(each, supported)]
    if family.support.has_ordered_categories:
        detail = "An ordinal model cannot be marginalized: no single shift keeps every threshold population-averaged."
    elif unsupported:
        detail = f"A marginalized model with the {link_name} link takes no {unsupported[0]} effect; use normal effects."
    else:
        return
    raise MarglikError("unsupported_model", detail, "/model/marginalized")

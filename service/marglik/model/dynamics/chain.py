"""One compartment with first-order elimination, and optionally a depot with first-order absorption.

    dD/dt = -ka D,    dA/dt = ka D - k A

The solutions are the standard ones (Gibaldi and Perrier 1982), rearranged to avoid cancellation as k - ka or either
rate tends to 0. They are written with I(r, t) = (1 - exp(-r t)) / r, which tends to t as r tends to 0.
"""

import math
from dataclasses import dataclass
from typing import override

from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import ONE, ZERO, Expr

ChainAmounts = tuple[Expr, Expr]  # (D, A)

# An infusion into the depot uses a Taylor series while max(k, ka) t is below the threshold. There the first omitted
# term is at most 11 * 0.1^10 / 12! = 2e-18, against a sum near 1/2. Above it, cancellation amplifies the closed form's
# rounding error by about 2 / 0.1 at most.
_SERIES_THRESHOLD, _SERIES_TERMS = 0.1, 10


def build_decay_factor(rate: Expr, time: Expr) -> Expr:
    """Return exp(-rate time)."""
    return ONE if time is ZERO else sym.exp(-(rate * time))


def _integrate_decay(rate: Expr, time: Expr) -> Expr:
    """Return I(rate, time)."""
    return ZERO if time is ZERO else time * sym.decay(rate * time)


@dataclass(frozen=True)
class CompartmentChain:
    """A compartment that receives doses directly, and eliminates drug at the rate k."""

    k: Expr

    @property
    def unit_dose(self) -> ChainAmounts:
        """The amounts just after a bolus of 1."""
        return ZERO, ONE

    @property
    def infusion_steady_state(self) -> ChainAmounts:
        """k times the steady-state amounts under a constant infusion at the rate 1."""
        return ZERO, ONE

    def advance_amounts(self, amounts: ChainAmounts, time: Expr) -> ChainAmounts:
        """Return the amounts after `time` without input."""
        return ZERO, amounts[1] * build_decay_factor(self.k, time)

    def build_infused_amounts(self, time: Expr) -> ChainAmounts:
        """Return the amounts after infusing an empty chain at the rate 1 for `time`."""
        return ZERO, _integrate_decay(self.k, time)

    def accumulate_doses(self, amounts: ChainAmounts, interval: Expr) -> ChainAmounts:
        """Return k times the sum over n >= 0 of `amounts` advanced by n `interval`; the factor k keeps it finite."""
        return ZERO, amounts[1] / _integrate_decay(self.k, interval)


@dataclass(frozen=True)
class AbsorbingChain(CompartmentChain):
    """A compartment that absorbs doses from a depot at the rate ka."""

    ka: Expr
    # One comparison selects the branch of all three, so that their derivatives are consistent at k = ka.
    k_is_slower: Expr
    min_rate: Expr
    rate_difference: Expr  # |ka - k|

    @property
    @override
    def unit_dose(self) -> ChainAmounts:
        return ONE, ZERO

    @property
    @override
    def infusion_steady_state(self) -> ChainAmounts:
        return self.k / self.ka, ONE

    def build_convolution(self, time: Expr, *, reuse_exponentials: bool = False) -> Expr:
        """Return (exp(-k t) - exp(-ka t)) / (ka - k), as exp(-min(k, ka) t) I(|ka - k|, t).

        Set `reuse_exponentials` if the same step also evaluates exp(-k t) and exp(-ka t): that saves a third one.
        """
        if reuse_exponentials:
            decay = sym.where(self.k_is_slower, build_decay_factor(self.k, time), build_decay_factor(self.ka, time))
        else:
            decay = build_decay_factor(self.min_rate, time)
        return decay * _integrate_decay(self.rate_difference, time)

    @override
    def advance_amounts(self, amounts: ChainAmounts, time: Expr) -> ChainAmounts:
        depot, central = amounts
        absorbed = depot * self.ka * self.build_convolution(time, reuse_exponentials=central is not ZERO)
        return depot * build_decay_factor(self.ka, time), central * build_decay_factor(self.k, time) + absorbed

    @override
    def build_infused_amounts(self, time: Expr) -> ChainAmounts:
        max_rate = self.min_rate + self.rate_difference
        closed_form = (_integrate_decay(self.min_rate, time) - self.build_convolution(time)) / max_rate
        # That difference cancels at small times. It equals t^2 sum_n h_n / (n + 2)!, with h_n = sum_i x^i y^(n - i).
        x, y = -(self.k * time), -(self.ka * time)
        x_power, homogeneous, series = ONE, ONE, sym.as_expression(0.5)
        for n in range(1, _SERIES_TERMS):
            x_power = x_power * x
            homogeneous = homogeneous * y + x_power
            series = series + homogeneous * (1 / math.factorial(n + 2))
        uses_series = sym.less(max_rate * time, _SERIES_THRESHOLD)
        return _integrate_decay(self.ka, time), self.ka * sym.where(uses_series, time * time * series, closed_form)

    @override
    def accumulate_doses(self, amounts: ChainAmounts, interval: Expr) -> ChainAmounts:
        absorption_rate = amounts[0] / _integrate_decay(self.ka, interval)  # ka times the accumulated depot amount
        central = amounts[1] + absorption_rate * self.build_convolution(interval)
        return self.k / self.ka * absorption_rate, central / _integrate_decay(self.k, interval)

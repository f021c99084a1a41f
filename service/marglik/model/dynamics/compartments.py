"""The compartments of pk1 and pk2, as a weighted sum of one-compartment chains.

With k10 = cl / v, k12 = q / v and k21 = q / v2, the two-compartment model has the phase rates alpha >= beta that solve

    lambda^2 - (k10 + k12 + k21) lambda + k10 k21 = 0.

If one compartment with the elimination rate k would hold g(k) after some dosing, then by Sylvester's formula the
central compartment holds a g(alpha) + b g(beta), where a = (alpha - k21) / (alpha - beta) and b = 1 - a (Gibaldi and
Perrier 1982). Neither weight is negative, so the concentration keeps its relative accuracy at any time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from marglik.language.kinetics_call import KineticsArguments
from marglik.model.dynamics.chain import AbsorbingChain, CompartmentChain, build_decay_factor
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import ONE, ZERO, Expr, symbol


class Amounts(NamedTuple):
    depot: Expr = ZERO
    central: Expr = ZERO
    peripheral: Expr = ZERO


TransitionMatrix = tuple[Amounts, ...]  # entry i: the amounts that result from a unit amount in compartment i


def combine_amounts(vectors: Sequence[Amounts], coefficients: Sequence[Expr]) -> Amounts:
    """Return sum_i vectors[i] * coefficients[i]: a sum over phases, or a `TransitionMatrix` applied to amounts."""
    by_compartment = zip(*vectors, strict=True)
    return Amounts(*(sym.sum_terms(map(Expr.__mul__, each, coefficients, strict=True)) for each in by_compartment))


@dataclass(frozen=True)
class _Phase:
    """One exponential phase, with its weight in each compartment."""

    chain: CompartmentChain
    absorbing_chain: AbsorbingChain | None
    weights: Amounts  # for drug that entered the central compartment
    weights_over_rate: Amounts  # `weights` divided by the phase's rate; finite even where q = 0 makes that rate 0
    peripheral_weights: Amounts  # for drug that entered the peripheral compartment

    def get_chain(self, *, is_oral: bool) -> CompartmentChain:
        return self.absorbing_chain if is_oral and self.absorbing_chain else self.chain


class CompartmentSystem:
    """The solution of a pk1 or pk2 call. Invalid arguments make every concentration NaN.

    Each quantity that depends only on the arguments is a state of the recurrence, listed with its expression in
    `constants`, so that it is recomputed only when the arguments change. Rates are stored negated, which saves a
    negation in each exponential.
    """

    def __init__(self, arguments: KineticsArguments) -> None:
        self.constants: dict[Expr, Expr] = {}
        cl, v, q, v2, ka = arguments.cl, arguments.v, arguments.q, arguments.v2, arguments.ka
        checks = [sym.less(0, volume) for volume in (v, v2) if volume is not None]
        checks += [sym.less_equal(0, rate) for rate in (cl, q, ka) if rate is not None]
        inverse_volume = sym.where(math.prod(checks, start=ONE), 1 / v, math.nan)
        self.inverse_volume, self._ka = self._store_constant(inverse_volume), ka
        self.depot = None if ka is None else CompartmentChain(-self._store_constant(-ka))
        self._absorption_rate = ZERO if ka is None else self._store_constant(ka)  # a factor, so stored with its sign
        k10 = cl * inverse_volume
        if q is None or v2 is None:
            self.phases = [self._build_phase(k10, Amounts(central=ONE), Amounts(central=1 / k10), Amounts())]
        else:
            self.phases = self._build_two_phases(k10, q * inverse_volume, q / v2, v2 * inverse_volume)
        self.amounts = Amounts(
            ZERO if ka is None else symbol("state", "depot"),
            symbol("state", "central"),
            ZERO if q is None else symbol("state", "peripheral"),
        )

    def build_transition(self, time: Expr, *, only_depot: bool = False) -> TransitionMatrix:
        """Return the transition over `time`. Set `only_depot` if only its first entry is used, to save an exp."""
        decays = [build_decay_factor(phase.chain.k, time) for phase in self.phases]
        absorbed = [
            ZERO
            if chain is None
            else self._absorption_rate * chain.build_convolution(time, reuse_exponentials=not only_depot)
            for chain in (phase.absorbing_chain for phase in self.phases)
        ]
        weights = [phase.weights for phase in self.phases]
        depot_decay = build_decay_factor(self.depot.k, time) if self.depot else ZERO
        return (
            combine_amounts(weights, absorbed)._replace(depot=depot_decay),
            combine_amounts(weights, decays),
            combine_amounts([phase.peripheral_weights for phase in self.phases], decays),
        )

    def build_amounts(
        self, build_chain_amount: Callable[[CompartmentChain], Expr], *, is_oral: bool, is_times_rate: bool = False
    ) -> Amounts:
        """Return the amounts after some dosing. `build_chain_amount` gives g(k), or k g(k) if `is_times_rate`."""
        weights = [phase.weights_over_rate if is_times_rate else phase.weights for phase in self.phases]
        by_phase = [build_chain_amount(phase.get_chain(is_oral=is_oral)) for phase in self.phases]
        amounts = combine_amounts(weights, by_phase)
        if is_oral and self.depot:
            return amounts._replace(depot=build_chain_amount(self.depot) / (self.depot.k if is_times_rate else ONE))
        return amounts

    def _store_constant(self, value: Expr) -> Expr:
        """Return the state that holds `value`, and add one to `constants` if there is none."""
        if value.op == "constant":
            return value
        states = {expression: state for state, expression in self.constants.items()}
        state = states.get(value, symbol("state", "constant", len(self.constants)))
        self.constants[state] = value
        return state

    def _build_phase(
        self, k: Expr, weights: Amounts, weights_over_rate: Amounts, peripheral_weights: Amounts
    ) -> _Phase:
        store = self._store_constant
        rate, absorbing_chain = -store(-k), None
        if (ka := self._ka) is not None and self.depot:
            k_is_slower = sym.less(k, ka)
            min_rate, difference = sym.where(k_is_slower, k, ka), sym.where(k_is_slower, ka - k, k - ka)
            absorbing_chain = AbsorbingChain(
                rate, self.depot.k, store(k_is_slower), -store(-min_rate), store(difference)
            )
        stored = (Amounts(*map(store, each)) for each in (weights, weights_over_rate, peripheral_weights))
        return _Phase(CompartmentChain(rate), absorbing_chain, *stored)

    def _build_two_phases(self, k10: Expr, k12: Expr, k21: Expr, volume_ratio: Expr) -> list[_Phase]:
        """Return the phases alpha and beta, without a subtraction that cancels. `volume_ratio` is v2 / v."""
        mean_rate = 0.5 * (k10 + k12 + k21)
        # If every rate is 0 the phases coincide, and any weights that sum to 1 are correct.
        is_static = sym.equal(mean_rate, 0)
        offset = sym.where(is_static, 1, 0.5 * (k10 + k12 - k21))  # mean_rate - k21
        half_gap = sym.sqrt(offset * offset + k12 * k21)  # (alpha - beta) / 2
        inverse_gap, alpha = 0.5 / half_gap, mean_rate + half_gap
        beta = k10 * k21 / alpha
        # alpha - k21 and k21 - beta are half_gap +- offset. Their product is k12 k21, which gives the smaller one.
        is_b_larger = sym.less(offset, 0)
        larger_part = half_gap + sym.where(is_b_larger, -offset, offset)
        major, minor = larger_part * inverse_gap, k12 * k21 / larger_part * inverse_gap
        a, b = sym.where(is_b_larger, minor, major), sym.where(is_b_larger, major, minor)
        to_peripheral, to_central = k12 * inverse_gap, k21 * inverse_gap
        to_central_over_beta = alpha / k10 * inverse_gap  # since alpha beta = k10 k21
        b_over_beta = sym.where(is_b_larger, major / beta, k12 / larger_part * to_central_over_beta)
        return [
            self._build_phase(
                sym.where(is_static, 0, alpha),
                Amounts(ZERO, a, -to_peripheral),
                Amounts(ZERO, a / alpha, -to_peripheral / alpha),
                Amounts(ZERO, -to_central, b),
            ),
            self._build_phase(
                beta,
                Amounts(ZERO, b, to_peripheral),
                Amounts(ZERO, b_over_beta, volume_ratio * to_central_over_beta),
                Amounts(ZERO, to_central, a),
            ),
        ]

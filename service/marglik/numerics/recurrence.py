"""A log density written as a recurrence over a group's rows, and the recurrence of its derivatives.

The first element of a symbol's key says how the symbol varies: "column" between steps, "node" between quadrature
nodes, and "state" with both. States start at 0. Any other symbol is a scalar.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from marglik.numerics.calculus import differentiate, find_differentiable_symbols
from marglik.numerics.symbolic import ZERO, Expr, substitute, symbol

Seeds = tuple[tuple[Expr, Expr], ...]  # a direction, as (symbol, tangent) pairs


@dataclass(frozen=True)
class RecurrenceStep:
    """The expressions of one kind of step. All of them read the states as they were before the step."""

    terms: tuple[Expr, ...] = ()  # added to the sums; the first sum is the log density
    updates: tuple[tuple[Expr, Expr], ...] = ()  # (state, its next value)
    outputs: tuple[Expr, ...] = ()  # returned for each step
    # For events whose time depends on the node, such as a dose with a random lag:
    pending_condition: Expr | None = None  # the step stays pending while this is nonzero at any node
    resumes_pending: bool = False  # the pending steps run again after this one, each with its own columns
    clears_pending: bool = False  # the pending steps are dropped before this one

    @property
    def expressions(self) -> list[Expr]:
        conditions = [] if self.pending_condition is None else [self.pending_condition]
        return [*self.terms, *self.outputs, *conditions, *(value for _, value in self.updates)]

    def substitute_symbols(self, replacements: dict[Expr, Expr]) -> RecurrenceStep:
        substituted = dict(zip(self.expressions, substitute(self.expressions, replacements), strict=True))
        return replace(
            self,
            terms=tuple(substituted[term] for term in self.terms),
            updates=tuple((state, substituted[value]) for state, value in self.updates),
            outputs=tuple(substituted[output] for output in self.outputs),
            pending_condition=None if self.pending_condition is None else substituted[self.pending_condition],
        )


@dataclass(frozen=True)
class Recurrence:
    steps: tuple[RecurrenceStep, ...] = ()  # one for each kind of step
    prior: tuple[Expr, ...] = (ZERO,)  # added to the sums once; it reads no column or state


def list_index_pairs(count: int) -> list[tuple[int, int]]:
    """Return the indices (a, b) of a lower triangle, with b <= a < count, in row order."""
    return [(a, b) for a in range(count) for b in range(a + 1)]


@functools.lru_cache(256)
def build_sensitivities(
    recurrence: Recurrence, directions: tuple[Seeds, ...], channels: tuple[Expr, ...], order: int
) -> Recurrence:
    """Return the recurrence whose sums are the derivatives of the log density, up to `order` 1 or 2.

    These are forward sensitivities. For an update s <- f(s, p) and a term g(s, p), each direction dp adds a state
    ds <- f_s ds + f_p dp and a sum of g_s ds + g_p dp. The sums are the derivative along each of `directions`, then the
    second derivative for each of `list_index_pairs`.

    `channels` are columns that no state depends on. Derivatives with respect to them are outputs of each step: first
    one for each channel, then one for each channel and (channel or direction).
    """
    dependent_states = _find_dependent_states(recurrence, directions)

    def get_tangent_state(state: Expr, *direction_indices: int) -> Expr:
        is_nonzero = all(state in dependent_states[a] for a in direction_indices)
        return symbol("state", state.value, *sorted(direction_indices)) if is_nonzero else ZERO

    def build_seeds(a: int, previous: int | None = None) -> dict[Expr, Expr]:
        seeds = dict(directions[a]) | {state: get_tangent_state(state, a) for state in dependent_states[a]}
        if previous is not None:
            seeds |= {
                get_tangent_state(state, previous): get_tangent_state(state, previous, a)
                for state in dependent_states[previous]
            }
        return seeds

    def differentiate_step(step: RecurrenceStep) -> RecurrenceStep:
        term, states = (step.terms or (ZERO,))[0], [state for state, _ in step.updates]
        roots = [term, *(value for _, value in step.updates)]
        derivatives: dict[tuple[int, ...], list[Expr]] = {
            (a,): differentiate(roots, build_seeds(a)) for a in range(len(directions))
        }
        for a, b in list_index_pairs(len(directions)) if order > 1 else []:
            derivatives[a, b] = differentiate(derivatives[a,], build_seeds(b, previous=a))
        updates = [
            (get_tangent_state(state, *direction_indices), value)
            for direction_indices, values in derivatives.items()
            for state, value in zip(states, values[1:], strict=True)
            if get_tangent_state(state, *direction_indices) is not ZERO
        ]
        output_seeds = [{channel: ZERO + 1} for channel in channels]
        outputs = [differentiate([term], seed)[0] for seed in output_seeds]
        if order > 1:
            output_seeds += [build_seeds(a) for a in range(len(directions))]
            outputs += [differentiate([first], seed)[0] for first in outputs for seed in output_seeds]
        terms = tuple(values[0] for values in derivatives.values())
        return replace(step, terms=terms, updates=(*step.updates, *updates), outputs=tuple(outputs))

    return Recurrence(
        tuple(map(differentiate_step, recurrence.steps)), differentiate_step(RecurrenceStep(recurrence.prior)).terms
    )


def _find_dependent_states(recurrence: Recurrence, directions: Sequence[Seeds]) -> list[set[Expr]]:
    """Return, for each direction, the states whose tangent can be nonzero."""
    dependencies = [
        (state, find_differentiable_symbols(value)) for step in recurrence.steps for state, value in step.updates
    ]
    result = []
    for direction in directions:
        sources = {source for source, _ in direction}
        dependent = set(sources)
        while added := {state for state, inputs in dependencies if state not in dependent and inputs & dependent}:
            dependent |= added
        result.append(dependent - sources)
    return result

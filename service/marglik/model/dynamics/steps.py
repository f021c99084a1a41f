"""The kinds of recurrence step that make up a dosing history."""

import functools
import itertools
from enum import IntEnum

from marglik.language.kinetics_call import KineticsArguments
from marglik.model.dynamics.compartments import Amounts, CompartmentSystem, combine_amounts
from marglik.model.dynamics.doses import CLOCK, INTERVAL_END, INTERVAL_START, RESET_TIME, DoseRoute, build_dose_step
from marglik.numerics.recurrence import RecurrenceStep
from marglik.numerics.symbolic import ZERO, Expr, symbol

TIME_STEP = symbol("column", "dosing", "time_step")  # the time since the amounts were last advanced
CONCENTRATION = symbol("state", "concentration")


class KineticsStepKind(IntEnum):
    RESET = 0  # starts an episode: zeroes the amounts and the clock, and drops the pending doses
    CONSTANTS = 1  # evaluates `CompartmentSystem.constants` from the arguments
    ADVANCE = 2  # advances the amounts by TIME_STEP, and stores the transition matrix
    REPEAT_ADVANCE = 3  # advances the amounts with the stored matrix
    READ = 4  # sets the concentration from the current amounts
    EXTRAPOLATE = 5  # sets the concentration after TIME_STEP, without changing the amounts
    EXTRAPOLATE_FROM_DOSE = 6  # the same, when only the dose compartment holds drug
    RESET_AMOUNTS = 7  # a reset within an episode; doses that have not started to arrive stay pending
    DOSE = 8  # DOSE + i is a dose by route i of `list_routes`


def list_routes(arguments: KineticsArguments) -> list[DoseRoute]:
    """Return the routes, with the index 4 bypasses_depot + 2 is_steady_state + is_infusion."""
    bypass_values = (False,) if arguments.ka is None else (False, True)
    return [DoseRoute(*flags) for flags in itertools.product(bypass_values, (False, True), (False, True))]


@functools.lru_cache(64)
def build_steps(call: Expr) -> tuple[tuple[RecurrenceStep, ...], Expr]:
    """Return the step of each kind for a pk1 or pk2 `call`, and the state that holds the concentration."""
    arguments = KineticsArguments.from_call(call)
    system = CompartmentSystem(arguments)
    amounts, transition = system.amounts, system.build_transition(TIME_STEP)
    stored_transition = tuple(
        Amounts(*(ZERO if entry is ZERO else symbol("state", "transition", i, j) for j, entry in enumerate(entries)))
        for i, entries in enumerate(transition)
    )

    def list_updates(*assignments: tuple[Amounts, Amounts]) -> tuple[tuple[Expr, Expr], ...]:
        updates = (update for states, values in assignments for update in zip(states, values, strict=True))
        return tuple((state, value) for state, value in updates if state is not ZERO)

    def build_advance(*assignments: tuple[Amounts, Amounts]) -> RecurrenceStep:
        updates = (*list_updates(*assignments), (INTERVAL_START, INTERVAL_END), (INTERVAL_END, CLOCK))
        return RecurrenceStep(updates=updates, resumes_pending=True)

    def build_readout(values: Amounts) -> RecurrenceStep:
        return RecurrenceStep(updates=((CONCENTRATION, values.central * system.inverse_volume),))

    advanced = combine_amounts(transition, amounts)
    dose_compartment = Amounts(depot=amounts.depot) if system.depot else Amounts(central=amounts.central)
    advanced_from_dose = combine_amounts(system.build_transition(TIME_STEP, only_depot=True), dose_compartment)
    zero_amounts = list_updates((amounts, Amounts()))
    zero_times = ((INTERVAL_START, ZERO), (INTERVAL_END, ZERO), (RESET_TIME, ZERO))
    by_kind = {
        KineticsStepKind.RESET: RecurrenceStep(updates=(*zero_amounts, *zero_times), clears_pending=True),
        KineticsStepKind.CONSTANTS: RecurrenceStep(updates=tuple(system.constants.items())),
        KineticsStepKind.ADVANCE: build_advance((amounts, advanced), *zip(stored_transition, transition, strict=True)),
        KineticsStepKind.REPEAT_ADVANCE: build_advance((amounts, combine_amounts(stored_transition, amounts))),
        KineticsStepKind.READ: build_readout(amounts),
        KineticsStepKind.EXTRAPOLATE: build_readout(advanced),
        KineticsStepKind.EXTRAPOLATE_FROM_DOSE: build_readout(advanced_from_dose),
        KineticsStepKind.RESET_AMOUNTS: RecurrenceStep(updates=(*zero_amounts, (RESET_TIME, CLOCK))),
    }
    dose_steps = [build_dose_step(system, arguments, route) for route in list_routes(arguments)]
    return (*(by_kind[kind] for kind in sorted(by_kind)), *dose_steps), CONCENTRATION

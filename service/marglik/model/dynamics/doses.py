"""The step that adds a dose to the compartments. The system is linear, so doses superpose.

With a lag or an infusion, drug arrives at times that depend on the random effects. The step of such a delayed dose
stays pending: it runs again after each advance of the clock, and adds the drug that arrived during that advance.
"""

import math
from typing import NamedTuple

from marglik.design.dosing.timeline import TIME_RELATIVE_TOLERANCE
from marglik.language.kinetics_call import KineticsArguments
from marglik.model.dynamics.chain import CompartmentChain
from marglik.model.dynamics.compartments import Amounts, CompartmentSystem, combine_amounts
from marglik.numerics import symbolic as sym
from marglik.numerics.recurrence import RecurrenceStep
from marglik.numerics.symbolic import ONE, ZERO, Expr, symbol

TIME, AMT, RATE, II = (symbol("column", name) for name in ("TIME", "AMT", "RATE", "II"))
CLOCK = symbol("column", "dosing", "clock")  # the step's time since the start of its episode
EPISODE_END = symbol("column", "dosing", "episode_end")  # the clock at the episode's last sample
RESET_TIME = symbol("state", "reset_time")  # the clock at the latest reset within the episode
# The clock before and after the latest advance.
INTERVAL_START, INTERVAL_END = symbol("state", "interval_start"), symbol("state", "interval_end")


class DoseRoute(NamedTuple):
    bypasses_depot: bool  # CMT is 2 in a model with a depot, so lag and f do not apply
    is_steady_state: bool
    is_infusion: bool

    def is_delayed(self, arguments: KineticsArguments) -> bool:
        """Return whether drug can arrive after the dose's own time."""
        return self.is_infusion or (arguments.lag is not ZERO and not self.bypasses_depot)


def build_dose_step(system: CompartmentSystem, arguments: KineticsArguments, route: DoseRoute) -> RecurrenceStep:
    dose = _Dose(system, arguments, route)
    if route.is_steady_state:
        increments = dose.build_steady_state()
    else:
        increments = dose.build_infusion() if route.is_infusion else dose.build_bolus()
    # A steady-state dose follows a reset, so the compartments are empty unless the step runs again.
    overwrites = route.is_steady_state and not dose.is_delayed
    updates = tuple(
        (state, increment if overwrites else state + increment)
        for state, increment in zip(system.amounts, increments, strict=True)
        if increment is not ZERO
    )
    return RecurrenceStep(updates=updates, pending_condition=dose.build_is_pending() if dose.is_delayed else None)


class _Dose:
    """The expressions of one route. Times are measured from the dose's arrival, which is its time plus the lag."""

    def __init__(self, system: CompartmentSystem, arguments: KineticsArguments, route: DoseRoute) -> None:
        self.system, self.route, self.is_delayed = system, route, route.is_delayed(arguments)
        self.is_oral = system.depot is not None and not route.bypasses_depot
        lag, f = (ZERO, ONE) if route.bypasses_depot else (arguments.lag, arguments.f)
        checks = [sym.less_equal(0, value) for value in (lag, f) if value is not ZERO and value is not ONE]
        # A dose with a negative lag or f arrives immediately, with a size of NaN.
        is_valid = math.prod(checks, start=ONE)
        self.lag = lag = sym.where(is_valid, lag, 0)
        # The bioavailability f scales the amount of a bolus, and the duration of an infusion.
        self.size = sym.where(is_valid, RATE if route.is_infusion else f * AMT, math.nan)
        self.duration = sym.where(is_valid, f, 1) * (AMT / RATE) if route.is_infusion else ZERO
        self.interval_start = INTERVAL_START - CLOCK - lag if self.is_delayed else ZERO
        self.interval_end = INTERVAL_END - CLOCK - lag if self.is_delayed else ZERO
        self.is_rerun = sym.less(CLOCK, INTERVAL_END)
        clock_tolerance = TIME_RELATIVE_TOLERANCE * (sym.absolute(TIME) + CLOCK)
        self.time_tolerance = clock_tolerance + TIME_RELATIVE_TOLERANCE * sym.stop_gradient(lag)
        if self.is_delayed and (route.is_steady_state or route.is_infusion):
            # A reset cancels a steady state, and an infusion that has started.
            start = CLOCK if route.is_steady_state else CLOCK + lag + self.time_tolerance
            self.size = sym.where(sym.less(start, RESET_TIME), 0, self.size)

    def build_is_unfinished(self) -> Expr:
        """Return 1 if some of the dose arrives after the latest advance."""
        return sym.less(self.interval_end, self.duration if self.route.is_infusion else -self.time_tolerance)

    def build_is_pending(self) -> Expr:
        if self.route.is_steady_state or self.lag is ZERO:
            return self.build_is_unfinished()
        # At extreme nodes the lag exceeds the episode. Keeping those doses pending would take quadratic time.
        return self.build_is_unfinished() * sym.less_equal(self.lag - self.time_tolerance, EPISODE_END - CLOCK)

    def build_bolus(self) -> Amounts:
        """Return the amounts that the bolus adds at the end of the latest advance; 0 unless it arrived during it."""
        if not self.is_delayed:
            return Amounts(depot=self.size) if self.is_oral else Amounts(central=self.size)
        elapsed = self._build_elapsed_time(self.interval_end)
        unit_amounts = self.system.build_amounts(
            lambda chain: chain.advance_amounts(chain.unit_dose, elapsed)[1], is_oral=self.is_oral
        )
        was_added = self.is_rerun * sym.less_equal(-self.time_tolerance, self.interval_start)
        size = sym.where(was_added + self.build_is_unfinished(), 0, self.size)
        return Amounts(*(size * amount for amount in unit_amounts))

    def build_infusion(self) -> Amounts:
        """Return what remains, at the end of the latest advance, of the drug that was infused during it."""

        def clip_to_duration(time: Expr) -> Expr:
            return sym.where(sym.less(0, time), sym.where(sym.less(time, self.duration), time, self.duration), 0)

        infused_time = clip_to_duration(self.interval_end) - clip_to_duration(self.interval_start)
        time_since_end = sym.where(self.build_is_unfinished(), 0, self.interval_end - self.duration)
        unit_amounts = self.system.build_amounts(
            lambda chain: chain.advance_amounts(chain.build_infused_amounts(infused_time), time_since_end)[1],
            is_oral=self.is_oral,
        )
        return Amounts(*(self.size * amount for amount in unit_amounts))

    def build_steady_state(self) -> Amounts:
        """Return the amounts from this dose and one at every multiple of II before it.

        With a lag or a duration above II, several of those doses are still arriving. A rerun adds the periodic
        solution at the end of the advance, less the one at its start propagated over the advance.
        """
        at_end = self._build_periodic_amounts(self.interval_end)
        if not self.is_delayed:
            return Amounts(*(self.size * amount for amount in at_end))
        transition = self.system.build_transition(INTERVAL_END - INTERVAL_START)
        propagated = combine_amounts(transition, self._build_periodic_amounts(self.interval_start))
        last_finished, _ = self._build_latest_dose(self.interval_start - self.duration)
        last_started, _ = self._build_latest_dose(self.interval_end)
        has_input = sym.less(last_finished, last_started)  # without input the difference is only rounding error
        return Amounts(
            *(
                self.size * sym.where(self.is_rerun, sym.where(has_input, new - old, 0), new)
                for new, old in zip(at_end, propagated, strict=True)
            )
        )

    def _build_periodic_amounts(self, time: Expr) -> Amounts:
        """Return the amounts at `time` from all doses of a steady state, per unit of `size`, at constant arguments."""
        last_started, time_since_start = self._build_latest_dose(time)
        last_finished, time_since_end = self._build_latest_dose(time - self.duration)
        running_count = last_started - last_finished

        def build_amount_times_rate(chain: CompartmentChain) -> Expr:
            one_dose = chain.build_infused_amounts(self.duration) if self.route.is_infusion else chain.unit_dose
            finished = chain.advance_amounts(chain.accumulate_doses(one_dose, II), time_since_end)[1]
            if not self.route.is_infusion:
                return finished
            # When the latest infusion started, the running ones had run for 0, II, 2 II, ... Their amounts then sum
            # to running_count times the steady state, less a geometric series.
            deficits = chain.accumulate_doses(chain.build_infused_amounts(running_count * II), II)
            depot, central = (
                sym.where(sym.less(1, running_count), running_count * steady - deficit, 0)
                for steady, deficit in zip(chain.infusion_steady_state, deficits, strict=True)
            )
            since_start = running_count * chain.k * chain.build_infused_amounts(time_since_start)[1]
            return finished + since_start + chain.advance_amounts((depot, central), time_since_start)[1]

        return self.system.build_amounts(build_amount_times_rate, is_oral=self.is_oral, is_times_rate=True)

    def _build_latest_dose(self, time: Expr) -> tuple[Expr, Expr]:
        """Return the largest integer n <= 0 with n II <= `time`, and `time` - n II."""
        if time is ZERO:
            return ZERO, ZERO
        index = sym.minimum(sym.floor((time + self.time_tolerance) / II), 0)
        return index, self._build_elapsed_time(time - index * II)

    def _build_elapsed_time(self, time: Expr) -> Expr:
        """Return `time`, or exactly 0 if it is at most `time_tolerance`; the derivatives are always those of `time`."""
        return time - sym.stop_gradient(sym.where(sym.less(self.time_tolerance, time), 0, time))

"""Converts a design's timeline of events to a sequence of steps, with the cheapest valid kind for each event."""

from dataclasses import dataclass

import numpy as np

from marglik.design.design import Design
from marglik.design.dosing.timeline import Timeline, build_timeline, find_resets
from marglik.execution.context import get_execution_context
from marglik.language.kinetics_call import KineticsArguments
from marglik.model.dynamics.doses import CLOCK, EPISODE_END
from marglik.model.dynamics.steps import TIME_STEP, KineticsStepKind, list_routes
from marglik.numerics.symbolic import Expr, find_symbols, symbol
from marglik.tables.table import fold_name

# An additional dose (ADDL) reads these columns from the row that declared it, not from the row of its covariates.
_DOSE_COLUMNS = ("amt", "evid", "rate", "addl", "ii", "ss", "cmt")
_NO_STEP = np.uint8(255)

type _Stage = tuple[np.ndarray, np.ndarray | int]  # a mask of the events that need a step, and that step's kind


@dataclass(frozen=True)
class StepSchedule:
    """The steps of all subjects, concatenated."""

    kinds: np.ndarray  # uint8: an index into `build_steps`, or its length for a step that scores a row
    rows: np.ndarray  # the design row whose covariates and occasion a step reads; not monotonic within a subject
    columns: dict[Expr, np.ndarray]  # with one entry for each step


def build_schedule(call: Expr, design: Design) -> StepSchedule:
    timeline = build_timeline(design)
    get_execution_context().check_cancellation()
    stages, time_step = _plan_stages(KineticsArguments.from_call(call), design, timeline)
    get_execution_context().check_cancellation()
    # One row for each event and one column for each stage, so row-major order is the order of execution.
    table = np.column_stack([np.where(is_needed, np.asarray(kind, np.uint8), _NO_STEP) for is_needed, kind in stages])
    indices = np.flatnonzero(table != _NO_STEP)
    kinds, events = table.ravel()[indices], indices // len(stages)
    rows = timeline.covariate_row[events]
    constants_steps = np.flatnonzero(kinds == KineticsStepKind.CONSTANTS)
    rows[constants_steps] = timeline.interval_row[events[constants_steps]]
    columns = {
        TIME_STEP: time_step[events],
        CLOCK: timeline.episode_time[events],
        EPISODE_END: timeline.episode_duration[events],
    }
    if not timeline.is_listed.all():
        dose_rows = np.where(kinds == KineticsStepKind.CONSTANTS, rows, timeline.row[events])
        for name, column in design.columns.items():
            get_execution_context().check_cancellation()
            if fold_name(name) == "time":
                columns[symbol("column", name)] = timeline.time[events]
            elif fold_name(name) in _DOSE_COLUMNS:
                columns[symbol("column", name)] = column[dose_rows]
    return StepSchedule(kinds, rows, columns)


def _plan_stages(arguments: KineticsArguments, design: Design, timeline: Timeline) -> tuple[list[_Stage], np.ndarray]:
    """Return the stages that an event passes through, in order, and each event's value of TIME_STEP."""
    columns, row, routes = design.columns, timeline.row, list_routes(arguments)
    is_episode_start, is_scored, clock = timeline.is_episode_start, timeline.scored, timeline.episode_time
    is_dose = (columns["AMT"] > 0)[row]
    route = 4 * _view_as_uint8(columns["CMT"] == 2) + _view_as_uint8(columns["RATE"] > 0)
    route = (route[row] + 2 * _view_as_uint8((columns["SS"] == 1)[row] & timeline.is_listed)) * is_dose
    is_delayed = np.array([each.is_delayed(arguments) for each in routes])[route] & is_dose
    is_first_row = np.zeros(len(design.y), bool)
    is_first_row[design.starts[:-1]] = True
    is_subject_start = _mark_changes(np.cumsum(is_first_row)[row])
    needs_constants = is_subject_start | _mark_changes(
        _number_constant_periods(arguments, design)[timeline.interval_row]
    )
    is_inner_reset = find_resets(columns)[row] & timeline.is_listed & ~is_episode_start
    # An event's covariates apply to the interval after it under nlmixr2's rules, and before it under NONMEM's.
    carries_forward = design.spec.uses_nlmixr2_rules

    # A sample extrapolates from the stored amounts, unless a pending dose or new constants need those to be current.
    episode_start = _find_latest_indices(is_episode_start)
    is_current = is_episode_start | is_dose | is_inner_reset
    is_current |= needs_constants if carries_forward else np.append(needs_constants[1:] & ~is_episode_start[1:], False)
    is_current |= is_scored & (_find_latest_indices(is_delayed) >= episode_start)
    time_step = np.where(is_episode_start, 0.0, clock - clock[np.roll(_find_latest_indices(is_current), 1)])
    needs_advance = is_current & (time_step > 0)

    # The stored transition matrix is valid if the constants and the time step equal those of the previous advance.
    previous_advance = np.append(-1, _find_latest_indices(needs_advance)[:-1])
    constants_start = _find_latest_indices(
        np.append(True, needs_constants[:-1]) if carries_forward else needs_constants
    )
    repeats_advance = (previous_advance >= constants_start) & (time_step == time_step[previous_advance])

    # Only the dose compartment holds drug, until a dose other than a plain bolus or an advance after a dose.
    follows_dose = np.append(-1, _find_latest_indices(is_dose)[:-1]) >= episode_start
    is_distributed = _find_latest_indices((route > 0) | (needs_advance & follows_dose)) >= episode_start
    readout = np.where(
        is_distributed, np.uint8(KineticsStepKind.EXTRAPOLATE), np.uint8(KineticsStepKind.EXTRAPOLATE_FROM_DOSE)
    )
    readout[is_current | (time_step == 0)] = KineticsStepKind.READ

    constants: _Stage = needs_constants, KineticsStepKind.CONSTANTS
    advance: _Stage = needs_advance, KineticsStepKind.ADVANCE + _view_as_uint8(repeats_advance)
    stages: list[_Stage] = [
        (is_episode_start & ~is_subject_start, KineticsStepKind.RESET),
        *((advance, constants) if carries_forward else (constants, advance)),
        (is_inner_reset, KineticsStepKind.RESET_AMOUNTS),
        (is_dose | is_scored, np.where(is_dose, KineticsStepKind.DOSE + route, readout)),
        (is_scored, KineticsStepKind.DOSE + len(routes)),
    ]
    return stages, time_step


def find_nonsmooth_arguments(arguments: KineticsArguments, design: Design) -> list[Expr]:
    """Return the arguments in which the concentration has kinks or jumps: those that move a dose's start or end."""
    columns = design.columns
    is_affected = (columns["AMT"] > 0) & (columns["CMT"] != 2)
    candidates = [(arguments.lag, is_affected), (arguments.f, is_affected & (columns["RATE"] > 0))]
    return [argument for argument, rows in candidates if rows.any() and find_symbols(argument)]


def _number_constant_periods(arguments: KineticsArguments, design: Design) -> np.ndarray:
    """Number the runs of rows over which the covariates and occasions of `system_arguments` are constant."""
    keys = [each.value for each in find_symbols(*arguments.system_arguments)]
    inputs = [design.columns[name] for kind, name in keys if kind == "column"]
    inputs += [
        grouping.get_codes()
        for grouping in design.groupings[1:]
        if any(("parameter", term) in keys for term in grouping.terms)
    ]
    is_changed = np.zeros(len(design.y), bool)
    for values in inputs:
        is_changed |= _mark_changes(values)
    return np.cumsum(is_changed)


def _mark_changes(values: np.ndarray) -> np.ndarray:
    """Return a mask of the first entry and of each entry that differs from the previous one."""
    return np.append(True, values[1:] != values[:-1])


def _find_latest_indices(mask: np.ndarray) -> np.ndarray:
    """Return, for each index i, the largest j <= i at which `mask` is set, or -1."""
    return np.maximum.accumulate(np.arange(1, len(mask) + 1, dtype=np.int32) * mask) - 1


def _view_as_uint8(mask: np.ndarray) -> np.ndarray:
    return mask.view(np.uint8)

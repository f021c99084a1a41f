"""A dosing table's events in chronological order, with ADDL expanded into individual doses."""

from typing import NamedTuple

import numpy as np

from marglik.design.design import Design
from marglik.execution.context import get_execution_context
from marglik.numerics.ranges import expand_ranges

# Times within this relative difference are simultaneous, as 0.1 + 0.2 and 0.3 are. It is 8 times machine epsilon,
# which covers the rounding of TIME + k * II.
TIME_RELATIVE_TOLERANCE = 2.0**-49
# A design column that no formula can name: 1 where a row cancels every pending dose and starts an episode.
RESTART = "`restart"


class Timeline(NamedTuple):
    """An episode runs from a subject's first row or a RESTART row up to the next."""

    row: np.ndarray  # the event's own row; for an additional dose, the row whose ADDL generates it
    time: np.ndarray
    is_listed: np.ndarray  # false for an additional dose
    covariate_row: np.ndarray  # the row whose covariates are in force at the event
    # The row whose covariates act over the adjacent interval: before the event (nonmem) or after it (nlmixr2).
    interval_row: np.ndarray
    is_episode_start: np.ndarray  # true for the first event of an episode
    episode_time: np.ndarray  # the time since the start of the episode
    episode_duration: np.ndarray  # `episode_time` at the episode's last scored row
    scored: np.ndarray


def find_resets(columns: dict[str, np.ndarray]) -> np.ndarray:
    """Return the mask of the rows that empty the compartments: EVID 3 or 4, or SS 1."""
    return (columns["EVID"] >= 3) | (columns["SS"] == 1)


def find_episode_starts(design: Design) -> np.ndarray:
    is_episode_start = design.columns[RESTART] > 0
    is_episode_start[design.starts[:-1]] = True
    return is_episode_start


def count_additional_doses(design: Design) -> np.ndarray:
    """Return, for each row, how many of its ADDL doses are due by the last scored row of its episode."""
    counts = np.zeros(len(design.y), np.int64)
    if design.scored is not None and len(rows := np.flatnonzero(design.columns["ADDL"])):
        last_row = _find_last_scored_rows(design.scored, find_episode_starts(design))
        rows = rows[rows <= last_row[rows]]
        counts[rows] = _count_due_doses(design.columns, rows, design.columns["TIME"][last_row[rows]])
    return counts


def build_timeline(design: Design) -> Timeline:
    """Return the events up to each episode's last scored row; later events affect no result."""
    assert design.scored is not None
    columns, count = design.columns, len(design.scored)
    is_episode_start = find_episode_starts(design)
    episode = np.cumsum(is_episode_start) - 1
    last_row = _find_last_scored_rows(design.scored, is_episode_start)
    rows = np.flatnonzero(np.arange(count) <= last_row)
    time = columns["TIME"]
    origin = time[is_episode_start][episode]
    last_time = time[last_row]
    episode_time, episode_duration = (time - origin)[rows], (last_time - origin)[rows]
    listed = Timeline(
        row=rows,
        time=time[rows],
        is_listed=np.ones(len(rows), bool),
        covariate_row=rows,
        interval_row=rows,
        is_episode_start=is_episode_start[rows],
        episode_time=episode_time,
        episode_duration=episode_duration,
        scored=design.scored[rows],
    )

    repeated = rows[(columns["ADDL"][rows] > 0) & (columns["AMT"][rows] > 0)]
    if not len(repeated):
        return listed
    # One more than are due, since rounding may put a dose at the last sample's time just after it.
    counts = np.minimum(_count_due_doses(columns, repeated, last_time[repeated]) + 1, columns["ADDL"][repeated])
    repeated_indices, dose_numbers = expand_ranges(np.ones(len(counts), np.int64), counts.astype(np.int64) + 1)
    parents = repeated[repeated_indices]
    with np.errstate(over="ignore"):
        times = np.minimum(time[parents] + dose_numbers * columns["II"][parents], np.finfo(float).max / 2)
    time_tolerance = TIME_RELATIVE_TOLERANCE * np.abs(times) + TIME_RELATIVE_TOLERANCE * np.abs(time[parents])
    # Complex numbers sort by their real part first, so each dose is located within its own episode.
    keys = (episode + 1j * time)[rows]
    first_tied = np.searchsorted(keys, episode[parents] + 1j * (times - time_tolerance), "left")
    indices = np.searchsorted(keys, episode[parents] + 1j * (times + time_tolerance), "right")
    get_execution_context().check_cancellation()
    if design.spec.uses_nlmixr2_rules:
        # Rows of one time are sorted with resets first; the dose follows those and its own row, and precedes the rest.
        reset_counts = np.append(0, np.cumsum(find_resets(columns)[rows]))
        after_resets = first_tied + reset_counts[indices] - reset_counts[first_tied]
        indices = np.maximum(after_resets, np.searchsorted(rows, parents) + 1)
    kept = np.flatnonzero(rows[indices - 1] < last_row[parents])
    kept = kept[np.argsort(indices[kept] + 1j * times[kept], kind="stable")]
    get_execution_context().check_cancellation()
    parents, indices, times = parents[kept], indices[kept], times[kept]
    if design.spec.uses_nlmixr2_rules:
        covariate_rows = interval_rows = rows[indices - 1]
    else:
        covariate_rows, interval_rows = rows[first_tied[kept]], rows[indices]
    episode_time = np.clip(times - origin[parents], listed.episode_time[indices - 1], listed.episode_time[indices])
    all_false = np.zeros(len(parents), bool)
    added = Timeline(
        row=parents,
        time=times,
        is_listed=all_false,
        covariate_row=covariate_rows,
        interval_row=interval_rows,
        is_episode_start=all_false,
        episode_time=episode_time,
        episode_duration=listed.episode_duration[indices],
        scored=all_false,
    )
    return Timeline(*(np.insert(column, indices, values) for column, values in zip(listed, added, strict=True)))


def _find_last_scored_rows(scored: np.ndarray, is_episode_start: np.ndarray) -> np.ndarray:
    """Return, for each row, the last scored row of its episode, or -1."""
    by_episode = np.maximum.reduceat(np.where(scored, np.arange(len(scored)), -1), np.flatnonzero(is_episode_start))
    return by_episode[np.cumsum(is_episode_start) - 1]


def _count_due_doses(columns: dict[str, np.ndarray], rows: np.ndarray, end_time: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        intervals = (end_time - columns["TIME"][rows]) / columns["II"][rows]
    return np.minimum(columns["ADDL"][rows], intervals).astype(np.int64)

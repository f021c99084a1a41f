"""Prepend a history's dosing rows to the rows to predict that continue it."""

from dataclasses import replace

import numpy as np

from marglik.design.build import DesignBuilder
from marglik.design.design import Design, FindingFields, Grouping
from marglik.design.dosing.events import check_additional_dose_count
from marglik.design.dosing.timeline import find_episode_starts, find_resets
from marglik.design.group_codes import encode_groups
from marglik.design.matrix import DesignMatrix
from marglik.design.support import Support
from marglik.numerics.ranges import expand_ranges
from marglik.tables.cells import format_list
from marglik.tables.columns import Labels
from marglik.tables.table import Table


def carry_over_doses(design: Design, history: Table, support: Support) -> Design:
    """Return `design` with the last episode of each continued history prepended, as unscored rows.

    A subject's rows continue its history if the first is not a reset, is no earlier than the history's last row, and no
    dose at that time repeats the history's last dose.
    """
    builder = DesignBuilder(
        history, design.spec.model_copy(update={"subject_weights": None}), observed=True, support=support
    )
    selection = builder.select_rows()
    if not selection.is_kept.any():
        return design
    history_design = builder.build(selection, keep_unscored_subjects=True)
    if differing := sorted(history_design.columns.keys() ^ design.columns.keys()):
        raise history.build_error(
            f"The history and the rows to predict must both have the columns {format_list(differing)}."
        )
    # Rows to predict may be too few to show how implicit groups nest, so they take the history's order.
    by_name = {grouping.name: grouping for grouping in design.groupings}
    groupings = [by_name[grouping.name] for grouping in history_design.groupings]
    subjects = groupings[0].get_codes()
    labels = groupings[0].labels[subjects[design.starts[:-1]]]
    indices = {label: index for index, label in enumerate(history_design.groupings[0].labels)}
    matches = np.array([indices.get(label, -1) for label in labels])

    ends = history_design.starts[1:][matches]
    episode_starts = np.flatnonzero(find_episode_starts(history_design))
    starts = episode_starts[np.searchsorted(episode_starts, ends) - 1]
    past_dose_times = np.where(history_design.columns["AMT"] > 0, history_design.columns["TIME"], np.nan)
    first_dose_time = np.fmin.reduceat(past_dose_times, episode_starts)[np.searchsorted(episode_starts, starts)]
    last_dose_time = np.fmax.reduceat(past_dose_times, episode_starts)[np.searchsorted(episode_starts, starts)]

    first_rows, time, is_dose = design.starts[:-1], design.columns["TIME"], design.columns["AMT"] > 0
    is_related = (matches >= 0) & ~np.isnan(first_dose_time) & ~find_resets(design.columns)[first_rows]
    is_repeated = is_dose & (time == np.repeat(last_dose_time, np.diff(design.starts)))
    is_repeated &= time == np.repeat(time[first_rows], np.diff(design.starts))
    continues = is_related & (time[first_rows] >= history_design.columns["TIME"][ends - 1])
    continues &= ~np.logical_or.reduceat(is_repeated, first_rows)

    is_partial = (
        is_related & ~continues & np.logical_or.reduceat(is_dose, first_rows) & (time[first_rows] > first_dose_time)
    )
    is_undosed = ~continues & ~np.logical_or.reduceat(is_dose, first_rows)
    design = replace(design, finding_fields=design.finding_fields + _build_findings(labels, is_partial, is_undosed))
    if not continues.any():
        return design
    subject_indices, history_rows = expand_ranges(starts * continues, ends * continues)
    joined = _prepend_rows(design, groupings, history_design, history_rows, subject_indices)
    check_additional_dose_count(joined, history.pointer)
    return joined


def _build_findings(labels: np.ndarray, is_partial: np.ndarray, is_undosed: np.ndarray) -> tuple[FindingFields, ...]:
    remedy = "A history's doses carry over only into rows that follow its last row. List them in `data` too."
    candidates = [
        (is_partial, "history_doses_omitted", "These subjects' rows to predict begin between the history's rows."),
        (is_undosed, "no_dose", "These subjects' rows to predict hold no dose."),
    ]
    return tuple((code, f"{detail} {remedy}", tuple(labels[mask])) for mask, code, detail in candidates if mask.any())


def _prepend_rows(
    design: Design,
    groupings: list[Grouping],
    history_design: Design,
    history_rows: np.ndarray,
    subject_indices: np.ndarray,
) -> Design:
    """Insert each of `history_rows` before the rows of the subject that `subject_indices` gives for it."""
    assert design.scored is not None
    insert_indices = design.starts[subject_indices]

    def insert_history(current: np.ndarray, previous: np.ndarray) -> np.ndarray:
        return np.insert(current, insert_indices, previous[history_rows])

    row_count = len(design.y) + len(history_rows)
    subjects = np.insert(design.groupings[0].get_codes(), insert_indices, subject_indices)
    joined, keys = [], [Labels(subjects, np.full(design.n_subjects, "", object))]
    for depth, (current, previous) in enumerate(zip(groupings, history_design.groupings, strict=True)):
        texts, codes = np.unique(np.concatenate([current.labels, previous.labels]), return_inverse=True)
        codes = insert_history(codes[current.get_codes()], codes[len(current.labels) + previous.get_codes()])
        groups = encode_groups(current.name, [*keys, Labels(codes, texts)], np.arange(row_count))
        starts, stored_codes = (np.empty(0, np.int64), groups.codes) if depth else (groups.starts, None)
        labels, z = texts[codes[groups.first_rows]], np.empty((0, row_count))
        joined.append(replace(current, labels=labels, starts=starts, stored_codes=stored_codes, z=z))
    return replace(
        design,
        rows=insert_history(design.rows, history_design.rows),
        groupings=tuple(joined),
        y=np.full(row_count, np.nan),
        fixed=DesignMatrix.from_dense(np.empty((0, row_count))),
        time=None if design.time is None else np.insert(design.time, insert_indices, 0.0),
        columns={name: insert_history(column, history_design.columns[name]) for name, column in design.columns.items()},
        scored=np.insert(design.scored, insert_indices, False),
    )

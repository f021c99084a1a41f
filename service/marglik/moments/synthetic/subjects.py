"""Designs of synthetic subjects: one for each expectation, assembled from the rows of other designs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from marglik.design.design import Design, Grouping
from marglik.design.dosing.timeline import RESTART, count_additional_doses, find_episode_starts, find_resets
from marglik.design.matrix import DesignMatrix
from marglik.model.model import get_model
from marglik.model.predictors import DynamicsPredictor
from marglik.numerics.ranges import expand_ranges
from marglik.numerics.symbolic import find_symbols

# A row's role. An ordinary row adds its log density; the others evaluate the first and the last factor of a product.
ORDINARY_ROW, FIRST_TARGET, LAST_TARGET = range(3)

# Batch sizes are heuristics that trade Python's overhead against load balance and memory, and change no result.
# benchmarks/predictions.py times them.
_TARGET_BATCH_COUNT = 8
_MIN_BATCH_SUBJECTS, _MAX_BATCH_SUBJECTS = 24, 2048
_MAX_BATCH_ROWS = 2**17
_MIN_BATCH_ROWS = 1000  # for one-dimensional integrals
_COST_RATIO_PER_DIMENSION = 15


@dataclass(frozen=True)
class RowSegments:
    """Rows of one design, each assigned to a synthetic subject."""

    design: Design
    rows: np.ndarray
    subjects: np.ndarray
    roles: np.ndarray
    is_scored: np.ndarray
    group_codes: Sequence[np.ndarray]  # for each inner grouping
    resets_amounts: bool = False  # discards the drug amounts that earlier segments leave
    extra_columns: dict[str, np.ndarray] = field(default_factory=dict)  # with names that no formula can contain


@dataclass(frozen=True)
class SyntheticSubjects:
    design: Design
    roles: np.ndarray  # by row
    indices: np.ndarray  # each subject's value in RowSegments.subjects


class RowDependencies:
    """The earlier rows that a row's mean depends on: the doses and covariate changes since the last reset."""

    def __init__(self, design: Design) -> None:
        self.design, row_count = design, len(design.rows)
        self._group_codes = [grouping.get_codes() for grouping in design.groupings[1:]]
        self._episode_starts, is_event = np.arange(row_count), np.zeros(row_count, bool)
        if isinstance(predictor := get_model(design).predictor, DynamicsPredictor):
            is_event = find_resets(design.columns) | (design.columns["AMT"] > 0)
            self._episode_starts = np.maximum.accumulate(self._episode_starts * find_episode_starts(design))
            # A run of equal covariates needs only one row: its first under nlmixr2's rules, and otherwise its last.
            is_boundary = is_event[1:] if design.spec.uses_nlmixr2_rules else is_event[:-1]
            names = [node.value[1] for node in find_symbols(predictor.call) if node.value[0] == "column"]
            for column in [*(design.columns[name] for name in names), *self._group_codes]:
                is_boundary |= column[1:] != column[:-1]
        self._event_rows, self._event_offsets = np.flatnonzero(is_event), np.r_[0, np.cumsum(is_event)]
        self._expanded_offsets = self._event_offsets + np.r_[0, np.cumsum(count_additional_doses(design))]

    def count_steps(self, targets: np.ndarray) -> np.ndarray:
        """Return an upper bound on the step count of each target row, with ADDL doses expanded."""
        return 1 + self._expanded_offsets[targets] - self._expanded_offsets[self._episode_starts[targets]]

    def build_segments(
        self, targets: np.ndarray, role: int = LAST_TARGET, after: np.ndarray | None = None
    ) -> RowSegments:
        """Return each target row preceded by its dependencies, or by those that follow its row in `after`."""
        starts = self._episode_starts[targets]
        starts = starts if after is None else np.maximum(starts, after + 1)
        subjects, events = expand_ranges(self._event_offsets[starts], self._event_offsets[targets] + 1)
        is_target = events == self._event_offsets[targets][subjects]
        rows = targets[subjects]
        rows[~is_target] = self._event_rows[events[~is_target]]
        group_codes = [codes[rows] for codes in self._group_codes]
        return RowSegments(self.design, rows, subjects, role * is_target, is_target, group_codes)


def split_into_batches(step_counts: np.ndarray, dimension: int) -> list[slice]:
    """Partition the synthetic subjects, whose integrals have this dimension, into tasks for the thread pool."""
    min_rows = _MIN_BATCH_ROWS / _COST_RATIO_PER_DIMENSION ** (dimension - 1)
    min_size = max(_MIN_BATCH_SUBJECTS, int(min_rows / step_counts.mean()))
    size = min(max(len(step_counts) // _TARGET_BATCH_COUNT, min_size), _MAX_BATCH_SUBJECTS)
    batch_codes = np.arange(len(step_counts)) // size + np.cumsum(step_counts) // _MAX_BATCH_ROWS
    bounds = [*np.flatnonzero(np.diff(batch_codes, prepend=-1)).tolist(), len(step_counts)]
    return [slice(*pair) for pair in itertools.pairwise(bounds)]


def assemble_subjects(segments: Sequence[RowSegments]) -> Iterator[SyntheticSubjects]:
    """Concatenate each subject's rows from every segment, in order.

    Where inner groups are integrated jointly, their count sets the dimension. Subjects with different counts then
    go to separate designs, so that no subject changes another's quadrature rule.
    """
    subjects = np.concatenate([segment.subjects for segment in segments])
    roles = np.concatenate([segment.roles for segment in segments])
    keys = [subjects]
    for by_segment in zip(*(segment.group_codes for segment in segments), strict=True):
        codes = np.concatenate(by_segment)
        keys.append(np.unique(keys[-1] * (codes.max() + 1) + codes, return_inverse=True)[1])
    is_joint = not all(grouping.is_contiguous for grouping in segments[0].design.groupings)
    order = np.argsort(subjects if is_joint else keys[-1], kind="stable")
    counts = [np.bincount(subjects[np.unique(key, return_index=True)[1]]) for key in (keys if is_joint else keys[:1])]
    design_codes = np.unique(counts, axis=1, return_inverse=True)[1].ravel()
    for code in range(design_codes.max() + 1):
        rows = order[design_codes[subjects[order]] == code]
        design = _concatenate_designs(segments, rows, [key[rows] for key in keys])
        yield SyntheticSubjects(design, roles[rows], np.flatnonzero(design_codes == code))


def _concatenate_designs(segments: Sequence[RowSegments], rows: np.ndarray, keys: list[np.ndarray]) -> Design:
    """Return these rows of the concatenated segments. `keys` identifies each row's group in each grouping."""

    def gather_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
        parts = [array[..., segment.rows] for array, segment in zip(arrays, segments, strict=True)]
        return np.ascontiguousarray(np.concatenate(parts, axis=-1)[..., rows])

    def gather_field(name: str) -> np.ndarray:
        """A target row has no response fields. Its row number is a placeholder, which is never read."""
        arrays = [getattr(design, name) for design in designs]
        return gather_arrays([own.rows if array is None else array for array, own in zip(arrays, designs, strict=True)])

    designs = [segment.design for segment in segments]
    template, row_numbers, groupings = designs[0], gather_field("rows"), []
    for index, (grouping, key) in enumerate(zip(template.groupings, keys, strict=False)):
        codes = np.unique(key, return_inverse=True)[1]
        ends = np.cumsum(np.bincount(codes))
        labels = np.array([f"of row {row}" for row in row_numbers[ends - 1].tolist()], object)
        z = gather_arrays([design.groupings[index].z for design in designs])
        starts, stored_codes = (np.r_[0, ends], None) if grouping.is_contiguous else (np.empty(0, np.int64), codes)
        groupings.append(Grouping(grouping.name, labels, starts, grouping.terms, grouping.blocks, z, stored_codes))
    if not groupings:  # a grouping without effects delimits the subjects
        starts = np.r_[0, np.cumsum(np.unique(keys[0], return_counts=True)[1])]
        labels = np.array([f"of row {row}" for row in row_numbers[starts[1:] - 1].tolist()], object)
        groupings.append(Grouping("", labels, starts, (), (), np.empty((0, len(rows))), None))
    columns = {name: gather_arrays([design.columns[name] for design in designs]) for name in template.columns}
    for name in segments[0].extra_columns:
        columns[name] = np.concatenate([segment.extra_columns[name] for segment in segments])[rows]
    is_scored = None
    if template.has_dosing:
        resets = [segment.resets_amounts * (np.diff(segment.subjects, prepend=-1) > 0) for segment in segments]
        columns[RESTART] = np.maximum(np.concatenate(resets)[rows], columns[RESTART])
        is_scored = np.concatenate([segment.is_scored for segment in segments])[rows]
    optional = [key for key in ("trials", "offset", "censoring", "limit", "time") if getattr(template, key) is not None]
    return replace(
        template,
        rows=row_numbers,
        groupings=tuple(groupings),
        weights=np.ones(len(groupings[0].labels)),
        y=np.nan_to_num(gather_field("y"), nan=1.0),
        fixed=DesignMatrix.from_dense(gather_field("x")),
        columns=columns,
        scored=is_scored,
        **{name: gather_field(name).astype(np.float64) for name in optional},  # type: ignore[arg-type]
    )

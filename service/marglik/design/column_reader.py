"""Read a table's columns for one formula, parsing each column once, and evaluate the formula's variables."""

import math
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa

from marglik.design.label_limits import check_label_lengths
from marglik.design.levels import (
    LOGICAL_LEVELS,
    POINTER,
    CodedFactor,
    find_level_indices,
    infer_levels,
    normalize_level,
    resolve_listed_levels,
)
from marglik.errors import ErrorCode, MarglikError
from marglik.execution.context import get_execution_context
from marglik.language import Formula, Variable
from marglik.language.spec import ModelSpec
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.symbolic import Expr
from marglik.tables.cells import format_list, format_number, quote_text
from marglik.tables.columns import ColumnKind, Labels, NumberColumn
from marglik.tables.table import Table

MissingCells = list[tuple[str, np.ndarray]]  # columns, each with a mask of its missing cells


class ColumnReader:
    """A cache of parsed columns. In every method, `rows` holds 0-based indices into the table."""

    def __init__(self, table: Table, spec: ModelSpec, formula: Formula, observed: bool = True) -> None:
        self.table, self._formula, self._observed = table, formula, observed
        self.listed_levels = resolve_listed_levels(table, spec, formula)
        self.levels = dict(self.listed_levels)  # grows as factors are coded
        self._explicit_factors = {variable.name for variable in formula.covariates if variable.is_factor}
        self._explicit_factors |= {symbol.value[1] for symbol in formula.inputs if symbol.value[0] == "code"}
        self._numbers: dict[str, np.ndarray] = {}
        self._labels: dict[str, Labels] = {}
        self._kinds: dict[str, ColumnKind] = {}

    def has_column(self, name: str) -> bool:
        return self.table.find_column(name) is not None

    def read_numbers(self, name: str) -> np.ndarray:
        if name not in self._numbers:
            get_execution_context().check_cancellation()
            self._numbers[name] = self.table.read_numbers(name)
        return self._numbers[name]

    def read_labels(self, name: str) -> Labels:
        if name not in self._labels:
            get_execution_context().check_cancellation()
            self._labels[name] = self.table.read_labels(name, self.listed_levels.get(name, ()))
            check_label_lengths(name, self._labels[name].texts, self.table.pointer)
        return self._labels[name]

    def read_kind(self, name: str) -> ColumnKind:
        if name not in self._kinds:
            get_execution_context().check_cancellation()
            self._kinds[name], numbers = self.table.infer_kind(name)
            if numbers is not None:
                self._numbers[name] = numbers
        return self._kinds[name]

    def release_columns_except(self, names: Collection[str]) -> None:
        """Free the other columns, so that a large table and its design are not both fully in memory."""
        self._numbers = {name: values for name, values in self._numbers.items() if name in names}
        self._labels = {name: labels for name, labels in self._labels.items() if name in names}
        pa.default_memory_pool().release_unused()

    def is_numeric(self, name: str) -> bool:
        """Return True if the column can be read as numbers, which includes booleans and quoted digits."""
        return self.read_kind(name) != "text" or name in self._numbers

    def is_factor(self, variable: Variable) -> bool:
        if variable.is_factor or variable.expression is not None:
            return variable.is_factor or variable.is_logical
        # In factor(t) + (t | id), the levels of t are for factor(t), and the slope stays a slope.
        if variable.name in self.listed_levels and variable.name not in self._explicit_factors:
            return True
        if self.read_kind(variable.name) == "decimal_strings":
            raise self.table.build_error(
                f"Column {quote_text(variable.name)} holds decimal numbers as strings, "
                "which may be numbers or a factor. For a slope, send numbers or wrap the term in I(). "
                "For a factor, use factor() or list its `levels`."
            )
        return self.read_kind(variable.name) != "number"

    def find_missing_cells(self, variable: Variable, as_factor: bool) -> MissingCells:
        if variable.expression is not None:
            return self.find_missing_inputs(variable.inputs)
        return [self.find_missing_labels(variable.name) if as_factor else self.find_missing_numbers(variable.name)]

    def find_missing_inputs(self, inputs: Iterable[Expr]) -> MissingCells:
        return [
            (
                self.find_missing_labels
                if symbol.value[0] == "level" or self._is_code(symbol)
                else self.find_missing_numbers
            )(symbol.value[1])
            for symbol in inputs
            if not self.is_pi(symbol)
        ]

    def find_missing_numbers(self, name: str) -> tuple[str, np.ndarray]:
        return name, np.isnan(self.read_numbers(name))

    def find_missing_labels(self, name: str) -> tuple[str, np.ndarray]:
        return name, self.read_labels(name).codes < 0

    def is_pi(self, symbol: Expr) -> bool:
        return symbol.value == ("column", "pi") and "pi" not in self.table.names

    def read_finite_numbers(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._require_finite(name, self.read_numbers(name)[rows], rows)

    def read_input(self, symbol: Expr, rows: np.ndarray) -> np.ndarray:
        if self._is_code(symbol):
            self._fill_levels(symbol)
            return self.encode_factor(_make_factor_variable(symbol.value[1]), rows).codes + 1.0
        if symbol.value[0] != "level":
            return (
                np.full(len(rows), math.pi) if self.is_pi(symbol) else self.read_finite_numbers(symbol.value[1], rows)
            )
        _, name, level = symbol.value
        codes, texts = self.read_labels(name)
        if name in self.listed_levels and find_level_indices([level], self.listed_levels[name])[0] < 0:
            raise self.table.build_error(
                f"The formula compares {quote_text(name)} with {quote_text(level)}, which is not among its levels: "
                f"{format_list(self.listed_levels[name])}."
            )
        matches = texts == level
        if not matches.any():
            value = normalize_level(level.strip())
            matches = np.array([normalize_level(text) == value for text in texts], bool)
        return matches[codes[rows]].astype(np.float64)

    def _is_code(self, symbol: Expr) -> bool:
        """Return True if `symbol` is as.numeric() of a factor. Filling in `levels` does not change the result."""
        kind, name, *_ = symbol.value
        if kind != "numeric":
            return kind == "code"
        if name in self.listed_levels:
            return self.listed_levels[name] != LOGICAL_LEVELS and (
                name not in self._explicit_factors or not self.is_numeric(name)
            )
        if not self.has_column(name):  # a parameter of a nonlinear mean
            return False
        if self.table.get_level_order(name) is not None:
            return True
        is_term = any(v.name == name for v in self._formula.covariates if v.expression is None)
        return not self.is_numeric(name) or (
            is_term and name not in self._explicit_factors and self.read_kind(name) == "text"
        )

    def fill_code_levels(self) -> None:
        """Record the levels of the factors that as.numeric() reads, so that predictions use the same codes."""
        for symbol in self._formula.inputs:
            if self.table.n_rows and self.has_column(symbol.value[1]) and self._is_code(symbol):
                self._fill_levels(symbol)

    def _fill_levels(self, symbol: Expr) -> None:
        """As in R, a level counts even if its rows are skipped, and a stored level even if it has no row."""
        kind, name = symbol.value
        if name in self.listed_levels or not self.table.n_rows:
            return
        level_order = self.table.get_level_order(name) if kind == "numeric" else None
        if level_order is not None and (self._observed or level_order.is_ordered):
            levels = self.levels.setdefault(name, level_order.levels)
            if name in self._explicit_factors or levels != level_order.levels:
                raise self.table.build_error(
                    f"as.numeric() counts every stored level of {quote_text(name)}, and another term only those that "
                    "occur. Write as.numeric(factor(...)) to count those that occur in both."
                )
        if name in self.levels:
            return
        if not self._observed:
            raise MarglikError(
                "invalid_request",
                f"as.numeric() gives the level codes of {quote_text(name)}, and these rows may hold only some of its "
                "levels. List them all in model.levels, or send the `model` that the fit returned.",
                POINTER,
            )
        self.encode_factor(_make_factor_variable(name), np.flatnonzero(self.read_labels(name).codes >= 0))

    def evaluate_variable(self, variable: Variable, rows: np.ndarray) -> np.ndarray:
        """Return the variable's finite values at `rows`, in a new array."""
        if variable.expression is None:
            return self.read_finite_numbers(variable.name, rows)
        if not len(rows):
            return np.empty(0)
        inputs: dict[Expr, np.ndarray | float] = {symbol: self.read_input(symbol, rows) for symbol in variable.inputs}
        values = np.broadcast_to(evaluate_expressions([variable.expression], inputs)[0], len(rows))
        return self._require_finite(variable.label, values.copy(), rows)

    def encode_factor(self, variable: Variable, rows: np.ndarray) -> CodedFactor:
        """Code the variable at `rows`. Its levels are the listed ones, or else those that occur at `rows`."""
        name = variable.name
        if variable.expression is None:
            codes, texts = self.read_labels(name)
            codes = codes[rows]
        elif variable.is_logical:
            codes, texts = self.evaluate_variable(variable, rows).astype(np.int64), np.array(LOGICAL_LEVELS, object)
        else:
            codes, texts = NumberColumn(self.evaluate_variable(variable, rows)).read_labels()
        seen = np.flatnonzero(np.bincount(codes))
        limit = get_execution_context().settings.max_coefficients
        if max(len(seen), len(self.listed_levels.get(name, ()))) > limit + 1:
            raise MarglikError(
                "too_large",
                f"{quote_text(name)} has more than {limit:,} levels, and each needs a coefficient. "
                "Make it a random term's group, or raise MARGLIK_MAX_COEFFICIENTS.",
                self.table.pointer,
            )
        spellings = texts[seen].tolist()
        levels = self.levels.get(name) or (LOGICAL_LEVELS if variable.is_logical else None)
        if levels is None:
            level_order = self.table.get_level_order(name) if variable.expression is None else None
            levels = infer_levels(spellings, level_order)
        indices = np.zeros(len(texts), np.int32)
        indices[seen] = find_level_indices(spellings, levels)
        if (indices < 0).any():
            first = _find_first_index(indices[codes] < 0, rows)
            raise self.table.build_error(
                f"{quote_text(name)} has {quote_text(texts[codes[first]])} in row {rows[first] + 1}, which is not "
                f"among its levels: {format_list(levels)}. Correct the cell, or add it to `levels`."
            )
        if not variable.is_logical:
            self.levels[name] = levels
        return CodedFactor(indices[codes], levels)

    def check_rows(
        self,
        name: str,
        values: np.ndarray,
        rows: np.ndarray,
        is_invalid: np.ndarray,
        rule: str,
        code: ErrorCode = "invalid_data",
    ) -> None:
        """Raise an error that quotes `rule` and the first table row where `is_invalid` is true."""
        if is_invalid.any():
            first = _find_first_index(is_invalid, rows)
            value = "undefined" if np.isnan(values[first]) else format_number(values[first])
            raise MarglikError(
                code, f"{quote_text(name)} is {value} in row {rows[first] + 1}. {rule}", self.table.pointer
            )

    def _require_finite(self, name: str, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        self.check_rows(name, values, rows, ~np.isfinite(values), "It must be finite: correct or remove the row.")
        return values


def _make_factor_variable(name: str) -> Variable:
    return Variable(name, name, name, None, (), is_factor=True, is_logical=False)


def _find_first_index(is_invalid: np.ndarray, rows: np.ndarray) -> int:
    indices = np.flatnonzero(is_invalid)
    return indices[rows[indices].argmin()]

"""Reads the response from a table, and validates it against the support that its family declares."""

from typing import NamedTuple

import numpy as np

from marglik.design.column_reader import ColumnReader, MissingCells
from marglik.design.levels import POINTER, has_rank_order, infer_levels
from marglik.design.support import COUNTS, Support
from marglik.errors import MarglikError
from marglik.language import Variable
from marglik.language.syntax import build_formula_error
from marglik.tables.cells import format_list, quote_text


class ObservedResponse(NamedTuple):
    y: np.ndarray
    trials: np.ndarray | None = None
    category_count: int = 0


def check_censoring(source: ColumnReader, name: str, values: np.ndarray, rows: np.ndarray) -> None:
    rule = "Censoring is 0 (observed), 1 (below the response's value) or -1 (above it)."
    source.check_rows(name, values, rows, (values != 0) & (np.abs(values) != 1), rule)


class ResponseReader:
    """`variables` is the left side of the formula: one variable, or the two of cbind(successes, failures)."""

    def __init__(
        self, source: ColumnReader, variables: tuple[Variable, ...], support: Support, family_name: str
    ) -> None:
        self.source, self.variables, self.support = source, variables, support
        self.family_name = family_name  # only for error messages
        if len(variables) == 2 and not support.has_trials:
            detail = f"cbind(successes, failures) needs a family with trials, such as binomial, not {family_name}."
            raise build_formula_error(detail)
        self._allows_levels = (support.has_trials or support.has_ordered_categories) and len(variables) == 1
        if not self._allows_levels and any(variable.is_factor for variable in variables):
            raise build_formula_error(f"This {family_name} response must be numeric. Remove factor().")

    def find_missing_values(self) -> MissingCells:
        if not self.variables:
            raise build_formula_error("The formula has no response. Name it before the ~.")
        return [
            cells
            for variable in self.variables
            for cells in self.source.find_missing_cells(variable, self._has_levels())
        ]

    def create_unobserved(self, row_count: int) -> ObservedResponse:
        """Return the response of rows to predict, which is NaN."""
        listed = self.source.listed_levels.get(self.variables[0].name, ()) if self.variables else ()
        return ObservedResponse(
            np.full(row_count, np.nan), None, len(listed) if self.support.has_ordered_categories else 0
        )

    def read_observed(self, rows: np.ndarray) -> ObservedResponse:
        if len(self.variables) == 2:
            successes, failures = (self._read_numbers(part, rows, COUNTS) for part in self.variables)
            return ObservedResponse(successes, successes + failures)
        variable = self.variables[0]
        if not self._has_levels():
            return ObservedResponse(self._read_numbers(variable, rows, self.support))
        codes, levels = self.source.encode_factor(variable, rows)
        if len(levels) < 2 or (self.support.has_trials and len(levels) > 2):
            expected = "two, with success second" if self.support.has_trials else "two or more, lowest first"
            raise MarglikError(
                "invalid_data",
                f"The response {quote_text(variable.name)} has the levels {format_list(levels)}. "
                f"The {self.family_name} family needs {expected}: correct the cells, or list them in `levels`.",
                POINTER,
            )
        return ObservedResponse(
            codes.astype(np.float64), None, len(levels) if self.support.has_ordered_categories else 0
        )

    def get_event(self, is_observed: bool) -> str | None:
        """Return the level of a binary response that counts as success. If `is_observed`, call `read_observed` first.

        Rows to predict need no response, so their event is None if neither `levels` nor the table shows it.
        """
        if not self.support.has_trials or len(self.variables) != 1:
            return None
        variable = self.variables[0]
        if levels := self.source.levels.get(variable.name):
            return levels[1] if len(levels) == 2 else None
        if variable.is_logical:
            return "TRUE"
        if not is_observed:
            return self._infer_event(variable)
        return "TRUE" if variable.expression is None and self.source.read_kind(variable.name) == "boolean" else "1"

    def _infer_event(self, variable: Variable) -> str | None:
        if variable.expression is not None or not self.source.has_column(variable.name):
            return None
        texts = self.source.table.read_labels(variable.name).texts.tolist()
        levels = infer_levels(texts, self.source.table.get_level_order(variable.name)) if len(texts) <= 2 else []
        return levels[1] if len(levels) == 2 else "1" if levels in (["0"], ["1"]) else None

    def _has_levels(self) -> bool:
        """Return True if the response is read as a factor."""
        variable, source = self.variables[0], self.source
        if not self._allows_levels:
            return False
        if variable.name in source.listed_levels:
            return True
        is_text = variable.expression is None and not source.is_numeric(variable.name)
        if (
            is_text
            and self.support.has_ordered_categories
            and not has_rank_order(source.table.get_level_order(variable.name))
        ):
            raise MarglikError(
                "invalid_data",
                f"The ordinal response {quote_text(variable.name)} is text, which has no order of its own. "
                "List its levels in `levels`, lowest first.",
                POINTER,
            )
        return is_text or variable.is_factor or self.support.has_ordered_categories

    def _read_numbers(self, variable: Variable, rows: np.ndarray, support: Support) -> np.ndarray:
        y = self.source.evaluate_variable(variable, rows)
        if not support.is_real_line:  # `evaluate_variable` has checked that the values are finite
            rule = f"A {self.family_name} response is {support.description}."
            self.source.check_rows(variable.label, y, rows, ~support.contains(y), rule)
        return y

"""Bind the names in a nonlinear mean: a name is a column if the table has it, and otherwise a parameter."""

import math

import numpy as np

from marglik.design.column_reader import ColumnReader
from marglik.design.dosing.events import EVENT_COLUMNS
from marglik.language import Formula, Terms
from marglik.language.syntax import build_formula_error
from marglik.numerics.symbolic import Expr, Operand, substitute, symbol
from marglik.tables.cells import format_list, quote_text


class MeanBinding:
    def __init__(self, reader: ColumnReader, formula: Formula, expression: Expr) -> None:
        self.reader = reader
        self.inputs: dict[str, Expr] = {}  # by their names in the design's `columns`
        self.parameters: list[str] = []
        bindings: dict[Expr, Operand] = {}
        for name in formula.mean_inputs:
            kind, text, *level = name.value
            if (
                kind == "column"
                and formula.kinetics is not None
                and text in EVENT_COLUMNS
                and text in reader.table.names
            ):
                continue  # DosingEvents supplies this column
            if kind in ("level", "code") or text in reader.table.names:
                column = f"{text} == {level[0]!r}" if level else text if kind == "column" else f"{kind}({text})"
                self.inputs[column], bindings[name] = name, symbol("column", column)
            elif reader.is_pi(name):
                bindings[name] = math.pi
            else:
                self.parameters += [text] * (text not in self.parameters)
                bindings[name] = symbol("parameter", text)
        (self.expression,) = substitute([expression], bindings)

    def read_columns(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {column: self.reader.read_input(name, rows) for column, name in self.inputs.items()}

    def get_effect_names(self, terms: Terms) -> list[str]:
        """Return the parameters that a random term names."""
        for term in terms.terms:
            if len(term) > 1 or term[0].is_factor or term[0].name not in self.parameters:
                text = ":".join(variable.label for variable in term)
                description = "a column of the table" if text in self.reader.table.names else "not one"
                raise build_formula_error(
                    f"A random term names parameters of the mean, and {quote_text(text)} is {description}. "
                    f"The parameters are {format_list(self.parameters) or 'none'}."
                )
        return [term[0].name for term in terms.terms]

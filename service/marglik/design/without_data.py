"""A design with no rows, for results that depend only on the parameters."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from marglik.design.build import DesignBuilder
from marglik.design.design import Design
from marglik.design.levels import POINTER
from marglik.design.support import Support
from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context
from marglik.language import Formula, Variable, parse_formula
from marglik.language.spec import ModelSpec
from marglik.language.spelling import normalize_name
from marglik.tables.cells import quote_text
from marglik.tables.columns import NumberColumn
from marglik.tables.table import Table, fold_name

_REFERENCE = "(reference)"  # placeholder: a factor's reference level appears in no parameter's name
_EFFECT_PARAMETER = re.compile(r"(?:sd|var|scale|df|shape|rate)\((.*)\|.*\)")
_COLON = re.compile(":")
_NON_COEFFICIENT = re.compile(r"\w+\((?:residual|.*\|.*)\)|threshold\(\d+\)")


def prepare_without_data(spec: ModelSpec, parameter_names: Iterable[str], support: Support) -> Design:
    """A factor that `levels` does not list takes its levels from the parameters' names."""
    formula, names_given = parse_formula(spec.formula), [name.strip() for name in parameter_names]
    columns = [name for name in formula.names if not formula.is_nonlinear or name not in (*names_given, "pi")]
    if formula.kinetics is not None:
        columns = list(dict.fromkeys([*columns, "TIME", "AMT"]))
    table = Table(columns, 0, lambda _: NumberColumn(np.empty(0)), "/model")

    def build_with_levels(inferred: dict[str, list[str]]) -> Design:
        levels = {**(spec.levels or {}), **inferred}
        builder = DesignBuilder(
            table, spec.model_copy(update={"levels": levels, "subject_weights": None}), False, support
        )
        return replace(builder.build(builder.select_rows()), spec=spec)

    levels_by_factor = _infer_levels_from_names(formula, spec, names_given)
    draft = build_with_levels({name: [_REFERENCE, *levels] for name, levels in levels_by_factor.items()})
    # A factor with a column for every level, as without an intercept, needs no placeholder reference level.
    names = [*draft.fixed_names, *(term for grouping in draft.groupings for term in grouping.terms)]
    fully_coded = {v.name for v in formula.covariates if any(v.label + _REFERENCE in name for name in names)}
    if not fully_coded:
        return draft
    return build_with_levels(
        {name: levels if name in fully_coded else [_REFERENCE, *levels] for name, levels in levels_by_factor.items()}
    )


def _infer_levels_from_names(formula: Formula, spec: ModelSpec, parameter_names: list[str]) -> dict[str, list[str]]:
    coefficients = [name for name in parameter_names if not _NON_COEFFICIENT.fullmatch(name)]
    coefficients += [match[1] for name in parameter_names if (match := _EFFECT_PARAMETER.fullmatch(name))]
    # How many coefficients name each level of each variable; "" stands for a numeric variable's slope.
    suffixes: dict[str, Counter[str]] = {variable.key: Counter() for variable in formula.covariates}
    terms = [term for part in (formula.fixed, *(term.effects for term in formula.random)) for term in part.terms]
    terms = [] if formula.is_nonlinear else terms
    terms.sort(key=lambda term: (-len(term), [-len(variable.label) for variable in term]))
    for name in coefficients:
        get_execution_context().check_cancellation()
        for term in terms:
            if (levels := _match_term(name, term)) is not None:
                for variable, level in zip(term, levels, strict=True):
                    suffixes[variable.key][level] += 1
                break
    listed = set(map(fold_name, spec.levels or ()))
    levels_by_factor = {}
    for variable in formula.covariates:
        levels = list(suffixes[variable.key])
        if fold_name(variable.name) in listed or variable.is_logical:
            continue
        if levels and "" not in levels and (variable.is_factor or variable.expression is None):
            levels_by_factor[variable.name] = levels
        elif variable.is_factor:
            raise MarglikError(
                "invalid_parameters",
                f"No parameter names a level of {quote_text(variable.label)}. Give its coefficients.",
                POINTER,
            )
    # If a term codes every level, the reference level is the one in the fewest names. Sort it first.
    for name, levels in levels_by_factor.items():
        counts = sum((suffixes[v.key] for v in formula.covariates if v.name == name), Counter[str]())
        levels.sort(key=counts.__getitem__)
    return levels_by_factor


def _match_term(name: str, term: tuple[Variable, ...]) -> list[str] | None:
    """Return the level that follows each variable in the coefficient `name`, or None if it is not of `term`.

    A level may contain colons, so only a colon that precedes the term's next variable ends it.
    """
    levels, start = [], _find_label_end(name, 0, term[0].label)
    for variable in term[1:]:
        if start is None:
            return None
        colons = (match.start() for match in _COLON.finditer(name, start))
        ends = ((colon, _find_label_end(name, colon + 1, variable.label)) for colon in colons)
        colon, end = next((pair for pair in ends if pair[1] is not None), (0, None))
        levels.append(name[start:colon].strip())
        start = end
    return None if start is None else [*levels, name[start:].strip()]


def _find_label_end(name: str, start: int, label: str) -> int | None:
    """Return the index at which `label` ends, if `name` has any spelling of it at `start`."""
    while name[start : start + 1].isspace():
        start += 1
    if name.startswith(label, start):
        return start + len(label)
    function, parenthesis, _ = label.partition("(")
    if not parenthesis or not name.startswith(function.strip(), start):
        return None
    # Every spelling of a call has the same parentheses.
    end = start
    for _ in range(label.count(")")):
        end = name.find(")", end) + 1
    return end if normalize_name(name[start:end]) == normalize_name(label) else None

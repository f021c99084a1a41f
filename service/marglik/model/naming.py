"""Matches the names in a request to a model's parameters."""

import math
from collections.abc import Sequence
from dataclasses import replace

from marglik.errors import MarglikError
from marglik.language.spelling import normalize_name
from marglik.model.parameter import Parameter
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import Expr, symbol


class ParameterMatcher:
    """Consumes a request's parameter `names`. Each match returns a parameter as an expression of the request's values.

    A parameter has several forms: an sd may be given as a variance, and a correlation as a covariance.
    """

    def __init__(self, names: Sequence[str], model_names: frozenset[str], pointer: str) -> None:
        self.pointer = pointer
        self.matched: list[Parameter] = []  # in the request's spelling and form
        self.missing: list[str] = []
        self._unmatched = dict.fromkeys(names)
        self._spellings_by_key: dict[str, list[str]] = {}
        for name in names:
            # An exact match is never normalized, since two of the model's names may differ only in spelling.
            if name not in model_names:
                self._spellings_by_key.setdefault(normalize_name(name), []).append(name)

    @property
    def unknown(self) -> list[str]:
        return list(self._unmatched)

    def has_parameter(self, name: str) -> bool:
        return bool(self._find_spellings(name))

    def _find_spellings(self, name: str) -> list[str]:
        equivalents = self._spellings_by_key.get(normalize_name(name), []) if self._spellings_by_key else []
        return [spelling for spelling in dict.fromkeys([name, *equivalents]) if spelling in self._unmatched]

    def _match_forms(self, forms: Sequence[Parameter]) -> tuple[Expr, Parameter]:
        matches = [(spelling, form) for form in forms for spelling in self._find_spellings(form.name)]
        if len(matches) > 1:
            detail = f"{matches[0][0]} and {matches[1][0]} are the same parameter; give one of them."
            raise MarglikError("invalid_parameters", detail, self.pointer)
        if not matches:
            self.missing.append(forms[0].name)
        spelling, form = matches[0] if matches else (forms[0].name, forms[0])
        self._unmatched.pop(spelling, None)
        self.matched.append(replace(form, name=spelling))
        return get_request_symbol(spelling), form

    def match_parameter(self, parameter: Parameter) -> Expr:
        forms = [parameter]
        if parameter.kind == "sd" and parameter.name.startswith("sd("):
            forms.append(replace(parameter, name="var" + parameter.name[2:], kind="var"))
        value, form = self._match_forms(forms)
        return build_safe_sqrt(value) if form.kind == "var" else value

    def match_correlation(self, parameter: Parameter, swapped_name: str, sd_product: Expr) -> Expr:
        """`swapped_name` names the effects in the other order. A covariance is divided by `sd_product`; 0 / 0 is 0."""
        forms = [parameter, replace(parameter, name=swapped_name)]
        forms += [Parameter("cov" + form.name[3:], form.description, "cov", -math.inf, math.inf) for form in forms]
        value, form = self._match_forms(forms)
        if form.kind != "cov":
            return value
        return sym.where(sym.equal(value, 0) * sym.equal(sd_product, 0), 0, value / sd_product)


def get_request_symbol(name: str) -> Expr:
    return symbol("given", name)


def build_safe_sqrt(value: Expr, threshold: float = 0.0) -> Expr:
    """Return sqrt(value) above `threshold`, else 0 with derivative 0. Callers use finite differences there."""
    return sym.where(sym.less(threshold, value), sym.sqrt(value), 0)

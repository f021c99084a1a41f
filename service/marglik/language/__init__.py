"""The model specification, and the parser for formulas in lme4's syntax. A formula is parsed, never executed."""

from marglik.language.formula import Formula, RandomTerm, parse_formula
from marglik.language.terms import Terms
from marglik.language.variables import Variable

__all__ = ["Formula", "RandomTerm", "Terms", "Variable", "parse_formula"]

"""Designs for a model specification. The design layer knows no family, so the family's support is supplied here."""

from collections.abc import Iterable

from marglik.design import cache, without_data
from marglik.design.design import Design
from marglik.language.spec import ModelSpec
from marglik.model.families import FAMILIES
from marglik.tables.table import Table


def prepare_design(table: Table, spec: ModelSpec, *, response: bool = True) -> Design:
    """Return the design of `spec` on `table`. If `response` is False, every row is one to predict."""
    return cache.prepare_design(table, spec, FAMILIES[spec.family].support, response=response)


def prepare_without_data(spec: ModelSpec, parameter_names: Iterable[str]) -> Design:
    """Return a design with no rows, whose factor levels are inferred from `parameter_names`."""
    return without_data.prepare_without_data(spec, parameter_names, FAMILIES[spec.family].support)

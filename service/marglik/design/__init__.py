"""Convert a table and a model specification to a design: numeric columns, design matrices and group codes."""

from marglik.design.build import NoRowsError
from marglik.design.cache import evict_designs
from marglik.design.given_effects import read_effects_table

__all__ = ["NoRowsError", "evict_designs", "read_effects_table"]

"""Check a likelihood against other integration rules, and check the model's assumptions against the data."""

from marglik.analysis.diagnostics.analysis import run_diagnostics

__all__ = ["run_diagnostics"]

"""Generalised estimating equations: population-averaged coefficients with cluster-robust errors."""

from marglik.analysis.gee.analysis import fit_gee

__all__ = ["fit_gee"]

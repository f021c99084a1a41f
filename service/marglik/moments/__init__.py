"""Marginal moments of single rows and of pairs of rows, with the random effects integrated out."""

"""Scalar expectations of functions of the random effects, for many rows at once."""

"""Confidence intervals and robust standard errors at a maximum."""

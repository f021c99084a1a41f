"""Expectations over the effects, computed as the likelihoods of synthetic subjects."""

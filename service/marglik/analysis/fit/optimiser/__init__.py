"""A local maximiser for a noisy log-likelihood. It depends only on NumPy and on the `Objective` protocol."""

"""The statistical model, as symbolic expressions, and its binding to the rows of a design.

A `Model` has endpoints, each with a family and a predictor, and a layout of random effects. A `Block` binds it to
consecutive subjects and yields the `Integrand` that the quadrature layer integrates.
"""

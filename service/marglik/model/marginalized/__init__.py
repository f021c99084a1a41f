"""The map between a conditional linear predictor and the marginal mean.

`shift` describes z'b, `location` integrates it out, and `inversion` solves the reverse problem for
`MarginalizedPredictor`.
"""

"""Integration over the random effects: modes, rules and error control. It reads an `Integrand` and names no family.

`adaptive.integrate_groups` is the entry point. It tries the `plans` in turn, each through a `LayerIntegrator`, which
calls the compiled `rules`. `averages` and `scores` reuse the nodes for posterior expectations and derivatives.
"""

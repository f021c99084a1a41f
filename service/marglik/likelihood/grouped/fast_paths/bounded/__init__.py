"""The trapezoid rule with an a priori error bound, which needs neither an adaptive search nor refinement.

The step comes from the integrand's growth in a complex strip, and the range from its log-concavity (error_bound.py).
Subjects whose bound exceeds the tolerance are left to the general path.
"""

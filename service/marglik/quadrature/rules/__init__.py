"""Compiled quadrature rules. Each computes log I = log ∫ exp(g(u)) du for one group of one layer, and its error.

The log integrand g is the conditional log density plus the log prior. An error is relative to I, and so absolute in
log I. A "log value" is a value of g, and a "curvature" is minus a second difference of g. `dispatch` is the entry
point, and docs/accuracy.md is the overview.

A constant that is marked "heuristic" has no derivation. Its comment says what it trades off, and
`python -m benchmarks.calibration` checks the error estimates that result.
"""

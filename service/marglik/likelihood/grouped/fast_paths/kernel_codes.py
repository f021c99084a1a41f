"""Integer codes of the density kernels, for compiled code.

They are separate from `DensityKernel` so that editing a family recompiles nothing. Compiled code relies on their order:
up to POISSON the log density has the term y * eta, and below PROBIT it is a function of exp(eta).
"""

LOGIT, POISSON, CLOGLOG, PROBIT, BETA = range(5)

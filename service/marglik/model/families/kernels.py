"""The densities that fast paths implement."""

from enum import Enum, auto


class DensityKernel(Enum):
    """An exact log density as a function of the linear predictor eta, with the link included.

    A family declares which kernel it equals, and a fast path declares which kernels it implements.
    """

    BERNOULLI_LOGIT = auto()  # the three Bernoulli kernels are binomial in a row with several trials
    BERNOULLI_PROBIT = auto()
    BERNOULLI_CLOGLOG = auto()
    POISSON_LOG = auto()
    BETA_LOGIT = auto()  # shapes mean * precision and (1 - mean) * precision; the precision is the only parameter
    NORMAL_IDENTITY = auto()  # y ~ N(eta, sd^2); sd is the only parameter
    LOGNORMAL_LOG = auto()  # log y ~ N(eta, sd^2); sd is the only parameter

"""Variance functions of quasi-likelihood: Var[Y] = scale * V(mean) / trials (Wedderburn 1974)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from marglik.model.links import Link
from marglik.numerics import symbolic as sym
from marglik.numerics.calculus import differentiate_by
from marglik.numerics.symbolic import ONE, ZERO, Expr

# Where log(mean (1 - mean)) is lower, a row's standardised slope is below 1e-127 and is taken as 0. Under the cloglog
# link its expression would evaluate to 0 * inf further out.
_MIN_LOG_VARIANCE = -600


class PearsonTerms(NamedTuple):
    """A row's terms, with sd = sqrt(V(mean) / trials). They stay finite where the mean rounds to the response."""

    log_sd: Expr
    slope: Expr  # (d mean / d eta) / sd
    residual: Expr  # (y / trials - mean) / sd


class VarianceFunction(NamedTuple):
    build_pearson_terms: Callable[[Link, Expr, Expr, Expr], PearsonTerms]  # of (link, eta, y, trials)
    # The order of magnitude of mean((y / sd)^2), given y. The squared rounding error of a residual is proportional.
    estimate_mean_square: Callable[[np.ndarray], float]


def _build_bernoulli_terms(link: Link, eta: Expr, y: Expr, trials: Expr) -> PearsonTerms:
    log_mean, log_complement = link.log_inverse(eta), link.log_complement(eta)
    slope = sym.sqrt(-trials * differentiate_by(log_mean, eta) * differentiate_by(log_complement, eta))
    slope = sym.where(sym.less(log_mean + log_complement, _MIN_LOG_VARIANCE), 0, slope)
    root_odds = sym.exp(0.5 * (log_mean - log_complement))
    residual = sym.where(y, y / root_odds, 0) - sym.where(trials - y, (trials - y) * root_odds, 0)
    return PearsonTerms(0.5 * (log_mean + log_complement - sym.log(trials)), slope, residual / sym.sqrt(trials))


def _build_constant_terms(link: Link, eta: Expr, y: Expr, trials: Expr) -> PearsonTerms:
    return PearsonTerms(ZERO, differentiate_by(link.inverse(eta), eta), y - link.inverse(eta))


def _build_linear_terms(link: Link, eta: Expr, y: Expr, trials: Expr) -> PearsonTerms:
    log_sd = 0.5 * link.log_inverse(eta)
    sd = sym.exp(log_sd)
    return PearsonTerms(log_sd, 2 * differentiate_by(sd, eta), sym.where(y, y / sd, 0) - sd)


def _build_quadratic_terms(link: Link, eta: Expr, y: Expr, trials: Expr) -> PearsonTerms:
    log_mean = link.log_inverse(eta)
    return PearsonTerms(log_mean, differentiate_by(log_mean, eta), y / link.inverse(eta) - ONE)


BERNOULLI_VARIANCE = VarianceFunction(_build_bernoulli_terms, np.mean)  # V = mean (1 - mean)
CONSTANT_VARIANCE = VarianceFunction(_build_constant_terms, lambda y: np.mean(y**2))  # V = 1
LINEAR_VARIANCE = VarianceFunction(_build_linear_terms, np.mean)  # V = mean
QUADRATIC_VARIANCE = VarianceFunction(_build_quadratic_terms, lambda y: 1.0)  # V = mean^2

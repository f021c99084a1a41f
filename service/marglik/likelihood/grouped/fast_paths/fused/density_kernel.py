"""A group's conditional log density, in one pass over its rows and with at most one logarithm of a product per node.

    logit      sum_j y_j eta_j - log prod_j (1 + e^eta_j)
    Poisson    sum_j y_j eta_j - e^eta_j - log y_j!
    probit     log prod_j Phi((2 y_j - 1) eta_j)
    cloglog    log prod_successes (1 - exp(-e^eta_j)) - sum_failures e^eta_j
    beta       see `_sum_beta_log_densities`

A long product is kept in range by moving its binary exponent into a separate sum. `factors`, `table` and `row_stride`
are the split form of the predictors that predictors.py describes.
"""

import math

from marglik.likelihood.grouped.fast_paths.fused.predictors import (
    MAX_SHARED_SHIFT,
    FusedRows,
    as_fused_rows,
    load_group,
    tabulate_predictors,
)
from marglik.likelihood.grouped.fast_paths.kernel_codes import BETA, LOGIT, POISSON, PROBIT
from marglik.numerics import special
from marglik.numerics.compiled import callback, inline, routine
from marglik.numerics.integrand import LOG_DENSITY, Query, as_query
from marglik.numerics.lanes import (
    LANES,
    Lanes,
    broadcast,
    extract_exponent,
    extract_mantissa,
    load,
    reduce_any,
    select,
    store,
    vector_max,
    vector_min,
)
from marglik.numerics.memory import Floats, get_pointer

_EXPONENT_BIAS = 2.0**52 + 1023  # the result of `extract_exponent` for 1.0
_BETA_RESCALE_INTERVAL = 512  # rows; each multiplies the product by at most 2
_MAX_BETA_PREDICTOR = 300.0  # beyond it, Stirling's remainder of the smaller shape is -log(shape) / 2 + constant


@inline
def _multiply_four_rows(factors: Floats, table: Floats, row_stride: int, j: int) -> Lanes:
    """Return the product of 1 + odds over rows j to j + 3."""
    a = 1.0 + factors[j] * load(table, j * row_stride)
    b = 1.0 + factors[j + 1] * load(table, (j + 1) * row_stride)
    c = 1.0 + factors[j + 2] * load(table, (j + 2) * row_stride)
    d = 1.0 + factors[j + 3] * load(table, (j + 3) * row_stride)
    return (a * b) * (c * d)


@inline
def _sum_logit_cumulants(row_count: int, factors: Floats, table: Floats, row_stride: int) -> Lanes:
    """Return the sum of log(1 + odds). The product is rescaled after every 8 rows."""
    product, exponents = _multiply_four_rows(factors, table, row_stride, 0), broadcast(0.0)
    for j in range(4, row_count, 8):
        product *= _multiply_four_rows(factors, table, row_stride, j)
        if j + 4 < row_count:
            exponents += extract_exponent(product) - _EXPONENT_BIAS
            product = extract_mantissa(product) * _multiply_four_rows(factors, table, row_stride, j + 4)
    return special.unchecked_log(product) + exponents * math.log(2)


@inline
def factor_normal_tail(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return Phi(-|x|) exp(x^2 / 2), which does not underflow, and exp(-x^2 / 2)."""
    return special.scaled_normal_tail(abs(x)), special.gaussian_kernel(x)


@inline
def _sum_log_probabilities(rows: FusedRows, y: Floats, factors: Floats, table: Floats, row_stride: int) -> Lanes:
    """Return the probit or cloglog log density. Factors that could underflow are summed as logarithms."""
    product, exponents, log_terms = broadcast(1.0), broadcast(0.0), broadcast(0.0)
    for j in range(rows.row_count):
        if rows.kernel_code == PROBIT:
            x = (2 * y[j] - 1) * (factors[j] + load(table, j * row_stride))
            scaled_tail, gaussian = factor_normal_tail(x)
            product *= select(x < 0.0, scaled_tail, 1.0 - scaled_tail * gaussian)
            log_terms -= 0.5 * vector_min(x, 0.0) * x
        elif y[j]:
            product *= -special.expm1(-factors[j] * load(table, j * row_stride))
        else:
            log_terms -= factors[j] * load(table, j * row_stride)
        if j % 8 == 7:
            product, exponents = extract_mantissa(product), exponents + (extract_exponent(product) - _EXPONENT_BIAS)
    return special.unchecked_log(product) + exponents * math.log(2) + log_terms


@routine
def _sum_beta_log_densities(rows: FusedRows, logit_y: Floats, factors: Floats, table: Floats, row_stride: int) -> Lanes:
    """Return the beta log density (Ferrari and Cribari-Neto 2004), with each gamma function in Stirling's form.

    With precision phi, shapes a = phi mean and b = phi - a, and Stirling's remainder S, a row's term is

        constant + a logit(y) + (min(a, b) - 1/2) |eta| + (phi - 1) log(1 + e^-|eta|) - S(a) - S(b).
    """
    precision, product, exponents, log_terms = (
        rows.precision,
        broadcast(1.0),
        broadcast(0.0),
        broadcast(rows.constant_term),
    )
    for j in range(rows.row_count):
        eta = factors[j] + load(table, j * row_stride)
        capped = vector_min(abs(eta), _MAX_BETA_PREDICTOR)
        odds = special.unchecked_exp(-capped)
        max_shape = precision / (1.0 + odds)
        min_shape = max_shape * odds
        product *= 1.0 + odds
        log_terms += select(eta < 0.0, min_shape, max_shape) * logit_y[j] + (min_shape - 1.0) * abs(eta) + 0.5 * capped
        log_terms -= special.stirling(max_shape) + special.stirling(min_shape)
        if j % _BETA_RESCALE_INTERVAL == _BETA_RESCALE_INTERVAL - 1:
            product, exponents = extract_mantissa(product), exponents + (extract_exponent(product) - _EXPONENT_BIAS)
    return log_terms + (precision - 1) * (special.unchecked_log(product) + exponents * math.log(2))


@routine
def _evaluate_by_vector(rows: FusedRows, query: Query, nodes: Floats, stride: int, count: int, out: Floats) -> None:
    """Evaluate any kernel, tabulating the predictors for each vector of nodes."""
    for k in range(0, count, LANES):
        factors, table, row_stride, value = tabulate_predictors(rows, query, get_pointer(nodes, k), stride)
        if rows.kernel_code == LOGIT:
            value -= _sum_logit_cumulants(rows.row_count, factors, table, row_stride)
        elif rows.kernel_code == POISSON:
            for j in range(rows.row_count):
                value -= factors[j] * load(table, j * row_stride)
        elif rows.kernel_code == BETA:
            value += _sum_beta_log_densities(rows, get_pointer(rows.y, query.start), factors, table, row_stride)
        else:
            value += _sum_log_probabilities(rows, get_pointer(rows.y, query.start), factors, table, row_stride)
        if rows.kernel_code == LOGIT or rows.kernel_code == POISSON:
            linear_term = broadcast(rows.constant_term)
            for i in range(query.dimension):
                linear_term += rows.linear_coefficients[i] * load(nodes, i * stride + k)
            value += linear_term
        store(out, k, value)


@callback(LOG_DENSITY)
def evaluate_log_density(context: int, address: int, nodes: Floats, stride: int, count: int, out: Floats) -> None:
    """The integrator's callback. `context` is the address of a FusedRows, and `address` that of a Query."""
    rows, query = as_fused_rows(context), as_query(address)
    if query.has_changed:
        load_group(rows, query)
    slope, max_shift = rows.slopes[0], broadcast(math.inf)
    if rows.has_shared_table and rows.kernel_code <= POISSON:
        max_shift = broadcast(0.0)
        for k in range(0, count, LANES):
            max_shift = vector_max(max_shift, abs(slope * load(nodes, k)))
            store(out, k, special.unchecked_exp(slope * load(nodes, k)))
    if reduce_any(max_shift > MAX_SHARED_SHIFT):
        _evaluate_by_vector(rows, query, nodes, stride, count, out)
        return
    # Logit or Poisson rows with random intercepts: `out` holds the shared table of every vector of nodes. Two short
    # loops let the processor overlap their iterations.
    constant, coefficient = rows.constant_term, rows.linear_coefficients[0]
    for k in range(0, count, LANES):
        if rows.kernel_code == POISSON:
            cumulant = rows.factor_sum * load(out, k)
        else:
            cumulant = _sum_logit_cumulants(rows.row_count, rows.factors, get_pointer(out, k), 0)
        store(out, k, constant + coefficient * load(nodes, k) - cumulant)

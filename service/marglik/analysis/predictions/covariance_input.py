"""Validation of a request's `parameter_covariance`."""

import re

import numpy as np

from marglik.analysis.options import ParameterCovariance
from marglik.errors import MarglikError
from marglik.language.spelling import normalize_name
from marglik.tables.cells import format_list, quote_text

COVARIANCE_POINTER = "/parameter_covariance"
_CORRELATION_TOLERANCE = 1e-6  # accepts the asymmetry and negative eigenvalues of a matrix printed to about 7 digits


def read_square_matrix(rows: list[list[float]], names: list[str], field: str) -> np.ndarray:
    size = len(names)
    if len(rows) != size or any(len(row) != size for row in rows):
        detail = f"parameter_covariance has {size} names, so its {field} must be {size} rows of {size} numbers."
        raise MarglikError("invalid_request", detail, f"{COVARIANCE_POINTER}/{field}")
    return np.array(rows, np.float64).reshape(size, size)


def read_covariance_matrix(covariance: ParameterCovariance, field: str) -> np.ndarray:
    matrix = read_square_matrix(getattr(covariance, field), covariance.names, field)
    sds = np.sqrt(np.abs(np.diag(matrix)))
    with np.errstate(all="ignore"):
        correlations = np.where(matrix == 0, 0, matrix / sds / sds[:, None]).clip(-2, 2)  # finite, but still invalid
    if np.abs(correlations - correlations.T).max(initial=0) > _CORRELATION_TOLERANCE:
        requirement = "symmetric"
    elif np.linalg.eigvalsh(correlations).min(initial=0) < -_CORRELATION_TOLERANCE:
        requirement = "positive semi-definite"
    else:
        return matrix / 2 + matrix.T / 2
    detail = f"parameter_covariance is not {requirement}. Send the fit's own matrix, unrounded."
    raise MarglikError("invalid_request", detail, f"{COVARIANCE_POINTER}/{field}")


def find_parameter_indices(names: list[str], parameter_names: list[str]) -> list[int]:
    by_name = {_canonicalize_name(name): index for index, name in enumerate(parameter_names)}
    by_name |= {name: index for index, name in enumerate(parameter_names)}
    indices: dict[int, None] = {}
    for name in names:
        index = by_name.get(name, by_name.get(_canonicalize_name(name)))
        if index is None or index in indices:
            fault = (
                f", which is not among the parameters: {format_list(parameter_names)}" if index is None else " twice"
            )
            detail = (
                f"parameter_covariance names {quote_text(name)}{fault}. Name each parameter once, in the form that it "
                "has in `parameters`."
            )
            raise MarglikError("invalid_parameters", detail, f"{COVARIANCE_POINTER}/names")
        indices[index] = None
    return list(indices)


def _canonicalize_name(name: str) -> str:
    """Normalize the spelling, and sort the two effects of a cor or cov."""
    name = normalize_name(name)
    match = re.fullmatch(r"(co[rv]\()(.*)(\|.*)", name)
    return match[1] + ",".join(sorted(match[2].split(","))) + match[3] if match else name

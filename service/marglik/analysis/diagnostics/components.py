"""Select one component of a discrete or mixture random-effect distribution."""

from dataclasses import replace

import numpy as np

from marglik.quadrature.integrand import Integrand


def restrict_to_point(integrand: Integrand, point: np.ndarray) -> Integrand:
    """Return `integrand` with all the mass of its discrete layer at `point`."""
    first, *rest = integrand.layers
    return replace(integrand, layers=(replace(first, points=point[:, None].copy(), masses=np.ones(1)), *rest))

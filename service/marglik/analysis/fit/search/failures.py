"""The API error for each way in which a search can fail, with the names of the parameters at fault."""

import numpy as np

from marglik.analysis.estimates import format_names
from marglik.analysis.fit.optimiser.failures import DivergenceError, NotConvergedError, RidgeError, SearchError
from marglik.analysis.fit.parameterisation.coordinates import FitCoordinates
from marglik.analysis.fit.search.poles import PoleError, build_pole_error
from marglik.errors import MarglikError

_MIN_NAMED_STEP_SHARE = 0.3  # the message names the axes on which the next step is this large, relative to its largest


def build_search_error(failure: SearchError, coordinates: FitCoordinates) -> MarglikError:
    match failure:
        case PoleError(rows=rows):
            return build_pole_error(rows)
        case DivergenceError():
            return _build_divergence_error(failure, coordinates)
        case RidgeError():
            names = format_names(np.array(coordinates.start.names)[failure.is_undetermined].tolist())
            detail = (
                f"The data do not determine {names}: the likelihood is flat along them. Fix one with `hold`, or "
                "simplify the model."
            )
            return MarglikError("not_identified", detail, "/model")
        case NotConvergedError():
            return _build_convergence_error(failure, coordinates)
    assert isinstance(failure.__cause__, MarglikError)  # the objective's reason for an infeasible point
    return failure.__cause__


def _build_convergence_error(failure: NotConvergedError, coordinates: FitCoordinates) -> MarglikError:
    sizes = np.abs(failure.next_step)
    names = [coordinates.axes[index].name for index in np.flatnonzero(sizes >= _MIN_NAMED_STEP_SHARE * sizes.max())]
    detail = (
        f"The optimiser did not converge in {format_names(names)} after {failure.iteration_count} iterations "
        f"(gradient norm {failure.gradient_norm:.2g}). Change `start`, fix a parameter with `hold`, or drop a term."
    )
    return MarglikError("not_converged", detail, "/start")


def _build_divergence_error(failure: DivergenceError, coordinates: FitCoordinates) -> MarglikError:
    axes = {index: coordinates.axes[index] for index in np.flatnonzero(failure.is_diverging)}
    advice = " ".join(
        axis.parameter.divergence_advice if failure.point[index] > axis.start else axis.parameter.zero_advice
        for index, axis in axes.items()
    ).strip()
    detail = (
        f"The likelihood keeps rising as {format_names([axis.name for axis in axes.values()])} goes to the end of "
        f"its range, so there is no estimate. {advice or 'Fix it with `hold`, or simplify the model.'}"
    )
    return MarglikError("no_finite_estimate", detail, "/model")

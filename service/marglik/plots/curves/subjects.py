"""The conditional means of hypothetical subjects at evenly spaced quantiles of the random-effect distribution."""

import numpy as np

from marglik.analysis.predictions.context import PredictionContext
from marglik.model import means
from marglik.model.block import Block
from marglik.model.model import get_model
from marglik.moments.synthetic.sampling import compute_nodes
from marglik.numerics.arrays import evaluate_expressions
from marglik.quadrature.integrand import make_node_symbol


def compute_subject_curves(context: PredictionContext, count: int) -> np.ndarray:
    """Return E[Y | b] as (subjects, rows).

    The effects are a Latin hypercube (McKay, Beckman and Conover 1979): each coordinate takes its quantiles at
    k / (count + 1), for k from 1 to `count`, in a fixed random order.
    """
    model, design, values = context.model, context.design, context.values
    if not model.distributions or not count:
        return np.empty((0, len(context.rows)))
    ranks = np.array([np.random.default_rng(c).permutation(count) for c in range(model.coordinate_count)])
    inputs = Block(model, design).build_inputs(values.internal)
    nodes = compute_nodes(model, inputs, (ranks + 1) / (count + 1))
    given = {**values.inputs, **{make_node_symbol(c): coordinate for c, coordinate in enumerate(nodes)}}
    effects = [
        np.broadcast_to(evaluate_expressions(slots[0], given), (len(slots[0]), count)).T
        for slots in model.layout.effects
    ]
    block = Block(get_model(design, "conditional"), design)
    # A covariate may also name groups, as `visit` does. All of them then take the same effects.
    sizes = [len(grouping.labels) for grouping in design.groupings]
    subjects = (
        [values_by_subject[[i] * size] for values_by_subject, size in zip(effects, sizes, strict=True)]
        for i in range(count)
    )
    return np.array([means.compute_conditional_means(block, values.internal, subject) for subject in subjects])

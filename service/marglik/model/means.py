"""Evaluates expressions of a block's rows, such as their means, at given effects."""

from collections.abc import Sequence

import numpy as np

from marglik.model.block import Block
from marglik.model.construction import Construction
from marglik.model.model import get_model
from marglik.numerics.symbolic import Expr
from marglik.quadrature.pointwise import PointwiseEvaluator


def evaluate_at_points(
    block: Block,
    internal_values: np.ndarray,
    outputs: Sequence[Expr],
    points: np.ndarray,
    effects: Sequence[np.ndarray] = (),
) -> np.ndarray:
    """Return an array of shape (outputs, scored rows). `points` holds the coordinates of each innermost group."""
    integrand = block.build_integrand(block.build_inputs(internal_values, effects))
    evaluator = PointwiseEvaluator(integrand, block.build_output_recurrence(outputs=outputs))
    return evaluator.compute_outputs(points)[:, block.scored_steps]


def compute_conditional_means(
    block: Block, internal_values: np.ndarray, effects: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """Return E[Y | b] for each scored row, at `effects` or, without them, at b = 0."""
    model = get_model(block.design, Construction.CONDITIONAL)
    block = block if model is block.model else Block(model, block.design)
    mean, points = model.family.build_mean(model.build_mean()), np.zeros((len(block.step_ranges), 0))
    return evaluate_at_points(block, internal_values, [mean], points, effects or block.design.build_zero_effects())[0]

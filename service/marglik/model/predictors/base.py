"""The interface of a predictor."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np

from marglik.design.design import Design
from marglik.errors import MarglikError
from marglik.model.dynamics import StepSchedule
from marglik.model.effects.layout import EffectLayout
from marglik.model.links import Link, SymbolicPredictor
from marglik.model.parameter import Parameter
from marglik.numerics.recurrence import RecurrenceStep
from marglik.numerics.symbolic import Expr, symbol


class Predictor(ABC):
    """A family's parameter as a function of the row and the effects.

    The traits default to the values that enable no shortcut, so a new predictor takes the general algorithms.
    """

    # link(value) = fixed part + z'b, and the parameters act only through `column`. The log density then has the
    # same shape in b as the family's has in its linear predictor.
    is_linear: ClassVar[bool] = False
    # `column` holds link(E[Y]), with the expectation over the effects too.
    has_marginal_coefficients: ClassVar[bool] = False
    # A row's value depends on the subject's earlier rows, through the states of `build_dynamics_steps`.
    has_dynamics: ClassVar[bool] = False
    # The value can be NaN at finite parameters and effects.
    can_be_undefined: ClassVar[bool] = True

    link: Link | None = None  # None if the predictor is on the scale of the value itself
    dynamics_kind_count: int = 0  # the length of `build_dynamics_steps`

    def __init__(self, name: str, parameters: Sequence[Parameter]) -> None:
        """`name` distinguishes the predictors of one model, and therefore their symbols."""
        self.parameters = tuple(parameters)
        # The part without random effects, where that is computed outside the integrand: x'beta + offset if linear.
        self.column = symbol("column", "predictor", name)

    @property
    def linear_coefficient_count(self) -> int:
        """The number of leading `parameters` that act only through `column`."""
        return len(self.parameters) if self.is_linear else 0

    @property
    def is_additive(self) -> bool:
        """Whether the value itself is the fixed part plus z'b."""
        return self.is_linear and self.link is not None and self.link.name == "identity"

    @property
    def can_change_sign(self) -> bool:
        """False if the value is known to be non-negative whatever the family and the link."""
        return True

    @property
    def estimand(self) -> Literal["population_averaged", "subject_specific"]:
        return "population_averaged" if self.has_marginal_coefficients else "subject_specific"

    @abstractmethod
    def build_value(self, layout: EffectLayout, centred: tuple[int, ...]) -> SymbolicPredictor:
        """Return a row's value given the effects. For `centred`, see `EffectLayout.build_individual_parameters`."""

    def compute_columns(
        self, design: Design, coefficients: np.ndarray, inputs: Mapping[Expr, np.ndarray | float]
    ) -> dict[Expr, np.ndarray]:
        """Return the parameter-dependent columns that `build_value` reads in addition to `inputs`.

        `coefficients` has `linear_coefficient_count` entries, and `inputs` holds the other parameters.
        """
        return {}

    def compute_fixed_part(self, inputs: Mapping[Expr, np.ndarray | float]) -> np.ndarray:
        """Return the conditional predictor at zero effects, from `inputs` that include `column`."""
        return np.asarray(inputs[self.column])

    def build_dynamics_steps(self, layout: EffectLayout, centred: tuple[int, ...]) -> tuple[RecurrenceStep, ...]:
        """Return the kinds of step that update the states which `build_value` reads."""
        return ()

    def build_schedule(self, design: Design) -> StepSchedule | None:
        """Return the sequence of dynamics and scoring steps for `design`, or None if each row is one step."""
        return None

    def find_nonsmooth_parameters(self, design: Design) -> set[Expr]:
        """Return the symbols of the parameters in which the value has kinks or jumps."""
        return set()

    def build_unsupported_error(self, operation: str) -> MarglikError:
        """Return the error for an `operation` that has no algorithm for this type of predictor."""
        detail = f"This model's predictor ({type(self).__name__}) does not support {operation}."
        return MarglikError("unsupported_model", detail, "/model/formula")

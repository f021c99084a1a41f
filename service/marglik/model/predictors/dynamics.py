"""A nonlinear mean that reads the output of a dynamical system: the concentration from pk1 or pk2."""

from collections.abc import Sequence
from typing import override

from marglik.design.design import Design
from marglik.language.kinetics_call import KineticsArguments
from marglik.model import dynamics
from marglik.model.effects.layout import EffectLayout
from marglik.model.families import Family
from marglik.model.predictors.nonlinear import NonlinearPredictor
from marglik.numerics import symbolic as sym
from marglik.numerics.recurrence import RecurrenceStep
from marglik.numerics.symbolic import Expr


class DynamicsPredictor(NonlinearPredictor):
    """E[Y | b] = f(x, theta + b, C), where the concentration C depends on theta + b and the dosing history."""

    has_dynamics = True

    def __init__(self, name: str, parameter_names: Sequence[str], family: Family, expression: Expr, call: Expr) -> None:
        """`call` is the node of `expression` that calls pk1 or pk2."""
        super().__init__(name, parameter_names, family, expression)
        self.call, self.arguments = call, KineticsArguments.from_call(call)
        self._steps, self._concentration = dynamics.build_steps(call)
        self.dynamics_kind_count = len(self._steps)

    @property
    @override
    def can_change_sign(self) -> bool:
        return self.expression is not self.call

    @override
    def build_dynamics_steps(self, layout: EffectLayout, centred: tuple[int, ...]) -> tuple[RecurrenceStep, ...]:
        individual_parameters = layout.build_individual_parameters(centred)
        return tuple(step.substitute_symbols(individual_parameters) for step in self._steps)

    @override
    def build_schedule(self, design: Design) -> dynamics.StepSchedule:
        return dynamics.build_schedule(self.call, design)

    @override
    def _build_population_mean(self) -> Expr:
        return sym.substitute([super()._build_population_mean()], {self.call: self._concentration})[0]

    @override
    def _list_nonsmooth_expressions(self, design: Design) -> list[Expr]:
        return super()._list_nonsmooth_expressions(design) + dynamics.find_nonsmooth_arguments(self.arguments, design)

"""An endpoint: one observed response, with its distribution given the random effects."""

from collections.abc import Mapping
from dataclasses import dataclass

from marglik.model import residual_correlation
from marglik.model.families import Family
from marglik.model.links import SymbolicPredictor
from marglik.model.parameter import Parameter
from marglik.model.predictors import Predictor
from marglik.numerics.recurrence import RecurrenceStep
from marglik.numerics.symbolic import Expr
from marglik.quadrature.integrand import Shape


@dataclass(frozen=True)
class Endpoint:
    """A family, the predictor of its mean, and the correlation of its residuals.

    A family states the properties of its log density in the linear predictor. They carry over to the random effects
    only if the predictor is linear, so the integrator reads them from here and not from the family.
    """

    family: Family
    predictor: Predictor
    correlation: residual_correlation.CorrelationStructure | None

    @property
    def correlation_parameters(self) -> tuple[Parameter, ...]:
        return (residual_correlation.PARAMETER,) if self.correlation else ()

    @property
    def shape(self) -> Shape:
        """The shape of log p(y | b) as a function of b."""
        if self.predictor.is_linear and self.family.is_quadratic:
            return Shape.QUADRATIC
        return Shape.CONCAVE if self.is_concave else Shape.GENERAL

    @property
    def is_concave(self) -> bool:
        """Whether log p(y | b) is concave in b."""
        return self.predictor.is_linear and self.family.is_concave

    @property
    def has_unimodal_rows(self) -> bool:
        """Whether log p(y | b) is a sum over rows of terms that are each unimodal along any line in b."""
        return self.predictor.is_linear and self.family.is_unimodal and not self.correlation

    def has_reliable_curvature(self, family_values: Mapping[str, float]) -> bool:
        """Return whether the curvature of log p(y | b) at the nodes reveals all of its sharp features."""
        return self.predictor.is_linear and self.family.has_reliable_curvature(family_values)

    def build_scoring_steps(self, mean: SymbolicPredictor) -> list[RecurrenceStep]:
        """Return, for each kind of row, the step that adds its log density given the effects and earlier rows."""
        if self.correlation:
            assert self.family.normal_residual is not None  # only such families accept the option
            residual, log_jacobian = self.family.normal_residual.build_standardised_residual(mean)
            return [residual_correlation.build_step(self.correlation, residual, log_jacobian)]
        return [RecurrenceStep((term,)) for term in self.family.build_log_densities(mean)]

    def build_seed_density(self, mean: SymbolicPredictor) -> Expr | None:
        """Return a simpler log density that seeds the mode search across a zero of the mean, if one is needed."""
        return self.family.build_mode_search_density(mean) if self.predictor.can_change_sign else None

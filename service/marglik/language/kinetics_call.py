"""The arguments of a call to pk1 or pk2."""

from dataclasses import dataclass

from marglik.language.arithmetic import ABSENT, KINETICS
from marglik.numerics.symbolic import ONE, ZERO, Expr, sort_topologically


def find_kinetics_call(mean: Expr) -> Expr | None:
    return next((node for node in sort_topologically([mean]) if node.op in KINETICS), None)


@dataclass(frozen=True)
class KineticsArguments:
    """Clearance, central volume, intercompartmental clearance, peripheral volume, absorption rate, lag time and
    bioavailability, under the names that a formula uses."""

    cl: Expr
    v: Expr
    q: Expr | None = None
    v2: Expr | None = None
    ka: Expr | None = None
    lag: Expr = ZERO
    f: Expr = ONE

    @classmethod
    def from_call(cls, call: Expr) -> KineticsArguments:
        named = zip(KINETICS[call.op], call.args, strict=True)
        return cls(**{name: value for name, value in named if value is not ABSENT})

    @property
    def system_arguments(self) -> list[Expr]:
        """The arguments of the compartment system, which apply over an interval; lag and f apply to a dose."""
        return [value for value in (self.cl, self.v, self.q, self.v2, self.ka) if value is not None]

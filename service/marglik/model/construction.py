"""How the random effects enter the likelihood."""

from enum import StrEnum
from typing import Literal

ConstructionName = Literal["subject", "observation", "conditional"]


class Construction(StrEnum):
    """The likelihood of a subject with rows j, conditional densities p(y_j | b) and effect distribution G."""

    SUBJECT = "subject"  # integral of prod_j p(y_j | b) dG(b)
    OBSERVATION = "observation"  # prod_j integral of p(y_j | b) dG(b)
    CONDITIONAL = "conditional"  # prod_j p(y_j | b), at a given b

    @property
    def has_group_effects(self) -> bool:
        """Whether one draw of the effects serves all rows of a group, so that each subject has one integral."""
        return self is Construction.SUBJECT

    @property
    def has_row_effects(self) -> bool:
        """Whether each row has an independent draw of the effects, and therefore its own integral."""
        return self is Construction.OBSERVATION

    @property
    def has_given_effects(self) -> bool:
        """Whether the effects are inputs, so that nothing is integrated."""
        return self is Construction.CONDITIONAL

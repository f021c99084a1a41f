"""Response families: the distribution of a response given the random effects.

To add the family `some_name`, define the class `SomeName` in `some_name.py` in this package, and add the name to
`FamilyName` in `language/spec.py`. Code outside this package uses only what `Family` declares.
"""

from importlib import import_module
from typing import get_args

from pydantic.alias_generators import to_pascal

from marglik.errors import MarglikError
from marglik.language.spec import FamilyName, ModelSpec
from marglik.model.families.base import Family, NormalResidual
from marglik.model.families.kernels import DensityKernel

__all__ = ["FAMILIES", "DensityKernel", "Family", "NormalResidual", "create_family"]

FAMILIES: dict[str, type[Family]] = {
    name: getattr(import_module(f"{__name__}.{name}"), to_pascal(name)) for name in get_args(FamilyName)
}
_FAMILY_OPTIONS = tuple(dict.fromkeys(option for family in FAMILIES.values() for option in family.options))


def create_family(spec: ModelSpec, category_count: int = 0) -> Family:
    """Return the family of `spec`. Raise `unsupported_model` for a link or an option that it does not declare."""
    family = FAMILIES[spec.family]
    if spec.link is not None and spec.link not in family.links:
        detail = f"The {spec.family} family takes the link {' or '.join(family.links)}, not {spec.link}."
        raise MarglikError("unsupported_model", detail, "/model/link")
    for option in _FAMILY_OPTIONS:
        if getattr(spec, option) is not None and option not in family.options:
            raise MarglikError("unsupported_model", f"The {spec.family} family takes no {option}.", f"/model/{option}")
    return family(spec, category_count)

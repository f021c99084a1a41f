"""Distributions of random effects. A new one is one file, and one line each in `DISTRIBUTIONS` and `EffectLaw`."""

from collections.abc import Mapping, Sequence

from marglik.errors import MarglikError
from marglik.language.spec import EffectLaw, ModelSpec
from marglik.language.spelling import normalize_group
from marglik.model.effects.base import RandomEffectDistribution, RandomEffectTerms
from marglik.model.effects.discrete import Discrete, Mixture
from marglik.model.effects.gamma import LogGamma
from marglik.model.effects.normal import Normal
from marglik.model.effects.student_t import StudentT

__all__ = [
    "Discrete",
    "LogGamma",
    "Mixture",
    "Normal",
    "RandomEffectDistribution",
    "RandomEffectTerms",
    "StudentT",
    "build_distributions",
]

DISTRIBUTIONS: dict[str, type[RandomEffectDistribution]] = {
    "normal": Normal,
    "discrete": Discrete,
    "mixture": Mixture,
    "gamma": LogGamma,
    "student_t": StudentT,
}


def build_distributions(spec: ModelSpec, groups: Sequence[RandomEffectTerms]) -> list[RandomEffectDistribution]:
    """Return each grouping's distribution: the one in `spec.random_effects`, or else the normal distribution."""
    group_names = [effects.group for effects in groups]
    requested = _match_group_names(spec.random_effects or {}, group_names)
    distributions = []
    for effects in groups:
        effect_spec = requested.pop(effects.group, None) or EffectLaw()
        name, term_count = effect_spec.distribution, len(effects.terms)
        if DISTRIBUTIONS[name].is_univariate and term_count > 1:
            detail = f"The {name} distribution takes one effect; {effects.group} has {term_count}."
            raise MarglikError("unsupported_model", detail, "/model/random_effects")
        distributions.append(DISTRIBUTIONS[name](effects, effect_spec))
    if requested:
        expected = ", ".join(group_names) or "none"
        detail = f"random_effects names {', '.join(requested)}, but the formula's groups are: {expected}."
        raise MarglikError("invalid_request", detail, "/model/random_effects")
    return distributions


def _match_group_names(specs: Mapping[str, EffectLaw], group_names: Sequence[str]) -> dict[str, EffectLaw]:
    """Return `specs` with each key spelled as in `group_names`. A key that matches no group is kept."""
    by_key = {normalize_group(group): group for group in group_names}
    matched: dict[str, EffectLaw] = {}
    for name, effect_spec in specs.items():
        group = name if name in group_names else by_key.get(normalize_group(name), name)
        if group in matched:
            detail = f"random_effects names the group {group} twice, in different spellings; give one of them."
            raise MarglikError("invalid_request", detail, "/model/random_effects")
        matched[group] = effect_spec
    return matched

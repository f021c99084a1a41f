"""No code outside `model/families/` may depend on which family a model has."""

import ast
from pathlib import Path

import pytest

import marglik
from marglik.language.spec import ModelSpec
from marglik.model.families import FAMILIES

PACKAGE_DIRECTORY = Path(marglik.__file__).parent
FAMILY_MODULES = {family.__module__ for family in FAMILIES.values()}
FAMILY_CLASSES = {family.__name__ for family in FAMILIES.values()}
# A name that an effect distribution also has is a violation only where it is compared with a family.
_SCHEMA = ModelSpec.model_json_schema()
SHARED_NAMES = {
    name for part in _SCHEMA["$defs"].values() for name in part["properties"].get("distribution", {}).get("enum", ())
}


def is_family_expression(node):
    return getattr(node, "attr", getattr(node, "id", None)) in ("family", "family_name")


def find_permitted_nodes(tree):
    """Return the nodes that register families or put one in a request: they choose no behaviour."""
    permitted = set()
    for node in ast.walk(tree):
        match node:
            case ast.keyword(arg="family", value=value):
                permitted.add(value)
            case ast.Dict(keys=keys, values=values):
                permitted |= {v for k, v in zip(keys, values, strict=True) if getattr(k, "value", None) == "family"}
            case ast.Assign(targets=[ast.Name(id="FamilyName")]):
                permitted |= set(ast.walk(node))
    return permitted


def is_violation(node):
    match node:
        case ast.Constant(value=str(text)):
            return text in FAMILIES.keys() - SHARED_NAMES or text in FAMILY_CLASSES
        case ast.Import(names=names):
            return any(alias.name in FAMILY_MODULES for alias in names)
        case ast.ImportFrom(module=module, names=names):
            return not FAMILY_MODULES.isdisjoint([module, *(f"{module}.{alias.name}" for alias in names)])
        case ast.Compare(left=left, comparators=comparators):
            operands = [left, *comparators]
            has_literal = any(isinstance(getattr(part, "value", None), str) for o in operands for part in ast.walk(o))
            return has_literal and any(map(is_family_expression, operands))
        case ast.Match(subject=subject) | ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[subject, _]):
            return is_family_expression(subject)
        case ast.Subscript(value=ast.Name(id="FAMILIES"), slice=ast.Constant()):
            return True
    return False


def find_violations(source):
    tree = ast.parse(source)
    permitted = find_permitted_nodes(tree)
    return sorted({node.lineno for node in ast.walk(tree) if node not in permitted and is_violation(node)})


def test_no_module_outside_the_package_tests_for_a_family():
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if path.parent != PACKAGE_DIRECTORY / "model/families"]
    assert len(paths) > 100
    violations = {str(path.relative_to(PACKAGE_DIRECTORY)): find_violations(path.read_bytes()) for path in paths}
    assert {path: lines for path, lines in violations.items() if lines} == {}


@pytest.mark.parametrize(
    "source",
    [
        'spec.family == "gamma"',
        'model.spec.family in ("gamma",)',
        'COUNT_FAMILIES = ("poisson",)',
        'KINDS = {("binomial", "logit"): 0}',
        'FAMILIES["gamma"]',
        'type(model.family).__name__ == "Gamma"',
        "isinstance(model.family, Anything)",
        "match spec.family:\n case _: pass",
        "from marglik.model.families.gaussian import CV",
        "from marglik.model.families import ordinal",
        "import marglik.model.families.beta",
    ],
)
def test_each_kind_of_violation_is_detected(source):
    assert find_violations(source) == [1]

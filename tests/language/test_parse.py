import random

import pytest

from marglik.errors import MarglikError
from marglik.language import parse_formula
from tests.errors import assert_raises_error


@pytest.mark.parametrize(
    ("group", "names"),
    [
        ("a/b/c", ["a", "a:b", "a:b:c"]),
        ("a:b/c", ["a:b", "a:b:c"]),
        ("a/(b:c)", ["a", "a:b:c"]),
        ("`a`", ["a"]),
    ],
)
def test_groups(group, names):
    assert [term.group for term in parse_formula(f"y ~ (1 | {group})").random] == names


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("", "ends"),
        ("y + x", "response ~ terms"),
        ("y ~ x +", "ends"),
        ("y ~ (x", "')'"),
        ("y ~ my x", "character 8"),
        ("y ~ d$x", "'$'"),
        ("y ~ x + 1 | id", "parentheses"),
        ("y ~ x * (1 | id)", "added"),
        ("y ~ x - offset(t)", "added"),
        ("y ~ a ~ (1 | id)", "no effect"),
        ("y ~ (1 | a + b)", "not a group"),
        ("y ~ .", "Name them"),
        ("y ~ y", "both"),
        ("y ~ 2 * x", "I()"),
        ("y ~ x^0.5", "I(x^0.5)"),
        ("y ~ I(1 < x < 2)", "&"),
        ("y ~ poly(x, 2)", "I(x^2)"),
        ("y ~ I(x - mean(x))", "other rows"),
        ("y ~ exp(x, 2)", "one argument"),
        ("y ~ eval('x')", "'eval'"),
        ("y ~ factor(x, levels = 1)", "`levels`"),
        ("y ~ pk1(cl = a, v = b)", "three-part"),
        ("y ~ pk1(a, b) ~ (a | id)", "named"),
        ("y ~ pk1(cl = a, v = b, q = c) ~ (a | id)", "cl, v, q"),
        ("y ~ a ~ x + (a | id)", "third part"),
        ("y ~ a ~ (1 | id)", "parameter"),
        ("y ~ " + "(" * 4000 + "x" + ")" * 4000, "deep"),
        ("y ~ I(" + "-" * 4000 + "x)", "deep"),
        ("y ~ I(" + "x^" * 4000 + "x)", "deep"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid(text, mention):
    with assert_raises_error("invalid_formula", mention):
        parse_formula(text)


def test_a_long_sum_is_not_deep():
    assert len(parse_formula("y ~ " + "+".join(f"x{k}" for k in range(1500))).fixed.terms) == 1500


@pytest.mark.parametrize("terms", ["x + " * 3000 + "x", "*".join(f"x{k}" for k in range(40))], ids=["long", "wide"])
def test_limits(terms):
    with assert_raises_error("too_large"):
        parse_formula(f"y ~ {terms}")


def test_two_kinetics_calls():
    with assert_raises_error("unsupported_model"):
        parse_formula("y ~ pk1(cl = a, v = b) + pk1(cl = b, v = a) ~ (a | id)")


def test_any_text_is_parsed_or_refused():
    rng = random.Random(1)
    operators = ["+", "-", "*", "/", ":", "^", "|", "||", "%in%", "~", "==", "&", ",", "=", ""]

    def generate_expression(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(["x", "z", "0", "1", "2", "'a'", "TRUE", "1e999", "`", ""])
        opening = rng.choice(["(", "(", "-(", "!(", "I(", "log(", "offset(", "factor(", "cbind(", "pk1("])
        return f"{opening}{generate_expression(depth - 1)} {rng.choice(operators)} {generate_expression(depth - 1)})"

    outcomes = set()
    for _ in range(5000):
        try:
            outcomes.add(
                type(parse_formula(f"{rng.choice(['y', generate_expression(1)])} ~ {generate_expression(3)}")).__name__
            )
        except MarglikError as error:
            outcomes.add(error.code)
    assert outcomes == {"Formula", "invalid_formula"}

"""The interpreter and its assembler, against NumPy and SciPy."""

import ctypes
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.assembler import Assembler, allocate_registers
from marglik.numerics.interpreter import REGISTER_WIDTH, RUN_INSTRUCTIONS, Op

X, Y, Z = map(sym.symbol, "xyz")
DECAY_ORDER = 2


def run_instructions(code, registers, lane_count=REGISTER_WIDTH, columns=(), row=0):
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    run = ctypes.CFUNCTYPE(None, pointer, integer, pointer, integer, pointer, integer)(RUN_INSTRUCTIONS())
    code, addresses = np.array(code, np.int64), np.array([column.ctypes.data for column in columns], np.int64)
    run(code.ctypes.data, len(code), registers.ctypes.data, lane_count, addresses.ctypes.data, row)


def get_register(registers, offset):
    return registers[offset : offset + REGISTER_WIDTH]


def integrate_decay(x):
    return integrate.quad(lambda s: s**DECAY_ORDER * math.exp(-x * s), 0, 1)[0]


# Each operation's reference takes as many of the operands a, b and c as it uses.
REFERENCES = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "multiply_add": lambda a, b, c: a * b + c,
    "power": lambda a, b: a**b,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "equal": lambda a, b: a == b,
    "where": lambda a, b, c: np.where(a, b, c),
    "copy": lambda a: a,
    "negate": lambda a: -a,
    "absolute": lambda a: np.abs(a),
    "floor": lambda a: np.floor(a),
    "sqrt": lambda a: np.sqrt(a),
    "sin": lambda a: np.sin(a),
    "cos": lambda a: np.cos(a),
    "exp": lambda a: np.exp(a),
    "expm1": lambda a: np.expm1(a),
    "log": lambda a: np.log(a),
    "log1p": lambda a: np.log1p(a),
    "softplus": lambda a: np.logaddexp(0, a),
    "logistic": lambda a: special.expit(a),
    "log_ndtr": lambda a: special.log_ndtr(a),
    "mills": lambda a: stats.norm.pdf(a) / stats.norm.cdf(a),
    "log_gumbel": lambda a: stats.gumbel_l.logcdf(a),
    "stirling": lambda a: special.gammaln(a) - (a - 0.5) * np.log(a) + a - math.log(2 * math.pi) / 2,
    "stirling_slope": lambda a: special.digamma(a) - np.log(a) + 0.5 / a,
    "stirling_curvature": lambda a: special.polygamma(1, a) - 1 / a - 0.5 / a**2,
    "decay": lambda a: np.array([integrate_decay(x) for x in a]),
}
POSITIVE_DOMAIN = {"stirling", "stirling_slope", "stirling_curvature", "decay"}


def test_every_instruction_is_tested():
    assert set(Op.__members__) == {*REFERENCES, "column", "accumulate"}  # these two have their own tests


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("destination", [0, 3], ids=["in place", "separate"])
@pytest.mark.parametrize("lane_count", [8, 40, REGISTER_WIDTH])
def test_instruction_matches_its_reference_and_writes_only_its_lanes(name, destination, lane_count):
    rows = (registers := allocate_registers(np.zeros(4))).reshape(4, REGISTER_WIDTH)
    rows[:] = np.random.default_rng(1).normal(0, 3, rows.shape)
    rows[0, 1], rows[0, 2] = 0, rows[1, 2]  # a false condition, and a tie
    if name in POSITIVE_DOMAIN:
        rows[0] = np.abs(rows[0]) + 0.01
    if name == "decay":
        rows[1] = DECAY_ORDER
    expected, reference = rows.copy(), REFERENCES[name]
    with np.errstate(all="ignore"):  # NaN outside the domain must match too
        expected[destination, :lane_count] = reference(*rows[: reference.__code__.co_argcount, :lane_count])
    run_instructions([[Op[name], *REGISTER_WIDTH * np.array([destination, 0, 1, 2])]], registers, lane_count)
    assert_allclose(rows, expected, rtol=1e-12, atol=1e-14)


def test_column_broadcasts_the_current_row():
    registers, columns = allocate_registers(np.zeros(1)), np.arange(10.0).reshape(2, 5)
    run_instructions([[Op.column, 0, 1, 0, 0]], registers, 16, columns, row=3)
    assert_array_equal(registers, [8] * 16 + [0] * (REGISTER_WIDTH - 16))


@pytest.mark.parametrize(
    "terms", [[1.0] + [1e-17] * 1000, [0.1] * 1000, [1.0, -math.inf, 2.0]], ids=["tiny", "inexact", "infinite"]
)
def test_accumulate_is_a_compensated_sum(terms):
    assembler = Assembler()
    total = assembler.reserve_registers(2)
    code, _ = assembler.assemble_section(sums=[(total, X)], columns={X: 0})
    registers, column = allocate_registers(assembler.get_initial_values()), np.array(terms)
    for row in range(len(terms)):
        run_instructions(code, registers, columns=[column], row=row)
    assert_allclose(get_register(registers, total), math.fsum(terms), rtol=3e-16)


@pytest.mark.parametrize("length", [0, 1, 7, 8, 9, 63, 64, 65, 131])
def test_arrays_of_any_length_are_evaluated(length):
    x, y = np.random.default_rng(length).normal(size=(length, 2)).T  # not contiguous
    result = evaluate_expressions([sym.exp(X) * Y + Z, X, sym.as_expression(2)], {X: x, Y: y, Z: 0.5})
    assert_allclose(result, [np.exp(x) * y + 0.5, x, np.full(length, 2)], rtol=1e-14, atol=1e-15)


def test_arrays_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match=r"\[2, 3\]"):
        evaluate_expressions([X + Y], {X: np.ones(2), Y: np.ones(3)})


def test_a_long_chain_reuses_its_scratch_registers():
    expression, assembler = X, Assembler()
    for _ in range(200):
        expression = sym.sin(expression) * X + Y
    code, _ = assembler.assemble_section([expression])
    assert list(code[:, 0]) == [Op.sin, Op.multiply_add] * 200
    assert assembler.size == 3 * REGISTER_WIDTH  # x, y and one scratch register


@pytest.mark.parametrize("seed", range(20))
def test_register_reuse_preserves_shared_subexpressions(seed):
    rng = np.random.default_rng(seed)
    inputs = dict(zip((X, Y, Z), rng.normal(size=(3, 70)), strict=True))
    nodes = list(inputs.items())
    operations = [
        lambda library, a, b: a + b,
        lambda library, a, b: library.sin(a - b),
        lambda library, a, b: a * library.cos(b),
        lambda library, a, b: library.cos(a) * library.sin(b) + a,
        lambda library, a, b: a / (1 + b * b),
        lambda library, a, b: library.maximum(a, -b),
    ]
    for _ in range(60):
        operation, (a, b) = rng.choice(operations), (nodes[index] for index in rng.integers(len(nodes), size=2))
        nodes.append((operation(sym, a[0], b[0]), operation(np, a[1], b[1])))
    expressions, expected = zip(*(nodes[index] for index in rng.integers(len(nodes), size=12)), strict=True)
    assert_allclose(evaluate_expressions(expressions, inputs), expected, rtol=1e-11, atol=1e-12)


def test_states_are_updated_simultaneously_after_results_and_sums_are_read():
    assembler = Assembler()
    total = assembler.reserve_registers(2)
    code, [result] = assembler.assemble_section([X], sums=[(total, X)], updates={X: Y, Y: X + Y, Z: X})
    registers = allocate_registers(assembler.get_initial_values())
    get_register(registers, assembler.get_persistent_register(Y))[:] = 1
    outputs = []
    for _ in range(8):
        run_instructions(code, registers)
        outputs.append(registers[result])
    assert outputs == [0, 1, 1, 2, 3, 5, 8, 13]
    assert (registers[total], registers[assembler.get_persistent_register(Z)]) == (33, 13)


def test_a_defined_value_outlives_other_sections():
    assembler, shared = Assembler(), sym.exp(X)
    prologue, _ = assembler.assemble_section(defines=[shared])
    unrelated, _ = assembler.assemble_section([sym.sin(X) + sym.cos(X)])
    body, [result] = assembler.assemble_section([shared * 3])
    registers, x = allocate_registers(assembler.get_initial_values()), np.linspace(-2, 2, REGISTER_WIDTH)
    get_register(registers, assembler.get_persistent_register(X))[:] = x
    run_instructions(np.vstack([prologue, unrelated, body]), registers)
    assert list(body[:, 0]) == [Op.multiply]
    assert_allclose(get_register(registers, result), 3 * np.exp(x), rtol=1e-14)

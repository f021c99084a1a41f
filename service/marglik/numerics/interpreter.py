"""A register-based interpreter in which each register holds REGISTER_WIDTH floats, one for each quadrature node.

The cost of dispatching an instruction is shared by all its nodes, so a new formula or family runs without being
compiled. There are no branches or loops. `symbolic` defines the operations, and `assembler` produces the code.
"""

import math
from enum import IntEnum

from marglik.numerics import special
from marglik.numerics.compiled import callback, inline
from marglik.numerics.lanes import LANES, Lanes, broadcast, floor, load, select, sqrt, store
from marglik.numerics.memory import Floats, Ints, as_floats, get_pointer

REGISTER_WIDTH = 64  # a heuristic: wider registers amortise dispatch, and narrower ones keep more in the L1 cache
INSTRUCTION_LENGTH = 5  # the opcode, the destination register and three operands

Op = IntEnum(  # type: ignore[misc]
    "Op",
    "column accumulate add subtract multiply multiply_add copy sin cos power divide negate absolute floor sqrt "
    "less less_equal equal where exp expm1 log log1p softplus logistic log_ndtr mills log_gumbel "
    "stirling stirling_slope stirling_curvature decay",
)


@inline
def _apply_operation(op: int, a: Floats, b: Floats, c: Floats, k: int) -> Lanes:
    """Return lanes k to k + 7 of an operation that has no loop of its own in the interpreter."""
    x = load(a, k)
    if op == Op.divide:
        return x / load(b, k)
    if op == Op.negate:
        return -x
    if op == Op.absolute:
        return abs(x)
    if op == Op.floor:
        return floor(x)
    if op == Op.sqrt:
        return sqrt(x)
    if op == Op.less:
        return select(x < load(b, k), 1.0, 0.0)
    if op == Op.less_equal:
        return select(x <= load(b, k), 1.0, 0.0)
    if op == Op.equal:
        return select(x == load(b, k), 1.0, 0.0)
    if op == Op.where:
        return select(x == 0.0, load(c, k), load(b, k))
    if op == Op.expm1:
        return special.expm1(x)
    if op == Op.log:
        return special.log(x)
    if op == Op.log1p:
        return special.log1p(x)
    if op == Op.softplus:
        return special.softplus(x)
    if op == Op.logistic:
        return special.logistic(x)
    if op == Op.log_ndtr:
        return special.log_ndtr(x)
    if op == Op.mills:
        return special.mills(x)
    if op == Op.log_gumbel:
        return special.log_gumbel(x)
    if op == Op.stirling:
        return special.stirling(x)
    if op == Op.stirling_slope:
        return special.stirling_slope(x)
    if op == Op.stirling_curvature:
        return special.stirling_curvature(x)
    if op == Op.decay:
        return special.decay(x, int(b[0]))
    return x  # Op.copy


@callback("void(CPointer(i8), i8, CPointer(f8), i8, CPointer(i8), i8)")
def RUN_INSTRUCTIONS(
    code: Ints, instruction_count: int, registers: Floats, lane_count: int, columns: Ints, row: int
) -> None:
    """Run `code` on the first `lane_count` lanes of `registers`. `lane_count` must be a multiple of 8.

    Op.column broadcasts element `row` of the array whose address is `columns[operand]`.
    """
    for i in range(0, instruction_count * INSTRUCTION_LENGTH, INSTRUCTION_LENGTH):
        op, out = code[i], get_pointer(registers, code[i + 1])
        a, b, c = (
            get_pointer(registers, code[i + 2]),
            get_pointer(registers, code[i + 3]),
            get_pointer(registers, code[i + 4]),
        )
        k = 0
        if op == Op.column:
            value = broadcast(as_floats(columns[code[i + 2]])[row])
            while k < lane_count:
                store(out, k, value)
                k += LANES
        elif op == Op.accumulate:
            # Kahan's (1965) compensated sum, since a subject may have a million rows. The next register holds the
            # compensation, which is reset once the sum is not finite.
            while k < lane_count:
                old_sum, term = load(out, k), load(a, k) + load(out, REGISTER_WIDTH + k)
                new_sum = old_sum + term
                store(out, k, new_sum)
                store(out, REGISTER_WIDTH + k, select(abs(new_sum) < math.inf, term - (new_sum - old_sum), 0.0))
                k += LANES
        elif op == Op.add:
            while k < lane_count:
                store(out, k, load(a, k) + load(b, k))
                k += LANES
        elif op == Op.subtract:
            while k < lane_count:
                store(out, k, load(a, k) - load(b, k))
                k += LANES
        elif op == Op.multiply:
            while k < lane_count:
                store(out, k, load(a, k) * load(b, k))
                k += LANES
        elif op == Op.multiply_add:
            while k < lane_count:
                store(out, k, load(a, k) * load(b, k) + load(c, k))
                k += LANES
        elif op == Op.exp:
            while k < lane_count:
                store(out, k, special.exp(load(a, k)))
                k += LANES
        elif op == Op.sin or op == Op.cos or op == Op.power:
            for k in range(lane_count):
                out[k] = a[k] ** b[k] if op == Op.power else math.sin(a[k]) if op == Op.sin else math.cos(a[k])
        else:
            while k < lane_count:
                store(out, k, _apply_operation(op, a, b, c, k))
                k += LANES

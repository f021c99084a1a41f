"""A SIMD vector of eight float64 lanes, as a Numba type.

LLVM maps it to the processor's widest registers. Explicit vectors are needed because LLVM's loop vectoriser would
run loops of a few dozen nodes mostly in its scalar remainder.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from marglik.numerics.compiled import inline
from marglik.numerics.memory import emit_element_pointer

LANES = 8
Lanes = Any  # in annotations

_FLOATS, _BITS, _MASK = (
    ir.VectorType(value_type, LANES) for value_type in (ir.DoubleType(), ir.IntType(64), ir.IntType(1))
)
_LANE_INDICES = _FLOATS([float(lane) for lane in range(LANES)])


class _VectorType(types.Type):
    pass


_lanes, _mask = _VectorType("lanes"), _VectorType("mask")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Any) -> None:
        super().__init__(manager, value_type, _FLOATS if value_type == _lanes else _MASK)


def _broadcast_arguments(context: Any, builder: Any, value_types: Any, values: Any) -> list[Any]:
    """Return the arguments as vectors, with each scalar repeated in every lane."""
    vectors = []
    for value_type, value in zip(value_types, values, strict=True):
        if not isinstance(value_type, _VectorType):
            number = context.cast(builder, value, value_type, types.float64)
            first = builder.insert_element(_FLOATS(ir.Undefined), number, ir.IntType(32)(0))
            value = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
        vectors.append(value)
    return vectors


def _register_operator(function: Any, result: types.Type, emit: Callable[..., Any], arity: int = 2) -> None:
    def infer_type(*value_types: types.Type) -> types.Type | None:
        return result if any(isinstance(value_type, _VectorType) for value_type in value_types) else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *_broadcast_arguments(context, builder, signature.args, args))

    type_callable(function)(lambda _: (lambda a, b: infer_type(a, b)) if arity == 2 else (lambda a: infer_type(a)))
    mixed = [(_VectorType, types.Number), (types.Number, _VectorType)] if arity == 2 else []
    for value_types in [(_VectorType,) * arity, *mixed]:
        lower_builtin(function, *value_types)(lower)


def _build_llvm_call(name: str, result: Any = _FLOATS) -> Callable[..., Any]:
    def emit(builder: Any, *args: Any, **flags: Any) -> Any:
        value_type = ir.FunctionType(result, [arg.type for arg in args])
        return builder.call(cgutils.get_or_insert_function(builder.module, value_type, f"llvm.{name}"), args, **flags)

    return emit


# The "contract" flag allows fused multiply-adds. No other fast-math optimisation is enabled.
for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _register_operator(
            getattr(operator, _prefix + _name),
            _lanes,
            lambda builder, a, b, op=_instruction: getattr(builder, op)(a, b, flags=["contract"]),
        )
for _name, _comparison in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _register_operator(
        getattr(operator, _name), _mask, lambda builder, a, b, op=_comparison: builder.fcmp_ordered(op, a, b)
    )
_register_operator(operator.and_, _mask, lambda builder, a, b: builder.and_(a, b))
_register_operator(operator.neg, _lanes, lambda builder, a: builder.fneg(a), arity=1)
_register_operator(abs, _lanes, _build_llvm_call("fabs.v8f64"), arity=1)


def _build_intrinsic(result: types.Type, emit: Callable[..., Any], arity: int = 1) -> Any:
    def infer_type(*value_types: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(builder, *_broadcast_arguments(context, builder, signature.args, args))

        return result(*value_types), lower

    forms = {
        1: lambda _, a: infer_type(a),
        2: lambda _, a, b: infer_type(a, b),
        3: lambda _, a, b, c: infer_type(a, b, c),
    }
    return intrinsic(forms[arity])


def _build_bitwise_intrinsic(emit: Callable[..., Any]) -> Any:
    return _build_intrinsic(_lanes, lambda b, x: b.bitcast(emit(b, b.bitcast(x, _BITS)), _FLOATS))


def _emit_reduction(builder: Any, x: Any, combine: Callable[..., Any]) -> Any:
    for distance in (4, 2, 1):
        partners = ir.VectorType(ir.IntType(32), LANES)([lane ^ distance for lane in range(LANES)])
        x = combine(builder, x, builder.shuffle_vector(x, x, partners))
    return builder.extract_element(x, ir.IntType(32)(0))


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _build_rotation(offset: int) -> Any:
    sources = ir.VectorType(ir.IntType(32), LANES)([(lane + offset) % LANES for lane in range(LANES)])
    return _build_intrinsic(_lanes, lambda b, x: b.shuffle_vector(x, x, sources))


def _emit_pair_sums(builder: Any, a: Any, b: Any) -> Any:
    halves = (ir.VectorType(ir.IntType(32), LANES)(list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return builder.fadd(*(builder.shuffle_vector(a, b, half) for half in halves))


def _broadcast_bits(value: int) -> Any:
    return _BITS([value] * LANES)


broadcast = _build_intrinsic(_lanes, lambda _, x: x)
select = _build_intrinsic(_lanes, lambda b, mask, yes, no: b.select(mask, yes, no), arity=3)
# vector_max and vector_min return their second argument in lanes where either is NaN.
vector_max = _build_intrinsic(_lanes, _emit_maximum, arity=2)
vector_min = _build_intrinsic(_lanes, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y), arity=2)
sqrt = _build_intrinsic(_lanes, _build_llvm_call("sqrt.v8f64"))
floor = _build_intrinsic(_lanes, _build_llvm_call("floor.v8f64"))
reduce_sum = _build_intrinsic(types.float64, lambda b, x: _emit_reduction(b, x, lambda b, x, y: b.fadd(x, y)))
reduce_max = _build_intrinsic(types.float64, lambda b, x: _emit_reduction(b, x, _emit_maximum))
reduce_any = _build_intrinsic(types.boolean, _build_llvm_call("vector.reduce.or.v8i1", ir.IntType(1)))
_add_pairs = _build_intrinsic(_lanes, _emit_pair_sums, arity=2)
rotate_left, rotate_right = _build_rotation(1), _build_rotation(-1)  # lane i gets lane i + 1, or i - 1, modulo 8
# add_lane_indices(x) = (x, x + 1, ..., x + 7)
add_lane_indices = _build_intrinsic(_lanes, lambda b, x: b.fadd(x, _LANE_INDICES))
# IEEE 754 fields. shift_into_exponent moves the low 12 bits into the sign and exponent. For x > 0, extract_exponent
# returns 2^52 plus the biased exponent, and extract_mantissa returns the significand, in [1, 2).
shift_into_exponent = _build_bitwise_intrinsic(lambda b, bits: b.shl(bits, _broadcast_bits(52)))
extract_exponent = _build_bitwise_intrinsic(
    lambda b, bits: b.or_(b.lshr(bits, _broadcast_bits(52)), _broadcast_bits(0x433 << 52))
)
extract_mantissa = _build_bitwise_intrinsic(
    lambda b, bits: b.or_(b.and_(bits, _broadcast_bits(2**52 - 1)), _broadcast_bits(0x3FF << 52))
)


def _emit_vector_pointer(context: Any, builder: Any, value_type: Any, data: Any, index: Any) -> Any:
    return builder.bitcast(emit_element_pointer(context, builder, value_type, data, index), _FLOATS.as_pointer())


@intrinsic
def _load(_: Any, data: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, data, *args), align=8)

    return _lanes(data, types.int64), lower


def _emit_tail_mask(context: Any, builder: Any, index: Any, end: Any) -> Any:
    (remaining,) = _broadcast_arguments(context, builder, [types.int64], [builder.sub(end, index)])
    return builder.fcmp_ordered("<", _LANE_INDICES, remaining)


@intrinsic
def _load_masked(_: Any, data: Any, index: Any, end: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        read, mask = _build_llvm_call("masked.load.v8f64.p0"), _emit_tail_mask(context, builder, *args[1:])
        return read(
            builder, _emit_vector_pointer(context, builder, data, *args[:2]), ir.IntType(32)(8), mask, _FLOATS(None)
        )

    return _lanes(data, types.int64, types.int64), lower


@intrinsic
def _store(_: Any, data: Any, index: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _emit_vector_pointer(context, builder, data, *args[:2]), align=8)

    return types.void(data, types.int64, _lanes), lower


@intrinsic
def _store_masked(_: Any, data: Any, index: Any, end: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        write, mask = (
            _build_llvm_call("masked.store.v8f64.p0", ir.VoidType()),
            _emit_tail_mask(context, builder, *args[1:3]),
        )
        write(builder, args[3], _emit_vector_pointer(context, builder, data, *args[:2]), ir.IntType(32)(8), mask)

    return types.void(data, types.int64, types.int64, _lanes), lower


load: Any = _load  # load(data, i): data[i : i + 8]
load_masked: Any = _load_masked  # load_masked(data, i, end): lanes from `end` on are 0, and are not read
store: Any = _store  # store(data, i, lanes)
store_masked: Any = _store_masked  # store_masked(data, i, end, lanes): lanes from `end` on are not written


@inline
def reduce_sum_each(data: Any) -> Lanes:
    """Return the vector whose lane i is the sum of data[8 i : 8 i + 8]."""
    low = _add_pairs(_add_pairs(load(data, 0), load(data, 8)), _add_pairs(load(data, 16), load(data, 24)))
    return _add_pairs(
        low, _add_pairs(_add_pairs(load(data, 32), load(data, 40)), _add_pairs(load(data, 48), load(data, 56)))
    )


@inline
def round_up_to_lanes(count: int) -> int:
    """Return the smallest multiple of LANES that is at least `count`."""
    return (count + LANES - 1) // LANES * LANES


def build_polynomial(coefficients: Any) -> Any:
    """Return the compiled vector function x -> sum_k coefficients[k] x^k."""

    def emit(builder: Any, x: Any) -> Any:
        fma = _build_llvm_call("fmuladd.v8f64")
        # Estrin's (1960) scheme combines terms in pairs: the dependency chain is logarithmic in the degree.
        terms = [_FLOATS([float(c)] * LANES) for c in coefficients]
        while len(terms) > 1:
            paired = [fma(builder, high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
            terms, x = paired + terms[2 * len(paired) :], builder.fmul(x, x)
        return terms[0]

    return _build_intrinsic(_lanes, emit)

"""Elementwise evaluation of expressions over NumPy arrays."""

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from marglik.execution.context import get_execution_context
from marglik.numerics.assembler import Assembler
from marglik.numerics.compiled import kernel
from marglik.numerics.interpreter import REGISTER_WIDTH, RUN_INSTRUCTIONS
from marglik.numerics.lanes import LANES, round_up_to_lanes
from marglik.numerics.memory import as_floats, call_address, get_address, get_pointer
from marglik.numerics.symbolic import Expr, find_symbols


def evaluate_expressions(expressions: Iterable[Expr], inputs: Mapping[Expr, np.ndarray | float]) -> np.ndarray:
    """Return an array with one row for each expression and one column for each element of the inputs.

    `inputs` maps each symbol to a scalar or a one-dimensional array. Arrays must have equal lengths. Symbols that no
    expression uses are ignored.
    """
    symbols, code, constants, input_registers, result_registers = _assemble_program(tuple(expressions))
    lengths = {len(value) for value in inputs.values() if isinstance(value, np.ndarray) and value.ndim}
    if len(lengths) > 1:
        raise ValueError(f"`inputs` has arrays of different lengths: {sorted(lengths)}")
    initial_values, arrays, sources = constants.copy(), [], []
    for value, register in zip(map(inputs.__getitem__, symbols), input_registers, strict=True):
        if isinstance(value, np.ndarray) and value.ndim:
            arrays.append(np.ascontiguousarray(value, np.float64))
            sources += [arrays[-1].ctypes.data, register]
        else:
            initial_values[register // REGISTER_WIDTH] = value
    out = np.empty((len(result_registers), lengths.pop() if lengths else 1))
    context = get_execution_context()
    if not _run_program(
        RUN_INSTRUCTIONS(),
        code,
        initial_values,
        np.array(sources, np.int64),
        result_registers,
        out,
        context.cancellation_flag,
    ):
        context.check_cancellation()
    return out


@functools.lru_cache(512)
def _assemble_program(
    expressions: tuple[Expr, ...],
) -> tuple[list[Expr], np.ndarray, np.ndarray, list[int], np.ndarray]:
    """Return the input symbols, instructions, initial register values, input registers and result registers."""
    assembler, symbols = Assembler(), find_symbols(*expressions)
    code, result_registers = assembler.assemble_section(expressions)
    return (
        symbols,
        code,
        assembler.get_initial_values(),
        list(map(assembler.get_persistent_register, symbols)),
        np.array(result_registers, np.int64),
    )


@kernel("b1(i8, i8[:, ::1], f8[::1], i8[::1], i8[::1], f8[:, ::1], i8[::1])")
def _run_program(
    run_address: int,
    code: np.ndarray,
    initial_values: np.ndarray,
    sources: np.ndarray,
    result_registers: np.ndarray,
    out: np.ndarray,
    cancellation_flag: np.ndarray,
) -> bool:
    """Fill `out`, REGISTER_WIDTH columns at a time. Return False if `cancellation_flag` was set first.

    `sources` holds (address, register) pairs, one for each input array.
    """
    registers = np.empty(len(initial_values) * REGISTER_WIDTH + LANES)
    start = -get_address(get_pointer(registers, 0)) // 8 % LANES
    for i in range(len(initial_values) * REGISTER_WIDTH):
        registers[start + i] = initial_values[i // REGISTER_WIDTH]
    for row in range(0, out.shape[1], REGISTER_WIDTH):
        if cancellation_flag[0]:
            return False
        count = min(REGISTER_WIDTH, out.shape[1] - row)
        for i in range(0, len(sources), 2):
            source, register = get_pointer(as_floats(sources[i]), row), get_pointer(registers, start + sources[i + 1])
            for k in range(count):
                register[k] = source[k]
        call_address(
            run_address,
            (
                get_pointer(code, 0),
                len(code),
                get_pointer(registers, start),
                round_up_to_lanes(count),
                get_pointer(sources, 0),
                0,
            ),
        )
        for i in range(len(result_registers)):
            register, target = (
                get_pointer(registers, start + result_registers[i]),
                get_pointer(out, i * out.shape[1] + row),
            )
            for k in range(count):
                target[k] = register[k]
    return True

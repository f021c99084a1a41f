"""Assembles a recurrence into sections of code for the interpreter, and binds its inputs."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from marglik.execution.context import get_execution_context
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.assembler import Assembler, allocate_registers
from marglik.numerics.interpreter import INSTRUCTION_LENGTH, REGISTER_WIDTH, RUN_INSTRUCTIONS
from marglik.numerics.memory import Address, Bytes, Floats, Ints, Record, build_record_cast
from marglik.numerics.recurrence import Recurrence, RecurrenceStep
from marglik.numerics.symbolic import ZERO, Expr, find_symbols, sort_topologically

_BY_STEP, _BY_NODE = 1, 2
_SYMBOL_DEPENDENCE = {"column": _BY_STEP, "node": _BY_NODE, "state": _BY_STEP | _BY_NODE}
# The columns of the table of sections. REPEAT is the register of the step's pending condition, or -1.
START, LENGTH, REPEAT, RESUMES, CLEARS, OUTPUTS = range(6)
PRELUDE, PRIOR, STEPS = range(3)  # its rows; there is one for each kind of step from STEPS on


class LoadedProgram(Record):
    """A program with its parameters and columns, ready to run on one thread."""

    run: Address
    code: Ints
    sections: Ints
    section_size: int
    registers: Floats
    nodes: Ints  # each coordinate's register, or -1
    sums: int  # the first register of the first sum; each takes two
    sum_count: int
    state_count: int  # their registers follow the sums'
    output_count: int
    columns: Ints
    kinds: Bytes  # unset in a program of no steps
    pending: Ints  # the steps that must run again; see `RecurrenceStep`
    cancellation_flag: Ints


as_loaded_program = build_record_cast(LoadedProgram)


class Program:
    """A subexpression that does not depend on both the step and the node is hoisted out of the inner loop."""

    def __init__(self, recurrence: Recurrence, width: int) -> None:
        steps, states = _remove_dead_states(recurrence.steps)
        roots = [*recurrence.prior, *(value for step in steps for value in step.expressions)]
        dependence: dict[Expr, int] = {}
        for node in sort_topologically(roots):
            symbol_flags = _SYMBOL_DEPENDENCE.get(node.value[0], 0) if node.op == "symbol" else 0
            dependence[node] = functools.reduce(int.__or__, map(dependence.__getitem__, node.args), symbol_flags)
        hoisted = dict.fromkeys(roots)
        for node, flags in dependence.items():
            hoisted.update((arg, None) for arg in node.args if flags & _BY_NODE and dependence[arg] != flags)
        self.scalars, self.columns, by_node = (
            [node for node in hoisted if dependence[node] == flags and node.op != "constant"]
            for flags in (0, _BY_STEP, _BY_NODE)
        )
        self.derived = [column for column in self.columns if column.args]
        self.sources = find_symbols(*self.derived)

        assembler = Assembler()
        self.sum_count = max(len(terms) for terms in [recurrence.prior, *(step.terms for step in steps)])
        self.output_count = max((len(step.outputs) for step in steps), default=0)
        self.sums, self.state_count = assembler.reserve_registers(2 * self.sum_count), len(states)
        for state in states:
            assembler.get_persistent_register(state)
        self.scalar_indices = [assembler.get_persistent_register(scalar) // REGISTER_WIDTH for scalar in self.scalars]
        index = {column: i for i, column in enumerate(self.columns)}

        code, sections = [assembler.assemble_section(defines=by_node)[0]], [[0] * (OUTPUTS + self.output_count)]
        for step in [RecurrenceStep(recurrence.prior), *steps]:
            outputs = step.outputs or (ZERO,) * self.output_count
            sums = [(self.sums + 2 * i * REGISTER_WIDTH, term) for i, term in enumerate(step.terms) if term is not ZERO]
            instructions, registers = assembler.assemble_section(
                [step.pending_condition or ZERO, *outputs], sums=sums, updates=dict(step.updates), columns=index
            )
            code.append(instructions)
            repeat = registers[0] if step.pending_condition else -1
            sections.append([0, 0, repeat, step.resumes_pending, step.clears_pending, *registers[1:]])
        self.sections = np.array(sections, np.int64)
        self.sections[:, LENGTH] = list(map(len, code))
        self.sections[:, START] = INSTRUCTION_LENGTH * (np.cumsum(self.sections[:, LENGTH]) - self.sections[:, LENGTH])
        self.code, self.constants = np.concatenate(code), assembler.get_initial_values()
        self.nodes = np.full(width + 1, -1)
        for value, register in assembler.persistent_registers.items():
            if value.op == "symbol" and value.value[0] == "node":
                self.nodes[value.value[1]] = register

    def load(self, inputs: Mapping[Expr, np.ndarray | float], kinds: np.ndarray) -> LoadedProgram:
        """`inputs` holds the parameters, and the columns with one value a step."""
        initial_values = self.constants.copy()
        if self.scalars:
            numbers = {key: value for key, value in inputs.items() if not isinstance(value, np.ndarray)}
            initial_values[self.scalar_indices] = evaluate_expressions(self.scalars, numbers)[:, 0]
        values_by_symbol = dict(inputs)
        if self.derived:
            values = evaluate_expressions(self.derived, {source: inputs[source] for source in self.sources})
            values_by_symbol.update(zip(self.derived, values, strict=True))
        columns = [np.ascontiguousarray(values_by_symbol[column], np.float64) for column in self.columns]
        loaded = LoadedProgram(
            run=RUN_INSTRUCTIONS(),
            cancellation_flag=get_execution_context().cancellation_flag,
            code=self.code,
            sections=self.sections,
            section_size=self.sections.shape[1],
            registers=allocate_registers(initial_values),
            nodes=self.nodes,
            sums=self.sums,
            sum_count=self.sum_count,
            state_count=self.state_count,
            output_count=self.output_count,
            columns=np.array([column.ctypes.data for column in columns], np.int64),
            kinds=kinds if len(self.sections) > STEPS else None,
            pending=np.empty(len(kinds) if (self.sections[STEPS:, REPEAT] >= 0).any() else 0, np.int64),
        )
        loaded.keep_alive(columns)
        return loaded


compile_program = functools.lru_cache(256)(Program)


def _remove_dead_states(steps: tuple[RecurrenceStep, ...]) -> tuple[list[RecurrenceStep], list[Expr]]:
    """Return the steps without the updates of states that no term or output depends on, and the live states."""
    expressions = [value for step in steps for value in replace(step, updates=()).expressions]
    live: dict[Expr, None] = {}
    while added := {
        symbol: None for symbol in find_symbols(*expressions) if symbol.value[0] == "state" and symbol not in live
    }:
        live |= added
        expressions = [value for step in steps for state, value in step.updates if state in added]
    live_updates = [tuple((state, value) for state, value in step.updates if state in live) for step in steps]
    return [replace(step, updates=updates) for step, updates in zip(steps, live_updates, strict=True)], list(live)

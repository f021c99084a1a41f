"""Compilation of expression graphs to interpreter instructions, with register allocation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from marglik.numerics.interpreter import REGISTER_WIDTH, Op
from marglik.numerics.memory import allocate_aligned
from marglik.numerics.symbolic import Expr, check_cancellation, sort_topologically, stop_gradient


@dataclass
class Assembler:
    """Assembles sections of code that share one register file. A register is identified by its offset in floats.

    Symbols, constants and `defines` have persistent registers. Intermediate values use scratch registers, which are
    freed at the value's last use and shared by all sections.
    """

    persistent_registers: dict[Expr, int] = field(default_factory=dict)
    size: int = 0
    _scratch: list[int] = field(default_factory=list)

    def reserve_registers(self, count: int = 1) -> int:
        """Reserve `count` consecutive registers, and return the offset of the first."""
        self.size += count * REGISTER_WIDTH
        return self.size - count * REGISTER_WIDTH

    def get_persistent_register(self, value: Expr) -> int:
        """Return the register that holds `value` across sections, reserving it at the first call."""
        if value not in self.persistent_registers:
            self.persistent_registers[value] = self.reserve_registers()
        return self.persistent_registers[value]

    def assemble_section(
        self,
        results: Sequence[Expr] = (),
        *,
        defines: Sequence[Expr] = (),
        sums: Sequence[tuple[int, Expr]] = (),
        updates: Mapping[Expr, Expr] | None = None,
        columns: Mapping[Expr, int] | None = None,
    ) -> tuple[np.ndarray, list[int]]:
        """Return the instructions, and the registers that hold `results` until another section runs.

        The instructions also store each of `defines` in its persistent register, add each (register, term) of `sums` to
        that register, and finally assign all `updates` (state -> next value) simultaneously. `columns` maps each symbol
        that is read from the current row to its column index.
        """
        updates, columns = updates or {}, columns or {}
        # stop_gradient assembles to a copy, which preserves the value of a state that an update overwrites.
        results = [stop_gradient(value) if value in updates else value for value in results]
        updates = {state: stop_gradient(value) if value in updates else value for state, value in updates.items()}
        roots = [*results, *defines, *(term for _, term in sums), *updates.values()]
        nodes = sort_topologically(roots, [*self.persistent_registers, *columns])
        use_counts = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        # A product that is used only by a sum is fused with that sum into one multiply_add.
        fused = {
            node: product
            for node in nodes
            if node.op == "add"
            for product in node.args
            if product.op == "multiply" and use_counts[product] == 1 and product not in self.persistent_registers
            if product not in columns
        }
        free_registers, registers = list(reversed(self._scratch)), dict(self.persistent_registers)
        code: list[tuple[int, ...]] = []

        def allocate_scratch() -> int:
            if not free_registers:
                self._scratch.append(self.reserve_registers())
                return self._scratch[-1]
            return free_registers.pop()

        def get_register(value: Expr) -> int:
            if value not in registers:
                registers[value] = allocate_scratch()
                code.append((Op.column, registers[value], columns[value], 0, 0))
            return registers[value]

        defined, fused_products = set(defines), set(fused.values())
        for node in nodes:
            check_cancellation()
            if not node.args:
                registers[node] = self.get_persistent_register(node)
            elif node not in fused_products:
                op, args = "copy" if node.op == "stop_gradient" else node.op, node.args
                if node in fused:
                    op, args = "multiply_add", (*fused[node].args, args[args[0] is fused[node]])
                operands = [get_register(arg) for arg in args]
                for arg in args:
                    use_counts[arg] -= 1
                    if not use_counts[arg] and arg not in self.persistent_registers:
                        free_registers.append(registers[arg])
                registers[node] = self.get_persistent_register(node) if node in defined else allocate_scratch()
                code.append((Op[op], registers[node], *operands, *[0] * (3 - len(operands))))
        outputs = [get_register(value) for value in results]
        epilogue = [(Op.accumulate, register, get_register(term), 0, 0) for register, term in sums]
        epilogue += [
            (Op.copy, self.get_persistent_register(state), get_register(value), 0, 0)
            for state, value in updates.items()
        ]
        return np.array(code + epilogue, np.int64).reshape(-1, 5), outputs

    def get_initial_values(self) -> np.ndarray:
        """Return each register's initial value: a constant's value, and otherwise 0."""
        values = np.zeros(self.size // REGISTER_WIDTH + 1)
        for value, register in self.persistent_registers.items():
            if value.op == "constant":
                values[register // REGISTER_WIDTH] = value.value
        return values


def allocate_registers(values: np.ndarray) -> np.ndarray:
    """Return an aligned register file in which every lane of register i holds `values[i]`."""
    file = allocate_aligned(len(values) * REGISTER_WIDTH)
    file.reshape(-1, REGISTER_WIDTH)[:] = values[:, None]
    return file

"""Decides which program each compiling process takes next.

A process lowers and compiles each kernel once. Decode steps with the same number of tokens have
most of their kernels in common, so they go to the same process.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compile_cache import Program
    from jaxinfer.steps.programs import Programs


class CompileQueue:
    def __init__(self, catalog: "Programs", programs: Iterable["Program"]) -> None:
        import jax

        steps = {
            catalog.decode_name(rows, k, count): (rows, k)
            for rows, k in catalog.shapes
            for count in (1, catalog.lone_steps)
        }

        def effort(program: "Program") -> tuple[bool, int]:
            is_round = program.name in steps and steps[program.name][1] > 0
            return is_round, len(jax.tree.leaves(program.args))

        # The slowest come first, so that the short ones even out the end.
        self._waiting = sorted(programs, key=effort, reverse=True)
        self._tokens = {name: rows * (k + 1) for name, (rows, k) in steps.items()}
        self._owners: dict[int, int] = {}  # By a step's tokens, the process that has its kernels.

    def take(self, process: int) -> "Program | None":
        """Prefers a step whose kernels it has, then a program whose kernels no process has."""

        def rank(program: "Program") -> int:
            owner = self._owners.get(self._tokens.get(program.name, 0))
            return 0 if owner == process else 1 if owner is None else 2

        if not self._waiting:
            return None
        self._waiting.remove(program := min(self._waiting, key=rank))
        if tokens := self._tokens.get(program.name):
            self._owners.setdefault(tokens, process)
        return program

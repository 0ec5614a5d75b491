"""Every program that a plan can reach. Compiling ahead and serving both use this one list."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import pallas_kernels
from compile_cache import Program
from jaxinfer.engine.runner import PAGE_SIZE
from jaxinfer.layers.batch import Capacity
from jaxinfer.layers.spec import WeightSpec
from jaxinfer.runtime import steps
from jaxinfer.runtime.mesh import placed
from jaxinfer.runtime.state import PATCH_SIZE, RECORD_SIZE, State
from jaxinfer.runtime.weights import WeightLayout

_PACKAGE = Path(__file__).parent.parent
_SOURCES = (
    Path(pallas_kernels.__file__).parent,
    _PACKAGE / "layers",
    _PACKAGE / "models",
    _PACKAGE / "runtime",
    _PACKAGE / "engine" / "runner.py",
)
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # A library sort cannot join a CUDA graph, and a branch outside the graph makes the host wait.
    "gpu": {"xla_gpu_enable_cub_radix_sort": False},
    "cpu": {
        # The default scheduler expands every packed weight before the first layer runs.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_prefer_vector_width": 512,
    },
}
# A checkpoint's matrices reach the device in one of these, so the list needs no tensor headers.
SOURCE_DTYPES = ("bfloat16", "float32")


def state_type(weights: WeightLayout, setup: steps.Setup, pages: int) -> State:
    """`pages` does not count the padding slot's page."""
    control, mesh = setup.control, weights.mesh
    capacity = Capacity(pages=pages + 1, slots=control.slots + 1)

    def array(shape: tuple[int, ...], dtype: DTypeLike, *axes: str | None) -> Any:
        return placed(jax.ShapeDtypeStruct(shape, dtype), mesh, axes)

    mixers = [block.mixer for block in weights.model(weights.leaves).blocks]
    hidden = (control.prefill_rows * PAGE_SIZE, weights.config.hidden_size)
    return State(
        layers=tuple(
            placed(mixer.state_type(capacity, setup.compute), mesh, mixer.state_axes)
            for mixer in mixers
        ),
        control=array((control.size,), jnp.int32),
        marks=array((capacity.slots, setup.vocab_size), jnp.int32, None, "vocab"),
        bias=array((capacity.slots, setup.vocab_size), jnp.float32, None, "vocab"),
        hidden=array(hidden, setup.compute.dtype),
        records=array((control.slots, RECORD_SIZE), jnp.int32),
    )


@dataclass(frozen=True)
class Programs:
    weights: WeightLayout
    setup: steps.Setup
    state: State
    decode_buckets: tuple[int, ...]
    prefill_buckets: tuple[int, ...]

    @functools.cached_property
    def serving(self) -> dict[str, Program]:
        """By name. What the first token needs comes first."""
        decodes = [self._step(self.decode_name(n), steps.decode, n) for n in self.decode_buckets]
        fills = [self._step(self.prefill_name(n), steps.prefill, n) for n in self.prefill_buckets]
        ordered = [decodes[0], *fills, *self._small(), *decodes[1:], self._score()]
        return {program.name: program for program in ordered}

    @functools.cached_property
    def all(self) -> dict[str, Program]:
        """Those, and the programs that pack weights at load."""
        return self.serving | self._packs()

    def decode_name(self, rows: int) -> str:
        return f"decode batch={rows} k=0 context={self._context}"

    def prefill_name(self, rows: int) -> str:
        return f"prefill rows={rows} chunk={PAGE_SIZE} context={self._context}"

    def pack_name(self, spec: WeightSpec, source: str) -> str:
        outputs = "+".join(str(shape[0]) for shape in spec.shapes)
        return f"pack {'/'.join(map(str, spec.axes))} {outputs}x{spec.shapes[0][1]} from {source}"

    @property
    def _context(self) -> int:
        return self.setup.control.pages_per_slot * PAGE_SIZE

    def _step(self, name: str, step: Callable[..., State], rows: int) -> Program:
        def run(leaves: tuple[jax.Array, ...], state: State) -> State:
            return step(self.setup, rows, self.weights.model(leaves), state)

        return self._program(name, run, (self.weights.leaves, self.state), self.state, donate=(1,))

    def _score(self) -> Program:
        def run(leaves: tuple[jax.Array, ...], *args: jax.Array) -> tuple[jax.Array, jax.Array]:
            return steps.score(self.setup, self.weights.model(leaves), *args)

        args = (self.weights.leaves, self.state.hidden, self._ints(), self._ints(PAGE_SIZE))
        logits = jax.ShapeDtypeStruct((PAGE_SIZE, self.weights.config.vocab_size), jnp.float32)
        results = (self._ints(PAGE_SIZE, RECORD_SIZE), self._placed(logits, None, "vocab"))
        return self._program("score", run, args, results)

    def _small(self) -> list[Program]:
        state, index = self.state, self._ints()
        rows = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (state.marks, state.bias)]
        adjustments = (state.marks, state.bias, index, *(self._placed(x, "vocab") for x in rows))
        page = self._placed(jax.eval_shape(steps.read_page, state.layers, index), None, "heads")
        changes = self._ints(2, PATCH_SIZE)
        return [
            self._program("zeros", lambda: jax.tree.map(jnp.zeros_like, state), (), state),
            self._program("patch", steps.patch, (state.control, changes), state.control, (0,)),
            # The next step takes `records` donated, so the host reads a copy.
            self._program("copy records", jnp.copy, (state.records,), state.records),
            self._program("adjust", steps.set_adjustments, adjustments, adjustments[:2], (0, 1)),
            self._program("read page", steps.read_page, (state.layers, index), page),
            self._program(
                "write page", steps.write_page, (state.layers, index, page), state.layers, (0,)
            ),
        ]

    def _packs(self) -> dict[str, Program]:
        weights = self.weights
        programs: dict[str, Program] = {}
        # Only this, so that every batch size and context shares them.
        static = (weights.format, weights.backend, weights.expand_to)

        def run(*parts: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(weights.pack(*parts))

        for spec, packed in zip(weights.specs, weights.types, strict=True):
            for source in SOURCE_DTYPES if spec.is_matrix else ():
                if (name := self.pack_name(spec, source)) not in programs:
                    parts = [jax.ShapeDtypeStruct(shape, source) for shape in spec.shapes]
                    args = tuple(self._placed(part, *spec.axes) for part in parts)
                    program = self._program(name, run, args, jax.tree.leaves(packed))
                    programs[name] = dataclasses.replace(program, static=static)
        return programs

    def _program(
        self,
        name: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        results: Any,
        donate: tuple[int, ...] = (),
    ) -> Program:
        """Pallas calls are not partitioned automatically, so every program runs per device."""
        weights = self.weights
        in_specs, out_specs = jax.tree.map(lambda x: x.sharding.spec, (args, results))
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(self.state))
        return Program(
            name=name,
            fn=jax.shard_map(
                fn, mesh=weights.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
            ),
            args=args,
            static=(weights.config, weights.format, self.setup, shapes, flax.__version__),
            sources=_SOURCES,
            donate_argnums=donate,
            compiler_options=_COMPILER_OPTIONS.get(weights.mesh.devices.flat[0].platform, {}),
            out_shardings=jax.tree.map(lambda x: x.sharding, results),
        )

    def _placed(self, like: jax.ShapeDtypeStruct, *axes: str | None) -> jax.ShapeDtypeStruct:
        return placed(like, self.weights.mesh, axes)

    def _ints(self, *shape: int) -> jax.ShapeDtypeStruct:
        return self._placed(jax.ShapeDtypeStruct(shape, jnp.int32))

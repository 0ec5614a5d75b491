"""Lists every program that a plan can run. `jaxinfer compile` and serving both use this list."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import flax
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

import pallas_kernels
from compile_cache import Program
from jaxinfer.engine.runner import CATCH_UP_ROWS, FORCED_WINDOW, MAX_LOGPROBS, PAGE_SIZE
from jaxinfer.layers.batch import Capacity
from jaxinfer.layers.split import AXES
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.tower import Segment
from jaxinfer.steps import bursts, forward, residuals, rounds, token_masks, transfers
from jaxinfer.steps.state import PATCH_SIZE, RECORD_SIZE, State
from jaxinfer.weights.layout import WeightLayout
from jaxinfer.weights.mesh import own_shape, own_types, own_zeros, per_rank, placed
from jaxinfer.weights.models import Models
from jaxinfer.weights.packing import FLOATS, Packing
from pallas_kernels.native.ops import blank

_PACKAGE = Path(__file__).parent.parent
# All the code that a program can trace. Of the rest, it may use only the constants in its `static`.
SOURCES = (
    Path(pallas_kernels.__file__).parent,
    _PACKAGE / "layers",
    # A family's file is not traced. It only makes a config, which is in `static`.
    *(
        _PACKAGE / "models" / f"{name}.py"
        for name in ("decoder", "config", "block_config", "drafter_config", "tower", "tower_config")
    ),
    _PACKAGE / "speculation",
    _PACKAGE / "steps",
    _PACKAGE / "weights",
)
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # A library sort cannot join a CUDA graph, and a branch outside the graph makes the host wait.
    "gpu": {
        "xla_gpu_enable_cub_radix_sort": False,
        # Outside a graph, a profile would show the host's pace.
        "xla_enable_command_buffers_during_profiling": True,
        # Each process compiles only what its own cache lacks, so none may wait for the others.
        "xla_gpu_shard_autotuning": False,
        # It compiles and runs variants of about ninety fusions a step, which doubles the time to
        # compile and gains no speed. Under jax 0.11.2, one variant for Nemotron-H at 256 streams
        # makes an illegal memory access, after which the process cannot use the GPU.
        "xla_gpu_experimental_enable_fusion_autotuner": False,
        # The first two hand reductions to Triton, which takes minutes on the sampler's at 1,024
        # rows. The last takes a pool that fills the card for a shortage, and repeats kernels.
        "xla_disable_hlo_passes": "fusion-block-level-rewriter,triton-softmax-rewriter,"
        "rematerialization",
    },
    "cpu": {
        # The default scheduler expands every packed weight before the first layer runs.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_prefer_vector_width": 512,
        # It would widen a drafter's weights to float32 before the loop over drafts, in each round.
        "xla_disable_hlo_passes": "while-loop-invariant-code-motion",
    },
}
WHOLE_LOGITS = "whole logits"
RESERVE = "reserve weights"
Unit = Literal["page", "slot"]


def state_type(weights: WeightLayout, setup: forward.Setup, pages: int) -> State:
    """`pages` does not count the padding slot's page."""
    control, mesh = setup.control, weights.mesh
    capacity = Capacity(pages=pages + 1, slots=control.slots + 1 + control.snapshots)

    def array(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return placed(jax.ShapeDtypeStruct(shape, dtype), mesh)

    hidden = (control.prefill_rows * PAGE_SIZE, weights.config.hidden_size)
    encoded = (control.encoded_rows, weights.config.hidden_size)
    return State(
        layers=tuple(
            () if m is None else placed(m.state_type(capacity, setup.compute), mesh, divided=True)
            for m in weights.outline.mixers
        ),
        control=array((control.size,), jnp.int32),
        token_stats=array((control.slots + 1, setup.vocab_size), jnp.int32),
        bias=array((control.slots + 1, setup.vocab_size), jnp.float32),
        masks=array((control.slots + 1, *setup.mask_shape), jnp.uint32),
        hidden=array(hidden, setup.compute.dtype),
        records=array((control.records, RECORD_SIZE), jnp.int32),
        encoded=array(encoded, setup.compute.dtype) if control.encoded_rows else None,
    )


@dataclass(frozen=True)
class Programs:
    weights: WeightLayout
    setup: forward.Setup
    state: State
    decode_buckets: tuple[int, ...]
    prefill_buckets: tuple[int, ...]
    guessed: frozenset[str]  # Matrices that may arrive in another float type than `weights` says.
    lone_steps: int  # How many steps a stream that is alone takes in one launch.
    draft_lengths: tuple[int, ...] = ()
    plain: bool = True  # Whether any step goes without drafts.
    patch_buckets: tuple[int, ...] = ()  # Of the vision tower.

    @functools.cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """Each step's rows and k."""
        control, lengths = self.setup.control, (0,) * self.plain + self.draft_lengths
        most = control.round_rows or control.decode_rows
        shapes = ((rows, k) for rows in self.decode_buckets for k in lengths)
        return [(rows, k) for rows, k in shapes if not k or rows * (k + 1) <= most]

    @functools.cached_property
    def serving(self) -> dict[str, Program]:
        """By name. What the first token needs comes first."""
        lone = [
            self._decode(1, k, n) for rows, k in self.shapes if rows == 1 for n in self._launches
        ]
        decodes = [self._decode(rows, k, 1) for rows, k in self.shapes if rows > 1]
        fills = [self._step(self.prefill_name(n), forward.prefill, n) for n in self.prefill_buckets]
        fills += [
            self._step(self.catch_up_name(n), rounds.catch_up, n) for n in self.catch_up_buckets
        ]
        peeks = [self._peek_drafts(rows, k) for rows, k in self.most_drafts.items() if k]
        ordered = [*self._small(), *lone, *fills, *self._transfers(), *decodes, *peeks]
        ordered += [self._score(), self._pool(), *map(self._encode, self.patch_buckets)]
        return {program.name: program for program in ordered}

    @functools.cached_property
    def most_drafts(self) -> dict[int, int]:
        """The largest k at each batch size."""
        return dict(self.shapes)

    @property
    def first_needed(self) -> list[str]:
        """What one short request runs first: plain steps, and then the shortest rounds."""
        lengths = [k for rows, k in self.shapes if rows == 1][:2]
        lone = (self.decode_name(1, k, count) for k in lengths for count in self._launches)
        return [self.prefill_name(1), *lone]

    @property
    def catch_up_buckets(self) -> tuple[int, ...]:
        """One page brings a stream back after plain steps, and the most take a prompt."""
        ends = {self.prefill_buckets[0], min(self.prefill_buckets[-1], CATCH_UP_ROWS)}
        return tuple(sorted(ends)) if isinstance(self.weights.drafter, ModelConfig) else ()

    @property
    def _launches(self) -> list[int]:
        return sorted({1, self.lone_steps})

    @functools.cached_property
    def leaves_by(self) -> dict[Unit, tuple[int, ...]]:
        """Which leaves of the state's `layers` hold pages, and which slots."""
        layers = zip(self.weights.outline.mixers, self.state.layers, strict=True)
        paged = [mixer.paged for mixer, state in layers for _ in jax.tree.leaves(state)]
        return {
            "page": tuple(i for i, is_paged in enumerate(paged) if is_paged),
            "slot": tuple(i for i, is_paged in enumerate(paged) if not is_paged),
        }

    @functools.cached_property
    def all(self) -> dict[str, Program]:
        """Those, and the programs that load weights."""
        layouts = [self.weights]
        for encoding in FLOATS if self.guessed else ():
            encodings = {**self.weights.encodings, **dict.fromkeys(self.guessed, encoding)}
            layouts.append(dataclasses.replace(self.weights, encodings=encodings))
        packings = dict.fromkeys(packing for layout in layouts for packing in layout.packings)
        loading = [self._reserve(), *map(self._pack, packings)]
        return self.serving | {program.name: program for program in loading}

    @property
    def on_demand(self) -> dict[str, Program]:
        """What only the Python API reaches, so nothing compiles it ahead."""
        config, fn = self.weights.config, residuals.tapped_prefill(self.weights, self.setup)
        tap = self._placed(jax.ShapeDtypeStruct((PAGE_SIZE, config.hidden_size), jnp.float32))
        args, results = (self.weights.leaves, self.state), (self.state, (tap,) * config.layers)
        programs = self._program(residuals.RESIDUALS, fn, args, results, (1,)), self._whole_logits()
        return {program.name: program for program in programs}

    def decode_name(self, rows: int, k: int = 0, count: int = 1) -> str:
        return f"decode batch={rows} k={k} context={self._context}" + f" steps={count}" * (
            count > 1
        )

    def peek_name(self, rows: int) -> str:
        return f"draft batch={rows} k={self.most_drafts[rows]} context={self._context}"

    def catch_up_name(self, rows: int) -> str:
        return f"draft {self.prefill_name(rows)}"

    def prefill_name(self, rows: int) -> str:
        return f"prefill rows={rows} chunk={PAGE_SIZE} context={self._context}"

    def encode_name(self, patches: int) -> str:
        return f"encode patches={patches}"

    @property
    def _context(self) -> int:
        return self.setup.control.pages_per_slot * PAGE_SIZE

    def _decode(self, rows: int, k: int, count: int) -> Program:
        def step(setup: forward.Setup, rows: int, models: Models, state: State) -> State:
            if count > 1:
                return bursts.burst(setup, k, count, models, state)
            if k:
                return rounds.speculate(setup, rows, k, models, state)
            return forward.decode(setup, rows, models, state)

        return self._step(self.decode_name(rows, k, count), step, rows)

    def _peek_drafts(self, rows: int, k: int) -> Program:
        def step(setup: forward.Setup, rows: int, models: Models, state: State) -> State:
            return rounds.peek_drafts(setup, rows, k, models, state)

        return self._step(self.peek_name(rows), step, rows)

    def _step(self, name: str, step: Callable[..., State], rows: int) -> Program:
        def run(leaves: tuple[jax.Array, ...], state: State) -> State:
            return step(self.setup, rows, self.weights.models(leaves), state)

        return self._program(name, run, (self.weights.leaves, self.state), self.state, donate=(1,))

    def _encode(self, patches: int) -> Program:
        def run(leaves: tuple[jax.Array, ...], *args: Any) -> tuple[jax.Array, jax.Array]:
            return forward.encode(self.setup, self.weights.models(leaves), *args)

        tower, encoded = self.weights.config.tower, self.state.encoded
        assert tower is not None
        shape = (patches, tower.frames * tower.patch_values)
        pixels = self._placed(jax.ShapeDtypeStruct(shape, jnp.dtype(tower.pixel_type)))
        segment = Segment._make([pixels, *[self._ints()] * 3])
        args = (self.weights.leaves, encoded, segment, self._ints(patches // tower.merge**2))
        results = (encoded, self._placed(jax.ShapeDtypeStruct((), jnp.float32)))
        return self._program(self.encode_name(patches), run, args, results, donate=(1,))

    def _score(self) -> Program:
        def run(leaves: tuple[jax.Array, ...], *args: jax.Array) -> tuple[jax.Array, jax.Array]:
            return forward.score(self.setup, self.weights.models(leaves).target, *args)

        args = (self.weights.leaves, self.state.hidden, self._ints(), self._ints(PAGE_SIZE))
        results = (self._ints(PAGE_SIZE, RECORD_SIZE), self._logits)
        return self._program("score", run, args, results)

    def _pool(self) -> Program:
        def floats(size: int) -> jax.ShapeDtypeStruct:
            return self._placed(jax.ShapeDtypeStruct((size,), jnp.float32))

        args = (self.state.hidden, self._ints(), floats(PAGE_SIZE))
        return self._program("pool", forward.pool, args, floats(self.weights.config.hidden_size))

    @property
    def _logits(self) -> jax.ShapeDtypeStruct:
        share = self.weights.split.width(self.weights.config.vocab_size).size
        own = jax.ShapeDtypeStruct((PAGE_SIZE, share), jnp.float32)
        return placed(own, self.weights.mesh, divided=True, axis=1)

    def _whole_logits(self) -> Program:
        def run(own: jax.Array) -> jax.Array:
            return jax.lax.all_gather(own, AXES, axis=1, tiled=True)[:, :size]

        size = self.weights.config.vocab_size
        whole = self._placed(jax.ShapeDtypeStruct((PAGE_SIZE, size), jnp.float32))
        return self._program(WHOLE_LOGITS, run, (self._logits,), whole)

    def _small(self) -> list[Program]:
        state, index = self.state, self._ints()
        rows = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (state.token_stats, state.bias)]
        adjustments = (state.token_stats, state.bias, index, *self._placed(rows))
        masks = self._placed(jax.ShapeDtypeStruct(self.setup.mask_shape, jnp.uint32))
        changes = self._ints(2, PATCH_SIZE)
        return [
            self._program("zeros", lambda: own_zeros(state), (), state),
            self._program("patch", forward.patch, (state.control, changes), state.control, (0,)),
            # The next step takes `records` donated, so the host reads a copy.
            self._program("copy records", jnp.copy, (state.records,), state.records),
            self._program("adjust", forward.set_adjustments, adjustments, adjustments[:2], (0, 1)),
            self._program(
                "mask", token_masks.set_masks, (state.masks, index, masks), state.masks, (0,)
            ),
        ]

    def _transfers(self) -> Iterator[Program]:
        leaves, index = jax.tree.leaves(self.state.layers), self._ints()
        for unit, chosen in self.leaves_by.items():
            if not (types := [leaves[i] for i in chosen]):
                continue
            control = self.setup.control
            slots = control.slots + 1 + control.snapshots
            entries = slots if unit == "slot" else own_shape(types[0])[0]
            groups, entry = transfers.alike(types), transfers.entry_type(entries, types)
            read = functools.partial(transfers.read, entries, groups)
            write = functools.partial(transfers.write, groups)
            yield self._program(f"read {unit}", read, (types, index), entry)
            yield self._program(f"write {unit}", write, (types, index, entry), types, (0,))
            if unit == "slot" and control.snapshots:
                copy = functools.partial(transfers.copy, entries)
                yield self._program("copy slot", copy, (types, index, index), types, (0,))

    def _reserve(self) -> Program:
        """Makes the buffers that `_pack` fills, for each run."""
        types = [jax.tree.leaves(self.weights.types[run]) for run in self.weights.runs]
        # On a CPU, the largest tensors can then pass through memory that later weights will fill.
        make = blank if (native := self.weights.target.native) else own_zeros
        program = self._program(RESERVE, lambda: make(own_types(types)), (), types)
        # Neither kind depends on the batch size or the context, so all of those share them.
        shapes = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(types)]
        return dataclasses.replace(program, static=(self.weights.formats, shapes, native))

    def _pack(self, packing: Packing) -> Program:
        def run(_: list[jax.Array], inputs: tuple[Any, ...]) -> list[jax.Array]:
            return jax.tree.leaves(packing.apply(inputs))

        buffers = jax.tree.leaves(self.weights.packed_type(packing))
        args = (buffers, placed(packing.input_types, self.weights.mesh, bool(packing.divided)))
        program = self._program(packing.name, run, args, buffers, donate=(0,))
        return dataclasses.replace(program, static=packing)

    def _program(
        self,
        name: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        results: Any,
        donate: tuple[int, ...] = (),
    ) -> Program:
        weights = self.weights
        assert isinstance(weights.mesh, Mesh), "a card that is not here can only be sized"
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(self.state))
        models = (weights.config, weights.drafter, weights.formats, weights.held_columns)
        constants = (PAGE_SIZE, MAX_LOGPROBS, FORCED_WINDOW, flax.__version__)
        return Program(
            name=name,
            fn=per_rank(fn, weights.mesh, args, results),
            args=args,
            static=(*models, self.setup, shapes, *constants),
            sources=SOURCES,
            donate_argnums=donate,
            compiler_options=_COMPILER_OPTIONS.get(weights.mesh.devices.flat[0].platform, {}),
            out_shardings=jax.tree.map(lambda x: x.sharding, results),
        )

    def _placed(self, types: Any) -> Any:
        return placed(types, self.weights.mesh)

    def _ints(self, *shape: int) -> jax.ShapeDtypeStruct:
        return self._placed(jax.ShapeDtypeStruct(shape, jnp.int32))

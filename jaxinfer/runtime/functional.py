"""The model as pure functions of its weights, for a caller's own `jax.jit` or `lax.scan`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxinfer import checks
from jaxinfer.engine.pages import pages_for
from jaxinfer.engine.runner import PAGE_SIZE
from jaxinfer.errors import RequestError
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.partition import ABSENT
from jaxinfer.steps.programs import Programs, state_type
from jaxinfer.weights.layout import Run, names_in
from jaxinfer.weights.mesh import per_rank, placed
from jaxinfer.weights.models import Layers, Models
from jaxinfer.weights.packing import FLOATS, Source
from jaxinfer.weights.shards import Window
from pallas_kernels.quantize import QUANT_FORMATS

Weights = Mapping[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sequences:
    """Each has its own run of pages and its own slot. One more of each takes padding."""

    layers: Layers
    positions: jax.Array  # int32 [B]: the tokens that each has read
    context: int = dataclasses.field(metadata={"static": True})


class Functional:
    """A traced function cannot raise, so a sequence that has passed its context or read an id
    outside the vocabulary gets logits of NaN from then on.
    """

    def __init__(self, catalog: Programs, leaves: Callable[[], tuple[jax.Array, ...]]) -> None:
        compute = catalog.setup.compute  # A caller's program may make its own weights.
        compute = dataclasses.replace(compute, target=compute.target.without_overlap())
        self._setup = dataclasses.replace(catalog.setup, compute=compute)
        self._loaded, self._leaves = catalog.weights, leaves
        text = dataclasses.replace(catalog.weights.config, tower=None)
        self._layout = dataclasses.replace(catalog.weights, config=text, drafter=None)
        self._pieces = {_joint_name(names_in(piece)): piece for piece in self._layout.types}
        # Compiled once for each shape, for calls from outside any jit.
        self._step_once, self._prefill_once = jax.jit(self._step), jax.jit(self._prefill)

    @property
    def weights(self) -> dict[str, Any]:
        """The engine's own arrays, so never donate them. Each call gives the present ones."""
        types = self._loaded.types
        values = jax.tree.unflatten(jax.tree.structure(list(types.values())), self._leaves())
        held = dict(zip(types, values, strict=True))
        return {name: held[piece] for name, piece in self._pieces.items()}

    def pack(self, name: str, matrix: ArrayLike) -> Any:
        """[outputs, inputs] in the form of `weights[name]`. Experts lie one after another."""
        if not isinstance(run := self._pieces.get(name), Run):
            matrices = (name for name, piece in self._pieces.items() if isinstance(piece, Run))
            raise RequestError(checks.unknown("matrix", name, list(matrices)))
        if self._layout.config.reordered:
            raise RequestError("pack does not support act-order, which moves rows and columns")
        values, packing = jnp.asarray(matrix, jnp.float32), run.packing
        heights = [window.shape[0] for window in run.windows]
        if list(values.shape) != (shape := [sum(heights), run.windows[0].shape[1]]):
            raise RequestError(f"{name} has shape {shape}, not {list(values.shape)}")
        if packing.held not in (*FLOATS, *QUANT_FORMATS):
            raise RequestError(f"{name} is {packing.held}, which jaxinfer cannot quantise to")
        packing = dataclasses.replace(
            packing, sources=(Source(packing.shape, "float32", packing.held),)
        )
        mesh, parts = self._layout.mesh, jnp.split(values, list(itertools.accumulate(heights[:-1])))
        if packing.divided:
            pairs = list(zip(parts, run.windows, strict=True))
            values = jnp.concatenate([_own(*pair, r) for r in range(mesh.size) for pair in pairs])
        args = placed(packing.input_types, mesh, bool(packing.divided))
        apply = per_rank(packing.apply, mesh, (args,), self._layout.types[run])
        return jax.jit(apply)(jax.device_put(((values,),), _shardings(args)))

    def init_state(self, batch: int, context: int) -> Sequences:
        """For `batch` empty sequences of up to `context` tokens. The engine shares none of it."""
        sizes = {"batch": (batch, None), "context": (context, self._layout.config.context)}
        for name, (size, most) in sizes.items():
            checks.named(name, checks.integer, size, 1, most)
        types = self._state_type(int(batch), int(context))
        return jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype, device=t.sharding), types)

    def step(
        self, weights: Weights, state: Sequences, tokens: ArrayLike
    ) -> tuple[jax.Array, Sequences]:
        """Feeds each sequence one token: int [B] -> float32 [B, vocab], and the next state."""
        return self._step_once(self._flat(weights), state, _ids("tokens", tokens, state, 1))

    def prefill(
        self,
        weights: Weights,
        state: Sequences,
        tokens: ArrayLike,
        lengths: ArrayLike | None = None,
    ) -> tuple[jax.Array, Sequences]:
        """Starts each sequence afresh: int [B, T] -> float32 [B, T, vocab], and the next state.

        With `lengths` [B], each reads only that many, and its later logits mean nothing.
        """
        ids = _ids("tokens", tokens, state, 2)
        if not 1 <= (width := ids.shape[1]) <= state.context:
            raise RequestError(f"prefill takes 1 to {state.context} tokens a row, not {width}")
        counts = _ids("lengths", [width] * len(ids) if lengths is None else lengths, state, 1)
        return self._prefill_once(self._flat(weights), state, ids, counts)

    def _step(
        self, leaves: tuple[jax.Array, ...], state: Sequences, tokens: jax.Array
    ) -> tuple[jax.Array, Sequences]:
        rows, compute = len(tokens), self._setup.compute

        def run(models: Models, layers: Layers, *inputs: jax.Array) -> tuple[jax.Array, Layers]:
            ids, starts, lengths = inputs
            slots, starts, table = _places(starts, lengths, state.context)
            hidden, layers = models.forward(
                Batch(ids[:, None], starts, slots, table, compute, lengths), layers
            )
            return models.target.logits(hidden, compute)[:rows], layers

        sound = self._known(tokens) & (state.positions < state.context)
        inputs = (jnp.where(sound, tokens, 0), state.positions, sound.astype(jnp.int32))
        return self._on_mesh(run, leaves, state, inputs, sound, state.positions + 1)

    def _prefill(
        self, leaves: tuple[jax.Array, ...], state: Sequences, tokens: jax.Array, lengths: jax.Array
    ) -> tuple[jax.Array, Sequences]:
        (rows, width), compute = tokens.shape, self._setup.for_prefill

        def run(models: Models, layers: Layers, *inputs: jax.Array) -> tuple[jax.Array, Layers]:
            def page(layers: Layers, start: jax.Array) -> tuple[Layers, jax.Array]:
                taken = jnp.clip(counts - start, 0, PAGE_SIZE)
                slots, starts, table = _places(jnp.full(rows, start), taken, state.context)
                part = lax.dynamic_slice_in_dim(ids, start, PAGE_SIZE, axis=1)
                batch = Batch(part, starts, slots, table, compute, taken, jnp.full_like(taken, -1))
                hidden, layers = models.forward(batch, layers)
                return layers, models.target.logits(hidden, compute).reshape(rows, PAGE_SIZE, -1)

            ids, counts = inputs
            layers, logits = lax.scan(page, layers, jnp.arange(0, width, PAGE_SIZE))
            return logits.swapaxes(0, 1).reshape(rows, ids.shape[1], -1)[:, :width], layers

        known, read = self._known(tokens), jnp.arange(width) < lengths[:, None]
        sound = (known | ~read).all(axis=1) & (lengths >= 0) & (lengths <= width)
        ids = jnp.pad(jnp.where(known, tokens, 0), ((0, 0), (0, -width % PAGE_SIZE)))
        return self._on_mesh(run, leaves, state, (ids, lengths * sound), sound, lengths)

    def _on_mesh(
        self,
        run: Callable[..., tuple[jax.Array, Layers]],
        leaves: tuple[jax.Array, ...],
        state: Sequences,
        inputs: tuple[jax.Array, ...],
        sound: jax.Array,
        positions: jax.Array,
    ) -> tuple[jax.Array, Sequences]:
        """Runs per device, as every program does. `inputs` begins with the tokens."""
        layout, rank = self._layout, inputs[0].ndim
        layers = self._state_type(len(sound), state.context).layers
        size = layout.config.vocab_size
        logits = jax.ShapeDtypeStruct(
            (*inputs[0].shape, layout.split.width(size).size), jnp.float32
        )
        args = (layout.leaves, layers, placed(inputs, layout.mesh))
        results = (placed(logits, layout.mesh, divided=True, axis=rank), layers)
        out, layers = per_rank(
            lambda leaves, layers, inputs: run(layout.models(leaves), layers, *inputs),
            layout.mesh,
            args,
            results,
        )(leaves, state.layers, inputs)
        out = jnp.where(sound.reshape(-1, *[1] * rank), out[..., :size], jnp.nan)
        return out, Sequences(layers, jnp.where(sound, positions, state.context), state.context)

    def _state_type(self, batch: int, context: int) -> Sequences:
        control = dataclasses.replace(self._setup.control, slots=batch, snapshots=0)
        setup = dataclasses.replace(self._setup, control=control)
        layers = state_type(self._layout, setup, batch * pages_for(context)).layers
        positions = placed(jax.ShapeDtypeStruct((batch,), jnp.int32), self._layout.mesh)
        return Sequences(layers, positions, context)

    def _known(self, tokens: jax.Array) -> jax.Array:
        return (tokens >= 0) & (tokens < self._layout.config.vocab_size)

    def _flat(self, weights: Weights) -> tuple[jax.Array, ...]:
        for name in weights.keys() - self._pieces.keys():
            raise RequestError(checks.unknown("weight", name, self._pieces))
        for name, form in self._forms.items():
            if name not in weights:
                raise RequestError(f"weights lacks {name}")
            if _form(weights[name]) != form:
                remedy = "; make it with pack" if isinstance(self._pieces[name], Run) else ""
                raise RequestError(f"{name} must keep its type, shape and dtype{remedy}")
        return tuple(jax.tree.leaves([weights[name] for name in self._pieces]))

    @functools.cached_property
    def _forms(self) -> dict[str, object]:
        return {name: _form(self._layout.types[piece]) for name, piece in self._pieces.items()}


def _own(values: jax.Array, window: Window, rank: int) -> jax.Array:
    rows, columns = window.row_indices(rank)[:, None], window.column_indices(rank)
    return jnp.where((rows == ABSENT) | (columns == ABSENT), 0, values[rows, columns])


def _places(
    starts: jax.Array, lengths: jax.Array, context: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Slots, starts and page tables. As in the engine, a row with no token is padding."""
    rows, pages, real = len(starts), pages_for(context), lengths > 0
    table = jnp.where(real[:, None], jnp.arange(rows * pages).reshape(rows, pages), rows * pages)
    table = jnp.pad(table, ((0, 0), (0, 1)), constant_values=rows * pages)
    return jnp.where(real, jnp.arange(rows), rows), jnp.where(real, starts, 0), table


def _ids(name: str, values: Any, state: Sequences, rank: int) -> jax.Array:
    array, rows = jnp.asarray(values), len(state.positions)
    if array.ndim != rank or len(array) != rows or not jnp.issubdtype(array.dtype, jnp.integer):
        shape = f"[{rows}]" if rank == 1 else f"[{rows}, T]"
        raise RequestError(
            f"{name} must be integers of shape {shape}, not {array.dtype} {list(array.shape)}"
        )
    return array.astype(jnp.int32)


def _form(weight: Any) -> object:
    leaves, structure = jax.tree.flatten(weight)
    return structure, [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]


def _shardings(types: Any) -> Any:
    return jax.tree.map(lambda like: like.sharding, types)


def _joint_name(names: tuple[str, ...]) -> str:
    """For tensors that lie side by side: `a.q.weight` and `a.k.weight` make `a.q+k.weight`."""
    if len(names) == 1:
        return names[0]
    parts = [name.split(".") for name in names]
    before, after = _common(parts), _common([one[::-1] for one in parts])
    own = "+".join(".".join(one[before : len(one) - after]) for one in parts)
    return ".".join([*parts[0][:before], own, *parts[0][len(parts[0]) - after :]])


def _common(lists: list[list[str]]) -> int:
    """How many items they all begin with."""
    columns = zip(*lists, strict=False)
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))

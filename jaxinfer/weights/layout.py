"""A model's weights as the device holds them: described, packed, and flattened once."""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from jaxinfer.layers.formats import FORMATS, block_of
from jaxinfer.layers.linear import Widened
from jaxinfer.layers.partition import Partition, Span, in_blocks
from jaxinfer.layers.spec import WeightSpec
from jaxinfer.layers.split import ONE, Split
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.drafter_config import DrafterConfig
from jaxinfer.models.tower_config import TOWER
from jaxinfer.weights.mesh import AnyMesh, own_shape, placed
from jaxinfer.weights.models import DRAFTER, Models, build_models, with_drafter
from jaxinfer.weights.packing import FLOATS, Packing, Source, format_under
from jaxinfer.weights.shards import Window
from pallas_kernels import Target, choose_matmul, stack

# On the kernels, a head in one of these formats gets a second copy for drafting, in the last.
_WIDE, _COARSE = (*FLOATS, *(name for name, one in FORMATS.items() if one.bits == 8)), "q4_0"


class Outline(NamedTuple):
    """What a model asks for, whatever formats it gets."""

    specs: tuple[WeightSpec, ...]
    # Without weights. Each declares one entry of the state's `layers`: one for each of the
    # model's blocks, and then the drafter's.
    mixers: tuple[Any, ...]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for spec in self.specs for name, shape in spec.sources}

    @property
    def matrices(self) -> list[str]:
        return [name for spec in self.specs if spec.is_matrix for name, _ in spec.sources]


def outline(
    config: ModelConfig, drafter: DrafterConfig | None = None, split: Split = ONE
) -> Outline:
    specs, models = _without_weights(config, drafter, split)
    return Outline(specs, models.stateful_layers)


@functools.lru_cache(maxsize=8)
def _without_weights(
    config: ModelConfig, drafter: DrafterConfig | None, split: Split
) -> tuple[tuple[WeightSpec, ...], Models]:
    asked: list[WeightSpec] = []
    if drafter is None:
        models = build_models(config, None, asked.append, split)
    else:  # Flax takes milliseconds for each layer, so the target is built once.
        specs, alone = _without_weights(config, None, split)
        asked += specs
        models = with_drafter(alone, drafter, asked.append, split)
    return tuple(asked), models


class Run(NamedTuple):
    """Neighbouring tensors of one spec that the device holds in one format."""

    names: tuple[str, ...]
    packing: Packing
    windows: tuple[Window, ...]


Piece = Run | WeightSpec  # A part of a matrix, or a whole vector.


@dataclass(frozen=True, eq=False)
class WeightLayout:
    """Programs take the weights as flat leaves, in the order of `pieces`."""

    config: ModelConfig
    encodings: Mapping[str, str]  # Of each matrix, as the checkpoint has it.
    dtype: str
    quant: str | None
    target: Target
    mesh: AnyMesh
    expanded: bool = False  # Whether `dtype` holds every matrix, once its format has rounded it.
    drafter: DrafterConfig | None = None
    split: Split = ONE

    @property
    def outline(self) -> Outline:
        return outline(self.config, self.drafter, self.split)

    @property
    def specs(self) -> tuple[WeightSpec, ...]:
        return self.outline.specs

    @functools.cached_property
    def pieces(self) -> dict[WeightSpec, tuple[Piece, ...]]:
        return {spec: tuple(self._runs(spec)) if spec.is_matrix else (spec,) for spec in self.specs}

    @functools.cached_property
    def runs(self) -> tuple[Run, ...]:
        return tuple(piece for piece in self.types if isinstance(piece, Run))

    @functools.cached_property
    def drafter_pieces(self) -> frozenset[Piece]:
        """Those that the target does not use."""
        own = (spec for spec in self.specs if not (spec.coarse or spec.name.startswith(DRAFTER)))
        return frozenset(self.types).difference(*(self.pieces[spec] for spec in own))

    @functools.cached_property
    def tower_pieces(self) -> frozenset[Piece]:
        return frozenset(piece for piece in self.types if names_in(piece)[0].startswith(TOWER))

    @functools.cached_property
    def text_runs(self) -> tuple[Run, ...]:
        """The target's, without its tower's."""
        others = self.drafter_pieces | self.tower_pieces
        return tuple(run for run in self.runs if run not in others)

    @functools.cached_property
    def packings(self) -> tuple[Packing, ...]:
        """The distinct ones."""
        return tuple(dict.fromkeys(run.packing for run in self.runs))

    @functools.cached_property
    def types(self) -> dict[Piece, Any]:
        """Each piece, with shapes and shardings in place of arrays."""
        packed = functools.cache(self.packed_type)
        return {
            piece: packed(piece.packing) if isinstance(piece, Run) else self._vector_type(piece)
            for pieces in self.pieces.values()
            for piece in pieces
        }

    @functools.cached_property
    def leaves(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(jax.tree.leaves(list(self.types.values())))

    @functools.cached_property
    def formats(self) -> tuple[tuple[str, ...], ...]:
        """What the leaves' types do not tell: for each run, its held format and its sources'."""
        return tuple((p.held, *(source.format for source in p.sources)) for _, p, _ in self.runs)

    @functools.cached_property
    def held_columns(self) -> frozenset[tuple[str, Partition]]:
        """Nor do they tell these, which follow the blocks that a checkpoint is stored in."""
        return frozenset(
            (spec.name, held)
            for spec in self.specs
            if spec.columns and (held := self._widening(spec))
        )

    @functools.cached_property
    def format_bytes(self) -> dict[str, int]:
        """The target's matrices' bytes on a device by format, largest first."""
        sizes = Counter[str]()
        for run in self.text_runs:
            size, outputs = tree_bytes(self.types[run]), run.packing.shape[0]
            for source in run.packing.sources:
                sizes[source.format] += size * source.shape[0] // outputs
        return dict(sizes.most_common())

    def packed_type(self, packing: Packing) -> Any:
        return placed(packing.output_type, self.mesh, bool(packing.divided))

    def models(self, leaves: Sequence[Any]) -> Models:
        values = jax.tree.unflatten(jax.tree.structure(list(self.types.values())), leaves)
        held = dict(zip(self.types, values, strict=True))

        def provide(spec: WeightSpec) -> Any:
            if not spec.is_matrix:
                return held[spec]
            weight = stack([held[run] for run in self.pieces[spec]])
            if spec.columns and (columns := self._widening(spec)):
                return Widened(weight, spec.columns, columns)
            return weight

        return build_models(self.config, self.drafter, provide, self.split)

    def _widening(self, spec: WeightSpec) -> Partition | None:
        """The columns that ranks hold of a matrix, if those are more than their own."""
        columns = cast(Run, self.pieces[spec][0]).windows[0].columns
        return None if columns == spec.columns else columns

    def _runs(self, spec: WeightSpec) -> Iterator[Run]:
        rows = spec.rows or (None,) * len(spec.sources)
        parts = [
            (name, *self._part(spec, name, shape, partition))
            for (name, shape), partition in zip(spec.sources, rows, strict=True)
        ]
        experts = spec.owned.size if spec.owned else spec.experts
        for held, group in itertools.groupby(
            parts, lambda part: self.dtype if self.expanded else part[1].format
        ):
            names, sources, windows = zip(*group, strict=True)
            divided: Any = (
                None if windows[0].is_whole else "columns" if windows[0].columns else "rows"
            )
            yield Run(names, Packing(sources, held, self.target, experts, divided), windows)

    def _part(
        self, spec: WeightSpec, name: str, shape: tuple[int, ...], rows: Partition | None
    ) -> tuple[Source, Window]:
        (outputs, inputs), count = shape, spec.experts or 1
        window = Window((outputs, inputs), self.encodings[name], experts=count)
        if spec.is_divided:
            window = dataclasses.replace(window, rows=rows, owned=spec.owned)
        encoding = window.own_encoding
        if self.quant and name not in spec.unquantised:
            format = format_under(self.quant, encoding)
        else:
            format = self.dtype if encoding in FLOATS else encoding
        if spec.coarse and format in _WIDE and choose_matmul(self.target).kernel:
            format = _COARSE
        if spec.columns and set(spec.columns.spans) != {(Span(0, inputs),)}:
            columns = in_blocks(spec.columns, block_of(window.encoding, format)[1])
            window = dataclasses.replace(window, columns=columns)
        return Source(window.own_shape, encoding, format), window

    def _vector_type(self, spec: WeightSpec) -> Any:
        sizes = [partition.size for partition in spec.rows] or [shape[0] for shape in spec.shapes]
        return placed(jax.ShapeDtypeStruct((sum(sizes),), jnp.float32), self.mesh, spec.is_divided)


def names_in(piece: Piece) -> tuple[str, ...]:
    return piece.names if isinstance(piece, Run) else tuple(name for name, _ in piece.sources)


def tree_bytes(tree: Any) -> int:
    """On one device."""
    return sum(math.prod(own_shape(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

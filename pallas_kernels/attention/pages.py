"""How the attention kernel turns a pool's pages into bfloat16 operands in shared memory.

A reader holds no refs. Its methods take `buffers`, which are the refs made from its `scratch`.
Where shared memory is short, a reader uses one buffer for two things in turn.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.kv_formats import KV_FORMATS
from pallas_kernels.kv_formats.decoders import DECODERS, Int8
from pallas_kernels.kv_formats.registers import e4m3
from pallas_kernels.mosaic import Ref
from pallas_kernels.pool import PAGE_SIZE, Pool
from pallas_kernels.target import Target


class PlainPages:
    """The tensor cores read a page where it lands."""

    decodes = False
    frees_stage = False  # Whether the next page may land as soon as this one's keys are scored.
    shares_work = False  # Whether a second warpgroup can do the decoding.

    def __init__(self, pool: Pool, size: int) -> None:
        self.arrays = [pool.reshape(-1, 2 * PAGE_SIZE, size)]
        self.value_size = size

    def scratch(self, stages: int) -> Any:
        return mosaic.swizzled((stages, *self.arrays[0].shape[1:]), jnp.bfloat16)

    def destinations(self, buffers: Any, stage: jax.Array) -> list[Ref]:
        """Where one page and head of each of `arrays` lands."""
        return [buffers.at[stage]]

    def keys(self, buffers: Any, stage: jax.Array) -> Ref:
        return buffers.at[stage, :PAGE_SIZE]

    def gain(self, buffers: Any, stage: jax.Array) -> jax.Array | float:
        """What the keys' scores must be multiplied by."""
        return 1.0

    def prepare_values(self, buffers: Any, stage: jax.Array, written: jax.Array) -> None:
        """`written` counts the page's tokens. The caller then commits shared memory."""

    def values(self, buffers: Any, stage: jax.Array) -> Ref:
        return buffers.at[stage, PAGE_SIZE:]

    def restore(self, x: jax.Array, layout: Any) -> jax.Array:
        return x


class LatentPages(PlainPages):
    """A token's row is its key, and the start of that row is its value."""

    def __init__(self, pool: jax.Array, rank: int) -> None:
        self.arrays, self.value_size = [pool], rank

    def values(self, buffers: Any, stage: jax.Array) -> Ref:
        return buffers.at[stage, :, : self.value_size]


class Fp8LatentPages(LatentPages):
    """Rows are decoded into one tile, which serves as the keys and as the values."""

    decodes = True

    def __init__(self, pool: Pool, rank: int, target: Target) -> None:
        super().__init__(pool[0], rank)
        self._target, words = target, pool[0].shape[-1]
        self._tile = mosaic.swizzled((PAGE_SIZE, 2 * words), jnp.bfloat16)
        # Without room for the queries, the tile and a page, a page lands in the tile.
        self.frees_stage = target.holds(mosaic.shared_bytes([self._tile] * 2 + [self._codes(1)]))

    def scratch(self, stages: int) -> Any:
        buffers = self._tile, self._codes(stages)
        return buffers if self.frees_stage else plgpu.RefUnion(*buffers)

    def _codes(self, stages: int) -> Any:
        return mosaic.swizzled((stages, *self.arrays[0].shape[1:]), jnp.uint16, 64)

    def destinations(self, buffers: Any, stage: jax.Array) -> list[Ref]:
        _, staged = buffers
        return [staged.at[stage]]

    def keys(self, buffers: Any, stage: jax.Array) -> Ref:
        tile, staged = buffers
        codes = plgpu.load(staged.at[stage], layout=mosaic.WGMMA)
        plgpu.commit_smem()  # Every warp is done with these codes, and the last page's values.
        tile[...] = jnp.concatenate([e4m3(codes, byte, self._target) for byte in (0, 1)], axis=1)
        plgpu.commit_smem()
        return tile

    def values(self, buffers: Any, stage: jax.Array) -> Ref:
        tile, _ = buffers
        return tile.at[:, : self.value_size]


class PackedPages:
    """A page is decoded into tiles, since a product's right operand cannot be in registers."""

    decodes = frees_stage = True

    def __init__(self, pool: Pool, size: int, kv_dtype: str, target: Target) -> None:
        self.value_size = size
        self._sides = [[_Part(x.shape[2:], x.dtype, target) for x in side] for side in pool]
        self._keys, self._values = (DECODERS[type(c)](target) for c in KV_FORMATS[kv_dtype])
        self._tile = mosaic.swizzled((PAGE_SIZE, size), jnp.bfloat16)
        # Without room for the queries, two tiles and a page, the values overwrite the keys.
        has_room = target.holds(mosaic.shared_bytes([[self._tile] * 3, self._stages(1)]))
        # Int8's scores need the page's stage.
        self.shares_work = has_room and not isinstance(self._keys, Int8)
        self._tiles = 1 + (has_room if target.is_hopper else self.shares_work)
        parts = zip(jax.tree.leaves(pool), jax.tree.leaves(self._sides), strict=True)
        self.arrays = [array.reshape(-1, *part.copied_shape) for array, part in parts]

    def scratch(self, stages: int) -> Any:
        return [self._tile] * self._tiles, self._stages(stages)

    def _stages(self, stages: int) -> Any:
        return [[part.buffer(stages) for part in side] for side in self._sides]

    def destinations(self, buffers: Any, stage: jax.Array) -> list[Ref]:
        return [buffer.at[stage] for side in buffers[1] for buffer in side]

    def keys(self, buffers: Any, stage: jax.Array) -> Ref:
        tile, parts = self._side(buffers, 0, stage)
        if self._tiles == 1:
            plgpu.commit_smem()
        self._keys.fill(tile, parts, None)
        plgpu.commit_smem()  # It also shows that every warp is done with the last page's values.
        return tile

    def gain(self, buffers: Any, stage: jax.Array) -> jax.Array | float:
        return self._keys.gain(self._side(buffers, 0, stage)[1])

    def prepare_values(self, buffers: Any, stage: jax.Array, written: jax.Array) -> None:
        tile, parts = self._side(buffers, 1, stage)
        if self._tiles == 1:
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()
        self._values.fill(tile, parts, written)

    def values(self, buffers: Any, stage: jax.Array) -> Ref:
        return buffers[0][-1]

    def restore(self, x: jax.Array, layout: Any) -> jax.Array:
        return self._values.restore(x, layout)

    def key_tile(self, buffers: Any) -> Ref:
        return buffers[0][0]

    def _side(self, buffers: Any, side: int, stage: jax.Array) -> tuple[Ref, list[Ref]]:
        tile, staged = buffers[0][side % self._tiles], buffers[1][side]
        pairs = zip(self._sides[side], staged, strict=True)
        return tile, [part.view(buffer.at[stage]) for part, buffer in pairs]


Pages = PlainPages | PackedPages


@dataclass(frozen=True)
class _Part:
    """One page and head of one of a packed pool's arrays."""

    shape: tuple[int, int]
    dtype: jnp.dtype
    target: Target

    @property
    def copied_shape(self) -> tuple[int, int]:
        """A copy's rows must be multiples of 16 bytes, which may take two tokens' codes."""
        rows, length = self.shape
        # The interpreter has no such rule, and cannot reshape a ref.
        if length * self.dtype.itemsize % 16 == 0 or self.target.interpret:
            return self.shape
        return rows // 2, length * 2

    def buffer(self, stages: int) -> Any:
        shape = (stages, *self.copied_shape)
        if self.shape[0] == PAGE_SIZE and self.dtype == jnp.uint16:  # Words of byte codes.
            return mosaic.swizzled(shape, self.dtype, min(128, 2 * shape[-1]))
        return plgpu.SMEM(shape, self.dtype)

    def view(self, stage: Ref) -> Ref:
        return stage if self.shape == self.copied_shape else stage.reshape(self.shape)

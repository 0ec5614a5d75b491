"""How a sequence's pages are divided into splits, and which blocks take those."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.pages import PackedPages, Pages
from pallas_kernels.pool import PAGE_SIZE
from pallas_kernels.target import Target

TILE = 64  # Query rows a block.
_SHARED_FROM = 32  # Sequences. With fewer, the blocks that find no page cost less than the sharing.


@dataclass(frozen=True)
class Splits:
    """Page p goes to split p // run % count. Only those two decide a token's bits."""

    count: Any
    run: Any
    blocks: int  # Block b takes splits b, b + blocks, and so on.
    stages: int  # Pages in flight to a block.
    warpgroups: int = 1  # Of a block. A second one decodes pages for the first.
    # Unless 0, the batch has this many blocks for each head, in place of `blocks` a sequence.
    shares: int = 0

    def copies(self, rows: int) -> int:
        """How often a tile holds the queries. Split s uses copy s % copies, and the others see none
        of its keys. So a block can stream several splits' pages, and still keep their sums apart.
        """
        return min(TILE // rows, self.count) if self.shares and TILE % rows == 0 else 1

    def grouped(self, size: jax.Array) -> "Splits":
        """In which each split is `size` neighbours of these."""
        return replace(self, count=lax.div(self.count, size), run=self.run * size)

    def page(self, split: jax.Array, step: jax.Array) -> jax.Array:
        if isinstance(self.run, int) and self.run == 1:
            return step * self.count + split
        return (lax.div(step, self.run) * self.count + split) * self.run + lax.rem(step, self.run)

    def steps(self, split: jax.Array, last: jax.Array) -> jax.Array:
        """How many pages up to page `last` a split has, given that it has any."""
        if isinstance(self.run, int) and self.run == 1:
            return lax.div(last - split, self.count) + 1
        rounds, rest = (op(last + 1, self.count * self.run) for op in (lax.div, lax.rem))
        return rounds * self.run + jnp.clip(rest - split * self.run, 0, self.run)

    def last(self, position: jax.Array) -> jax.Array:
        """No later split has a page that this position sees."""
        return jnp.minimum(lax.div(position, self.run * PAGE_SIZE), self.count - 1)


def choose(
    pages: Pages,
    one_split: bool,
    kv_heads: int,
    batch: int,
    tiles: int,
    columns: int,
    target: Target,
) -> Splits:
    """For this many query tiles over the whole batch, and a page table this wide.

    `count` and `run` follow the target, model and format alone, as far as any page can tell.
    """
    stages = 3 if pages.frees_stage else 1 if pages.decodes else 2
    # A processor should decode one page while it multiplies another. Two blocks of small heads fit
    # on it, and do so by turns. A block of large heads is alone there, so it divides the work.
    paired = pages.decodes and pages.value_size <= 128
    warpgroups = 2 if pages.shares_work and not paired else 1
    if one_split:
        return Splits(1, 1, 1, stages, warpgroups)
    # For one long stream to fill the processors, but for an odd few.
    wanted = target.processors // 32 * 32 * (2 if paired else 1) // kv_heads
    count = 64 if wanted > 32 else 32 if wanted > 16 or pages.decodes else 16
    # A split costs a partial result, so many splits take more pages each before the next is used.
    run = 1 if count == 16 else 2
    count = min(count, -(-columns // run))
    # A batch fills the processors anyway, and would only pay to launch blocks that find no page.
    blocks = 64 if tiles <= 8 else 32 if tiles <= 16 else 16
    alone = isinstance(pages, PackedPages) and warpgroups == 1
    if pages.value_size > 128 and (alone or not target.is_hopper):
        return Splits(count, run, count, stages, warpgroups)  # A loop would spill registers.
    if batch < _SHARED_FROM or not target.is_hopper:
        return Splits(count, run, min(count, blocks), stages, warpgroups)
    shares = max(batch + batch // 2, 2 * target.processors * batch // tiles)
    return Splits(1 << (count - 1).bit_length(), run, 0, stages, warpgroups, shares)


def share_out(splits: Splits, starts: jax.Array) -> jax.Array:
    """int32 [shares, 4]: each block's sequence, its start, and which of how many blocks it is.

    A sequence gets blocks in proportion to its pages. Spare blocks are numbered past any split.
    """
    sequence, block = jnp.arange(len(starts)), jnp.arange(splits.shares)
    pages = starts // PAGE_SIZE + 1
    due = jnp.minimum(1 + pages * (splits.shares - len(starts)) // pages.sum(), splits.count)
    counts = 1 << (31 - lax.clz(due))
    ends = jnp.where(sequence <= sequence[:, None], counts, 0).sum(axis=1)
    owner = jnp.minimum((ends <= block[:, None]).sum(axis=1), len(starts) - 1)
    index = jnp.where(block < ends[-1], block - (ends - counts)[owner], splits.count)
    return jnp.stack([owner, starts[owner], index, counts[owner]], axis=1)

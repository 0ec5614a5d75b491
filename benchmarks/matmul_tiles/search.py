"""Finds one product's best tiles: first how its work is divided, then each block's pipeline."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from benchmarks.matmul_tiles.chain import GPU, Chain
from pallas_kernels.formats.planes import PANEL
from pallas_kernels.matmul.tiles import FIXED, Product, Tiles, by_rule, shared_bytes, split_unit

_SHARED_BYTES = 225_000
# The memory plan counts on these: 8 splits at most, and 2 for a recurrent layer's wide projection.
_MOST_SPLITS, _WIDE = 8, 12_288
_WORTHWHILE = 0.99  # Of the rule's time.
_BATCH = 32


class Result(NamedTuple):
    card: str
    entry: dict[str, Any]
    times: dict[str, tuple[float, float, Tiles]]  # By bucket: the rule's time, and the best's.


def tune(product: Product, residual: bool, turn: AbstractContextManager[Any]) -> Result:
    """Whoever holds `turn` has the GPU."""
    chain = Chain(product, residual, turn)
    result = Result(GPU.kind, {}, {})
    fixed: dict[str, Any] = {}
    bits = _Bits()
    batched = [] if product.prefill or product.experts else [replace(product, rows=_BATCH)]
    for one in (product, *batched):
        rule = replace(by_rule(one, GPU, fixed.get("fused")), **fixed)
        race = _Race(chain, one, turn, bits)
        leaders = [rule] if fixed else race.run([rule, *divisions(one)])[:2]
        best, *_ = race.run([rule, *leaders, *(t for x in leaders for t in pipelines(one, x))])
        if race.times[best] > _WORTHWHILE * race.times[rule]:
            best = rule
        if not fixed:
            fixed = {name: getattr(best, name) for name in FIXED}
            result.entry.update(_changes(rule, best, FIXED))
        plain = by_rule(one, GPU, best.fused)
        own = (field.name for field in dataclasses.fields(Tiles) if field.name not in FIXED)
        if best.splits != plain.splits:
            result.entry["splits"] = best.splits
        if changes := _changes(plain, best, own):
            result.entry[one.bucket] = changes
        result.times[one.bucket] = race.times[rule], race.times[best], best
    return result


def _changes(old: Tiles, new: Tiles, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(new, name) for name in names if getattr(new, name) != getattr(old, name)}


def divisions(product: Product) -> Iterator[Tiles]:
    if product.prefill or product.experts or product.kind == "squared":
        return
    if product.gated:
        yield from (replace(by_rule(product, GPU, True), warpgroups=count) for count in (1, 2))
    whole, outputs = (
        by_rule(product, GPU, not product.gated),
        product.outputs * len(product.weights),
    )
    most = 2 if outputs > _WIDE else min(_MOST_SPLITS, 4 * _WIDE // outputs)
    for splits in range(1, 1 + min(most, product.inputs // split_unit(product.inputs))):
        if splits * outputs // PANEL >= 128 or splits == whole.splits:
            yield replace(whole, splits=splits)


def pipelines(product: Product, tiles: Tiles) -> Iterator[Tiles]:
    """With the same bits as `tiles`."""
    matrices, unit = 1 + (product.gated and tiles.fused), split_unit(product.inputs)
    depths = (64, 128, 256) if product.bits == 16 else (128, 256)
    if product.prefill:
        blocks = [(rows, 256 // rows // matrices, 1) for rows in (64, 128, 256)]
        grid = itertools.product(blocks, depths[:-1], (2, 3))
    else:
        blocks = [(tiles.rows, 1, count) for count in range(tiles.crews, 1 + matrices)]
        grid = itertools.product(blocks, depths, (2, 3, 4))
    for (rows, panels, warpgroups), depth, stages in grid:
        made = replace(tiles, rows=rows, panels=panels, depth=depth, stages=stages)
        made = replace(made, warpgroups=warpgroups)
        room = min(_SHARED_BYTES, GPU.shared_memory - 1024)
        # A run of outputs from one matrix is a multiple of two panels, and no more.
        if shared_bytes(product, made) <= room and depth <= unit and 0 < panels <= 2:
            yield made


class _Bits:
    """Tiles with the same fixed fields must agree on every row that they share."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], bytes] = {}

    def check(self, tiles: Tiles, rows: np.ndarray) -> None:
        if not np.isfinite(rows.astype(np.float32)).all():  # Any two such results might agree.
            raise AssertionError(f"{tiles} gave a result that is not finite")
        key = tuple(getattr(tiles, name) for name in FIXED)
        fewer, more = sorted((self._known.get(key, b""), rows.tobytes()), key=len)
        if not more.startswith(fewer):
            raise AssertionError(f"{tiles} gave other bits than tiles that must agree with it")
        self._known[key] = more


class _Race:
    def __init__(
        self, chain: Chain, product: Product, turn: AbstractContextManager[Any], bits: _Bits
    ) -> None:
        self._chain, self._product, self._turn, self._bits = chain, product, turn, bits
        self._programs: dict[Tiles, Any] = {}
        self.times: dict[Tiles, float] = {}

    def run(self, options: list[Tiles]) -> list[Tiles]:
        """Fastest first."""
        for tiles in options:
            if tiles not in self._programs:
                self._programs[tiles] = self._compile(tiles)
        options = [tiles for tiles in dict.fromkeys(options) if self._programs[tiles]]
        with self._turn:
            for tiles in options:
                self._bits.check(tiles, np.asarray(self._programs[tiles]()))
            times = self._chain.microseconds([self._programs[tiles] for tiles in options])
        self.times = dict(zip(options, times, strict=True))
        return sorted(options, key=self.times.__getitem__)

    def _compile(self, tiles: Tiles) -> Any:
        try:
            return self._chain.compile(self._product, tiles)
        except ValueError as error:
            if "shared memory" not in str(error):  # A stack's widest part may not fit.
                raise
            return None

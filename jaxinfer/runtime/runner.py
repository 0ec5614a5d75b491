"""The engine's `Runner` on a JAX device. It launches compiled programs and traces nothing."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypeVar, cast

import jax
import numpy as np

from jaxinfer.engine.constraint import Free, Masks
from jaxinfer.engine.pages import pages_for
from jaxinfer.engine.runner import (
    FORCED_WINDOW,
    PAGE_SIZE,
    Limits,
    Patches,
    Pending,
    PrefillRow,
    Round,
    Sampling,
    Token,
)
from jaxinfer.models.tower import Segment
from jaxinfer.planning.plan import Plan
from jaxinfer.runtime import slots as slot_format
from jaxinfer.runtime.bursts import Launched, Mailbox, PostedBurst
from jaxinfer.runtime.executables import Executables
from jaxinfer.steps.programs import WHOLE_LOGITS, Unit
from jaxinfer.steps.residuals import RESIDUALS
from jaxinfer.steps.state import PATCH_SIZE, Column, State, Table
from jaxinfer.weights.mesh import downloaded, local_ranks, uploaded

T = TypeVar("T")

_GAPS = 32  # And one for each slot's masks.
_UPLOAD_BYTES = 2 * 4 * PATCH_SIZE


@dataclass(frozen=True)
class _Transfer(Generic[T]):
    array: jax.Array
    convert: Callable[[np.ndarray], T]

    def __post_init__(self) -> None:
        self.array.copy_to_host_async()

    def result(self) -> T:
        return self.convert(np.asarray(self.array))


@dataclass(frozen=True)
class _Ready(Generic[T]):
    value: T

    def result(self) -> T:
        return self.value


class DeviceRunner:
    def __init__(
        self, plan: Plan, weights: tuple[jax.Array, ...], executables: Executables
    ) -> None:
        self.weights_ready_at = time.perf_counter()
        self.plan = plan
        self._catalog = plan.catalog
        self._control = plan.catalog.setup.control
        self.weights = weights
        self._run = self.executables = executables
        self._taps: np.ndarray | None = None
        self._staged = np.zeros(0)
        self._encoding: Any = None  # A result of the last tower run, which reads `_staged`.
        self._launcher = ThreadPoolExecutor(1, "jaxinfer-launch")
        self._launch: Future[Launched] | None = None  # The latest of that thread's.
        self._mailbox: Mailbox | None = None
        if plan.catalog.setup.posts and plan.limits.burst > 1:
            ranks = local_ranks(plan.catalog.weights.mesh)
            self._mailbox = Mailbox(plan.catalog.setup.mailbox_shape, ranks)
        self.resume()

    @property
    def _state(self) -> State:
        """Once any launch that another thread is making has left its own."""
        if self._launch:
            self._launch.result()
        return self._latest

    @_state.setter
    def _state(self, state: State) -> None:
        self._latest = state

    def resume(self) -> None:
        """Makes an empty state."""
        self._state = jax.block_until_ready(self._run["zeros"]())
        self._fences = _reserve_small_gaps(self._state)
        self._changes: dict[int, int] = {}
        self._decoding: list[int] = []  # What the device's decode table holds.
        self._spliced: set[int] = set()  # The rows of the "splices" table that are not all zeros.
        self._prompt_lengths: dict[int, int] = {}
        self._tops: dict[int, int | None] = {}
        for rank, entries in self._mailbox.entries.items() if self._mailbox else ():
            self._write("mailbox", rank, entries)
        self._write("slots", self._control.padding_slot, slot_format.padding_entries())
        self.set_pages(self._control.padding_slot, 0, [self.limits.pages])
        for slot in range(self._control.padding_slot + 1):
            self.set_pages(slot, pages_for(self.limits.context), [self.limits.pages])

    @property
    def limits(self) -> Limits:
        return self.plan.limits

    @property
    def compiling(self) -> str | None:
        """The program that a call is waiting for. Any thread may ask."""
        return self._run.awaited

    def wait_for_programs(self, names: Collection[str] | None = None) -> None:
        """After this, no call waits for the compiler or the cache. By default, for all of them."""
        self._run.start(names or self._catalog.serving)
        for name in names or self._catalog.serving:
            self._run[name]

    def wait_for_compiles(self) -> None:
        """After this, no call waits for the compiler. A call may still wait for the cache."""
        if self._run.cached == self._catalog.serving.keys():
            self.wait_for_programs(self._catalog.first_needed)
            # Intact entries may still all fail to load, as on another kind of CPU.
            if not self._run.cache.compiles:
                return
        self.wait_for_programs()

    def stats(self) -> dict[str, int]:
        return {"compiles": self._run.cache.compiles, "cache_hits": self._run.cache.hits}

    def close(self) -> None:
        self._run.close()
        if self._launch:
            with contextlib.suppress(Exception):  # A launch that failed posts nothing more.
                self._launch.result().records.block_until_ready()
        self._launcher.shutdown()
        _delete((self.weights, self._latest, self._fences))

    def suspend(self) -> None:
        """Frees all but the weights, until `resume`."""
        _delete((self._state, self._fences))

    def set_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        self._write("pages", slot, pages, first)

    def start(
        self, slot: int, sampling: Sampling, prompt: Sequence[int], generated: Sequence[int]
    ) -> None:
        self._write("slots", slot, slot_format.slot_entries(sampling, prompt, generated))
        self._prompt_lengths[slot] = len(prompt)
        self._tops[slot] = self._top(sampling.logprobs)
        if slot_format.needs_adjustments(sampling):
            rows = slot_format.adjustments(sampling, prompt, generated, self.limits.vocab_size)
            state = self._state
            stats, bias = self._run["adjust"](state.token_stats, state.bias, np.int32(slot), *rows)
            self._state = state._replace(token_stats=stats, bias=bias)

    def prefill(self, rows: Sequence[PrefillRow]) -> _Transfer[None] | _Ready[None]:
        bucket, self._taps = self._set_prefill(rows, self._catalog.prefill_buckets), None
        if layers := rows[0].taps:
            self._send_changes()
            self._state, taps = self._run[RESIDUALS](self.weights, self._state)
            self._taps = np.stack([taps[layer] for layer in layers], axis=1)
            return _Ready(None)
        return self._step(self._catalog.prefill_name(bucket), lambda _: None)

    def catch_up(self, rows: Sequence[PrefillRow]) -> _Transfer[None]:
        bucket = self._set_prefill(rows, self._catalog.catch_up_buckets)
        return self._step(self._catalog.catch_up_name(bucket), lambda _: None)

    def _set_prefill(self, rows: Sequence[PrefillRow], buckets: Sequence[int]) -> int:
        bucket = _bucket(buckets, len(rows))
        padding = [PrefillRow(self._control.padding_slot, 0, ())] * (bucket - len(rows))
        for index, row in enumerate([*rows, *padding]):
            snapshot = -1 if row.snapshot is None else self._control.snapshot_slot(row.snapshot)
            entries = [row.slot, row.start, len(row.tokens), snapshot, *_fill_page(row.tokens)]
            self._write("prefill", index, entries)
            if row.encoded or index in self._spliced:
                self._write("splices", index, slot_format.splice_entries(row))
                (self._spliced.add if row.encoded else self._spliced.discard)(index)
        return bucket

    def encode(self, patches: Patches, rows: Sequence[int]) -> _Transfer[None]:
        (count, values), state = patches.pixels.shape, self._state
        name = self._catalog.encode_name(_bucket(self._catalog.patch_buckets, count))
        *_, segment, tokens = self._catalog.serving[name].args
        pixels = self._stage(segment.pixels)
        places = np.full(tokens.shape, self._control.encoded_rows, np.int32)
        pixels[:count, :values], places[: len(rows)] = patches.pixels, rows
        segment = Segment._make((pixels, *np.array(patches[1:], np.int32)))
        encoded, done = self._run[name](self.weights, state.encoded, segment, places)
        self._state, self._encoding = state._replace(encoded=encoded), done
        return _Transfer(done, lambda _: None)

    def _stage(self, like: jax.ShapeDtypeStruct) -> np.ndarray:
        """Holds earlier pixels, which the tower ignores. New memory takes milliseconds to touch."""
        in_use = self._encoding is not None and not self._encoding.is_ready()
        if in_use or self._staged.size < like.size:
            self._staged = np.zeros(like.size, like.dtype)
        return self._staged[: like.size].reshape(like.shape)

    def offset_positions(self, slot: int, offset: int) -> None:
        self._write("offsets", slot, [offset])

    def load_snapshot(self, slot: int, snapshot: int) -> None:
        source = self._control.snapshot_slot(snapshot)
        self._update("slot", "copy slot", np.int32(source), np.int32(slot))

    def decode(self, slots: Sequence[int]) -> _Transfer[list[list[Token]]]:
        bucket, tops = self._set_rows(slots), [self._tops[slot] for slot in slots]
        return self._step(
            self._catalog.decode_name(bucket),
            lambda records: slot_format.read_steps(records, tops),
        )

    def burst(self, slot: int) -> Pending[list[list[Token]]]:
        self._set_rows([slot])
        tops = [self._tops[slot]] * self.limits.burst
        return self._burst(0, lambda records: [[*chain(*slot_format.read_steps(records, tops))]])

    def speculate(self, slots: Sequence[int], k: int, steps: int) -> Pending[list[list[Round]]]:
        bucket, tops = self._set_rows(slots), [self._tops[slot] for slot in slots] * steps

        def read(records: np.ndarray) -> list[list[Round]]:
            rounds = slot_format.read_rounds(records, k + 1, tops)
            return [[one] for one in rounds] if steps == 1 else [rounds]

        if steps > 1:
            return self._burst(k, read)
        return self._step(self._catalog.decode_name(bucket, k), read)

    def peek_drafts(self, slots: Sequence[int]) -> _Transfer[list[list[int]]]:
        bucket = self._set_rows(slots)
        count, k = len(slots), self._catalog.most_drafts[bucket]
        return self._step(self._catalog.peek_name(bucket), lambda out: out[:count, :k].tolist())

    def constrain(self, slot: int, answer: Masks | Free, drafts: Sequence[int]) -> None:
        entries = slot_format.constraint_entries(answer, self._prompt_lengths[slot])
        self._write("slots", slot, entries, Column.MASKS)
        if isinstance(answer, Masks):
            self._write("mask_drafts", slot, drafts)
            rows = np.zeros(self._catalog.setup.mask_shape, np.uint32)
            rows[: len(answer.rows)] = answer.rows
            masks = self._run["mask"](self._state.masks, np.int32(slot), rows)
            self._state = self._state._replace(masks=masks)

    def force(self, slot: int, first: int, tokens: Sequence[int]) -> None:
        self._write("slots", slot, [1], Column.FORCED)
        column = (self._prompt_lengths[slot] + first) % FORCED_WINDOW
        self._write("forced", slot, tokens[: FORCED_WINDOW - column], column)
        self._write("forced", slot, tokens[FORCED_WINDOW - column :])

    def score(self, row: int, targets: Sequence[int], top: int) -> _Transfer[list[Token]]:
        tops = [self._top(top)] * len(targets)
        records, _ = self._score(row, targets)
        return _Transfer(records, lambda records: slot_format.read_tokens(records, tops))

    def logits(self, row: int) -> _Ready[np.ndarray]:
        # Read now: the device has no room set aside for the logits of a whole prefill.
        logits = self._score(row, ())[1]
        if self._catalog.weights.split.ranks > 1:
            logits = self._run[WHOLE_LOGITS](logits)
        return _Ready(np.array(logits))

    def hidden(self, row: int) -> _Ready[np.ndarray]:
        if self._taps is not None:
            return _Ready(self._taps)
        rows = np.asarray(self._state.hidden)[row * PAGE_SIZE : (row + 1) * PAGE_SIZE]
        return _Ready(rows.astype(np.float32))

    def pool(self, row: int, weights: np.ndarray) -> _Transfer[np.ndarray]:
        return _Transfer(self._run["pool"](self._state.hidden, np.int32(row), weights), np.array)

    def save_pages(self, pages: Sequence[int]) -> list[Any]:
        # One at a time: the device has no room set aside for a second copy of a sequence.
        return [self._save("page", page) for page in pages]

    def restore_pages(self, pages: Sequence[int], saved: object) -> None:
        for page, values in zip(pages, cast(list[Any], saved), strict=True):
            self._restore("page", page, values)

    def save_state(self, slot: int) -> list[Any]:
        return self._save("slot", slot)

    def restore_state(self, slot: int, saved: object) -> None:
        self._restore("slot", slot, saved)

    def _save(self, unit: Unit, index: int) -> list[Any]:
        leaves = jax.tree.leaves(self._state.layers)
        if not (chosen := [leaves[i] for i in self._catalog.leaves_by[unit]]):
            return []
        return [downloaded(values) for values in self._run[f"read {unit}"](chosen, np.int32(index))]

    def _restore(self, unit: Unit, index: int, values: object) -> None:
        if values:
            types = self._catalog.serving[f"write {unit}"].args[2]
            arrays = list(map(uploaded, types, cast(list[Any], values)))
            jax.block_until_ready(self._update(unit, f"write {unit}", np.int32(index), arrays))

    def _update(self, unit: Unit, program: str, *args: object) -> list[jax.Array]:
        """Runs a program that takes and returns the layers' paged leaves, or the others."""
        leaves, structure = jax.tree.flatten(self._state.layers)
        chosen = self._catalog.leaves_by[unit]
        updated = self._run[program]([leaves[i] for i in chosen], *args)
        for i, leaf in zip(chosen, updated, strict=True):
            leaves[i] = leaf
        self._state = self._state._replace(layers=jax.tree.unflatten(structure, leaves))
        return cast(list[jax.Array], updated)

    def _set_rows(self, slots: Sequence[int]) -> int:
        bucket = _bucket(self._catalog.decode_buckets, len(slots))
        rows = [*slots] + [self._control.padding_slot] * (bucket - len(slots))
        if rows != self._decoding:
            self._write("decode", 0, rows)
            self._decoding = rows
        return bucket

    def _top(self, asked: int | None) -> int | None:
        return None if asked is None else min(asked, self.limits.vocab_size)

    def _score(self, row: int, targets: Sequence[int]) -> tuple[jax.Array, jax.Array]:
        ids = np.array(_fill_page(targets), np.int32)
        return self._run["score"](self.weights, self._state.hidden, np.int32(row), ids)

    def _write(self, table: Table, row: int, values: Iterable[int], column: int = 0) -> None:
        self._changes.update(enumerate(values, self._control.index(table, row, column)))

    def _step(self, name: str, convert: Callable[[np.ndarray], T]) -> _Transfer[T]:
        if self._changes:
            self._send_changes()
        self._state = self._run[name](self.weights, self._state)
        return _Transfer(self._run["copy records"](self._state.records), convert)

    def _burst(self, k: int, convert: Callable[[np.ndarray], T]) -> Pending[T]:
        """Another thread launches it, so that this one can pass on the last burst's tokens."""
        name = self._catalog.decode_name(1, k, self.limits.burst)
        if self._mailbox is None:
            return self._step(name, convert)
        serials = self._mailbox.expect()
        if self._changes:
            self._send_changes()
        program, copy, state = self._run[name], self._run["copy records"], self._state

        def launch() -> Launched:
            began = time.perf_counter()
            self._latest = program(self.weights, state)
            records = copy(self._latest.records)
            records.copy_to_host_async()
            return Launched(records, time.perf_counter() - began)

        try:
            self._launch = self._launcher.submit(launch)
        except RuntimeError:  # Once the main thread has returned, a pool takes no work.
            launched, self._launch = launch(), Future()
            self._launch.set_result(launched)
        return PostedBurst(self._launch, self._mailbox, serials, k + 1, convert)

    def _send_changes(self) -> None:
        changes = np.array([list(self._changes), list(self._changes.values())], np.int32)
        self._changes.clear()
        control = self._state.control
        for first in range(0, changes.shape[1], PATCH_SIZE):
            part = changes[:, first : first + PATCH_SIZE]
            patch = np.full((2, PATCH_SIZE), self._control.size, np.int32)
            patch[:, : part.shape[1]] = part
            control = self._run["patch"](control, patch)
        self._state = self._state._replace(control=control)


def _delete(tree: object) -> None:
    for array in jax.tree.leaves(tree):
        if not array.is_deleted():
            array.delete()


def _reserve_small_gaps(state: State) -> list[jax.Array]:
    """Leaves small gaps in the allocator, between the returned buffers.

    XLA allocates a step's scratch at every launch, and re-records the CUDA graph if it has moved,
    which costs more than the step. Uploads and results would move it; the allocator takes the
    best fit, so they now land in these gaps instead.
    """
    slots, fences = len(state.masks), []
    gap = np.zeros(max(_UPLOAD_BYTES, state.records.nbytes, state.masks.nbytes // slots), np.uint8)
    for device in local_ranks(state.control.sharding.mesh).values():
        blocks = [jax.device_put(gap, device) for _ in range(2 * (_GAPS + slots))]
        for block in jax.block_until_ready(blocks)[::2]:
            block.delete()
        fences += blocks[1::2]
    return fences


def _bucket(buckets: Sequence[int], rows: int) -> int:
    return next(size for size in buckets if size >= rows)


def _fill_page(tokens: Sequence[int]) -> list[int]:
    return [*tokens] + [0] * (PAGE_SIZE - len(tokens))

"""What a model and options come to on a device, whether or not they fit it."""

import dataclasses
import functools
from dataclasses import dataclass

from jaxinfer.engine.runner import PAGE_SIZE
from jaxinfer.errors import OptionError
from jaxinfer.layers.batch import Compute
from jaxinfer.layers.split import Split
from jaxinfer.options import Options
from jaxinfer.planning.activations import fp8_scheme
from jaxinfer.planning.device import Device
from jaxinfer.planning.drafting import draft_lengths
from jaxinfer.planning.kernels import Kernels, choose_kernels
from jaxinfer.planning.memory import Memory, memory_without_pool
from jaxinfer.planning.stored import StoredModel
from jaxinfer.planning.vision import encoded_rows
from jaxinfer.steps.forward import Setup
from jaxinfer.steps.state import Control
from jaxinfer.weights.layout import WeightLayout
from jaxinfer.weights.packing import FLOATS
from pallas_kernels import Target, choose_matmul
from pallas_kernels.matmul.fp8 import Scheme

_GIB = 2**30
# By default, the streams' recurrent state takes at most the first share of what weights and scratch
# leave, and snapshots take at most the second share of the rest.
_SLOT_SHARE, _SNAPSHOT_SHARE = 1 / 3, 1 / 8
# An unset max_batch grows only while the pool has this many tokens for each stream.
_STREAM_TOKENS = 1024
_PREFILL_SHARE = 1 / 24  # Of the free memory, that the scratch of larger prefills may take.


@dataclass(frozen=True)
class Defaults:
    max_batch: int
    second_bucket: int  # Decode buckets are 1, then doublings of this.
    prefill_buckets: tuple[int, ...]
    prefill_rows_beside_decode: int
    pool_bytes: int | None  # Unless one full context needs more. None: all that the budget leaves.
    headroom: float  # Of the budget, for the allocator's rounding and the compiler's trial runs.
    expands: bool  # Whether packed weights are expanded at load where that costs no page.
    round_rows: int  # A round of more tokens is bound by arithmetic, so drafts no longer come free.
    # A step that reads fewer weights may end before the host has launched the next: XLA spends
    # microseconds on each kernel and each argument, even to launch a recorded CUDA graph.
    short_step_bytes: int = 0
    # How often max_batch, and the largest prefill, may double where memory is plentiful.
    doublings: int = 0


_ACCELERATOR = Defaults(32, 8, (1, 2, 4, 8, 16), 8, None, 1 / 64, False, 64, 8 * _GIB, 2)
_CPU = Defaults(8, 4, (1, 2, 4), 1, _GIB, 0, True, 8)


@dataclass(frozen=True)
class Sizing:
    model: StoredModel
    options: Options
    device: Device
    defaults: Defaults
    kernels: Kernels
    weights: WeightLayout
    setup: Setup  # Its page tables are as wide as `full_context`.
    memory: Memory  # With the pool that serving would make, or the one asked for if it cannot.
    draft_lengths: tuple[int, ...]
    sweep: bool  # Whether every k is compiled, for the engine to be pinned to each in turn.

    @property
    def full_context(self) -> int:
        return self.options.max_context or self.model.config.context

    @property
    def prefill_buckets(self) -> tuple[int, ...]:
        *smaller, usual = self.defaults.prefill_buckets
        count = (self.setup.control.prefill_rows // usual).bit_length()
        return (*smaller, *(usual << i for i in range(count)))

    @property
    def context(self) -> int:
        """Only an unset max_context may shrink to fit the pool."""
        return self.options.max_context or min(self.full_context, self.memory.pages * PAGE_SIZE)

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be served, if it cannot."""
        memory, options = self.memory, self.options
        if memory.room < 1:
            least = dataclasses.replace(memory, pages=1)
            working = max(least.total - memory.weights, memory.loading)
            return (
                f"the model does not fit {self.device.kind}: {size(memory.weights)} of weights and "
                f"{size(working)} of working memory, against {size(memory.available)}"
            )
        if memory.slot and memory.slots >= memory.slot_limit:
            return f"recurrent state can be indexed for {memory.slot_limit - 1} streams at most"
        if not 1 <= memory.pages <= memory.room:
            return (
                f"kv_cache_bytes={options.kv_cache_bytes} must be between {memory.page} (one page) "
                f"and {memory.room * memory.page} (what fits beside the weights)"
            )
        if self.context > memory.pages * PAGE_SIZE:
            return (
                f"max_context={options.max_context} does not fit a KV pool of "
                f"{memory.pages * PAGE_SIZE} tokens ({size(memory.pages * memory.page)})"
            )
        return None


def size_up(model: StoredModel, options: Options, device: Device, sweep: bool = False) -> Sizing:
    """Allocates nothing, and needs no more of the device than its kind and size."""
    config = model.config
    if options.max_context and options.max_context > config.context:
        raise OptionError(
            f"max_context={options.max_context} is past the model's window of {config.context}"
        )
    defaults = _CPU if device.is_cpu else _ACCELERATOR
    kernels = choose_kernels(model, options, device)
    pages_per_slot = -(-(options.max_context or config.context) // PAGE_SIZE)
    slots = options.max_batch or defaults.max_batch
    compute = Compute(
        kernels.target, options.dtype, kv_dtype=_kv_format(model, options, device.split)
    )
    control = Control(slots, pages_per_slot, defaults.prefill_buckets[-1], ranks=device.split.ranks)
    if config.tower:
        control = dataclasses.replace(control, encoded_rows=encoded_rows(config.tower, control))
    lengths: tuple[int, ...] = ()
    if model.drafter:
        lengths = draft_lengths(model.drafter, options.k, sweep)
        round_rows = None if options.k or sweep else defaults.round_rows
        control = dataclasses.replace(control, most_drafts=max(lengths), round_rows=round_rows)
    setup = Setup(compute, control, model.vocab_size, device.split)

    layout = functools.partial(_layout, model, options.dtype, options.quant, kernels.target, device)
    scheme = fp8_scheme(model, options, layout(False, None))

    def holding(expanded: bool) -> Sizing:
        weights = layout(expanded, scheme)
        # XLA schedules the references' buffers itself, and has taken 3% more than the estimate.
        headroom = defaults.headroom * (3 if kernels.runs_references else 1)
        available = int(device.budget * (1 - headroom))
        fitted, memory = _grown(weights, setup, available, options, defaults)
        return Sizing(
            model, options, device, defaults, kernels, weights, fitted, memory, lengths, sweep
        )

    packed = holding(expanded=False)
    may_expand = defaults.expands and not (scheme or kernels.target.native)
    if may_expand and any(one.held not in FLOATS for one in packed.weights.packings):
        # A CPU would expand a packed weight at every step, so it is better done once.
        expanded = holding(expanded=True)
        if expanded.obstacle is None and expanded.memory.pages >= packed.memory.pages:
            return expanded
    return packed


@functools.lru_cache(maxsize=16)  # The search for remedies asks for the same few many times.
def _layout(
    model: StoredModel,
    dtype: str,
    quant: str | None,
    target: Target,
    device: Device,
    expanded: bool,
    scheme: Scheme | None,
) -> WeightLayout:
    return WeightLayout(
        dataclasses.replace(model.config, fp8_activations=scheme),
        model.encodings,
        dtype,
        quant,
        target,
        device.mesh(0),
        expanded,
        model.drafter,
        device.split,
    )


def _kv_format(model: StoredModel, options: Options, split: Split) -> str | None:
    """None stands for the dtype. A drafter keeps its keys and values in the same format."""
    wanted = options.kv_dtype or model.kv_dtype
    if wanted is None or wanted in FLOATS:
        return None
    reason = model.kv_format_error(wanted, split)
    if reason and options.kv_dtype:
        raise OptionError(f"kv_dtype={wanted!r} cannot serve this model: {reason}")
    if reason:
        return None  # Start-up says that the checkpoint's wish is not met.
    if reason := model.kv_format_error(wanted, split, drafter=True):
        raise OptionError(f"kv_dtype={wanted!r} cannot serve the drafter: {reason}")
    return wanted


def _grown(
    weights: WeightLayout, setup: Setup, available: int, options: Options, defaults: Defaults
) -> tuple[Setup, Memory]:
    """Larger prefills and more streams, as far as they take nothing that was asked for."""

    def doubled(name: str) -> tuple[Setup, Memory]:
        control = dataclasses.replace(setup.control, **{name: 2 * getattr(setup.control, name)})
        larger = dataclasses.replace(setup, control=control)
        return _share_out(weights, larger, available, options, defaults)

    setup, usual = _share_out(weights, setup, available, options, defaults)
    memory, context = usual, setup.control.pages_per_slot
    needed = max(context, (options.kv_cache_bytes or 0) // usual.page)
    if options.max_batch and options.max_context:  # So many streams of that length were asked for.
        needed = max(needed, min(usual.slots, usual.pages // context) * context)
    if not usual.slot:  # Otherwise that budget is the snapshots'.
        needed += (options.prefix_cache_bytes or 0) // usual.page
    is_sized = options.prefix_cache_bytes or options.kv_cache_bytes or options.max_context
    snapshots = usual.snapshots if is_sized else min(usual.snapshots, 2)

    def suffices(left: Memory) -> bool:
        return left.room >= needed and left.snapshots >= snapshots

    doublings = range(defaults.doublings if choose_matmul(weights.target).kernel else 0)
    for _ in doublings:
        larger, left = doubled("prefill_rows")
        cheap = left.scratch - usual.scratch <= _PREFILL_SHARE * usual.free
        useful = larger.control.prefill_rows <= left.pages
        if cheap and useful and left.slots == usual.slots and suffices(left):
            setup, memory = larger, left
    for _ in doublings if options.max_batch is None else ():
        larger, left = doubled("slots")
        each = min(context, _STREAM_TOKENS // PAGE_SIZE)
        if suffices(left) and left.pages >= left.slots * each:
            setup, memory = larger, left
    return setup, memory


def _share_out(
    weights: WeightLayout, setup: Setup, available: int, options: Options, defaults: Defaults
) -> tuple[Setup, Memory]:
    """Settles the slots, then the snapshots, and gives the pool what is left."""
    memory, control = memory_without_pool(weights, setup, available), setup.control
    crowded = memory.slot and memory.recurrent > _SLOT_SHARE * (memory.free + memory.recurrent)
    if crowded and options.max_batch is None and control.slots > 1:
        control = dataclasses.replace(control, slots=control.slots // 2)
        setup = dataclasses.replace(setup, control=control)
        return _share_out(weights, setup, available, options, defaults)
    memory = dataclasses.replace(memory, snapshots=_snapshots(memory, control, options, defaults))
    memory = dataclasses.replace(memory, pages=_pages(memory, control, options, defaults))
    control = dataclasses.replace(control, snapshots=memory.snapshots)
    return dataclasses.replace(setup, control=control), memory


def _snapshots(memory: Memory, control: Control, options: Options, defaults: Defaults) -> int:
    """They never take the room of a pool or a context that was asked for."""
    budget = options.prefix_cache_bytes
    if not (memory.slot and options.prefix_cache) or budget == 0:
        return 0
    if budget is not None and budget < memory.slot:
        raise OptionError(
            f"prefix_cache_bytes={budget} must be 0, or at least {memory.slot} for one snapshot "
            "of this model's recurrent state"
        )
    share = max(0, int(memory.free * _SNAPSHOT_SHARE))
    spare = memory.free - (options.kv_cache_bytes or control.pages_per_slot * memory.page)
    if not (options.kv_cache_bytes or options.max_context):
        spare = max(spare, share)
    if budget is None:
        # Two a stream, and never fewer than a system prompt and a turn need.
        share = min(share, defaults.pool_bytes or share)
        budget = min(max(share, 2 * memory.slot), max(2 * control.slots, 8) * memory.slot)
    fitting = min(budget, spare - memory.page) // memory.slot
    pages = _pages(memory, control, options, defaults)  # Each snapshot belongs to one.
    return max(0, min(fitting, pages, memory.slot_limit - control.slots - 1))


def _pages(memory: Memory, control: Control, options: Options, defaults: Defaults) -> int:
    if options.kv_cache_bytes is not None:
        return options.kv_cache_bytes // memory.page
    pages = control.slots * control.pages_per_slot
    if defaults.pool_bytes is not None:
        pages = min(pages, max(defaults.pool_bytes // memory.page, control.pages_per_slot))
    if not memory.slot:  # Otherwise that budget is the snapshots'.
        pages += (options.prefix_cache_bytes or 0) // memory.page
    return min(memory.room, pages)


def size(count: int) -> str:
    return f"{count / _GIB:.1f} GiB" if count >= _GIB else f"{count / 2**20:.1f} MiB"

"""From a model's config and the options: the shapes to compile and the memory they take."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from compile_cache import Program
from jaxinfer.engine.runner import PAGE_SIZE, Limits
from jaxinfer.errors import OptionError
from jaxinfer.layers.batch import Compute
from jaxinfer.models.config import ModelConfig
from jaxinfer.options import Options
from jaxinfer.runtime.device import Device, choose_backend, find_device
from jaxinfer.runtime.mesh import mesh_of_one
from jaxinfer.runtime.programs import Programs, state_type
from jaxinfer.runtime.state import Control
from jaxinfer.runtime.steps import Setup
from jaxinfer.runtime.weights import WeightLayout, tree_bytes

_GIB = 2**30
_MAX_POOL_ELEMENTS = 2**31 - 1  # The kernels index one layer's pool with 32 bits.


@dataclass(frozen=True)
class _Defaults:
    max_batch: int
    second_bucket: int  # Decode buckets are 1, then doublings of this.
    prefill_buckets: tuple[int, ...]
    prefill_rows_beside_decode: int
    pool_bytes: int | None  # Unless one full context needs more. None: all that the budget leaves.


_ACCELERATOR = _Defaults(32, 8, (1, 2, 4, 8, 16), 8, None)
_CPU = _Defaults(8, 4, (1, 2, 4), 1, _GIB)


@dataclass(frozen=True)
class Plan:
    limits: Limits
    catalog: Programs
    device: Device
    path: str  # Which kernels run, and why.

    def programs(self) -> list[Program]:
        return list(self.catalog.all.values())

    def summary(self) -> str:
        limits, weights = self.limits, self.catalog.weights
        context = f"context {limits.context:,}"
        if limits.context < weights.config.context:
            context += f" of the model's {weights.config.context:,}"
        held = f"{weights.format} weights"
        if weights.expand_to:
            held += f" expanded to {weights.expand_to} for speed,"
        return (
            f"{self.device.handle.device_kind}, {self.path}; {held} "
            f"{_size(tree_bytes(weights.leaves))}; KV pool {limits.pages * PAGE_SIZE:,} tokens "
            f"{_size(limits.pages * limits.page_bytes)}; {limits.slots} streams; {context}"
            f"{self.device.caveat and f'; {self.device.caveat}'}"
        )

    def info(self) -> dict[str, Any]:
        weights, compute = self.catalog.weights, self.catalog.setup.compute
        total = tree_bytes(weights.leaves)
        # A step reads only a few rows of an embedding table that is not also the head.
        table = weights.model(weights.leaves).embedding.weight.get_value()
        unread = 0 if weights.config.tied_embeddings else tree_bytes(table)
        return {
            "device": self.device.handle.device_kind,
            "kernels": compute.backend.value,
            "dtype": compute.dtype,
            "quant": None if weights.format == compute.dtype else weights.format,
            "weight_bytes": total,
            "step_weight_bytes": total - unread,
            "kv_bytes_per_token": self.limits.page_bytes // PAGE_SIZE,
            "versions": {name: metadata.version(name) for name in ("jax", "jaxlib", "flax")},
        }


def plan_runtime(config: ModelConfig, options: Options, vocab_size: int | None) -> Plan:
    """`vocab_size` is the tokenizer's, which may be below the model's. Allocates nothing."""
    if options.max_context and options.max_context > config.context:
        raise OptionError(
            f"max_context={options.max_context} is past the model's window of {config.context}"
        )
    device = find_device(options.memory_fraction)
    defaults = _CPU if device.is_cpu else _ACCELERATOR
    backend, path = choose_backend(device, options.kernels, options.dtype, config.head_dim)
    backend.prepare_process()
    mesh = mesh_of_one(device.handle)
    weights = WeightLayout(config, options.quant or options.dtype, backend, mesh)
    slots, context = options.max_batch or defaults.max_batch, options.max_context or config.context
    setup = Setup(
        Compute(backend, options.dtype),
        Control(slots, -(-context // PAGE_SIZE), defaults.prefill_buckets[-1]),
        min(vocab_size or config.vocab_size, config.vocab_size),
    )
    pages, page_bytes = _size_pool(weights, setup, options, device, defaults)
    if options.quant and device.is_cpu:
        # A CPU would expand a packed weight at every step. Do it once, if that costs no page.
        expanded = dataclasses.replace(weights, expand_to=options.dtype)
        with contextlib.suppress(OptionError):
            if _size_pool(expanded, setup, options, device, defaults)[0] == pages:
                weights = expanded
    if pages < setup.control.pages_per_slot:
        context = pages * PAGE_SIZE
        control = dataclasses.replace(setup.control, pages_per_slot=pages)
        setup = dataclasses.replace(setup, control=control)
    limits = Limits(
        slots=slots,
        context=context,
        pages=pages,
        page_bytes=page_bytes,
        prefill_rows=defaults.prefill_buckets[-1],
        prefill_rows_beside_decode=defaults.prefill_rows_beside_decode,
        vocab_size=setup.vocab_size,
    )
    doublings = (defaults.second_bucket << i for i in range(slots.bit_length()))
    buckets = tuple(sorted({1, slots, *(size for size in doublings if size < slots)}))
    state = state_type(weights, setup, pages)
    return Plan(
        limits, Programs(weights, setup, state, buckets, defaults.prefill_buckets), device, path
    )


def _size_pool(
    weights: WeightLayout, setup: Setup, options: Options, device: Device, defaults: _Defaults
) -> tuple[int, int]:
    """The pool's pages, and the bytes of one. Only an unset max_context may shrink to fit."""
    empty = state_type(weights, setup, pages=0)
    page_bytes, control = tree_bytes(empty.layers), setup.control
    weight_bytes = tree_bytes(weights.leaves)
    working = tree_bytes(empty) + scratch_bytes(weights, setup)
    room = (device.budget - weight_bytes - working) // page_bytes
    if room < 1:
        shrinks = weight_bytes > working and options.quant != "q4_0"
        remedy = "quant='q4_0'" if shrinks else "a smaller max_batch or max_context,"
        raise OptionError(
            f"the model does not fit {device.handle.device_kind}: {_size(weight_bytes)} of weights "
            f"and {_size(working)} of working memory, against {_size(device.budget)}; "
            f"try {remedy} or a larger memory_fraction"
        )
    room = min(room, _MAX_POOL_ELEMENTS // max(pool.size for pool in empty.layers) - 1)
    if options.kv_cache_bytes is not None:
        pages = options.kv_cache_bytes // page_bytes
        if not 1 <= pages <= room:
            raise OptionError(
                f"kv_cache_bytes={options.kv_cache_bytes} must be between {page_bytes} (one page) "
                f"and {room * page_bytes} (what fits beside the weights)"
            )
    else:
        pages = control.slots * control.pages_per_slot
        if defaults.pool_bytes is not None:
            pages = min(pages, max(defaults.pool_bytes // page_bytes, control.pages_per_slot))
        pages = min(room, pages + (options.prefix_cache_bytes or 0) // page_bytes)
    if options.max_context and pages < control.pages_per_slot:
        raise OptionError(
            f"max_context={options.max_context} does not fit a KV pool of {pages * PAGE_SIZE} "
            f"tokens ({_size(pages * page_bytes)}); lower it, or make room with kv_cache_bytes, "
            "quant or memory_fraction"
        )
    return pages, page_bytes


def scratch_bytes(weights: WeightLayout, setup: Setup) -> int:
    """An upper estimate of a step's temporary buffers, with slack for the allocator's gaps."""
    config, control = weights.config, setup.control
    tokens = max(control.prefill_rows * PAGE_SIZE, 8 * control.slots)
    activations = 4 * tokens * (3 * config.mlp_size + 8 * config.hidden_size)
    sampling = 4 * 12 * max(control.slots, PAGE_SIZE) * config.vocab_size
    scores = 4 * 2 * control.prefill_rows * PAGE_SIZE * config.vocab_size  # Two unread prefills'.
    # The largest matrix in float32: packing it leaves such a gap, and the portable path expands it.
    expanded = 4 * max(sum(map(math.prod, spec.shapes)) for spec in weights.specs)
    return activations + sampling + scores + expanded


def _size(count: int) -> str:
    return f"{count / _GIB:.1f} GiB" if count >= _GIB else f"{count / 2**20:.1f} MiB"

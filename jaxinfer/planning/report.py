"""A sizing in words, for start-up, and as JSON values, for `info()` and `jaxinfer plan`."""

import functools
import math
from importlib import metadata
from typing import Any

from jaxinfer.checkpoints.checkpoint import EMBEDDING
from jaxinfer.engine.runner import PAGE_SIZE
from jaxinfer.models.drafter_config import kind_of
from jaxinfer.planning import activations
from jaxinfer.planning.remedies import find_remedies, refusal
from jaxinfer.planning.sizing import Sizing, size
from jaxinfer.weights.layout import WeightLayout, tree_bytes
from jaxinfer.weights.packing import FLOATS


def summary(sizing: Sizing) -> str:
    weights, memory, window = sizing.weights, sizing.memory, sizing.model.config.context
    shape = sizing.device.shape
    held = f"{' + '.join(weights.format_bytes)} weights"
    if weights.expanded:
        held += f" expanded to {weights.dtype} for speed,"
    context = f"context {sizing.context:,}"
    if sizing.context < window:
        context += f" of the model's {window:,}"
    state = "sliding windows" if sizing.model.config.window else "recurrent state"
    recurrent = f"{state} {size(memory.slot)} a stream, with {memory.snapshots} snapshots"
    parts = (
        f"{sizing.device.kind}, {sizing.kernels}",
        f"mesh {shape} (sizes are a device's, and streams a replica's)"
        if shape.devices > 1
        else "",
        f"{held} {size(memory.weights - _drafter_bytes(weights) - _tower_bytes(weights))}",
        f"vision tower {size(_tower_bytes(weights))}" if weights.config.tower else "",
        f"KV pool {memory.pages * PAGE_SIZE:,} tokens of {_kv_dtype(sizing)} "
        f"{size(memory.pages * memory.page)}",
        f"{sizing.setup.control.slots} streams",
        recurrent if memory.slot else "",
        context,
        _drafting(sizing),
        sizing.device.caveat,
    )
    return "; ".join(filter(None, parts))


def notes(sizing: Sizing) -> list[str]:
    """What a user would not guess from the options and the file, a line each."""
    lines = (
        _exactness_note(sizing),
        _expansion_note(sizing),
        _requantising_note(sizing),
        _activations_note(sizing),
        _kv_note(sizing),
        _cache_note(sizing),
        _sharing_note(sizing),
    )
    return [line for line in lines if line]


def info(sizing: Sizing) -> dict[str, Any]:
    weights, total = sizing.weights, sizing.memory.weights
    (table, unchosen), tower = _unread_bytes(weights), _tower_bytes(weights)
    return {
        "device": sizing.device.kind,
        "mesh": str(shape) if (shape := sizing.device.shape).devices > 1 else None,
        "kernels": sizing.kernels.name,
        "dtype": weights.dtype,
        "quant": "+".join(name for name in weights.format_bytes if name not in FLOATS) or None,
        "kv_dtype": _kv_dtype(sizing),
        "activations": "fp8" if weights.config.fp8_activations else weights.dtype,
        "formats": weights.format_bytes,
        "expanded": weights.expanded,
        "weight_bytes": total,
        "step_weight_bytes": total - _drafter_bytes(weights) - tower - table - unchosen,
        "spec": kind_of(weights.drafter) if weights.drafter else "off",
        "draft_lengths": list(sizing.draft_lengths),
        "drafter_bytes": _drafter_bytes(weights),
        "tower_bytes": tower,
        "unchosen_expert_bytes": unchosen,
        "recurrent_bytes_per_stream": sizing.memory.slot,
        "sliding_window": sizing.model.config.window,
        "kv_bytes_per_token": sizing.memory.page // PAGE_SIZE,
        "versions": {name: metadata.version(name) for name in ("jax", "jaxlib", "flax")},
    }


def estimate(sizing: Sizing) -> dict[str, Any]:
    """What `jaxinfer plan` reports."""
    memory, stream_pages = sizing.memory, sizing.setup.control.pages_per_slot
    remedies = find_remedies(sizing) if sizing.obstacle else []
    about, bandwidth = info(sizing), sizing.device.bandwidth
    return {
        **about,
        "fits": sizing.obstacle is None,
        "path": str(sizing.kernels),
        "available_bytes": memory.available,
        "kv_bytes": memory.kv,
        "recurrent_bytes": memory.recurrent,
        "snapshot_bytes": memory.snapshot_bytes,
        "snapshots": memory.snapshots,
        "scratch_bytes": memory.scratch,
        "loading_bytes": memory.loading,
        "total_bytes": memory.total,
        "max_batch": sizing.setup.control.slots,
        "max_context": sizing.context,
        "full_context": sizing.full_context,
        "kv_tokens": memory.pages * PAGE_SIZE,
        "max_kv_tokens": memory.room * PAGE_SIZE,
        "full_length_streams": memory.room // stream_pages,
        "bandwidth_bytes_s": bandwidth or None,
        "limit_tok_s": bandwidth / about["step_weight_bytes"] if bandwidth else None,
        "notes": [*notes(sizing), *filter(None, [sizing.device.caveat])],
        "error": sizing.obstacle and refusal(sizing, remedies),
        "remedies": [remedy.changes for remedy in remedies],
    }


@functools.lru_cache(maxsize=4)
def _unread_bytes(weights: WeightLayout) -> tuple[int, int]:
    """What one stream's step leaves: an embedding table that is not the head, and other experts."""
    config, table, unchosen = weights.config, 0, 0
    for run in weights.text_runs:
        size, name = tree_bytes(weights.types[run]), run.names[0]
        if moe := config.mixture_of(name):
            unchosen += size // moe.experts * (moe.experts - moe.chosen)
        elif name == EMBEDDING and not config.tied_embeddings:
            table += size
    return table, unchosen


def _activations_note(sizing: Sizing) -> str | None:
    if activations.cuts_experts(sizing.weights):
        return (
            "prefill uses FP8 activations, except for experts: the mesh cuts their scales' blocks"
        )
    if sizing.options.activations != "auto" or not sizing.model.fp8_activations:
        return None
    if sizing.weights.config.fp8_activations:
        return "the checkpoint is made for FP8 activations, so prefill uses them; see activations"
    reason = activations.obstacle(sizing.model, sizing.weights)
    on_kernels = reason and not sizing.kernels.portable_because
    return f"activations stay in {sizing.weights.dtype}, since {reason}" if on_kernels else None


def _drafter_bytes(weights: WeightLayout) -> int:
    return tree_bytes([weights.types[piece] for piece in weights.drafter_pieces])


def _tower_bytes(weights: WeightLayout) -> int:
    return tree_bytes([weights.types[piece] for piece in weights.tower_pieces])


def _drafting(sizing: Sizing) -> str:
    if (drafter := sizing.weights.drafter) is None:
        return ""
    held, lengths = _drafter_bytes(sizing.weights), ", ".join(map(str, sizing.draft_lengths))
    choice = f"k={lengths}" if sizing.options.k else f"k from 0, {lengths}"
    return f"drafting by {kind_of(drafter)}{f' ({size(held)})' if held else ''}, {choice}"


def _kv_dtype(sizing: Sizing) -> str:
    return sizing.setup.compute.kv_dtype or sizing.setup.compute.dtype


def _exactness_note(sizing: Sizing) -> str | None:
    if sizing.device.target.platform != "gpu" or sizing.kernels.name == "pallas":
        return None
    return (
        "exactness is not promised, because some ops run without their kernels on a GPU: "
        "a request's tokens may depend on the other requests and on drafting"
    )


def _expansion_note(sizing: Sizing) -> str | None:
    unpacked, weights = sizing.model.unpacked, sizing.weights
    if not unpacked:
        return None
    held = sum(
        tree_bytes(weights.types[run]) * math.prod(source.shape) // math.prod(run.packing.shape)
        for run in weights.runs
        for name, source in zip(run.names, run.packing.sources, strict=True)
        if name in unpacked
    )
    kinds = ", ".join(sorted({kind for kind, _ in unpacked.values()}))
    stored = sum(count for _, count in unpacked.values())
    return (
        f"{kinds} tensors have no packed form and are expanded as they load: they take "
        f"{held:,} bytes on the device, against {stored:,} in the file"
    )


def _requantising_note(sizing: Sizing) -> str | None:
    quant, model = sizing.options.quant, sizing.model
    changed = {
        source.encoding
        for run in sizing.weights.text_runs
        for source in run.packing.sources
        if source.encoding not in (*FLOATS, source.format)
    }
    kinds = sorted(changed | {kind for kind, _ in model.unpacked.values()})
    if not (quant and kinds):
        return None
    return f"{', '.join(kinds)} tensors are quantised a second time, to {quant}, which adds error"


def _cache_note(sizing: Sizing) -> str | None:
    memory, options = sizing.memory, sizing.options
    wanted = memory.slot and options.prefix_cache and options.prefix_cache_bytes != 0
    if not wanted or memory.snapshots or sizing.obstacle:
        return None
    return f"the prefix cache is off: no room is left for a snapshot of {size(memory.slot)}"


def _sharing_note(sizing: Sizing) -> str | None:
    device = sizing.device
    if not device.integrated:
        return None
    rest = size(round(device.budget / device.share) - device.budget)
    return (
        f"the GPU shares the host's memory: it takes {size(device.budget)} and leaves {rest} for "
        "this process and the system; a lower memory_fraction leaves more"
    )


def _kv_note(sizing: Sizing) -> str | None:
    asked, dtype = sizing.model.kv_dtype, sizing.options.dtype
    if asked is None or sizing.options.kv_dtype is not None:
        return None
    if reason := sizing.model.kv_format_error(asked, sizing.device.split):
        return f"the KV pool is {dtype}, though the checkpoint asks for {asked}: {reason}"
    return (
        f"the KV pool is {asked} because the checkpoint asks for it; kv_dtype={dtype!r} overrides"
    )

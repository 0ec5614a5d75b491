"""Tests a model's kernels at its first start on a kind of GPU that they have never run on.

Outcomes are kept in the compile cache, for this card, these versions and these kernels.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

import pallas_kernels
from compile_cache import CompileCache, Program
from jaxinfer.errors import OptionError
from jaxinfer.layers.shapes import AttentionShape, LatentShape, MoeShape
from jaxinfer.planning.device import Card, Device
from jaxinfer.planning.sizing import Sizing
from jaxinfer.weights.packing import Packing
from pallas_kernels import Target
from pallas_kernels.check import Outcome, check, check_here, samples
from pallas_kernels.formats.encodings import ENCODINGS
from pallas_kernels.formats.layouts import GRIDS
from pallas_kernels.matmul import fp8

TESTED_CARDS = ("NVIDIA H100 80GB HBM3", "NVIDIA H200")
_ASSEMBLERS = ("nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12")
_DRIVER = Path("/proc/driver/nvidia/version")
_FOR_CHECKING = 3 << 30  # Bytes, for one of those processes and for the driver.
_NOTE = "outcomes of the kernel check"


def failed_ops(sizing: Sizing, open_cache: Callable[[], CompileCache]) -> tuple[str, ...]:
    """The ops that must run their references. It checks the samples that have no outcome yet."""
    target, is_here = sizing.kernels.target, not isinstance(sizing.device.handle, Card)
    if not (is_here and target.has_kernels) or target.kind in TESTED_CARDS:
        return ()
    needed = {sample.name: sample for sample in _samples_for(sizing)}
    outcomes = _recall(target, cache := open_cache())
    if missing := [name for name in needed if name not in outcomes]:
        print(f"Checking the kernels on {target.kind}, once", file=sys.stderr, flush=True)
        for outcome in run_and_record(missing, target, cache):
            outcomes[outcome.sample] = outcome
            if not outcome.passed:
                print(f"{outcome.sample} failed: {outcome}", file=sys.stderr, flush=True)
    failed = (sample for name, sample in needed.items() if not outcomes[name].passed)
    return tuple(sorted({op for sample in failed for op in sample.ops}))


def may_take_pool(device: Device, open_cache: Callable[[], CompileCache]) -> bool:
    """Whether JAX may take its memory before `failed_ops` runs, whose processes need some too."""
    if device.target.kind in TESTED_CARDS:
        return True
    outside = device.budget * (1 / device.share - 1)
    return outside >= _FOR_CHECKING and bool(_recall(device.target, open_cache()))


def run_and_record(names: Sequence[str], target: Target, cache: CompileCache) -> list[Outcome]:
    """A failure that says nothing of a kernel, such as a full GPU, is an error and no outcome."""
    outcomes = {outcome.sample: outcome for outcome in check(names, target)}
    crowded = [name for name, outcome in outcomes.items() if _lacked_memory(outcome)]
    outcomes |= {outcome.sample: outcome for outcome in check(crowded, target, processes=1)}
    if any(map(_lacked_memory, outcomes.values())):
        raise OptionError(f"checking the kernels needs 1 GiB of free memory on {target.kind}")
    outcomes |= {name: check_here(name, target) for name, one in outcomes.items() if not one.tried}
    tried = {name: outcome for name, outcome in outcomes.items() if outcome.tried}
    cache.remember(_NOTE, [_subject(target)], list((_recall(target, cache) | tried).values()))
    if fault := next((outcome for outcome in outcomes.values() if not outcome.tried), None):
        raise OptionError(f"the check of {fault.sample!r} could not run on {target.kind}: {fault}")
    return list(outcomes.values())


def assemblers() -> dict[str, str]:
    """The versions of the installed packages that hold ptxas."""
    found = (one for name in _ASSEMBLERS for one in metadata.distributions(name=name))
    return {one.name: one.version for one in found}


def _lacked_memory(outcome: Outcome) -> bool:
    words = (outcome.crash or "").lower().replace("_", " ")
    return "out of memory" in words or "resource exhausted" in words


def _recall(target: Target, cache: CompileCache) -> dict[str, Outcome]:
    return {row[0]: Outcome(*row) for row in cache.recall(_NOTE, [_subject(target)]) or ()}


def _subject(target: Target) -> Program:
    """It is never compiled. Its key covers all that an outcome depends on."""
    unmarked, sources = dataclasses.replace(target, failed=()), Path(pallas_kernels.__file__).parent
    driver = _DRIVER.read_text() if _DRIVER.exists() else ""
    return Program("kernel check", lambda: None, (), (unmarked, assemblers(), driver), (sources,))


def _format(packing: Packing) -> str:
    return ENCODINGS[packing.held].layout if packing.held in ENCODINGS else "bfloat16"


def _samples_for(sizing: Sizing) -> Iterator[samples.Sample]:
    """Those in the model's formats and head sizes, and its drafter's."""
    weights, target, kv_dtype = sizing.weights, sizing.kernels.target, sizing.setup.compute.kv_dtype
    formats = dict.fromkeys(_format(packing) for packing in weights.packings)
    grouped = dict.fromkeys(_format(packing) for packing in weights.packings if packing.experts)
    mixers = [mixer for mixer in weights.outline.mixers if hasattr(mixer, "choices")]
    shapes = {m.shape: None for m in mixers if any(one.kernel for one in m.choices(target))}
    routed = {b.mlp.scoring: None for b in weights.config.blocks if isinstance(b.mlp, MoeShape)}
    yield from (samples.norm(), samples.sampling(), samples.logprobs(), samples.posting())
    yield from map(samples.routing, routed)
    if routed:
        yield from (samples.shared_expert(), samples.mixing_norm())
    if any(isinstance(b.mlp, MoeShape) and not b.mlp.gated for b in weights.config.blocks):
        yield samples.latent_experts()
    if len(GRIDS.keys() & formats) > 1:
        yield samples.two_grids()
    tower = weights.config.tower
    if tower and pallas_kernels.choose_segment_attention(target, tower.head_dim).kernel:
        yield samples.segment_attention(tower.head_dim)
    if target.is_hopper:  # It has kernels of its own for large batches.
        yield samples.many_rows("q4_k", True)
        if weights.config.fp8_activations:
            yield from (samples.fp8_rows(format) for format in formats if format in fp8.FORMATS)
            yield from (samples.experts(one, True, True) for one in grouped if one in fp8.FORMATS)
        for shape in shapes:
            if isinstance(shape, AttentionShape) and not shape.window:
                yield samples.many_sequences(shape.head_dim, kv_dtype, shape.sinks)
            elif isinstance(shape, LatentShape):
                yield samples.latent_attention(kv_dtype, False, samples.MANY)
    for prefill in (False, True):
        for format in formats:
            yield from (samples.product(format, prefill, gated) for gated in (False, True))
        yield from (samples.experts(format, prefill) for format in grouped)
        yield samples.stacked(prefill)
        if any(block.mlp and not block.mlp.gated for block in weights.config.blocks):
            yield samples.squared(prefill)
        for shape in shapes:
            if isinstance(shape, AttentionShape):
                yield samples.attention(shape.head_dim, kv_dtype, prefill)
                if shape.window or shape.sinks:
                    yield samples.attention(shape.head_dim, None, prefill, windowed=True)
            elif isinstance(shape, LatentShape):
                yield samples.latent_attention(kv_dtype, prefill)
            else:
                yield samples.recurrence(shape.delta, prefill, bool(shape.widened))

"""Where one stream's step goes, kernel by kernel, against its weights' bytes over the bandwidth."""

import itertools
import re
import statistics
from collections import defaultdict
from typing import Any

from jaxinfer.layers.shapes import MoeShape
from jaxinfer.runtime.profiling import gpu_kernels
from jaxinfer.service import Service
from jaxinfer.weights.layout import WeightLayout, tree_bytes
from pallas_kernels.arrays import round_up
from pallas_kernels.weights import ALIGN
from serve.cli.measure import Workload

_TOKENS = 18


def step_profile(service: Service, workload: Workload, bandwidth: float) -> list[dict[str, Any]]:
    """Costliest first. Empty where the device is no GPU. A kernel's time runs from the end of
    the one before.
    """
    kernels = gpu_kernels(lambda: workload.run(1, 1, _TOKENS))
    layout = service.runner.plan.catalog.weights
    head = f"matmul_{round_up(layout.config.vocab_size, ALIGN)}x"
    heads = [i for i, (*_, name) in enumerate(kernels) if name.startswith(head)]
    if len(heads) < 3:
        return []
    steps, times, sizes = len(heads) - 2, defaultdict(list), _bytes_read(layout)
    for (_, start, _), (_, end, name) in itertools.pairwise(kernels[heads[1] - 1 : heads[-1]]):
        times[re.sub(r"_mosaic_gpu_kernel.*|(?<=fusion)[_.]\d+$", "", name)].append(end - start)
    rows = [
        {
            "kernel": name,
            "calls": len(each) / steps,
            "us_a_call": statistics.mean(each) / 1e3,
            "us_a_step": sum(each) / steps / 1e3,
            "least_us_a_call": 1e6 * sizes[name] / bandwidth if name in sizes else None,
        }
        for name, each in times.items()
    ]
    return sorted(rows, key=lambda row: -row["us_a_step"])


def _bytes_read(layout: WeightLayout) -> dict[str, float]:
    """By a matmul kernel's name: the mean over the weights of its shape."""
    chosen = [block.mlp.chosen for block in layout.config.blocks if isinstance(block.mlp, MoeShape)]
    found = defaultdict(list)
    for spec, runs in layout.pieces.items():
        if spec.is_matrix and spec.name != "model.embed_tokens.weight":
            shapes = [layout.types[run].shape for run in runs]
            outputs, inputs = sum(round_up(n, ALIGN) for n, _ in shapes), shapes[0][1]
            size = tree_bytes([layout.types[run] for run in runs])
            size *= statistics.mean(chosen) / spec.experts if spec.experts and chosen else 1
            prefix = "experts_" if spec.experts else ""
            for kind, count in (("matmul", 1), ("squared", 1), ("gated", 2)):
                found[f"{prefix}{kind}_{outputs}x{round_up(inputs, ALIGN)}"].append(count * size)
    return {name: statistics.mean(sizes) for name, sizes in found.items()}

"""Whether prefill multiplies FP8 weights by FP8 activations, and with which scales."""

from jaxinfer.errors import OptionError
from jaxinfer.layers.partition import Partition
from jaxinfer.layers.spec import WeightSpec
from jaxinfer.options import Options
from jaxinfer.planning.stored import StoredModel
from jaxinfer.weights.layout import Run, WeightLayout
from pallas_kernels import choose_matmul
from pallas_kernels.matmul import fp8


def fp8_scheme(model: StoredModel, options: Options, weights: WeightLayout) -> fp8.Scheme | None:
    """By default, only where the checkpoint declares it and the tensor cores gain from it."""
    target, declared = weights.target, model.fp8_activations
    if options.activations == "auto":
        wanted = declared and target.is_hopper and choose_matmul(target).kernel
        return declared if wanted and not obstacle(model, weights) else None
    if options.activations != "fp8":
        return None
    if reason := obstacle(model, weights):
        raise OptionError(f"activations='fp8' cannot run: {reason}")
    return declared or "token"


def obstacle(model: StoredModel, weights: WeightLayout) -> str | None:
    if choose_matmul(weights.target).kernel and not weights.target.is_hopper:
        return "the kernels multiply in FP8 only on Hopper GPUs"
    own = set(weights.text_runs)
    found = [
        (spec, run.packing.held)
        for spec, runs in weights.pieces.items()
        for run in runs
        if isinstance(run, Run) and run in own
        if spec.name.startswith("model.layers.") and run.packing.held in fp8.FORMATS
    ]
    if not found:
        return "no layer has FP8 weights"
    blocked = [spec for spec, format in found if format == "fp8_block"]
    if blocked and model.fp8_activations != "block":
        return "the checkpoint does not declare FP8 activations with blocks of 128 inputs"
    for spec in blocked:
        if not _keeps_blocks(spec):
            return f"{spec.name} is cut inside a block of scales"
    return None


def _keeps_blocks(spec: WeightSpec) -> bool:
    def is_aligned(part: Partition | None, unit: int) -> bool:
        return part is None or part.ranks == 1 or part.is_aligned(unit)

    rows, columns = fp8.BLOCK
    whole_rows = all(outputs // (spec.experts or 1) % rows == 0 for outputs, _ in spec.shapes)
    shards = [is_aligned(spec.columns, columns), *(is_aligned(part, rows) for part in spec.rows)]
    return whole_rows and all(shards)

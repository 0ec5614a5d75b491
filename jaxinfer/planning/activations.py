"""Whether prefill multiplies FP8 weights by FP8 activations, and with which scales."""

from jaxinfer.errors import OptionError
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
    found = _fp8_matrices(weights)
    blocked = [spec for spec, format in found if format == "fp8_block"]
    if not found:
        return "no layer has FP8 weights"
    if blocked and model.fp8_activations != "block":
        return "the checkpoint does not declare FP8 activations with blocks of 128 inputs"
    has_dense = any(not spec.experts for spec, _ in found)
    for spec in blocked:
        if not (spec.keeps_blocks(*fp8.BLOCK) or (spec.experts and has_dense)):
            return f"{spec.name} is cut inside a block of scales"
    return None


def cuts_experts(weights: WeightLayout) -> bool:
    """Whether a mesh cuts their blocks of scales, so that they alone keep 16-bit activations."""
    experts = [spec for spec, _ in _fp8_matrices(weights) if spec.experts]
    whole = all(spec.keeps_blocks(*fp8.BLOCK) for spec in experts)
    return weights.config.fp8_activations == "block" and not whole


def _fp8_matrices(weights: WeightLayout) -> list[tuple[WeightSpec, str]]:
    """With their formats. Latent attention's matrices for each head never multiply in FP8."""
    own = set(weights.text_runs)
    return [
        (spec, run.packing.held)
        for spec, runs in weights.pieces.items()
        for run in runs
        if isinstance(run, Run) and run in own and run.packing.held in fp8.FORMATS
        if spec.name.startswith("model.layers.") and (".experts." in spec.name or not spec.experts)
    ]

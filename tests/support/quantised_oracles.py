"""Quantises a model with ModelOpt and compressed-tensors, and has each dequantise its own files.

    python -m tests.support.quantised_oracles MODEL OUT

Each folder under OUT is a checkpoint, with its package's values in `oracle.npz`. This is a program
because both packages patch torch and transformers, which other tests use as oracles.
"""

import copy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

CALIBRATION = torch.arange(32)[None]


def modelopt_configs() -> dict[str, dict]:
    import modelopt.torch.quantization as mtq

    def adding(config, *rules):
        return {**config, "quant_cfg": [*config["quant_cfg"], *rules]}

    def ggml(pattern, name, size):
        settings = {"num_bits": name, "block_sizes": {-1: size}, "backend": "ggml"}
        return {"quantizer_name": f"*{pattern}.weight_quantizer", "cfg": settings}

    return {
        "modelopt_fp8": adding(mtq.FP8_DEFAULT_CFG, *mtq.FP8_KV_CFG["quant_cfg"]),
        "modelopt_fp8_channel": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        "modelopt_fp8_block": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
        "modelopt_nvfp4": mtq.NVFP4_DEFAULT_CFG,
        "modelopt_mixed": adding(
            mtq.W4A16_NVFP4_CFG,
            ggml("self_attn.*", "q8_0", 32),
            ggml("lm_head", "q8_0", 32),
            ggml("0.self_attn.o_proj", "iq2_xxs", 256),
        ),
    }


def export_modelopt(source: Path, folder: Path, config: dict) -> dict[str, torch.Tensor]:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, copy.deepcopy(config), lambda model: model(CALIBRATION))
    export_hf_checkpoint(model, export_dir=folder)
    return {name: _modelopt_values(module) for name, module in _quantised_modules(folder).items()}


def _modelopt_values(module: dict[str, torch.Tensor]) -> torch.Tensor:
    from modelopt.torch.quantization.ggml import iq2_xxs, q8_0
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    codes, scale = module["weight"], module.get("weight_scale")
    rows, width = codes.shape[:2]
    if codes.ndim == 3:
        size, decode = {34: (32, q8_0.dequantize_q8_0), 66: (256, iq2_xxs.dequantize_iq2_xxs)}[
            codes.shape[2]
        ]
        return decode(codes, torch.tensor([rows, width * size]), dtype=torch.float32)
    if codes.dtype == torch.uint8:
        return NVFP4QTensor((rows, 2 * width), torch.float32, codes).dequantize(
            scale=scale, double_scale=module["weight_scale_2"], block_sizes={-1: 16}
        )
    tensor = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.ndim == 4:
        return tensor.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scale.reshape(-1, 1))


def export_compressed(source: Path, folder: Path, preset: str) -> dict[str, torch.Tensor]:
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    cache = quantization.QuantizationArgs(num_bits=8, type="float") if preset == "FP8" else None
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, kv_cache_scheme=cache, ignore=["lm_head"]
    )
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith(("input_scale", "input_global_scale", "k_scale", "v_scale")):
            parameter.data.uniform_(0.01, 0.03)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    values = {}
    for name, module in _quantised_modules(folder).items():
        if (codes := module.get("weight")) is None:
            rows, width = module["weight_packed"].shape
            codes = unpack_fp4_from_uint8(module["weight_packed"], rows, 2 * width, torch.float32)
        values[name] = quantization.dequantize(
            codes,
            module["weight_scale"].float(),
            args=scheme.weights,
            global_scale=module.get("weight_global_scale"),
            dtype=torch.float32,
        )
    return values


def export_integers(source: Path, folder: Path, preset: str) -> dict[str, torch.Tensor]:
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    if preset == "W8A16_ASYM":  # The package has no such preset.
        weights = quantization.QuantizationArgs(num_bits=8, group_size=128, symmetric=False)
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    else:
        scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    modules = {name: m for name, m in model.named_modules() if hasattr(m, "weight_scale")}
    for module in modules.values():
        groups = module.weight.data.reshape(*module.weight_scale.shape, -1)
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        module.weight_scale.data.copy_(scale)
        module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    def values(module):
        stored = module.state_dict() | {"weight_scale": module.weight_scale.data.float()}
        return PackedQuantizationCompressor.decompress(stored, scheme)["weight"]

    return {f"{name}.weight": values(module) for name, module in modules.items()}


def _calibrate(module: torch.nn.Module, settings) -> None:
    """Finds each scale from its weights' largest magnitude, as llm-compressor's observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, whole = module.weight.data.float(), None
    if hasattr(module, "weight_global_scale"):
        whole = generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.data.copy_(whole)
    n, k = (*module.weight_scale.shape, 1)[:2]
    peaks = weight.abs().reshape(n, len(weight) // n, k, -1).amax((1, 3))
    scale, _ = calculate_qparams(-peaks, peaks, settings, whole)
    module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))


def _quantised_modules(folder: Path) -> dict[str, dict[str, torch.Tensor]]:
    """By the name of each one's weight."""
    modules = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, leaf = name.rpartition(".")
        modules.setdefault(f"{module}.weight", {})[leaf] = tensor
    return {n: m for n, m in modules.items() if any(t.element_size() == 1 for t in m.values())}


def main(source: Path, out: Path) -> None:
    def keep(folder, values):
        np.savez(folder / "oracle.npz", **{name: v.numpy() for name, v in values.items()})

    torch.manual_seed(0)
    for preset in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4"):
        folder = out / f"compressed_{preset.lower()}"
        keep(folder, export_compressed(source, folder, preset))
    for preset in ("W4A16", "W4A16_ASYM", "W8A16", "W8A16_ASYM"):
        folder = out / f"compressed_{preset.lower()}"
        keep(folder, export_integers(source, folder, preset))
    for name, config in modelopt_configs().items():
        keep(out / name, export_modelopt(source, out / name, config))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))


def quantise_inputs(model: torch.nn.Module, preset: str, dense: bool = True) -> torch.nn.Module:
    """Makes the layers round their inputs as this preset of compressed-tensors does."""
    from compressed_tensors import quantization
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    settings = quantization.preset_name_to_scheme(preset, ["Linear"]).input_activations

    def rounded(module, arguments):
        (x,) = arguments
        # It takes only whole groups, and zeros change no scale.
        whole = torch.nn.functional.pad(x, (0, -x.shape[-1] % (settings.group_size or 1)))
        scale, zero = compute_dynamic_scales_and_zp(whole, settings, module)
        return fake_quantize(whole, scale, zero, settings)[..., : x.shape[-1]]

    def linear(x, weight, plain=torch.nn.functional.linear):
        return plain(rounded(model, (x,)), weight)

    for name, module in model.model.layers.named_modules():
        if dense and isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(rounded)
        elif name.endswith(".experts"):  # Their eager form multiplies by slices of one parameter.
            module.forward = mock.patch("torch.nn.functional.linear", linear)(module.forward)
    return model

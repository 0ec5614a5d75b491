"""Files that other packages wrote, decoded by us and by those packages."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jaxinfer.checkpoints import open_checkpoint
from pallas_kernels import decode, encoded_types
from tests.support.checkpoints import write_tiny
from tests.support.gguf_files import EXPANDED, HEADS, KV_HEADS, PACKED, dequantised, write_gguf

SHAPE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 8}
SHAPE |= {"num_key_value_heads": 4, "dtype": "bfloat16", "tokenizer": False}
DECODE = jax.jit(decode, static_argnums=(0, 2))


def decoded(checkpoint, name):
    """What the device gets. The host's own decoding must give the same."""
    encoding, shape = checkpoint.encoding(name), checkpoint.tensors[name].shape
    arrays = checkpoint.read_encoded(name)
    types = [(kind.shape, kind.dtype) for kind in encoded_types(encoding, shape)]
    assert [(array.shape, array.dtype) for array in arrays] == types
    values = np.asarray(DECODE(encoding, arrays, shape))
    np.testing.assert_array_equal(values, checkpoint.read(name))
    return values


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    source = write_tiny(root / "source", "qwen3", **SHAPE)
    command = [sys.executable, "-m", "tests.support.quantised_oracles", source, root]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[4])
    return root


# NVFP4 is (code x block scale) x global scale here, which rounds once. ModelOpt multiplies the two
# scales first, which rounds twice. compressed-tensors divides by a scale whose reciprocal we round.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("export", "encodings", "kv_scale", "ulps"),
    [
        ("modelopt_fp8", {"fp8"}, "{0}_proj.{0}_scale", 0),
        ("modelopt_fp8_channel", {"fp8"}, None, 0),
        ("modelopt_fp8_block", {"fp8_block"}, None, 0),
        ("modelopt_nvfp4", {"nvfp4"}, None, 1),
        ("modelopt_mixed", {"nvfp4", "q8_0", "iq2_xxs"}, None, 1),
        ("compressed_fp8", {"fp8"}, "{0}_scale", 0),
        ("compressed_fp8_dynamic", {"fp8"}, None, 0),
        ("compressed_fp8_block", {"fp8_block"}, None, 0),
        ("compressed_nvfp4", {"nvfp4"}, None, 2),
        ("compressed_w4a16", {"q4_0"}, None, 0),
        ("compressed_w8a16", {"q8_0"}, None, 0),
        ("compressed_w8a16_asym", {"q8_z"}, None, 0),
    ],
)
def test_an_export_decodes_as_in_its_own_package(
    exports, caplog, export, encodings, kv_scale, ulps
):
    checkpoint, source = (open_checkpoint(str(exports / name)) for name in (export, "source"))
    assert not caplog.text and not checkpoint.expanded
    oracle = np.load(exports / export / "oracle.npz")
    assert len(oracle) >= 14 and {checkpoint.encoding(name) for name in oracle} == encodings
    for name, want in oracle.items():
        allowed = ulps if checkpoint.encoding(name) == "nvfp4" else 0
        np.testing.assert_array_max_ulp(decoded(checkpoint, name), want, allowed)
        original = source.read(name).astype(np.float32)
        assert np.linalg.norm(want - original) < 0.5 * np.linalg.norm(original)

    stored = load_file(exports / export / "model.safetensors")
    assert sum(t.nbytes for t in checkpoint.tensors.values()) == sum(
        tensor.nbytes for tensor in stored.values()
    )
    assert checkpoint.config.kv_scales == bool(kv_scale)
    assert checkpoint.kv_dtype == ("fp8" if kv_scale else None)
    expected = {name: tensor.shape for name, tensor in source.tensors.items()}
    for attention in ("model.layers.0.self_attn.", "model.layers.1.self_attn.") if kv_scale else ():
        for side in "kv":
            expected[name := f"{attention}{side}_scale"] = (1,)
            assert checkpoint.read(name) == stored[attention + kv_scale.format(side)].item()
    checkpoint.check_tensors(expected)


@pytest.mark.slow
def test_zero_points_cost_only_the_rounding_of_their_products(exports):
    checkpoint = open_checkpoint(str(exports / "compressed_w4a16_asym"))
    for name, want in np.load(exports / "compressed_w4a16_asym" / "oracle.npz").items():
        tensor = checkpoint.tensors[name]
        np.testing.assert_array_equal(tensor.read(), want)
        steps = tensor.scales.read_finite().repeat(128, axis=1)
        got = DECODE("q4_1", tensor.read_encoded(), tensor.shape)
        assert (abs(got - want) <= 15 / 2048 * steps).all()


@pytest.mark.parametrize(
    ("block", "scale_fmt", "encoding"),
    [
        ([128, 128], "float", "fp8_block"),
        ([128, 128], "ue8m0", "fp8_block"),
        ([64, 32], "float", "fp8_block"),
        ([4, 16], "float", "float32"),
        (None, "float", "fp8"),
    ],
)
def test_fp8_decodes_as_in_transformers(tmp_path, block, scale_fmt, encoding):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantiser = SimpleNamespace(quantization_config=config)
    write_tiny(tmp_path, "qwen3", **SHAPE)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    matrices = [name for name in tensors if name.endswith("_proj.weight")]
    tensors |= Fp8Quantize(quantiser).convert({name: tensors[name] for name in matrices})
    save_file(tensors, tmp_path / "model.safetensors")
    text = (tmp_path / "config.json").read_text()
    section = f'{{"quantization_config": {config.to_json_string(use_diff=False)},'
    (tmp_path / "config.json").write_text(text.replace("{", section, 1))

    checkpoint, float32 = open_checkpoint(str(tmp_path)), torch.float32
    assert set(checkpoint.expanded) == set(matrices if encoding == "float32" else ())
    for name in matrices:
        pair = tensors[name], tensors[name + "_scale_inv"]
        want = Fp8Dequantize(quantiser)._dequantize_one(*pair, output_dtype=float32)
        assert checkpoint.encoding(name) == encoding
        np.testing.assert_array_equal(decoded(checkpoint, name), want.numpy())


@pytest.mark.parametrize("kind", [*PACKED, *EXPANDED])
def test_gguf_decodes_as_in_the_gguf_package(tmp_path, kind):
    path = write_gguf(tmp_path / "tiny.gguf", types=[kind])
    checkpoint, oracle = open_checkpoint(str(path)), dequantised(path)
    matrices = [name for name, tensor in checkpoint.tensors.items() if len(tensor.shape) == 2]
    assert checkpoint.expanded == (dict.fromkeys(matrices, kind) if kind in EXPANDED else {})
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    assert sum(tensor.nbytes for tensor in checkpoint.tensors.values()) == stored
    assert len(checkpoint.tensors) == len(oracle)
    for module, heads in [("q_proj", HEADS), ("k_proj", KV_HEADS), ("o_proj", None)]:
        values = decoded(checkpoint, name := f"model.layers.1.self_attn.{module}.weight")
        if heads:  # As llama.cpp's converter reorders them.
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2)
        want = oracle[checkpoint.tensors[name].name]
        np.testing.assert_array_equal(values.reshape(want.shape), want)

"""Pins version 1 of the converted format. The writer here follows the manual, with Orbax alone.

Folders like these exist for ever, so a failure here is never mended by changing the writer.
"""

import dataclasses
import json
import shutil
import subprocess
import sys
import zlib

import gguf
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import transformers

from jaxinfer import LLM
from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.checkpoints.converted import config as converted_config
from jaxinfer.errors import CheckpointError
from jaxinfer.layers.shapes import AttentionShape, Rope
from pallas_kernels import encoded_types
from pallas_kernels.formats.encodings import ENCODINGS
from tests.support.checkpoints import write_tiny

MODEL = {
    "family": "llama",
    "vocab_size": 331,
    "hidden_size": 96,
    "mlp_size": 160,
    "layers": 2,
    "heads": 6,
    "kv_heads": 2,
    "head_dim": 16,
    "context": 512,
    "norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "rope_llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_context": 64,
    },
    "tied_embeddings": False,
    "qkv_bias": True,
    "output_bias": True,
    "mlp_bias": False,
    "qk_norm": False,
    "kv_scales": False,
}
U8, F32 = "uint8", "float32"
ARRAYS_OF_16_BY_520 = {
    "bfloat16": [("bfloat16", 16, 520)],
    "float16": [("float16", 16, 520)],
    "float32": [(F32, 16, 520)],
    "q4_0": [(U8, 16, 306)],
    "q4_1": [(U8, 16, 340)],
    "q5_0": [(U8, 16, 374)],
    "q5_1": [(U8, 16, 408)],
    "q8_0": [(U8, 16, 578)],
    "q8_z": [(U8, 16, 595)],
    "q2_k": [(U8, 16, 252)],
    "q3_k": [(U8, 16, 330)],
    "q4_k": [(U8, 16, 432)],
    "q5_k": [(U8, 16, 528)],
    "q6_k": [(U8, 16, 630)],
    "iq2_xxs": [(U8, 16, 198)],
    "iq2_xs": [(U8, 16, 222)],
    "iq2_s": [(U8, 16, 246)],
    "iq3_xxs": [(U8, 16, 294)],
    "iq3_s": [(U8, 16, 330)],
    "iq4_nl": [(U8, 16, 306)],
    "iq4_xs": [(U8, 16, 408)],
    "mxfp4": [(U8, 16, 289)],
    "fp8": [(U8, 16, 520), (F32, 16)],
    "fp8_block": [(U8, 16, 520), (F32, 2, 17)],
    "nvfp4": [(U8, 16, 264), (U8, 16, 33), (F32, 16)],
    "nvfp4_ggml": [(U8, 16, 324), (F32, 16)],
    "bfp8": [(U8, 16, 528), (U8, 16, 33)],
    "bfp4": [(U8, 16, 264), (U8, 16, 33)],
}
UP = "model.layers.1.mlp.up_proj.weight"


def write_version_1(folder, tensors, files):
    """`tensors` maps a name to its encoding, shape and arrays."""
    tree = {name: {str(i): a for i, a in enumerate(t[2])} for name, t in tensors.items()}
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=False, use_compression=False)
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder, tree)

    def sums(data):
        return [zlib.crc32(data[at : at + 4 * 2**20]) for at in range(0, len(data), 4 * 2**20)]

    for name, data in files.items():
        (folder / name).write_bytes(data)
    manifest = {
        "version": 1,
        "model": MODEL,
        "end_tokens": [2, 7],
        "kv_dtype": None,
        "files": {name: zlib.crc32(data) for name, data in files.items()},
        "tensors": {
            name: {"encoding": kind, "shape": shape, "crc32": [sums(a.tobytes()) for a in arrays]}
            for name, (kind, shape, arrays) in tensors.items()
        },
    }
    (folder / "jaxinfer.json").write_text(json.dumps(manifest))
    return folder


@pytest.fixture(scope="module")
def pinned(tmp_path_factory):
    """A folder with Q8_0 MLPs and a bfloat16 head, and the same model in transformers."""
    root = tmp_path_factory.mktemp("pinned")
    source = write_tiny(root / "source", "llama3", attention_bias=True)
    oracle, tensors = transformers.AutoModelForCausalLM.from_pretrained(source), {}
    for name, parameter in oracle.named_parameters():
        values = parameter.detach().numpy()  # Writing to this changes the oracle.
        if ".mlp." in name:
            kind, stored = "q8_0", gguf.quants.quantize(values, gguf.GGMLQuantizationType.Q8_0)
            values[:] = gguf.quants.dequantize(stored, gguf.GGMLQuantizationType.Q8_0)
        else:
            stored = values.astype(ml_dtypes.bfloat16 if "lm_head" in name else np.float32)
            kind, values[:] = stored.dtype.name, stored
        tensors[name] = kind, values.shape, [stored]
    files = {n: (source / n).read_bytes() for n in ("tokenizer.json", "tokenizer_config.json")}
    files["generation_config.json"] = b'{"temperature": 0.25}'
    return write_version_1(root / "v1", tensors, files), oracle


@pytest.fixture
def folder(pinned, tmp_path):
    return shutil.copytree(pinned[0], tmp_path / "copy")


def test_version_1_gives_the_logits_of_transformers(pinned):
    folder, oracle = pinned
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.eos_token_ids == {2, 7}
    assert checkpoint.generation_defaults == {"temperature": 0.25}
    ids = list(range(3, 43))
    with torch.no_grad():
        want = oracle(torch.tensor([ids])).logits[0].numpy()
    with LLM(folder, dtype="float32", max_batch=1, max_context=64) as llm:
        np.testing.assert_allclose(llm.logits(ids), want, rtol=0, atol=1e-4)


def test_version_1_holds_every_encoding_and_gives_rows_alone(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {
        kind: (kind, (16, 520), [rng.integers(0, 200, size).astype(dtype) for dtype, *size in like])
        for kind, like in ARRAYS_OF_16_BY_520.items()
    }
    checkpoint = open_checkpoint(str(write_version_1(tmp_path / "v1", tensors, {})))
    assert ENCODINGS.keys() <= tensors.keys()
    for kind, (_, shape, arrays) in tensors.items():
        assert checkpoint.encoding(kind) == kind
        assert [(t.dtype.name, *t.shape) for t in encoded_types(kind, shape)] == (
            ARRAYS_OF_16_BY_520[kind]
        )
        halves = checkpoint.tensors[kind].read_window(slice(8, 16), slice(0, 520))
        for got, half, want in zip(checkpoint.read_encoded(kind), halves, arrays, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
            np.testing.assert_array_equal(half, want[len(want) // 2 :], strict=True)
    with pytest.raises(ValueError, match=r"fp8_block .* is cut at multiples of 8 rows"):
        checkpoint.tensors["fp8_block"].read_window(slice(4, 16), slice(0, 520))


def test_rows_are_checked_against_their_own_spans_only(tmp_path):
    values = np.random.default_rng(0).random((3000, 1000), np.float32)  # Three spans.
    tensors = dict.fromkeys("ab", ("float32", values.shape, [values]))
    folder = write_version_1(tmp_path / "v1", tensors, {})
    with (folder / "a.0" / "0.0").open("r+b") as file:
        file.write(b"junk")
    tensor = open_checkpoint(str(folder)).tensors["a"]
    (rows,) = tensor.read_window(slice(1049, 2999), slice(0, 1000))
    np.testing.assert_array_equal(rows, values[1049:2999])
    with pytest.raises(CheckpointError, match=r"a\.0/0\.0 is damaged: .* checksum"):
        tensor.read_window(slice(1048, 1050), slice(0, 1000))


def test_the_writer_spells_the_model_as_version_1_does():
    assert converted_config.model_object(converted_config.parse_model(MODEL, 2)) == MODEL


def test_a_model_that_the_format_has_no_keys_for_is_refused():
    config = converted_config.parse_model(MODEL, 2)
    with pytest.raises(CheckpointError, match="cannot hold a future model"):
        converted_config.model_object(dataclasses.replace(config, family="future"))
    other = config.replace_mixers(AttentionShape, rope=Rope(16, 77.0))
    mixed = dataclasses.replace(config, blocks=(config.blocks[0], other.blocks[1]))
    with pytest.raises(CheckpointError, match="cannot hold this model's blocks"):
        converted_config.model_object(mixed)


def test_opening_imports_neither_orbax_nor_jax(pinned):
    code = (
        "import sys; from jaxinfer.checkpoints import open_checkpoint as o;"
        f"o(sys.argv[1]).read_encoded({UP!r});"
        "assert not {'jax', 'orbax', 'tensorstore'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, pinned[0]], check=True)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["version"], 2, "version 2 needs a newer jaxinfer"),
        (["version"], "1", "version must be an integer"),
        (["tensors"], ..., "tensors is missing"),
        (["adapters"], {}, "key 'adapters', which needs a newer jaxinfer"),
        (["model", "experts"], 8, "key 'experts', which needs a newer jaxinfer"),
        (["model", "family"], "mamba", "family 'mamba' is unknown"),
        (["model", "heads"], ..., "heads must be an integer"),
        (["model", "layers"], 10**12, "1,000,000,000,000 layers"),
        (["model", "mlp_size"], 192, r"gate_proj.* jaxinfer\.json implies \[192, 96\]"),
        (["end_tokens"], [None], "end_tokens must be"),
        (["kv_dtype"], "int2", "kv_dtype must be"),
        (["files", "../x"], 0, "files must map names in this folder"),
        (["tensors", UP], ..., f"lacks tensor '{UP}'"),
        (["tensors", UP, "encoding"], "q9", f"'{UP}' has the encoding 'q9'"),
        (["tensors", UP, "encoding"], "fp8", f"'{UP}' has checksums for 1 arrays"),
        (["tensors", UP, "shape"], [160, -96], f"'{UP}' is described wrongly"),
        (["tensors", UP, "shape"], [160, 10**15], f"{UP}.0/0.0 is truncated"),
        (["tensors", UP, "order"], "F", f"'{UP}' has the key 'order'"),
        (["tensors", "../x"], {"encoding": F32, "shape": [1], "crc32": [[0]]}, "described wrongly"),
    ],
)
def test_a_bad_manifest_is_refused(folder, keys, value, message):
    parent = manifest = json.loads((folder / "jaxinfer.json").read_text())
    for key in keys[:-1]:
        parent = parent[key]
    if value is ...:
        del parent[keys[-1]]
    else:
        parent[keys[-1]] = value
    (folder / "jaxinfer.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError, match=message):
        LLM(folder)


@pytest.mark.parametrize("name", ["jaxinfer.json", "tokenizer_config.json", f"{UP}.0/0.0"])
@pytest.mark.parametrize("damage", ["missing", "truncated", "pointer"])
def test_a_lost_or_damaged_file_is_refused_on_opening(folder, name, damage):
    path = folder / name
    if damage == "missing":
        path.unlink()
    else:
        pointer = b"version https://git-lfs.github.com/spec/v1\n"
        path.write_bytes(path.read_bytes()[:-5] if damage == "truncated" else pointer)
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(str(folder), weights=False)
    assert str(caught.value).startswith(str(path))


def test_a_manifest_with_a_bom_and_crlf_opens(folder):
    path = folder / "jaxinfer.json"
    text = json.dumps(json.loads(path.read_text()), indent=1)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert open_checkpoint(str(folder)).encoding(UP) == "q8_0"

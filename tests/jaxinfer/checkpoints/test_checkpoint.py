import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.errors import CheckpointError, OptionError
from tests.support.checkpoints import write_tiny

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    write_tiny(root / "single", "llama")
    write_tiny(root / "sharded", "qwen3", shards=3)
    return root


@pytest.fixture
def single(originals, tmp_path):
    return shutil.copytree(originals / "single", tmp_path / "single")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "sharded")


def refused(*parts):
    """Expects one line that holds `parts` in order."""
    pattern = ".*".join(re.escape(str(part)) for part in parts)
    return pytest.raises(CheckpointError, match=rf"\A.*{pattern}.*\Z")


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors = {name: t for name, t in {**tensors, **changes}.items() if t is not None}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def shapes(folder):
    return {name: tuple(t.shape) for name, t in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize(
    ("family", "dtype", "shards"),
    list(
        zip(
            ["llama", "llama3", "qwen2", "qwen3"],
            ["float32", "bfloat16", "float16", "bfloat16"],
            [1, 1, 2, 3],
            strict=True,
        )
    ),
)
def test_tensors_equal_those_that_transformers_loads(tmp_path, family, dtype, shards):
    checkpoint = open_checkpoint(str(write_tiny(tmp_path, family, dtype=dtype, shards=shards)))
    assert len({tensor.path for tensor in checkpoint.tensors.values()}) >= shards
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = {name: value.detach().numpy() for name, value in model.named_parameters()}
    checkpoint.check_tensors({name: value.shape for name, value in expected.items()})
    with ThreadPoolExecutor(4) as pool:
        for name, array in zip(expected, pool.map(checkpoint.read, expected), strict=True):
            assert array.dtype.name == dtype and array.nbytes == checkpoint.tensors[name].nbytes
            np.testing.assert_array_equal(array.astype(np.float32), expected[name])

    # Other tests rely on these models not repeating one token, which would hide their bugs.
    reply = model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=24, max_new_tokens=24)
    assert len(set(reply[0, 3:].tolist())) >= 12


def test_shard_names_come_from_the_index(sharded):
    before = open_checkpoint(str(sharded))
    shard, norm = before.tensors[NORM].path, before.read(NORM)
    shard.rename(sharded / "odd-name.safetensors")
    index = sharded / INDEX
    index.write_text(index.read_text().replace(shard.name, "odd-name.safetensors"))
    (sharded / "consolidated.safetensors").write_text("not in the index, so never opened")
    np.testing.assert_array_equal(open_checkpoint(str(sharded)).read(NORM), norm)


def with_header(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return lambda data: len(text).to_bytes(8, "little") + text + bytes(8)


def tensor(**changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **changes}


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (None, "is missing"),
        (lambda data: b"", "is truncated"),
        (lambda data: data[:50], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data + b"\0", "is damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS"),
        (lambda data: b"\xff" * 8 + data[8:], "is not safetensors"),
        (lambda data: b"GGUF\x03\0\0\0" + data[8:], "GGUF"),
        (with_header(b"\xff{"), "is not safetensors"),
        (with_header(b"[" * 100_000), "is not safetensors"),
        (with_header({"a": 3}), "inconsistently"),
        (with_header({"a": tensor(shape=[2**40])}), "inconsistently"),
        (with_header({"a": tensor(shape=[-1, -2])}), "inconsistently"),
        (with_header({"a": tensor(dtype="F4")}), "F4"),
        (with_header({"a": tensor(), "b": tensor()}), "overlaps"),
        (with_header({"a": tensor()}), "which the index places there"),
    ],
)
def test_a_bad_shard_is_refused_at_open(sharded, damage, reason):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    if damage is None:
        shard.unlink()
    else:
        shard.write_bytes(damage(shard.read_bytes()))
    with refused(shard, reason):
        open_checkpoint(str(sharded))


def test_a_file_cut_after_opening_is_not_read_as_garbage(single):
    checkpoint = open_checkpoint(str(single))
    os.truncate(single / "model.safetensors", checkpoint.tensors[NORM].offset + 4)
    with refused("model.safetensors", "truncated"):
        checkpoint.read(NORM)


@pytest.mark.parametrize("weight_map", [None, {NORM: "../single/model.safetensors"}, {NORM: 1}])
def test_a_bad_index_is_refused(sharded, weight_map):
    edit_json(sharded / INDEX, weight_map=weight_map)
    with refused(INDEX):
        open_checkpoint(str(sharded))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("pytorch_model.bin", "pickle"), ("part.safetensors", INDEX)],
)
def test_other_weight_files_are_refused_unless_weights_are_not_wanted(single, name, reason):
    (single / "model.safetensors").rename(single / name)
    with refused(name, reason):
        open_checkpoint(str(single))
    assert open_checkpoint(str(single), weights=False).config.layers == 2


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("", "no model"),
        ("./models/absent", "no folder"),
        ("a/b/c", "no folder"),
        ("models/absent.gguf", "no file"),
        ("absent", "owner/name"),
        ("single/config.json", "is a file"),
        ("q4.gguf", "truncated"),
        (".", "q4.gguf is truncated"),
        ("q4.gguf:Q4_0", "is a file"),
        ("single:Q4_0", "no GGUF model"),
    ],
)
def test_a_wrong_path_is_not_sent_to_the_hub(single, monkeypatch, model, reason):
    monkeypatch.chdir(single.parent)
    monkeypatch.setattr("jaxinfer.checkpoints.hub.repository.Repository.__init__", None)
    Path("q4.gguf").touch()
    with refused(reason):
        open_checkpoint(model)


def test_a_folder_has_no_revisions(single):
    with pytest.raises(OptionError, match="revision"):
        open_checkpoint(str(single), "v1")


def test_json_from_windows_loads_as_clean(sharded):
    clean = open_checkpoint(str(sharded))
    for file in sharded.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert open_checkpoint(str(sharded)) == clean


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("text", ["{", "[]", '{"model_type": "llama", "eos_token_id": "2"}'])
def test_malformed_json_is_refused(single, name, text):
    (single / name).write_text(text)
    with refused(single / name):
        open_checkpoint(str(single))


def test_end_tokens_come_from_both_configs(single):
    edit_json(single / "config.json", eos_token_id=0)
    edit_json(single / "generation_config.json", eos_token_id=[7, 2], temperature=0.6)
    checkpoint = open_checkpoint(str(single))
    assert checkpoint.eos_token_ids == {0, 2, 7}
    assert checkpoint.generation_defaults["temperature"] == 0.6
    (single / "generation_config.json").unlink()
    assert open_checkpoint(str(single)).eos_token_ids == {0}


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({NORM: None}, ["lacks", NORM]),
        ({NORM: torch.ones(97)}, [NORM, "[97]", "[96]"]),
        ({NORM: torch.ones(96, dtype=torch.int8)}, [NORM, "int8"]),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(1)}, ["layers.2", "not explain"]),
    ],
)
def test_tensors_must_be_the_models(single, changes, parts):
    expected = shapes(single)
    edit_tensors(single, changes)
    with refused(*parts):
        open_checkpoint(str(single)).check_tensors(expected)


@pytest.mark.parametrize("head", ["equal", "different", "alone"])
def test_a_stored_head_under_tied_embeddings_is_treated_as_in_transformers(single, head):
    expected = shapes(single)
    weight = load_file(single / "model.safetensors")[EMBEDDING].clone()
    weight[-1, -1] += head == "different"
    changes = {HEAD: weight, "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(single, {**changes, EMBEDDING: None} if head == "alone" else changes)

    checkpoint = open_checkpoint(str(single))
    tied = checkpoint.config.tied_embeddings
    checkpoint.check_tensors(expected if tied else {**expected, HEAD: weight.shape})
    model = transformers.AutoModelForCausalLM.from_pretrained(single)
    assert tied == (model.lm_head.weight is model.model.embed_tokens.weight)
    np.testing.assert_array_equal(
        checkpoint.read(EMBEDDING if tied else HEAD), model.lm_head.weight.detach().numpy()
    )
    assert open_checkpoint(str(single), weights=False).config == checkpoint.config


def test_reading_a_checkpoint_imports_no_framework(single):
    script = (
        "import sys; from jaxinfer.checkpoints import open_checkpoint;"
        f"open_checkpoint(sys.argv[1]).read({NORM!r});"
        "assert not {'jax', 'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script, single], check=True, cwd=Path(__file__).parents[3]
    )

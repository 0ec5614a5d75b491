import os
import re
import struct
import time
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest

from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.checkpoints.gguf.names import choose
from jaxinfer.errors import CheckpointError, OptionError
from jaxinfer.layers.shapes import Llama3Scaling
from tests.support.gguf_files import HEADS, HIDDEN, KV_HEADS, MIXED, write_gguf

EMBEDDING = b"token_embd.weight"
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")


def refused(path, reason):
    return pytest.raises(CheckpointError, match=rf"\A{re.escape(str(path))}.*{reason}.*\Z")


def tiny(tmp_path, *args, **kwargs):
    return open_checkpoint(str(write_gguf(tmp_path / "tiny.gguf", *args, **kwargs)))


def interleave(rows, heads):
    """What llama.cpp's converter does to q and k."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


@pytest.mark.parametrize("kind", [*MIXED, "F32", "Q4_1", "Q5_1"])
def test_blocks_and_values_equal_the_gguf_readers(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("jaxinfer.checkpoints.tensors._PIECE_VALUES", 200 * HIDDEN)
    checkpoint = tiny(tmp_path, types=[kind], biases=ATTENTION)
    (block,) = set(checkpoint.config.blocks)
    assert (block.mixer.qkv_bias, block.mixer.output_bias, block.mlp.bias) == (True, True, False)
    theirs = {tensor.name: tensor for tensor in gguf.GGUFReader(checkpoint.path).tensors}
    assert len(checkpoint.tensors) == len(theirs)
    for name, tensor in checkpoint.tensors.items():
        stored, values = theirs[tensor.name], checkpoint.read(name).astype(np.float32)
        assert (tensor.ggml_type, tensor.nbytes) == (stored.tensor_type, stored.n_bytes)
        if len(tensor.shape) == 2:
            (encoded,) = checkpoint.read_encoded(name)
            assert checkpoint.encoding(name) == FLOATS.get(kind, kind.lower())
            assert np.array_equal(gguf.dequantize(encoded.view(np.uint8), tensor.ggml_type), values)
        if heads := {"q_proj": HEADS, "k_proj": KV_HEADS}.get(name.split(".")[-2]):
            values = interleave(values, heads)
        assert np.array_equal(values, gguf.dequantize(stored.data, stored.tensor_type))


@pytest.mark.parametrize(
    ("kind", "encoding", "beside"),
    [("IQ1_S", "bfloat16", 8 << 20), ("Q4_K", "q4_k", 1 << 16), ("F16", "float16", 1 << 16)],
)
def test_reading_needs_little_memory_beside_its_result(
    tmp_path, monkeypatch, kind, encoding, beside
):
    monkeypatch.setattr("tests.support.gguf_files.VOCAB", 40_000)
    wide, name = tiny(tmp_path, types=[kind], tied=True), "model.embed_tokens.weight"
    narrow = wide.expanding_to("bfloat16")
    tracemalloc.start()
    (values,) = narrow.read_encoded(name)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert narrow.encoding(name) == encoding and peak < values.nbytes + beside
    if wide.expanded:
        assert np.array_equal(values, wide.read(name).astype(ml_dtypes.bfloat16))


def test_metadata_is_plain_and_a_real_vocabulary_is_read_quickly(tmp_path):
    words = [f"é{number}" for number in range(150_000)]
    metadata = {"words": words, "kinds": [1, -2], "on": True, "eps": 1e-5}
    path = write_gguf(tmp_path / "tiny.gguf", metadata=metadata)
    start = time.process_time()
    got = open_checkpoint(str(path)).metadata
    assert time.process_time() - start < 1
    assert {key: got[key] for key in metadata} == metadata and got["on"] is True


def test_end_tokens_and_sampling_defaults(tmp_path, caplog):
    ends = {f"tokenizer.ggml.{k}_token_id": i for i, k in enumerate(["eos", "eot", "eom", "bos"])}
    sampling = {"temp": 0.6, "top_k": 20, "penalty_repeat": 1.1, "mirostat": 2}
    metadata = ends | {f"general.sampling.{key}": value for key, value in sampling.items()}
    checkpoint = tiny(tmp_path, metadata=metadata)
    assert checkpoint.eos_token_ids == {0, 1, 2}
    want = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    assert checkpoint.generation_defaults == want
    assert "general.sampling.mirostat" in caplog.text


def test_end_tokens_are_also_known_by_their_text(tmp_path):
    tokens = ["a", "<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>"]
    tokens += ["<end_of_turn>", "<|return|>", "<|end|>", "<|call|>"]
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 1}
    assert tiny(tmp_path, metadata=metadata).eos_token_ids == {1, 3, 4, 5, 7}


def test_a_token_that_is_not_utf8_does_not_become_another(tmp_path):
    path = write_gguf(tmp_path / "tiny.gguf", metadata={"words": ["word-A", "word-B"]})
    path.write_bytes(path.read_bytes().replace(b"d-A", b"d-\xfe").replace(b"d-B", b"d-\xff"))
    assert len(set(open_checkpoint(str(path)).metadata["words"])) == 2


def test_an_nvfp4_scale_of_one_may_be_left_out(tmp_path):
    checkpoint = tiny(tmp_path, types=["NVFP4"], tensors={"output.scale": None})
    assert (checkpoint.read_encoded("lm_head.weight")[1] == 1).all()


@pytest.mark.parametrize(
    ("scale", "reason"), [([1, 2], "shape .2."), ([np.nan], "not finite"), ([np.inf], "not finite")]
)
def test_a_bad_nvfp4_scale_is_refused(tmp_path, scale, reason):
    tensors = {"output.scale": np.array(scale, np.float32)}
    with refused(tmp_path, f"'output.scale'.*{reason}"):
        tiny(tmp_path, types=["NVFP4"], tensors=tensors).read_encoded("lm_head.weight")


def test_a_head_under_its_hugging_face_name_is_not_dropped(tmp_path):
    with refused(tmp_path, "'lm_head.weight'"):
        tiny(tmp_path, tied=True, tensors={"lm_head.weight": np.ones((2, 2), np.float32)})


def divisors(scaling):
    """rope_freqs, from transformers' frequencies."""
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = {"rope_type": "llama3", "rope_theta": 5000.0, **vars(scaling)}
    rope["original_max_position_embeddings"] = rope.pop("original_context")
    config = LlamaConfig(head_dim=64, rope_parameters=rope, max_position_embeddings=1 << 17)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    return (5000.0 ** -(np.arange(32) / 32) / scaled.numpy()).astype(np.float32)


@pytest.mark.parametrize(
    "settings",
    [(8, 1, 4, 8192), (32, 1, 4, 512), (5, 2, 3, 1000), (4, 1, 1.3, 700), (4, 1, 1.01, 99)],
)
def test_llama3_scaling_is_recovered_from_its_divisors(tmp_path, settings):
    stored = divisors(Llama3Scaling(*map(float, settings[:3]), settings[3]))
    checkpoint = tiny(tmp_path, tensors={"rope_freqs.weight": stored})
    scaling = checkpoint.config.blocks[0].rope.scaling
    np.testing.assert_allclose(divisors(scaling), stored, rtol=2e-5)
    assert "rope_freqs.weight" not in checkpoint.tensors
    if settings[1:3] == (1, 4):
        assert list(vars(scaling).values()) == pytest.approx(settings)


@pytest.mark.parametrize("stored", [np.linspace(1, 8, 32), np.full(32, np.nan), np.ones(16)])
def test_other_rope_divisors_are_refused(tmp_path, stored):
    with refused(tmp_path, "rope_freqs.weight"):
        tiny(tmp_path, tensors={"rope_freqs.weight": stored.astype(np.float32)})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.type", "adapter"),
        ("general.alignment", 24),
        ("tokenizer.ggml.eos_token_id", "2"),
        (".expert_count", 8),
        (".rope.scaling.type", "longrope"),
        (".rope.scaling.factor", -2.0),
        (".rope.scaling.attn_factor", 2.0),
        (".rope.dimension_count", 32),
        (".attention.value_length", 32),
        (".attention.sliding_window", 128),
        (".attention.head_count_kv", [2, 1]),
        (".block_count", 2**30),
        (".context_length", None),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, key, value):
    with refused(tmp_path, key):
        tiny(tmp_path, metadata={key: value})


def test_another_architecture_is_refused(tmp_path):
    with refused(tmp_path, "architecture 'mamba'"):
        tiny(tmp_path, "mamba")


def patch(after, skip, code, value):
    def damage(data):
        at = data.index(after) + len(after) + skip
        return data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]

    return damage


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: b"", "is truncated"),
        (lambda data: data[: data.index(EMBEDDING) + 20], "is truncated.*token_embd"),
        (lambda data: data[:-100], "is truncated.*'output.weight'"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: b"<html>" + data, "not a GGUF file"),
        (lambda data: data.replace(b"blk.1.attn_k", b"blk.0.attn_k"), "blk.0.attn_k.* twice"),
        (patch(b"GGUF", 0, "<I", 1), "version 1"),
        (patch(b"GGUF", 0, ">I", 3), "big-endian"),
        (patch(b"GGUF", 4, "<Q", 2**60), "claims .* tensors"),
        (patch(b"GGUF", 12, "<Q", 2**60), "claims .* keys"),
        (patch(b"GGUF", 20, "<Q", 2**60), "claims .* name"),
        (patch(b"general.name", 0, "<I", 77), "general.name.* type 77"),
        (patch(b"general.name", 4, "<Q", 2**60), "general.name.* claims"),
        (patch(b"some.list", 8, "<Q", 2**40), "some.list.* claims"),
        (patch(b"some.list", 16, "<Q", 2**40), "some.list.* claims to reach"),
        (lambda data: data[: data.index(b"some.list") + 33], "is truncated.*some.list"),
        (patch(EMBEDDING, 0, "<I", 2**31), "token_embd.* dimensions"),
        (patch(EMBEDDING, 4, "<Q", 100), "token_embd.* no Q4_K"),
        (patch(EMBEDDING, 12, "<Q", 2**63), "token_embd.* has shape"),
        (patch(EMBEDDING, 12, "<Q", 400), "output_norm.* overlaps"),
        (patch(EMBEDDING, 20, "<I", 999), "token_embd.* unknown ggml type 999"),
        (patch(EMBEDDING, 20, "<I", gguf.GGMLQuantizationType.I8), "token_embd.* type I8"),
        (patch(EMBEDDING, 24, "<Q", 2**60), "is truncated.*token_embd"),
    ],
)
def test_a_bad_file_is_refused_at_open(tmp_path, damage, reason):
    path = write_gguf(tmp_path / "tiny.gguf", metadata={"some.list": ["a"]})
    path.write_bytes(damage(path.read_bytes()))
    with refused(path, reason):
        open_checkpoint(str(path))


@pytest.mark.parametrize("lengths", [[0] * 9, [300, 0, 0], [0, 0, 300], [*range(70), 5000, 1]])
def test_a_list_has_the_strings_that_the_gguf_writer_was_given(tmp_path, lengths):
    strings = [("aé☃" * length)[:length] for length in lengths]
    metadata = tiny(tmp_path, metadata={"some.list": strings, "then": "the rest"}).metadata
    assert (metadata["some.list"], metadata["then"]) == (strings, "the rest")


def test_a_file_cut_after_opening_is_not_read_as_garbage(tmp_path):
    checkpoint = tiny(tmp_path)
    os.truncate(checkpoint.path, checkpoint.tensors["lm_head.weight"].offset + 4)
    with refused(checkpoint.path, "truncated"):
        checkpoint.read("lm_head.weight")


@pytest.mark.parametrize(
    ("name", "array", "reason"),
    [
        ("blk.1.ffn_up.weight", None, "lacks tensor"),
        ("blk.1.ffn_norm.weight", np.ones(3, np.float32), "has shape"),
        ("blk.1.ffn_up.scale", np.ones(1, np.float32), "does not explain"),
    ],
)
def test_a_wrong_tensor_is_named_as_the_file_spells_it(tmp_path, name, array, reason):
    expected = {name: tensor.shape for name, tensor in tiny(tmp_path).tensors.items()}
    with refused(tmp_path, f"(?=.*'{name}').*{reason}"):
        tiny(tmp_path, tensors={name: array}).check_tensors(expected)


def test_any_part_or_the_folder_opens_a_split_model(tmp_path):
    whole, folder = tiny(tmp_path), tmp_path / "split"
    first = write_gguf(folder / "tiny-Q4_K_M.gguf", parts=3)
    parts = sorted(folder.iterdir())
    for beside in ("mmproj-Q4_K_M.gguf", "config.json"):
        (folder / beside).touch()
    for model in (*parts, folder, f"{tmp_path}:Q4_K_M"):
        split = open_checkpoint(str(model))
        assert (split.source, split.config) == (str(first), whole.config)
        assert all(np.array_equal(split.read(name), whole.read(name)) for name in whole.tensors)
    with pytest.raises(OptionError, match="revision"):
        open_checkpoint(str(first), "main")

    parts[1].unlink()
    with refused(parts[1], "is missing"):
        open_checkpoint(str(parts[2]))
    parts[2].rename(parts[1])
    parts[2].write_bytes(parts[1].read_bytes())
    with refused(parts[1], "split.no 2"):
        open_checkpoint(str(first))
    with refused(folder / "alone.gguf", "split.count 3"):
        open_checkpoint(str(first.rename(folder / "alone.gguf")))


def test_with_no_tag_the_usual_type_is_chosen(tmp_path):
    names = ["m-BF16.gguf", "m-Q2_K.gguf", "m-Q8_0.gguf", "m-UD-Q4_K_M.gguf", "m-MTP-q4_k_m.gguf"]
    for count in (1, 3, 4, 5):
        assert choose([*names[:count], "dflash-m-Q4_K_M.gguf"], None, "here") == names[count - 1]
    for unclear in (names[:2], ["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"]):
        with refused("here", "has 2 GGUF models"):
            choose(unclear, None, "here")
    first = write_gguf(tmp_path / "Q4_K_M" / "m-Q4_K_M.gguf", parts=2)
    (tmp_path / "m-Q8_0.gguf").touch()
    opened = open_checkpoint(str(tmp_path))
    assert (opened.path, opened.notes) == (first, (f"with no tag, the file is {first.name}",))


@pytest.mark.parametrize("tag", [None, "Q4_K_M"])
def test_a_model_that_is_published_both_whole_and_split_is_one(tag):
    whole, parts = "m-q4_k_m.gguf", [f"m-q4_k_m-0000{part}-of-00002.gguf" for part in (1, 2)]
    names = [*parts, whole, "m-q8_0.gguf"]
    for downloaded, chosen in ((), whole), (parts[:1], whole), (parts, parts[0]), (names, whole):
        assert choose(names, tag, "here", downloaded) == chosen
    assert choose(names, parts[1], "here") == parts[0]


def test_an_importance_matrix_is_told_from_a_model_that_was_made_with_one():
    model = "m-7B-IQ4_XS-imatrix.gguf"
    assert choose(["m-7B-imatrix.gguf", model], None, "here") == model


def test_a_tag_is_a_whole_word_or_a_whole_name():
    names = ["m-BF16.gguf", "m-F16.gguf", "m-Q4_0.gguf", "m-UD-Q4_0.gguf", "m-Q4_0_4_4.gguf"]
    names += ["mmproj-F16.gguf", "m.mmproj-Q8_0.gguf", "imatrix.gguf"]
    names += ["mtp-m-F16.gguf", "dflash-m-F16.gguf", "DSpark-m-F16.gguf", "m-eagle3-F16.gguf"]
    assert choose(names, "f16", "here") == "m-F16.gguf"
    assert choose(names, "UD-Q4_0", "here") == "m-UD-Q4_0.gguf"
    assert choose(names, "m-Q4_0.gguf", "here") == "m-Q4_0.gguf"
    assert choose(names, "Q4_0", "here") == "m-Q4_0.gguf"
    with pytest.raises(CheckpointError, match=r"2 GGUF .*: m-Q4_0.gguf, n-Q4_0.gguf\Z"):
        choose([*names, "n-Q4_0.gguf"], "Q4_0", "here")
    for tag in ("Q8_0", "mmproj-F16.gguf", "imatrix", ""):
        with refused("here", "no GGUF tagged"):
            choose(names, tag, "here")

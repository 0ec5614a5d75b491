"""Each family's tiny model through llama.cpp's converter, beside the folder that it came from."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from jaxinfer import LLM, SamplingParams
from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.conversion.tensors import with_checked_head
from jaxinfer.errors import CheckpointError, RequestError
from jaxinfer.layers.shapes import DeltaShape, LatentShape
from jaxinfer.startup.planning import fetch_weights, plan_model, tokenizer_of
from jaxinfer.weights.layout import outline
from tests.support import llama_cpp
from tests.support.checkpoints import write_tiny
from tests.support.families import oracle
from tests.support.gguf_files import rewrite
from tests.support.hub import REPO, serving_hub
from tests.support.llama_cpp import CASES

pytestmark = [pytest.mark.hub, pytest.mark.slow]

PROMPT = np.random.default_rng(0).integers(3, 331, 90).tolist()


@pytest.fixture(scope="module")
def root(tmp_path_factory, smollm):
    llama_cpp.fetched("source")
    root = tmp_path_factory.mktemp("llama-cpp")
    for name, case in CASES.items():
        llama_cpp.write_source(root / name, case, smollm)
    write_tiny(root / "mistral", "mistral")
    llama_cpp.convert(root, CASES | {"mistral": llama_cpp.Case("mistral", "llama")})
    return root


def checked(path):
    checkpoint = open_checkpoint(str(path))
    checkpoint.check_tensors(outline(checkpoint.config).shapes)
    return with_checked_head(checkpoint)


def in_folder_order(checkpoint, name):
    """A tensor's values, with GGUF's value head i * key_heads + k moved to k * ratio + i."""
    values, shape = checkpoint.read(name), next(iter(checkpoint.config.mixers(DeltaShape)), None)
    if "linear_attn" not in name or name.endswith("norm.weight"):
        return values
    heads = np.arange(shape.value_heads).reshape(-1, shape.key_heads).T.ravel()
    if re.search(r"(_a\.weight|_b\.weight|\.A|dt_bias)$", name):
        return values[heads]
    order = (heads[:, None] * shape.value_dims + np.arange(shape.value_dims)).ravel()
    if "out_proj" in name:
        return values[:, order]
    if "in_proj_z" in name:
        return values[order]
    keys = 2 * shape.key_heads * shape.key_dims
    order = np.concatenate([np.arange(keys), keys + order])
    return values.reshape(-1, len(order))[:, order].ravel() if "conv1d" in name else values[order]


@pytest.mark.parametrize("name", CASES)
def test_config_and_tensors_equal_the_folders(root, name):
    ours, folder = checked(root / f"{name}.gguf"), open_checkpoint(str(root / name))
    assert ours.metadata["general.architecture"] == CASES[name].architecture
    assert ours.config == folder.config.replace_mixers(DeltaShape, tiled_heads=True)
    assert (ours.mtp is not None) == (folder.mtp is not None) == CASES[name].mtp
    assert ours.tensors.keys() == folder.tensors.keys() and not ours.expanded
    for tensor in folder.tensors:
        got, values = in_folder_order(ours, tensor), folder.read(tensor)
        rounding = 1e-6 if tensor.endswith(".A") else 0  # torch and NumPy each have their own exp.
        np.testing.assert_allclose(got, values, rtol=rounding, atol=0, err_msg=tensor)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("qwen3_moe", ["0.attn_qkv.weight", "0.ffn_gate_exps.weight"]),
        ("qwen3_5", ["0.attn_qkv_gate.weight", "0.ssm_beta_alpha.weight", "2.nextn.enorm.weight"]),
        ("qwen3_5_moe", ["0.attn_gate.weight", "0.ffn_gate_up_exps.weight", "2.attn_q.weight"]),
        ("nvfp4", ["0.ffn_up_exps.scale", "0.ffn_up_exps.input_scale", "1.attn_k.k_scale"]),
        ("nemotron_h_latent", ["2.ffn_latent_up.weight", "3.nextn.eh_proj.weight"]),
    ],
)
def test_the_converter_wrote_the_spellings_that_each_case_is_for(root, name, stored):
    names = {tensor.name for tensor in gguf.GGUFReader(root / f"{name}.gguf").tensors}
    assert {f"blk.{each}" for each in stored} <= names


def assert_same_head(ours, theirs):
    assert ours.drafter == theirs.drafter and ours.tensors.keys() == theirs.tensors.keys()
    for tensor in theirs.tensors:
        np.testing.assert_array_equal(ours.read(tensor), theirs.read(tensor), err_msg=tensor)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.mtp])
def test_a_head_equals_the_folders(root, name):
    assert_same_head(checked(root / f"{name}.gguf").mtp, open_checkpoint(str(root / name)).mtp)


def test_a_head_in_a_split_file(root, tmp_path):
    first = llama_cpp.split(root / "qwen3_5.gguf", tmp_path / "a", tensors=8)
    head = checked(first).mtp
    assert len({tensor.path for tensor in head.tensors.values()}) > 1
    assert_same_head(head, checked(root / "qwen3_5.gguf").mtp)


def test_a_head_with_its_own_embedding_output_and_kv_scales(root, tmp_path):
    embedding, output = np.random.default_rng(0).normal(size=(2, 331, 96)).astype(np.float32)
    own = {
        "nextn.embed_tokens.weight": ("model.embed_tokens.weight", embedding),
        "nextn.shared_head_head.weight": ("lm_head.weight", output),
        "attn_k.k_scale": ("model.layers.0.self_attn.k_scale", np.float32([0.25])),
        "attn_v.v_scale": ("model.layers.0.self_attn.v_scale", np.float32([0.5])),
    }
    tensors = {f"blk.2.{theirs}": values for theirs, (_, values) in own.items()}
    model = checked(rewrite(root / "qwen3_5.gguf", tmp_path / "a.gguf", tensors=tensors))
    drafter = model.mtp.drafter
    assert drafter.own_embedding and drafter.own_head
    assert drafter.body.kv_scales and not model.config.kv_scales
    for ours, values in own.values():
        np.testing.assert_array_equal(model.mtp.read(ours), values)


def apart(path, folder, **metadata):
    """A model without its head, and the head's own file."""
    names = [tensor.name for tensor in gguf.GGUFReader(path).tensors]
    folder.mkdir(exist_ok=True)
    trunk = dict.fromkeys(name for name in names if re.match(r"blk\.[01]\.", name))
    head = rewrite(path, folder / "mtp-m-Q8_0.gguf", tensors=trunk, metadata=metadata)
    gone = dict.fromkeys(name for name in names if "blk.2." in name)
    return rewrite(path, folder / "m-Q4_K_M.gguf", tensors=gone), head


@pytest.mark.parametrize("folder", ["", "MTP/"])
def test_an_mtp_file_is_found_and_fetched_only_to_draft(root, tmp_path, monkeypatch, folder):
    model, head = apart(root / "qwen3_5.gguf", tmp_path / "repo")
    (model.parent / folder).mkdir(exist_ok=True)
    head = head.rename(model.parent / folder / head.name)
    for name in ("mtp-m-BF16.gguf", "mtp-other-Q4_K_M.gguf"):
        model.with_name(name).touch()
    expected = checked(root / "qwen3_5.gguf").mtp
    assert_same_head(checked(model).mtp, expected)
    with serving_hub(tmp_path / "hub", monkeypatch) as hub:
        hub.offer(model.parent)
        assert fetch_weights(plan_model(REPO, {"spec": "off"})).asked.drafter is None
        assert hub.fetched == {model.name}
        assert_same_head(fetch_weights(plan_model(REPO, {})).asked.drafter_checkpoint, expected)
        assert hub.fetched == {model.name, folder + head.name}


def test_an_mtp_file_of_another_model_is_not_used(root, tmp_path):
    model, head = apart(root / "qwen3_5.gguf", tmp_path, **{".embedding_length": 64})
    assert f"{head}: it is for a model whose width is 64, not 96" in str(checked(model).mtp)
    head.rename(tmp_path / "mtp-other-Q8_0.gguf")
    (tmp_path / "other-Q8_0.gguf").touch()
    assert checked(model).mtp is None


@pytest.mark.thorough
def test_the_converters_own_mtp_files_are_used(root, tmp_path):
    """The converter keeps these flags in its classes, so each needs a process."""
    names = ("qwen3_5", "nemotron_h_latent")
    for flag, prefix in (("--no-mtp", ""), ("--mtp", "mtp-")):
        for name in names:
            shutil.copytree(root / name, tmp_path / f"{prefix}{name}")
        llama_cpp.convert(tmp_path, {prefix + n: replace(CASES[n], flags=(flag,)) for n in names})
    for name in names:
        assert open_checkpoint(str(tmp_path / f"{name}.gguf"), head=False).mtp is None
        assert_same_head(checked(tmp_path / f"{name}.gguf").mtp, checked(root / f"{name}.gguf").mtp)
    check_against(oracle("qwen3_5", **CASES["qwen3_5"].options), tmp_path / "qwen3_5.gguf")


def test_a_head_that_was_cut_from_the_file_is_none(root, tmp_path):
    path = root / "qwen3_5.gguf"
    gone = dict.fromkeys(t.name for t in gguf.GGUFReader(path).tensors if "blk.2." in t.name)
    assert checked(rewrite(path, tmp_path / "a.gguf", tensors=gone)).mtp is None


@pytest.mark.parametrize(
    ("name", "tensor", "values", "reason"),
    [
        ("qwen3_5", "blk.2.nextn.hnorm.weight", None, "lacks"),
        ("qwen3_5", "blk.2.nextn.eh_proj.weight", np.ones((96, 96), np.float32), r"\[96, 192\]"),
        ("qwen3_5", "blk.2.nextn.eh_proj.weight", np.ones((96, 192), np.int8), "type I8"),
        ("nemotron_h_latent", "blk.3.post_attention_norm.weight", None, "lacks"),
        ("nemotron_h_latent", "blk.3.ffn_gate_inp.weight", None, "lacks"),
        ("nemotron_h_latent", "blk.3.ssm_a", np.ones((6, 1), np.float32), "does not explain"),
    ],
)
def test_a_bad_head_is_named_and_spares_the_trunk(root, tmp_path, name, tensor, values, reason):
    head = checked(
        rewrite(root / f"{name}.gguf", tmp_path / "a.gguf", tensors={tensor: values})
    ).mtp
    assert isinstance(head, CheckpointError) and re.search(f"(?=.*'{tensor}').*{reason}", str(head))


def test_a_head_of_two_layers_is_refused(root, tmp_path):
    metadata = {".block_count": 4, ".nextn_predict_layers": 2, ".attention.recurrent_layers": None}
    model = checked(rewrite(root / "qwen3_5.gguf", tmp_path / "a.gguf", metadata=metadata))
    assert "qwen35.nextn_predict_layers 2 is not supported" in str(model.mtp)


def test_nvfp4_experts_stay_packed_under_their_own_scales(root, tmp_path):
    """Also with gate and up in one tensor, which then share each expert's scale."""
    path, name = root / "nvfp4.gguf", "model.layers.0.mlp.experts.{}_proj.weight"
    ours, folder = checked(path), open_checkpoint(str(root / "nvfp4"))
    gate, up = (ours.read_encoded(name.format(part)) for part in ("gate", "up"))
    assert ours.encoding(name.format("up")) == "nvfp4_ggml" and len(set(up[1])) == 7
    np.testing.assert_array_equal(up[1], folder.read_encoded(name.format("up"))[2])

    blocks = np.concatenate([part[0].reshape(7, 64, -1) for part in (gate, up)], axis=1)
    leaves = ("weight", "scale", "input_scale")
    tensors = {f"blk.0.ffn_{part}_exps.{leaf}": None for part in ("gate", "up") for leaf in leaves}
    tensors["blk.0.ffn_gate_up_exps.weight"] = blocks, gguf.GGMLQuantizationType.NVFP4
    tensors["blk.0.ffn_gate_up_exps.scale"] = up[1][::64].copy()
    fused = checked(rewrite(path, tmp_path / "fused.gguf", tensors=tensors))
    for part, (codes, _) in (("gate", gate), ("up", up)):
        np.testing.assert_equal(fused.read_encoded(name.format(part)), (codes, up[1]))


def check_against(model, path):
    # The file's head drafts. With k unset, more programs would be compiled.
    with LLM(path, dtype="float32", max_batch=1, max_context=128, k=1) as llm:
        params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
        (out,) = llm.generate([PROMPT], params)
        logits = llm.logits(PROMPT)
    with torch.no_grad():
        want = model(torch.tensor([[*PROMPT, *out.token_ids[:-1]]])).logits[0]
    np.testing.assert_allclose(logits, want[: len(PROMPT)], rtol=0, atol=1e-4)
    best = torch.log_softmax(want[len(PROMPT) - 1 :], -1).max(-1)
    assert list(out.token_ids) == best.indices.tolist() and len(set(out.token_ids)) > 4
    np.testing.assert_allclose([e.logprob for e in out.logprobs], best.values, rtol=0, atol=1e-4)


def test_tiled_heads_agree_with_transformers(root):
    check_against(oracle("qwen3_5", **CASES["qwen3_5"].options), root / "qwen3_5.gguf")


def test_mistral_is_stored_as_llama_and_agrees_with_transformers(root):
    assert checked(root / "mistral.gguf").metadata["general.architecture"] == "llama"
    theirs = transformers.MistralForCausalLM.from_pretrained(root / "mistral")
    with torch.no_grad():
        want = theirs(torch.tensor([PROMPT])).logits[0].numpy()
    with LLM(root / "mistral.gguf", dtype="float32", max_batch=1, max_context=128) as llm:
        np.testing.assert_allclose(llm.logits(PROMPT), want, rtol=0, atol=1e-4)


def test_q4_k_m_agrees_with_transformers_on_llama_cpps_dequantised_weights(root):
    path = llama_cpp.quantise(root / "qwen3_5_moe.gguf", "Q4_K_M")
    packed, plain = checked(path), checked(llama_cpp.quantise(path, "F32"))
    experts = {packed.encoding(name) for name in packed.tensors if ".experts." in name}
    assert (experts, packed.encoding("lm_head.weight"), packed.expanded) == ({"q4_k"}, "q6_k", {})
    assert {tensor.encoding for tensor in plain.tensors.values()} == {"float32"}

    model = oracle("qwen3_5_moe", **CASES["qwen3_5_moe"].options)
    for name, target in model.state_dict().items():
        if target.ndim == 1 or "conv1d" in name:  # These are never quantised.
            continue
        names = [name.replace("gate_up", part) for part in ("gate", "up")]
        names = [n.removesuffix(".weight") + ".weight" for n in dict.fromkeys(names)]
        parts = [in_folder_order(plain, n).reshape(len(target), -1) for n in names]
        target.copy_(torch.tensor(np.concatenate(parts, 1)).reshape(target.shape))
    check_against(model, path)


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h_dense", "mistral4"])
def test_a_chat_has_the_original_tokenizers_ids(root, name):
    checkpoint = open_checkpoint(str(root / f"{name}.gguf"))
    original = transformers.PreTrainedTokenizerFast.from_pretrained(root / name)
    messages = [{"role": "user", "content": "Add  12 and 345, naïvely 🦙"}]
    want = original.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert tokenizer_of(checkpoint).encode_chat(messages) == want
    assert original.eos_token_id in checkpoint.eos_token_ids


def test_tekken_ids_equal_mistral_commons(root):
    ours = tokenizer_of(open_checkpoint(str(root / "deepseek2.gguf")))
    original = Tekkenizer.from_file(root / "deepseek2/tekken.json")
    awkward = "getHTTPUrl iPhone it's 1234567 a;\n//b\r\n\n  x  re\u0301sumé Привет 東京 नमस्ते 🦙"
    for text in (awkward, Path(re.__file__).read_text(encoding="utf-8")):
        ids = original.encode(text, bos=True, eos=False)
        assert ours.encode(text) == ids and ours.decode(ids[1:]) == text
    # For this version the converter stores only the name of a template that llama.cpp has in C++.
    with pytest.raises(RequestError, match="no chat template"):
        ours.encode_chat([{"role": "user", "content": "Hi"}])


def test_layer_kinds_follow_the_interval_where_the_file_has_no_list(root, tmp_path):
    path = root / "nvfp4.gguf"
    older = rewrite(path, tmp_path / "a.gguf", metadata={".attention.recurrent_layers": None})
    assert checked(older).config == checked(path).config


def test_mistrals_assumed_growth_is_announced_and_its_scale_can_be_set(root, tmp_path):
    path = root / "mistral4.gguf"
    assert "mistral4.attention.temperature_scale" in checked(path).notes[0]
    metadata = {".attention.temperature_scale": 0.25, ".attention.scale": 0.5}
    told = checked(rewrite(path, tmp_path / "a.gguf", metadata=metadata))
    (latent,) = told.config.mixers(LatentShape)
    assert (latent.growth, latent.softmax_scale, told.notes) == (0.25, 0.5, ())


@pytest.mark.parametrize(
    ("name", "tensor", "shape", "reason"),
    [
        ("nvfp4", "blk.0.attn_gate.weight", None, "lacks"),
        ("nvfp4", "blk.0.ssm_a", None, "lacks"),
        ("nvfp4", "blk.1.attn_v.v_scale", None, "lacks"),
        ("nvfp4", "blk.0.ssm_conv1d.weight", (4, 216), r"implies \[216, 4\]"),
        ("nvfp4", "blk.0.ffn_gate_inp_shexp.weight", (64,), r"shape \[64\]"),
        ("nvfp4", "blk.0.ffn_up_exps.scale", (1,), r"shape \[7\]"),
        ("nvfp4", "blk.1.ssm_a", (6,), "does not explain"),
        ("nvfp4", "blk.2.nextn.enorm.weight", (128,), "does not explain"),
        ("qwen3_moe", "blk.0.attn_k.weight", (64, 96), "does not explain"),
        ("qwen3_moe", "blk.0.attn_qkv.weight", (352, 96), r"implies \[320, 96\]"),
        ("qwen3_moe", "blk.1.ffn_up_exps.weight", (40, 7, 96), r"implies \[7, 40, 96\]"),
        ("bolt", "blk.3.ffn_gate_inp.weight", None, "lacks"),
        ("bolt", "blk.3.attn_norm.weight", None, "lacks"),
        ("bolt", "blk.1.ffn_gate_exps.weight", (7, 40, 48), "does not explain"),
        ("bolt", "blk.0.ssm_norm.weight", (96, 2), r"implies \[2, 96\]"),
        ("mistral4", "blk.1.attn_k_b.weight", (6, 24, 48), r"implies \[6, 48, 24\]"),
        ("mistral4", "blk.1.exp_probs_b.bias", (7,), "does not explain"),
    ],
)
def test_a_wrong_tensor_is_named_as_the_file_spells_it(root, tmp_path, name, tensor, shape, reason):
    tensors = {tensor: shape and np.ones(shape, np.float32)}
    with pytest.raises(CheckpointError, match=f"(?=.*'{tensor}').*{reason}"):
        checked(rewrite(root / f"{name}.gguf", tmp_path / "a.gguf", tensors=tensors))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_moe", ".expert_used_count", 8),
        ("qwen3_moe", "prism.hadamard.version", 1),
        ("nvfp4", ".rope.scaling.type", "longrope"),
        ("nvfp4", ".rope.dimension_count", 34),
        ("nvfp4", ".ssm.group_count", 4),
        ("nvfp4", ".attention.recurrent_layers", [True]),
        ("nvfp4", ".nextn_predict_layers", 2),
        ("bolt", ".attention.head_count_kv", [1, 0, 2, 0]),
        ("bolt", ".expert_count", 8),
        ("bolt", ".expert_group_count", 2),
        ("mistral4", ".expert_gating_func", 2),
        ("mistral4", ".attention.q_lora_rank", None),
        ("mistral4", ".rope.scaling.type", None),
        ("mistral4", ".rope.scaling.yarn_log_multiplier", 0.0707),
        ("mistral4", ".rope.scaling.yarn_attn_factor", 1.2),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(root, tmp_path, name, key, value):
    with pytest.raises(CheckpointError, match=re.escape(key)):
        checked(rewrite(root / f"{name}.gguf", tmp_path / "a.gguf", metadata={key: value}))


def test_deepseek2_is_refused_unless_it_is_mistrals(root, tmp_path):
    source, path = root / "mistral4.gguf", tmp_path / "a.gguf"
    with pytest.raises(CheckpointError, match="'deepseek2' is supported only for Mistral"):
        checked(rewrite(source, path, "deepseek2"))
    for mark in ({"tokenizer.ggml.pre": "tekken"}, {".attention.temperature_scale": 0.1}):
        marked = checked(rewrite(source, path, "deepseek2", metadata=mark))
        assert marked.config == checked(source).config

"""Whole AWQ, GPTQ and compressed-tensors models, beside transformers on their values."""

import numpy as np
import pytest
import torch
import transformers

from jaxinfer import LLM, CheckpointError, OptionError, RequestError, SamplingParams
from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.conversion import convert
from tests.support.checkpoints import write_tiny
from tests.support.families import oracle, write_family
from tests.support.int_checkpoints import Scheme, write_int
from tests.support.meshes import OPTIONS
from tests.support.packed import fewer_programs, stay_packed
from tests.support.serving import ids

THOROUGH = pytest.mark.thorough
ORDERED = Scheme("gptq", symmetric=False, act_order=True)
PROMPT = [token % 256 for token in ids(40, 0)]
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
FLOAT32 = OPTIONS | {"dtype": "float32"}


@pytest.fixture(autouse=True)
def _one_prefill_program(monkeypatch, no_early_compiles):
    fewer_programs(monkeypatch, prefill=(1,))


def write_source(folder, name):
    if name == "llama":
        return write_tiny(folder, name, attention_bias=True, mlp_bias=True)
    if name == "qwen3_moe":
        return write_family(folder, name, num_hidden_layers=1)
    return write_family(folder, name, fused=name == "mistral4", wrapped=False)


@pytest.mark.parametrize(
    ("name", "scheme", "packed"),
    [
        ("qwen3_moe", ORDERED, False),
        pytest.param("qwen3_moe", ORDERED, True, marks=THOROUGH),
        pytest.param("qwen3_moe", Scheme("awq", symmetric=False), True, marks=THOROUGH),
        pytest.param("qwen3_moe", Scheme("compressed", 8, 64, False), True, marks=THOROUGH),
        pytest.param("llama", ORDERED, True, marks=THOROUGH),
        pytest.param("llama", Scheme("compressed", 8, -1), True, marks=THOROUGH),
        pytest.param("llama", Scheme("gptq", 8, 32, False, True), True, marks=THOROUGH),
        pytest.param("qwen3_5_moe", Scheme("compressed", act_order=True), True, marks=THOROUGH),
        pytest.param("nemotron_h_latent", ORDERED, True, marks=THOROUGH),
        pytest.param("mistral4", Scheme("gptq_v2", 8, act_order=True), True, marks=THOROUGH),
    ],
    ids=str,
)
def test_logits_are_transformers_and_survive_convert(tmp_path, monkeypatch, name, scheme, packed):
    model = write_int(write_source(tmp_path / "source", name), tmp_path / "model", scheme)
    load = transformers.AutoModelForCausalLM.from_pretrained if name == "llama" else oracle
    with torch.no_grad():
        want = load(tmp_path / "dequantised")(torch.tensor([PROMPT])).logits[0].numpy()
    if packed:
        stay_packed(monkeypatch)
    convert(str(model), tmp_path / "converted", {})
    with LLM(model, **FLOAT32) as llm:
        np.testing.assert_allclose(got := llm.logits(PROMPT), want, atol=1e-4, rtol=0)
    with LLM(tmp_path / "converted", **FLOAT32) as llm:
        np.testing.assert_array_equal(llm.logits(PROMPT), got)


@THOROUGH
def test_act_order_with_quant_and_an_mtp_head_survives_convert(tmp_path):
    source = write_family(tmp_path / "source", "qwen3_5", mtp=True)
    model, out = write_int(source, tmp_path / "model", ORDERED), tmp_path / "converted"
    convert(str(model), out, {"quant": "q8_0"})
    heads = [open_checkpoint(str(folder)).mtp.config for folder in (model, out)]
    assert heads[0] == heads[1] and heads[0].reordered
    with LLM(model, quant="q8_0", **OPTIONS) as llm:
        logits, (plain,) = llm.logits(PROMPT), llm.generate([PROMPT], GREEDY)
    with LLM(out, **OPTIONS | {"spec": "mtp"}) as llm:
        np.testing.assert_array_equal(llm.logits(PROMPT), logits)
        assert llm.generate([PROMPT], GREEDY)[0].token_ids == plain.token_ids


def test_new_weights_cannot_bypass_the_order(tmp_path):
    source = write_source(tmp_path / "source", "qwen3_moe")
    name = "model.layers.0.self_attn.o_proj.weight"
    with LLM(write_int(source, tmp_path / "model", ORDERED), **FLOAT32) as llm:
        with pytest.raises(OptionError, match="act-order"):
            llm.update_weights({name: np.zeros((96, 192))})
        with pytest.raises(RequestError, match="act-order"):
            llm.functional().pack(name, np.zeros((96, 192)))
        unordered = write_int(source, tmp_path / "other", ORDERED._replace(act_order=False))
        with pytest.raises(CheckpointError, match="reordered"):
            llm.update_weights(unordered)

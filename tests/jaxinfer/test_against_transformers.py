"""The whole engine beside transformers, on the same files."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers

from jaxinfer import LLM, SamplingParams
from tests.support.checkpoints import FAMILIES, write_tiny
from tests.support.packed import fewer_programs

PROMPT = np.random.default_rng(0).integers(3, 331, 300).tolist()
QUESTION = [{"role": "user", "content": "Why is the sky blue? Answer a child of six. " * 6}]
SMALL = {"max_batch": 1, "max_context": 512}


def oracle(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def oracle_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].float().numpy()


def oracle_tokens(model, ids, count, **settings):
    prompt = torch.tensor([ids])
    # Without a mask, transformers takes SmolLM2's end-of-turn marker for padding.
    settings |= {"attention_mask": torch.ones_like(prompt), "eos_token_id": None}
    out = model.generate(prompt, do_sample=False, max_new_tokens=count, **settings)
    return out[0, len(ids) :].tolist()


def greedy(count, **settings):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **settings)


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def log_softmax(logits):
    return torch.log_softmax(torch.tensor(logits), -1).numpy()


def check_float32(llm, model, ids, count):
    assert distance(llm.logits(ids), oracle_logits(model, ids)) < 1e-4
    (out,) = llm.generate([ids], greedy(count, logprobs=0))
    assert list(out.token_ids) == oracle_tokens(model, ids, count)
    assert len(set(out.token_ids)) >= count // 3
    want = log_softmax(oracle_logits(model, [*ids, *out.token_ids]))[len(ids) - 1 : -1]
    got = [entry.logprob for entry in out.logprobs]
    np.testing.assert_allclose(got, want[np.arange(count), out.token_ids], atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_float32(tmp_path, family):
    biases = {"attention_bias": True, "mlp_bias": True} if family == "llama3" else {}
    folder = write_tiny(tmp_path, family, shards=3, **biases)
    with LLM(str(folder), dtype="float32", **SMALL) as llm:
        check_float32(llm, oracle(folder), PROMPT, 30)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.usefixtures("no_early_compiles")
def test_tiny_bfloat16_is_as_close_as_transformers(tmp_path, family):
    folder = write_tiny(tmp_path, family, dtype="bfloat16", head_dim=64)
    want = oracle_logits(oracle(folder), PROMPT)
    theirs = distance(oracle_logits(oracle(folder, torch.bfloat16), PROMPT), want)
    with LLM(str(folder), **SMALL) as llm:
        assert distance(llm.logits(PROMPT), want) < 1.5 * theirs


@pytest.mark.parametrize("quant", [pytest.param("q8_0", marks=pytest.mark.thorough), "q4_0"])
def test_quant_equals_transformers_on_weights_that_gguf_rounded(tmp_path, quant):
    folder, kind = write_tiny(tmp_path, "qwen3"), gguf.GGMLQuantizationType[quant.upper()]
    model = oracle(folder)
    for parameter in model.parameters():
        if parameter.ndim == 2:
            blocks = gguf.quants.quantize(parameter.detach().numpy(), kind)
            parameter.data = torch.tensor(gguf.quants.dequantize(blocks, kind))
    with LLM(str(folder), dtype="float32", quant=quant, **SMALL) as llm:
        check_float32(llm, model, PROMPT[:70], 12)


@pytest.mark.usefixtures("no_early_compiles")
def test_both_spellings_of_rope_give_the_same_logits(tmp_path):
    new = write_tiny(tmp_path / "new", "llama3")
    old = shutil.copytree(new, tmp_path / "old")
    config = json.loads((old / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (old / "config.json").write_text(json.dumps(config))
    with LLM(str(new), **SMALL) as a, LLM(str(old), **SMALL) as b:
        np.testing.assert_array_equal(a.logits(PROMPT[:64]), b.logits(PROMPT[:64]))


def test_scoring_and_the_repetition_penalty(tmp_path):
    folder = write_tiny(tmp_path, "qwen2")
    model, ids = oracle(folder), PROMPT[:130]
    with LLM(str(folder), dtype="float32", **SMALL) as llm:
        (scored,) = llm.generate([ids], SamplingParams(max_tokens=0, echo=True, logprobs=3))
        (plain,) = llm.generate([ids], greedy(40))
        (penalised,) = llm.generate([ids], greedy(40, repetition_penalty=1.5))

    want = log_softmax(oracle_logits(model, ids))
    assert scored.prompt_logprobs[0].logprob is None
    assert [entry.token_id for entry in scored.prompt_logprobs] == ids
    for row, entry in zip(want[:-1], scored.prompt_logprobs[1:], strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id], abs=2e-4)
        assert [token for token, _ in entry.top] == np.argsort(-row)[:3].tolist()
    assert list(penalised.token_ids) == oracle_tokens(model, ids, 40, repetition_penalty=1.5)
    assert penalised.token_ids != plain.token_ids


def question_ids(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    return tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)


@pytest.mark.hub
@pytest.mark.optimised
@pytest.mark.slow
def test_smollm_in_float32(smollm, monkeypatch):
    fewer_programs(monkeypatch, prefill=(1,))
    with LLM(str(smollm), dtype="float32", **SMALL) as llm:
        check_float32(llm, oracle(smollm), question_ids(smollm), 24)


@pytest.mark.hub
@pytest.mark.optimised
@pytest.mark.thorough
def test_smollm_in_bfloat16_is_as_close_as_transformers(smollm):
    model, ids = oracle(smollm), question_ids(smollm)
    with LLM(str(smollm), **SMALL) as llm:
        (out,) = llm.generate([ids], greedy(24, logprobs=0))
        whole = [*ids, *out.token_ids]
        ours = llm.logits(whole)
    want, theirs = (oracle_logits(m, whole) for m in (model, oracle(smollm, torch.bfloat16)))
    assert distance(ours, want) < 1.5 * distance(theirs, want)
    decoded = np.s_[np.arange(len(ids) - 1, len(whole) - 1), out.token_ids]
    want, theirs = log_softmax(want)[decoded], log_softmax(theirs)[decoded]
    assert distance([entry.logprob for entry in out.logprobs], want) < 1.5 * distance(theirs, want)

"""Sampling settings through the engine, where slots are reused and counts live on the device."""

import pytest
from safetensors.numpy import load_file, save_file

from jaxinfer import LLM, SamplingParams
from jaxinfer.errors import InternalError
from tests.support.checkpoints import EOS_ID, write_tiny

PROMPT = [5, 80, 200, 31]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("padded"), "qwen3", tokenizer=331 - 64, head_dim=64)
    with LLM(str(folder), max_batch=1) as llm:
        yield llm


def run(llm, prompt=PROMPT, **settings):
    return llm.generate([prompt], SamplingParams(**settings))[0]


def test_padded_ids_are_never_sampled_or_listed(llm):
    out = run(llm, temperature=50, seed=0, max_tokens=400, ignore_eos=True, logprobs=20)
    assert llm.logits(PROMPT).shape == (4, 331)
    assert 260 < max(out.token_ids) < 267
    assert max(token for entry in out.logprobs for token, _ in entry.top) == 266


def test_top_k_one_still_reports_five_finite_logprobs(llm):
    out = run(llm, temperature=1, top_k=1, logprobs=5, max_tokens=8, ignore_eos=True)
    assert out.token_ids == run(llm, temperature=0, max_tokens=8, ignore_eos=True).token_ids
    for entry in out.logprobs:
        assert entry.top[0] == (entry.token_id, entry.logprob)
        assert len(entry.top) == 5
        assert -20 < entry.top[4][1] < entry.logprob < 0


def test_min_tokens_holds_off_the_end_exactly_that_long(llm):
    out = run(llm, temperature=0, logit_bias={EOS_ID: 100}, min_tokens=5, max_tokens=20)
    assert out.finish_reason == "stop"
    assert list(out.token_ids).index(EOS_ID) == 5


def test_a_slot_forgets_its_last_owners_penalties(llm):
    plain = {"temperature": 0, "max_tokens": 120, "ignore_eos": True}
    before = run(llm, **plain).token_ids
    penalised = run(llm, **plain, presence_penalty=2, frequency_penalty=2, logit_bias={9: 5})
    assert len(set(penalised.token_ids)) > len(set(before))
    assert run(llm, **plain).token_ids == before


def test_a_reply_runs_to_the_end_of_the_context(llm):
    out = run(llm, [7, 9] * 250, temperature=1, seed=0, ignore_eos=True)
    assert (len(out.token_ids), out.finish_reason) == (12, "length")


def test_an_input_that_makes_nan_fails_alone_and_leaves_its_pages_clean(llm, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxinfer.runtime.tensors.check_finite", lambda *_: None)
    folder = write_tiny(tmp_path, "qwen3", tokenizer=331 - 64, head_dim=64)
    tensors = {name: t.copy() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][250] = float("inf")
    save_file(tensors, folder / "model.safetensors")
    good, settings = list(range(5, 70)), {"temperature": 0, "max_tokens": 6, "logprobs": 0}
    with LLM(str(folder), max_batch=1) as damaged:
        for bad in ({"max_tokens": 3}, {"max_tokens": 0, "prompt_logprobs": 1}):
            with pytest.raises(InternalError, match="logits for this input are not finite"):
                run(damaged, [7, 7, 7, 250] * 100, **bad)
        assert run(damaged, good, **settings).logprobs == run(llm, good, **settings).logprobs

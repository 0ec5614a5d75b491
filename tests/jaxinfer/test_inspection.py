"""Scores, hidden states and the pure functions, beside transformers on the same files."""

import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from jaxinfer import LLM, RequestError
from jaxinfer.steps.residuals import RESIDUALS
from tests.support.families import VOCAB, oracle
from tests.support.notebooks import GREEDY, PROMPT, answer, load, write

pytestmark = pytest.mark.slow

close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-4)
OTHERS = [pytest.param(name, marks=pytest.mark.thorough) for name in ("bolt", "mistral4")]
families = pytest.mark.parametrize("kind", ["dense", "qwen3_5", *OTHERS])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def get(kind):
        if kind not in made:
            folder = write(tmp_path_factory.mktemp(kind), kind)
            read = transformers.AutoModelForCausalLM.from_pretrained if kind == "dense" else oracle
            llm = load(folder, **({"k": 1} if kind == "qwen3_5" else {}))
            made[kind] = SimpleNamespace(llm=llm, theirs=read(folder), folder=folder)
        return made[kind]

    yield get
    for model in made.values():
        model.llm.close()


@torch.no_grad()
def their_logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def test_scores_are_transformers(models):
    model = models("dense")
    encode = transformers.AutoTokenizer.from_pretrained(model.folder).encode

    def check(score, ids, first):
        logprobs = their_logits(model.theirs, ids).log_softmax(-1)[first - 1 : -1]
        want = logprobs[range(len(logprobs)), ids[first:]]
        assert score.token_ids == ids[first:]
        close(score.logprobs, want)
        assert score.logprob == pytest.approx(want.sum().item(), abs=1e-3)
        assert score.is_greedy == (logprobs.argmax(-1).tolist() == ids[first:])

    text, ids = model.llm.score(["Héllo there", PROMPT])
    check(text, encode("Héllo there"), 1)
    check(ids, PROMPT, 1)
    assert "".join(text.tokens) == "éllo there"

    reply = answer(model.llm)[0]
    likeliest, other = model.llm.score([reply, reply[::-1]], context=PROMPT)
    check(likeliest, PROMPT + reply, len(PROMPT))
    check(other, PROMPT + reply[::-1], len(PROMPT))
    assert likeliest.is_greedy and not other.is_greedy

    # The space joins the next letter, on whichever side of the seam it was written.
    for score in model.llm.score([" cat", "cat"], context=["X is", "X is "]):
        check(score, encode("X is cat"), len(encode("X is")))
        assert "".join(score.tokens) == " cat"
    check(model.llm.score("cat", context=[5, 6])[0], [5, 6, *encode("cat")], 2)


@families
def test_hidden_states_are_transformers(models, kind):
    model, residuals = models(kind), []
    body = model.theirs.base_model
    hooks = [
        one.register_forward_hook(lambda *call: residuals.append(call[2][0])) for one in body.layers
    ]
    with torch.no_grad():
        final = body(torch.tensor([PROMPT]), use_cache=False).last_hidden_state[0]
    for hook in hooks:
        hook.remove()

    before, programs = answer(model.llm), model.llm._service.runner.plan.programs()
    close(model.llm.hidden_states(PROMPT), final)
    with ThreadPoolExecutor(2) as threads:
        beside = threads.submit(answer, model.llm)
        close(model.llm.hidden_states(PROMPT, [-1, 0]), np.stack([residuals[-1], residuals[0]]))
    assert beside.result() == answer(model.llm) == before
    assert RESIDUALS not in [program.name for program in programs]


@pytest.mark.thorough
def test_hidden_states_of_several_threads_share_launches(models):
    model, prompts = models("qwen3_5"), [PROMPT[start:] for start in (0, 30, 60, 100)]
    asked = [(prompt, layers) for prompt in prompts for layers in (None, [0, 1])]
    with LLM(model.folder, dtype="float32", max_batch=4, max_context=256, spec="off") as llm:
        with ThreadPoolExecutor(len(asked)) as threads:
            together = list(threads.map(lambda pair: llm.hidden_states(*pair), asked))
        assert llm.stats()["prefill_steps"] < 2 * (3 + 2 + 2 + 1)
    for got, pair in zip(together, asked, strict=True):
        close(got, model.llm.hidden_states(*pair))


@families
def test_a_greedy_loop_under_jit_is_generate_and_transformers(models, kind):
    model = models(kind)
    f, prompts = model.llm.functional(), [PROMPT, PROMPT[40:100]]

    @jax.jit
    def greedy(weights, tokens, lengths):
        def one(carry, _):
            logits, state = f.step(weights, *carry)
            return (state, logits.argmax(-1)), logits

        read, state = f.prefill(weights, f.init_state(2, 160), tokens, lengths - 1)
        last = tokens[jnp.arange(2), lengths - 1]
        return read, jax.lax.scan(one, (state, last), length=GREEDY.max_tokens)[1].swapaxes(0, 1)

    tokens = np.array([ids + [0] * (len(PROMPT) - len(ids)) for ids in prompts])
    lengths = np.array([len(ids) for ids in prompts])
    read, made = map(np.asarray, greedy(f.weights, tokens, lengths))
    for row, out in enumerate(model.llm.generate(prompts, GREEDY)):
        assert made[row].argmax(-1).tolist() == out.token_ids
        want = their_logits(model.theirs, prompts[row] + out.token_ids[:-1])
        close(np.concatenate([read[row, : lengths[row] - 1], made[row]]), want)
    if kind != "dense":
        return

    name = "model.layers.1.self_attn.q_proj+k_proj+v_proj.weight"
    matrix = np.array(f.weights[name].dequantize(jnp.float32))
    matrix[-32:] *= -1
    edited = f.weights | {name: f.pack(name, matrix)}
    edited["model.norm.weight"] *= 2
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model.folder)
    theirs.model.layers[1].self_attn.v_proj.weight.data *= -1
    theirs.model.norm.weight.data *= 2
    changed = np.asarray(greedy(edited, tokens, lengths)[0])[0, :-1]
    close(changed, their_logits(theirs, PROMPT[:-1]))
    assert np.abs(changed - 2 * read[0, :-1]).max() > 0.1
    assert answer(model.llm)[0] == made[0].argmax(-1).tolist()


def test_a_step_past_the_context_or_the_vocabulary_gives_nan_from_then_on(models):
    model = models("dense")
    f, rows = model.llm.functional(), []
    state = f.init_state(2, 3)
    for tokens in ([5, 5], [6, VOCAB], [7, 7], [8, 8]):
        logits, state = f.step(f.weights, state, tokens)
        rows.append(np.asarray(logits))
    good, bad = np.stack(rows, axis=1)
    close(good[:3], their_logits(model.theirs, [5, 6, 7]))
    assert np.isnan(good[3]).all() and np.isnan(bad[1:]).all() and np.isfinite(bad[0]).all()


def test_kernels_do_not_overlap_where_the_caller_may_make_the_weights(models):
    f = models("dense").llm.functional()
    assert f._loaded.target.overlaps and not f._setup.compute.target.overlaps


def test_bad_arguments_are_refused_by_name(models):
    llm = models("dense").llm
    f = llm.functional()
    weights, state, table = f.weights, f.init_state(2, 3), "model.embed_tokens.weight"
    refusals = {
        "only token": lambda: llm.score([5]),
        r"texts\[1\]: the prompt is empty": lambda: llm.score(["ab", ""], context="X"),
        "2 texts but 3 contexts": lambda: llm.score(["a", "b"], ["a", "b", "c"]),
        "begin with one token": lambda: llm.score("a", context=" "),
        "300 tokens, more than the context": lambda: llm.score(PROMPT, PROMPT),
        "from -2 to 1, not 2": lambda: llm.hidden_states("a", [2]),
        "one or more indices": lambda: llm.hidden_states("a", 1),
        "takes one text": lambda: llm.hidden_states(["a", "b"]),
        "context must be from 1 to 512": lambda: f.init_state(1, 513),
        r"shape \[2\], not int32 \[2, 1\]": lambda: f.step(weights, state, [[1], [2]]),
        "1 to 3 tokens a row": lambda: f.prefill(weights, state, [[1] * 4] * 2),
        "did you mean 'model.norm.weight'": lambda: f.step(
            weights | {"model.norm": 1}, state, [1, 2]
        ),
        "make it with pack": lambda: f.step(weights | {table: np.ones((VOCAB, 96))}, state, [1, 2]),
        r"\[331, 96\], not \[2, 2\]": lambda: f.pack(table, np.eye(2)),
    }
    for message, call in refusals.items():
        with pytest.raises(RequestError, match=message):
            call()

"""Drafted = plain, in tokens and logprobs, whatever a drafter proposes."""

import contextlib
import itertools
from dataclasses import replace
from functools import partial

import pytest

from jaxinfer.engine.drafting import Choice
from jaxinfer.service import Service
from tests.support import scripted
from tests.support.checkpoints import write_tiny
from tests.support.constraints import Phases
from tests.support.families import VOCAB, write_family
from tests.support.kernels import ON_GPU, THOROUGH, thorough
from tests.support.packed import fewer_programs, stay_packed
from tests.support.serving import ask, forcing, ids, new_engine

pytestmark = [pytest.mark.optimised, pytest.mark.slow]

CONTEXT = 256
OPTIONS = {
    "max_batch": 3,
    "max_context": CONTEXT,
    "kv_cache_bytes": "128MiB" if ON_GPU else "8MiB",
}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "logit_bias": {5: 4.0, 9: 4.0}}
QUICK = pytest.mark.quick_unless_thorough
# Each k is a program to compile, so only a thorough run tries them all on every family.
CASES = [
    thorough(
        "qwen3", (2, 6) if THOROUGH else (2,), {"quant": "q8_0", "kv_dtype": "fp8"}, id="dense"
    ),
    pytest.param("qwen3_5_moe", (3, 7) if THOROUGH else (3,), {}, marks=QUICK, id="delta-moe"),
    # A usual run verifies Mamba in test_drafters.py, and latent attention in layers/.
    thorough("nemotron_h_latent", (1, 4), {}, id="mamba"),
    thorough("mistral4", (5,), {}, id="latent"),
    pytest.param("gpt_oss", (7,), {"kv_dtype": "fp8"}, marks=QUICK, id="windows"),
    thorough("gemma3", (7,), {}, id="gemma"),
    pytest.param(
        "qwen3",
        (3,),
        {"quant": "q4_0", "kv_dtype": "q8k_tq3v"},
        marks=pytest.mark.thorough,
        id="tq3v",
    ),
    pytest.param(
        "qwen3", (3,), {"quant": "nvfp4", "kv_dtype": "bfp8"}, marks=pytest.mark.thorough, id="bfp8"
    ),
]


def whole(service, requests):
    """Everything that a client sees, but for what the prefix cache supplied."""
    return [
        (out.token_ids, out.logprobs, out.text, out.finish_reason, out.usage.completion_tokens)
        for out in service.complete(requests)
    ]


class Pair:
    """One checkpoint, served without a drafter and with the scripted one."""

    def __init__(self, plain, drafted):
        self.plain, self.drafted = plain, drafted
        self.scripts = scripted.attach(drafted.runner)

    def check(self, requests, k, accepted, script=None, turns=None, **engine):
        """Rounds accept these many drafts in turn. Returns the replies and the engine's stats."""
        with new_engine(self.plain, prefix_cache=False):
            want = [reply for request in requests for reply in whole(self.plain, [request])]
        for request, (tokens, *_) in zip(requests, want, strict=True):
            spoilt = scripted.spoilt(tokens, accepted * len(tokens), VOCAB)
            self.scripts[tuple(request.prompt_token_ids)] = script or spoilt
        with new_engine(self.drafted, **engine):
            self.drafted.pin(k)
            if turns:
                self.drafted._engine._scheduler._decoding.choose = lambda *_: Choice(next(turns))
            assert whole(self.drafted, requests) == want
            return want, self.drafted.stats()


@pytest.mark.parametrize(("name", "lengths", "options"), CASES)
def test_drafting_changes_nothing(name, lengths, options, tmp_path, monkeypatch):
    """One test, so that parallel runs do not each compile the model."""
    formats_alone = options.get("kv_dtype") in ("q8k_tq3v", "bfp8")
    fewer_programs(monkeypatch, prefill=(1,))
    if formats_alone:
        stay_packed(monkeypatch)
    scripted.install(monkeypatch, CONTEXT)
    if name == "qwen3":
        folder = write_tiny(tmp_path, name, head_dim=64)
    else:
        folder = write_family(tmp_path, name, dtype="bfloat16", kernels=ON_GPU)
    plain = Service.open(folder, OPTIONS | options | {"spec": "off"}, progress=False)
    drafted = Service.open(
        folder, OPTIONS | options | {"spec": "ngram"}, progress=False, sweep=True
    )
    with contextlib.closing(plain), contextlib.closing(drafted):
        pair = Pair(plain, drafted)
        for k in range(1, 8) if THOROUGH and not formats_alone else lengths:
            check_every_acceptance(pair, k)
        check_drafts_past_the_end(pair, lengths[-1])
        check_a_changing_k(pair, lengths[-1])
        check_scored(pair, lengths[-1])
        if name in ("qwen3_5_moe", "gpt_oss") or (THOROUGH and not formats_alone):
            check_load(pair, lengths[0])
            check_constraints(pair, lengths[-1])


def check_every_acceptance(pair, k):
    """Rounds accept 0, 1, ... k drafts, and then all of that again, over a page's edge."""
    accepted = [*range(k + 1)]
    length, seen = 2 * sum(count + 1 for count in accepted), set()
    for index, settings in ((0, {}), (1, {"repetition_penalty": 1}), (2, PENALTIES)):
        request = ask(pair.plain, index, length, settings=settings, token_ids=ids(61, index))
        (reply,), stats = pair.check([request], k, accepted)
        by_position = [stats[f"accepted_{i}"] for i in range(1, k + 1)]
        assert by_position == [2 * (k - i) for i in range(k)]
        assert (stats["rounds"], stats["drafted"]) == (2 * k + 2, k * (2 * k + 2))
        seen.update(reply[0])
    assert len(seen) > length // 2


def check_drafts_past_the_end(pair, k):
    """An accepted run crosses a stop token, a stop string, max_tokens, and the context's end."""

    def check(prompt_length, max_tokens, **settings):
        request = ask(
            pair.plain, 0, max_tokens, settings=settings, token_ids=prompt[:prompt_length]
        )
        with new_engine(pair.plain):
            ((ahead, *_),) = whole(
                pair.plain, [ask(pair.plain, 0, 30, token_ids=request.prompt_token_ids)]
            )
        return pair.check([request], k, [k], script=ahead)[0][0]

    prompt = ids(CONTEXT, 7)
    tokens, _, text, *_ = check(20, 30)
    inside = next(i for i in range(k + 2, 30) if i % (k + 1) < k and tokens.index(tokens[i]) == i)
    assert check(20, 30, stop_token_ids=[tokens[inside]])[3:] == ("stop", inside + 1)
    assert check(20, 30, stop_token_ids=[tokens[1]], min_tokens=3)[0][1] != tokens[1]
    if text:
        assert check(20, 30, stop=[text[len(text) // 2 :][:3]])[3] == "stop"
    assert check(20, k + 2)[3:] == ("length", k + 2)
    for room in (2, k + 2, k + 3):
        assert check(CONTEXT - room, 30)[3:] == ("length", room)


def check_a_changing_k(pair, k):
    """Plain steps follow accepted drafts, and rounds follow plain steps."""
    request = ask(pair.plain, 2, 60, token_ids=ids(30, 3))
    pair.check([request], k, [k, 1], turns=itertools.cycle([k, 0, k, k, 0, 0]))


def check_scored(pair, k):
    """A forced reply takes the place of the drafts, so each round scores k + 1 tokens of it."""
    request = ask(pair.plain, 0, 3 * (k + 1) - 1, token_ids=ids(60, 5))
    want, _ = pair.check([request], k, [1])
    scored, stats = pair.check(forcing(pair.plain, [request], want), k, [0])
    assert scored == want
    assert (stats["steps"], stats["drafted"]) == (3, 0)


def check_constraints(pair, k):
    """A gate falls inside an accepted run, and masks then apply after each accepted draft."""
    request = ask(pair.plain, 2, 60, settings=PENALTIES, token_ids=ids(50, 4))
    ((free, *_),) = pair.check([request], k, [k])[0]
    for constraint in (partial(Phases, VOCAB, pause=free[9]), partial(Phases, VOCAB, pause=VOCAB)):
        constrained = replace(request, jobs=(replace(request.jobs[0], constraint=constraint),))
        ((tokens, *_),), stats = pair.check([constrained], k, [k, 1])
        assert (
            tokens[:3] == free[:3]
            and constraint().obeyed_by(tokens)
            and not constraint().obeyed_by(free)
        )
        assert stats["steps"] < 35


def check_load(pair, k):
    """Streams share rounds with others and with padding, come from the cache, and are preempted."""
    lengths, accepted = (1, 130, 63, 131), [k, 0, 1]
    requests = [ask(pair.plain, i, 25 - i, token_ids=ids(n, n // 2)) for i, n in enumerate(lengths)]
    assert pair.check(requests, k, accepted)[1]["cached_tokens"] == 128
    requests = [ask(pair.plain, i, 100, token_ids=ids(100, i)) for i in range(2)]
    for event, options in (("swaps", {}), ("replays", {"swap_bytes": 0})):
        stats = pair.check(requests, k, accepted, pages=7, **options)[1]
        assert stats[event] == 1 and stats["accepted"] > 20

"""Random arrivals, shared prefixes and cancellations in a small pool, audited at every step."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from jaxinfer.engine import constraint_manager, scheduler
from jaxinfer.engine.fair_queue import Caller
from jaxinfer.engine.runner import DraftLimits, Sampling
from tests.jaxinfer.engine.harness import Harness, job_of, prompt, solo
from tests.support.constraints import Phases
from tests.support.fake_runner import Costs, FakeRunner

CONTEXT = 500  # Not a whole number of pages.
SEEDS = range(100)
CALLERS = [Caller("a", "here")] * 3 + [Caller("a", "there"), Caller("b", "here")]
DRAFTERS = [
    DraftLimits("mtp", 3, pinned=3),
    DraftLimits("dflash", 3, reach=15),
    DraftLimits("draft", 3, catches_up=True),
    DraftLimits("draft", 3, catches_up=True, rereads=True),
]
# Drafting pays at some of these acceptance rates and batch sizes, so k changes under way.
COSTS = Costs({1: {0: 1, 1: 1.2, 3: 1.4}, 3: {0: 1, 1: 1.3}, 8: {0: 1}}, 0.2)


def random_job(rng):
    shared = prompt(rng.choice([0, 0, 64, 65, 130, 260, 440]), seed=rng.randrange(3))
    tokens = shared + prompt(rng.choice([0, 1, 2, 30, 60]), seed=rng.randrange(9)) or [7]
    sampling = Sampling(
        temperature=rng.choice([0, 1]),
        seed=rng.randrange(3),
        choice=rng.randrange(3),
        stop_token_ids=frozenset(rng.sample(range(1000), rng.choice([0, 0, 10]))),
        logprobs=rng.choice([None, 2]),
    )
    max_tokens = rng.choice([0, 1, 5, 70, 200, 400])
    logits = not max_tokens and rng.random() < 0.3
    scored = rng.choice([None, None, None, 1])
    hints = random.Random(len(tokens))  # Wrong ones too, which may cost only time.
    stable, shared_at = hints.choice([None, 0, 200, 900]), hints.choice([(), (len(shared), 70)])
    constraint = Phases if hints.random() < 0.3 else None
    return job_of(tokens, sampling, max_tokens, scored, logits, stable, shared_at, constraint)


def random_harness(rng, state_bytes):
    rows, drafting = rng.choice([1, 2, 8]), rng.choice([None, None, *DRAFTERS])
    runner = FakeRunner(
        context=CONTEXT,
        slots=rng.choice([2, 4, 8]),
        pages=rng.choice([8, 10, 14]),
        page_bytes=1,
        prefill_rows=rows,
        prefill_rows_beside_decode=min(rows, rng.choice([1, 2])),
        drafting=drafting,
        costs=COSTS if drafting and not drafting.pinned else None,
        acceptance=rng.choice([0.2, 0.4, 0.9]),
        state_bytes=state_bytes,
        snapshots=rng.choice([0, 1, 2, 3, 12]) if state_bytes else 0,
        burst=4 if rows == 2 else 1,
        stepwise=bool(state_bytes),
    )
    return Harness(
        runner,
        prefix_cache=rng.random() < 0.9,
        prefix_cache_bytes=rng.choice([None, None, 0, 3]),
        swap_bytes=rng.choice([0, 5, 1000]),
    )


def run_load(rng, state_bytes):
    h, jobs, cancelled = random_harness(rng, state_bytes), {}, set()
    while len(jobs) < 14:
        work = replace(random_job(rng), caller=rng.choice(CALLERS))
        jobs |= dict.fromkeys(h.submit_all([work] * rng.choice([1, 1, 3])), work)
        h.step(rng.choice([0, 1, 3, 40, 200]))
        if rng.random() < 0.3 and (live := [reply for reply in jobs if not reply.ended]):
            cancelled.add(reply := rng.choice(live))
            h.cancel(reply)
    h.finish()
    return h, jobs, cancelled


def check(reply, work, alone, cancelled):
    if cancelled:
        assert reply.end.finish_reason == "cancelled"
        assert reply.tokens == alone.tokens[: len(reply.tokens)]
        return
    assert (reply.tokens, reply.end.finish_reason) == (alone.tokens, alone.end.finish_reason)
    assert reply.events[0].prompt_logprobs == alone.events[0].prompt_logprobs
    assert np.array_equal(reply.end.logits, alone.end.logits)
    assert {event.cached_tokens for event in reply.events} == {reply.end.cached_tokens}
    assert reply.end.cached_tokens < len(work.prompt)


@pytest.mark.parametrize("state_bytes", [0, 2], ids=["attention", "recurrent"])
def test_every_reply_equals_its_solo_run_and_no_page_is_lost(state_bytes, monkeypatch):
    monkeypatch.setattr(constraint_manager, "_PATIENCE", 60)  # So the seed decides the run.
    monkeypatch.setattr(scheduler, "PATIENCE_STEPS", 8)  # So that callers preempt each other.
    totals = Counter()
    for seed in SEEDS:
        try:
            h, jobs, cancelled = run_load(random.Random(seed), state_bytes)
            for work, copies in itertools.groupby(jobs, jobs.get):
                alone = solo(work, CONTEXT, state_bytes)
                for reply in copies:
                    check(reply, work, alone, reply in cancelled)
            assert h["generated_tokens"] == sum(len(reply.tokens) for reply in jobs)
            assert h["cached_tokens"] == sum(reply.end.cached_tokens for reply in jobs)
            assert h["preemptions"] <= len(jobs), "thrashing"
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        totals.update(h.scheduler.stats())
        totals["catch_ups"] += len(h.runner.arguments("catch_up"))
        totals["peeks"] += len(h.runner.arguments("peek_drafts"))
        totals["restores"] += len(h.runner.arguments("restore_pages"))
    events = ["swaps", "restores", "replays", "cached_tokens", "pages_evicted", "cancelled"]
    events += ["accepted_3", "catch_ups", "peeks"]
    if state_bytes:
        events += ["snapshot_hits", "snapshots_evicted", "reread_tokens"]
    for event in events:
        assert totals[event] >= 20, f"too few {event} to prove anything"

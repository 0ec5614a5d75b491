"""The choice of k, on a device whose clock is the sum of its step costs."""

import logging
from dataclasses import replace
from functools import partial

import pytest

from jaxinfer.engine.runner import DraftLimits, Sampling
from tests.jaxinfer.engine.harness import Harness, job
from tests.support.constraints import Phases
from tests.support.fake_runner import Costs, FakeRunner

# Shaped like a GPU's, where drafts come nearly free at small batches, and like a CPU's.
CHEAP = Costs({1: {0: 8, 1: 9, 3: 11}, 8: {0: 9, 1: 11, 3: 15}, 32: {0: 13, 1: 20}}, 0.3)
DEAR = Costs({1: {0: 30, 1: 42, 3: 66}, 8: {0: 120}, 32: {0: 480}}, 60)
HEAD = DraftLimits("mtp", 3, suspect="it is a test's")
MODEL = DraftLimits("draft", 3, catches_up=True)
HYBRID_MODEL = DraftLimits("draft", 3, catches_up=True, rereads=True)


def harness(drafting, costs=CHEAP, acceptance=0.0, **options):
    options = {"slots": 32, "context": 1024, "costs": costs, **options}
    return Harness(FakeRunner(drafting=drafting, acceptance=acceptance, **options))


def seconds(h, streams, max_tokens=256):
    before = h.runner.spent
    for seed in range(streams):
        h.submit(job(100, max_tokens, seed))
    h.until(lambda: not h.scheduler.busy)
    return h.runner.spent - before


def lengths(h):
    return [k for _, k, _ in h.runner.arguments("speculate")]


@pytest.mark.parametrize("streams", [1, 8, 32])
@pytest.mark.parametrize(
    ("drafting", "costs"), [(HEAD, CHEAP), (HEAD, DEAR), (MODEL, CHEAP), (HYBRID_MODEL, DEAR)]
)
def test_a_poor_drafter_costs_under_five_percent(drafting, costs, streams):
    plain = seconds(harness(None, costs), streams)
    for acceptance in (0, 0.25):
        assert plain / seconds(harness(drafting, costs, acceptance), streams) > 0.95, acceptance


def test_a_drafter_that_is_never_right_soon_costs_under_one_percent():
    plain, useless = harness(None), harness(HEAD)
    seconds(plain, 1), seconds(useless, 1)
    assert 0.99 < seconds(plain, 1, 800) / seconds(useless, 1, 800) < 1


@pytest.mark.parametrize("drafting", [HEAD, MODEL, HYBRID_MODEL])
def test_a_good_drafter_gets_the_best_k_for_the_load(drafting):
    for streams, best, gain in ((1, 3, 2.2), (8, 3, 1.8), (32, 1, 1.15)):
        h = harness(drafting, acceptance=0.9)
        assert seconds(harness(None), streams) / seconds(h, streams) > gain
        assert lengths(h).count(best) > 0.8 * len(lengths(h))


def test_a_middling_drafter_gets_a_short_k():
    h = harness(HEAD, acceptance=0.35)
    seconds(h, 8)
    assert lengths(h).count(1) > 0.7 * h["steps"]


@pytest.mark.parametrize("drafting", [HEAD, MODEL])
def test_drafting_stops_and_starts_again_within_a_reply(drafting):
    h = harness(drafting, burst=4)
    reply = h.submit(job(100, 900))
    h.until(lambda: len(reply.ids) > 300)
    assert h["rounds"] < 0.2 * h["steps"]
    h.runner.acceptance = 0.95
    h.until(lambda: len(reply.ids) > 450)
    before = h["steps"]
    h.finish()
    assert h["steps"] - before < 450 / 3


def test_a_draft_model_stops_reading_long_prompts_for_short_replies():
    def later_seconds(drafting):
        h = harness(drafting, replace(CHEAP, catch_up_row=10), 0.9, script=[*range(15), 99])
        for seed in range(20):
            before = h.runner.spent
            h.run(job(900, 100, seed, sampling=Sampling(stop_token_ids=frozenset([99]))))
        return h.runner.spent - before

    assert later_seconds(MODEL) == later_seconds(None)


def test_trials_of_masked_streams_are_judged_and_paid_for():
    costs, constraint = Costs({1: {0: 30, 3: 63}}), partial(Phases, free=1, strict=1000)
    plain, tried = harness(None, costs, slots=1), harness(HEAD, costs, slots=1)
    for h in plain, tried:
        h.run(job(10, 900, constraint=constraint))
    assert plain.runner.spent / tried.runner.spent > 0.95
    assert tried["rounds"] >= len(lengths(tried)) // 2 > 3


def test_counters_are_by_position_and_stop_at_the_replys_length():
    h = harness(DraftLimits("mtp", 3, pinned=3), None, acceptance=1)
    h.run(job(10, 10))  # Two whole rounds, and one with room for a single draft.
    assert [h[f"drafted_{i}"] for i in (1, 2, 3)] == [3, 2, 2]
    assert (h["rounds"], h["drafted"], h["accepted"]) == (3, 7, 7)


def test_a_draft_model_reads_a_shared_prompt_once_and_holds_up_nobody():
    h = harness(DraftLimits("draft", 3, pinned=3, catches_up=True), None, 0.5, prefill_rows=2)
    first = h.submit(job(5, 400))
    h.until(lambda: first.ids)
    h.submit(job(650, 5, seed=1)), h.submit(job(660, 5, seed=1))
    h.finish()
    assert sum(map(len, h.runner.arguments("catch_up"))) == 1 + 11 + 1
    launches = [name for name, _ in h.runner.calls if name in ("catch_up", "speculate")]
    assert "catch_up catch_up" not in " ".join(launches)


@pytest.mark.parametrize(("acceptance", "warnings"), [(0, 1), (0.3, 0)])
def test_a_useless_drafter_draws_one_warning(acceptance, warnings, caplog):
    with caplog.at_level(logging.WARNING):
        seconds(harness(HEAD, acceptance=acceptance), 8, 800)
    assert len(caplog.records) == warnings
    assert all("mtp" in line and "it is a test's" in line for line in caplog.messages)

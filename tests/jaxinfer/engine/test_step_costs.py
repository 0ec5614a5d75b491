"""The engine learns what steps cost from a device that tells it nothing, and whose times vary."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from tests.jaxinfer.engine.harness import job, solo
from tests.jaxinfer.engine.test_drafting import CHEAP, HEAD, MODEL, harness, seconds
from tests.support.constraints import Phases
from tests.support.fake_runner import Costs

# How the host's time relates to the device's. At `launch=7` it has little to spare.
HOSTS = {"quick": {}, "busy": {"launch": 7}, "blocked": {"blocking": True}}


def ks(h):
    """The k of each launch so far."""
    steps = (call for call in h.runner.calls if call[0] in ("decode", "burst", "speculate"))
    return [argument[1] if name == "speculate" else 0 for name, argument in steps]


def shares(h, work):
    """The share of the job's launches that had each k."""
    before = len(ks(h))
    h.run(work)
    new = ks(h)[before:]
    return Counter({k: count / len(new) for k, count in Counter(new).items()})


def elapsed(h, work):
    before = h.runner.now
    h.run(work)
    return h.runner.now - before


@pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)
@pytest.mark.parametrize(
    ("steps", "best"),
    [({0: 8, 1: 9, 3: 11}, 3), ({0: 8, 1: 9, 3: 24}, 1), ({0: 8, 1: 17, 3: 30}, 0)],
)
def test_the_best_k_is_found_from_unknown_costs(steps, best, host):
    h = harness(HEAD, Costs({1: steps}, **host), 0.8, slots=1)
    assert shares(h, job(10, 900))[best] > 0.9


@pytest.mark.parametrize("host", [*HOSTS.values(), {"launch": 12}], ids=[*HOSTS, "late"])
def test_trials_keep_to_their_budget_whichever_of_host_and_device_waits(host):
    costs = Costs({1: {0: 8, 1: 14, 3: 20}}, **host)
    plain, useless = harness(None, costs, slots=1), harness(HEAD, costs, slots=1)
    useless.run(job(10, 900))
    assert elapsed(plain, job(10, 900)) / elapsed(useless, job(10, 900)) > 0.99
    assert useless["rounds"] > 16


def test_a_first_reply_starts_plain_and_loses_little_to_a_useless_drafter():
    costs = Costs({1: {0: 8, 1: 12, 3: 14}})
    plain, h = (harness(drafting, costs, slots=1, burst=4) for drafting in (None, HEAD))
    assert seconds(plain, 1, 128) / seconds(h, 1, 128) > 0.97
    assert ks(h)[:3] == [0, 0, 0]
    assert [k for k in ks(h)[:-4] if k] == [1]  # The reply ends in single steps.


@pytest.mark.parametrize(("acceptance", "share"), [(0, 0.99), (0.5, 0.95), (0.9, 0.95)])
def test_a_host_too_slow_for_single_steps_misleads_nothing(acceptance, share):
    """Milliseconds of a 35B-A3B on an H100. `share` is of the best fixed k's speed."""
    costs = Costs({1: {0: 1.57, 1: 2.1, 3: 3.0}}, launch=4.2)
    plain, h = (harness(one, costs, acceptance, slots=1, burst=4) for one in (None, HEAD))
    h.run(job(10, 256))
    times = [sum(elapsed(one, job(10, 256, seed)) for seed in range(8)) for one in (plain, h)]
    best = max(sum(acceptance**i for i in range(k + 1)) / ms for k, ms in costs.steps[1].items())
    assert times[0] / times[1] > share * best * costs.steps[1][0]


@pytest.mark.parametrize(("acceptance", "best"), [(0, 0), (0.9, 3)])
@pytest.mark.parametrize("masked", [False, True])
def test_single_steps_of_a_slow_host_are_not_compared_with_bursts(masked, acceptance, best):
    """A very short reply takes single steps, and so does a masked one."""
    costs = Costs({1: {0: 1.57, 1: 2.1, 3: 3.0}}, launch=4.7)
    h = harness(HEAD, costs, acceptance, slots=1, burst=4)
    constraint = partial(Phases, free=1, strict=1000) if masked else None
    h.run(job(10, 600))
    for seed in range(4):
        for _ in range(3):
            h.run(job(10, 20 if masked else 4, seed, constraint=constraint))
        assert shares(h, job(10, 400, seed))[best] > 0.75


@pytest.mark.parametrize("drafting", [HEAD, MODEL])
def test_a_slow_first_call_of_each_program_misleads_nothing(drafting):
    h, called = harness(drafting, acceptance=0.9), set()
    h.runner.slowdown = lambda k, _: 1 if k in called else called.add(k) or 1000
    assert shares(h, job(10, 100))[3] > 0.5
    assert shares(h, job(10, 900, seed=1))[3] > 0.9


@pytest.mark.parametrize(
    ("drafting", "acceptance", "inflated", "misled", "best"),
    [
        (HEAD, 0.9, {1, 3}, 0, 3),
        (HEAD, 0.9, {3}, 1, 3),
        (HEAD, 0.05, {0}, 1, 0),
        (MODEL, 0.9, {1, 3}, 0, 3),
        (MODEL, 0.9, {None}, 0, 3),
    ],
)
def test_the_choice_recovers_from_inflated_samples(drafting, acceptance, inflated, misled, best):
    h = harness(drafting, Costs({1: {0: 8, 1: 11, 3: 14}}, 5), acceptance, slots=1)
    h.runner.slowdown = lambda k, _: 100 if k in inflated else 1
    for seed in (0, 1):
        h.run(job(100, 20, seed))
    assert shares(h, job(100, 300, seed=2))[misled] > 0.8
    h.runner.slowdown = lambda k, _: 1
    h.run(job(100, 900, seed=3))
    assert shares(h, job(100, 900, seed=4))[best] > 0.8


def test_a_moment_of_load_stops_drafting_only_briefly():
    h = harness(HEAD, acceptance=0.9)
    reply = h.submit(job(10, 1000))
    h.until(lambda: len(reply.ids) > 100)
    h.runner.slowdown = lambda k, _: 10 if k else 1
    h.until(lambda: ks(h)[-5:] == [0] * 5)
    h.runner.slowdown, before = (lambda k, _: 1), len(ks(h))
    h.finish()
    assert ks(h)[before:].count(0) < 80


@pytest.mark.parametrize("order", [(17_000, 10), (10, 17_000)])
@pytest.mark.parametrize(("acceptance", "best"), [(0.9, 3), (0.1, 0)])
def test_long_and_short_contexts_are_not_compared(order, acceptance, best):
    costs = Costs({1: {0: 8, 1: 12, 3: 15}})
    h = harness(HEAD, costs, acceptance, slots=1, context=18_000, prefill_rows=64)
    h.runner.slowdown = lambda _, context: 1 + context / 2000
    for length in order:
        h.run(job(length, 60))
    for length in order:
        assert shares(h, job(length, 60))[best] > 0.8


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("acceptance", "gain"), [(0.9, 2.2), (0.05, 0.95)])
def test_noisy_times_cost_little_and_change_no_token(acceptance, gain, seed):
    """A tenth of the launches take five times as long. The gain is counted without the noise."""
    rng, work = random.Random(seed), job(10, 900)
    h = harness(HEAD, replace(CHEAP, launch=3), acceptance)
    h.runner.slowdown = lambda k, _: rng.uniform(1, 1.3) * (5 if rng.random() < 0.1 else 1)
    assert h.run(work).ids == solo(work).ids
    assert 900 * CHEAP.steps[1][0] / sum(CHEAP.steps[1][k] for k in ks(h)) > gain

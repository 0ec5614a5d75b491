"""Who gets the next slot, when somebody has a backlog."""

import pytest

from jaxinfer.engine.fair_queue import Caller, FairQueue
from jaxinfer.engine.runner import Sampling
from jaxinfer.engine.scheduler import PATIENCE_STEPS
from tests.jaxinfer.engine.harness import Harness, job, solo
from tests.support.fake_runner import FakeRunner

HOG = Caller("a", "here")
OTHERS = {"key": Caller("b", "here"), "address": Caller("a", "there")}


def backlog(count, tokens, caller=HOG):
    samplings = (Sampling(temperature=1, choice=choice) for choice in range(count))
    return [job(70, tokens, sampling=sampling, caller=caller) for sampling in samplings]


def drain(queue):
    """Each item finishes before the next starts."""
    order = []
    while queue:
        order.append(item := queue.peek())
        queue.start(item)
        queue.remove(item)
    return order


def test_a_key_gets_no_more_turns_for_having_more_addresses():
    queue = FairQueue()
    for item in ("ax1", "ax2", "ay1", "az1", "bx1", "bx2"):
        queue.add(item, Caller(item[0], item[1]), request=item)
    assert drain(queue) == ["ax1", "bx1", "ay1", "bx2", "az1", "ax2"]
    assert not any(value for name, value in vars(queue).items() if not isinstance(value, int))


def test_requests_from_one_address_take_turns():
    queue = FairQueue(turn=2)
    for item in ("a1", "a2", "a3", "a4", "a5", "b1", "c1", "c2"):
        queue.add(item, HOG, request=item[0])
    assert drain(queue) == ["a1", "a2", "b1", "c1", "c2", "a3", "a4", "a5"]


@pytest.mark.parametrize("other", OTHERS)
def test_a_lone_caller_has_every_slot_and_a_newcomer_gets_the_next(other):
    h = Harness(FakeRunner(slots=4))
    queued = [h.submit(work) for work in backlog(24, 10)]
    h.step()
    assert h["running"] == 4
    newcomer = h.submit(job(5, 3, caller=OTHERS[other]))
    h.until(lambda: newcomer.ended)
    assert sum(reply.ended for reply in queued) == 4
    h.finish()
    assert h["preemptions"] == 0


def test_a_large_request_lets_others_from_its_address_pass():
    h = Harness(FakeRunner(slots=4))
    choices = h.submit_all(backlog(24, 10))
    h.step()
    assert h["running"] == 4
    newcomer = h.submit(job(5, 3, caller=HOG))
    h.until(lambda: newcomer.ended)
    assert sum(reply.ended for reply in choices) == 4


def test_small_requests_do_not_starve_a_large_one():
    h = Harness(FakeRunner(slots=4))
    choices = h.submit_all(backlog(12, 5))
    while not all(reply.ended for reply in choices):
        while h["waiting"] < 16:
            h.submit(job(5, 5, caller=HOG))
        h.step()
        assert h["steps"] < 100


@pytest.mark.parametrize("caller", [*OTHERS.values(), HOG], ids=[*OTHERS, "large request"])
@pytest.mark.parametrize(
    ("runner", "swap_bytes"),
    [({}, 0), ({"state_bytes": 8, "snapshots": 4}, 2**20), ({"slots": 5, "pages": 9}, 2**20)],
    ids=["replay", "swap", "full pool"],
)
def test_long_replies_make_way_and_are_unchanged(caller, runner, swap_bytes):
    h = Harness(FakeRunner(**{"slots": 4, "context": 384} | runner), swap_bytes=swap_bytes)
    jobs = [*backlog(4, 160), job(130, 3, seed=1, caller=caller)]
    long = h.submit_all(jobs[:-1])
    h.step(3)
    newcomer = h.submit(jobs[-1])
    h.until(lambda: newcomer.ended, limit=PATIENCE_STEPS + 20)
    assert h["preemptions"] and not any(reply.ended for reply in long)
    h.finish()
    for work, reply in zip(jobs, [*long, newcomer], strict=True):
        assert reply.ids == solo(work, state_bytes=runner.get("state_bytes", 0)).ids


def test_equals_never_preempt_each_other():
    h = Harness(FakeRunner(slots=3))
    for caller in (HOG, OTHERS["key"]):
        for work in backlog(3, 2 * PATIENCE_STEPS + 10, caller):
            h.submit(work)
    h.until(lambda: h["steps"] > 2 * PATIENCE_STEPS)
    assert h["preemptions"] == 0

import threading
from functools import partial

import pytest

from jaxinfer.engine.runner import DraftLimits
from jaxinfer.errors import InternalError, RequestError
from tests.jaxinfer.engine.harness import Harness, job, solo
from tests.support.constraints import Phases
from tests.support.fake_runner import FakeRunner

DRAFTING = DraftLimits("mtp", 3, pinned=3)


@pytest.mark.parametrize(
    "runner",
    [
        {},
        {"burst": 4},
        {"burst": 4, "stepwise": True},
        {"burst": 4, "stepwise": True, "drafting": DRAFTING},
    ],
)
def test_a_stream_runs_freely_to_its_gate_and_obeys_its_masks_after_it(runner):
    plain = solo(job(10, 80)).ids
    for pause, first in ((plain[12], 13), (-1, 20)):
        constraint, h = partial(Phases, pause=pause), Harness(FakeRunner(**runner))
        reply = h.run(job(10, 80, constraint=constraint)).ids
        assert reply[:first] == plain[:first] and reply != plain and constraint().obeyed_by(reply)
        assert reply == solo(job(10, 80, constraint=constraint)).ids
        assert [kind for _, kind in h.runner.arguments("constrain")].count("Free") == 2


def test_a_masked_stream_gains_from_drafts():
    script = [1, 2, 3] * 30
    h = Harness(FakeRunner(script=script, drafting=DRAFTING, acceptance=1))
    assert h.run(job(10, 90, constraint=partial(Phases, free=1, strict=100))).ids == script
    assert h["steps"] <= 24 and h["accepted"] == h["drafted"]


def test_a_masked_stream_is_admitted_only_with_the_pages_that_it_will_ask_for():
    for length in range(52, 62):
        h = Harness(FakeRunner(drafting=DRAFTING, pages=4, context=256, acceptance=0))
        h.submit(job(130, 55))
        h.submit(job(length, 4, seed=1, constraint=partial(Phases, free=1)))
        h.finish()
        assert h["preemptions"] <= 1


def test_a_slow_constraint_holds_up_no_other_stream_and_can_be_cancelled():
    release, h = threading.Event(), Harness()
    slow = h.submit(job(10, 50, constraint=lambda: release.wait(60) and Phases()))
    h.step(5)
    other = h.submit(job(600, 40, seed=1))
    h.until(lambda: other.ended)
    assert other.ids == solo(job(600, 40, seed=1)).ids and not slow.ids
    h.cancel(slow)
    release.set()
    h.finish()


@pytest.mark.parametrize("error", [RequestError("too hard"), KeyError("secret")])
def test_a_constraint_that_fails_ends_its_own_job_alone(error, caplog):
    class Failing(Phases):
        def next(self, reply, drafts):
            if len(reply) > 25:
                raise error
            return super().next(reply, drafts)

    h = Harness()
    failing, other = h.submit(job(10, 50, constraint=Failing)), h.submit(job(10, 50, seed=1))
    h.finish()
    whose = RequestError if isinstance(error, RequestError) else InternalError
    assert isinstance(failing.end.error, whose) and len(failing.ids) == 26
    assert len(other.ids) == 50 and "secret" not in str(failing.end.error) + caplog.text

"""Where a change of weights falls among the jobs."""

import threading
from contextlib import closing
from queue import SimpleQueue

import pytest

from jaxinfer import EngineError
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.jobs import Job
from jaxinfer.engine.rewrite import Rewrite
from jaxinfer.engine.runner import Sampling
from jaxinfer.service.waiting import Waiter
from tests.support.fake_runner import FakeRunner
from tests.support.notebooks import interrupt, interrupted


def submit(engine, log, name, tokens):
    job = Job(range(130), Sampling(), tokens)
    return engine.submit(job, lambda event: log.put((name, event)))


def test_it_follows_every_earlier_job_even_if_preempted_and_precedes_every_later_one():
    log, runner, go = SimpleQueue(), FakeRunner(slots=3, context=384, pages=6), threading.Event()
    runner.on_call = lambda *_: go.wait(10)
    with closing(Engine(runner)) as engine:
        for tokens in (200, 200, 5, 5):
            submit(engine, log, "early", tokens)
        engine.rewrite(Rewrite(lambda: log.put(("rewrite", None))))
        submit(engine, log, "late", 1)
        go.set()
        early = list(iter(lambda: log.get(timeout=10), ("rewrite", None)))
        late = log.get(timeout=10)
        assert {name for name, _ in early} == {"early"} and engine.stats()["preemptions"]
        assert [event.finish_reason for _, event in early if event.terminal] == ["length"] * 4
        assert (late[0], late[1].cached_tokens) == ("late", 0)
    engine._scheduler.audit()


@pytest.mark.parametrize("how", ["interrupt", "close"])
def test_one_that_is_still_waiting_never_runs(how):
    log, ran = SimpleQueue(), []
    with closing(Engine(FakeRunner(step_delay=0.05))) as engine:
        submit(engine, SimpleQueue(), "long", 1000)
        threading.Timer(0.1, interrupt if how == "interrupt" else engine.close).start()
        with interrupted() if how == "interrupt" else pytest.raises(EngineError, match="closed"):
            Waiter(None, shown=False).see_through(engine, Rewrite(lambda: ran.append(True)))
        if how == "interrupt":
            submit(engine, log, "late", 1)
            assert log.get(timeout=10)[1].finish_reason == "length"
    assert not ran

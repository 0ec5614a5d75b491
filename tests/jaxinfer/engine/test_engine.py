"""The thread: delivery, hang-ups, closing and failure."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxinfer.engine.engine import Engine
from jaxinfer.errors import EngineError, RequestError
from tests.jaxinfer.engine.harness import Reply, job, solo
from tests.support.fake_runner import FakeRunner

TIMEOUT = 30


class Awaited(Reply):
    def __init__(self):
        super().__init__()
        self._ended = threading.Event()

    def __call__(self, event):
        super().__call__(event)
        if event.terminal:
            self._ended.set()

    def wait(self):
        assert self._ended.wait(TIMEOUT), "the job never ended"
        return self


class Gate:
    """Holds the engine's thread inside its `count`th call of a runner method."""

    def __init__(self, runner, method, count):
        self.reached, self.opened = threading.Event(), threading.Event()

        def hold(called, _):
            if called == method and len(runner.arguments(method)) == count - 1:
                self.reached.set()
                self.opened.wait(TIMEOUT)

        runner.on_call = hold

    def __enter__(self):
        assert self.reached.wait(TIMEOUT)

    def __exit__(self, *_):
        self.opened.set()


@pytest.fixture
def open_engine():
    engines = []

    def open_engine(runner):
        engines.append(Engine(runner))
        return engines[-1]

    yield open_engine
    for engine in engines:
        engine.close()


def submit(engine, work):
    reply = Awaited()
    reply.handle = engine.submit(work, reply)
    return reply


def test_jobs_from_many_threads_equal_their_solo_runs(open_engine):
    engine = open_engine(FakeRunner(slots=4, context=512, pages=10))
    jobs = [job(20 + 15 * i, 150, seed=i % 3) for i in range(16)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda work: submit(engine, work).wait(), jobs))
    assert [reply.ids for reply in replies] == [solo(work).ids for work in jobs]
    stats = engine.stats()
    assert (stats["generated_tokens"], stats["running"], stats["pages_in_use"]) == (2400, 0, 0)


def test_a_refused_job_harms_nothing(open_engine):
    engine = open_engine(FakeRunner())
    with pytest.raises(RequestError):
        submit(engine, job(0, 1))
    assert len(submit(engine, job(5, 3)).wait().ids) == 3


@pytest.mark.parametrize(("method", "length"), [("decode", 5), ("prefill", 2000)])
def test_nothing_is_launched_after_a_hang_up(open_engine, method, length):
    runner = FakeRunner(slots=2, prefill_rows=2)
    gate, engine = Gate(runner, method, 5), open_engine(runner)
    replies = [submit(engine, job(length, 1000)) for _ in range(3)]
    with gate:
        for reply in replies * 2:
            reply.handle.cancel()
    assert [reply.wait().end.finish_reason for reply in replies] == ["cancelled"] * 3
    assert (len(runner.arguments(method)), engine.stats()["pages_in_use"]) == (5, 0)


def test_cancelling_a_finished_job_does_nothing(open_engine):
    engine = open_engine(FakeRunner())
    reply = submit(engine, job(5, 3)).wait()
    reply.handle.cancel()
    submit(engine, job(5, 3)).wait()
    engine.close()
    reply.handle.cancel()
    assert (reply.end.finish_reason, engine.stats()["cancelled"]) == ("length", 0)


def test_close_ends_running_and_queued_jobs_and_refuses_more(open_engine):
    engine = open_engine(FakeRunner(slots=1, step_delay=0.02))
    replies = [submit(engine, job(5, 2000)) for _ in range(3)]
    engine.close()
    assert [str(reply.end.error) for reply in replies] == ["the engine is closed"] * 3
    assert not engine.failed
    with pytest.raises(EngineError, match="closed"):
        submit(engine, job(5, 1))


def test_a_sink_may_close_the_engine(open_engine):
    engine, reply = open_engine(FakeRunner()), Awaited()
    engine.submit(job(5, 2000), lambda event: (engine.close(), reply(event)))
    assert str(reply.wait().end.error) == "the engine is closed"


@pytest.mark.parametrize(
    "method",
    ["set_pages", "prefill", "score", "start", "decode", "result", "save_pages", "restore_pages"],
)
def test_a_runner_failure_ends_every_job(open_engine, method):
    runner, submitted = FakeRunner(slots=2, context=512, pages=8), threading.Event()

    def fail(called, _):
        submitted.wait(TIMEOUT)
        if called == method:
            raise MemoryError("out of device memory\nand a long dump")

    runner.on_call = fail
    engine = open_engine(runner)
    replies = [submit(engine, job(100, 400, seed, prompt_logprobs=0)) for seed in range(4)]
    submitted.set()
    # A swap is restored only once the oldest job has finished.
    for reply in replies[method == "restore_pages" :]:
        assert isinstance(reply.wait().end.error, EngineError)
        assert str(reply.end.error) == "the engine failed: MemoryError: out of device memory"
    assert engine.failed
    with pytest.raises(EngineError, match="out of device memory"):
        submit(engine, job(5, 1))


def test_the_engine_imports_no_jax():
    code = "import sys, jaxinfer.engine.engine; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

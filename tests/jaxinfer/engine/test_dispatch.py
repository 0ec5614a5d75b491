"""Two replicas behind one service."""

import threading

import pytest

from jaxinfer import SamplingParams
from jaxinfer.engine.dispatch import Dispatcher
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.weight_update import WeightUpdate
from jaxinfer.errors import EngineError, RequestError
from jaxinfer.service import Service
from jaxinfer.startup.replicas import Replicas
from tests.jaxinfer.engine.harness import Reply, job, prompt, solo
from tests.serve.harness import wait_until
from tests.support.fake_runner import FakeRunner


class Gated(FakeRunner):
    """Takes no step until it is opened."""

    plan, weights_ready_at, compiling = None, 0, None

    def __init__(self):
        super().__init__(slots=4)
        self.gate = threading.Event()
        self.on_call = lambda *_: self.gate.wait()

    def close(self):
        pass


@pytest.fixture
def runners():
    return [Gated(), Gated()]


@pytest.fixture
def dispatcher(runners):
    made = Dispatcher([Engine(runner) for runner in runners], runners[0].limits, True)
    yield made
    release(runners)
    made.close()


@pytest.fixture
def service(runners):
    made = Service(Replicas(runners, runners, {}))
    yield made
    release(runners)
    made.close()


def release(runners):
    for runner in runners:
        runner.gate.set()


def submit(dispatcher, *jobs):
    replies = [Reply() for _ in jobs]
    for one, reply in zip(jobs, replies, strict=True):
        dispatcher.submit(one, reply)
    return replies


def finish(replies):
    wait_until(lambda: all(reply.ended for reply in replies))
    return replies


def loads(dispatcher):
    return [len(replica.unfinished) for replica in dispatcher.replicas]


def test_load_is_spread_and_counters_add_up(dispatcher, runners):
    jobs = [job(100, 10, seed) for seed in range(12)]
    replies = submit(dispatcher, *jobs)
    assert loads(dispatcher) == [6, 6]
    release(runners)
    assert [reply.ids for reply in finish(replies)] == [solo(one).ids for one in jobs]
    stats = dispatcher.stats()
    assert (stats["jobs"], stats["generated_tokens"], stats["running"]) == (12, 120, 0)
    assert stats["pages_total"] == 2 * runners[0].limits.pages and loads(dispatcher) == [0, 0]


def test_a_shared_prompt_stays_together_until_that_would_starve_a_replica(dispatcher):
    submit(dispatcher, *[job(700, 5)] * 3)
    assert loads(dispatcher) == [3, 0]
    submit(dispatcher, *[job(700, 5)] * 3)
    assert loads(dispatcher) == [3, 3]


def test_no_job_waits_for_its_prefix_while_a_slot_is_free(dispatcher):
    submit(dispatcher, *[job(700, 5)] * 3, *[job(700, 5, seed=1)] * 3, job(700, 5))
    assert loads(dispatcher) == [4, 3]
    submit(dispatcher, job(700, 5))
    assert loads(dispatcher) == [4, 4]


def test_each_turn_finds_its_conversation(dispatcher, runners):
    release(runners)
    for seed in range(3):
        finish(submit(dispatcher, job(200, 2, seed)))
    assert all(runner.calls for runner in runners)
    for seed in (2, 0, 0, 1):
        (reply,) = finish(submit(dispatcher, job(250, 2, seed)))
        assert reply.end.cached_tokens == 192


def test_each_salt_finds_its_own_replica(dispatcher, runners):
    release(runners)
    for salt, cached in ((b"a", 0), (b"b", 0), (b"b", 192), (b"a", 192)):
        (reply,) = finish(submit(dispatcher, job(200, 2, salt=salt)))
        assert reply.end.cached_tokens == cached
    assert [replica.engine.stats()["jobs"] for replica in dispatcher.replicas] == [2, 2]


def test_a_job_that_one_replica_refuses_cancels_its_request_on_the_other(dispatcher, runners):
    with pytest.raises(RequestError):
        dispatcher.submit_all([(job(10, 500), first := Reply()), (job(5000, 1, seed=1), Reply())])
    release(runners)
    assert finish([first])[0].end.finish_reason == "cancelled" and loads(dispatcher) == [0, 0]


def test_a_refused_job_is_no_load(dispatcher):
    with pytest.raises(RequestError):
        submit(dispatcher, job(5000, 1))
    assert loads(dispatcher) == [0, 0]


def test_an_update_runs_once_between_the_jobs_of_all_replicas(dispatcher, runners):
    before, seen = submit(dispatcher, job(200, 5), job(200, 5, seed=1)), []
    dispatcher.update_weights(
        update := WeightUpdate(lambda: seen.append([r.ended for r in before + after]))
    )
    after = submit(dispatcher, job(200, 5), job(200, 5, seed=1))
    runners[0].gate.set()
    finish(before[:1])
    runners[1].gate.set()
    assert [reply.end.cached_tokens for reply in finish(after)] == [0, 0]
    assert seen == [[True, True, False, False]] and update.ended and update.error is None


def test_withdrawing_an_update_frees_the_replica_that_waits(dispatcher, runners):
    submit(dispatcher, job(10, 5))
    dispatcher.update_weights(update := WeightUpdate(pytest.fail))
    runners[1].gate.set()
    later = submit(dispatcher, job(10, 5, seed=1))
    assert update.withdraw()
    assert finish(later)[0].end.finish_reason == "length"


def test_a_failed_update_stops_every_replica(dispatcher, runners):
    release(runners)
    dispatcher.update_weights(WeightUpdate(lambda: 1 / 0))
    for reply in finish(submit(dispatcher, job(10, 5), job(10, 5, seed=1))):
        assert "failed midway" in str(reply.end.error)


def test_a_failure_ends_the_update_that_waits_for_that_replica(dispatcher, runners):
    runners[0].on_call = lambda *_: runners[0].gate.wait() / 0
    submit(dispatcher, job(10, 5))
    dispatcher.update_weights(update := WeightUpdate(pytest.fail))
    release(runners)
    wait_until(lambda: update.ended)
    assert isinstance(update.error, EngineError)


def ask(service, n):
    return service.prepare(token_ids=prompt(10), params=SamplingParams(max_tokens=3, n=n))


def test_the_queue_bound_counts_all_slots(service, runners):
    release(runners)
    service.max_queue = 1
    assert sum(bool(delta.finish_reason) for delta in service.stream(ask(service, 9))) == 9
    with pytest.raises(RequestError, match="holds 9 choices"):
        next(service.stream(ask(service, 10)))


def test_one_replica_that_fails_fails_the_service(service, runners):
    release(runners)
    runners[1].on_call = lambda *_: 1 / 0
    for n in (2, 1, 1):
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            service.complete([ask(service, n)])
    assert not service.healthy


def test_the_watchdog_sees_one_stuck_replica_beside_a_busy_one(service, runners):
    runners[1].gate.set()
    service.watch(0.3)
    submit(service._engine, job(10, 5))

    def failed():
        finish(submit(service._engine, job(10, 5, seed=1)))
        return not service.healthy

    wait_until(failed)

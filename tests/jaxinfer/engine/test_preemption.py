"""A dry pool, and cancellation in every state."""

import pytest

from jaxinfer.engine.runner import Sampling
from jaxinfer.errors import EngineError
from tests.jaxinfer.engine.harness import Harness, Reply, job, solo
from tests.support.fake_runner import FakeRunner

OLD, NEW = job(100, 400, seed=1), job(100, 400, seed=2)  # Each grows to the whole pool.


def small(**options):
    return Harness(FakeRunner(context=512, pages=8), **options)


@pytest.mark.parametrize(
    ("swap_bytes", "swaps", "replays"), [(4096, 1, 0), (4095, 0, 1), (0, 0, 1)]
)
def test_the_newest_is_preempted_once_and_undisturbed(swap_bytes, swaps, replays):
    h = small(swap_bytes=swap_bytes)
    old, new = h.submit(OLD), h.submit(NEW)
    h.until(lambda: h["preemptions"])
    paused_at = len(new.ids)
    h.until(lambda: old.ended)
    assert len(new.ids) == paused_at > 100
    h.finish()
    assert (old.ids, new.ids) == (solo(OLD).ids, solo(NEW).ids)
    assert (h["preemptions"], h["swaps"], h["replays"]) == (1, swaps, replays)
    assert h["steps"] == 800 - (paused_at if swaps else 0)
    assert (h["generated_tokens"], new.end.cached_tokens) == (800, 0)


def test_a_stream_that_is_about_to_end_spares_the_victim():
    h = Harness(FakeRunner(context=256, pages=4))
    # The first needs a third page just as the second's last step is in flight.
    h.submit(job(64, 100, seed=1))
    h.submit(job(64, 65, seed=2))
    h.finish()
    assert (h["preemptions"], len(h.runner.arguments("decode")[0])) == (0, 2)


def test_preempted_work_resumes_before_new_work():
    h = small()
    h.submit(OLD)
    victim = h.submit(NEW)
    h.until(lambda: h["preemptions"])
    paused_at = len(victim.ids)
    tiny = h.submit(job(2, 1))
    h.until(lambda: tiny.ended)
    assert len(victim.ids) > paused_at


def test_a_swapped_choice_shares_its_prefix_again():
    h = Harness(FakeRunner(context=512, pages=9))
    jobs = [job(260, 240, sampling=Sampling(temperature=1, choice=choice)) for choice in (0, 1)]
    replies = [h.submit(work) for work in jobs]
    h.finish()
    assert [reply.ids for reply in replies] == [solo(work).ids for work in jobs]
    assert [len(pages) for pages in h.runner.arguments("save_pages")] == [4, 2]
    assert [len(pages) for pages in h.runner.arguments("restore_pages")] == [2]


def test_a_victim_in_prefill_restarts_and_scores_each_token_once():
    runner = FakeRunner(context=8192, pages=130, prefill_rows_beside_decode=1)
    h = Harness(runner)
    h.submit(job(1, 300))
    h.step(2)
    work = job(8192, 0, seed=1, prompt_logprobs=0)
    victim = h.submit(work)
    h.finish()
    assert (h["preemptions"], h["swaps"], h["replays"]) == (1, 0, 0)
    assert len(runner.arguments("score")) == 128
    assert victim.end.prompt_logprobs == solo(work, context=8192).end.prompt_logprobs


def test_an_older_prompt_takes_pages_from_a_newer_stream():
    h = Harness(FakeRunner(context=8192, pages=129, prefill_rows_beside_decode=1))
    long = h.submit(job(8192, 0))
    h.step()
    short = h.submit(job(1, 300))
    h.until(lambda: long.ended)
    # At 128 tokens the newer stream would have run out of pages by itself.
    assert (h["swaps"], len(short.ids) < 128) == (1, True)


def test_a_restored_prefix_is_cached_again():
    h = small()
    h.submit(OLD)
    h.submit(NEW)
    h.finish()
    assert len(h.runner.arguments("restore_pages")) == 2
    assert h.run(NEW).end.cached_tokens == 64


def test_a_replay_waits_until_it_has_room_to_catch_up():
    h = Harness(FakeRunner(context=768, pages=12), swap_bytes=0)
    # When the second ends, the third would fit, but only until the first has grown.
    for max_tokens in 700, 300, 400:
        h.submit(job(1, max_tokens))
    h.finish()
    assert h["preemptions"] == 1


def test_a_replay_that_differs_fails_that_job_alone():
    h = small(swap_bytes=0)
    old, new = h.submit(OLD), h.submit(NEW)
    h.until(lambda: h["replays"])
    sent = new.ids
    h.runner.script = [*sent[:5], (sent[5] + 1) % 1000]
    h.finish()
    assert isinstance(new.end.error, EngineError)
    assert "reply token 5" in str(new.end.error)
    assert (old.ids, new.ids) == (solo(OLD).ids, sent)


@pytest.mark.parametrize(
    ("swap_bytes", "state"),
    [
        pytest.param(0, lambda h, reply: True, id="queued"),
        pytest.param(0, lambda h, reply: h["prefill_steps"], id="prefilling"),
        pytest.param(0, lambda h, reply: reply.ids, id="decoding"),
        pytest.param(2**20, lambda h, reply: h["swapped"], id="swapped"),
        pytest.param(0, lambda h, reply: h["replays"], id="awaiting-replay"),
        pytest.param(0, lambda h, reply: h["steps"] == 420, id="replaying"),
    ],
)
def test_cancelling_frees_everything_at_once(swap_bytes, state):
    h = Harness(FakeRunner(context=512, pages=8, prefill_rows=3), swap_bytes=swap_bytes)
    old, new = h.submit(OLD), h.submit(NEW)
    h.until(lambda: state(h, new))
    h.cancel(new)
    h.cancel(new)
    assert h["running"] + h["waiting"] == (0 if old.ended else 1)
    assert (h["swap_bytes"], h["cancelled"]) == (0, 1)
    sent, steps = new.ids, h["steps"]
    h.finish()
    assert (new.end.finish_reason, new.ids) == ("cancelled", sent)
    assert all(len(slots) == 1 for slots in h.runner.arguments("decode")[steps:])
    assert old.ids == solo(OLD).ids


def test_a_choice_goes_on_when_the_one_computing_its_prefix_is_cancelled():
    h = Harness()
    first, second = h.submit(job(1300, 5)), h.submit(job(1300, 5))
    h.step()
    h.cancel(first)
    h.finish()
    assert (second.ids, h["prefilled_tokens"]) == (solo(job(1300, 5)).ids, 1299)


def test_a_job_cancelled_while_scoring_gets_no_partial_scores():
    h = Harness()
    reply = h.submit(job(1300, 0, prompt_logprobs=1, logits=True))
    h.step(2)
    h.cancel(reply)
    h.finish()
    assert reply.end.prompt_logprobs is reply.end.logits is None
    assert h.launches() == [8, 8]


@pytest.mark.parametrize("max_tokens", [1, 50])
def test_a_raising_sink_ends_only_its_own_job(max_tokens):
    class Broken(Reply):
        def __call__(self, event):
            super().__call__(event)
            raise RuntimeError("the event loop is closed")

    h = Harness()
    broken, other = h.submit(job(10, max_tokens), Broken()), h.submit(job(10, 50, seed=1))
    h.finish()
    assert other.ids == solo(job(10, 50, seed=1)).ids
    assert (broken.end.error is None) == (max_tokens == 1)
    assert h["generated_tokens"] == 51

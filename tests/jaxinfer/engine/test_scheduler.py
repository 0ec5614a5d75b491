"""One job's results, the order of launches, and the prefix cache."""

from dataclasses import replace

import numpy as np
import pytest

from jaxinfer.engine.prefilling import RAMP_PREFILLS
from jaxinfer.engine.runner import DraftLimits, PrefillRow, Sampling, Token
from jaxinfer.errors import RequestError
from tests.jaxinfer.engine.harness import Harness, job, job_of, prompt, solo
from tests.support.fake_runner import FakeRunner

EDGES = [1, 2, 64, 65, 66, 129, 700]


def by_hand(tokens):
    """A runner with `tokens` prefilled in slot 0, and each row's scores and logits."""
    runner, scores, logits = FakeRunner(), [], []
    runner.set_pages(0, 0, range(32))
    for start in range(0, len(tokens), 64):
        runner.prefill([PrefillRow(0, start, tokens[start : start + 64])])
        logits.append(runner.logits(0).result())
        if targets := tokens[start + 1 : start + 65]:
            scores += runner.score(0, targets, 2).result()
    return runner, scores, logits


@pytest.mark.parametrize("length", EDGES)
def test_a_reply_equals_driving_the_runner_by_hand(length):
    runner, _, _ = by_hand(prompt(length)[:-1])
    runner.start(0, Sampling(), prompt(length), [])
    expected = [runner.decode([0]).result()[0][0].id for _ in range(70)]
    assert len(set(expected)) > 50

    h = Harness()
    reply = h.run(job(length, 70))
    assert (reply.ids, reply.end.finish_reason) == (expected, "length")
    assert h.launches().count("D") == h["steps"] == h["generated_tokens"] == 70
    assert (h["prompt_tokens"], h["prefilled_tokens"]) == (length, length - 1)


@pytest.mark.parametrize("length", EDGES)
@pytest.mark.parametrize(("max_tokens", "logits"), [(0, False), (0, True), (3, False)])
def test_scoring_covers_every_prompt_token_and_reads_no_cache(length, max_tokens, logits):
    tokens = prompt(length)
    _, scores, rows = by_hand(tokens)
    h = Harness()
    plain = h.run(job(length, max_tokens))
    reply = h.run(job(length, max_tokens, prompt_logprobs=2, logits=logits))
    first, *later = reply.events
    assert first.prompt_logprobs == (Token(tokens[0]), *scores)
    assert all(event.prompt_logprobs is None for event in later)
    assert (reply.ids, reply.end.finish_reason, reply.end.cached_tokens) == (plain.ids, "length", 0)
    assert len(reply.ids) == max_tokens
    if logits:
        assert first.logits.dtype == np.float32
        np.testing.assert_array_equal(first.logits, np.concatenate(rows)[:length])
    else:
        assert first.logits is None


@pytest.mark.parametrize(("length", "expected"), [(100, 28), (127, 1), (128, 0)])
def test_the_context_limit_ends_a_reply(length, expected):
    h = Harness(FakeRunner(context=128, pages=2))
    reply = h.run(job(length, 500))
    assert (len(reply.ids), h["steps"], reply.end.finish_reason) == (expected, expected, "length")


@pytest.mark.parametrize(("max_tokens", "steps"), [(50, 4), (3, 3)])
def test_a_stop_id_is_sent_and_the_overshoot_is_not(max_tokens, steps):
    h = Harness(FakeRunner(script=[5, 6, 7, 8]))
    reply = h.run(job(10, max_tokens, sampling=Sampling(stop_token_ids=frozenset({7}))))
    assert (reply.ids, reply.end.finish_reason) == ([5, 6, 7], "stop")
    assert (h["steps"], h["generated_tokens"]) == (steps, 3)


def test_the_overshoot_does_not_reach_the_next_owner_of_the_slot():
    h = Harness(FakeRunner(slots=1))
    stop = Sampling(stop_token_ids=frozenset(solo(job(10, 3)).ids[2:]))
    first, second = h.submit(job(10, 50, sampling=stop)), h.submit(job(1, 5, seed=1))
    h.finish()
    assert (len(first.ids), second.ids) == (3, solo(job(1, 5, seed=1)).ids)


@pytest.mark.parametrize("max_tokens", range(62, 74))
def test_several_tokens_a_step_give_the_plain_reply(max_tokens):
    stop = Sampling(stop_token_ids=frozenset(solo(job(60, 66)).ids[-1:]))
    for work in job(60, max_tokens), job(60, max_tokens, sampling=stop):
        h = Harness(FakeRunner(context=131, pages=3, drafting=DraftLimits("mtp", 3, pinned=3)))
        reply, plain = h.run(work), solo(work, context=131)
        assert (reply.ids, reply.end.finish_reason) == (plain.ids, plain.end.finish_reason)
        assert h["steps"] < 45


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (job(0, 1), "empty"),
        (job(2049, 1), "2049 tokens"),
        (job(1, 1, prompt=[1, 1000, 2]), "id 1000"),
        (job(1, 1, prompt=[1, -1]), "id -1"),
        (job(1, -1), "max_tokens"),
        (job(1, 1, logits=True), "logits needs"),
        (job(1, 1, prompt_logprobs=21), "prompt_logprobs"),
    ],
)
def test_a_job_that_the_device_cannot_run_is_refused(work, message):
    with pytest.raises(RequestError, match=message):
        Harness().submit(work)


def test_each_step_is_launched_before_the_last_is_read():
    h = Harness()
    h.run(job(1, 4))
    order = [method for method, _ in h.runner.calls if method in ("decode", "result")]
    assert order == ["decode", *["decode", "result"] * 3, "result"]


def test_pages_follow_use_and_each_is_mapped_once():
    h = Harness()
    reply = h.submit(job(100, 200))
    h.until(lambda: len(reply.ids) == 20)
    assert h["pages_in_use"] == 2
    h.finish()
    changes = [(first, len(pages)) for _, first, pages in h.runner.arguments("set_pages")]
    assert changes == [(0, 2), (2, 1), (3, 1), (4, 1)]


def test_a_long_prompt_does_not_stall_a_running_stream():
    h = Harness()
    running = h.submit(job(1, 100))
    h.step(3)
    sent_when_waiting_for_prefill = []

    def watch(method, argument):
        if method == "result" and h.runner.calls[argument][0] == "prefill":
            earlier = [method for method, _ in h.runner.calls[:argument]].count("decode")
            sent_when_waiting_for_prefill.append(len(running.ids) - earlier)

    h.runner.on_call = watch
    h.submit(job(1281, 1, seed=1))
    h.finish()
    assert h.launches()[3:24] == [2, "D"] * 10 + ["D"]
    assert sent_when_waiting_for_prefill == [0] * 10


def test_at_most_one_launch_is_left_unread():
    h = Harness(FakeRunner(prefill_rows=2))
    h.submit(job(2000, 1))
    for launched in range(1, 17):
        h.step()
        assert (len(h.launches()), len(h.runner.arguments("result"))) == (launched, launched - 1)


def test_a_short_prompt_passes_a_very_long_one():
    h = Harness(FakeRunner(prefill_rows=4))
    h.submit(job(2000, 1))
    h.step()
    short = h.submit(job(100, 5, seed=1))
    h.until(lambda: short.ids)
    assert h.launches() == [4, 4, "D", 2]


def test_a_long_prompt_is_not_starved_by_short_ones():
    h = Harness(FakeRunner(prefill_rows=1, prefill_rows_beside_decode=1))
    long = h.submit(job(641, 1))
    for seed in range(1, 100):
        h.submit(job(30, 1, seed))
    h.until(lambda: long.ended)
    assert h["prefill_steps"] <= 21


def test_equal_jobs_finish_in_order_of_arrival():
    h = Harness(FakeRunner(slots=3))
    replies, order = [h.submit(job(300, 5, seed)) for seed in range(9)], []
    while h.scheduler.busy:
        h.step()
        order += [reply for reply in replies if reply.ended and reply not in order]
    assert order == replies


@pytest.mark.parametrize(("jobs", "full"), [(12, 3), (32, 1 + RAMP_PREFILLS)])
def test_a_burst_is_packed_into_a_bounded_run_of_full_prefills(jobs, full):
    h = Harness(FakeRunner(slots=32, context=256))
    for seed in range(jobs):
        h.submit(job(129, 20, seed))
    h.finish()
    assert h.launches()[: full + 1] == [8] * full + ["D"]
    assert set(h.launches()[full:]) <= {"D", 2}
    assert len(h.runner.arguments("decode")[0]) == 4 * full


@pytest.mark.parametrize(("length", "cached"), [(64, 0), (65, 64), (128, 64), (129, 128)])
def test_the_cache_holds_whole_pages_before_the_last_prompt_token(length, cached):
    h = Harness()
    first, second = h.run(job(length, 200)), h.run(job(length, 200))
    assert second.ids == first.ids
    assert {event.cached_tokens for event in first.events} == {0}
    assert {event.cached_tokens for event in second.events} == {cached}
    assert h["cached_tokens"] == h["pages_cached"] * 64 == cached


def test_a_chat_turn_recomputes_the_last_reply():
    h = Harness()
    first = h.run(job(150, 200))
    turn = job_of([*prompt(150), *first.ids, 1, 2, 3], Sampling(), 10)
    second = h.run(turn)
    assert (second.ids, second.end.cached_tokens) == (solo(turn).ids, 128)


def test_a_logits_job_does_not_publish_the_page_of_its_last_token():
    h = Harness()
    h.run(job(128, 0, logits=True))
    assert h.run(job(200, 1)).end.cached_tokens == 64


@pytest.mark.parametrize("length", [200, 1300])
def test_choices_submitted_together_compute_shared_pages_once(length):
    h = Harness()
    seeded = Sampling(temperature=1, seed=1)
    jobs = [job(length, 8, sampling=replace(seeded, choice=choice)) for choice in range(4)]
    replies = [h.submit(work) for work in jobs]
    h.finish()
    shared, tail = divmod(length - 1, 64)
    assert h["prefilled_tokens"] == 64 * shared + 4 * tail
    assert h["cached_tokens"] == 3 * 64 * shared
    assert [reply.ids for reply in replies] == [solo(work).ids for work in jobs]
    assert len({tuple(reply.ids) for reply in replies}) == 4


@pytest.mark.parametrize(
    ("options", "cached"),
    [({}, 320), ({"prefix_cache": False}, 0), ({"prefix_cache_bytes": 2500}, 128)],
)
def test_cache_options(options, cached):
    h = Harness(FakeRunner(page_bytes=1000), **options)
    first, second = h.run(job(330, 3)), h.run(job(330, 3))
    assert (second.ids, second.end.cached_tokens) == (first.ids, cached)


def test_a_lone_stream_takes_bursts_and_gives_the_same_reply():
    h, work = Harness(FakeRunner(burst=4)), job(60, 70)
    reply = h.run(work)
    assert reply.ids == solo(work).ids
    assert [len(event.tokens) for event in reply.events] == [1] + [4] * 17 + [1]
    assert h["steps"] == 70

    stopping = replace(work, sampling=Sampling(stop_token_ids=frozenset([reply.ids[6]])))
    assert h.run(stopping).ids == reply.ids[:7]


def test_tokens_come_one_at_a_time_for_as_long_as_the_host_keeps_up():
    h, work = Harness(FakeRunner(burst=4, step_delay=0.03)), job(60, 70)
    reply = h.submit(work)
    h.until(lambda: len(reply.ids) >= 30)
    assert [len(event.tokens) for event in reply.events[-8:]] == [1] * 8
    h.runner.step_delay = 0
    h.finish()
    assert [len(event.tokens) for event in reply.events].count(4) > 8
    assert reply.ids == solo(work).ids


def test_a_stepwise_burst_gives_its_tokens_singly_and_counts_its_launch_as_the_hosts_work():
    h, work = Harness(FakeRunner(burst=4, stepwise=True, step_delay=0.01)), job(60, 70)
    h.runner.launch_seconds = 0.01
    reply = h.run(work)
    assert reply.ids == solo(work).ids
    assert [len(event.tokens) for event in reply.events] == [1] * 70
    assert [method for method, _ in h.runner.calls].count("burst") == 17

    stopping = replace(work, sampling=Sampling(stop_token_ids=frozenset([reply.ids[6]])))
    assert h.run(stopping).ids == reply.ids[:7]


def test_bursts_end_when_another_stream_arrives():
    h = Harness(FakeRunner(burst=4))
    first = h.submit(job(10, 200))
    h.until(lambda: len(first.ids) > 8)
    second, before = h.submit(job(70, 20)), len(h.runner.calls)
    h.until(lambda: len(second.ids) > 15)
    assert "burst" not in [method for method, _ in h.runner.calls[before:]]
    h.finish()
    assert first.ids == solo(job(10, 200)).ids

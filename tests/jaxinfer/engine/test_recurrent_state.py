"""Slots, snapshots and swaps, on a runner whose state is a hash of all that it has been fed."""

import pytest

from jaxinfer.engine.prefix_cache import PrefixCache
from jaxinfer.engine.runner import Sampling
from tests.jaxinfer.engine.harness import Harness, job, job_of, prompt, solo
from tests.support.fake_runner import FakeRunner

STATE = 10_000
SYSTEM = prompt(660, seed=99)  # Ten pages and a part.
THINK = [1, 2, 3]  # A generation prompt's end, which the next turn drops.


def hybrid(snapshots=16, swap_bytes=2**30, **sizes):
    runner = FakeRunner(state_bytes=STATE, snapshots=snapshots, **sizes)
    return Harness(runner, swap_bytes=swap_bytes)


def fresh(work, context=2048):
    return solo(work, context, STATE).ids


def turn(history, system=()):
    return job_of(history + THINK, Sampling(), 3, None, False, len(history), (len(system),))


def converse(h, histories, turns, system=()):
    """Takes the conversations round by round. Returns what each later turn read needlessly."""
    lost = []
    for number in range(turns):
        for index, before in enumerate(histories):
            histories[index] = before + prompt(127, seed=1000 * index + number)
            reply = h.run(work := turn(histories[index], system))
            assert reply.ids == fresh(work)
            lost += [len(before) // 64 * 64 - reply.end.cached_tokens] if number else []
    return lost


def test_a_used_slot_leaks_nothing_even_with_a_step_in_flight():
    h = hybrid(slots=1)
    for length in (1, 200, 1, 2, 200):
        left = h.submit(job(70, 50, seed=length))
        h.until(lambda left=left: left.ids)
        h.cancel(left)
        assert h.run(work := job(length, 5)).ids == fresh(work)


def test_a_hit_goes_only_as_far_as_a_snapshot_and_the_parting_gets_one():
    h = hybrid()
    jobs = [job_of(SYSTEM + prompt(500, seed), Sampling(), 3) for seed in range(3)]
    replies = [h.run(work) for work in jobs]
    assert [reply.ids for reply in replies] == [fresh(work) for work in jobs]
    # The first left a guess 16 pages before its end.
    assert [reply.end.cached_tokens for reply in replies] == [0, 128, 640]
    assert (h["reread_tokens"], h["snapshot_hits"]) == (512, 2)
    # The pages that the second read again are not kept twice, and its later ones are shared.
    assert h["pages_cached"] == 10 + 3 * 8
    assert h.run(jobs[1]).end.cached_tokens == 18 * 64


def test_a_marked_system_prompt_is_read_once():
    h = hybrid()
    replies = [h.run(turn(SYSTEM + prompt(500, seed), SYSTEM)) for seed in range(3)]
    assert [reply.end.cached_tokens for reply in replies] == [0, 640, 640]


@pytest.mark.parametrize("slots", [2, 8])
def test_concurrent_prompts_read_what_they_share_once(slots):
    h = hybrid(slots=slots)
    tails = [prompt(200, 1), prompt(300, 2), prompt(128, 2) + prompt(200, 3), prompt(70, 4)]
    jobs = [job_of(SYSTEM[:640] + tail, Sampling(), 9) for tail in tails]
    replies = [h.submit(work) for work in jobs]
    h.finish()
    assert [reply.ids for reply in replies] == [fresh(work) for work in jobs]
    assert [reply.end.cached_tokens for reply in replies[:2]] == [0, 640]
    assert min(reply.end.cached_tokens for reply in replies[2:]) == 640
    assert slots == 2 or replies[2].end.cached_tokens == 768


@pytest.mark.parametrize("snapshots", [1, 16])
def test_choices_share_their_prompt(snapshots):
    h = hybrid(snapshots)
    jobs = [job(700, 9, sampling=Sampling(temperature=1, choice=choice)) for choice in range(4)]
    replies = [h.submit(work) for work in jobs]
    h.finish()
    assert [reply.ids for reply in replies] == [fresh(work) for work in jobs]
    assert h["prefilled_tokens"] == 640 + 4 * 59


def test_followers_go_on_when_their_leader_hangs_up():
    h, work = hybrid(prefill_rows=2), job(1000, 3)
    leader, *followers = (h.submit(work) for _ in range(3))
    h.step(2)
    h.cancel(leader)
    h.finish()
    assert [reply.ids for reply in followers] == [fresh(work)] * 2
    assert h["prefilled_tokens"] <= 256 + 960 + 2 * 39


def test_a_short_follower_does_not_wait_behind_a_long_prompt():
    h = hybrid(context=8192, prefill_rows=2)
    h.submit(job(8000, 1, seed=1))
    h.submit(job(4000, 1, seed=2))
    h.submit(job(1000, 1, seed=3))
    short = h.submit(job(130, 1, seed=2))
    h.until(lambda: short.ended)
    assert h["prefilled_tokens"] < 1000


def test_each_conversation_needs_one_snapshot():
    h = hybrid(snapshots=5)
    assert set(converse(h, [SYSTEM] * 4, 4, SYSTEM)) == {0}
    assert h.run(turn(SYSTEM + prompt(99), SYSTEM)).end.cached_tokens == 640


def test_a_busy_conversation_does_not_flush_a_quiet_one():
    h = hybrid(snapshots=2)
    h.run(turn(quiet := prompt(200, seed=7)))
    converse(h, [[]], 6)
    assert h.run(turn(quiet + [4] * 99)).end.cached_tokens == 192


def test_one_off_prompts_do_not_flush_a_system_prompt():
    h = hybrid(snapshots=4)
    h.run(turn(SYSTEM + prompt(99), SYSTEM))
    for seed in range(8):
        h.run(job(200, 1, seed))
    assert h.run(turn(SYSTEM + prompt(99, 1), SYSTEM)).end.cached_tokens == 640


def test_without_hints_a_rewritten_tail_costs_a_page():
    h, history = hybrid(snapshots=2), prompt(639)
    h.run(job_of(history + THINK, Sampling(), 1))
    assert h.run(job_of(history + [9] * 99, Sampling(), 1)).end.cached_tokens == 576


def test_a_snapshot_goes_with_its_page():
    h = hybrid(context=512, pages=8)
    h.run(first := job(160, 1, seed=1))
    assert h["snapshots_cached"] == 2
    h.run(job(1, 448, seed=2))  # Seven pages.
    assert (h["snapshots_cached"], h["snapshots_evicted"]) == (1, 1)
    again = h.run(first)
    assert (again.ids, again.end.cached_tokens) == (fresh(first), 64)


@pytest.mark.parametrize(("snapshots", "prefix_cache"), [(0, True), (4, False)])
def test_with_no_snapshots_or_no_cache_nothing_is_kept(snapshots, prefix_cache):
    h = Harness(FakeRunner(state_bytes=STATE, snapshots=snapshots), prefix_cache=prefix_cache)
    assert [h.run(job(300, 1)).end.cached_tokens for _ in range(2)] == [0, 0]
    assert h["pages_cached"] == 0


@pytest.mark.parametrize(("swap_bytes", "swaps"), [(STATE + 4096, 1), (STATE + 4095, 0)])
def test_the_state_counts_towards_the_swap_budget(swap_bytes, swaps):
    h = hybrid(context=512, pages=8, swap_bytes=swap_bytes)
    jobs = [job(100, 400, seed=1), job(100, 400, seed=2)]
    replies = [h.submit(work) for work in jobs]
    h.finish()
    assert [reply.ids for reply in replies] == [fresh(work) for work in jobs]
    assert (h["swaps"], h["replays"]) == (swaps, 1 - swaps)


@pytest.mark.parametrize("scored", [None, 0])
@pytest.mark.parametrize(("swap_bytes", "swaps"), [(2**30, 1), (0, 0)])
def test_a_victim_amid_its_prefill_is_undisturbed(swap_bytes, swaps, scored):
    h = hybrid(context=8192, pages=130, prefill_rows_beside_decode=1, swap_bytes=swap_bytes)
    h.submit(job(1, 300))
    h.step(2)
    victim = h.submit(work := job(8190, 2, seed=1, prompt_logprobs=scored))
    h.finish()
    assert (h["preemptions"], h["swaps"], h["replays"]) == (1, swaps, 0)
    assert (h["prefilled_tokens"] == 8189) == bool(swaps)
    alone = solo(work, 8192, STATE)
    assert victim.ids == alone.ids
    assert victim.events[0].prompt_logprobs == alone.events[0].prompt_logprobs


def test_a_long_prompt_costs_the_host_a_few_look_ups_a_page(monkeypatch):
    runner = FakeRunner(context=2**18, slots=2, prefill_rows=16, state_bytes=STATE, snapshots=1)
    monkeypatch.setattr(runner, "_write", lambda *_: [])  # Its own work is quadratic.
    h, looked_up, match = Harness(runner), [], PrefixCache.match
    monkeypatch.setattr(h.scheduler, "audit", lambda: None)
    monkeypatch.setattr(
        PrefixCache, "match", lambda *args: looked_up.append(found := match(*args)) or found[:]
    )
    tokens = prompt(250_000)
    for length in (250_000, 249_000):  # The second finds its pages, and no snapshot.
        h.run(job_of(tokens[:length], Sampling(), 0))
    assert h["reread_tokens"] == 248_999 // 64 * 64
    assert sum(len(pages) + 1 for pages in looked_up) < 4 * len(tokens) / 64

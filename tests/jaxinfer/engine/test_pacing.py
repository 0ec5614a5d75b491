"""How much prefill goes between two decode steps, on a clock that the runner moves."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from jaxinfer.engine.pacing import LONGEST_WAIT
from tests.jaxinfer.engine.harness import Harness, job, solo
from tests.support.fake_runner import FakeRunner

PARITY, STEP = 4096, 0.02


def timed(row_seconds):
    """Also gives the time at which each decode step ended."""
    runner, clock, ends = FakeRunner(context=16384, prefill_rows=64), [0.0, 0.0], []
    runner.limits = replace(runner.limits, prefill_rows_beside_decode=4, attention_parity=PARITY)

    def taking(launch, seconds):
        def call(argument):
            pending = launch(argument)
            clock[1] = done = max(clock) + seconds(argument)
            ends.extend([done] * (launch.__name__ == "decode"))

            def result():
                clock[0] = max(clock[0], done)
                return pending.result()

            return SimpleNamespace(result=result)

        return call

    def prefill_seconds(rows):
        return sum(row_seconds * (1 + row.start / PARITY) for row in rows)

    runner.prefill = taking(runner.prefill, prefill_seconds)
    runner.decode = taking(runner.decode, lambda _: STEP)
    return Harness(runner, clock=lambda: clock[0]), ends


@pytest.mark.parametrize(("row_seconds", "largest"), [(1e-4, 64), (2e-3, 32), (0.02, 4)])
def test_a_prefill_grows_while_the_wait_allows_and_shrinks_with_its_context(row_seconds, largest):
    h, ends = timed(row_seconds)
    running = h.submit(job(5, 80, seed=1))
    h.until(lambda: running.ids)
    long = h.run(job(14_000, 2))
    sizes = [size for size in h.launches()[2:] if size != "D"]
    assert (sizes[0], max(sizes)) == (4, largest)
    if largest > 4:
        assert max(b - a for a, b in pairwise(ends)) <= LONGEST_WAIT
    if largest == 32:
        assert sizes[-2] == 8
    assert (running.ids, long.ids) == (solo(job(5, 80, seed=1)).ids, solo_long())


def solo_long():
    return Harness(FakeRunner(context=16384)).run(job(14_000, 2)).ids


@pytest.mark.parametrize(("rows", "launches"), [(33, [32, 1]), (56, [56]), (83, [64, 16, 3])])
def test_a_prompt_is_cut_where_padding_would_waste_much(rows, launches):
    h = Harness(FakeRunner(context=8192, prefill_rows=64))
    h.run(job(64 * rows, 1))
    assert h.launches() == [*launches, "D"]

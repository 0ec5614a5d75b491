"""The check must notice a kernel that is wrong, inexact, stuck or fatal."""

import dataclasses
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import HOPPER, check
from pallas_kernels.check import Outcome, samples, worker
from tests.support.kernels import KERNEL, on_gpu

FAKE_WORKER = """
import os, sys, time
for name in map(str.strip, sys.stdin):
    if name == "cannot start":
        sys.exit("no GPU")
    print(flush=True)
    if name == "dies":
        sys.exit("illegal address")
    time.sleep(600 * (name == "hangs"))
    print('{"error": 0.0, "exact": true}', flush=True)
"""


@pytest.mark.parametrize(
    ("kernel", "passes"),
    [
        (lambda x: x * 1.004, True),
        (lambda x: x.at[2:, 7].set(0), False),
        (lambda x: x.at[2:, 7].set(jnp.nan), False),
        (lambda x: x + 1e-6 * len(x), False),
    ],
    ids=["rounds", "one wrong value", "nan", "follows the batch"],
)
def test_only_a_right_and_exact_kernel_passes(kernel, passes):
    def run(target, count, x):
        return kernel(x[:count]) if target.choose("op").kernel else x[:count]

    sample = samples.Sample("it", ("op",), False, 3, lambda _: (np.ones((3, 999), "f4"),), run)
    assert Outcome("it", **worker.compare(sample, HOPPER)).passed == passes


def test_a_sample_that_kills_or_stops_its_worker_fails_alone(monkeypatch):
    monkeypatch.setattr(check, "_WORKER", (sys.executable, "-S", "-c", FAKE_WORKER))
    monkeypatch.setattr(check, "_SECONDS", 4)
    outcomes = check.check(["a", "dies", "b", "hangs", "cannot start"], HOPPER, processes=1)
    crashes = [None, "illegal address", None, "no result in 4 s", "no GPU"]
    assert [one.crash for one in outcomes] == crashes
    assert [one.passed for one in outcomes] == [True, False, True, False, False]
    assert [one.tried for one in outcomes] == [True, True, True, True, False]


def test_the_real_worker_reports_a_result_and_an_error():
    names, off = ["norm", "no such sample"], dataclasses.replace(HOPPER, kernels="off")
    good, bad = check.check(names, off, processes=1)
    assert good.passed and good.tried and "KeyError" in bad.crash and not bad.tried
    assert [check.check_here(name, off) for name in names] == [good, bad]


def test_the_posting_sample_addresses_pinned_memory_with_room_for_its_pairs():
    sample = samples.posting()
    values, envelope = sample.inputs(HOPPER)
    memory = samples._pinned(2 * values.size)
    assert memory.sharding.memory_kind == "pinned_host" and memory.nbytes == 8 * values.size
    assert envelope[:2].view(np.uint64) == memory.unsafe_buffer_pointer() and envelope[2] == 0
    assert Outcome(sample.name, **worker.compare(sample, KERNEL)).passed


@on_gpu
@pytest.mark.parametrize("sample", [*samples.samples()], ids=lambda sample: sample.name)
def test_every_sample_passes_on_this_gpu(sample):
    outcome = Outcome(sample.name, **worker.compare(sample, KERNEL))
    assert outcome.passed, outcome

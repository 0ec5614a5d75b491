"""A burst's steps reach the host one by one."""

import contextlib
import ctypes
from concurrent.futures import Future
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import pallas_kernels as ops
from jaxinfer.engine.host_pace import HostPace
from jaxinfer.runtime.bursts import Launched, Mailbox, PostedBurst
from jaxinfer.service import Service
from jaxinfer.steps.state import BURST, MAILBOX_STEPS, RECORD_SIZE
from tests.support.families import write_family
from tests.support.kernels import ON_GPU, lower_for_cuda, lowers_kernels, thorough
from tests.support.packed import fewer_programs
from tests.support.serving import answers, ask, ids

RECORDS = np.arange(BURST * RECORD_SIZE, dtype="i4").reshape(BURST, RECORD_SIZE) - 100


@pytest.fixture
def mailbox():
    return Mailbox((2, RECORD_SIZE), {0: jax.devices()[0]})


def post(mailbox, serial, values):
    """As the kernel does."""
    low, high, _ = np.array(mailbox.entries[0], "i4").view("u4").tolist()
    pairs = np.column_stack([values, np.full(len(values), serial % 2**32)]).astype("i4")
    place = (high << 32 | low) + serial % MAILBOX_STEPS * 16 * RECORD_SIZE
    ctypes.memmove(place, pairs.ctypes.data, pairs.nbytes)


@pytest.mark.parametrize("serial", [1, 2**31 + 5, 2**32 + 3])
def test_a_step_is_read_only_once_all_of_it_has_come(mailbox, serial):
    post(mailbox, serial - MAILBOX_STEPS, RECORDS[1])
    assert mailbox.read(serial, 1) is None
    post(mailbox, serial, RECORDS[0, :-1])
    assert mailbox.read(serial, 1) is None
    post(mailbox, serial, RECORDS[0])
    np.testing.assert_array_equal(mailbox.read(serial, 1), RECORDS[:1])
    assert mailbox.read(serial, 2) is None


def test_steps_come_before_their_launch_returns_and_its_failure_ends_the_wait(mailbox):
    launch, serials = Future(), mailbox.expect()
    steps = PostedBurst(launch, mailbox, serials, 1, np.ndarray.tolist).steps()
    post(mailbox, serials[0], RECORDS[0])
    assert next(steps) == RECORDS[:1].tolist()
    launch.set_exception(RuntimeError("the device failed"))
    with pytest.raises(RuntimeError, match="the device failed"):
        next(steps)


def test_steps_that_are_no_longer_in_the_mailbox_come_from_the_result(mailbox):
    launch = Future()
    launch.set_result(Launched(jax.numpy.array(RECORDS).block_until_ready(), 0.0))
    steps = PostedBurst(launch, mailbox, mailbox.expect(), 1, np.ndarray.tolist).steps()
    assert list(steps) == RECORDS[:, None].tolist()


@lowers_kernels
def test_the_kernel_lowers_for_cuda():
    def post(values, envelope, target):
        return ops.post(values, 4 * RECORD_SIZE, envelope, target)

    assert "post" in lower_for_cuda(
        jax.jit(post, static_argnames="target"), RECORDS, RECORDS[0, :4]
    )


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [{"spec": "off"}, thorough({"spec": "ngram", "k": 3})])
def test_a_reply_in_bursts_is_the_same_and_comes_step_by_step(drafts, tmp_path, monkeypatch):
    """A CPU posts nothing, so there each step is cut from the burst's result."""
    fewer_programs(monkeypatch, 2**30, (1,))
    if not ON_GPU:
        monkeypatch.setattr(ops, "can_post", lambda _: True)
        monkeypatch.setattr(ops, "post", lambda values, count, *_: values.ravel()[:count])
    pace, found, read = SimpleNamespace(keeps_up=True), [], Mailbox.read
    monkeypatch.setattr(HostPace, "keeps_up", property(lambda _: pace.keeps_up))
    monkeypatch.setattr(Mailbox, "read", lambda *args: found.append(read(*args)) or found[-1])
    folder = write_family(tmp_path, "qwen3_5", dtype="bfloat16", kernels=ON_GPU)
    options = {"max_batch": 1, "max_context": 256, **drafts}
    with contextlib.closing(Service.open(folder, options, progress=False)) as service:
        requests = [ask(service, 2, 60, token_ids=ids(9, 0))]
        singly = answers(service, requests)
        assert not found
        pace.keeps_up = False
        assert answers(service, requests) == singly
        service.runner._launcher.shutdown()  # As the main thread's return does.
        assert answers(service, requests) == singly
    assert len(found) >= 24
    if ON_GPU:
        assert sum(records is not None for records in found) >= 24

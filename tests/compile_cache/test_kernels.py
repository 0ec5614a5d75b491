import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from compile_cache import kernels


@pytest.fixture
def compiles(monkeypatch):
    """The hash of each kernel that is compiled. An empty program stands in for Mosaic's."""
    hashes = []

    def ffi_call(_target, result):
        def call(kernel_hash):
            hashes.append(kernel_hash)
            time.sleep(0.2)
            return jax.numpy.zeros(result.shape, result.dtype)

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
    monkeypatch.setattr(kernels, "_compiled", set())
    return hashes


def test_programs_that_need_a_kernel_at_once_compile_it_once_and_all_wait(compiles):
    names, together = [b"first", b"second"] * 2, threading.Barrier(4)

    def need(name):
        together.wait()
        kernels._compile(jax.devices()[0], {}, {"kernel_hash": name})
        return name in kernels._compiled

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(need, names))
    assert sorted(compiles) == [b"first", b"second"]

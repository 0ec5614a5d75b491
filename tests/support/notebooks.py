"""Tiny models that the tests of notebook use share, so that each program compiles once."""

import contextlib
import signal
import threading

import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams
from tests.support.checkpoints import write_tiny
from tests.support.families import VOCAB, write_family
from tests.support.packed import fewer_programs

PROMPT = np.random.default_rng(0).integers(3, VOCAB, 150).tolist()  # Two pages and a part.
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=2)


def write(folder, kind, **settings):
    if kind == "dense":
        return write_tiny(folder, "llama", **settings)
    return write_family(folder, kind, **{"mtp": kind.startswith("qwen3_5")} | settings)


def load(folder, **options):
    with pytest.MonkeyPatch.context() as patch:
        fewer_programs(patch, prefill=(1,))
        return LLM(folder, **{"dtype": "float32", "max_batch": 1, "max_context": 256} | options)


def answer(llm):
    (out,) = llm.generate([PROMPT], GREEDY)
    return out.token_ids, out.logprobs


def interrupt():
    """Ctrl-C, from any thread."""
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@contextlib.contextmanager
def interrupted():
    previous = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # Background jobs ignore it.
    try:
        with pytest.raises(KeyboardInterrupt) as raised:
            yield raised
    finally:
        signal.signal(signal.SIGINT, previous)

"""Fills the compile cache from several processes.

A quarter of a GPU program's time goes to lowering it, which holds Python's lock, so threads alone
cannot use many cores.
"""

import functools
import gc
import json
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from jaxinfer.errors import OptionError
from jaxinfer.startup.planning import ModelPlan, plan_model

if TYPE_CHECKING:
    from compile_cache import Program


def compile_apart(
    planned: ModelPlan, programs: Sequence["Program"], processes: int
) -> Generator[tuple["Program", bool], None, None]:
    """Yields each of the plan's `programs` once it is cached, and whether it had to be compiled.

    Each process starts JAX on the device, so none, nor this one, may preallocate its memory.
    """
    origin, spawn = json.dumps(planned.origin), multiprocessing.get_context("spawn")
    watched, held = spawn.Pipe(duplex=False)
    with watched, ProcessPoolExecutor(processes, spawn, _end_with, (watched,)) as pool:
        try:
            # They inherit the mask, so this process alone decides what an interrupt does.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            try:
                jobs = {
                    pool.submit(_compile, origin, one.name, planned.cache.key(one)): one
                    for one in programs
                }
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
            for job in as_completed(jobs):
                yield jobs[job], job.result()
        finally:
            held.close()


def _end_with(pipe: Connection) -> None:
    """The process ends when the pipe closes, as it also does if the parent is killed."""

    def watch() -> None:
        pipe.poll(None)
        os._exit(1)

    gc.set_threshold(100_000)  # Lowering makes many objects, and almost no garbage.
    threading.Thread(target=watch, daemon=True).start()


def _compile(origin: str, name: str, key: str) -> bool:
    planned = _planned(origin)
    program = planned.plan.catalog.all.get(name)
    if program is None or planned.cache.key(program) != key:
        raise OptionError(f"it planned {name} differently")
    gc.collect()  # The last program's module and executable are in a cycle.
    return bool(planned.cache.fill([program], 1))


@functools.cache
def _planned(origin: str) -> ModelPlan:
    arguments = json.loads(origin)
    if "card" in arguments:
        stay_off_the_gpu()
    return plan_model(**arguments)


def stay_off_the_gpu() -> None:
    """For work on a named card. A GPU that is here may be full, or of another kind."""
    import jax

    jax.config.update("jax_platforms", "cpu")

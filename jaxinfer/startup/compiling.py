"""Fills the compile cache from several processes.

A third of a GPU program's time goes to lowering it, which holds Python's lock, so threads alone
cannot use many cores. Each process lowers one program while XLA compiles another.
"""

import functools
import gc
import json
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

from jaxinfer.errors import OptionError
from jaxinfer.startup.compile_queue import CompileQueue
from jaxinfer.startup.planning import ModelPlan, plan_model

if TYPE_CHECKING:
    from compile_cache import Program

_THREADS = 2
_LARGE_SECONDS = 4.0


def compile_apart(
    planned: ModelPlan, programs: Sequence["Program"], processes: int
) -> Generator[tuple["Program", bool], None, None]:
    """Yields each of the plan's `programs` once it is cached, and whether it had to be compiled.

    Each process starts JAX on the device, so none, nor this one, may preallocate its memory.
    """
    queue, busy = CompileQueue(planned.plan.catalog, programs), dict[Any, "Program"]()

    def give(pipe: Any) -> None:
        if program := queue.take(pipes.index(pipe) % processes):
            busy[pipe] = program
            pipe.send((program.name, planned.cache.key(program)))

    with _workers(json.dumps(planned.origin), processes) as pipes:
        for first in pipes:
            give(first)
        while busy:
            for pipe in wait(busy):
                yield busy.pop(pipe), _answer(pipe)
                give(pipe)


def _answer(pipe: Any) -> bool:
    try:
        answer: bool | str = pipe.recv()
    except (EOFError, ConnectionError):
        answer = "it ended abruptly"
    if isinstance(answer, str):
        raise OptionError(answer)
    return answer


@contextmanager
def _workers(origin: str, count: int) -> Iterator[list[Connection]]:
    """A pipe to each of their threads: first one for every process, and then another."""
    spawn = multiprocessing.get_context("spawn")
    (watched, held), pairs = spawn.Pipe(False), [spawn.Pipe() for _ in range(count * _THREADS)]
    ours, theirs = map(list, zip(*pairs, strict=True))
    resource_tracker.ensure_running()  # Starting it would undo the mask below.
    with ExitStack() as stack:
        # They inherit the mask, so this process alone decides what an interrupt does.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            for index in range(count):
                worker = spawn.Process(target=_work, args=(origin, watched, theirs[index::count]))
                worker.start()
                stack.callback(worker.join)
        finally:
            for pipe in (*ours, held):
                stack.enter_context(pipe)
            for pipe in (*theirs, watched):
                pipe.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        yield ours


def _work(origin: str, watched: Connection, pipes: list[Connection]) -> None:
    """It ends when `watched` closes, as that also does if the parent is killed."""
    gc.set_threshold(100_000)  # Lowering makes many objects, and almost no garbage.
    planning = threading.Lock()

    def serve(pipe: Connection) -> None:
        with pipe, suppress(EOFError, ConnectionError):
            while True:
                name, key = pipe.recv()
                try:
                    with planning:
                        planned = _planned(origin)
                    answer: bool | str = _compile(planned, name, key)
                except Exception as error:
                    answer = str(error) or repr(error)
                pipe.send(answer)

    for pipe in pipes:
        threading.Thread(target=serve, args=[pipe], daemon=True).start()
    watched.poll(None)
    os._exit(1)


def _compile(planned: ModelPlan, name: str, key: str) -> bool:
    program = planned.plan.catalog.all.get(name)
    if program is None or planned.cache.key(program) != key:
        raise OptionError(f"it planned {name} differently")
    began, compiled = time.perf_counter(), planned.cache.fill([program], 1)
    if time.perf_counter() - began > _LARGE_SECONDS:
        gc.collect()  # Its module and executable are in a cycle.
    return bool(compiled)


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

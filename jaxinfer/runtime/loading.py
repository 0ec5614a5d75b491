"""Brings weights to the device, several at a time, while the programs load beside them."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

import jax
import numpy as np
from rich import progress as bars

from compile_cache import CompileCache
from jaxinfer.checkpoints import Checkpoint
from jaxinfer.checkpoints.buffers import reusing_memory
from jaxinfer.errors import OptionError
from jaxinfer.layers.spec import WeightSpec
from jaxinfer.planning.memory import bytes_in_flight
from jaxinfer.planning.plan import Plan
from jaxinfer.progress import progress_bar
from jaxinfer.runtime.executables import Executables
from jaxinfer.runtime.runner import DeviceRunner
from jaxinfer.runtime.sharing import check_room, drop_cached_pages
from jaxinfer.runtime.tensors import RandomTensors, StoredTensors
from jaxinfer.steps.programs import RESERVE, Programs
from jaxinfer.weights.layout import Piece, Run, tree_bytes
from jaxinfer.weights.mesh import local_ranks, uploaded
from jaxinfer.weights.shards import taken

_THREADS = 8
# A thread copies each upload to pinned memory, which grows to the most in use and stays.
_UPLOADS = 4

Job = TypeVar("Job")
Result = TypeVar("Result")


def load_runner(
    plan: Plan,
    checkpoint: Checkpoint | None,
    cache: CompileCache,
    progress: bool,
    drafter: Checkpoint | None = None,
) -> DeviceRunner:
    """Returns once the weights are in. Without a checkpoint they are random.

    Cached programs load in the background. Of the missing ones, only those that any request needs
    compile now; the others compile at first use, or in `DeviceRunner.wait_for_programs`.
    """
    catalog, files = plan.catalog, []
    if plan.device.integrated:
        files = [one for one in (checkpoint, drafter) if one is not None]
        drop_cached_pages(files)  # Before JAX takes its pool, since a download leaves them cached.
        check_room(plan.device)
    executables = Executables(catalog.all | catalog.on_demand, cache)
    try:
        executables.start([RESERVE, *(packing.name for packing in catalog.weights.packings)])
        executables.start(catalog.first_needed)
        executables.start_cached(catalog.serving)
        tensors = (
            RandomTensors(catalog.weights)
            if checkpoint is None
            else StoredTensors(checkpoint, drafter)
        )
        after_each = functools.partial(drop_cached_pages, files)
        weights = load_weights(catalog, tensors, executables, progress, after_each=after_each)
        return DeviceRunner(plan, weights, executables)
    except BaseException as error:
        executables.close()
        if isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error):
            raise OptionError(
                f"{plan.device.kind} ran out of memory, so something else holds part of it; "
                "free that, or lower memory_fraction or kv_cache_bytes"
            ) from error
        raise


def load_weights(
    catalog: Programs,
    tensors: StoredTensors | RandomTensors,
    executables: Executables,
    progress: bool,
    into: dict[Piece, list[jax.Array]] | None = None,
    after_each: Callable[[], None] = lambda: None,  # Called as each matrix is in.
) -> tuple[jax.Array, ...]:
    """Every weight gets its buffers before the first upload, and is packed into them.

    So the weights lie together, and what loading frees is one piece, which the pool can use.
    With `into`, only its pieces are read, into its buffers, and it is kept up to date.
    """
    layout, ranks = catalog.weights, local_ranks(catalog.weights.mesh)
    in_flight = bytes_in_flight(layout.target)
    upload_turn, device_turn = threading.Semaphore(_UPLOADS), threading.Lock()

    def vector(spec: WeightSpec) -> list[jax.Array]:
        whole = [tensors.vector(*source, spec).astype(np.float32) for source in spec.sources]

        def own(rank: int) -> np.ndarray:
            pairs = zip(whole, spec.rows, strict=False)
            return np.concatenate([taken(x, rows.indices(rank)) for x, rows in pairs] or whole)

        return [uploaded(layout.types[spec], [own(rank) for rank in ranks])]

    def matrix(run: Run) -> list[jax.Array]:
        name, sources = run.packing.name, zip(run.names, run.windows, strict=True)
        try:
            arrays = zip(*(tensors.matrix(*source, ranks) for source in sources), strict=True)
            with upload_turn:
                inputs = jax.tree.map(
                    lambda like, *own: uploaded(like, own), catalog.all[name].args[1], *arrays
                )
                jax.block_until_ready(inputs)
            del arrays
            program = executables[name]
            if len(ranks) < layout.mesh.size:
                order.wait_for_turn(run)
            with device_turn:  # One program's temporaries at a time.
                return jax.block_until_ready(program(loaded[run], inputs))
        finally:
            order.done(run)

    columns = ("weights", bars.BarColumn(), bars.DownloadColumn(), bars.TimeElapsedColumn())
    with progress_bar(*columns, shown=progress) as bar, reusing_memory():
        task = bar.add_task("", total=tree_bytes(layout.leaves))
        loaded, pieces = into or {}, list(into or layout.types)
        loaded.update({spec: vector(spec) for spec in pieces if isinstance(spec, WeightSpec)})
        bar.advance(task, tree_bytes(list(loaded.values())))
        if not into:
            loaded.update(zip(layout.runs, executables[RESERVE](), strict=True))
        sizes = {run: tree_bytes(run.packing.input_types) for run in pieces if isinstance(run, Run)}
        # Largest first, so that the pinned memory which it takes serves all the others.
        sizes = dict(sorted(sizes.items(), key=lambda item: -item[1]))
        order = _Order(sizes)
        for run, leaves in overlapped(matrix, sizes, in_flight // len(ranks)):
            loaded[run] = leaves
            after_each()
            bar.advance(task, tree_bytes(leaves))
    return tuple(leaf for piece in pieces for leaf in loaded[piece])


class _Order:
    """A packing program may exchange scales, so all processes must run them in one order."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._done = {run: threading.Event() for run in runs}
        self._before = {after: before for before, after in itertools.pairwise(self._done)}

    def wait_for_turn(self, run: Run) -> None:
        if run in self._before:
            self._done[self._before[run]].wait()

    def done(self, run: Run) -> None:
        self._done[run].set()


def overlapped(
    work: Callable[[Job], Result], sizes: Mapping[Job, int], limit: int
) -> Iterator[tuple[Job, Result]]:
    """Starts jobs in order, while their sizes add up to `limit` at most. A larger runs alone."""
    running: dict[Future[Result], Job] = {}

    def finished() -> Iterator[tuple[Job, Result]]:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            yield running.pop(future), future.result()

    with ThreadPoolExecutor(_THREADS, "jaxinfer-read") as threads:
        for job, size in sizes.items():
            while len(running) == _THREADS or (
                running and size + sum(sizes[other] for other in running.values()) > limit
            ):
                yield from finished()
            running[threads.submit(work, job)] = job
        while running:
            yield from finished()

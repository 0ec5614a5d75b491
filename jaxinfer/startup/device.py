"""Readies the device on other threads. Each stage takes a GPU's driver over a second."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from jaxinfer.options import Options


@contextmanager
def starting_jax(options: Options) -> Iterator[None]:
    # Imported late, so that a mistyped name or option is refused before JAX starts.
    from jaxinfer.planning.device import find_device

    with ThreadPoolExecutor(1, "jaxinfer-start") as thread:
        started = thread.submit(find_device, options.memory_fraction)
        yield
        started.result()


def take_pool(options: Options) -> None:
    """JAX takes its memory at the first upload. If that fails, so will loading, which says why."""
    import jax

    from compile_cache import CompileCache
    from jaxinfer.planning.checking import may_take_pool
    from jaxinfer.planning.device import find_device

    device = find_device(options.memory_fraction)
    if not device.target.has_kernels or device.integrated:
        return
    if may_take_pool(device, lambda: CompileCache(options.cache_dir)):
        thread = ThreadPoolExecutor(1, "jaxinfer-start")
        thread.submit(jax.device_put, 0, device.handle)
        thread.shutdown(wait=False)

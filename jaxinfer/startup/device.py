"""Readies the device on other threads. Each stage takes a GPU's driver about a second."""

from concurrent.futures import ThreadPoolExecutor

from jaxinfer.options import Options


def start_jax(options: Options) -> None:
    # Imported late, so that a mistyped name or option is refused before JAX starts.
    from jaxinfer.planning.device import find_device

    with ThreadPoolExecutor(1, "jaxinfer-start") as thread:
        started = thread.submit(find_device, options.memory_fraction)
        import jaxinfer.planning.plan  # noqa: F401  # It takes about as long.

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

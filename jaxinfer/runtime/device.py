"""Finds the device, how much of its memory we may plan for, and which kernels it can run."""

import contextlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import jax
from jax._src import xla_bridge

from jaxinfer.errors import OptionError
from pallas_kernels import Backend, why_no_kernels

_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_JAX_FRACTION = 0.75
_GPU_FRACTION = 0.92  # The rest is for CUDA's context, loaded programs and their graphs.
_HOST_FRACTION = 0.7


@dataclass(frozen=True)
class Device:
    handle: jax.Device
    budget: int  # Bytes. It follows the total memory and the options, never what is free.

    @property
    def is_cpu(self) -> bool:
        return self.handle.platform == "cpu"


def find_device(memory_fraction: float | None) -> Device:
    if not xla_bridge.backends_are_initialized() and (memory_fraction or not _fraction_set()):
        # JAX reads this once, as it starts, and refuses to see both spellings.
        os.environ.pop(_FRACTION_VARIABLES[0], None)
        os.environ[_FRACTION_VARIABLES[1]] = str(memory_fraction or _GPU_FRACTION)
    handle = jax.local_devices()[0]
    limit = (handle.memory_stats() or {}).get("bytes_limit")
    if handle.platform == "cpu" or not limit:
        return Device(handle, int(_host_memory() * (memory_fraction or _HOST_FRACTION)))
    allowed = (_fraction_set() or _JAX_FRACTION) if handle.platform == "gpu" else 1.0
    if memory_fraction and memory_fraction > allowed:
        raise OptionError(
            f"memory_fraction={memory_fraction}, but JAX already runs with {allowed} of the device;"
            f" set {_FRACTION_VARIABLES[1]} before JAX starts"
        )
    return Device(handle, int(limit * ((memory_fraction or allowed) / allowed)))


def choose_backend(device: Device, kernels: str, dtype: str, head_dim: int) -> tuple[Backend, str]:
    """The backend, and the words in which start-up reports it."""
    if kernels == "portable":
        return Backend.PORTABLE, "portable path (as asked)"
    obstacle = why_no_kernels(device.handle, dtype, head_dim)
    if obstacle is None:
        return Backend.PALLAS, "Pallas kernels"
    if device.is_cpu and not jax.config.jax_platforms and _has_nvidia_gpu():  # type: ignore[attr-defined]
        obstacle = "this machine's GPU is UNUSED: install jaxinfer[cuda] on Python 3.12 or newer"
    if kernels == "pallas":
        raise OptionError(f"kernels='pallas' cannot run: {obstacle}")
    return Backend.PORTABLE, f"portable path ({obstacle})"


def _fraction_set() -> float | None:
    values = [os.environ[name] for name in _FRACTION_VARIABLES if os.environ.get(name)]
    return float(values[0]) if values else None


def _host_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # No container, or one without a limit.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _has_nvidia_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and b"GPU " in subprocess.run([tool, "-L"], capture_output=True).stdout

"""The device that ops are built for, and the choice that each op makes from it."""

import dataclasses
import importlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax


class Choice(NamedTuple):
    """Whether an op runs its Mosaic GPU kernel, the native CPU library or its reference.

    It follows the target and the op's static shapes. It must never follow the number of rows,
    because a kernel and a reference round differently.
    """

    op: str
    reason: str | None  # Why the GPU kernel does not run. None if it does.
    native: bool = False  # Whether the native library runs, and not the reference.

    @property
    def kernel(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class Target:
    """A kind of device, which need not be present. Sizes that are not known are 0."""

    platform: str  # As JAX names it: "cpu", "gpu" or "tpu".
    architecture: str | None = None  # An NVIDIA GPU's, such as "sm_90".
    shared_memory: int = 0  # The bytes that one block may use.
    processors: int = 0
    kind: str = ""  # A GPU's name, under which `matmul/tiles.json` may list it.
    # "interpreted" runs the kernels in Pallas's interpreter, with race detection.
    kernels: Literal["compiled", "interpreted", "off"] = "compiled"
    failed: tuple[str, ...] = ()  # The ops whose kernels gave wrong results on this GPU.
    # Whether a kernel may read its weights before the one ahead of it ends. They must then be
    # arguments of the program, and not made in it.
    overlaps: bool = True
    native: str = ""  # The identity of the native library, on a CPU that runs it.

    @classmethod
    def of(cls, device: jax.Device) -> "Target":
        if device.platform != "gpu":
            return cls(device.platform)
        major, dot, minor = str(getattr(device, "compute_capability", "")).partition(".")
        return cls(
            "gpu",
            f"sm_{major}{minor}" if dot else None,  # AMD's have names such as "gfx942".
            getattr(device, "shared_memory_per_block_optin", 0),
            getattr(device, "core_count", 0),
            device.device_kind,
        )

    def without_kernels(self) -> "Target":
        return dataclasses.replace(self, kernels="off", native="")

    def without_overlap(self) -> "Target":
        return dataclasses.replace(self, overlaps=False)

    @property
    def has_kernels(self) -> bool:
        """Whether any op can run its kernel."""
        return self.kernels != "off" and int((self.architecture or "sm_0")[3:]) >= 80

    @property
    def is_hopper(self) -> bool:
        """Other GPUs run the same kernels with Ampere's instructions."""
        return self.architecture == "sm_90"

    def holds(self, size: int) -> bool:
        """Whether a block has room for this many bytes of buffers, besides its barriers."""
        return size + _FOR_BARRIERS <= self.shared_memory

    @property
    def interpret(self) -> bool:
        return self.kernels == "interpreted"

    @property
    def row_multiple(self) -> int:
        """Callers pad their rows to a multiple of this, which saves every kernel from doing it."""
        return 8 if self.has_kernels else 1

    def choose(self, op: str, unsupported: str | None = None, native: bool = False) -> Choice:
        """The op's kernel, unless this target has none or the op's shapes are `unsupported`.

        `native` says whether the native library has the op for these shapes.
        """
        if self.native and native:
            return Choice(op, "this target is a CPU", native=True)
        if op in self.failed:
            return Choice(op, "its kernel failed `jaxinfer check` on this GPU")
        return Choice(op, unsupported if self.has_kernels else "this target runs no kernels")

    def prepare_process(self) -> None:
        """Call before loading a stored program. It traces nothing, so it would import nothing.

        Stored kernels link against Mosaic's runtime library, which only that import locates.
        """
        if self.has_kernels:
            importlib.import_module("jax.experimental.mosaic.gpu")


OLDEST_JAX = (0, 11, 2)  # That can lower the kernels.
_FOR_BARRIERS = 1024
HOPPER = Target("gpu", "sm_90", 227 << 10, 132, "NVIDIA H100 80GB HBM3")
PORTABLE = Target("cpu", kernels="off")

"""Devices that XLA compiles for as if a card were here. This relies on JAX's internals."""

import functools
import platform

import jax
from jax._src.lib import cuda_versions  # noqa: TID251
from jax.experimental import topologies

from jaxinfer.errors import OptionError
from jaxinfer.planning.cards import Card, card_of_kind, known_cards
from pallas_kernels.target import OLDEST_JAX


@functools.cache
def absent_devices(card: Card, count: int = 1) -> tuple[jax.Device, ...]:
    """`count` such cards in one host. Programs compile for them, and cannot run on them.

    Compile for one architecture in a process: Mosaic remembers each compiled kernel by its text
    alone, and would hand one card's machine code to the next.
    """
    if not card.target.architecture:
        raise OptionError(
            f"compiling needs a card's name, not its size: one of {', '.join(known_cards())}"
        )
    if card.integrated and platform.machine() != "aarch64":
        raise OptionError(
            f"programs hold code for the host too, and {card.device_kind} has an Arm host; "
            f"compile on an aarch64 machine, not on {platform.machine()}"
        )
    if cuda_versions is None or jax.__version_info__ < OLDEST_JAX:
        raise OptionError(
            f"compiling for {card.device_kind} needs JAX's CUDA plugin, though no GPU: "
            "install jaxinfer[cuda] on Python 3.12 or newer"
        )
    _tell_mosaic()
    found = topologies.get_topology_desc(
        card.device_kind,
        "cuda",
        topology=f"1x1x{count}",
        target_config=_description(card, cuda_versions.cuda_runtime_build_version()),
        # A kernel's launcher is host code, which would otherwise use all that this CPU has.
        host_target_machine_options=(
            f'triple: "{platform.machine()}-unknown-linux-gnu" cpu: "generic"'
        ),
    )
    return tuple(found.devices)


def _capability(card: Card) -> tuple[int, int]:
    return divmod(int(str(card.target.architecture).removeprefix("sm_")), 10)


def _description(card: Card, cuda: int) -> str:
    """XLA's `GpuTargetConfigProto`. It refuses to load a program for another compute capability."""
    major, minor = _capability(card)
    target, version = card.target, (cuda // 1000, cuda % 1000 // 10)
    toolkit = '"{}.{}.0"'.format(*version)
    memory = card.memory * 5 // 4  # XLA logs an error for a program that takes over 4/5 of this.
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.device_kind}"
        runtime_version {{ major: {version[0]} minor: {version[1]} }}
        dnn_version_info {{ major: 9 }}
        gpu_device_info {{
          name: "{card.device_kind}"
          cuda_compute_capability {{
            major: {major} minor: {minor}
            feature_extension: {"ACCELERATED_FEATURES" if major >= 9 else "NONE"}
          }}
          driver_version: {toolkit} runtime_version: {toolkit}
          compile_time_toolkit_version: {toolkit}
          core_count: {target.processors} clock_rate_ghz: {card.clock_mhz / 1000}
          fpus_per_core: {64 if (major, minor) == (8, 0) else 128}
          threads_per_core_limit: {2048 if minor == 0 and major <= 10 else 1536}
          threads_per_warp: 32 threads_per_block_limit: 1024
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {target.shared_memory}
          shared_memory_per_core: {target.shared_memory + 1024}
          device_memory_size: {memory} memory_bandwidth: {card.bandwidth}
          l2_cache_size: {card.l2_cache} device_address_bits: 64
        }}
    """


@functools.cache
def _tell_mosaic() -> None:
    from pallas_kernels.lowering import hooks

    def capability(kind: str) -> tuple[int, int] | None:
        return _capability(card) if (card := card_of_kind(kind)) else None

    hooks.compile_for_absent_cards(capability)

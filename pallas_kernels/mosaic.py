"""What the Mosaic GPU kernels share. Importing this needs jax 0.11.2 or newer."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.arrays import round_up
from pallas_kernels.lowering import hooks, layouts, reuse, streaming  # noqa: F401
from pallas_kernels.target import Target

Ref = Any  # Pallas has no public type that covers both a ref and its slices.
WGMMA = plgpu.Layout.WGMMA
PER_ROW = WGMMA.reduce(1)
# A warp a row, with four neighbours in each thread. A sum along it stays within the warp.
WIDE_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((4, 128), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)
LANES = 32
# Every warp has the whole vector, so none waits for another.
EACH_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((LANES,), (1,))),
    warp_dims=(plgpu.Replicated(4),),
    lane_dims=(-2,),
    vector_dim=-1,
)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int = 128) -> Any:
    """Shared memory in the order that the tensor cores read without bank conflicts."""
    width = swizzle * 8 // jax.dtypes.itemsize_bits(dtype)
    transforms = (plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(swizzle))
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def load_padded(ref: Ref) -> jax.Array:
    """A vector for `EACH_WARP`, with zeros to fill its lanes. XLA would spend a kernel on those."""
    whole, left = divmod(ref.shape[0], LANES)
    parts = []
    if whole:
        parts.append(plgpu.load(ref.at[: whole * LANES], layout=EACH_WARP, optimized=False))
    if left:
        last = plgpu.layout_cast(jnp.zeros(LANES, ref.dtype), EACH_WARP)
        for lane in range(left):
            last = jnp.where(columns_of(last) == lane, ref[whole * LANES + lane], last)
        parts.append(last)
    return jnp.concatenate(parts)


def columns_of(vector: jax.Array) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, vector.shape, 0, layout=EACH_WARP)


def shared_bytes(types: Any) -> int:
    """Of the buffers in a tree of scratch types, each of which starts at a multiple of 1024."""
    buffers = (one for one in jax.tree.leaves(types) if hasattr(one, "dtype"))
    return sum(round_up(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize, 1024) for x in buffers)


def kernel(
    body: Callable[..., None],
    name: str,
    target: Target,
    grid: dict[str, int],
    warpgroups: int = 1,
    reduction_bytes: int = 2048,  # Of shared memory, for sums that may cross warps.
    **options: Any,
) -> Callable[..., Any]:
    """The last axis of `grid` varies fastest. Several `warpgroups` add the axis "warpgroup"."""
    interpret = target.interpret

    def lowered_for_target(*refs: Ref) -> None:
        if not (target.is_hopper or interpret):
            hooks.use_ampere_instructions(target)
        body(*refs)

    params = plgpu.CompilerParams(
        unsafe_no_auto_barriers=True, approx_math=True, reduction_scratch_bytes=reduction_bytes
    )
    if warpgroups > 1:
        options |= {"num_threads": warpgroups, "thread_name": "warpgroup"}
    call = plgpu.kernel(  # noqa: TID251
        lowered_for_target,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        compiler_params=params,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        **options,
    )
    return lambda *arrays: _own_buffers(call(*_own_buffers(arrays)))


def new_ref(array: jax.Array) -> Ref:
    """For an array that a kernel updates in place. `freeze` gives the result."""
    return jax.new_ref(_own_buffers(array))  # noqa: TID251


def freeze(ref: Ref) -> jax.Array:
    return _own_buffers(jax.freeze(ref))  # noqa: TID251


def _own_buffers(arrays: Any) -> Any:
    """Keeps XLA from giving a kernel a pointer into the middle of a larger array.

    Mosaic refuses to launch unless every buffer is aligned to 256 bytes. XLA skips the copy for a
    slice whose size is a multiple of that, such as 64 slot numbers, wherever the slice starts. It
    does not look through a barrier, which costs nothing at run time.
    """
    return jax.tree.map(jax.lax.optimization_barrier, arrays)


def fetch_run(source: Ref, destination: Ref, arrived: Ref) -> None:
    """Copies to shared memory. With no bounds to check, a contiguous run may have any length."""
    plgpu.copy_gmem_to_smem(source, destination, arrived, oob_mode=streaming.IN_BOUNDS)


def wait_for_earlier_kernels(target: Target, brief: bool = False) -> None:
    """Until this returns, a block must write no global memory.

    It may read weights, and whatever a matmul before it has waited for. After it, the next
    kernel starts beside this one, and runs up to its own wait. A `brief` kernel ends before that
    one could fetch much, so it lets it start at once.
    """
    if brief:
        start_next_kernel(target)
    if overlaps(target):
        plgpu.griddepcontrol_wait()
    if not brief:
        start_next_kernel(target)


def start_next_kernel(target: Target) -> None:
    if overlaps(target):
        plgpu.griddepcontrol_launch_dependents()


def overlaps(target: Target) -> bool:
    return target.is_hopper and target.overlaps and not target.interpret


def keep_registers(count: int, target: Target) -> None:
    """Moves a block's registers from a warpgroup that fetches to those that multiply."""
    if not target.interpret:
        plgpu.set_max_registers(count, action="increase" if count > 128 else "decrease")

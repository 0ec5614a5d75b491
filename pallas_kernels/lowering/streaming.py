"""Tells the L2 cache to evict first what a kernel reads only once, and what it will read next.

A layer's weights are larger than the cache. Unmarked, they push out the next kernels' code and
small inputs, and each of those then starts by waiting for memory. Pallas has no way to give a copy
a cache policy, so this adds it to the instructions that one kernel's copies are lowered to.
"""

import re
from typing import Any

from jax._src.lib.mlir import ir
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.lowering import inline
from pallas_kernels.target import Target

IN_BOUNDS = mgpu.OOBFillMode.PROMISE_IN_BOUNDS  # Pallas exports it only in some versions.
_EVICT_FIRST = 0x12F0_0000_0000_0000  # What `createpolicy` gives for all of a copy's lines.
_POLICY = f".reg .b64 policy; mov.b64 policy, {_EVICT_FIRST:#x};"
_LOAD = re.compile(r"(?s)\s*(@\$\d+ cp\.async\.bulk\S*::complete_tx::bytes)\s([^;]*);\s*")
_TILED_LOAD = "nvvm.cp.async.bulk.tensor.shared.cluster.global"  # An op of its own in jax 0.11.2.


def read_once(target: Target, runs_only: bool = False) -> None:
    """Marks this kernel's copies to shared memory, or only those of `mosaic.fetch_run`."""

    def mark_copies(launch: Any) -> None:
        def copy(**arguments: Any) -> None:
            type(launch).async_copy(launch, **arguments)
            if not runs_only or arguments.get("oob_mode") is IN_BOUNDS:
                _mark(_last_op())

        launch.async_copy = copy

    if target.is_hopper and not target.interpret:
        plgpu.inline_mgpu()(mark_copies)()


def prefetch(run: Any) -> None:
    """Has Hopper's L2 cache load a contiguous run of 32-bit words, to be read once.

    Pallas's own instruction takes no policy, and no run of over 256 elements.
    """

    def as_run(gmem_ref: ir.Value, gmem_slice: Any, predicate: ir.Value, **_: Any) -> None:
        address = inline.global_address(mgpu.utils.memref_slice(gmem_ref, gmem_slice))
        text = f"cp.async.bulk.prefetch.L2.global.L2::cache_hint [$1], {4 * run.shape[0]}, policy;"
        inline.assemble(f"{{ {_POLICY} @$0 {text} }}", [predicate, address], [])

    plgpu.inline_mgpu()(lambda launch: setattr(launch, "async_prefetch", as_run))()
    plgpu.async_prefetch(run)


def _last_op() -> Any:
    place: Any = ir.InsertionPoint.current
    ops = [op.operation for op in place.block.operations]
    return ops[-1 if place.ref_operation is None else ops.index(place.ref_operation) - 1]


def _mark(op: Any) -> None:
    """Anything but a load is left as it is."""
    if op.name == _TILED_LOAD:
        op = _as_assembly(op)
    if op.name == "llvm.inline_asm" and (
        load := _LOAD.fullmatch(op.attributes["asm_string"].value)
    ):
        text = f"{{ {_POLICY} {load[1]}.L2::cache_hint {load[2]}, policy; }}"
        op.attributes["asm_string"] = ir.StringAttr.get(text)


def _as_assembly(op: Any) -> Any:
    view, rank = op.opview, len(op.opview.coordinates)
    corner = ",".join(f"${4 + axis}" for axis in range(rank))
    made = mgpu.utils.llvm.InlineAsmOp(
        ir.Type.parse("!llvm.void"),
        [view.predicate, view.dstMem, view.tmaDescriptor, view.mbar, *view.coordinates],
        f"@$0 cp.async.bulk.tensor.{rank}d.shared::cta.global.tile.mbarrier::complete_tx::bytes"
        f" [$1], [$2, {{{corner}}}], [$3];",
        "b,r,l,r" + ",r" * rank,
        has_side_effects=True,
    )
    op.erase()
    return made.operation

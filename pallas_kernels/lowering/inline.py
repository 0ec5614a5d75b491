"""Works on a thread's registers, where Pallas has no op. The interpreter can run none of this."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import llvm, vector
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

_WGMMA = plgpu.Layout.WGMMA
ONE_EACH = plgpu.Layout.WG_STRIDED((128,), vec_size=1)


def from_shared(text: str, refs: Sequence[Any], shape: tuple[int, int]) -> jax.Array:
    """bfloat16 in the WGMMA layout, from PTX whose operands are its pairs, then the addresses.

    Columns of eight are the pairs' outer axis, and a thread's two rows the inner.
    """
    result = plgpu.ShapeDtypeStruct(shape, jnp.bfloat16, layout=_WGMMA)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),) * len(refs), return_type=result)
    def run(_: Any, *memories: Any) -> Any:
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(shape), object)
        words = [ir.IntegerType.get_signless(32)] * registers.size
        for index, word in enumerate(assemble(text, list(map(shared_address, memories)), words)):
            registers.flat[index] = _as_pair(word)
        return fragments(registers, mgpu.WGMMA_LAYOUT)

    return run(*refs)


def fp8_from_shared(text: str, ref: Any, shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """As `from_shared`, with E4M3 in fours. One more result is a float32 for both of its rows."""
    results = [
        plgpu.ShapeDtypeStruct(shape, jnp.float8_e4m3fn, layout=plgpu.Layout.WGMMA_8BIT),
        plgpu.ShapeDtypeStruct(shape[:1], jnp.float32, layout=_WGMMA.reduce(1)),
    ]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=results)
    def run(_: Any, memory: Any) -> Any:
        layout, four = mgpu.WGMMA_LAYOUT_8BIT, ir.VectorType.get((4,), ir.Float8E4M3FNType.get())
        registers = np.empty(layout.registers_shape(shape), object)
        types = [ir.IntegerType.get_signless(32)] * registers.size + [ir.F32Type.get()]
        *words, scale = assemble(text, [shared_address(memory)] * 3, types)
        for index, word in enumerate(words):
            registers.flat[index] = mgpu.utils.bitcast(word, four)
        scales = mgpu.FragmentedArray.splat(scale, shape[:1], mgpu.WGMMA_ROW_LAYOUT)
        return [fragments(registers, layout), scales]

    codes, scales = run(ref)
    return codes, scales


def pairwise(text: str, arrays: list[jax.Array]) -> jax.Array:
    """PTX over pairs of 16-bit elements. $1 onwards are the arrays, and $0 is two bfloat16."""

    def compute(*registers: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        operands = [mgpu.utils.bitcast(register, i32) for register in registers]
        return _as_pair(llvm.inline_asm(i32, operands, text, "=r" + ",r" * len(operands)))

    return _map_registers(compute, arrays, jnp.bfloat16, _WGMMA)


def exchange(x: jax.Array, distance: int, layout: Any) -> jax.Array:
    """Column c takes the value of column c ^ distance, which is in the same tile."""
    length = layout.to_mgpu().vector_length

    def compute(register: Any) -> Any:
        if distance >= length:
            return mgpu.utils.shfl_bfly(register, distance // length)
        sources = (index ^ distance for index in range(length))
        parts = [mgpu.utils.vector_slice(register, slice(i, i + 1)) for i in sources]
        return mgpu.utils.vector_concat(parts)

    return _map_registers(compute, [x], x.dtype, layout)


def reordered(x: jax.Array, order: Sequence[int], layout: Any) -> jax.Array:
    """Each of the layout's vectors, with its elements in this order."""
    return _map_registers(lambda own: vector.shuffle(own, own, order), [x], x.dtype, layout)


def store(ref: Any, x: jax.Array, layout: Any) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def write(_: Any, destination: Any, value: Any) -> None:
        value.store_untiled(destination, optimized=False)

    write(ref, x)


def expect_from_cluster(barrier: Any, blocks: int) -> None:
    """Makes eight bytes a barrier for `gather_in_cluster`, and waits until every block has one."""
    text = f"""{{ .reg .u32 thread; .reg .pred leads;
        mov.u32 thread, %tid.x; setp.eq.u32 leads, thread, 0;
        @leads mbarrier.init.shared::cta.b64 [$0], 1;
        @leads mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {4 * blocks};
        fence.mbarrier_init.release.cluster;
        barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned; }}"""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def prepare(_: Any, memory: Any) -> None:
        assemble(text, [shared_address(memory)], [])

    prepare(barrier)


def gather_in_cluster(ref: Any, barrier: Any, x: jax.Array) -> None:
    """Block i's float32 scalar becomes `ref[i]` in every block of its cluster.

    Plain stores would need a fence across the whole GPU, which takes 0.35 µs on an H100.
    """
    text = f"""{{ .reg .u32 peer, place, arrived; .reg .pred sends, done;
        mov.u32 peer, %tid.x; setp.lt.u32 sends, peer, {ref.shape[0]};
        mov.u32 place, %cluster_ctarank; mad.lo.u32 place, place, 4, $0;
        @sends mapa.shared::cluster.u32 place, place, peer;
        @sends mapa.shared::cluster.u32 arrived, $1, peer;
        @sends st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32
            [place], $2, [arrived];
        again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$1], 0;
        @!done bra again; }}"""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType(), plgpu.Layout.WG_SPLAT((1,))))
    def send(_: Any, memory: Any, arrived: Any, value: Any) -> None:
        assemble(text, [*map(shared_address, (memory, arrived)), value.registers.flat[0]], [])

    send(ref, barrier, jnp.full(1, x))


def execute(text: str, refs: Sequence[Any] = (), words: Sequence[jax.Array] = ()) -> None:
    """PTX whose operands are the global addresses of `refs`, then the thread's own of `words`."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),) * len(refs) + (ONE_EACH,) * len(words))
    def run(_: Any, *values: Any) -> None:
        addresses = map(global_address, values[: len(refs)])
        own = (vector.extract(x.registers.flat[0], [], [0]) for x in values[len(refs) :])
        assemble(text, [*addresses, *own], [])

    run(*refs, *(plgpu.layout_cast(word, ONE_EACH) for word in words))


def shared_address(ref: ir.Value) -> ir.Value:
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(ref))


def global_address(ref: ir.Value) -> ir.Value:
    return llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(ref))


def assemble(text: str, operands: list[ir.Value], results: Sequence[ir.Type]) -> list[ir.Value]:
    """Inline PTX that may touch memory. `$0` onwards are the results, and then the operands."""
    letters = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}
    constraints = ["=" + letters[str(result)] for result in results]
    constraints += [letters[str(operand.type)] for operand in operands] + ["~{memory}"]
    kind = llvm.StructType.get_literal([*results]) if results else ir.Type.parse("!llvm.void")
    made = llvm.inline_asm(kind, operands, text, ",".join(constraints), has_side_effects=True)
    return [llvm.extractvalue(result, made, [i]) for i, result in enumerate(results)]


def fragments(registers: np.ndarray, layout: Any) -> Any:
    """Mosaic's array of floats, from its registers."""
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def _as_pair(word: ir.Value) -> ir.Value:
    return mgpu.utils.bitcast(word, ir.VectorType.get((2,), ir.BF16Type.get()))


def _map_registers(
    compute: Callable[..., Any], arrays: list[jax.Array], dtype: Any, layout: Any
) -> jax.Array:
    result = plgpu.ShapeDtypeStruct(arrays[0].shape, dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * len(arrays), return_type=result)
    def apply(_: Any, *values: Any) -> Any:
        registers = np.empty_like(values[0].registers)
        for index in np.ndindex(registers.shape):
            registers[index] = compute(*(value.registers[index] for value in values))
        return fragments(registers, values[0].layout)

    return apply(*arrays)

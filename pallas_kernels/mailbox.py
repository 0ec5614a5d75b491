"""Writes values to the host's pinned memory, where they can be read while the program still runs.

XLA hands over a program's results only when all of it has ended. Each value travels in one 64-bit
store with a serial number, so the reader needs no fence to know that it is new.
"""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.target import Choice, Target

_THREADS = 128
# Its operands are a value, and then the envelope.
_STORE = """{{ .reg .b32 index; .reg .b64 place, pair; .reg .pred within;
    mov.u32 index, %tid.x; add.u32 index, index, {first}; setp.lt.u32 within, index, {count};
    mov.b64 place, {{$1, $2}}; add.u32 index, index, $3; mad.wide.u32 place, index, 8, place;
    mov.b64 pair, {{$0, $4}}; @within st.relaxed.sys.global.b64 [place], pair; }}"""


def choose_post(target: Target) -> Choice:
    return target.choose("post")


def can_post(target: Target) -> bool:
    return choose_post(target).kernel and not target.interpret


def pinned(values: np.ndarray, device: jax.Device) -> jax.Array:
    """A copy in the host's memory, to which that device can post."""
    mesh = jax.sharding.Mesh([device], "device")
    host = jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host")
    # For a CPU, jax uses an aligned array in place, even with `may_alias=False`.
    return jax.device_put(values.copy(), host).block_until_ready()


def post(values: jax.Array, count: int, envelope: jax.Array, target: Target) -> jax.Array:
    """Posts the first `count` of the int32 `values`, and returns them too.

    `envelope` is int32 [4]: the low and high halves of the address of int32 pairs, the index of
    the first pair to write, and the serial number. Each pair gets a value and that number.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels import mosaic
    from pallas_kernels.lowering import inline

    padded = round_up(count, _THREADS)

    def body(values_ref: mosaic.Ref, envelope_ref: mosaic.Ref, out_ref: mosaic.Ref) -> None:
        mosaic.wait_for_earlier_kernels(target)
        words = [jnp.full(_THREADS, envelope_ref[index]) for index in range(4)]
        for first in range(0, count, _THREADS):
            span = slice(first, first + _THREADS)
            own = plgpu.load(values_ref.at[span], layout=inline.ONE_EACH, optimized=False)
            inline.execute(_STORE.format(first=first, count=count), words=[own, *words])
            out_ref[span] = own

    out_type = jax.ShapeDtypeStruct((padded,), values.dtype)
    run = mosaic.kernel(body, "post", target, {"block": 1}, out_type=out_type)
    return run(pad_to(values.ravel(), max(values.size, padded)), envelope)[:count]

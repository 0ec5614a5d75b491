"""The Mosaic GPU residual addition and RMS norm: a block a row."""

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.mosaic import Ref
from pallas_kernels.target import Target

_THREADS = 128


def add_norm(
    residual: jax.Array,
    partials: jax.Array,
    scale: jax.Array,
    eps: float,
    dtype: str,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    rows, size = residual.shape
    padded = round_up(size, _THREADS)
    vector = next(width for width in (4, 2, 1) if padded % (_THREADS * width) == 0)
    layout = plgpu.Layout.WG_STRIDED((padded,), vec_size=vector)

    def body(x_ref: Ref, partials_ref: Ref, scale_ref: Ref, sum_ref: Ref, out_ref: Ref) -> None:
        row = lax.axis_index("row")
        mosaic.wait_for_earlier_kernels(target)
        weight = plgpu.load(scale_ref, layout=layout, optimized=False)
        x = plgpu.load(x_ref.at[row], layout=layout, optimized=False)
        for split in range(len(partials)):
            x += plgpu.load(partials_ref.at[split, row], layout=layout, optimized=False)
        sum_ref[row] = x
        out_ref[row] = (x * lax.rsqrt((x * x).sum() * (1 / size) + eps) * weight).astype(dtype)

    out_type = [jax.ShapeDtypeStruct((rows, padded), t) for t in (residual.dtype, dtype)]
    run = mosaic.kernel(body, "add_norm", target, {"row": rows}, out_type=out_type)
    residual, normed = run(*(pad_to(x, padded) for x in (residual, partials, scale)))
    return residual[:, :size], normed[:, :size]

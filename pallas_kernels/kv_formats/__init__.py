"""The packed KV formats. Each is a codec for keys and a codec for values.

`codecs.py` defines them in `jax.numpy`. `encoders.py` and `decoders.py` are their halves inside
the kernels, over the same stored bytes.
"""

from pallas_kernels.kv_formats.codecs import ROTATED, BlockFloat, Codec, Fp8, Int8, Rotated3

KV_FORMATS: dict[str, tuple[Codec, Codec]] = {
    "fp8": (Fp8(), Fp8()),
    "bfp8": (BlockFloat(), BlockFloat()),
    "q8k_tq3v": (Int8(), Rotated3()),
}


def check_kv_format(kv_dtype: str, head_dim: int) -> None:
    """Raises a ValueError if this format cannot hold heads of this size."""
    if kv_dtype not in KV_FORMATS:
        raise ValueError(f"the packed KV formats are {', '.join(KV_FORMATS)}, not {kv_dtype}")
    if head_dim % 2:
        raise ValueError(f"{kv_dtype} needs an even head size, not {head_dim}")
    rotates = isinstance(KV_FORMATS[kv_dtype][1], Rotated3)
    if rotates and head_dim % ROTATED and head_dim not in (8, 16, 32, 64):
        sizes = f"8, 16, 32, 64 or a multiple of {ROTATED}"
        raise ValueError(f"{kv_dtype} needs a head size of {sizes}, not {head_dim}")

"""The table of packed weight formats. Imports no JAX, since options and file readers use it.

Converted checkpoints hold these names and arrays, so an entry's name and arrays never change.
`pallas_kernels/formats/` says what the bits mean.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Tiles(NamedTuple):
    """An array that has `size` elements for each tile of `rows` by `columns` weights."""

    columns: int
    size: int
    dtype: str = "uint8"
    rows: int = 1


@dataclass(frozen=True)
class WeightFormat:
    bits: int  # Of one weight's code.
    arrays: tuple[Tiles, ...]
    row_scale: bool = False  # Whether a float32 for each row follows the arrays.
    ggml: str | None = None  # The type in GGUF files whose blocks are its first array.
    quant: str | None = None  # The value of the `quant` option that gives these numbers.


FORMATS = {
    "q8_0": WeightFormat(8, (Tiles(32, 34),), ggml="Q8_0", quant="q8_0"),
    "q4_0": WeightFormat(4, (Tiles(32, 18),), ggml="Q4_0", quant="q4_0"),
    "q4_1": WeightFormat(4, (Tiles(32, 20),), ggml="Q4_1"),
    "q5_0": WeightFormat(5, (Tiles(32, 22),), ggml="Q5_0"),
    "q5_1": WeightFormat(5, (Tiles(32, 24),), ggml="Q5_1"),
    "q8_z": WeightFormat(8, (Tiles(32, 35),)),
    "q2_k": WeightFormat(2, (Tiles(256, 84),), ggml="Q2_K"),
    "q3_k": WeightFormat(3, (Tiles(256, 110),), ggml="Q3_K"),
    "q4_k": WeightFormat(4, (Tiles(256, 144),), ggml="Q4_K"),
    "q5_k": WeightFormat(5, (Tiles(256, 176),), ggml="Q5_K"),
    "q6_k": WeightFormat(6, (Tiles(256, 210),), ggml="Q6_K"),
    "iq2_xxs": WeightFormat(2, (Tiles(256, 66),), ggml="IQ2_XXS"),
    "iq2_xs": WeightFormat(2, (Tiles(256, 74),), ggml="IQ2_XS"),
    "iq2_s": WeightFormat(2, (Tiles(256, 82),), ggml="IQ2_S"),
    "iq3_xxs": WeightFormat(3, (Tiles(256, 98),), ggml="IQ3_XXS"),
    "iq3_s": WeightFormat(3, (Tiles(256, 110),), ggml="IQ3_S"),
    "iq4_nl": WeightFormat(4, (Tiles(32, 18),), ggml="IQ4_NL"),
    "iq4_xs": WeightFormat(4, (Tiles(256, 136),), ggml="IQ4_XS"),
    "mxfp4": WeightFormat(4, (Tiles(32, 17),), ggml="MXFP4"),
    "fp8": WeightFormat(8, (Tiles(1, 1),), row_scale=True, quant="fp8"),
    "fp8_block": WeightFormat(8, (Tiles(1, 1), Tiles(32, 1, "float32", rows=8)), quant="fp8"),
    "nvfp4": WeightFormat(4, (Tiles(16, 8), Tiles(16, 1)), row_scale=True, quant="nvfp4"),
    "nvfp4_ggml": WeightFormat(4, (Tiles(64, 36),), row_scale=True, ggml="NVFP4", quant="nvfp4"),
    "bfp8": WeightFormat(8, (Tiles(16, 16), Tiles(16, 1)), quant="bfp8"),
    "bfp4": WeightFormat(4, (Tiles(16, 8), Tiles(16, 1)), quant="bfp4"),
}
QUANTS = tuple(name for name, format in FORMATS.items() if format.quant == name)


def block_of(*formats: str) -> tuple[int, int]:
    """The rows and columns that none of these formats can be cut within. Floats count as 1 by 1."""
    arrays = [
        Tiles(1, 1),
        *(a for name in formats if name in FORMATS for a in FORMATS[name].arrays),
    ]
    return max(array.rows for array in arrays), max(array.columns for array in arrays)

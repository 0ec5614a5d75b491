"""For each layout, how a thread turns its bits into two bfloat16 weights, times UNIT.

A decoder takes the strip, a column of eight inputs (0 to 15) and one of the thread's two rows.
Before those come a code's `bits`, and the `group` of inputs that share a scale.

None converts a code. Bits left where they lie already are a bfloat16: an integer below 256 reads as
itself times 2 ** -133, an E4M3 as 2 ** -120 of its value and an E2M1 as 2 ** -126. The scale takes
up that factor, all but UNIT, which keeps it finite. Each level of scales is rounded to bfloat16,
and so is the weight.
"""

import functools
from collections.abc import Callable

from pallas_kernels.formats.layouts import LAYOUTS
from pallas_kernels.formats.planes import STRIP
from pallas_kernels.matmul.ptx import Strip, pair
from pallas_kernels.matmul.tables import Table

UNIT = 2.0**-40

_WHOLE = 2.0**133 * UNIT
_128 = 0x4300  # With this exponent, the seven mantissa bits count whole numbers.

Decoder = Callable[[Strip, int, int], str]


def _per_code(bits: int, factor: float = 1.0) -> int:
    """Makes scales fit for `_affine`, which reads the second row's narrow codes where they lie."""
    return pair(factor * _WHOLE, factor * _WHOLE / (2**bits if bits <= 4 else 1))


def _affine(s: Strip, bits: int, column: int, row: int, scales: str, offsets: str) -> str:
    if s.layout.levels:  # They count as codes of eight bits.
        codes = s.level("codes", 2 * column + row)
    else:
        codes = s.field("codes", 2 * column + row, left=bits * row if bits <= 4 else 0)
    return s.multiply_add(codes, s.of_row(scales, row), s.of_row(offsets, row))


def _about_zero(s: Strip, bits: int, column: int, row: int, steps: str, factor: float = 1.0) -> str:
    offsets = s.multiply(steps, pair(-(2 ** (bits - 1)) * factor * UNIT))
    return _affine(s, bits, column, row, s.multiply(steps, _per_code(bits, factor)), offsets)


def _times_wide(s: Strip, integers: str, name: str, factor: int) -> str:
    """(integers - 128) times the float16 of a plane that two strips share."""
    wide = s.multiply(s.from_float16(s.field(name, 0)), factor)
    return s.multiply_add(integers, wide, s.multiply(wide, pair(-128.0)))


def _centred(bits: int, s: Strip, column: int, row: int) -> str:
    return _about_zero(s, bits, column, row, s.from_float16(s.field("d", column // 4)))


def _shifted(bits: int, s: Strip, column: int, row: int) -> str:
    d, low = (s.from_float16(s.field(name, column // 4)) for name in ("d", "min"))
    scales, offsets = s.multiply(d, _per_code(bits)), s.multiply(low, pair(UNIT))
    return _affine(s, bits, column, row, scales, offsets)


def _zero_points(s: Strip, column: int, row: int) -> str:
    """It subtracts first, which is exact. `_affine`'s rounded offset could be half a step out."""
    zeros = s.multiply(s.field("zeros", column // 4), pair(-(2.0**127)))
    codes = s.field("codes", 2 * column + row)
    steps = s.multiply_add(codes, pair(2.0**127), s.of_row(zeros, row))  # Over 64.
    scales = s.multiply(s.from_float16(s.field("d", column // 4)), pair(64 * UNIT))
    return s.multiply(steps, s.of_row(scales, row))


def _two_level(bits: int, group: int, s: Strip, column: int, row: int) -> str:
    steps, lows = (s.field("scales", 8 * column // group * 2 + i, extra=_128) for i in (0, 1))
    scales = _times_wide(s, steps, "d", _per_code(bits))
    return _affine(s, bits, column, row, scales, _times_wide(s, lows, "dmin", pair(-UNIT)))


def _signed_scales(bits: int, scale_bits: int, group: int, s: Strip, column: int, row: int) -> str:
    stored, zero = s.field("scales", 8 * column // group), 2 ** (scale_bits - 1)
    steps = s.multiply_add(stored, pair(2.0**127), pair(-zero / 64))  # Over 64.
    wide = s.from_float16(s.field("d", 0))
    scales = s.multiply(steps, s.multiply(wide, _per_code(bits, 64.0)))
    offsets = s.multiply(steps, s.multiply(wide, pair(-(2 ** (bits - 1)) * 64 * UNIT)))
    return _affine(s, bits, column, row, scales, offsets)


def _block_float(bits: int, s: Strip, column: int, row: int) -> str:
    powers = s.field("exponents", column // 2, left=7)
    return _about_zero(s, bits, column, row, powers, 2.0 ** (2 - bits))


def _from_grid(look_up: Decoder, step: float, group: int, s: Strip, column: int, row: int) -> str:
    odd = s.field("scales", 8 * column // group, left=1, extra=_128 | 1)
    scales = _times_wide(s, odd, "d", pair(step * UNIT))
    signed = s.with_sign(look_up(s, column, row), "signs", 2 * column + row)
    return s.multiply(signed, s.of_row(scales, row))


def _fp8(s: Strip, column: int, row: int) -> str:
    return s.multiply(s.field("codes", 2 * column + row), pair(2.0**120 * UNIT))


def _fp8_block(s: Strip, column: int, row: int) -> str:
    scales = s.multiply(s.field("scales", column // 4), pair(2.0**120 * UNIT))
    return s.multiply(s.field("codes", 2 * column + row), s.of_row(scales, row))


def _nvfp4(s: Strip, column: int, row: int) -> str:
    scales = s.multiply(s.field("scales", column // 2, left=4), pair(2.0**120))
    scales = s.multiply(scales, pair(2.0**126 * UNIT))
    return s.multiply(s.field("codes", 2 * column + row), s.of_row(scales, row))


def _mxfp4(s: Strip, column: int, row: int) -> str:
    scales = s.multiply(s.field("exponents", column // 4, left=7), pair(2.0**126 * UNIT))
    return s.multiply(s.field("codes", 2 * column + row), s.of_row(scales, row))


DECODERS: dict[str, Decoder] = {
    **{f"q{bits}_0": functools.partial(_centred, bits) for bits in (4, 5, 8)},
    **{f"q{bits}_1": functools.partial(_shifted, bits) for bits in (4, 5)},
    **{f"q{bits}_k": functools.partial(_two_level, bits, 32) for bits in (4, 5)},
    **{f"bfp{bits}": functools.partial(_block_float, bits) for bits in (4, 8)},
    "q8_z": _zero_points,
    "q2_k": functools.partial(_two_level, 2, 16),
    "q3_k": functools.partial(_signed_scales, 3, 6, 16),
    "q6_k": functools.partial(_signed_scales, 6, 8, 16),
    "iq2_xxs": functools.partial(_from_grid, Strip.look_up_eight, 1 / 8, 32),
    "iq2_xs": functools.partial(_from_grid, Strip.look_up_eight, 1 / 8, 16),
    "iq2_s": functools.partial(_from_grid, Strip.look_up_eight, 1 / 8, 16),
    "iq3_xxs": functools.partial(_from_grid, Strip.look_up_four, 1 / 4, 32),
    "iq3_s": functools.partial(_from_grid, Strip.look_up_four, 1, 32),
    "iq4_nl": functools.partial(_centred, 8),
    "iq4_xs": functools.partial(_signed_scales, 8, 6, 32),
    "fp8": _fp8,
    "fp8_block": _fp8_block,
    "nvfp4": _nvfp4,
    "mxfp4": _mxfp4,
}


@functools.cache
def assembly(format: str, table: Table | None = None) -> str:
    """Gives a thread's 32 registers of a strip, the two rows by turns."""
    strip, decoder = Strip(LAYOUTS[format], table.copies if table else 0), DECODERS[format]
    return strip.text(
        [decoder(strip, column, row) for column in range(STRIP // 8) for row in (0, 1)]
    )


@functools.cache
def fp8_assembly(format: str) -> str:
    """Gives a thread's 16 registers of E4M3 codes, and then the float32 scale of its warp."""
    strip = Strip(LAYOUTS[format], 0)
    codes = [register for column in range(0, STRIP // 8, 2) for register in strip.e4m3(column)]
    return strip.text([*codes, strip.block_scale() if format == "fp8_block" else pair(0.0, 1.0)])

"""The layouts of packed weights: each one's planes, and the values that its fields stand for."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.formats.planes import (
    PANEL,
    STRIP,
    Owner,
    Piece,
    Plane,
    Slots,
    bit_string,
    low_bits_first,
)

Fields = Mapping[str, jax.Array]

# Small floats are kept at the bits where bfloat16 has its sign and its lowest exponents.
_E4M3: Slots = ((Piece(0, 0, 0x87F0),), (Piece(0, 4, 0x80F0), Piece(0, -4, 0x0700)))
_E2M1: Slots = (
    (Piece(0, 0, 0x81C0),),
    (Piece(0, 3, 0x81C0),),
    (Piece(0, 1, 0x8000), Piece(0, -3, 0x01C0)),
    (Piece(0, 2, 0x8000), Piece(0, 6, 0x01C0)),
)
# What the sixteen codes of IQ4_NL and IQ4_XS stand for.
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Grid:
    """One of ggml's tables of magnitudes, which no formula gives."""

    ggml: str
    entries: int
    width: int  # The neighbouring weights that an entry covers.

    @functools.cached_property
    def magnitudes(self) -> np.ndarray:
        """float32 [entries, width]"""
        from gguf import quants

        kind = getattr(quants, self.ggml)
        kind.init_grid()
        return np.asarray(kind.grid, np.float32).reshape(self.entries, self.width)


@dataclass(frozen=True)
class Layout:
    """A panel of 64 outputs is one run of memory, made of spans.

    A span is one strip's planes. Where two strips share planes it is [strip, shared, strip], so
    that either strip and what it needs is also one run.
    """

    planes: tuple[Plane, ...]
    values: Callable[[Fields], jax.Array]  # float32 [N, K], exact, before any gain.
    grid: Grid | None = None  # What its "entries" name. A plane "high" holds their bits above 8.
    levels: tuple[int, ...] = ()  # What its codes stand for, if they are not evenly spaced.

    @property
    def own(self) -> tuple[Plane, ...]:
        return tuple(plane for plane in self.planes if plane.columns <= STRIP)

    @property
    def shared(self) -> tuple[Plane, ...]:
        return tuple(plane for plane in self.planes if plane.columns > STRIP)

    @property
    def own_words(self) -> int:
        return sum(plane.size for plane in self.own)

    @property
    def shared_words(self) -> int:
        return sum(plane.size for plane in self.shared)

    @property
    def strips(self) -> int:
        """In a span."""
        return 2 if self.shared else 1

    @property
    def span_words(self) -> int:
        return self.strips * self.own_words + self.shared_words

    def words(self, inputs: int) -> int:
        """Of a panel, for this many inputs. Part of a span needs all that its strips share."""
        spans = max(1, inputs // (STRIP * self.strips))
        return inputs // STRIP * self.own_words + spans * self.shared_words

    @property
    def bits(self) -> float:
        """A weight."""
        return 32 * self.span_words / (self.strips * STRIP * PANEL)

    def offset(self, plane: Plane) -> int:
        """In words, from the start of the strip's own planes or of the shared ones."""
        group = self.own if plane in self.own else self.shared
        return sum(before.size for before in group[: group.index(plane)])

    def pack(self, fields: Fields) -> jax.Array:
        """Fields of whole panels and spans -> uint32 [panels, spans, span_words]"""
        own = jnp.concatenate([plane.pack(fields[plane.name]) for plane in self.own], axis=-1)
        if not self.shared:
            return own
        shared = [plane.pack(fields[plane.name]) for plane in self.shared]
        return jnp.concatenate([own[:, ::2], *shared, own[:, 1::2]], axis=-1)

    def unpack(self, words: jax.Array) -> Fields:
        return {p.name: p.unpack(p.by_quad(self._stored(words, p))) for p in self.planes}

    def unpack_rows(self, words: jax.Array, ids: jax.Array) -> Fields:
        """Reads only the words of each row's quad."""
        panel, row = (x[:, None, None, None, None] for x in jnp.divmod(ids, PANEL))
        spans = jnp.arange(words.shape[1])[:, None, None, None]
        fields = {}
        for plane in self.planes:
            places = plane.by_quad(self._stored(np.arange(self.span_words)[None, None], plane))[0]
            places = jnp.asarray(places.transpose(1, 2, 0, 3, 4))[ids % PANEL // 16, ids % 8]
            quads = words.at[panel, spans, places[:, None]].get(mode="clip")
            both = plane.unpack(quads.reshape(len(ids), -1, 1, 1, *quads.shape[-2:]))
            fields[plane.name] = jnp.where(row[:, 0, 0, 0] & 8, both[1::2], both[::2])
        return fields

    def _stored(self, words: jax.Array | np.ndarray, plane: Plane) -> jax.Array | np.ndarray:
        """[panels, spans, span_words] -> [panels, strips or spans, plane.size]"""
        starts = [0, self.own_words + self.shared_words][: self.strips]
        if plane in self.shared:
            starts = [self.own_words]
        runs = [words[..., start + self.offset(plane) :][..., : plane.size] for start in starts]
        return words.__array_namespace__().stack(runs, axis=2).reshape(len(words), -1, plane.size)


def _number(field: jax.Array) -> jax.Array:
    return field.astype(jnp.float32)


def _half(field: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(field.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def _single(field: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(field.astype(jnp.uint32), jnp.float32)


def _small_float(field: jax.Array, mantissa: int, bias: int) -> jax.Array:
    """Exponent and mantissa bits with no sign and no NaN. XLA would flush a subnormal float32."""
    field = field.astype(jnp.uint32)
    normal = _single((field << (23 - mantissa)) + ((127 - bias) << 23))
    return jnp.where(field >> mantissa, normal, _number(field) * 2.0 ** (1 - bias - mantissa))


def _spread(coarse: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.repeat(coarse, like.shape[1] // coarse.shape[1], axis=1)


def _times(fine: jax.Array, coarse: jax.Array) -> jax.Array:
    return fine * _spread(coarse, fine)


# Every product that is then added to is exact, so a fused multiply-add changes no bit.


def _centred(bits: int, fields: Fields) -> jax.Array:
    return _times(_number(fields["codes"]) - 2 ** (bits - 1), _half(fields["d"]))


def _shifted(fields: Fields) -> jax.Array:
    scaled = _times(_number(fields["codes"]), _half(fields["d"]))
    return scaled + _spread(_half(fields["min"]), scaled)


def _zero_points(fields: Fields) -> jax.Array:
    codes = _number(fields["codes"])
    return _times(codes - _spread(_number(fields["zeros"]), codes), _half(fields["d"]))


def _two_level(fields: Fields) -> jax.Array:
    steps = _number(fields["scales"])  # Scales and minima, by turns.
    scaled = _times(_number(fields["codes"]), _times(steps[:, ::2], _half(fields["d"])))
    return scaled - _spread(_times(steps[:, 1::2], _half(fields["dmin"])), scaled)


def _signed_scales(bits: int, fields: Fields) -> jax.Array:
    return _times(_number(fields["scales"]) - 2 ** (bits - 1), _half(fields["d"]))


def _q3_k_q6_k(bits: int, scale_bits: int, fields: Fields) -> jax.Array:
    return _times(_number(fields["codes"]) - 2 ** (bits - 1), _signed_scales(scale_bits, fields))


def _levels(codes: jax.Array) -> jax.Array:
    """Picks a byte from four words. A gather would be slower, and a kernel may hold no array."""
    codes = codes.astype(jnp.uint32)
    a, b, c, d = np.add(_IQ4_LEVELS, 128).astype(np.uint8).view(np.uint32)
    word = jnp.where(codes & 8, jnp.where(codes & 4, d, c), jnp.where(codes & 4, b, a))
    return _number(word >> 8 * (codes & 3) & 255) - 128


def _iq4_nl(fields: Fields) -> jax.Array:
    return _times(_levels(fields["codes"]), _half(fields["d"]))


def _iq4_xs(fields: Fields) -> jax.Array:
    return _times(_levels(fields["codes"]), _signed_scales(6, fields))


def _from_grid(grid: Grid, step: float, fields: Fields) -> jax.Array:
    table = jnp.asarray(fields.get("grid", grid.magnitudes))  # A kernel may hold no constant array.
    entries = fields["entries"]
    if "high" in fields:
        entries = entries | fields["high"].astype(jnp.uint32) << 8
    sizes = table[entries].reshape(fields["signs"].shape)
    scales = _times(_number(fields["scales"]) * (2 * step) + step, _half(fields["d"]))
    return _times(jnp.where(fields["signs"], -sizes, sizes), scales)


def _block_float(bits: int, fields: Fields) -> jax.Array:
    fractions = (_number(fields["codes"]) - 2 ** (bits - 1)) * 2.0 ** (2 - bits)
    return _times(fractions, _single(fields["exponents"].astype(jnp.uint32) << 23))


def _fp8(fields: Fields) -> jax.Array:
    codes = (fields["codes"] >> 8 & 0x80 | fields["codes"] >> 4 & 0x7F).astype(jnp.uint8)
    return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)


def _fp8_block(fields: Fields) -> jax.Array:
    """`scales` is a float32 rounded to bfloat16, and `residues` is what that lost, plus half."""
    bits = (fields["scales"].astype(jnp.uint32) << 16) + fields["residues"] - 0x8000
    return _times(_fp8(fields), _single(bits))


def _e2m1(codes: jax.Array) -> jax.Array:
    sizes = _small_float(codes >> 6 & 7, mantissa=1, bias=1)
    return jnp.where(codes >> 15, -sizes, sizes)


def _nvfp4(fields: Fields) -> jax.Array:
    return _times(_e2m1(fields["codes"]), _small_float(fields["scales"], mantissa=3, bias=7))


def _mxfp4(fields: Fields) -> jax.Array:
    """The scale is 2 ** (exponent - 127), in two factors, since float32 lacks both its ends."""
    exponents = fields["exponents"].astype(jnp.uint32)
    first, second = exponents // 2 + 64, (exponents + 1) // 2 + 63
    return _times(_times(_e2m1(fields["codes"]), _single(first << 23)), _single(second << 23))


def _codes(slots: Slots) -> Plane:
    return Plane("codes", slots, Owner.THREAD, 1)


def _per(columns: int, name: str, bits: int, owner: Owner = Owner.QUAD, **more: Any) -> Plane:
    return Plane(name, bit_string(bits), owner, columns, **more)


def _integers(bits: int, values: Callable[[Fields], jax.Array], *scales: Plane) -> Layout:
    return Layout((_codes(bit_string(bits)), *scales), values)


def _gridded(grid: Grid, step: float, entries: Plane, *others: Plane) -> Layout:
    """A scale s stands for (2 s + 1) * step * d."""
    planes = (entries, _per(1, "signs", 1, Owner.THREAD), *others, _WIDE_D)
    return Layout(planes, functools.partial(_from_grid, grid, step), grid)


_D, _WIDE_D = _per(32, "d", 16), _per(256, "d", 16)
_D_AND_MIN = (_WIDE_D, _per(256, "dmin", 16))
_K_SCALES = (_per(16, "scales", 6, together=2), *_D_AND_MIN)
_NIBBLES = _codes(bit_string(4))
_IQ2_ENTRIES = _per(8, "entries", 8, Owner.THREAD)
_IQ2_SCALES, _IQ_SCALES = _per(16, "scales", 4, tight=True), _per(32, "scales", 4)
_EXPONENTS = _per(16, "exponents", 8)

LAYOUTS: dict[str, Layout] = {
    **{f"q{b}_0": _integers(b, functools.partial(_centred, b), _D) for b in (4, 5, 8)},
    **{f"q{b}_1": _integers(b, _shifted, _D, _per(32, "min", 16)) for b in (4, 5)},
    **{f"q{b}_k": _integers(b, _two_level, *_K_SCALES) for b in (4, 5)},
    **{f"bfp{b}": _integers(b, functools.partial(_block_float, b), _EXPONENTS) for b in (4, 8)},
    "q8_z": _integers(8, _zero_points, _D, _per(32, "zeros", 8)),
    "q2_k": _integers(2, _two_level, _per(8, "scales", 4, together=2, tight=True), *_D_AND_MIN),
    "q3_k": _integers(3, functools.partial(_q3_k_q6_k, 3, 6), _per(16, "scales", 6), _WIDE_D),
    "q6_k": _integers(6, functools.partial(_q3_k_q6_k, 6, 8), _per(16, "scales", 8), _WIDE_D),
    "iq2_xxs": _gridded(Grid("IQ2_XXS", 256, 8), 1 / 8, _IQ2_ENTRIES, _IQ_SCALES),
    "iq2_xs": _gridded(
        Grid("IQ2_XS", 512, 8), 1 / 8, _IQ2_ENTRIES, _IQ2_SCALES, _per(8, "high", 1, tight=True)
    ),
    "iq2_s": _gridded(
        Grid("IQ2_S", 1024, 8), 1 / 8, _IQ2_ENTRIES, _IQ2_SCALES, _per(8, "high", 2, tight=True)
    ),
    "iq3_xxs": _gridded(
        Grid("IQ3_XXS", 256, 4), 1 / 4, _per(4, "entries", 8, Owner.PAIR), _IQ_SCALES
    ),
    "iq3_s": _gridded(
        Grid("IQ3_S", 512, 4),
        1,
        Plane("entries", low_bits_first(9), Owner.PAIR, 4, tight=True),
        _IQ_SCALES,
    ),
    "iq4_nl": Layout((_NIBBLES, _D), _iq4_nl, levels=_IQ4_LEVELS),
    # Its scales have six bits, but four such values would not fill a strip's words.
    "iq4_xs": Layout((_NIBBLES, _per(32, "scales", 8), _WIDE_D), _iq4_xs, levels=_IQ4_LEVELS),
    "fp8": Layout((_codes(_E4M3),), _fp8),
    "fp8_block": Layout(
        (_codes(_E4M3), _per(32, "scales", 16, Owner.WARP), _per(32, "residues", 16, Owner.WARP)),
        _fp8_block,
    ),
    "nvfp4": Layout((_codes(_E2M1), _per(16, "scales", 8)), _nvfp4),
    "mxfp4": Layout((_codes(_E2M1), _per(32, "exponents", 8)), _mxfp4),
}
GRIDS = {name: layout.grid for name, layout in LAYOUTS.items() if layout.grid}

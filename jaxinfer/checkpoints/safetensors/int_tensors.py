"""Matrices of (code - zero point) * scale, which become blocks of 32 as they are read.

Codes and zero points are packed into int32 words, from the lowest bits. With N outputs, K inputs,
G groups and c codes to a word, the files hold:

                        codes       zero points  scales
    AWQ                 [K, N / c]  [G, N / c]   [G, N]
    GPTQ                [K / c, N]  [G, N / c]   [G, N]
    compressed-tensors  [N, K / c]  [N / c, G]   [N, G]
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from jaxinfer.checkpoints.safetensors.int_config import COMPRESSED, IntScheme
from jaxinfer.checkpoints.tensors import CompositeTensor, StoredTensor, row_pieces
from jaxinfer.checkpoints.windows import Arrays, array_types, covering, length, shifted
from jaxinfer.layers.formats import block_of

_BLOCK = block_of("q4_0", "q4_1", "q8_0", "q8_z")[1]
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # Of a word's eight outputs, in order.


@dataclass(frozen=True)
class IntTensor(CompositeTensor):
    scheme: IntScheme
    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    groups: StoredTensor | None  # Each column's group.
    # With act-order, whether this stands for the matrix with its columns in `column_order`.
    is_sorted: bool = False

    @property
    def quantised_as(self) -> str:
        scheme = self.scheme
        words = [scheme.name] if scheme.method == COMPRESSED else [scheme.name, f"INT{scheme.bits}"]
        words += [] if scheme.symmetric else ["asymmetric"]
        words += ["act-order"] if scheme.act_order else []
        return " ".join(words + ([] if self._fills_blocks else [f"in groups of {scheme.group}"]))

    @property
    def packed_as(self) -> str | None:
        if not self._fills_blocks or (self.scheme.act_order and not self.is_sorted):
            return None
        if self.scheme.bits == 4:
            return "q4_0" if self.scheme.symmetric else "q4_1"
        return "q8_0" if self.scheme.symmetric else "q8_z"

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return tuple(part for part in (self.codes, self.scales, self.zeros, self.groups) if part)

    def column_order(self, fetched: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """The columns, group by group. `fetched` has `groups` by name, if its file is not here."""
        columns = np.arange(self.shape[1])
        if self.groups is None:
            return columns
        groups = self.groups.read() if fetched is None else fetched[self.groups.name]
        plain = columns // self._group
        if (groups == -1).all():  # compressed-tensors' mark for an order that was never set.
            return columns
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], plain):
            raise self.groups.fault(f"does not put the columns in groups of {self._group}")
        if not self.scheme.act_order and not np.array_equal(groups, plain):
            raise self.groups.fault("reorders the columns, but the config does not set desc_act")
        return order

    def packed_in(self, rows: slice, columns: slice) -> Arrays:
        blocks = np.empty(*array_types(self.encoding, (length(rows), length(columns)))[0])
        blocks = blocks.reshape(length(rows), -(-length(columns) // _BLOCK), -1)
        groups = np.arange(columns.start, columns.stop, _BLOCK) // self._group
        heads, order = self._heads(rows), self.column_order()
        size = heads.dtype.itemsize
        for piece, codes in self._codes(rows, order[columns] if self.is_sorted else columns):
            _runs(blocks[piece, :, :size])[:] = heads[piece].take(groups, axis=1)
            _runs(blocks[piece, :, size:])[:] = _tails(codes, self.encoding)
        return (blocks.reshape(len(blocks), -1),)

    def values_in(self, rows: slice, columns: slice) -> np.ndarray:
        order, (scales, zeros) = self.column_order(), self._scales_and_zeros(rows)
        places = np.arange(len(order)) if self.is_sorted else np.argsort(order)
        groups = places[columns] // self._group
        pieces = (
            (codes - zeros[piece].take(groups, axis=1).astype(np.float32))
            * scales[piece].take(groups, axis=1)
            for piece, codes in self._codes(rows, order[columns] if self.is_sorted else columns)
        )
        return self.gathered(pieces, rows, columns)

    @property
    def _group(self) -> int:
        return self.scheme.group or self.shape[1]

    @property
    def _fills_blocks(self) -> bool:
        return self._group % _BLOCK == 0 or self._group >= self.shape[1]

    def _heads(self, rows: slice) -> np.ndarray:
        """[rows, G] of the bytes that begin a block: a float16 scale, and any zero point.

        q4_1 holds a zero point as a float16 minimum, and q8_z as it is.
        """
        (scales, zeros), has_minimum = self._scales_and_zeros(rows), self.encoding == "q4_1"
        heads = np.empty((*scales.shape, 1 + has_minimum), np.float16)
        with np.errstate(over="ignore", invalid="ignore"):
            heads[..., 0] = scales
            if has_minimum:
                heads[..., 1] = -(zeros * heads[..., 0].astype(np.float32))
        if not np.isfinite(heads).all():
            raise self.scales.fault("holds a scale that is too large for float16")
        data = heads.view(np.uint8)
        return _runs(np.dstack([data, zeros]) if self.encoding == "q8_z" else data)

    def _scales_and_zeros(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """float32 and uint8 [rows, G]"""
        scheme, every = self.scheme, slice(0, -(-self.shape[1] // self._group))
        middle, count = 1 << scheme.bits - 1, 32 // scheme.bits
        by_rows, words = scheme.method == COMPRESSED, covering(rows, count)
        read = self.scales.read_finite
        scales = read(rows, every) if by_rows else np.ascontiguousarray(read(every, rows).T)
        if self.zeros is None:
            return scales, np.full(scales.shape, middle, np.uint8)
        stored = (
            self.zeros.values_in(words, every) if by_rows else self.zeros.values_in(every, words).T
        )
        stored = np.ascontiguousarray(stored).view(np.uint32)
        if scheme.zeros_less_one:
            # GPTQModel subtracts from the whole word, so a zero point of 0 borrows from the next.
            stored = stored + np.uint32(0xFFFFFFFF // ((1 << scheme.bits) - 1))
        zeros = self._down_rows(stored)[shifted(rows, -words.start * count)]
        if scheme.symmetric and (zeros != middle).any():
            raise self.zeros.fault(
                f"holds zero points other than {middle}, but the config says that it is symmetric"
            )
        return scales, zeros

    def _codes(
        self, rows: slice, columns: slice | np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """uint8 codes a few rows at a time, each with its place among `rows`."""
        method, count = self.scheme.method, 32 // self.scheme.bits
        run = columns if isinstance(columns, slice) else slice(0, self.shape[1])
        if method == "AWQ":
            first = rows.start // count
            stored = self.codes.values_in(run, covering(rows, count)).T
        else:
            first, words = rows.start, covering(run, count)
            read = self.codes.values_in
            stored = read(words, rows).T if method == "GPTQ" else read(rows, words)
        for piece in row_pieces(rows, length(run), count):
            if method == "AWQ":
                own = covering(piece, count)
                codes = self._down_rows(stored[shifted(own, -first)])
                codes = codes[shifted(piece, -own.start * count)]
            else:
                codes = _along_rows(stored[shifted(piece, -first)], self.scheme.bits)
                codes = codes[:, shifted(run, -words.start * count)]
            codes = codes if isinstance(columns, slice) else codes.take(columns, axis=1)
            yield shifted(piece, -rows.start), codes

    def _down_rows(self, words: np.ndarray) -> np.ndarray:
        """[n / c, k] words that each hold c rows -> uint8 [n, k]"""
        bits = self.scheme.bits
        shifts = _AWQ_SHIFTS if self.scheme.method == "AWQ" else range(0, 32, bits)
        words = np.ascontiguousarray(words).view(np.uint32)
        codes = np.empty((len(words), len(shifts), words.shape[1]), np.uint8)
        for row, shift in enumerate(shifts):
            codes[:, row] = words >> shift
        codes &= (1 << bits) - 1
        return codes.reshape(-1, words.shape[1])


def _along_rows(words: np.ndarray, bits: int) -> np.ndarray:
    """[n, k / c] words that each hold c columns -> uint8 [n, k]"""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    pairs = data.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _tails(codes: np.ndarray, encoding: str) -> np.ndarray:
    """[n, k] -> [n, blocks] of the bytes that end a block."""
    if spare := -codes.shape[1] % _BLOCK:
        codes = np.pad(codes, ((0, 0), (0, spare)))
    if encoding in ("q8_0", "q8_z"):
        codes = codes ^ 128 if encoding == "q8_0" else np.ascontiguousarray(codes)
        return _runs(codes.reshape(len(codes), -1, _BLOCK))
    # Byte j has codes j and j + 16. NumPy is far faster on one long run than on many short ones,
    # so every code is paired with its 16th neighbour, and half of the pairs are dropped.
    flat = np.ascontiguousarray(codes).reshape(-1).view(np.uint64)
    pairs = flat.copy()
    pairs[:-2] |= flat[2:] << 4
    return _runs(pairs.view(np.uint8).reshape(len(codes), -1, _BLOCK)[..., : _BLOCK // 2])


def _runs(data: np.ndarray) -> np.ndarray:
    """A view with the last axis's bytes as one element, which NumPy copies in one move."""
    return data.view(f"V{data.shape[-1]}")[..., 0]

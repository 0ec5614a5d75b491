"""FP8 and NVFP4 matrices, whose codes and scales are separate tensors in safetensors."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from jaxinfer.checkpoints.tensors import StoredTensor, row_pieces
from jaxinfer.layers.formats import block_of

NVFP4_BLOCK = 16
FP8_CELL = block_of("fp8_block")  # The rows and columns that one scale covers.

_E4M3_NAN = 0x7F  # With either sign.
_E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


@dataclass(frozen=True)
class Fp8Tensor(StoredTensor):
    codes: StoredTensor
    scale: StoredTensor
    block: tuple[int, int] | None  # None: one scale a row, or one in all.

    @property
    def quantised_as(self) -> str:
        return "FP8" if self.block is None else "FP8 in {}x{} blocks".format(*self.block)

    @property
    def packed_as(self) -> str | None:
        if self.block is None:
            return "fp8"
        whole_cells = all(
            side % cell == 0 or side >= size
            for side, cell, size in zip(self.block, FP8_CELL, self.shape, strict=True)
        )
        return "fp8_block" if whole_cells and self.shape[0] % FP8_CELL[0] == 0 else None

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return self.codes, self.scale

    def read_encoded(self) -> tuple[np.ndarray, ...]:
        if self.packed_as is None:
            return super().read_encoded()
        rows, columns = self.shape
        if self.block is None:
            scales = self._scales_at(self._grid(), np.arange(rows), np.arange(1))[:, 0]
        else:
            cells = np.arange(0, rows, FP8_CELL[0]), np.arange(0, columns, FP8_CELL[1])
            scales = self._scales_at(self._grid(), *cells)
        return self.checked_codes(self.codes.read()), scales

    def read(self) -> np.ndarray:
        values, grid = np.empty(self.shape, self.dtype), self._grid()
        columns = np.arange(self.shape[1])
        for rows in row_pieces(*self.shape):
            scales = self._scales_at(grid, np.arange(rows.start, rows.stop), columns)
            values[rows] = self.decoded(self.checked_codes(self.codes.read_rows(rows)), scales)
        return values

    @staticmethod
    def decoded(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return _E4M3[codes] * scales

    @property
    def covered(self) -> tuple[int, int]:
        """The rows and columns under one stored scale."""
        rows, columns = self.shape
        return self.block or (1 if rows in self.scale.shape else rows, columns)

    def _grid(self) -> np.ndarray:
        return self.scale.read_finite().reshape(-(-self.shape[0] // self.covered[0]), -1)

    def _scales_at(self, grid: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return grid[rows // self.covered[0]].take(columns // self.covered[1], axis=1)

    def checked_codes(self, stored: np.ndarray) -> np.ndarray:
        codes = stored.view(np.uint8)
        for piece in row_pieces(*codes.shape):
            # Each sign's NaN is the largest code in one view, which needs no temporary array.
            if codes[piece].view(np.int8).max() == _E4M3_NAN or codes[piece].max() == 0xFF:
                raise self.fault("holds a NaN")
        return codes


@dataclass(frozen=True)
class Nvfp4Tensor(StoredTensor):
    codes: StoredTensor
    block_scale: StoredTensor
    global_scale: StoredTensor
    divides: bool  # compressed-tensors stores the reciprocal of ModelOpt's global scale.

    @property
    def quantised_as(self) -> str:
        return "NVFP4"

    @property
    def packed_as(self) -> str:
        return "nvfp4"

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return self.codes, self.block_scale, self.global_scale

    def read_encoded(self) -> tuple[np.ndarray, ...]:
        scales, gain = self.checked_scales(self.block_scale.read()), self.gain()
        return self.codes.read(), scales, np.full(self.shape[0], gain, np.float32)

    def read(self) -> np.ndarray:
        values, gain = np.empty(self.shape, self.dtype), self.gain()
        for rows in row_pieces(*self.shape):
            codes = self.codes.read_rows(rows)
            scales = _E4M3[self.checked_scales(self.block_scale.read_rows(rows))]
            blocks = _E2M1[np.stack([codes & 15, codes >> 4], -1)].reshape(*scales.shape, -1)
            values[rows] = (blocks * scales[..., None] * gain).reshape(len(codes), -1)
        return values

    def gain(self) -> np.ndarray:
        gain = self.global_scale.read_finite().reshape(())
        with np.errstate(divide="ignore", over="ignore"):
            gain = np.reciprocal(gain) if self.divides else gain
        if not np.isfinite(gain):
            raise self.global_scale.fault("holds a scale that is too small to divide by")
        return gain

    def checked_scales(self, stored: np.ndarray) -> np.ndarray:
        scales = stored.view(np.uint8)
        if scales.max() >= _E4M3_NAN:  # Negative codes lie above it, and NVFP4 has none.
            raise self.block_scale.fault("holds a block scale that is NaN or negative")
        return scales

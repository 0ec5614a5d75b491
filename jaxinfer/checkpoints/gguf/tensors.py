"""A tensor of a ggml type, in a GGUF file or inside safetensors."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

from jaxinfer.checkpoints.tensors import StoredTensor, read_bytes, row_pieces
from jaxinfer.layers.formats import FORMATS

FLOAT_TYPES: dict[gguf.GGMLQuantizationType, np.dtype] = {
    gguf.GGMLQuantizationType.BF16: np.dtype(ml_dtypes.bfloat16),
    gguf.GGMLQuantizationType.F16: np.dtype(np.float16),
    gguf.GGMLQuantizationType.F32: np.dtype(np.float32),
    gguf.GGMLQuantizationType.F64: np.dtype(np.float64),
}
_ENCODINGS = {format.ggml: name for name, format in FORMATS.items() if format.ggml}


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    ggml_type: gguf.GGMLQuantizationType
    # Above 1, each head of this many rows is stored with its two halves interleaved.
    interleaved_rows: int = 1
    scale: StoredTensor | None = None  # NVFP4's global scale: one value for each matrix.

    @classmethod
    def stored(
        cls,
        path: Path,
        offset: int,
        name: str,
        shape: tuple[int, ...],
        ggml_type: gguf.GGMLQuantizationType,
    ) -> "GgufTensor":
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(shape, ggml_type))
        dtype = FLOAT_TYPES.get(ggml_type, np.dtype(np.float32))
        return cls(shape, dtype, nbytes, path, offset, name, ggml_type)

    @property
    def quantised_as(self) -> str | None:
        return None if self.ggml_type in FLOAT_TYPES else self.ggml_type.name

    @property
    def packed_as(self) -> str | None:
        return _ENCODINGS.get(self.ggml_type.name) if len(self.shape) > 1 else None

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        shape = (self._rows, self._row_bytes)
        blocks = StoredTensor(
            shape, np.dtype(np.uint8), math.prod(shape), self.path, self.offset, self.name
        )
        return (blocks,) if self.scale is None else (blocks, self.scale)

    def read_encoded(self) -> tuple[np.ndarray, ...]:
        if self.packed_as is None:
            return super().read_encoded()
        blocks = self.read_rows(slice(0, self._rows))
        return (blocks, self.gains()) if self.packed_as == "nvfp4_ggml" else (blocks,)

    def read(self) -> np.ndarray:
        """The values. Expanding needs a few megabytes beside the result, whatever its size."""
        if self.quantised_as is None:
            return self.read_rows(slice(0, self._rows)).view(self.dtype).reshape(self.shape)
        values = np.empty((self._rows, self.shape[-1]), self.dtype)
        gains = None if self.scale is None else self.gains()[:, None]
        for rows in row_pieces(self._rows, self.shape[-1], self.interleaved_rows):
            piece = gguf.quants.dequantize(self.read_rows(rows), self.ggml_type)
            values[rows] = piece if gains is None else piece * gains[rows]
        return values.reshape(self.shape)

    def read_rows(self, rows: slice) -> np.ndarray:
        """uint8 [rows, bytes a row], in Hugging Face's order: blocks never span two rows."""
        count, width = rows.stop - rows.start, self._row_bytes
        raw = read_bytes(self.path, self.offset + rows.start * width, count * width)
        if self.interleaved_rows > 1:
            raw = raw.reshape(-1, self.interleaved_rows // 2, 2, width).swapaxes(1, 2)
        return raw.reshape(count, width)

    def gains(self, rows: slice = slice(None)) -> np.ndarray:
        scales = np.ones(1, np.float32) if self.scale is None else self.scale.read_finite()
        return scales.ravel()[np.arange(*rows.indices(self._rows)) // (self._rows // scales.size)]

    @property
    def _rows(self) -> int:
        """The elements of a bias are reordered as the rows of its matrix are."""
        if len(self.shape) == 1 and self.quantised_as is None:
            return self.shape[0]
        return math.prod(self.shape[:-1])

    @property
    def _row_bytes(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.ggml_type]
        return math.prod(self.shape) // self._rows // values * size

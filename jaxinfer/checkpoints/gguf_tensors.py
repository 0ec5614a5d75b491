"""A tensor in a GGUF file, as ggml blocks or as values."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

from jaxinfer.checkpoints.tensor_files import StoredTensor, read_bytes

FLOAT_TYPES: dict[gguf.GGMLQuantizationType, np.dtype] = {
    gguf.GGMLQuantizationType.BF16: np.dtype(ml_dtypes.bfloat16),
    gguf.GGMLQuantizationType.F16: np.dtype(np.float16),
    gguf.GGMLQuantizationType.F32: np.dtype(np.float32),
    gguf.GGMLQuantizationType.F64: np.dtype(np.float64),
}
_CHUNK_VALUES = 1 << 19


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    """`nbytes` is its size in the file, and `dtype` is what `read` returns."""

    name: str  # As the file spells it.
    ggml_type: gguf.GGMLQuantizationType
    # Above 1, each head of this many rows is stored with its two halves interleaved.
    interleaved_rows: int = 1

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
    def quantised(self) -> bool:
        return self.ggml_type not in FLOAT_TYPES

    def read_blocks(self) -> np.ndarray:
        """uint8 [..., bytes a row]: the file's blocks, with rows in Hugging Face's order."""
        shape = gguf.quant_shape_to_byte_shape(self.shape, self.ggml_type)
        return self._read_rows(0, self._rows).reshape(shape)

    def read(self) -> np.ndarray:
        """The values. Beside the result, it needs a few megabytes whatever the tensor's size."""
        values = np.empty(self.shape, self.dtype)
        rows = values.reshape(self._rows, -1)
        step = self.interleaved_rows * max(1, _CHUNK_VALUES // rows[: self.interleaved_rows].size)
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            blocks = self._read_rows(start, len(chunk))
            if self.quantised:
                chunk[:] = gguf.quants.dequantize(blocks, self.ggml_type)
            else:
                chunk[:] = blocks.view(FLOAT_TYPES[self.ggml_type])
        return values

    @property
    def _rows(self) -> int:
        """The elements of a bias are reordered as the rows of its matrix are."""
        if len(self.shape) == 1 and not self.quantised:
            return self.shape[0]
        return math.prod(self.shape[:-1])

    def _read_rows(self, start: int, count: int) -> np.ndarray:
        """Blocks run along a row, so rows can be reordered while they are packed."""
        width = self.nbytes // self._rows
        raw = read_bytes(self.path, self.offset + start * width, count * width)
        if self.interleaved_rows > 1:
            raw = raw.reshape(-1, self.interleaved_rows // 2, 2, width).swapaxes(1, 2)
        return raw.reshape(count, width)

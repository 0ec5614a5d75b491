"""The header of a GGUF file, single or split.

The gguf package's reader makes arrays for every token, which takes seconds on a real vocabulary,
and it believes any count. Here each count is checked before anything is allocated for it.
"""

import functools
import math
import struct
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jaxinfer.checkpoints.gguf.names import part_names
from jaxinfer.checkpoints.gguf.tensors import FLOAT_TYPES, GgufTensor
from jaxinfer.errors import CheckpointError
from jaxinfer.files import Opener, size_of

# Each is ten times or more what any published model needs.
_MAX_HEADER_BYTES = 1 << 28
_MAX_ENTRIES = 1 << 16
_MAX_ITEMS = 1 << 23  # In all lists together.
_MAX_NAME_BYTES = 1 << 10
_MAX_RANK = 4  # The format's own limit.

_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_NUMBERS = {
    kind.value: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in gguf.GGUFValueType
    if kind not in (_STRING, _ARRAY)
}


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # Strings, numbers, booleans, and lists of one of them.
    tensors: dict[str, GgufTensor]  # By the file's names.
    unreadable: dict[str, CheckpointError]  # The others, whose types cannot be decoded.


def read_parts(first: Path, opener: Opener) -> Header:
    """The first part's metadata, with the tensors of all parts."""
    paths = [first.with_name(name) for name in part_names(first.name)]
    headers = [_read_header(path, opener) for path in paths]
    tensors: dict[str, GgufTensor] = {}
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        number = header.metadata.get("split.no", 0)
        count = header.metadata.get("split.count") or 1  # Merging parts leaves a count of 0.
        if (number, count) != (index, len(paths)):
            raise CheckpointError(
                f"{path} is named as part {index + 1} of {len(paths)}, but has split.no {number!r} "
                f"and split.count {count!r}; parts must keep their -00001-of-0000N.gguf names"
            )
        if again := tensors.keys() & header.tensors.keys():
            raise CheckpointError(f"{path} repeats tensor {min(again)!r} of an earlier part")
        tensors |= header.tensors
    unreadable = {name: why for header in headers for name, why in header.unreadable.items()}
    held = len(tensors) + len(unreadable)
    if (promised := headers[0].metadata.get("split.tensors.count", held)) != held:
        raise CheckpointError(f"{first} promises {promised!r} tensors, but its parts hold {held}")
    return Header(headers[0].metadata, tensors, unreadable)


def _read_header(path: Path, opener: Opener) -> Header:
    with opener(path) as file:
        reader = _Reader(file, path)
        reader.preamble()
        tensor_count = reader.count("tensors", _MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(reader.count("metadata keys", _MAX_ENTRIES)):
            key = reader.name("key")
            if key in metadata:
                raise reader.damaged("appears twice")
            metadata[key] = reader.value()
        entries = [entry for _ in range(tensor_count) if (entry := reader.tensor_entry())]
        end = file.tell()

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise CheckpointError(f"{path}: general.alignment {alignment!r} is not a power of two")
    start = end = end + -end % alignment
    tensors: dict[str, GgufTensor] = {}
    for offset, name, shape, kind in sorted(entries):
        tensor = GgufTensor.stored(path, start + offset, name, shape, kind)
        if name in tensors:
            raise CheckpointError(f"{path} is damaged: tensor {name!r} appears twice")
        if tensor.offset < end or offset % alignment:
            raise CheckpointError(f"{path} is damaged: tensor {name!r} overlaps or is misaligned")
        end = tensor.offset + tensor.nbytes
        if end > reader.size:
            raise CheckpointError(
                f"{path} is truncated: it has {reader.size:,} bytes, "
                f"and tensor {name!r} ends at byte {end:,}"
            )
        tensors[name] = tensor
    return Header(metadata, tensors, reader.unreadable)


class _Reader:
    def __init__(self, file: BufferedReader, path: Path) -> None:
        self._file, self._path = file, path
        self.size = size_of(file)
        self.unreadable: dict[str, CheckpointError] = {}
        self._position = 0
        self._items_left = _MAX_ITEMS
        self._subject = "its header"  # What is being read, for errors.

    def damaged(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self._path} is damaged: {self._subject} {fault}")

    def preamble(self) -> None:
        if self._take(4) != b"GGUF":
            raise CheckpointError(f"{self._path} is not a GGUF file: it does not begin with GGUF")
        version = self._integer(4)
        if version not in (2, 3):
            what = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise CheckpointError(f"{self._path} is {what}; little-endian 2 and 3 are supported")

    def count(self, what: str, most: int, width: int = 8) -> int:
        count = self._integer(width)
        if count > most:
            raise self.damaged(f"claims {count:,} {what}")
        return count

    def name(self, kind: str) -> str:
        self._subject = "its header"
        name = self._take(self.count(f"bytes for a {kind}'s name", _MAX_NAME_BYTES))
        text = name.decode(errors="replace")
        self._subject = f"{kind} {text!r}"
        return text

    def value(self) -> Any:
        kind = self._integer(4)
        if kind == _ARRAY:
            kind, count = self._integer(4), self.count("items", self._items_left)
            self._items_left -= count
            return self._strings(count) if kind == _STRING else self._numbers(kind, count).tolist()
        if kind == _STRING:
            return self._take(self._integer(8)).decode(errors="replace")
        (number,) = self._numbers(kind, 1)
        # The shortest decimal that gives this float32 is what its author wrote: 1e-5, not
        # 9.99999975e-6. The config then equals config.json's, and shares its compiled programs.
        return float(str(number)) if isinstance(number, np.float32) else number.item()

    def tensor_entry(self) -> tuple[int, str, tuple[int, ...], gguf.GGMLQuantizationType] | None:
        name = self.name("tensor")
        rank = self.count("dimensions", _MAX_RANK, width=4)
        *sizes, code, offset = struct.unpack(f"<{rank}QIQ", self._take(8 * rank + 12))
        shape = tuple(reversed(sizes))
        if code not in gguf.GGML_QUANT_SIZES:
            self._set_aside(name, f"unknown ggml type {code}")
            return None
        kind = gguf.GGMLQuantizationType(code)
        if not _can_expand(kind):
            self._set_aside(name, f"unsupported type {kind.name}")
            return None
        block, _ = gguf.GGML_QUANT_SIZES[kind]
        if not shape or not 0 < math.prod(shape) < 1 << 48 or shape[-1] % block:
            raise self.damaged(f"has shape {list(shape)}, which no {kind.name} tensor can have")
        return offset, name, shape, kind

    def _set_aside(self, name: str, kind: str) -> None:
        self.unreadable[name] = CheckpointError(f"{self._path}: tensor {name!r} has {kind}")

    def _strings(self, count: int) -> list[str]:
        """Bytes that are not UTF-8 are kept apart, so that no token silently becomes another."""
        strings: list[str] = []
        data, length_at = b"", struct.Struct("<Q").unpack_from
        while left := count - len(strings):
            # All that must belong to them: each one's length, and the next one's bytes if known.
            size = 8 * left + (length_at(data)[0] if len(data) >= 8 else 0)
            data, at = data + self._take(size - len(data)), 0
            while at + 8 <= size and (end := at + 8 + length_at(data, at)[0]) <= size:
                strings.append(data[at + 8 : end].decode("utf-8", "surrogateescape"))
                at = end
            data = data[at:]
        return strings

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            raise self.damaged(f"has value type {kind}, which is not a number or a string")
        return np.frombuffer(self._take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])

    def _integer(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _take(self, count: int) -> bytes:
        self._position += count
        if self._position > _MAX_HEADER_BYTES:
            raise self.damaged(f"claims to reach byte {self._position:,}")
        if self._position > self.size or len(data := self._file.read(count)) < count:
            raise CheckpointError(
                f"{self._path} is truncated: it ends in {self._subject}, at byte {self.size:,}"
            )
        return data


@functools.cache
def _can_expand(kind: gguf.GGMLQuantizationType) -> bool:
    if kind not in FLOAT_TYPES:
        try:
            gguf.quants.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            return False
    return True

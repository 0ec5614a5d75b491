"""Parses a request, within limits.

16 MiB can hold 8 million empty messages. protobuf would build them all, in half a gigabyte and
without releasing the GIL, so a large request's fields are first counted in its bytes.
"""

import contextlib
from collections import Counter
from typing import TypeVar

import numpy as np
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from jaxinfer.errors import RequestError
from serve.api.errors import ApiError

M = TypeVar("M", bound=Message)

# Each holds for a whole request.
MAX_REQUEST_BYTES = 16 * 2**20  # Without its pictures and clips.
MAX_ITEMS = 1 << 15  # Strings or messages in one repeated field.
MAX_NUMBERS = 3_000_000  # In one repeated field. Token ids of real text fill 16 MiB of JSON sooner.
MAX_FIELDS = 300_000  # Enough for a `logit_bias` on every token of a vocabulary.

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_MAX_VARINT_BYTES = 10
_CHUNK_TAG = bytes([1 << 3 | _LENGTH_DELIMITED])


def parse(kind: type[M], data: bytes) -> M:
    try:
        if len(data) > 2 * MAX_ITEMS:  # Each takes two bytes at least.
            census = _Census(data)
            # If it is cut short, protobuf says so below, having built only what was counted.
            with contextlib.suppress(IndexError):
                census.count(kind.DESCRIPTOR, 0, len(data))  # type: ignore[arg-type]
            if len(data) - census.file_bytes > MAX_REQUEST_BYTES:
                raise ApiError(
                    413,
                    f"the request has more than {MAX_REQUEST_BYTES} bytes "
                    "beside its pictures and clips, which is the limit",
                )
        request = kind.FromString(data)
    except DecodeError as error:
        raise RequestError(f"the request is malformed: {error}") from None
    refuse_unknown_fields(request)
    return request


def chunk_data(message: bytes) -> memoryview:
    """Runs on the event loop, so it takes only a `Chunk` of one field, and copies nothing."""
    with contextlib.suppress(IndexError, DecodeError):
        length, start = _Census(message).varint(1) if message else (0, 0)
        if message[:1] in (b"", _CHUNK_TAG) and start + length == len(message):
            return memoryview(message)[start:]
    raise RequestError("the request is malformed: a Chunk must hold its data and nothing else")


def refuse_unknown_fields(*messages: Message) -> None:
    """A newer client's setting must not be dropped in silence."""
    for message in messages:
        if unknown := UnknownFieldSet(message):
            number, name = unknown[0].field_number, message.DESCRIPTOR.name
            raise RequestError(f"this server does not know field {number} of {name}")


class _Census:
    """Walks protobuf's wire format, and raises at the first limit that is passed."""

    def __init__(self, data: bytes) -> None:
        self.file_bytes = 0
        self._data = data
        self._fields = 0
        self._items: Counter[FieldDescriptor] = Counter()

    def count(self, kind: Descriptor, at: int, end: int) -> None:
        while at < end:
            self._fields += 1
            if self._fields > MAX_FIELDS:
                raise RequestError(f"the request has more than {MAX_FIELDS} fields")
            tag, at = self.varint(at)
            number, wire_type = divmod(tag, 8)
            if wire_type == _VARINT:
                _, at = self.varint(at)
            elif wire_type == _LENGTH_DELIMITED:
                length, start = self.varint(at)
                if (at := start + length) > end:
                    raise DecodeError("a field is longer than the message that holds it")
                if 0 < number < 2**29 and (field := kind.fields_by_number.get(number)):
                    self._count_within(field, start, at)
            else:
                at += _FIXED_BYTES.get(wire_type, 0)

    def _count_within(self, field: FieldDescriptor, start: int, end: int) -> None:
        inner = field.message_type
        if field.type == field.TYPE_BYTES:
            self.file_bytes += end - start
        if inner is not None and inner.GetOptions().map_entry:
            return
        if field.is_repeated:
            items, limit = 1, MAX_ITEMS
            if inner is None and field.cpp_type != field.CPPTYPE_STRING:  # Packed varints.
                packed = np.frombuffer(self._data, np.uint8, end - start, start)
                items, limit = int(np.count_nonzero(packed < 0x80)), MAX_NUMBERS
            self._items[field] += items
            if self._items[field] > limit:
                raise RequestError(f"{field.name} has more than {limit} items, which is the limit")
        if inner is not None:
            self.count(inner, start, end)

    def varint(self, at: int) -> tuple[int, int]:
        """Its value, and the position after it."""
        value = 0
        for index in range(_MAX_VARINT_BYTES):
            byte = self._data[at + index]
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, at + index + 1
        raise DecodeError("a number has too many bytes")

"""Cuts JSON that is not one value a line into its values, holding about one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from serve.api.wire import MAX_NODES

Piece = tuple[int, str]  # A value's text, after the line on which it begins.

MAX_CHARACTERS = 16 * 2**20
# A value over that limit fails alone. Past this many characters, its end is not looked for.
_LONGEST = 2 * MAX_CHARACTERS

_CHUNK = 2**16
_LARGE = 2**21  # Parsing takes up to 50 bytes a character, so a longer value is only scanned.
_NESTING = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
_SLACK = 64  # A number that ends this near the end of what has been read may go on.
_SPACE = re.compile(r"[\s\ufeff]*")
# It only finds where a value ends. What is wrong inside one is that request's fault alone.
_SKIPPER = json.JSONDecoder(parse_int=len, parse_float=len, strict=False)


class Malformed(Exception):
    """From this line on, there is no telling where a value begins."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class TooManyNodes(ValueError):
    """A value has more arrays and objects than a request may have."""


def elements(file: TextIO) -> Iterator[Piece]:
    """Of the one array that the file holds."""
    cursor = _Cursor(file)
    cursor.take("[")
    while cursor.peek() != "]":
        yield cursor.value()
        if cursor.peek() != "]":
            cursor.take(",")
    cursor.take("]")
    if cursor.peek():
        raise Malformed(cursor.line, "there is more after the end of the array")


def sequence(file: TextIO) -> Iterator[Piece]:
    """Values that follow each other, as `jq` prints them."""
    cursor = _Cursor(file)
    while cursor.peek():
        yield cursor.value()


def loads(text: str, strict: bool = True) -> Any:
    """`json.loads`, which could take a gigabyte for one line if its nodes were not counted."""
    if len(text) > MAX_NODES and np.count_nonzero(_nesting(text) == 1) > MAX_NODES:
        raise TooManyNodes
    return json.loads(text, strict=strict)


def _nesting(text: str) -> np.ndarray:
    """For each character, 1 if it opens an array or an object, -1 if it closes one, or else 0."""
    data = text.encode("ascii", "replace").replace(b"\\\\", b"__").replace(b'\\"', b"__")
    in_string = np.logical_xor.accumulate(np.frombuffer(data, np.uint8) == ord('"'))
    return np.frombuffer(data.translate(_NESTING), np.int8) * ~in_string


class _Cursor:
    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """Skips white space. Empty at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> None:
        if (found := self.peek()) != mark:
            instead = repr(found) if found else "the end of the file"
            raise Malformed(self.line, f"expected {mark!r}, and found {instead}")
        self._at += 1

    def value(self) -> Piece:
        self.peek()
        while True:
            try:
                end = _SKIPPER.raw_decode(self._text, self._at)[1]
            except RecursionError:
                raise Malformed(self.line, "a value is nested too deeply") from None
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                if error.pos - self._at > _LARGE // 2 and self._text[self._at] in "[{":
                    return self._piece(self._closing_bracket() + 1)
                if self._holds_too_much():
                    raise Malformed(line, f"{error.msg}, or the value is too long") from None
                if not self._read():
                    raise Malformed(line, error.msg) from None
                continue
            if end + _SLACK <= len(self._text):
                return self._piece(end)
            if end - self._at > _LONGEST:
                raise Malformed(self.line, "a value is too long")
            if not self._read():
                return self._piece(end)

    def _closing_bracket(self) -> int:
        """Of the array or object that begins here. Its syntax is checked with its request."""
        while True:
            closed = _nesting(self._text[self._at :]).cumsum(dtype=np.int32) == 0
            if closed.any():
                return self._at + int(closed.argmax())
            if self._holds_too_much() or not self._read():
                raise Malformed(self.line, "a value is never closed, or is too long")

    def _holds_too_much(self) -> bool:
        return len(self._text) - self._at > _LONGEST

    def _piece(self, end: int) -> Piece:
        piece = self.line, self._text[self._at : end]
        self._advance(end)
        return piece

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        """Doubles what is held, up to `_LARGE` more, so that a long value needs few tries."""
        more = self._file.read(min(max(_CHUNK, len(self._text) - self._at), _LARGE))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

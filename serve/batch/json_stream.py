"""Cuts JSON that is not one value a line into its values, holding about one at a time."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

Piece = tuple[int, str]  # A value's text, after the line on which it begins.

MAX_CHARACTERS = 16 * 2**20

_CHUNK = 2**16
_SLACK = 64  # A number that ends this near the end of what has been read may go on.
_SPACE = re.compile(r"[\s\ufeff]*")
# It only finds where a value ends. What is wrong inside one is that request's fault alone.
_SKIPPER = json.JSONDecoder(parse_int=len, parse_float=len, strict=False)


class Malformed(Exception):
    """From this line on, there is no telling where a value begins."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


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
                if len(self._text) - self._at > MAX_CHARACTERS:
                    raise Malformed(line, f"{error.msg}, or the value is too long") from None
                if not self._read():
                    raise Malformed(line, error.msg) from None
                continue
            if end + _SLACK <= len(self._text) or not self._read():
                piece = self.line, self._text[self._at : end]
                self._advance(end)
                return piece

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        """Doubles what is held, so that a long value is not parsed again for every chunk."""
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

"""Lets a parser read text that arrives in pieces as if it were all there.

A parser is a generator. It calls these methods with `yield from`, and they yield when they need
more text. No method decides anything before the text does, so how the text was split cannot matter.
Each character is passed once, but for a few that may begin a marker.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], None]

SPACE = " \t\r\n"
SPACES = re.compile(f"[{SPACE}]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<\ud800-\udfff]*')  # A marker ends a value left open.


class Scanner:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._ended = False
        self._read: list[str] = []

    def feed(self, piece: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + piece, 0, last

    def forget(self) -> str:
        """Returns all that was read since the last call."""
        read, self._read = self._read, []
        return "".join(read)

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, literal: str) -> Reading[bool]:
        """Reads `literal` if it comes next."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        self._advance(self._at + len(literal))
        return True

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Reads as many as there are. The pattern is a class of characters and a star."""
        parts: list[str] = []
        while True:
            match = characters.match(self._text, self._at)
            assert match is not None
            (sink or parts.append)(self._advance(match.end()))
            if self._at < len(self._text) or self._ended:
                return "".join(parts)
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Reads up to the first marker, and returns it unread. None means that the text ended."""
        whole, begun = _patterns(markers)
        while not (found := whole.search(self._text, self._at)):
            tail = max(self._at, len(self._text) - max(map(len, markers)))
            doubt = None if self._ended else begun.search(self._text, tail)
            sink(self._advance(doubt.start() if doubt else len(self._text)))
            if self._ended:
                return None
            yield
        sink(self._advance(found.start()))
        return found[0]

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Reads the string, object or array that begins here, and says whether it was closed.

        Only quotes and brackets are followed. What lies between them is the model's business.
        """
        depth, quoted = 0, False
        while True:
            yield from self.run(_IN_STRING if quoted else _BETWEEN_STRINGS, sink)
            character = yield from self.peek()
            if not character or character not in '"\\{}[]':
                return False
            sink(self._advance(self._at + 1))
            if character == "\\":
                sink(self._advance(self._at + len((yield from self.peek()))))
            elif character == '"':
                quoted = not quoted
            else:
                depth += 1 if character in "{[" else -1
            if depth == 0 and not quoted:
                return True

    def _advance(self, end: int) -> str:
        piece, self._at = self._text[self._at : end], end
        self._read.append(piece)
        return piece


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For any of them, and for the beginning of one at the end of a text."""
    beginnings = (re.escape(marker[:end]) for marker in markers for end in range(len(marker)))
    return re.compile("|".join(map(re.escape, markers))), re.compile(
        rf"(?:{'|'.join(beginnings)})\Z"
    )

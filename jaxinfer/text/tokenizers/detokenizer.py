"""Turns ids into text one at a time, at a constant cost for each.

Each token is spelled as bytes, and one incremental UTF-8 decoder joins them. Decoding a window of
ids again and again would instead take quadratic time on a run of broken bytes, and could not tell
a real U+FFFD from an unfinished character.
"""

import codecs
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tokenizers

from jaxinfer.errors import CheckpointError

# With these, a token's text depends on nothing but whether it is the first.
_DECODERS = {"ByteFallback", "ByteLevel", "Fuse", "Metaspace", "Replace", "Strip", "WordPiece"}
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONGEST_UNFINISHED_CHARACTER = 3  # bytes


def _byte_level_alphabet() -> dict[str, int]:
    """Printable Latin-1 bytes stand for themselves, and the rest are numbered from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(256 + index): byte for index, byte in enumerate(others)
    }


BYTE_LEVEL = _byte_level_alphabet()


def _stages(decoder: dict[str, Any]) -> Iterator[str]:
    if decoder["type"] == "Sequence":
        for stage in decoder["decoders"]:
            yield from _stages(stage)
    else:
        yield decoder["type"]


class TokenBytes:
    """The bytes of each token of one tokenizer, worked out on first use."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._decoder = backend.decoder
        self._stages: set[str] = set()
        if self._decoder is not None:
            self._stages.update(_stages(json.loads(self._decoder.__getstate__())))
        if unsupported := sorted(self._stages - _DECODERS):
            raise CheckpointError(f"the tokenizer's decoder {unsupported[0]} is not supported")
        self._known: dict[tuple[int, bool], bytes] = {}

    def of(self, token_id: int, first: bool = False) -> bytes:
        """`first` says that no text precedes it: sentencepiece then drops a leading space."""
        key = (token_id, first)
        if key not in self._known:
            token = self._backend.id_to_token(token_id)
            self._known[key] = b"" if token is None else self._decode(token, first)
        return self._known[key]

    def _decode(self, token: str, first: bool) -> bytes:
        if "ByteLevel" in self._stages and all(letter in BYTE_LEVEL for letter in token):
            return bytes(BYTE_LEVEL[letter] for letter in token)
        if "ByteFallback" in self._stages and (match := BYTE_TOKEN.fullmatch(token)):
            byte = bytes.fromhex(match[1])
            if not byte.isascii():
                return byte
        if self._decoder is None:
            return (token if first else " " + token).encode()
        before = [] if first else ["a"]
        return self._decoder.decode([*before, token]).removeprefix("".join(before)).encode()


class Detokenizer:
    """The text that ids add to `context`. Ids in `skipped` add nothing."""

    def __init__(
        self, token_bytes: TokenBytes, skipped: Collection[int], context: Sequence[int] = ()
    ) -> None:
        self._token_bytes = token_bytes
        self._skipped = skipped
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._first = all(token_id in skipped for token_id in context)
        # A prompt given as ids may end inside a character, which the reply then finishes.
        for token_id in context[-_LONGEST_UNFINISHED_CHARACTER:]:
            self._utf8.decode(token_bytes.of(token_id))

    def push(self, token_id: int) -> str:
        """The characters that this id finishes."""
        if token_id in self._skipped:
            return ""
        piece = self._token_bytes.of(token_id, self._first)
        self._first = False
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """U+FFFD if the ids ended inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)

"""Tokenises a text of any length in bounded memory.

The tokenizers library takes up to 300 bytes of memory for each byte of text. So a long text is cut
at the ends of words, where a trial shows that the cut changes no token.
"""

import itertools
import re
from collections.abc import Callable

import tokenizers

from jaxinfer.checks import one_line
from jaxinfer.errors import RequestError

MAX_TOKENS = 1 << 20  # The longest context of any supported model.
MAX_PIECE_BYTES = 1 << 20

_PIECE = 1 << 17  # Characters. A text of up to twice this is tokenised whole.
_OVERLAP = 256  # Characters on each side of a cut that its trial looks at.
_TRIALS = 256
_WORD_END = re.compile(r"(?<=[^\W_])\W|(?<=\S)\s")

Encode = Callable[[str], list[int]]


def encode_whole(
    backend: tokenizers.Tokenizer, text: str, *, offsets: bool = False
) -> tokenizers.Encoding:
    """For a text that is known to be short. Adds no start token."""
    # Unlike `encode`, the batch calls release the GIL, so a long prompt stalls no stream.
    encode = backend.encode_batch if offsets else backend.encode_batch_fast
    try:
        return encode([text], add_special_tokens=False)[0]
    except Exception as error:  # The library raises the base class.
        raise RequestError(f"the tokenizer refused this text: {one_line(error)}") from None


def encode_in_pieces(encode: Encode, text: str) -> list[int]:
    """What `encode(text)` would give, without ever passing it a long text."""
    ids: list[int] = []
    start = 0
    while start < len(text):
        end = _next_cut(encode, text, start)
        _check_piece(text[start : min(end, start + MAX_PIECE_BYTES + 1)])
        # Some tokenizers put a space before a text, which must not land at a cut.
        before = text[max(start - _OVERLAP, 0) : start]
        ids += encode(before + text[start:end])[len(encode(before)) if before else 0 :]
        if len(ids) > MAX_TOKENS:
            raise RequestError(f"the text has more than {MAX_TOKENS} tokens, which is the limit")
        start = end
    return ids


def _check_piece(piece: str) -> None:
    if len(piece.encode(errors="replace")) > MAX_PIECE_BYTES:
        raise RequestError(
            f"the text goes on for about {MAX_PIECE_BYTES} bytes or more with no break "
            "between words, which is too long to tokenise"
        )


def _next_cut(encode: Encode, text: str, start: int) -> int:
    if len(text) - start > 2 * _PIECE:
        ends = _WORD_END.finditer(text, start + _PIECE, start + MAX_PIECE_BYTES)
        for cut in (end.start() for end in itertools.islice(ends, _TRIALS)):
            before = encode(text[cut - _OVERLAP : cut])
            if encode(text[cut - _OVERLAP : cut + _OVERLAP])[: len(before)] == before:
                return cut
    return len(text)

"""Log-probabilities, in the forms that OpenAI and vLLM give them."""

from collections.abc import Sequence
from typing import Any

from jaxinfer.outputs import Logprob
from jaxinfer.service import Service
from serve.api.fields import Fields

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class TokenFormatter:
    """Names tokens for one request."""

    def __init__(self, service: Service, body: Fields) -> None:
        self._service = service
        self._has_text = service.info()["has_tokenizer"]
        self._as_ids = body.get("return_tokens_as_token_ids", bool) or not self._has_text

    def token_bytes(self, token: int) -> bytes:
        return self._service.token_bytes(token) if self._has_text else b""

    def name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        piece = self.token_bytes(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:  # Part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def chat(self, entries: Sequence[Logprob]) -> list[dict[str, Any]]:
        return [
            self._entry(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._entry(*other) for other in entry.top]}
            for entry in entries
        ]

    def completion(self, entries: Sequence[Logprob], offsets: list[int]) -> dict[str, Any]:
        return {
            "tokens": [self.name(entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [self._by_name(entry) for entry in entries],
            "text_offset": offsets,
        }

    def prompt(self, entries: Sequence[Logprob]) -> list[dict[str, Any] | None]:
        """vLLM's `prompt_logprobs`. A token that is not among the likeliest has no rank."""
        return [None if entry.logprob is None else self._by_id(entry) for entry in entries]

    def offsets_within(self, text: str, tokens: Sequence[int]) -> list[int]:
        """Where each token begins. One that `text` does not spell, such as BOS, has no width."""
        data, at, characters, offsets = text.encode(), 0, 0, []
        for token in tokens:
            offsets.append(characters)
            piece = self.token_bytes(token)
            if not data.startswith(piece, at):
                piece = piece.removeprefix(b" ")  # SentencePiece adds one to a prompt.
            if data.startswith(piece, at):
                at += len(piece)
                characters += width(piece)
        return offsets

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        return {
            "token": self.name(token),
            "logprob": logprob,
            "bytes": list(self.token_bytes(token)),
        }

    def _by_name(self, entry: Logprob) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        named: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token_id, entry.logprob)):
            named.setdefault(self.name(token), logprob)
        return named

    def _by_id(self, entry: Logprob) -> dict[str, Any]:
        ranks = {token: rank for rank, (token, _) in enumerate(entry.top, 1)}
        return {
            str(token): {
                "logprob": logprob,
                "rank": ranks.get(token),
                "decoded_token": self.name(token),
            }
            for token, logprob in ((entry.token_id, entry.logprob), *entry.top)
        }


def width(piece: bytes) -> int:
    """How many characters begin in these bytes."""
    return len(piece.translate(None, _CONTINUATION_BYTES))

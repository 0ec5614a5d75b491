"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on as soon as it can no longer be part of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, piece: str, *, armed: bool = True) -> str:
        """The text that is now safe to send. After a match, `stopped` is true and nothing is held.

        A stop string counts only if its last character arrives in an armed piece.
        """
        if not self._stops or not piece:
            return piece
        text = self._held + piece
        if armed and (start := self._earliest_match(text)) is not None:
            self._held, self.stopped = "", True
            return text[:start]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The held text, for a reply that ends some other way."""
        held, self._held = self._held, ""
        return held

    def _earliest_match(self, text: str) -> int | None:
        seen = len(self._held)
        starts = (text.find(stop, max(0, seen - len(stop) + 1)) for stop in self._stops)
        return min((start for start in starts if start >= 0), default=None)

    def _safe_length(self, text: str) -> int:
        # Each position that fails here is sent and never tried again, so the total is linear.
        for start in range(len(text)):
            tail = text[start:]
            if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)

"""What the routes share, and what each generating API gives back to be run."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from jaxinfer.checks import show
from jaxinfer.outputs import Delta
from jaxinfer.service import Caller, Request, Service
from serve.api.errors import ApiError
from serve.api.fields import Fields


@dataclass(frozen=True)
class Frontend:
    """A service, as one server or batch job presents it."""

    service: Service
    names: tuple[str, ...]  # The first is the main one.
    draining: Callable[[], bool]
    started: int = field(default_factory=lambda: int(time.time()))
    caller: Caller = field(default_factory=Caller)  # Each request gets a copy that has its own.

    def model(self, body: Fields) -> str:
        """The name that the request uses for the model."""
        return self.served(body.get("model", str) or self.names[0])

    def served(self, name: str) -> str:
        if name not in self.names:
            message = f"the model {show(name)} is not served here; use {', '.join(self.names)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return name


class Answer(Protocol):
    """Writes one reply in one API's form: as server-sent events, or else by `whole`.

    Choices are numbered through all of `requests`.
    """

    requests: Sequence[Request]
    streams: bool

    def begin(self) -> str: ...

    def add(self, delta: Delta) -> str:
        """Runs on the event loop for every token, so it has to be quick."""

    def end(self) -> str: ...

    def fail(self, error: ApiError) -> str:
        """The last event of a stream that cannot go on."""

    def whole(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        """The body, from all the deltas."""

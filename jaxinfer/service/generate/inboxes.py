"""Bounds the results that a server holds: those not yet read, and those kept for a whole reply.

Making the engine wait for a reader would let that reader keep its slot for ever. So a request that
holds too much is ended instead.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from jaxinfer.errors import JaxinferError, QueueFullError, RequestError
from jaxinfer.service.generate.admission import News
from jaxinfer.service.prepare.requests import Request

# For one request with several choices. A token's own logprob counts as one, as does each
# alternative. A single choice is bounded by the context.
MAX_PROMPT_LOGPROBS = 2**20
MAX_REPLY_LOGPROBS = 2**21
MAX_HELD_BYTES = 2 * 2**30  # For all requests together.
# The Python objects that carry one, in CPython 3.11.
_TOKEN_BYTES, _ALTERNATIVE_BYTES = 600, 120


def check_prompt_logprobs(requests: Sequence[Request]) -> None:
    """Every choice repeats its prompt's logprobs, so their number is known before any is made."""
    total = sum(
        len(request.jobs) * len(request.prompt_token_ids) * (1 + top)
        for request in requests
        if (top := request.jobs[0].prompt_logprobs) is not None
    )
    if total > MAX_PROMPT_LOGPROBS and sum(len(request.jobs) for request in requests) > 1:
        raise RequestError(
            f"this request asks for {total} prompt logprobs over all its choices, and the limit is "
            f"{MAX_PROMPT_LOGPROBS}; lower n or prompt_logprobs, or send fewer prompts at once"
        )


class Inboxes(set["Inbox"]):
    """The open ones of one event loop, which alone may use them."""

    size = 0  # In bytes.


class Inbox:
    """The events of one request, on their way to its reader. `size` estimates their bytes."""

    def __init__(self) -> None:
        self.error: JaxinferError | None = None
        self.size = self._logprobs = 0
        self._news: deque[News] = deque()
        self._in_hand: list[News] = []
        self._ready = asyncio.Event()

    def open(self, among: Inboxes, choices: int, whole: bool, stop: Callable[[], None]) -> None:
        """With `whole`, the reader keeps what it takes, so that goes on counting.

        `stop` ends the request's choices, for a reader that may never come back to do so.
        """
        self._all, self._choices, self._whole, self._stop = among, choices, whole, stop
        among.add(self)

    def put_nowait(self, news: News) -> None:
        if self not in self._all:
            return
        self._news.append(news)
        self._ready.set()
        self._count(news, 1)
        if self._logprobs > MAX_REPLY_LOGPROBS and self._choices > 1:
            self._fail(RequestError(self._excess(f"over {MAX_REPLY_LOGPROBS} logprobs")))
        while self._all.size > MAX_HELD_BYTES:
            largest = max(self._all, key=lambda inbox: inbox.size)
            largest._fail(QueueFullError(largest._excess("more than it has memory for now")))

    async def take(self, most: int) -> list[News]:
        """Waits for one event, and takes those behind it too. Only the last can be a failure.

        They count until the next call, since the reader may be stuck in sending them.
        """
        while self._in_hand:
            self._count(self._in_hand.pop(), -1)
        while not self._news:
            if self.error is not None:
                raise self.error
            self._ready.clear()
            await self._ready.wait()
        taken = [self._news.popleft()]
        while self._news and len(taken) < most and taken[-1][1].error is None:
            taken.append(self._news.popleft())
        if not self._whole:
            self._in_hand += taken
        return taken

    def close(self) -> None:
        self._all.discard(self)
        self._all.size -= self.size
        self.size = 0
        self._news.clear()
        self._in_hand.clear()

    def _count(self, news: News, sign: int) -> None:
        reply, event = news
        top, prompt_top = reply.job.sampling.logprobs, reply.job.prompt_logprobs
        size = len(event.tokens) * (_TOKEN_BYTES + (top or 0) * _ALTERNATIVE_BYTES)
        if event.prompt_logprobs:
            each = _TOKEN_BYTES + (prompt_top or 0) * _ALTERNATIVE_BYTES
            size += len(event.prompt_logprobs) * each
        self.size += sign * size
        self._all.size += sign * size
        if top is not None:
            self._logprobs += sign * len(event.tokens) * (1 + top)

    def _excess(self, amount: str) -> str:
        remedy = "stream it, or ask for less" if self._whole else "read the stream faster"
        return f"this reply would make the server hold {amount}; {remedy}"

    def _fail(self, error: JaxinferError) -> None:
        self.error = error
        self.close()
        self._stop()
        self._ready.set()

"""One POST, from its body to the last byte of its reply, in plain ASGI.

No framework code runs between a delta and its one write.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from jaxinfer.checks import show
from jaxinfer.outputs import Delta
from serve.http import wire
from serve.http.door import Answer, Door
from serve.http.errors import ApiError, as_api_error, shutting_down
from serve.http.fields import Fields

MAX_BODY_BYTES = 16 * 2**20
BODY_SECONDS = 60.0

_QUICK_LOGPROBS = 8  # A delta with more is written on a thread,
_QUICK_PROMPT = 4096  # as is a choice's first one, which may repeat a prompt longer than this.
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Or nginx holds the events back.
}

Translation = Callable[[Door, Fields], Answer | dict[str, Any]]


class Endpoint:
    """An ASGI app. `translate` runs on a worker thread, and gives a body or an `Answer` to run."""

    def __init__(self, door: Door, translate: Translation, *, generates: bool) -> None:
        self._door = door
        self._translate = translate
        self._generates = generates

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(scope, send)
        try:
            if self._generates and self._door.draining():
                raise shutting_down()
            data = await _read_body(Headers(scope=scope), receive)
            if data is not None:
                door = replace(self._door, caller=scope["state"]["caller"])
                await self._until_hang_up(door, data, receive, reply)
        except asyncio.CancelledError:  # Only the server does this, when its grace has run out.
            await reply.fail(shutting_down())
        except Exception as error:
            await reply.fail(as_api_error(error))

    async def _until_hang_up(
        self, door: Door, data: bytes, receive: Receive, reply: "Reply"
    ) -> None:
        work = asyncio.ensure_future(self._answer(door, data, reply))
        hang_up = asyncio.ensure_future(receive())  # After the body, nothing else can come.
        try:
            await asyncio.wait((work, hang_up), return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            hang_up.cancel()
            await asyncio.wait((work, hang_up))
        if not work.cancelled():
            work.result()

    async def _answer(self, door: Door, data: bytes, reply: "Reply") -> None:
        service = door.service
        answer = await service.off_loop(self._prepare, door, data, caller=door.caller)
        if isinstance(answer, bytes):
            return await reply.json(answer)
        async with aclosing(service.astream(*answer.requests)) as stream:
            if answer.streams:
                return await reply.events(answer, stream)
            parts = [delta async for delta in stream]
        # Not `off_loop`, which may refuse: the work has been done.
        body = await asyncio.to_thread(lambda: wire.encode(answer.whole(parts)))
        await reply.json(body)

    def _prepare(self, door: Door, data: bytes) -> Answer | bytes:
        answer = self._translate(door, Fields(wire.parse(data)))
        return wire.encode(answer) if isinstance(answer, dict) else answer


class Reply:
    """The sending half of an exchange."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope = scope
        self._send = send
        self._started = False
        self._streaming: Answer | None = None

    async def json(self, body: bytes, status: int = 200, **headers: str) -> None:
        content = {"content-type": "application/json", "content-length": str(len(body))}
        await self._start(status, content | headers)
        await self._write(body, more=False)

    async def events(self, answer: Answer, stream: AsyncIterator[Delta]) -> None:
        """The status waits for the first delta, since the queue may yet refuse the request."""
        first = await anext(stream)
        await self._start(200, _STREAM_HEADERS)
        self._streaming, opening = answer, answer.begin()
        long_prompt = any(len(r.prompt_token_ids) > _QUICK_PROMPT for r in answer.requests)
        begun: set[int] = set()
        delta: Delta | None = first
        while delta is not None:
            slow = delta.prompt_logprobs or len(delta.logprobs or ()) > _QUICK_LOGPROBS
            if long_prompt and delta.index not in begun:
                slow = True
                begun.add(delta.index)
            text = await asyncio.to_thread(answer.add, delta) if slow else answer.add(delta)
            if text or opening:
                await self._write((opening + text).encode(), more=True)
                opening = ""
            delta = await anext(stream, None)
        await self._write((await asyncio.to_thread(answer.end)).encode(), more=False)
        self._streaming = None

    async def fail(self, error: ApiError) -> None:
        if self._streaming is not None:
            await self._write(self._streaming.fail(error).encode(), more=False)
        elif not self._started:
            body = error.anthropic() if speaks_anthropic(self._scope) else error.openai()
            await self.json(wire.encode(body), error.status, **error.headers())

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
        self._started = True

    async def _write(self, body: bytes, *, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


def speaks_anthropic(scope: Scope) -> bool:
    """Both APIs have /v1/models, where only a header tells their clients apart."""
    if scope["path"].startswith(("/v1/chat/", "/v1/completions", "/v1/responses")):
        return False
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


async def _read_body(headers: Headers, receive: Receive) -> bytes | None:
    """None if the client left."""
    if (encoding := headers.get("content-encoding", "identity")) != "identity":
        raise ApiError(415, f"Content-Encoding {show(encoding)} is not supported")
    too_large = f"the body is larger than the limit of {MAX_BODY_BYTES} bytes"
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message["body"]
                if len(body) > MAX_BODY_BYTES:
                    raise ApiError(413, too_large)
                if not message["more_body"]:
                    return bytes(body)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS:g} seconds") from None
    return None

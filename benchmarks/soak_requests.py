"""The soak's requests, and their answers in a form that does not depend on how they were sent."""

import asyncio
import contextlib
import json
import random
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from jaxinfer import Delta, RequestError, SamplingParams
from serve.grpc.client import AsyncClient
from serve.load.events import event_data

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GENERATING = ("Generate", "Generate", COMPLETIONS, CHAT, RESPONSES, MESSAGES)

_WORDS = "a an the cat bat ran saw big old é 🦙 sea and but not far 12 \n"
_FEATURES = ("plain", "long", "choices", "stop", "logprobs", "schema")
_SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "bat", "é"]}, "seen": {"type": "boolean"}},
    "required": ["kind", "seen"],
    "additionalProperties": False,
}
# Answers hold these, and they may differ each time.
_PASSING = ("id", "created", "created_at")


class Refused(Exception):
    """With a status that blames the request."""


@dataclass(frozen=True, eq=False)
class Case:
    route: str  # A path, or a gRPC method.
    body: Any = None  # None is a GET, and bytes are sent as they are.
    feature: str = "plain"

    def __str__(self) -> str:
        return f"{self.route} ({self.feature})"


def generating_cases(count: int, seed: int) -> list[Case]:
    """Each route with each feature in turn, greedy or seeded. Half begin with a shared prefix."""
    generator = random.Random(seed)
    prefixes = [_text(generator, size) for size in (110, 170, 200)]
    cases = []
    for index in range(count):
        turn, place = divmod(index, len(GENERATING))
        feature = _FEATURES[(turn + place) % len(_FEATURES)]
        prefix = generator.choice(prefixes) if generator.random() < 0.5 else ""
        text = prefix + _text(generator, generator.randint(4, 30))
        settings: dict[str, Any] = {"temperature": 0, "max_tokens": generator.randint(1, 40)}
        if feature == "choices" or generator.random() < 0.6:
            settings |= {"temperature": 0.9, "top_k": 40, "seed": generator.getrandbits(31)}
        if feature == "long":
            settings |= {"max_tokens": generator.randint(65, 90), "ignore_eos": True}
        elif feature == "stop":
            settings["stop"] = [generator.choice("abet") + generator.choice("aenst"), " s", "o"]
        cases.append(_case(GENERATING[place], text, settings, feature, chats=place == 1))
    return cases


def crowding_cases() -> list[Case]:
    """Short prompts, so that all are admitted, whose replies together outgrow the pool."""
    settings = {"temperature": 0.9, "max_tokens": 200, "ignore_eos": True}
    return [
        _case(route, "the cat", settings | {"seed": seed}, "logprobs", chats=False)
        for seed, route in enumerate(GENERATING[1:5])
    ]


def other_cases(model: str) -> list[Case]:
    text, ids = "the cat saw a 🦙", [40, 100, 200, 70]
    messages = [{"role": "user", "content": text}]
    return [
        Case("Tokenize", {"messages": messages}),
        Case("Detokenize", {"token_ids": ids}),
        Case("GetModelInfo", {}),
        Case("/tokenize", {"prompt": text}),
        Case("/detokenize", {"tokens": ids}),
        Case(f"{MESSAGES}/count_tokens", {"model": model, "messages": messages}),
        *map(Case, ("/health", "/metrics", "/v1/models", f"/v1/models/{model}")),
    ]


def malformed_cases() -> list[Case]:
    bodies = {
        "cut JSON": b'{"prompt": "a',
        "not UTF-8": b'{"prompt": "\xff"}',
        "no body": b"",
        "an array": b"[]",
        "wrong types": {"prompt": 1, "messages": 1, "input": 1, "tokens": "a", "max_tokens": "a"},
    }
    routes = (COMPLETIONS, CHAT, RESPONSES, MESSAGES, "/tokenize", "/detokenize")
    return [
        *(Case(route, body, name) for route in routes for name, body in bodies.items()),
        Case(COMPLETIONS, {"prompt": [2**30]}, "bad id"),
        Case(COMPLETIONS, {"prompt": "a", "guided_json": {"type": "cat"}}, "bad schema"),
        Case(COMPLETIONS, {"prompt": "a", "temperature": -1}, "bad setting"),
        Case("/v1/nothing", {}, "no such route"),
        Case("Generate", {"prompt": [2**30]}, "bad id"),
        Case("Generate", {}, "no prompt"),
    ]


def _text(generator: random.Random, size: int) -> str:
    text = " ".join(generator.choices(_WORDS.split(" "), k=size))
    return text.encode()[:size].decode(errors="ignore")


def _case(route: str, text: str, settings: dict[str, Any], feature: str, chats: bool) -> Case:
    """A feature that the route lacks is left out."""
    messages = [{"role": "user", "content": text}]
    form = {"type": "json_schema", "schema": _SCHEMA}
    openai = {"type": "json_schema", "json_schema": {"name": "s", "schema": _SCHEMA}}
    shared = {
        "choices": {"n": 3},
        "logprobs": {"logprobs": 2},
        "schema": {"response_format": openai},
    }
    body: dict[str, Any] = {"messages": messages}
    if route == "Generate":
        extra = (shared | {"schema": {"json_schema": _SCHEMA}}).get(feature, {})
        params = SamplingParams(**settings, **extra)
        return Case(route, (body if chats else {"prompt": text}) | {"params": params}, feature)
    if route == COMPLETIONS:
        body, extras = {"prompt": text}, shared
    elif route == CHAT:
        extras = shared | {"logprobs": {"logprobs": True, "top_logprobs": 2}}
    elif route == RESPONSES:
        body = {"input": text, "max_output_tokens": settings.pop("max_tokens")}
        scores = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
        extras = {"logprobs": scores, "schema": {"text": {"format": form | {"name": "s"}}}}
    else:
        body["stop_sequences"] = settings.pop("stop", [])
        extras = {"schema": {"output_config": {"format": form}}}
    return Case(route, body | settings | extras.get(feature, {}), feature)


@dataclass(frozen=True)
class Clients:
    """Both ports of a server. The session's base is the HTTP one."""

    grpc: AsyncClient
    http: aiohttp.ClientSession

    async def answer(self, case: Case, streams: bool = False, pause: float = 0) -> Any:
        """`pause` is the time that a slow reader takes over each part."""
        parts = []
        async with contextlib.aclosing(self.parts(case, streams)) as coming:
            async for part in coming:
                parts.append(part)
                await asyncio.sleep(pause if len(parts) < 20 else 0)
        return _JOINERS.get(case.route, _lasting)(parts)

    async def parts(
        self, case: Case, streams: bool, timeout: float | None = None
    ) -> AsyncGenerator[Any, None]:
        """Closing it hangs up. `timeout` is gRPC's deadline, which HTTP does not have."""
        parts = self._http(case, streams) if "/" in case.route else self._grpc(case, timeout)
        async with contextlib.aclosing(parts):
            async for part in parts:
                yield part

    async def _grpc(self, case: Case, timeout: float | None) -> AsyncGenerator[Any, None]:
        client = self.grpc
        calls: dict[str, Any] = {
            "Tokenize": client.tokenize,
            "Detokenize": client.detokenize,
            "GetModelInfo": client.model_info,
        }
        try:
            if case.route in calls:
                yield await calls[case.route](**case.body)
                return
            async with contextlib.aclosing(client.generate(**case.body, timeout=timeout)) as deltas:
                async for delta in deltas:
                    yield delta
        except RequestError as error:
            raise Refused(error) from None

    async def _http(self, case: Case, streams: bool) -> AsyncGenerator[Any, None]:
        body = case.body
        if streams := streams and case.route in GENERATING:
            usage = {"stream_options": {"include_usage": True}} if case.route != MESSAGES else {}
            body = body | {"stream": True} | usage
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        method, headers = "GET" if body is None else "POST", {"content-type": "application/json"}
        async with self.http.request(method, case.route, data=data, headers=headers) as response:
            if response.status != 200:
                kind = Refused if response.status in (400, 404) else RuntimeError
                raise kind(f"HTTP {response.status} {await response.text()}")
            if streams:
                async for event in event_data(response.content.iter_any()):
                    if event != b"[DONE]":
                        yield json.loads(event)
            elif case.route == "/metrics":
                yield b"vllm:" in await response.read()
            else:
                yield await response.json()


def _lasting(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _lasting(item) for key, item in value.items() if key not in _PASSING}
    return list(map(_lasting, value)) if isinstance(value, list) else value


def _join_deltas(deltas: Sequence[Delta]) -> Any:
    def pieces() -> Iterator[tuple[int, dict[str, Any]]]:
        for delta in deltas:
            names = ("text", "reasoning", "token_ids", "logprobs", "finish_reason")
            usage = delta.usage and [delta.usage.prompt_tokens, delta.usage.completion_tokens]
            yield delta.index, {name: getattr(delta, name) for name in names} | {"usage": usage}

    return _add_up(pieces())


def _join_chunks(chunks: Sequence[Any]) -> Any:
    def pieces() -> Iterator[tuple[int, dict[str, Any]]]:
        for choice in (choice for chunk in chunks for choice in chunk["choices"]):
            said = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            piece = {"text": said.get("content"), "reasoning": said.get("reasoning")}
            piece["finish_reason"] = choice["finish_reason"]
            yield choice["index"], piece | (choice["logprobs"] or {})

    usage = chunks[-1]["usage"]
    return _add_up(pieces()), usage["prompt_tokens"], usage["completion_tokens"]


def _add_up(pieces: Iterator[tuple[int, dict[str, Any]]]) -> dict[int, dict[str, Any]]:
    choices: dict[int, dict[str, Any]] = {}
    for index, piece in pieces:
        choice = choices.setdefault(index, {})
        for name, value in piece.items():
            if value:
                choice[name] = choice[name] + value if name in choice else value
    return choices


def _join_response(events: Sequence[Any]) -> Any:
    whole = events[-1].get("response", events[-1])
    parts = [
        part for item in whole["output"] if item["type"] == "message" for part in item["content"]
    ]
    text = "".join(part["text"] for part in parts)
    if "response" in events[-1]:
        text = "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta")
    return text, _lasting(whole["output"]), whole["status"], whole["usage"]["output_tokens"]


def _join_message(events: Sequence[Any]) -> Any:
    if events[0]["type"] == "message":
        blocks, end, usage = events[0]["content"], events[0], events[0]["usage"]
    else:
        blocks = [event["delta"] for event in events if event["type"] == "content_block_delta"]
        end, usage = events[-2]["delta"], events[-2]["usage"]
    texts = ["".join(block.get(kind, "") for block in blocks) for kind in ("text", "thinking")]
    return texts, end["stop_reason"], end["stop_sequence"], usage["output_tokens"]


_JOINERS = {
    "Generate": _join_deltas,
    COMPLETIONS: _join_chunks,
    CHAT: _join_chunks,
    RESPONSES: _join_response,
    MESSAGES: _join_message,
}

"""Between conversations and tools in OpenAI's chat form and the messages of inference.proto."""

import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxinfer import checks
from jaxinfer.checks import Invalid, show
from jaxinfer.errors import RequestError
from jaxinfer.media.files import read_file
from jaxinfer.text.chat.media_parts import (
    NOUNS,
    MediaPart,
    content_of,
    map_media,
    named_in,
    note_for,
)
from jaxinfer.text.chat.messages import check_messages, text_in
from jaxinfer.text.chat.tools import MAX_TOOLS, MAX_TOOLS_LENGTH, Tools
from serve.grpc import inference_pb2 as pb
from serve.grpc.convert import encode

Messages = Sequence[Mapping[str, Any]]
Request = pb.GenerateRequest | pb.TokenizeRequest

_TEXT_FIELDS = ("role", "content", "reasoning", "tool_call_id", "name")
# `check_messages` repeats the reasoning under these other names.
_KNOWN_KEYS = {*_TEXT_FIELDS, "tool_calls", "reasoning_content", "thinking"}


def messages_to_proto(messages: Messages | None) -> list[pb.Message]:
    converted = []
    files: dict[int, dict[int, pb.Part]] = {}  # By their messages and their places in those.

    def set_aside(one: MediaPart) -> dict[str, str]:
        files.setdefault(one.message, {})[one.at] = _media_to_proto(one)
        return {"type": "text", "text": ""}

    rest = map_media(messages, set_aside)
    for number, message in enumerate(() if messages is None else check_messages(rest)):
        if extra := [key for key in message if key not in _KNOWN_KEYS]:
            raise RequestError(f"messages[{number}] has {show(extra[0])}, which gRPC cannot carry")
        calls = list(map(_call_to_proto, message.get("tool_calls", ())))
        texts = {name: message.get(name) for name in _TEXT_FIELDS}
        converted.append(encode(pb.Message, tool_calls=calls, **texts))
        if own := files.get(number):
            converted[-1].ClearField("content")
            parts = enumerate(rest[number]["content"])
            converted[-1].parts.extend(own.get(at) or pb.Part(text=text_in(p)) for at, p in parts)
    return converted


def _media_to_proto(one: MediaPart) -> pb.Part:
    try:
        return _file_to_proto(one)
    except (Invalid, RequestError) as fault:
        if one.in_result:
            return pb.Part(text=note_for(one.kind, fault))
        raise


def _file_to_proto(one: MediaPart) -> pb.Part:
    """A path must be a `Path`: a string may have come from someone whose message is passed on."""
    _, source = named_in(one.part, one.kind)
    if isinstance(source, os.PathLike):
        content: Any = read_file(Path(source), NOUNS[one.kind])
    else:
        content = content_of(one.part, one.kind)
    if isinstance(content, bytes | bytearray | memoryview):
        return encode(pb.Part, **{one.kind: bytes(content)})
    if one.kind == "video":
        raise Invalid(f"must be a file's bytes, not {type(content).__name__}")
    from jaxinfer.media.pictures import open_picture

    open_picture(content).decode().save(file := io.BytesIO(), "PNG", compress_level=1)
    return pb.Part(image=file.getvalue())


def _call_to_proto(call: Mapping[str, Any]) -> pb.ToolCall:
    name, arguments = call["function"]["name"], _dumps(call["function"]["arguments"])
    return encode(pb.ToolCall, id=call.get("id"), name=name, arguments=arguments)


def messages_from_proto(messages: Iterable[pb.Message]) -> list[dict[str, Any]] | None:
    return list(map(_message_from_proto, messages)) or None


def _message_from_proto(message: pb.Message) -> dict[str, Any]:
    turn = {field.name: value for field, value in message.ListFields()}
    if turn.pop("parts", None):
        if message.HasField("content"):
            raise RequestError("a message has both content and parts; give one")
        turn["content"] = list(map(_part_from_proto, message.parts))
    if message.tool_calls:
        turn["tool_calls"] = [
            ({"id": call.id} if call.id else {})
            | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return turn


def _part_from_proto(part: pb.Part) -> dict[str, Any]:
    if (kind := part.WhichOneof("content")) is None:
        raise RequestError("a part has none of text, image and video")
    return {"type": kind, kind: getattr(part, kind)}


def add_tools(request: Request, tools: Tools) -> None:
    request.tools.extend(map(_dumps, tools.functions))
    request.parallel_tool_calls = tools.parallel
    if tools.named is None:
        request.tool_choice.mode = str(tools.choice)
    else:
        request.tool_choice.function = tools.named


def tools_from_proto(request: Request) -> Tools | None:
    choice: str | dict[str, Any] = "auto"
    if request.tool_choice.HasField("mode"):
        choice = request.tool_choice.mode
    elif request.tool_choice.HasField("function"):
        choice = {"type": "function", "function": {"name": request.tool_choice.function}}
    if not request.tools and choice in ("auto", "none"):
        return None
    if len(request.tools) > MAX_TOOLS:
        raise RequestError(f"tools has {len(request.tools)} functions; the limit is {MAX_TOOLS}")
    functions = [
        checks.named("one of tools", checks.json_object, tool, MAX_TOOLS_LENGTH)
        for tool in request.tools
    ]
    parallel = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    return Tools(functions, choice, parallel)


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))

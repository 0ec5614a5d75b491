"""The form that every chat API is read into, and the parts that they have in common."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxinfer.checks import show
from jaxinfer.outputs import Delta, ToolCall
from jaxinfer.params import SamplingParams
from jaxinfer.service import Request, Tools
from jaxinfer.text.chat.media_parts import PART_SETTINGS, Kind, kind_of, source_keys
from jaxinfer.text.chat.messages import media_note
from serve.api import wire
from serve.api.errors import ApiError
from serve.api.fields import Fields
from serve.api.frontend import Frontend

Message = dict[str, Any]
Part = str | dict[str, Any]  # A text, or a picture or a clip.
Content = str | list[dict[str, Any]]
Piece = tuple[Literal["reasoning", "text"], str] | tuple[Literal["call"], ToolCall]

CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")  # The prefix cache needs none.
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")  # The types in OpenAI's two APIs.

# For each type of Anthropic's `source`: the service's key, and the field that holds its value.
_SOURCES = {"base64": ("base64", "data"), "url": ("url", "url"), "file": ("file_id", "file_id")}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    params: SamplingParams
    tools: Tools | None
    continues: bool = False  # The reply goes on from the last message, which is the assistant's.

    def prepare(self, frontend: Frontend, request_id: str | None = None) -> Request:
        return frontend.service.prepare(
            messages=self.messages,
            params=self.params,
            request_id=request_id,
            tools=self.tools,
            continue_final_message=self.continues,
            caller=frontend.caller,
            defer_grammar=True,
        )

    def token_ids(self, frontend: Frontend) -> list[int]:
        if not self.continues:
            return frontend.service.tokenize(self.messages, self.params, self.tools)
        unanswered = replace(self, params=replace(self.params, max_tokens=0, min_tokens=0))
        return list(unanswered.prepare(frontend).prompt_token_ids)


def text_of(holder: Fields, name: str, *kinds: str) -> str | None:
    """A field that holds a string, or parts of these types. Any media are refused."""
    content = holder.get(name, (str, list))
    if not isinstance(content, list):
        return content
    return "\n".join(part_text(part, *kinds) for part in holder.children(name))


def content_of(holder: Fields, name: str, read: Callable[[Fields], Part]) -> Content | None:
    """A field that holds a string, or parts, which may include pictures and clips."""
    content = holder.get(name, (str, list))
    return (
        _content(list(map(read, holder.children(name)))) if isinstance(content, list) else content
    )


def user_part(part: Fields, kinds: Sequence[str] = TEXT_PARTS) -> Part:
    """A text of one of these types, or a picture or a clip, which the service may yet refuse."""
    return media_part(part) or part_text(part, *kinds)


def result_part(taken: Sequence[Kind], part: Fields, kinds: Sequence[str] = TEXT_PARTS) -> Part:
    """As `user_part`, but a note stands in for media other than those `taken` by the model."""
    kind = part.need("type", str)
    if kind_of({"type": kind}) not in taken and (note := media_note(kind, bool(taken))):
        part.leave_out(kind)
        return note
    return user_part(part, kinds)


def media_part(part: Fields) -> dict[str, Any] | None:
    """In the form that the service reads. None if it is neither a picture nor a clip."""
    made = {"type": part.need("type", str), "origin": part.path}
    if (kind := kind_of(made)) is None:
        return None
    part.ignore(*CACHE_HINTS, "detail", "uuid")
    made |= _settings(part)
    if "source" in part:  # Anthropic's.
        source = part.child("source")
        source.get("media_type")  # The content shows it.
        key, field = _SOURCES[source.kind(*_SOURCES)]
        return made | {key: source.need(field, str)}
    made |= {key: part.get(key) for key in source_keys(kind)}
    if isinstance(made[url := f"{kind}_url"], dict):
        part.child(url).ignore("detail")
        made[url] = {"url": part.child(url).get("url", str)} | _settings(part.child(url))
    return made


def _settings(holder: Fields) -> dict[str, Any]:
    """They are passed on for the service to refuse."""
    return {name: holder.get(name) for name in PART_SETTINGS if name in holder}


def _content(parts: list[Part]) -> Content:
    if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def part_text(part: Fields, *kinds: str) -> str:
    part.ignore(*CACHE_HINTS, "annotations", "citations", "logprobs", "parsed", "parsed_output")
    part.ignore("id", "index")  # LangChain leaves these on the parts that it sends back.
    return part.need("refusal" if part.kind(*kinds) == "refusal" else "text", str)


def joined(message: Message) -> Message:
    """Finishes a message that was gathered in lists."""
    keys = [key for key in ("content", "reasoning_content") if isinstance(message.get(key), list)]
    return message | {key: joined_parts(message[key]) for key in keys}


def joined_parts(parts: Iterable[Part]) -> Content:
    """Neighbouring texts become lines of one."""
    merged: list[Part] = []
    for are_texts, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        merged += ["\n".join(map(str, run))] if are_texts else run
    return _content(merged)


def tool_call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def arguments_object(arguments: str) -> dict[str, Any] | None:
    """None for the arguments of a call that is broken or cut off."""
    try:
        parsed = wire.parse(arguments.encode())
    except ApiError:
        return None
    return parsed if isinstance(parsed, dict) else None


def function_tool(
    holder: Fields, schema: str = "parameters", name: str | None = None
) -> dict[str, Any]:
    function = {
        "name": name or holder.need("name", str),
        "description": holder.get("description", str),
        "parameters": holder.get(schema, dict),
        "strict": holder.get("strict", bool),
    }
    holder.ignore(*CACHE_HINTS)
    holder.ignore("defer_loading")  # The model is shown every tool, so it need not search first.
    if "direct" not in holder.get("allowed_callers", list, ["direct"]):
        holder.refuse("allowed_callers", "must hold 'direct': this server runs no code")
    return {"type": "function", "function": function}


def tools_found(names: Sequence[str]) -> str:
    """What the model reads as the result of a search for tools."""
    return f"You can now call {', '.join(names)}." if names else "No tool was found."


def refuse_repeats(holder: Fields, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            holder.refuse("tools", f"has two functions named {show(name)}")


def named_choice(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def only_allowed(
    allowed: Fields, functions: list[Any], name_of: Callable[[Fields], str | None]
) -> tuple[str, list[Any]]:
    """For OpenAI's `allowed_tools`: its mode, and the functions that it lists."""
    allowed.need("tools", list)
    names = set(filter(None, map(name_of, allowed.children("tools"))))
    if unknown := names.difference(each["function"]["name"] for each in functions):
        allowed.refuse("tools", f"has {show(min(unknown))}, which is not among the request's tools")
    mode = allowed.choice("mode", "auto", "required", default="auto")
    return mode, [each for each in functions if each["function"]["name"] in names]


def tools_of(functions: list[Any], choice: Any, parallel: bool) -> Tools | None:
    tools = Tools(functions, choice, parallel)  # Checks `choice`, even if there are none.
    return tools if functions else None


def pieces(delta: Delta) -> Iterator[Piece]:
    """A delta's contents, for the APIs in which one block must end before the next begins."""
    yield from (("call", call) for call in delta.tool_calls[:1] if not call.name)
    if delta.reasoning:
        yield "reasoning", delta.reasoning
    if delta.text:
        yield "text", delta.text
    yield from (("call", call) for at, call in enumerate(delta.tool_calls) if at or call.name)

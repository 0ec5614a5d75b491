"""/v1/responses: reads the request. Nothing is stored, so each holds its whole conversation."""

from typing import Any

from jaxinfer.params import SamplingParams
from serve.api import conversation as common
from serve.api import settings
from serve.api.conversation import Conversation, Message
from serve.api.fields import Fields
from serve.api.frontend import Answer, Frontend
from serve.api.openai.logprobs import TokenFormatter
from serve.api.openai.response_events import ResponseEvents
from serve.api.thinking import Thinking

_LOGPROBS = "message.output_text.logprobs"
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")
# Repeated in the response, with these values where the request has none.
_ECHOED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


def translate(frontend: Frontend, body: Fields) -> Answer:
    model, streams = frontend.model(body), body.get("stream", bool, False)
    _refuse_state(body)
    functions, namespaced = _functions(body)
    parallel = body.get("parallel_tool_calls", bool, True)
    tools = common.tools_of(functions, _tool_choice(body), parallel)
    messages = _messages(body)
    conversation = Conversation(messages, _params(frontend, body), tools)
    formatter, request_id = TokenFormatter(frontend.service, body), body.get("request_id", str)
    body.child("stream_options").ignore("include_obfuscation", "include_usage")
    body.ignore("client_metadata", "max_tool_calls")  # The limit is on built-in tools.
    body.finish()
    request = conversation.prepare(frontend, request_id)
    echoed = {name: body.get(name, default=unset) for name, unset in _ECHOED.items()}
    return ResponseEvents(request, streams, echoed | {"model": model}, formatter, namespaced)


def _refuse_state(body: Fields) -> None:
    for name in ("previous_response_id", "conversation", "prompt", "background", "store"):
        if body.get(name):
            body.refuse(name, "is not supported: this server stores nothing, so send all in input")
    body.choice("truncation", "disabled")


def _params(frontend: Frontend, body: Fields) -> SamplingParams:
    reasoning, text = body.child("reasoning"), body.child("text")
    thinking = Thinking(frontend.service, body)
    thinking.effort(reasoning, "effort")
    reasoning.ignore("summary", "generate_summary")  # The reasoning itself is returned.
    reasoning.choice("context", "auto")
    reasoning.choice("mode", "standard")
    text.choice("verbosity", "medium")
    return SamplingParams(
        **settings.sampling(body),
        **settings.constraint(body, text.child("format")),
        **thinking.settings(),
        max_tokens=body.count("max_output_tokens"),
        logprobs=_logprobs(body),
    )


def _logprobs(body: Fields) -> int | None:
    included, top = body.get("include", list, []), body.count("top_logprobs") or 0
    if any(each not in (_LOGPROBS, "reasoning.encrypted_content") for each in included):
        body.refuse("include", f"may hold only {_LOGPROBS} and reasoning.encrypted_content")
    return top if top or _LOGPROBS in included else None


def _functions(body: Fields) -> tuple[list[Any], dict[str, tuple[str, str]]]:
    """Also gives the namespace and name of each function that the model knows by both."""
    functions, namespaced = [], {}
    for tool in body.children("tools"):
        if tool.kind("function", "namespace") == "function":
            functions.append(common.function_tool(tool))
            continue
        namespace, about = tool.need("name", str), tool.get("description", str)
        for member in tool.children("tools"):
            member.kind("function")
            functions.append(common.function_tool(member))
            function = functions[-1]["function"]
            namespaced[name := f"{namespace}.{function['name']}"] = namespace, function["name"]
            description = "\n".join(filter(None, (about, function["description"])))
            function |= {"name": name, "description": description}
    return functions, namespaced


def _tool_choice(body: Fields) -> Any:
    choice = body.get("tool_choice", (str, dict), "auto")
    if isinstance(choice, str):
        return choice
    named = body.child("tool_choice")
    named.kind("function")
    return common.named_choice(_function_name(named))


def _function_name(holder: Fields) -> str:
    return ".".join(filter(None, (holder.get("namespace", str), holder.need("name", str))))


def _messages(body: Fields) -> list[Message]:
    instructions, given = body.get("instructions", str), body.need("input", (str, list))
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(given, str):
        return [*messages, {"role": "user", "content": given}]
    for item in body.children("input"):
        _add_item(messages, item)
    return [common.joined(message) for message in messages]


def _add_item(messages: list[Message], item: Fields) -> None:
    kind = item.choice("type", "message", "reasoning", "function_call", "function_call_output")
    item.ignore("id", "status", "phase", "caller", "provider_data")
    if kind == "reasoning":
        _add_reasoning(messages, item)
    elif kind == "function_call":
        item.ignore("parsed_arguments")
        arguments = item.need("arguments", str) or "{}"
        call = common.tool_call(item.need("call_id", str), _function_name(item), arguments)
        _assistant(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        item.ignore("name", "namespace")
        item.need("output")
        output, call_id = common.text_of(item, "output", *_TEXT_PARTS), item.need("call_id", str)
        messages.append({"role": "tool", "content": output, "tool_call_id": call_id})
    else:
        _add_message(messages, item)


def _add_message(messages: list[Message], item: Fields) -> None:
    item.need("role", str)
    item.need("content")
    role = item.choice("role", "system", "developer", "user", "assistant")
    content = common.text_of(item, "content", *_TEXT_PARTS)
    if role == "assistant":
        _assistant(messages)["content"].append(content)
    else:
        messages.append({"role": role, "content": content})


def _add_reasoning(messages: list[Message], item: Fields) -> None:
    summary = common.text_of(item, "summary", "summary_text")
    text = common.text_of(item, "content", "reasoning_text", "text") or summary
    if item.get("encrypted_content", str) and not text:
        item.refuse("encrypted_content", "is not supported: this server did not write it")
    if text:
        _assistant(messages).setdefault("reasoning_content", []).append(text)


def _assistant(messages: list[Message]) -> Message:
    """The items of one turn make one message."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]

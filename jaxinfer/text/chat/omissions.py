"""Finds the messages and calls that a chat format leaves out of a prompt.

Searching the prompt for each text would miss a dropped "Yes" that also occurs elsewhere, and would
not find a text that the format has quoted as JSON. So the conversation is rendered once more, with
a numbered label on each text, and the labels are counted.
"""

import re
from collections.abc import Callable

from jaxinfer.checks import show
from jaxinfer.errors import RequestError
from jaxinfer.text.chat.escaping import ESCAPE
from jaxinfer.text.chat.format import THINK, Tags
from jaxinfer.text.chat.messages import Message, text_of, with_text

_LABEL = re.compile(rf"{ESCAPE}-(\d+)\^")  # Escaped text cannot hold one.


def render_labelled(
    render: Callable[[list[Message]], str],
    escaped: list[Message],
    originals: list[Message],
    think: Tags | None,
    label_calls: bool = True,
) -> str:
    """The prompt without the labels. Raises, quoting from `originals`, if one did not reach it."""
    owners: list[tuple[Message, int | None]] = []

    def label(original: Message, call: int | None = None) -> str:
        owners.append((original, call))
        return f"{ESCAPE}-{len(owners) - 1}^"

    labelled = []
    for message, original in zip(escaped, originals, strict=True):
        text = text_of(message)
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())  # Templates trim.
        if end and message["role"] != "assistant":
            text = f"{text[:start]}{label(original)}{text[start:end]}{label(original)}{text[end:]}"
        elif end and not _ends_in_reasoning(text[:end], think or THINK):
            text = f"{text[:end]}{label(original)}{text[end:]}"  # It may begin with reasoning.
        message = with_text(message, text)
        if label_calls and "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": _with_suffix(call["function"], label(original, index))}
                for index, call in enumerate(message["tool_calls"])
            ]
        labelled.append(message)
    prompt = render(labelled)
    if missing := set(range(len(owners))).difference(map(int, _LABEL.findall(prompt))):
        raise RequestError(_describe(*owners[min(missing)]))
    return _LABEL.sub("", prompt)


def _with_suffix(function: Message, suffix: str) -> Message:
    return function | {"name": function["name"] + suffix}


def _ends_in_reasoning(text: str, think: Tags) -> bool:
    return text.endswith(think.close) or text.rfind(think.open) > text.rfind(think.close)


def _describe(message: Message, call: int | None) -> str:
    if call is None:
        lost = f"the text {show(text_of(message))}"
    else:
        lost = f"the call of {show(message['tool_calls'][call]['function']['name'])}"
    return (
        f"this model's chat format would leave out {lost}, "
        f"in a message with role {show(message['role'])}"
    )

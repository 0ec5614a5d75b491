"""Reasoning, tools and constraints give over gRPC what they give in process."""

import contextlib
import json

import pytest
import tokenizers

from jaxinfer import SamplingParams
from jaxinfer.service import Service, Tools
from jaxinfer.text.tokenizers.tokenizer import Tokenizer
from serve.grpc.client import Client
from tests.serve.harness import Server, tokenizer
from tests.support.fake_runner import FakeRunner

# It prints every field, so that one which is lost on the way changes the prompt.
TEMPLATE = """\
{%- if tools %}{{ tools | tojson }} Call as <tool_call>{"name": ..., "arguments": ...}</tool_call>
{%- endif %}{{ mood }}
{%- for m in messages %}<|im_start|>{{ m.role }} {{ m.name }} {{ m.tool_call_id }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>

{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.id }} {{ c.function | tojson }}</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
REPLY = (
    "<think>\nhm\n</think>\n\nOn it.\n"
    '<tool_call>\n{"name": "add", "arguments": {"a": 42}}\n</tool_call>'
)
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [42]}},
    "required": ["a"],
    "additionalProperties": False,
}
FUNCTIONS = [
    {"type": "function", "function": {"parameters": SCHEMA, "name": name, "strict": True}}
    for name in ("add", "sub")
]
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": 2}}}
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": part} for part in "ab"]},
    {"role": "user", "content": "add", "name": "ada"},
    {"role": "assistant", "content": None, "reasoning_content": "easy", "tool_calls": [CALL]},
    {"role": "tool", "content": "", "tool_call_id": "c1"},
]
USER = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def both():
    backend = tokenizers.Tokenizer.from_str(tokenizer().serialised()[0])
    backend.add_tokens(["<think>", "</think>"])
    text = Tokenizer(backend, {"eos_token": "<|im_end|>"}, TEMPLATE)
    runner = FakeRunner(vocab_size=text.vocab_size, script=text.encode(REPLY + "<|im_end|>"))
    with (
        contextlib.closing(Service(runner, text)) as service,
        contextlib.closing(Server(service)) as server,
        Client(server.address) as client,
    ):
        yield service, client


def summed(deltas):
    *_, last = deltas = list(deltas)
    calls = {}
    for part in (part for delta in deltas for part in delta.tool_calls):
        calls.setdefault(part.index, [part.id, part.name, ""])[2] += part.arguments
    return {
        "ids": [token for delta in deltas for token in delta.token_ids],
        "text": "".join(delta.text for delta in deltas),
        "reasoning": "".join(delta.reasoning for delta in deltas),
        "calls": [(bool(id_), name, json.loads(text)) for id_, name, text in calls.values()],
        "end": (last.finish_reason, last.stopped_by),
        "counts": (last.usage.prompt_tokens, last.usage.reasoning_tokens),
    }


def ask(both, settings=(), **request):
    service, client = both
    params = SamplingParams(temperature=0, max_tokens=200, **dict(settings))
    reply = summed(client.generate(params=params, **request))
    assert reply == summed(service.stream(service.prepare(params=params, **request)))
    return reply


def test_a_history_with_tools_makes_the_same_prompt(both):
    service, client = both
    params, tools = SamplingParams(chat_template_kwargs={"mood": "calm"}), Tools(FUNCTIONS)
    ids = client.tokenize(messages=HISTORY, params=params, tools=tools)
    assert ids == service.tokenize(HISTORY, params, tools)
    assert all(word in service.detokenize(ids) for word in ("calm", "ada", "easy", "c1", "sub"))


def test_reasoning_and_calls_are_split_from_the_answer(both):
    reply = ask(both, messages=HISTORY, tools=Tools(FUNCTIONS))
    assert (reply["reasoning"], reply["text"]) == ("hm", "On it.")
    assert (reply["calls"], reply["end"]) == ([(True, "add", {"a": 42})], ("tool_calls", None))
    assert reply["counts"][1] > 0


def test_tool_choice_and_parallel_cross_the_wire(both, monkeypatch):
    service, prepare, seen = both[0], both[0].prepare, []

    def recording(**arguments):
        seen.append(arguments["tools"])
        return prepare(**arguments)

    monkeypatch.setattr(service, "prepare", recording)
    named = Tools(FUNCTIONS, {"type": "function", "function": {"name": "sub"}}, parallel=False)
    assert ask(both, messages=USER, tools=named)["calls"] == [(True, "sub", {"a": 42})]
    assert not ask(both, messages=USER, tools=Tools(FUNCTIONS, "none"))["calls"]
    assert seen == [named] * 2 + [Tools(FUNCTIONS, "none")] * 2


def test_the_other_settings_are_honoured(both):
    assert json.loads(ask(both, {"json_schema": SCHEMA}, prompt="hi")["text"]) == {"a": 42}
    assert ask(both, {"thinking_budget": 0}, messages=USER)["reasoning"] == ""
    stopped = ask(both, {"stop": "it", "include_stop_str_in_output": True}, messages=USER)
    assert (stopped["text"], stopped["end"]) == ("On it", ("stop", "it"))
    opening = [*USER, {"role": "assistant", "content": "Well"}]
    continued = ask(both, messages=opening, continue_final_message=True)
    assert continued["counts"][0] < ask(both, messages=opening)["counts"][0]

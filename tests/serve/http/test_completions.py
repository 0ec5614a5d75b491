"""/v1/completions, /tokenize and /v1/models, against `Service` called directly."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from jaxinfer import SamplingParams
from tests.serve.http.support import HELLO, VOCAB_SIZE, body_for, refusal, tokenizer
from tests.support.checkpoints import EOS_ID

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SEEDED = {"temperature": 1, "seed": 1, "max_tokens": 12}
IDS = {"return_token_ids": True}


def direct(service, prompts, **settings):
    params = SamplingParams(**settings)
    forms = [{"prompt" if isinstance(each, str) else "token_ids": each} for each in prompts]
    return service.complete([service.prepare(**form, params=params) for form in forms])


@pytest.mark.parametrize("prompt", ["one", [5, 6, 7], ["one", "two"], [[5, 6], [7], [8, 9]]])
def test_each_form_of_prompt_gives_the_services_tokens(shared, prompt):
    prompts = prompt if isinstance(prompt[0], str | list) and prompt != "one" else [prompt]
    want = direct(shared.service, prompts, **SEEDED, n=2)
    ask = {"model": "fake", "prompt": prompt, "n": 2, "extra_body": IDS, **SEEDED}
    reply = shared.openai.completions.create(**ask)
    assert [choice.index for choice in reply.choices] == list(range(len(want)))
    assert [(c.text, c.token_ids, c.prompt_token_ids, c.finish_reason) for c in reply.choices] == [
        (c.text, c.token_ids, c.prompt_token_ids, c.finish_reason) for c in want
    ]
    assert reply.usage.prompt_tokens == sum(len(c.prompt_token_ids) for c in want[::2])
    assert reply.usage.completion_tokens == sum(len(c.token_ids) for c in want)

    # The package's type wants a finish reason in every chunk, which OpenAI does not send either.
    lenient = openai.OpenAI(base_url=shared.openai.base_url, api_key="unused")
    with lenient:
        usage = {"include_usage": True}
        *chunks, last = lenient.completions.create(**ask, stream=True, stream_options=usage)
    for index, choice in enumerate(want):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts if part.finish_reason] == ["length"]
    assert (last.choices, last.usage) == ([], reply.usage)


def test_seeded_choices_differ_and_repeat_under_load(shared):
    def texts(seed):
        ask = SEEDED | {"seed": seed}
        reply = shared.openai.completions.create(model="fake", prompt="x", n=4, **ask)
        return [choice.text for choice in reply.choices]

    alone = texts(1)
    with ThreadPoolExecutor(6) as threads:
        loaded = list(threads.map(texts, [1, 2, 1, 3, 1, 4]))
    assert len(set(alone)) == 4
    assert loaded[::2] == [alone] * 3
    assert alone not in loaded[1::2]


def test_every_sampling_field_reaches_the_engine(shared):
    settings = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 7,
        "min_p": 0.1,
        "seed": 3,
        "repetition_penalty": 1.5,
        "presence_penalty": 0.25,
        "frequency_penalty": -0.5,
        "min_tokens": 2,
        "stop_token_ids": [9],
        "ignore_eos": True,
        "logit_bias": {5: -100},
    }
    seen = []
    shared.service.runner.script = lambda _, sampling: seen.append(sampling)
    direct(shared.service, ["hello"], **settings, max_tokens=4)
    for route in ("/v1/completions", "/v1/chat/completions", "/v1/responses"):
        assert shared.ask(route, body_for(route, **settings)).status == 200
    shared.service.runner.script = None
    assert seen == [seen[0]] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_scoring_a_prompt(start, stream):
    server, prompt = start(text=tokenizer(adds_start=True)), "naïve 🦙 cat"
    ask = {"echo": True, "logprobs": 1, "max_tokens": 0}
    (want,) = direct(server.service, [prompt], **ask)
    reply = server.ask("/v1/completions", {"prompt": prompt, "stream": stream, **ask})
    (choice,) = (reply.events[0] if stream else reply.json)["choices"]
    scores = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == (prompt, "length")
    assert scores["token_logprobs"] == [entry.logprob for entry in want.prompt_logprobs]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert scores["tokens"][0] == "<|im_start|>"
    assert "bytes:\\xf0" in scores["tokens"]
    whole = list(zip(scores["tokens"], scores["text_offset"], strict=True))[1:]
    for token, offset in whole:
        assert token.startswith("bytes:") or prompt.startswith(token, offset)


def test_offsets_and_alternatives_of_an_echoed_reply(server):
    server.says("é then more")
    ask = {"prompt": "so ", "echo": True, "logprobs": 5, "top_k": 1, "prompt_logprobs": 2}
    (choice,) = server.ask("/v1/completions", ask).json["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == "so é then more"
    spelt = list(zip(scores["tokens"], scores["text_offset"], strict=True))
    assert spelt.pop() == ("<|im_end|>", len(choice["text"]))
    assert all(t.startswith("bytes:") or choice["text"].startswith(t, at) for t, at in spelt)
    assert len(scores["top_logprobs"][-1]) == 5
    first, second = choice["prompt_logprobs"][:2]
    assert first is None
    assert second[str(server.service.tokenize("so ")[1])]["rank"] == 1


def test_a_stop_string_is_never_sent_and_characters_stay_whole(server):
    server.says("🦙🦙 a", "ST", "O", "P b")
    reply = server.ask("/v1/completions", {"prompt": "x", "stop": "STOP", "stream": True})
    choices = [event["choices"][0] for event in reply.events]
    assert "".join(choice["text"] for choice in choices) == "🦙🦙 a"
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", "STOP")
    assert reply.text.endswith("data: [DONE]\n\n")


def test_running_usage_counts_each_chunks_tokens(shared):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = body_for("/v1/completions", 9, stream=True, stream_options=options, **IDS)
    count = 0
    for event in shared.ask("/v1/completions", body).events:
        count += sum(len(choice["token_ids"]) for choice in event["choices"])
        assert event["usage"]["completion_tokens"] == count
    assert count == 9


def test_one_start_token_and_the_same_ids_on_every_route(start):
    server = start(text=tokenizer(adds_start=True))  # Its template begins with that token too.
    want = server.service.tokenize(HELLO)
    assert want[0] == 1 != want[1]
    rendered = server.ask("/detokenize", {"tokens": want}).json["prompt"]
    seen = []
    server.service.runner.script = lambda prompt, _: seen.append(list(prompt)) or [EOS_ID]
    server.openai.completions.create(model="fake", prompt=rendered)
    server.openai.chat.completions.create(model="fake", messages=HELLO)
    server.openai.responses.create(model="fake", input="hello")
    server.anthropic.messages.create(model="fake", messages=HELLO, max_tokens=4)
    seen.append(server.ask("/tokenize", {"messages": HELLO}).json["tokens"])
    seen.append(server.ask("/tokenize", {"prompt": rendered}).json["tokens"])
    assert seen == [want] * 6
    counted = server.anthropic.messages.count_tokens(model="fake", messages=HELLO)
    assert counted.input_tokens == len(want)


def test_tokenize_can_leave_out_the_start_token(start):
    server = start(text=tokenizer(adds_start=True))
    bare = {"prompt": "a cat", "add_special_tokens": False}
    reply = server.ask("/tokenize", bare | {"return_token_strs": True}).json
    assert [1, *reply["tokens"]] == server.service.tokenize("a cat")
    assert "".join(reply["token_strs"]) == "a cat"
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 2048)
    (choice,) = server.ask("/v1/completions", bare | IDS | {"max_tokens": 1}).json["choices"]
    assert choice["prompt_token_ids"] == reply["tokens"]
    written = server.ask("/tokenize", bare | {"prompt": "<|im_start|>a cat"}).json
    assert written["tokens"] == [1, *reply["tokens"]]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [[5], []]}, "empty"),
        ({"prompt": [5, VOCAB_SIZE]}, "outside the vocabulary"),
        ({"prompt": [[5], [-1]]}, "outside the vocabulary"),
        ({"prompt": [5, True]}, "integer"),
        ({"prompt": ["a", 5]}, "prompt"),
        ({"logit_bias": {str(VOCAB_SIZE): 1}}, "logit_bias"),
        ({"logit_bias": {"²": 1}}, "logit_bias"),
        ({"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
        ({"prompt": ["a"] * 513, "n": 2}, "the limit is 1024"),
    ],
)
def test_bad_ids_refuse_the_whole_request(shared, fields, named):
    calls = len(shared.service.runner.arguments("prefill"))
    assert named in refusal(shared, "/v1/completions", body_for("/v1/completions", **fields))
    assert len(shared.service.runner.arguments("prefill")) == calls


def test_models_and_aliases(start):
    server = start(listening={"names": ["org/main", "alias"]})
    for client, error in ((server.openai, openai), (server.anthropic, anthropic)):
        assert [model.id for model in client.models.list()] == ["org/main", "alias"]
        assert client.models.retrieve("org/main").id == "org/main"
        with pytest.raises(error.NotFoundError, match="other"):
            client.models.retrieve("other")
    assert (
        server.openai.responses.create(model="alias", input="a", max_output_tokens=1).model
        == "alias"
    )
    with pytest.raises(openai.NotFoundError) as caught:
        server.openai.chat.completions.create(model="other", messages=HELLO)
    assert caught.value.code == "model_not_found"
    with pytest.raises(anthropic.NotFoundError) as caught:
        server.anthropic.messages.create(model="other", messages=HELLO, max_tokens=1)
    assert caught.value.body["error"]["type"] == "not_found_error"

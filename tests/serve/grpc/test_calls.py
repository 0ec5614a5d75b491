"""Each call gives what the same call on the Service gives, or the right status."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from jaxinfer import RequestError, SamplingParams
from serve.grpc import inference_pb2 as pb
from serve.grpc.client import AsyncClient, ServerError
from serve.grpc.parsing import MAX_REQUEST_BYTES
from tests.serve.harness import VOCAB_SIZE, choices, direct, seeded

HELLO = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "héllo 🦙"}]


@pytest.mark.parametrize(
    "source", [{"prompt": "héllo 🦙"}, {"token_ids": [0, 5, 9]}, {"messages": HELLO}]
)
@pytest.mark.parametrize(
    "params",
    [
        seeded(20),
        seeded(20, n=3, logprobs=2),
        seeded(0, echo=True, logprobs=1),
        seeded(5, logprobs=0, prompt_logprobs=0, seed=-1),
    ],
)
def test_generate_equals_the_python_route(start, source, params):
    server = start()
    expected = direct(server.service, params=params, **source)
    assert len(expected) == (params.n or 1)
    assert all(len(choice["token_ids"]) == params.max_tokens for choice in expected)
    assert choices(server.client.generate(params=params, **source)) == expected


def test_async_client_gives_the_same_answers(start):
    server = start()
    params = seeded(12, n=2, logprobs=1)

    async def calls():
        async with AsyncClient(server.address) as client:
            with pytest.raises(RequestError, match=str(VOCAB_SIZE)):
                await anext(client.generate(token_ids=[VOCAB_SIZE]))
            return (
                choices([delta async for delta in client.generate("hi", params)]),
                await client.tokenize(messages=HELLO),
                await client.detokenize([70, 80]),
                await client.model_info(),
            )

    assert asyncio.run(calls()) == (
        direct(server.service, prompt="hi", params=params),
        server.client.tokenize(messages=HELLO),
        server.client.detokenize([70, 80]),
        server.client.model_info(),
    )


def test_responses_name_their_request_and_only_the_last_has_usage(start):
    client = start(step_delay=0.01).client
    *earlier, last = client.generate(token_ids=[4, 5], params=seeded(6), request_id="mine")
    assert {delta.request_id for delta in [*earlier, last]} == {"mine"}
    assert {(delta.finish_reason, delta.usage) for delta in earlier} == {(None, None)}
    assert last.finish_reason == "length"
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (2, 6)
    made_up = {next(client.generate("hi", seeded(1))).request_id for _ in range(2)}
    assert len(made_up - {""}) == 2


def test_tokenize_gives_the_ids_that_generate_reads(start):
    client = start().client
    ids = client.tokenize(messages=HELLO)
    assert client.detokenize(ids).endswith("héllo 🦙<|im_end|>\n<|im_start|>assistant\n")
    assert client.detokenize(client.tokenize("héllo 🦙")) == "héllo 🦙"
    by_ids = choices(client.generate(token_ids=ids, params=seeded(8)))
    by_messages = choices(client.generate(messages=HELLO, params=seeded(8)))
    assert by_ids[0]["token_ids"] == by_messages[0]["token_ids"]
    assert (client.tokenize(""), client.detokenize([])) == ([], "")


def test_model_info(start):
    assert start(slots=3, context=512).client.model_info() == pb.GetModelInfoResponse(
        model="fake",
        vocab_size=VOCAB_SIZE,
        max_context=512,
        max_batch=3,
        eos_token_ids=[2],
        has_chat_template=True,
        dtype="bfloat16",
        device="host",
        kernels="portable",
    )


def with_unknown_field(message):
    return message.FromString(message.SerializeToString() + b"\x98\x06\x01")  # Field 99 is 1.


def bad_sampling(**fields):
    return pb.GenerateRequest(prompt="hi", sampling=pb.SamplingParams(**fields))


BAD_CALLS = [
    ("Generate", pb.GenerateRequest(), "exactly one"),
    ("Generate", pb.GenerateRequest(prompt="hi", token_ids=[5]), "exactly one"),
    ("Generate", pb.GenerateRequest(prompt=""), "empty"),
    ("Generate", pb.GenerateRequest(token_ids=[5, VOCAB_SIZE]), str(VOCAB_SIZE)),
    ("Generate", pb.GenerateRequest(token_ids=[-1]), "-1"),
    ("Generate", pb.GenerateRequest(token_ids=[5] * 3000), "3000"),
    ("Generate", pb.GenerateRequest(prompt="hi", request_id="x" * 257), "request_id"),
    ("Generate", bad_sampling(temperature=float("nan")), "temperature"),
    ("Generate", bad_sampling(top_p=0), "top_p"),
    ("Generate", bad_sampling(n=0), "n must"),
    ("Generate", bad_sampling(max_tokens=-1), "max_tokens"),
    ("Generate", bad_sampling(logprobs=21), "logprobs"),
    ("Generate", bad_sampling(logit_bias={VOCAB_SIZE: 1}), "logit_bias"),
    ("Generate", bad_sampling(stop_token_ids=[VOCAB_SIZE]), "stop_token_ids"),
    ("Generate", bad_sampling(stop=[""]), "stop"),
    ("Generate", with_unknown_field(pb.GenerateRequest(prompt="hi")), "99 of GenerateRequest"),
    (
        "Generate",
        pb.GenerateRequest(prompt="hi", sampling=with_unknown_field(pb.SamplingParams())),
        "99 of SamplingParams",
    ),
    ("Generate", bad_sampling(json_schema="{"), "json_schema"),
    ("Generate", bad_sampling(regex="a", grammar="a"), "regex and grammar"),
    ("Generate", bad_sampling(chat_template_kwargs="[]"), "chat_template_kwargs"),
    ("Generate", pb.GenerateRequest(messages=HELLO, tools=["[" * 10**5]), "tools"),
    ("Generate", pb.GenerateRequest(messages=HELLO, tools=["{}"] * 513), "513"),
    ("Generate", pb.GenerateRequest(messages=HELLO, tool_choice={"mode": "any"}), "tool_choice"),
    ("Generate", pb.GenerateRequest(messages=HELLO, tool_choice={"function": "f"}), "tool_choice"),
    (
        "Generate",
        pb.GenerateRequest(messages=[{"tool_calls": [with_unknown_field(pb.ToolCall())]}]),
        "99 of ToolCall",
    ),
    ("Tokenize", pb.TokenizeRequest(), "exactly one"),
    ("Tokenize", pb.TokenizeRequest(prompt="", messages=HELLO), "exactly one"),
    ("Detokenize", pb.DetokenizeRequest(token_ids=[VOCAB_SIZE]), str(VOCAB_SIZE)),
]


def test_bad_requests_are_refused_and_harm_no_other(start):
    server = start()
    expected = direct(server.service, prompt="good", params=seeded(50))
    with server.held() as running, grpc.insecure_channel(server.address) as channel:
        stub = grpc.services("serve/grpc/inference.proto").InferenceStub(channel)
        with ThreadPoolExecutor(1) as pool:
            good = pool.submit(choices, server.client.generate("good", seeded(50)))
            try:
                assert running.reached.wait(10)
                for method, request, words in BAD_CALLS:
                    with pytest.raises(grpc.RpcError) as caught:
                        list(getattr(stub, method)(request, timeout=10))
                    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT, request
                    assert words in caught.value.details()
                    assert "\n" not in caught.value.details()
            finally:
                running.release.set()
            assert good.result() == expected


def test_bytes_that_are_no_request_are_refused(start):
    server = start()
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.unary_stream("/jaxinfer.v1.Inference/Generate")(b"\x0a\x01\xff"))  # Not UTF-8.
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert server.client.model_info().model == "fake"


@pytest.mark.parametrize(
    "source",
    [
        {"token_ids": [2**40]},
        {"token_ids": [1.5]},
        {"prompt": "\ud800"},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": "hi", "mood": "x"}]},
    ],
)
def test_what_cannot_be_encoded_is_a_request_error(start, source):
    with pytest.raises(RequestError):
        next(start().client.generate(**source))


def test_message_limit(start):
    client = start().client
    # Past gRPC's default limit, this still reaches the service, which counts its tokens.
    with pytest.raises(RequestError, match="2500000"):
        next(client.generate(token_ids=[300] * 2_500_000))
    with pytest.raises(ServerError) as caught:
        next(client.generate("x" * MAX_REQUEST_BYTES))
    assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_slow_tokenising_holds_up_no_other_call(start, monkeypatch):
    server = start()
    prepare, entered, release = server.service.prepare, threading.Event(), threading.Event()

    def slow(**arguments):
        if arguments["prompt"] == "slow":
            entered.set()
            release.wait(30)
        return prepare(**arguments)

    monkeypatch.setattr(server.service, "prepare", slow)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(choices, server.client.generate("slow", seeded(2)))
        try:
            assert entered.wait(10)
            assert choices(server.client.generate("quick", seeded(2), timeout=10))
        finally:
            release.set()
        assert waiting.result()


def test_a_fault_in_the_server_is_internal_and_the_log_holds_no_prompt(start, monkeypatch, caplog):
    server, secret = start(), "swordfish"
    monkeypatch.setattr(server.service, "prepare", lambda **asked: {}[str(asked)])
    with pytest.raises(ServerError) as caught:
        list(server.client.generate(secret))
    assert caught.value.code == grpc.StatusCode.INTERNAL
    assert "KeyError" in caplog.text and "in _prepare" in caplog.text
    assert secret not in caplog.text + str(caught.value)


def test_concurrent_calls_equal_solo_ones(start):
    server = start(slots=4)

    def ask(seed):
        params = SamplingParams(temperature=1, seed=seed, max_tokens=30, ignore_eos=True)
        return choices(server.client.generate("same prompt", params))

    solo = [ask(seed) for seed in range(12)]
    assert len({tuple(reply[0]["token_ids"]) for reply in solo}) == 12
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == solo


def test_a_prompt_may_be_ids(start):
    server = start()
    expected = direct(server.service, token_ids=[1, 2, 3], params=seeded(5))
    for prompt in ([1, 2, 3], (1, 2, 3), np.array([1, 2, 3]), list(np.array([1, 2, 3]))):
        assert choices(server.client.generate(prompt, seeded(5))) == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"prompt": "hi", "params": SamplingParams(max_tokens=2**40)}, "^max_tokens "),
        ({"prompt": "hi", "params": SamplingParams(logit_bias={2**40: 1})}, "^logit_bias "),
        ({"prompt": "hi", "params": {"n": 2}}, "must be a SamplingParams"),
        ({"prompt": [2**40]}, "^token_ids "),
        ({"prompt": [1], "token_ids": [2]}, "exactly one of"),
        ({"prompt": HELLO}, "messages="),
        ({"prompt": ["a", "b"]}, "text or a list of token ids"),
        ({"prompt": b"hi"}, "text or a list of token ids"),
        ({"messages": 3}, "^messages must be a list"),
    ],
)
def test_the_client_names_what_it_refuses(start, arguments, words):
    with pytest.raises(RequestError, match=words):
        next(start().client.generate(**arguments))

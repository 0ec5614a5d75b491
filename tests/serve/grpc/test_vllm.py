"""vLLM's protocol, through the stubs that its routers use."""

import contextlib
import hashlib
import io
import json
import re
import threading
import zipfile

import grpc
import pytest

from jaxinfer import SamplingParams
from jaxinfer.text.tokenizers.tokenizer import load_tokenizer
from serve.access import Access
from tests.serve.harness import Server, direct, fake_service, seeded, wait_until

pb = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2")
stubs = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2_grpc")
common = pytest.importorskip("smg_grpc_proto.generated.common_pb2")

IDS = [5, 6, 7]


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(listening=(), **arguments):
            service = stack.enter_context(contextlib.closing(fake_service(**arguments)))
            server = stack.enter_context(contextlib.closing(Server(service, **dict(listening))))
            channel = stack.enter_context(grpc.insecure_channel(server.address))
            return service, stubs.VllmEngineStub(channel)

        yield connect


def request(fields=(), **sampling):
    sampling = {"temperature": 1, "seed": 1, "max_tokens": 12, "ignore_eos": True} | sampling
    return pb.GenerateRequest(
        **{"tokenized": {"input_ids": IDS}, "sampling_params": sampling} | dict(fields)
    )


def parts(responses, index):
    """One choice's chunks, and its `complete`."""
    bodies = (getattr(response, response.WhichOneof("response")) for response in responses)
    *chunks, complete = (body for body in bodies if body.index == index)
    return chunks, complete


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    return caught.value.code().name, caught.value.details()


@pytest.mark.parametrize("stream", [False, True])
def test_choices_and_logprobs_equal_the_python_route(connect, stream):
    service, stub = connect(step_delay=0.002)
    settings = {"n": 2, "logprobs": 2, "prompt_logprobs": 1}
    responses = list(stub.Generate(request({"stream": stream}, **settings)))
    for index, expected in enumerate(direct(service, token_ids=IDS, params=seeded(12, **settings))):
        chunks, complete = parts(responses, index)
        assert bool(chunks) == stream
        ids = [token for chunk in chunks for token in chunk.token_ids] + [*complete.output_ids]
        assert ids == expected["token_ids"]
        assert sum(chunk.completion_tokens for chunk in chunks) == 12 * stream
        assert (complete.prompt_tokens, complete.completion_tokens) == (3, 12)
        assert complete.finish_reason == "length"
        scores = [
            (token, logprob, tuple(zip(top.token_ids, top.values, strict=True)))
            for each in (body.output_logprobs for body in (*chunks, complete))
            for token, logprob, top in zip(
                each.token_ids, each.token_logprobs, each.top_logprobs, strict=True
            )
        ]
        assert scores == [(one.token_id, one.logprob, one.top) for one in expected["logprobs"]]
        prompt = [*chunks, complete][0].input_logprobs
        values = [one.value if one.HasField("value") else None for one in prompt.token_logprobs]
        assert values == [one.logprob for one in expected["prompt_logprobs"]]
        assert (list(prompt.token_ids), len(prompt.top_logprobs)) == (IDS, 3)


def test_unstreamed_choices_arrive_in_order(connect):
    _, stub = connect(script=lambda _, sampling: [9] * (8 - 4 * sampling.choice) + [7])
    responses = stub.Generate(request(n=2, stop_token_ids=[7]))
    assert [(one.complete.index, one.complete.completion_tokens) for one in responses] == [
        (0, 9),
        (1, 5),
    ]


def test_a_zero_top_p_or_repetition_penalty_is_unset(connect, monkeypatch):
    defaults = {"temperature": 0.6, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1}
    service, stub = connect(defaults=SamplingParams(**defaults))
    started, start = [], service.runner.start
    monkeypatch.setattr(service.runner, "start", lambda *a: started.append(a[1]) or start(*a))
    list(stub.Generate(request(temperature=None, top_p=0, repetition_penalty=0)))
    list(stub.Generate(request(temperature=0, top_p=0.7, repetition_penalty=1.3, top_k=3)))
    assert [[getattr(sampling, name) for name in defaults] for sampling in started] == [
        [0.6, 0.8, 0, 1.1],
        [0, 0.7, 3, 1.3],
    ]
    info = stub.GetModelInfo(pb.GetModelInfoRequest())
    assert json.loads(info.default_sampling_params_json) == defaults


def test_a_stop_is_reported(connect):
    service, stub = connect(script=[300, 301, 302])
    (by_id,) = stub.Generate(request(stop_token_ids=[301]))
    assert (list(by_id.complete.output_ids), by_id.complete.matched_token_id) == ([300, 301], 301)
    stop = service.detokenize([301])
    (by_text,) = stub.Generate(request({"tokenized": None, "text": "hi"}, stop=[stop]))
    assert (by_text.complete.finish_reason, by_text.complete.matched_stop_str) == ("stop", stop)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{3}x"}, "[0-9]{3}x"),
        ({"grammar": 'root ::= "a" [0-9] "b"'}, "a[0-9]b"),
        ({"json_schema": '{"enum": [12, true]}'}, "12|true"),
        ({"json_object": True}, r"(?s)\{.*"),
        ({"choice": {"choices": ['a "b"|\n', "é.*"]}}, r'a "b"\|\n|é\.\*'),
    ],
)
def test_constraints_hold(connect, constraint, pattern):
    service, stub = connect()
    responses = list(stub.Generate(request(ignore_eos=False, n=4, **constraint)))
    assert len(responses) == 4
    for response in responses:
        text = service.detokenize(list(response.complete.output_ids))
        assert re.fullmatch(pattern, text.removesuffix("<|im_end|>"))


def test_what_is_not_honoured_is_refused_by_name(connect):
    _, stub = connect()
    for name, message in {
        "structural_tag": request(structural_tag="{}"),
        "truncate_prompt_tokens": request(truncate_prompt_tokens=2),
        "logprobs": request(logprobs=-1),
        "choice": request(choice={}),
        "mm_inputs": request({"mm_inputs": {}}),
        "kv_transfer_params_json": request({"kv_transfer_params_json": "{}"}),
        "data_parallel_rank": request({"data_parallel_rank": 1}),
        "tokenized": request({"tokenized": None}),
    }.items():
        code, details = failure(lambda message=message: stub.Generate(message))
        assert code == "INVALID_ARGUMENT"
        assert name in details
    assert list(
        stub.Generate(request({"data_parallel_rank": 0}, spaces_between_special_tokens=True))
    )
    assert failure(lambda: stub.Embed(pb.EmbedRequest())) == (
        "UNIMPLEMENTED",
        "Embed is not supported",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_abort_ends_every_choice_of_one_request(connect, stream):
    service, stub = connect(slots=2, step_delay=0.02)
    other = stub.Generate(request({"request_id": "other", "stream": True}, max_tokens=2000))
    next(other)
    call = stub.Generate(request({"request_id": "mine", "stream": stream}, n=2, max_tokens=2000))
    wait_until(lambda: service.stats()["waiting"] == 1 and service.stats()["running"] == 2)
    (load,) = stub.GetLoads(pb.GetLoadsRequest()).loads
    assert (load.num_running_reqs, load.num_waiting_reqs, load.max_running_requests) == (2, 1, 2)
    stub.Abort(pb.AbortRequest(request_ids=["mine", "unknown"]))
    responses = list(call)
    assert [parts(responses, index)[1].finish_reason for index in (0, 1)] == ["abort"] * 2
    wait_until(lambda: stub.GetServerInfo(pb.GetServerInfoRequest()).active_requests == 1)
    other.cancel()
    wait_until(lambda: service.stats()["pages_in_use"] == 0)


def test_abort_reaches_a_request_that_is_still_being_prepared(connect, monkeypatch):
    service, stub = connect()
    entered, release, prepare = threading.Semaphore(0), threading.Event(), service.prepare

    def slow(**asked):
        entered.release()
        assert release.wait(30)
        return prepare(**asked)

    def send(name):
        return stub.Generate(request({"request_id": name}))

    monkeypatch.setattr(service, "prepare", slow)
    mine, other = send("mine"), send("other")
    assert entered.acquire(timeout=30) and entered.acquire(timeout=30)
    stub.Abort(pb.AbortRequest(request_ids=["mine"]))
    release.set()
    endings = [parts(call, 0)[1].finish_reason for call in (mine, other, send("mine"))]
    assert endings == ["abort", "length", "length"]
    assert service.stats()["jobs"] == 2


def test_one_key_can_neither_abort_nor_see_anothers_request(connect, monkeypatch):
    service, stub = connect({"access": Access(("alice", "bob"))}, step_delay=0.005)
    alice, bob = ([("x-api-key", key)] for key in ("alice", "bob"))
    abort, prepare = pb.AbortRequest(request_ids=["same"]), service.prepare

    def prepare_during_an_abort(**asked):
        stub.Abort(abort, metadata=bob)
        return prepare(**asked)

    def send(key, **sampling):
        fields = {"request_id": "same", "stream": True, "tokenized": {"input_ids": [7] * 300}}
        return stub.Generate(request(fields, **sampling), metadata=key)

    with monkeypatch.context() as patch:
        patch.setattr(service, "prepare", prepare_during_an_abort)
        call = send(alice, max_tokens=60)
        next(call)
    stub.Abort(abort, metadata=bob)
    assert list(call)[-1].complete.finish_reason == "length"
    cached = [list(send(key))[-1].complete.cached_tokens for key in (bob, alice)]
    assert cached[0] == 0 < cached[1]


def test_only_health_needs_no_key_and_a_drain_turns_it_red(connect):
    draining = []
    _, stub = connect({"access": Access(("key",)), "draining": lambda: bool(draining)})
    assert stub.HealthCheck(pb.HealthCheckRequest()).healthy
    assert failure(lambda: stub.Generate(request()))[0] == "UNAUTHENTICATED"
    draining.append(True)
    assert not stub.HealthCheck(pb.HealthCheckRequest()).healthy
    key = [("x-api-key", "key")]
    assert failure(lambda: stub.Generate(request(), metadata=key))[0] == "UNAVAILABLE"


def test_the_tokenizer_arrives_whole(connect, tmp_path, monkeypatch):
    monkeypatch.setattr("serve.grpc.vllm_servicer._CHUNK_BYTES", 1000)
    service, stub = connect()
    chunks = list(stub.GetTokenizer(common.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert [chunk.sha256 for chunk in chunks[-2:]] == ["", hashlib.sha256(data).hexdigest()]
    zipfile.ZipFile(io.BytesIO(data)).extractall(tmp_path)
    assert load_tokenizer(tmp_path).encode("héllo there") == service.tokenize("héllo there")

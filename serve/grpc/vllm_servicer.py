"""vLLM's gRPC service, as far as a router needs it. It needs the package smg-grpc-proto."""

import asyncio
import contextlib
import hashlib
import io
import json
import time
import zipfile
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from jaxinfer.engine.runner import PAGE_SIZE
from jaxinfer.outputs import Delta
from jaxinfer.service import Request, Service
from serve.grpc.calls import Door, Send, parse, refusing, streaming, unary
from serve.grpc.vllm_convert import Choice, prepare

_SERVICE = pb.DESCRIPTOR.services_by_name["VllmEngine"]
SERVICE_NAME = _SERVICE.full_name

_CHUNK_BYTES = 2**20
# A router fills these in for its own clients, since it cannot send them as unset.
_ROUTER_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def vllm_handler(door: Door) -> grpc.GenericRpcHandler:
    engine = _VllmEngine(door)
    methods = {
        name: refusing(grpc.StatusCode.UNIMPLEMENTED, f"{name} is not supported")
        for name in _SERVICE.methods_by_name
    }
    methods |= {
        "Generate": streaming(engine.generate),
        "Abort": unary(engine.abort),
        "HealthCheck": unary(engine.health),
        "GetModelInfo": unary(engine.model_info),
        "GetServerInfo": unary(engine.server_info),
        "GetLoads": unary(engine.loads),
        "GetTokenizer": streaming(engine.tokenizer),
    }
    return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)


class _VllmEngine:
    def __init__(self, door: Door) -> None:
        self._door = door
        self._service = door.service
        self._began = time.monotonic()
        self._calls: dict[asyncio.Timeout, str] = {}  # Each one's request id, which may repeat.
        # A call's id is unknown until it is prepared, so each such call notes every Abort's ids.
        self._preparing: dict[object, list[set[str]]] = {}
        self._archive: bytes | None = None

    async def generate(self, data: bytes, send: Send) -> None:
        self._door.refuse_if_draining()
        request, stream, aborted = await self._prepare(data)
        choices = [Choice(request, index, stream) for index in range(len(request.jobs))]
        with contextlib.closing(_Relay(choices, send)) as relay:
            if not aborted:
                async with self._abortable(request.id):
                    await relay.run(self._service, request)
            await relay.end()

    async def _prepare(self, data: bytes) -> tuple[Request, bool, bool]:
        """The request, whether it is to be streamed, and whether it was aborted meanwhile."""
        aborts = self._preparing.setdefault(call := object(), [])
        try:
            request, stream = await self._service.off_loop(prepare, self._service, data)
        finally:
            del self._preparing[call]
        return request, stream, any(request.id in ids for ids in aborts)

    @contextlib.asynccontextmanager
    async def _abortable(self, request_id: str) -> AsyncIterator[None]:
        """`abort` cuts the block short, by making its timeout expire."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as call:
                self._calls[call] = request_id
                try:
                    yield
                finally:
                    self._calls.pop(call, None)

    async def abort(self, data: bytes) -> Any:
        ids = await self._service.off_loop(_request_ids, data)
        for aborts in self._preparing.values():
            aborts.append(ids)
        for call in [call for call, request_id in self._calls.items() if request_id in ids]:
            del self._calls[call]
            call.reschedule(asyncio.get_running_loop().time())
        return pb.AbortResponse()

    async def health(self, _: bytes) -> Any:
        trouble = "the server is stopping" if self._door.draining() else "the engine has failed"
        ready = self._door.ready
        return pb.HealthCheckResponse(healthy=ready, message="" if ready else trouble)

    async def model_info(self, _: bytes) -> Any:
        info = self._service.info()
        defaults = {name: getattr(self._service.defaults, name) for name in _ROUTER_DEFAULTS}
        defaults = {name: value for name, value in defaults.items() if value is not None}
        return pb.GetModelInfoResponse(
            model_path=info["model"],
            tokenizer_path=info["model"],
            served_model_name=self._door.name,
            is_generation=True,
            max_context_length=info["max_context"],
            max_req_input_len=info["max_context"] - 1,
            vocab_size=info["vocab_size"],
            eos_token_ids=info["eos_token_ids"],
            default_sampling_params_json=json.dumps(defaults) if defaults else "",
        )

    async def server_info(self, _: bytes) -> Any:
        stats = self._service.stats()
        return pb.GetServerInfoResponse(
            active_requests=stats["running"] + stats["waiting"],
            uptime_seconds=time.monotonic() - self._began,
            server_type="vllm-grpc",
            data_parallel_size=1,
            block_size=PAGE_SIZE,
            max_num_seqs=self._service.slots,
            constrained_decoding_start="first_token",
        )

    async def loads(self, _: bytes) -> Any:
        stats = self._service.stats()
        load = pb.SchedulerLoad(
            num_running_reqs=stats["running"],
            num_waiting_reqs=stats["waiting"],
            num_total_reqs=stats["running"] + stats["waiting"],
            num_used_tokens=stats["pages_in_use"] * PAGE_SIZE,
            max_total_num_tokens=stats["pages_total"] * PAGE_SIZE,
            token_usage=stats["pages_in_use"] / stats["pages_total"],
            cache_hit_rate=stats["cached_tokens"] / max(stats["prompt_tokens"], 1),
            max_running_requests=self._service.slots,
        )
        now = datetime.now(UTC).isoformat()
        return pb.GetLoadsResponse(timestamp=now, dp_rank_count=1, loads=[load])

    async def tokenizer(self, _: bytes, send: Send) -> None:
        if self._archive is None:
            self._archive = await self._service.off_loop(_zip_tokenizer, self._service)
        archive = self._archive
        for start in range(0, len(archive), _CHUNK_BYTES):
            end = start + _CHUNK_BYTES
            digest = hashlib.sha256(archive).hexdigest() if end >= len(archive) else ""
            await send(common_pb2.GetTokenizerChunk(data=archive[start:end], sha256=digest))


class _Relay:
    """Sends one call's responses. A write that was cancelled would leave no way to send more."""

    def __init__(self, choices: list[Choice], send: Send) -> None:
        self._choices = choices
        self._send = send
        self._sending: asyncio.Task[None] | None = None

    async def run(self, service: Service, request: Request) -> None:
        async with contextlib.aclosing(service.astream(request)) as deltas:
            async for delta in deltas:
                self._sending = asyncio.create_task(self._pass_on(delta))
                await asyncio.shield(self._sending)

    async def end(self) -> None:
        """smg numbers the choices of an unstreamed reply as they arrive, so they go in order."""
        if self._sending is not None:
            await self._sending
        for choice in self._choices:
            for response in choice.end():
                await self._send(response)

    def close(self) -> None:
        if self._sending is not None:
            self._sending.cancel()

    async def _pass_on(self, delta: Delta) -> None:
        add = partial(self._choices[delta.index].add, delta)
        for response in await asyncio.to_thread(add) if delta.prompt_logprobs else add():
            await self._send(response)


def _request_ids(data: bytes) -> set[str]:
    return set(parse(pb.AbortRequest, data).request_ids)


def _zip_tokenizer(service: Service) -> bytes:
    tokenizer, config = service.serialised_tokenizer()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("tokenizer.json", tokenizer)
        archive.writestr("tokenizer_config.json", json.dumps(config))
    return buffer.getvalue()

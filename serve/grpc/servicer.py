"""The Inference service: each call is a translation of one call on `Service`.

Work that grows with a request (parsing, checking, tokenising) runs in a thread, so that it holds up
no other stream. Handlers take raw bytes, since gRPC's own parsing runs on the event loop and
answers a malformed message with UNKNOWN and a traceback.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc.aio import ServicerContext

from jaxinfer.errors import EngineError, RequestError
from jaxinfer.service import Request, Service
from serve.grpc import convert
from serve.grpc import inference_pb2 as pb

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name
# Details travel percent-encoded in metadata, and clients drop metadata over 8 KiB.
_MAX_DETAILS_LENGTH = 500


def inference_handler(service: Service) -> grpc.GenericRpcHandler:
    def unary(answer: Callable[[Service, bytes], Message]) -> grpc.RpcMethodHandler:
        async def handle(data: bytes, context: ServicerContext) -> bytes:
            async with _status_codes(context):
                return (await asyncio.to_thread(answer, service, data)).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle)

    methods = {
        "Generate": grpc.unary_stream_rpc_method_handler(partial(_generate, service)),
        "Tokenize": unary(_tokenize),
        "Detokenize": unary(_detokenize),
        "GetModelInfo": unary(_model_info),
    }
    return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)


async def _generate(service: Service, data: bytes, context: ServicerContext) -> None:
    # A hang-up or a deadline cancels this coroutine, which closes the stream. Were it a generator,
    # one suspended at a yield would go on generating until it was collected.
    async with _status_codes(context):
        request = await asyncio.to_thread(_prepare, service, data)
        async with contextlib.aclosing(service.astream(request)) as deltas:
            async for delta in deltas:
                if delta.prompt_logprobs:
                    response = await asyncio.to_thread(convert.delta_to_proto, delta)
                else:
                    response = convert.delta_to_proto(delta)
                try:
                    await context.write(response.SerializeToString())
                except grpc.aio.BaseError:
                    return  # A write may learn of the call's end before the cancellation arrives.


def _prepare(service: Service, data: bytes) -> Request:
    request = _parse(pb.GenerateRequest, data)
    _refuse_unknown_fields(request.sampling, *request.messages)
    return service.prepare(
        prompt=request.prompt if request.HasField("prompt") else None,
        token_ids=list(request.token_ids) or None,
        messages=convert.messages_from_proto(request.messages),
        params=convert.params_from_proto(request.sampling),
        request_id=request.request_id or None,
    )


def _tokenize(service: Service, data: bytes) -> pb.TokenizeResponse:
    request = _parse(pb.TokenizeRequest, data)
    _refuse_unknown_fields(*request.messages)
    messages = convert.messages_from_proto(request.messages)
    if request.HasField("prompt") == (messages is not None):
        raise RequestError("give exactly one of prompt and messages")
    return pb.TokenizeResponse(token_ids=service.tokenize(messages or request.prompt))


def _detokenize(service: Service, data: bytes) -> pb.DetokenizeResponse:
    request = _parse(pb.DetokenizeRequest, data)
    return pb.DetokenizeResponse(text=service.detokenize(list(request.token_ids)))


def _model_info(service: Service, data: bytes) -> pb.GetModelInfoResponse:
    _parse(pb.GetModelInfoRequest, data)
    info, names = service.info(), pb.GetModelInfoResponse.DESCRIPTOR.fields_by_name
    return pb.GetModelInfoResponse(**{name: info[name] for name in names})


def _parse(kind: type[M], data: bytes) -> M:
    try:
        request = kind.FromString(data)
    except DecodeError as error:
        raise RequestError(f"the request is malformed: {error}") from None
    _refuse_unknown_fields(request)
    return request


def _refuse_unknown_fields(*messages: Message) -> None:
    """A newer client's setting must not be dropped in silence."""
    for message in messages:
        if unknown := UnknownFieldSet(message):
            number, name = unknown[0].field_number, message.DESCRIPTOR.name
            raise RequestError(f"this server does not know field {number} of {name}")


@contextlib.asynccontextmanager
async def _status_codes(context: ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:_MAX_DETAILS_LENGTH])
    except EngineError as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error)[:_MAX_DETAILS_LENGTH])
    except Exception:
        logger.exception("a call failed")
        await context.abort(grpc.StatusCode.INTERNAL, "internal error; see the server's log")

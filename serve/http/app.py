"""The routes, and who may call them."""

import asyncio
from collections.abc import Awaitable

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer.checks import one_line
from jaxinfer.service import Caller
from jaxinfer.service.prepare.ignored import printable
from serve import slow_clients
from serve.access import Access
from serve.access_log import AccessRecord
from serve.api.anthropic import messages
from serve.api.body import IGNORED_HEADER
from serve.api.errors import ApiError, as_api_error, shutting_down
from serve.api.frontend import Frontend
from serve.api.openai import chat, completions, embeddings, models, responses, tokens
from serve.http.exchange import RETRY_HEADER, Endpoint, Reply, Translation, speaks_anthropic
from serve.metrics import Metrics

_ID_HEADER = "x-request-id"
_CLIENT_LEFT = 499  # As nginx logs it.
_PROBED = ("/health", "/metrics")  # Every few seconds, so only their failures are logged.

_GENERATING: dict[str, Translation] = {
    "/v1/completions": completions.translate,
    "/v1/chat/completions": chat.translate,
    "/v1/responses": responses.translate,
    "/v1/messages": messages.translate,
    "/v1/embeddings": embeddings.translate,
}
_COUNTING: dict[str, Translation] = {
    "/v1/messages/count_tokens": messages.count_tokens,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}
_WITHOUT_MESSAGES = ("/v1/completions", "/v1/embeddings", "/detokenize")


def build_app(frontend: Frontend, access: Access, metrics: Metrics | None) -> ASGIApp:
    uploads = slow_clients.unfinished_uploads()
    posts = {
        path: Endpoint(
            frontend,
            translate,
            uploads,
            generates=path in _GENERATING,
            # Even if the model reads only text, an agent's tool results may hold screenshots.
            takes_files=path not in _WITHOUT_MESSAGES,
        )
        for path, translate in (_GENERATING | _COUNTING).items()
    }
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    app = Starlette(
        routes=routes + _get_routes(frontend, metrics),
        exception_handlers=dict.fromkeys((HTTPException, ApiError, Exception), _error_response),
    )
    app.router.redirect_slashes = False

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and scope["path"] in posts:
            # Straight there, since each layer of middleware would wrap every write.
            await posts[scope["path"]](scope, receive, send)
        else:
            await app(scope, receive, send)

    # A browser's preflight has no key, and a page must be able to read a 401.
    return _log_access(_check_origin(access, _add_cors(access, _check_key(access, route))))


def _log_access(app: ASGIApp) -> ASGIApp:
    async def log(scope: Scope, receive: Receive, send: Send) -> None:
        address, _ = scope["client"] or (None, None)
        given_id = Headers(scope=scope).get(_ID_HEADER)
        record = AccessRecord(scope["path"], address, scope["method"], given_id)
        scope["state"]["access_record"], status = record, 0

        def note_and_send(message: Message) -> Awaitable[None]:
            """No coroutine of its own, since it runs for every token."""
            nonlocal status
            if message["type"] == "http.response.start":
                status, id_ = message["status"], printable(record.id)
                message["headers"] = [*message["headers"], (_ID_HEADER.encode(), id_.encode())]
            elif not message.get("more_body"):
                record.status = record.status or status
            return send(message)

        try:
            await app(scope, receive, note_and_send)
        finally:
            record.status = record.status or _CLIENT_LEFT
            if not (record.status == 200 and record.route in _PROBED):
                record.log()

    return log


def _check_origin(access: Access, app: ASGIApp) -> ASGIApp:
    origins, has_keys = access.origins, bool(access.api_keys)

    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, (local_address, _) = headers.get("host"), scope["server"]
        refusal = origins.host_refusal(host, local_address, has_keys)
        if refusal := refusal or origins.origin_refusal(headers.get("origin"), host, has_keys):
            await Reply(scope, send).fail(ApiError(403, refusal))
        else:
            await app(scope, receive, send)

    return check


def _add_cors(access: Access, app: ASGIApp) -> ASGIApp:
    if not access.origins.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=sorted(access.origins.allowed_origins),
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],  # Each SDK sends headers of its own.
        allow_private_network=True,
        expose_headers=["retry-after", RETRY_HEADER, IGNORED_HEADER, _ID_HEADER],
    )


def _check_key(access: Access, app: ASGIApp) -> ASGIApp:
    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        key = access.identify(Headers(scope=scope))
        if access.api_keys and key is None and scope["path"] != "/health":
            error = ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            await Reply(scope, send).fail(error)
        else:
            address, _ = scope["client"] or (None, None)  # None if the client has already left.
            scope["state"]["caller"] = Caller(key, address)
            await app(scope, receive, send)

    return check


def _get_routes(frontend: Frontend, metrics: Metrics | None) -> list[Route]:
    async def health(_: Request) -> Response:
        if frontend.draining():
            raise shutting_down()
        if not frontend.service.healthy:
            raise ApiError(503, "the engine has stopped")
        return JSONResponse({"status": "ok"})

    async def list_models(request: Request) -> Response:
        return JSONResponse(models.listing(frontend, anthropic=speaks_anthropic(request.scope)))

    async def get_model(request: Request) -> Response:
        name = request.path_params["name"]
        return JSONResponse(models.card(frontend, name, anthropic=speaks_anthropic(request.scope)))

    routes = [
        Route("/health", health),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
    ]
    if metrics is None:
        return routes

    async def render_metrics(_: Request) -> Response:
        body, content_type = await asyncio.to_thread(metrics.render)
        return Response(body, headers={"content-type": content_type})

    return [*routes, Route("/metrics", render_metrics)]


async def _error_response(request: Request, cause: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(cause, HTTPException):
        route = one_line(f"{request.method} {request.scope['path']}")
        headers.update(cause.headers or {})
        if request.headers.get("upgrade", "").lower() == "websocket":
            cause = HTTPException(426)  # At this status alone, Codex turns to HTTP at once.
        cause = ApiError(cause.status_code, f"{route} is not a route of this server")
    error = as_api_error(cause)
    body = error.anthropic() if speaks_anthropic(request.scope) else error.openai()
    return JSONResponse(body, error.status, headers | error.headers())

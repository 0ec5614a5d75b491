"""The routes, and who may call them."""

import asyncio

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxinfer.checks import one_line
from jaxinfer.service import Caller
from serve import slow_clients
from serve.access import Access
from serve.api.anthropic import messages
from serve.api.errors import ApiError, as_api_error, shutting_down
from serve.api.frontend import Frontend
from serve.api.openai import chat, completions, models, responses, tokens
from serve.http.exchange import Endpoint, Reply, Translation, speaks_anthropic
from serve.metrics import Metrics

_GENERATING: dict[str, Translation] = {
    "/v1/completions": completions.translate,
    "/v1/chat/completions": chat.translate,
    "/v1/responses": responses.translate,
    "/v1/messages": messages.translate,
}
_COUNTING: dict[str, Translation] = {
    "/v1/messages/count_tokens": messages.count_tokens,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def build_app(frontend: Frontend, access: Access, metrics: Metrics | None) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    uploads = slow_clients.Waits(slow_clients.MAX_UPLOAD_BYTES)
    posts = {
        path: Endpoint(frontend, translate, uploads, generates=path in _GENERATING)
        for path, translate in (_GENERATING | _COUNTING).items()
    }
    for path, endpoint in posts.items():
        app.router.add_route(path, endpoint, methods=["POST"])  # type: ignore[arg-type]
    _add_gets(app, frontend, metrics)
    for kind in (HTTPException, ApiError, Exception):
        app.add_exception_handler(kind, _error_response)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and scope["path"] in posts:
            # Straight there, since each layer of middleware would wrap every write.
            await posts[scope["path"]](scope, receive, send)
        else:
            await app(scope, receive, send)

    # A browser's preflight has no key, and a page must be able to read a 401.
    return _check_origin(access, _add_cors(access, _check_key(access, route)))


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
        expose_headers=["retry-after"],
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


def _add_gets(app: FastAPI, frontend: Frontend, metrics: Metrics | None) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if frontend.draining():
            raise shutting_down()
        if not frontend.service.healthy:
            raise ApiError(503, "the engine has stopped")
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        return JSONResponse(models.listing(frontend, anthropic=speaks_anthropic(request.scope)))

    @app.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        return JSONResponse(models.card(frontend, name, anthropic=speaks_anthropic(request.scope)))

    if metrics is not None:

        @app.get("/metrics")
        async def render_metrics() -> Response:
            body, content_type = await asyncio.to_thread(metrics.render)
            return Response(body, headers={"content-type": content_type})


async def _error_response(request: Request, cause: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(cause, HTTPException):
        route = one_line(f"{request.method} {request.scope['path']}")
        headers.update(cause.headers or {})
        cause = ApiError(cause.status_code, f"{route} is not a route of this server")
    error = as_api_error(cause)
    body = error.anthropic() if speaks_anthropic(request.scope) else error.openai()
    return JSONResponse(body, error.status, headers | error.headers())

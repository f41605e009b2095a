"""What every request passes: the token, the size limit, browsers' rules and error handling."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chordal.core import errors
from chordal.core.errors import Code
from chordal.core.files import MAX_FILE_BYTES
from chordal.core.record import explain
from chordal.interfaces.http.tokens import Tokens
from chordal.interfaces.http.views import UNAVAILABLE

_STATUSES = {
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.QueueFull: 429,
    errors.Unavailable: 503,
}
_SCHEMA = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
_CONTENT = {"application/json": {"schema": _SCHEMA}}
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"content": _CONTENT, "description": "The request was refused."},
    503: {"content": _CONTENT, "description": "Redis or the archive can't be reached."},
}


class BadParameter(errors.InvalidInput):
    """OpenAI's errors name the field of the request that is wrong."""

    def __init__(self, param: str, message: str, code: str = "unsupported_parameter") -> None:
        super().__init__(message, code=code)
        self.param = param


def openai_error(
    status: int, message: str, code: str | None = None, param: str | None = None
) -> dict[str, Any]:
    kind = "server_error" if status >= 500 or status == 424 else "invalid_request_error"
    code = code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def refusal(
    scope: Scope,
    status: int,
    message: str,
    headers: Mapping[str, str] | None = None,
    error: errors.ChordalError | None = None,
) -> Response:
    """Build an error response, in the form of the protocol that the path belongs to."""
    body: dict[str, Any] = {"error": message}
    protocol = scope["path"][1:].partition("/")[0]
    if status == 422 and protocol in ("v1", "ag-ui", "ai-sdk"):
        status = 400
    match protocol:
        case "v1":
            code = error.code if error and status < 429 and error.code != Code.FAILED else None
            param = error.param if isinstance(error, BadParameter) else None
            body = openai_error(status, message, code, param)
        case "ai-sdk":  # Its client shows the body as the error's message.
            return Response(message.encode(errors="replace"), status, headers, "text/plain")
    # As ASCII, since the message may quote input that UTF-8 can't carry.
    return Response(json.dumps(body), status, headers, "application/json")


def install(app: FastAPI) -> None:
    @app.exception_handler(errors.ChordalError)
    async def ours(request: Request, error: errors.ChordalError) -> Response:
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 422)
        if status == 503 and request.state.holder.tenant:
            return refusal(request.scope, 503, UNAVAILABLE)
        return refusal(request.scope, status, str(error), error=error)

    @app.exception_handler(HTTPException)
    async def of_http(request: Request, error: HTTPException) -> Response:
        return refusal(request.scope, error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: Any) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            place = f"character {first['loc'][-1]}"
            problem = f"The body is not JSON: {first['ctx']['error']}, at {place}."
            return refusal(request.scope, 400, problem)
        return refusal(request.scope, 422, explain(error, lambda _: "The request"))


MAX_BODY_BYTES = 32 * 2**20
"""Of JSON, which may hold files in base64."""
MAX_UPLOAD_BYTES = MAX_FILE_BYTES + 2**16
"""With room for a form around the file."""
_PUBLIC = ("/", "/healthz", "/openapi.json")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-opener-policy", b"same-origin"),
]


class Middleware:
    """Checks the token and the body's size before any route runs.

    So a new route needs a token unless `_PUBLIC` lists it, and no body is read without a token.
    Cookies are ignored, so another site's page can't act for a user.
    """

    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        public = scope["path"] in _PUBLIC or scope["path"].startswith("/console/")
        caching = (b"cache-control", b"no-cache" if public else b"no-store")

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS, caching]
            await send(message)

        answer = self._app if public else await self._admit(scope)
        await answer(scope, _limited(scope, receive), send_with_headers)

    async def _admit(self, scope: Scope) -> ASGIApp:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        try:
            holder = await self._tokens.holder(
                token.strip() if scheme.lower() == b"bearer" else b""
            )
        except errors.InvalidInput as error:
            return refusal(scope, 401, str(error), {"WWW-Authenticate": "Bearer"})
        except errors.Unavailable as error:
            return refusal(scope, 503, str(error))
        if int(headers.get(b"content-length", 0)) > _limit(scope):
            return refusal(scope, 413, _too_large(scope))
        scope.setdefault("state", {})["holder"] = holder
        if not _is_upload(scope):  # Every other body is JSON, although `curl -d` calls it a form.
            scope["headers"] = [*(headers | {b"content-type": b"application/json"}).items()]
        return self._app


def _is_upload(scope: Scope) -> bool:
    return bool(scope["path"] == "/files")


def _limit(scope: Scope) -> int:
    return MAX_UPLOAD_BYTES if _is_upload(scope) else MAX_BODY_BYTES


def _too_large(scope: Scope) -> str:
    if _is_upload(scope):
        return f"The file is past the limit of {MAX_FILE_BYTES // 2**20} MB."
    return f"The body has more than {MAX_BODY_BYTES:,} bytes. Send a large file to /files."


def _limited(scope: Scope, receive: Receive) -> Receive:
    """Apply the size limit to a body that comes in chunks, with no Content-Length."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > _limit(scope):
            raise HTTPException(413, _too_large(scope))
        return message

    return counting

"""The streamable HTTP transport. A quick call is answered as JSON, and a slow one as a stream."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping
from secrets import token_hex
from urllib.parse import urlsplit

from mcp import MCPError, types
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS, MCP_PROTOCOL_VERSION_HEADER
from pydantic import TypeAdapter
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from chordal.interfaces.http.access import access_of
from chordal.interfaces.http.streams import until_disconnect
from chordal.interfaces.mcp.protocol import Request, Server, parse, refusal
from chordal.interfaces.mcp.tools import Json

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PRIMED_SINCE = "2025-11-25"
"""Clients of earlier protocols fail on an event with no data."""
_PLACE = TypeAdapter(tuple[str, str | int, str | int | None])
"""What an event's id says: the task, the request's id and its progress token."""


class _Reply:
    """The response to one HTTP request. It turns into a stream if the call is slow."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._asgi = scope, receive, send
        self.is_stream = False

    async def whole(self, status: int, body: Json | None, headers: Mapping[str, str] = {}) -> None:
        content = b"" if body is None else to_json(body, inf_nan_mode="null")
        await Response(content, status, headers, "application/json")(*self._asgi)

    async def event(self, message: Json | None, id: str = "", last: bool = False) -> None:
        """With neither a message nor an id, it only keeps the connection alive."""
        send = self._asgi[2]
        if not self.is_stream:
            self.is_stream = True
            headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        data = b"" if message is None else to_json(message, inf_nan_mode="null")
        head = f"id: {id}\nretry: 1000\n".encode() if id else b""
        body = head + b"data: " + data + b"\n\n" if data or id else b": waiting\n\n"
        await send({"type": "http.response.body", "body": body, "more_body": not last})


async def serve(server: Server, scope: Scope, receive: Receive, send: Send) -> None:
    http, reply = HttpRequest(scope, receive), _Reply(scope, receive, send)
    headers, task_id = dict(http.headers), None
    if not _is_own_origin(headers.get("origin")):
        return await reply.whole(403, _invalid("A page of another site may not call this server."))
    try:
        if http.method == "POST":
            message = parse(await http.body())
        elif http.method == "GET" and "last-event-id" in headers:
            task_id, message = _resumed(headers["last-event-id"])
        else:
            problem = _invalid("Send messages by POST. There is no session to follow or to end.")
            return await reply.whole(405, problem, {"Allow": "POST"})
    except MCPError as error:
        return await reply.whole(400, refusal(None, error))
    except ClientDisconnect:
        return None

    async def on_wait(task_id: str, notification: Json | None) -> None:
        if "text/event-stream" in headers.get("accept", ""):
            agreed = headers.get("mcp-session-id", "").partition(".")[2]
            is_primed = (agreed or headers.get(MCP_PROTOCOL_VERSION_HEADER, "")) >= _PRIMED_SINCE
            resumable = not request.is_modern and (notification or is_primed)
            await reply.event(notification, _event_id(task_id, request) if resumable else "")

    async def answer() -> None:
        response = await server.answer(request, task_id)
        await server.sent(request, response)
        await _respond(request, response, reply, is_resumed=bool(task_id))

    request = Request(await access_of(http), message, on_wait, headers)
    with http.app.state.streams.open(request.caller.holder):
        # If the caller leaves, the task goes on, and an identical call will join it.
        return await until_disconnect(receive, answer())


async def _respond(
    request: Request, response: Json | None, reply: _Reply, is_resumed: bool
) -> None:
    if reply.is_stream or is_resumed:
        return await reply.event(response, last=True)
    if response is None:
        return await reply.whole(202, None)
    status, code = 200, response.get("error", {}).get("code")
    if request.is_modern or code == types.INVALID_REQUEST:
        status = ERROR_CODE_HTTP_STATUS.get(code, 200)
    if request.message.get("method") != "initialize" or code:
        return await reply.whole(status, response)
    # It tells one client's request ids from another's, and carries the version that was agreed.
    session = f"{token_hex(16)}.{response['result']['protocolVersion']}"
    return await reply.whole(status, response, {"Mcp-Session-Id": session})


def _is_own_origin(origin: str | None) -> bool:
    """Only browsers send one. After DNS rebinding, a foreign page's would match the Host."""
    try:
        return origin is None or urlsplit(origin).hostname in _LOOPBACK
    except ValueError:
        return False


def _event_id(task_id: str, request: Request) -> str:
    token = (request.params.get("_meta") or {}).get("progressToken")
    place = urlsafe_b64encode(to_json([task_id, request.message["id"], token])).decode()
    return f"{place}.{token_hex(4)}"


def _resumed(event_id: str) -> tuple[str, Json]:
    """The task of a broken stream, and the request to answer."""
    try:
        task_id, id, token = _PLACE.validate_json(urlsafe_b64decode(event_id.partition(".")[0]))
    except ValueError:
        raise MCPError(types.INVALID_REQUEST, "Last-Event-ID is not an id from here.") from None
    params = {"_meta": {"progressToken": token}}
    return task_id, {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}


def _invalid(problem: str) -> Json:
    return refusal(None, MCPError(types.INVALID_REQUEST, problem))

"""MCP's messages, whatever carries them. Both the 2026 protocol and those with a handshake work.

Nothing is kept for a session, so any process can answer any request. The SDK checks requests,
but its server isn't used: without sessions, that sets up a transport for each request.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version

from mcp import MCPError, types
from mcp.shared.inbound import (
    MCP_PROTOCOL_VERSION_HEADER,
    InboundLadderRejection,
    classify_inbound_request,
)
from mcp.types.version import (
    HANDSHAKE_PROTOCOL_VERSIONS,
    LATEST_HANDSHAKE_VERSION,
    MODERN_PROTOCOL_VERSIONS,
)
from pydantic import ValidationError
from pydantic_core import from_json

from chordal.client import AsyncClient
from chordal.config.project import Config
from chordal.core.errors import ChordalError, NotFound, Unavailable
from chordal.core.record import explain
from chordal.core.task import State
from chordal.core.task_state import TaskState
from chordal.interfaces.http.access import Access
from chordal.interfaces.http.views import UNAVAILABLE
from chordal.interfaces.mcp.tools import Json, OpenCall, Tools, UnknownTool

TASKS = "io.modelcontextprotocol/tasks"
POLL_MILLISECONDS = 1000
INSTRUCTIONS = (
    "Some calls wait until a person approves them, which you can't do. If a call times out, "
    "make the same call again: it joins the first, and does not run twice."
)
logger = logging.getLogger(__name__)

OnWait = Callable[[str, Json | None], Awaitable[None]]
"""Told of a slow call now and then, with its task's id and any notification to send."""


@dataclass
class Request:
    """A request or a notification, and who sent it."""

    caller: Access
    message: Json
    on_wait: OnWait
    headers: Mapping[str, str] | None = None
    """Over HTTP, by their names in lower case."""
    is_modern: bool = False
    takes_tasks: bool = False
    call: OpenCall | None = None
    is_cancelled: bool = False

    @property
    def params(self) -> Json:
        return dict(self.message.get("params") or {})

    def key(self, id: object) -> tuple[object, ...]:
        """What tells a request of this client from those of all others."""
        session = "stdio" if self.headers is None else self.headers.get("mcp-session-id")
        return self.caller.holder.name, self.caller.holder.tenant, session or object(), repr(id)


def parse(text: bytes) -> Json:
    """Raises `MCPError` unless it is one JSON-RPC message."""
    try:
        message = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise MCPError(types.PARSE_ERROR, f"The message is not JSON: {error}.") from None
    if not isinstance(message, dict):
        raise MCPError(types.INVALID_REQUEST, "Send one JSON-RPC message, as an object.")
    return message


def refusal(id: object, error: MCPError) -> Json:
    details = error.error.model_dump(mode="json", exclude_none=True)
    return {"jsonrpc": "2.0", "id": id if type(id) in (str, int) else None, "error": details}


class Server:
    def __init__(self, client: AsyncClient, config: Config) -> None:
        self._tools = Tools(client, config)
        self._info = {"name": "chordal", "version": version("chordal")}
        self._calling: dict[tuple[object, ...], Request] = {}

    async def answer(self, request: Request, resumed_task: str | None = None) -> Json | None:
        """The response, or None if the message takes none. Call `sent` if it can be sent."""
        id = request.message.get("id")
        try:
            if not _is_request(request.message):
                await self._notified(request)
                return None
            _classify(request)
            if resumed_task:
                request.call, _ = await self._tools.find(request.caller, resumed_task)
            result = await self._dispatch(request)
        except MCPError as error:
            return refusal(id, error)
        except Exception as error:
            return refusal(id, _as_mcp_error(request.caller, error))
        if request.is_cancelled:
            return None
        if request.is_modern:
            meta = {types.SERVER_INFO_META_KEY: self._info} | result.get("_meta", {})
            result = {"resultType": "complete"} | result | {"_meta": meta}
        return {"jsonrpc": "2.0", "id": id, "result": result}

    async def sent(self, request: Request, response: Json | None) -> None:
        """Note that the result was sent. From now on, an identical call is a new call."""
        if request.call and response and "result" in response:
            await self._tools.answered(request.call)

    async def _notified(self, request: Request) -> None:
        if request.message.get("method") != "notifications/cancelled":
            return
        if running := self._calling.get(request.key(request.params.get("requestId"))):
            running.is_cancelled = True
            if running.call:
                await self._tools.cancel(running.caller, running.call)

    async def _dispatch(self, request: Request) -> Json:
        uncached = {"ttlMs": 0, "cacheScope": "private"} if request.is_modern else {}
        match request.message["method"], request.is_modern:
            case "tools/call", _:
                return await self._call(request)
            case "tools/list", _:
                if request.params.get("cursor"):
                    raise MCPError(types.INVALID_PARAMS, "The list has only one page.")
                return {"tools": await self._tools.listed(request.caller)} | uncached
            case "initialize", False:
                asked = types.InitializeRequestParams.model_validate(request.params)
                known = asked.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS
                return {
                    "protocolVersion": asked.protocol_version
                    if known
                    else LATEST_HANDSHAKE_VERSION,
                    "capabilities": {"tools": {}},
                    "serverInfo": self._info,
                    "instructions": INSTRUCTIONS,
                }
            case "ping", False:
                return {}
            case "server/discover", True:
                return uncached | {
                    "supportedVersions": [*MODERN_PROTOCOL_VERSIONS],
                    "capabilities": {"tools": {}, "extensions": {TASKS: {}}},
                    "instructions": INSTRUCTIONS,
                }
            case ("tasks/get" | "tasks/cancel" | "tasks/update") as method, True:
                return await self._about_task(request, method)
        unknown = request.message["method"]
        raise MCPError(types.METHOD_NOT_FOUND, f"There is no method {unknown!r:.100}.")

    async def _call(self, request: Request) -> Json:
        key = request.key(request.message["id"])
        self._calling[key] = request
        try:
            if not request.call:
                params = types.CallToolRequestParams.model_validate(request.params)
                call = await self._tools.start(request.caller, params.name, params.arguments or {})
                if not isinstance(call, OpenCall):
                    return call
                request.call = call
                if request.is_cancelled:
                    await self._tools.cancel(request.caller, call)
            return await self._wait(request, request.call)
        finally:
            self._calling.pop(key, None)

    async def _wait(self, request: Request, call: OpenCall) -> Json:
        token = (request.params.get("_meta") or {}).get("progressToken")

        async def on_wait() -> Json | None:
            if request.takes_tasks:
                state = await request.caller.task(call.task_id)
                return {"resultType": "task"} | await self._working(request, call, state)
            progress = None if token is None else await self._progress(request, call, token)
            await request.on_wait(call.task_id, progress)
            return None

        return await self._tools.result(request.caller, call, on_wait)

    async def _progress(self, request: Request, call: OpenCall, token: object) -> Json:
        """Progress is the call's age in seconds, so it goes on growing in a resumed stream."""
        seconds = round(time.time() - (await request.caller.task(call.task_id)).created, 3)
        status = await self._tools.status(request.caller, call)
        params = {"progressToken": token, "progress": seconds, "message": status}
        return {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}

    async def _about_task(self, request: Request, method: str) -> Json:
        task_id = types.GetTaskRequestParams.model_validate(request.params).task_id
        call, state = await self._tools.find(request.caller, task_id)
        if method == "tasks/cancel":
            await self._tools.cancel(request.caller, call)
        if method != "tasks/get":  # A task asks its caller nothing, so an update has nothing to do.
            return {}
        if state.state is State.CANCELLED:
            return _task(state, "cancelled")
        if state.outcome and (result := await self._tools.outcome(request.caller, call, 1)):
            request.call = call
            return _task(state, "completed") | {"result": {"resultType": "complete"} | result}
        return await self._working(request, call, state)

    async def _working(self, request: Request, call: OpenCall, state: TaskState) -> Json:
        status = await self._tools.status(request.caller, call)
        return _task(state, "working") | {"statusMessage": status}


def _task(state: TaskState, status: str) -> Json:
    return {
        "taskId": state.task.id,
        "status": status,
        "createdAt": datetime.fromtimestamp(state.created, UTC).isoformat(),
        "lastUpdatedAt": datetime.fromtimestamp(state.events[-1].at, UTC).isoformat(),
        "ttlMs": None,
        "pollIntervalMs": POLL_MILLISECONDS,
    }


def _is_request(message: Json) -> bool:
    """False for a notification or a response. Raises `MCPError` for anything else."""
    is_response = "method" not in message and bool(message.keys() & {"result", "error"})
    if message.get("jsonrpc") != "2.0":
        raise MCPError(types.INVALID_REQUEST, 'A message needs "jsonrpc": "2.0".')
    if not (is_response or isinstance(message.get("method"), str)):
        raise MCPError(types.INVALID_REQUEST, "A request needs a `method`, as text.")
    if not isinstance(message.get("params") or {}, dict):
        raise MCPError(types.INVALID_REQUEST, "`params` must be an object.")
    if is_response or "id" not in message:
        return False
    if type(message["id"]) not in (str, int):
        raise MCPError(types.INVALID_REQUEST, "A request's `id` must be text or an integer.")
    return True


def _classify(request: Request) -> None:
    """Work out the request's protocol. Raises `MCPError` if it breaks that protocol's rules."""
    method, meta = request.message["method"], request.params.get("_meta")
    header = (request.headers or {}).get(MCP_PROTOCOL_VERSION_HEADER)
    request.is_modern = (isinstance(meta, dict) and types.PROTOCOL_VERSION_META_KEY in meta) or (
        header not in (None, *HANDSHAKE_PROTOCOL_VERSIONS) and method != "initialize"
    )
    if not request.is_modern:
        return
    name = "taskId" if method.startswith("tasks/") else None
    route = classify_inbound_request(request.message, headers=request.headers, name_param=name)
    if isinstance(route, InboundLadderRejection):
        raise MCPError(route.code, route.message, route.data)
    capabilities = types.ClientCapabilities.model_validate(route.client_capabilities)
    request.takes_tasks = TASKS in (capabilities.extensions or {})


def _as_mcp_error(caller: Access, error: Exception) -> MCPError:
    if isinstance(error, ValidationError):
        return MCPError(types.INVALID_PARAMS, explain(error, lambda _: "Invalid params"))
    if isinstance(error, UnknownTool | NotFound):
        return MCPError(types.INVALID_PARAMS, str(error))
    if isinstance(error, Unavailable) and caller.holder.tenant:
        return MCPError(types.INTERNAL_ERROR, UNAVAILABLE)
    if isinstance(error, ChordalError):
        return MCPError(types.INTERNAL_ERROR, str(error))
    logger.error("An MCP request failed.", exc_info=error)
    return MCPError(types.INTERNAL_ERROR, "The server failed. Its log says why.")

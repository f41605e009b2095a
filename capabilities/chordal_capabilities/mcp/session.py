"""One connection to a server, and whether a call that failed on it may have run."""

import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import Client, ConnectionClosedError, MCPError, StdioServerParameters, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from pydantic import ValidationError

from chordal import CallError, Interrupted
from chordal_capabilities.mcp import elicitation, tasks
from chordal_capabilities.mcp.config import Entry
from chordal_capabilities.mcp.messages import mend_tools
from chordal_capabilities.mcp.oauth import Login
from chordal_capabilities.mcp.relay import Ask

MAX_EVENT_BYTES = 64 * 2**20
MAX_PAGES = 1000
_REFUSALS = (types.PARSE_ERROR, types.INVALID_REQUEST, types.METHOD_NOT_FOUND, types.INVALID_PARAMS)
"""The errors with which a server turns a request down before any tool runs."""


@dataclass(eq=False)
class _Caller:
    """A call that is using a session."""

    task_id: str
    ask: Ask
    is_asking: bool = False
    accepted: bool = False
    """Whether the server has begun on the call, so that no failure means that it didn't run."""
    responses: list[httpx2.Response] = field(default_factory=list)
    """What HTTP said to its latest request. The library's errors leave it out."""


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)
"""The library carries it on to a request that arrives on the call's own HTTP stream."""


class NotSent(Exception):
    """The server certainly didn't run the call."""


class ServerError(Exception):
    """The server failed after it had accepted the call."""


class Session:
    client: Client

    def __init__(self, name: str, target: Entry, folder: Path, login: Login | None) -> None:
        """`target.headers` are sent as they are."""
        self.name = name
        self._login = login
        self._target = target
        self._folder = folder
        self.over = anyio.Event()
        """Set when no further call should be sent here."""
        self.changed = anyio.Event()
        self.callers: set[_Caller] = set()
        self._task_tools: set[str] = set()
        self._unplaced_questions = 0
        self.last_errors: deque[str] = deque(maxlen=3)
        """The end of its error output, or its last HTTP refusal."""

    async def open(self, stack: AsyncExitStack) -> None:
        client = Client(
            self._over_http() if self._target.url else self._over_stdio(),
            message_handler=self._on_message,
            elicitation_callback=self._on_elicitation,
            extensions=[tasks.TasksExtension()],
            middleware=[mend_tools, self._redact, tasks.core_tasks(self._task_tools, _accept)],
            validate_tool_results=False,  # The call has run, so an odd result is still its result.
            cache=None,
        )
        self.client = await stack.enter_async_context(client)

    @property
    def is_stateless(self) -> bool:
        """Whether any worker's session can go on with a call that this one began."""
        return bool(self._target.url) and self.client.protocol_version >= "2026"

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(
                headers=self._target.headers,
                auth=self._login,
                timeout=httpx2.Timeout(10, read=None, pool=None),
                event_hooks={"response": [self._on_response]},
            ) as http,
            streamable_http_client(
                self._target.url or "",
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Any]:
        target = self._target
        program = StdioServerParameters(
            command=target.command or "", args=[*target.args], env=target.env, cwd=self._folder
        )
        errors, errors_in = os.pipe()
        threading.Thread(target=self._read_errors, args=(errors,), daemon=True).start()
        send, receive = anyio.create_memory_object_stream[Any]()

        async def relay(messages: Any) -> None:
            """The library keeps the server's exit to itself until a call has been sent."""
            with send, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in messages:
                    await send.send(message)
            self.over.set()

        with os.fdopen(errors_in, "w") as log, send, receive:
            async with stdio_client(program, log) as streams, anyio.create_task_group() as group:
                group.start_soon(relay, streams[0])
                yield receive, streams[1]
                group.cancel_scope.cancel()

    def _read_errors(self, descriptor: int) -> None:
        with os.fdopen(descriptor, errors="replace") as lines:
            self.last_errors.extend(filter(None, map(str.strip, lines)))

    async def _on_response(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            if caller := _caller.get():
                caller.responses.append(response)
            self.last_errors.clear()
            if response.is_error:
                self.last_errors.append(f"HTTP {response.status_code} {response.reason_phrase}")

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.changed.set()

    async def _redact(self, message: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        if not self._login:
            return await send(message)
        try:
            return self._login.redact(await send(message))
        except MCPError as error:
            error.error = error.error.model_copy(
                update={"message": self._login.redact(error.message)}
            )
            raise

    async def _on_elicitation(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        """Servers of the 2025 protocols ask while the call is open."""
        caller = _caller.get()
        if not (caller := caller if caller in self.callers else await self._find_asker()):
            problem = "The client can't tell which call this question belongs to."
            return types.ErrorData(code=types.INVALID_REQUEST, message=problem)
        if self._login:
            params = params.model_copy(update={"message": self._login.redact(params.message)})
        caller.accepted = caller.is_asking = True
        problem = ""
        try:
            while True:
                answer = await caller.ask(elicitation.question(self.name, params, problem))
                try:
                    return elicitation.response(params, answer)
                except elicitation.BadAnswer as error:
                    problem = str(error)
        finally:
            caller.is_asking = False

    async def _find_asker(self) -> _Caller | None:
        """Find the call that a question belongs to. Over stdio, a question doesn't name it.

        A guess could show the question to another tenant. The call that asks can't end, so this
        waits for the other calls to end.
        """
        candidates = {*self.callers}
        self._unplaced_questions += 1
        try:
            while candidates := {c for c in candidates & self.callers if not c.is_asking}:
                if len(candidates) <= self._unplaced_questions:  # Each of them has asked.
                    same_task = len({each.task_id for each in candidates}) == 1
                    return candidates.pop() if same_task else None
                await anyio.sleep(0.05)
            return None
        finally:
            self._unplaced_questions -= 1

    async def listen(self) -> None:
        """Servers of the 2026 protocol tell of changes only when asked to. Older ones refuse."""
        tools = self.client.server_capabilities.tools
        while tools and tools.list_changed and self.client.protocol_version >= "2026":
            with suppress(Exception):
                async with self.client.listen(tools_list_changed=True) as changes:
                    self.changed.set()  # For what happened while nobody listened.
                    async for _ in changes:
                        self.changed.set()
            await anyio.sleep(2)

    async def tools(self) -> list[types.Tool]:
        found: dict[str, types.Tool] = {}
        cursor = None
        for _ in range(MAX_PAGES):
            page = await self.client.list_tools(cursor=cursor)
            found |= {tool.name: tool for tool in page.tools}
            if not (cursor := page.next_cursor):
                self._task_tools.clear()
                self._task_tools.update(name for name, tool in found.items() if tool.execution)
                return [*found.values()]
        raise ValueError(f"its list of tools has more than {MAX_PAGES} pages")

    @contextmanager
    def serving(self, task_id: str, ask: Ask) -> Iterator[None]:
        """Around all of a call's requests. `ask` gets the server's questions."""
        self.callers.add(caller := _Caller(task_id, ask))
        token = _caller.set(caller)
        try:
            yield
        finally:
            _caller.reset(token)
            self.callers.remove(caller)

    @contextmanager
    def request(self, accepted: bool) -> Iterator[None]:
        """Around one request of a call. Its failure is raised as whether the call may have run."""
        caller = _caller.get()
        assert caller, "only inside `serving`"
        caller.responses.clear()
        caller.accepted |= accepted
        try:
            yield
        except ValidationError:
            raise Interrupted(f"the reply of MCP server {self.name!r} can't be read") from None
        except OAuthError as error:
            problem = f"MCP server {self.name!r} {login_problem(self.name, error)}"
            raise (Interrupted(problem) if caller.accepted else CallError(f"{problem}.")) from None
        except MCPError as error:
            verdict = self._verdict(error, caller.responses[-1] if caller.responses else None)
            if caller.accepted and isinstance(verdict, NotSent):
                verdict = Interrupted(f"MCP server {self.name!r} was lost during the call")
            elif caller.accepted and isinstance(verdict, CallError):
                verdict = ServerError(str(verdict))
            raise verdict from None

    def _verdict(self, error: MCPError, response: httpx2.Response | None) -> Exception:
        status = response.status_code if response else 200
        in_session = response and "mcp-session-id" in response.request.headers
        # A restarted server has forgotten the session. The standard says 404; many say 400.
        forgotten = in_session and status in (400, 404)
        if forgotten or isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            self.over.set()
            return NotSent(error.message)
        is_json = response and "json" in response.headers.get("content-type", "")
        by_proxy = status > 500 or (status == 500 and not is_json)
        cut = error.message.startswith(("Connection closed", "SSE stream"))
        why = (f"HTTP {status}: " if status >= 400 else "") + error.message
        if by_proxy or cut or isinstance(error, ConnectionClosedError):
            return Interrupted(f"MCP server {self.name!r} was lost during the call ({why})")
        if error.code == types.PARSE_ERROR and status < 400:
            return Interrupted(f"the reply of MCP server {self.name!r} can't be read")
        if error.code == types.REQUEST_TIMEOUT or status == 408:
            return Interrupted(f"MCP server {self.name!r} timed out ({why})")
        if error.code == types.URL_ELICITATION_REQUIRED:
            return CallError(f"MCP server {self.name!r} needs its user first: {why} {error.data}")
        refused = 400 <= status < 500 or error.code in _REFUSALS
        kind = CallError if refused else ServerError
        return kind(f"MCP server {self.name!r} gave an error: {why}")


def login_problem(name: str, error: OAuthError) -> str:
    if isinstance(error, AuthorizationRequiredError):
        lack = "more scopes" if error.reason == "insufficient_scope" else "a login"
        return f"needs {lack}: run `chordal mcp login {name}` with this worker's CHORDAL_OAUTH_KEY"
    return f"can't be authorized: {str(error).rstrip('.')}"


def _accept() -> None:
    if caller := _caller.get():
        caller.accepted = True

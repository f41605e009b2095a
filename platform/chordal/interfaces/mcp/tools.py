"""The tools that `serve.mcp` names, and their calls as tasks."""

import asyncio
import json
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from hashlib import sha256
from typing import Any

from pydantic_core import to_json

from chordal.client import AsyncClient
from chordal.concurrency import in_thread, spawn
from chordal.config.project import Config
from chordal.core.call import Arguments
from chordal.core.capability import FINDER, PAGER, Definition
from chordal.core.catalog import Catalog
from chordal.core.errors import InvalidInput, NotFound, TaskCancelled, TaskFailed, no_such, unknown
from chordal.core.events import Called, Returned
from chordal.core.task_state import TaskState
from chordal.interfaces.http.access import MCP_CALLER, Access
from chordal.interfaces.http.views import CALL_FAILED

Json = dict[str, Any]
QUICK_SECONDS = 1.0
"""After this long, a call gets progress notifications or becomes a task of the protocol's."""
MAX_PROGRESS_SECONDS = 15
UNANSWERED_SECONDS = 30 * 86400
MAX_FILE_BYTES = 5 * 2**20
JOINED = (
    "This is the result of an identical call that you made earlier and had no answer to. "
    "It did not run again."
)
SEARCH = Definition(
    name="search_tools",
    description="Find tools by what they should do. Run one of them with call_tool.",
    parameters={
        "type": "object",
        "properties": {
            "query": {"type": "string", "minLength": 1, "maxLength": 2000},
            "limit": {"type": "integer", "minimum": 1, "maximum": 50, "default": 10},
        },
        "required": ["query"],
    },
    effect="read",
    idempotent=True,
)
CALL = Definition(
    name="call_tool",
    description="Run a tool that search_tools has found.",
    parameters={
        "type": "object",
        "properties": {"name": {"type": "string"}, "arguments": {"type": "object"}},
        "required": ["name"],
    },
)


class UnknownTool(Exception):
    """The tool doesn't exist or isn't offered. The caller can't tell which."""


@dataclass
class OpenCall:
    """A call whose result its caller doesn't have yet."""

    task_id: str
    key: str | None
    """What identical calls share. None for a read, which may simply be made again."""
    joined: bool = False
    is_noted: bool = False
    """Whether Redis has it as unanswered."""


class Tools:
    def __init__(self, client: AsyncClient, config: Config) -> None:
        self._client = client
        self._config = config
        self._unanswered = client.mailbox("mcp")
        self._catalog = Catalog()
        self._offered: dict[str, Definition] = {}

    async def _current(self) -> dict[str, Definition]:
        """Return the offered capabilities, by the names that callers know."""
        catalog = await self._client.catalog()
        if catalog.version != self._catalog.version:
            offered = (each for name, each in catalog.capabilities.items() if self._offers(name))
            self._catalog, self._offered = catalog, {each.wire_name: each for each in offered}
        return self._offered

    def _offers(self, name: str) -> bool:
        named = any(fnmatchcase(name, glob) for glob in self._config.serve.mcp)
        return named and name not in (FINDER, PAGER) and not self._config.policy.denies(name)

    async def _open_to(self, caller: Access, definitions: Iterable[Definition]) -> list[Definition]:
        """Leave out the agents that the caller's token may not use."""
        allowed = await caller.agents() if self._catalog.published else ()
        return [each for each in definitions if each.name in allowed or not self._is_agent(each)]

    def _is_agent(self, definition: Definition) -> bool:
        """A capability may share an agent's name, but an agent's own tool is never searchable."""
        return definition.name in self._catalog.agents and not definition.searchable

    async def _unknown(self, caller: Access, name: str) -> str:
        known = await self._open_to(caller, self._offered.values())
        return unknown("tool", name, [each.wire_name for each in known])

    async def listed(self, caller: Access) -> list[Json]:
        offered = await self._open_to(caller, (await self._current()).values())
        offered.sort(key=lambda each: each.name)
        if self._config.serve.mcp_search:
            offered = [SEARCH, CALL, *(each for each in offered if not each.searchable)]
        return [*map(self._described, offered)]

    def _described(self, definition: Definition) -> Json:
        acts = self._acts(definition)
        return {
            "name": definition.wire_name,
            "description": definition.description or definition.name,
            "inputSchema": {"type": "object"} | definition.parameters,
            "annotations": {"readOnlyHint": not acts, "idempotentHint": not acts},
        }

    def _acts(self, definition: Definition) -> bool:
        """An agent counts as a read in the policy, but its own calls may change anything."""
        return definition.has_effects or self._is_agent(definition)

    async def start(self, caller: Access, name: str, arguments: Arguments) -> OpenCall | Json:
        """Submit the call, or return its result if it needs no task."""
        offered, searching = await self._current(), self._config.serve.mcp_search
        definition = {SEARCH.name: SEARCH, CALL.name: CALL}.get(name) if searching else None
        if not (definition := definition or offered.get(name)):
            raise UnknownTool(await self._unknown(caller, name))
        arguments = definition.coerced(arguments)
        if problem := definition.problem_with(arguments):
            return failure(f"Invalid arguments: {problem}")
        if definition is SEARCH:
            return await self._search(caller, SEARCH.with_defaults(arguments))
        if definition is CALL:
            if arguments["name"] not in offered or arguments["name"] == CALL.name:
                return failure(await self._unknown(caller, arguments["name"]))
            return await self.start(caller, arguments["name"], arguments.get("arguments", {}))
        key = _key(caller, definition.name, arguments) if self._acts(definition) else None
        if key and (earlier := await self._earlier(caller, key)):
            return earlier
        try:
            if self._is_agent(definition):
                await caller.check_agent(definition.name)
            return await self._submit(caller, definition.name, arguments, key)
        except InvalidInput as error:
            return failure(str(error))

    async def _search(self, caller: Access, given: Arguments) -> Json:
        tenant, only = caller.tenant(None), self._config.serve.mcp
        found = await self._client.search_capabilities(
            given["query"], given["limit"], tenant, only=only
        )
        definitions = (self._catalog.capabilities.get(match.name) for match in found)
        usable = await self._open_to(caller, filter(None, definitions))
        return success({"tools": [*map(self._described, usable)]})

    async def _earlier(self, caller: Access, key: str) -> OpenCall | None:
        if task_id := (await self._unanswered.recall(key)).get("task"):
            with suppress(NotFound):
                await caller.task(task_id)
                return OpenCall(task_id, key, joined=True, is_noted=True)
            await self._unanswered.erase(key)
        return None

    async def _submit(
        self, caller: Access, name: str, arguments: Arguments, key: str | None
    ) -> OpenCall:
        plan = {"title": name, "calls": [{"capability": name, "arguments": arguments}]}
        fields = caller.trusted(None, {})
        fields["metadata"] = {MCP_CALLER: caller.holder.name}
        submitting = spawn(self._client.submit_plan(plan, **fields))

        async def abandon() -> None:
            with suppress(Exception):  # Then nothing was submitted.
                await self._note(OpenCall(await submitting, key))

        try:
            return OpenCall(await asyncio.shield(submitting), key)
        except asyncio.CancelledError:
            spawn(abandon())
            raise

    async def find(self, caller: Access, task_id: str) -> tuple[OpenCall, TaskState]:
        """A call that this caller has made. Raises `NotFound` for any other task."""
        state = await caller.task(task_id)
        request = state.task.request
        is_own = request.metadata.get(MCP_CALLER) == caller.holder.name
        if not (is_own and request.plan and not state.task.parent):
            raise no_such("task", task_id)
        planned = request.plan.calls[0]
        key = _key(caller, planned.capability, planned.arguments)
        is_noted = (await self._unanswered.recall(key)).get("task") == task_id
        return OpenCall(task_id, key if is_noted else None, is_noted=is_noted), state

    async def result(
        self, caller: Access, call: OpenCall, on_wait: Callable[[], Awaitable[Json | None]]
    ) -> Json:
        """Wait for the call's result. `on_wait` is called now and then, and may give one instead.

        A call that is slow, or whose caller leaves, is noted as unanswered. Until its result has
        been given, an identical call from the same caller joins it and doesn't run.
        """
        seconds = QUICK_SECONDS
        try:
            while not (result := await self.outcome(caller, call, seconds)):
                await self._note(call)
                if result := await on_wait():
                    break
                seconds = min(2 * seconds, MAX_PROGRESS_SECONDS)
        except BaseException:
            spawn(self._note(call))
            raise
        return result

    async def answered(self, call: OpenCall) -> None:
        if call.key and call.is_noted:
            await self._unanswered.erase(call.key)

    async def _note(self, call: OpenCall) -> None:
        if call.key and not call.is_noted:
            call.is_noted = await self._unanswered.remember(
                call.key, "task", call.task_id, UNANSWERED_SECONDS
            )

    async def cancel(self, caller: Access, call: OpenCall) -> None:
        """Cancel the task. A call that had begun stays unanswered, so a repeat gets its outcome."""
        await caller.cancel(call.task_id)
        if (await caller.task(call.task_id)).find(Called):
            await self._note(call)
        else:
            await self.answered(call)

    async def outcome(self, caller: Access, call: OpenCall, seconds: float) -> Json | None:
        """The result, if the task ends within this time."""
        try:
            ended: Any = await self._client.result(call.task_id, seconds)
        except TimeoutError:
            return None
        except (TaskFailed, TaskCancelled):
            result = failure(_error(caller, await caller.task(call.task_id)))
        else:
            result = success(ended["output"]["1"])
            result["content"] += [await self._file(caller, each) for each in ended.get("files", ())]
        if call.joined:
            result["content"].append(_text(JOINED))
        return result | {"_meta": {"chordal/task": call.task_id}}

    async def _file(self, caller: Access, listed: Json) -> Json:
        if listed["size"] > MAX_FILE_BYTES:
            return _text(f"{listed['name']} is too large to send. It is at /files/{listed['id']}.")
        file = await self._client.file(listed["id"], caller.tenant(None))
        data, media_type = await in_thread(lambda: file.data), listed["media_type"]
        kind = media_type.partition("/")[0]
        if kind in ("image", "audio"):
            return {"type": kind, "mimeType": media_type, "data": b64encode(data).decode()}
        resource = {"uri": f"chordal:///files/{listed['id']}", "mimeType": media_type}
        if kind == "text" or media_type == "application/json":
            resource["text"] = data.decode(errors="replace")
        else:
            resource["blob"] = b64encode(data).decode()
        return {"type": "resource", "resource": resource}

    async def status(self, caller: Access, call: OpenCall) -> str:
        """What an unfinished call is waiting for, in words."""
        if not (holds := await self._client.holds(task_id=call.task_id, limit=1)):
            return "Running."
        hold = caller.view.hold(holds[0])
        return f"Waiting for a person to decide hold {hold.id}: {hold.reason}"


def _key(caller: Access, name: str, arguments: Arguments) -> str:
    call = [caller.holder.name, caller.trusted(None, {}), name, arguments]
    return sha256(json.dumps(call, sort_keys=True).encode()).hexdigest()[:32]


def _error(caller: Access, state: TaskState) -> str:
    """Say why a call failed. A tenant's token doesn't get the error's text, as on the REST API."""
    denied = [each for each in state.decisions.values() if each.verdict == "denied"]
    if denied and not state.find(Called):
        return f"The call was {denied[-1]}. It did not run."
    for returned in state.find(Returned):
        if not caller.holder.tenant:
            return returned.content
        return f"{CALL_FAILED} It may have taken effect." if returned.in_doubt else CALL_FAILED
    error = caller.view.error(state) or CALL_FAILED
    return f"{error} It had begun, and may have taken effect." if state.find(Called) else error


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def success(value: Any) -> Json:
    text = value if isinstance(value, str) else to_json(value, inf_nan_mode="null").decode()
    structured = {"structuredContent": value} if isinstance(value, dict) else {}
    return {"content": [_text(text)], "isError": False} | structured


def failure(text: str) -> Json:
    return {"content": [_text(text)], "isError": True}

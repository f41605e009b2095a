"""Agents of other SDKs as Chordal's. Their model requests become steps, and their tools calls."""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Executor
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from contextvars import Context
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from importlib import import_module
from typing import Any, Unpack

from pydantic import Field
from pydantic_core import from_json, to_json

from chordal import wrapping
from chordal.adapters import delegation
from chordal.concurrency import with_threads_here
from chordal.core import steps
from chordal.core.agent import Agent
from chordal.core.call import MAX_RESULT_CHARS, Arguments, Call
from chordal.core.capability import DEFAULT_POOL, DEFAULT_TIMEOUT, Capability, Definition, Effect
from chordal.core.code_agent import AgentCode, AgentFields, AgentTurn, invoke, register
from chordal.core.decorator import revision_of
from chordal.core.errors import CallFailed, InvalidInput, Unavailable
from chordal.core.files import File, is_text
from chordal.core.record import Record, as_text

_ADAPTERS = {"pydantic_ai": "pydantic_ai", "agents": "openai_agents"}
"""The adapter's module, by the SDK's package."""
_DELEGATED = "The work may be delegated."


class ToolOptions(Record):
    """What `@capability` would say of an SDK's tool."""

    effect: Effect | None = None
    """`external`, or `read` for a tool that delegates."""
    idempotent: bool | None = None
    timeout: float | None = Field(None, gt=0)
    pool: str = DEFAULT_POOL
    version: str | None = None
    reconcile: Callable[..., Any] | None = None
    delegates: bool = False
    """Whether it runs another agent, and so is replayed with the agent's code."""


@dataclass(frozen=True)
class SdkTool:
    name: str
    description: str
    parameters: dict[str, Any]
    function: Any = None
    """The user's own, if the SDK shows it. An approval is bound to its code."""
    needs_approval: bool = False
    timeout: float | None = None
    is_agent: bool = False
    """Whether the SDK made it of an agent, so that it delegates without a mark."""


class Tools:
    """Makes calls of an SDK's tools."""

    def __init__(self, marks: Mapping[str, Any] | None = None) -> None:
        self._marks = {
            glob: ToolOptions.parse(
                {"effect": mark} if isinstance(mark, str) else mark, f"tools[{glob!r}]"
            )
            for glob, mark in (marks or {}).items()
        }

    def definition(self, tool: SdkTool) -> Definition:
        options = self._options(tool.name)
        effect = options.effect or ("read" if self._delegates(tool) else "external")
        idempotent = effect == "read" if options.idempotent is None else options.idempotent
        fields = {
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
            "effect": effect,
            "idempotent": idempotent,
            "timeout": options.timeout or tool.timeout or DEFAULT_TIMEOUT,
            "pool": options.pool,
            "searchable": False,
            "revision": options.version or (revision_of(tool.function) if tool.function else ""),
            "reconciles": bool(options.reconcile),
        }
        return _definition(to_json(fields))

    async def call(
        self,
        tool: SdkTool,
        call_id: str,
        arguments: Arguments,
        run: Callable[[Arguments | None, bool], Awaitable[Any]],
        use_executor: Callable[[Executor], AbstractContextManager[object]] = nullcontext,
    ) -> Any:
        """Return the tool's value, or raise `CallFailed`. A capability worker awaits `run`, with
        the arguments if an approver or a hook has changed them, and whether a person approved.
        `use_executor` is for an SDK that doesn't run functions in the loop's default one."""
        definition, reconcile = self.definition(tool), self._options(tool.name).reconcile

        def execute(call: Call, final: Arguments) -> Any:
            edited = None if final == definition.coerced(arguments) else final
            if self._delegates(tool):  # The call only lets the policy, hooks and people rule.
                return _DELEGATED if edited is None else {"arguments": edited}
            approved = call.approved_by is not None
            if not (wrapping.is_active() and tool.function) or _is_async(tool.function):
                return run(edited, approved)

            async def run_with(executor: Executor) -> Any:
                with use_executor(executor):
                    return await run(edited, approved)

            # The SDK would move the function to another thread, out of the wrapper's transaction.
            return with_threads_here(run_with)

        capability = Capability(
            definition,
            execute,
            ask=(lambda *_: "the tool requires approval") if tool.needs_approval else None,
            reconcile=(lambda call, final: reconcile(call, **final)) if reconcile else None,
        )
        # The model's reply is recorded, so its id names the call. Computed defaults may differ.
        value = await invoke(steps.Invoke(tool.name, arguments, capability), call_id)
        if not self._delegates(tool):
            return value
        edited = value.get("arguments") if isinstance(value, dict) else None
        if edited is None and _DELEGATED not in as_text(value):
            raise CallFailed(f"The tool did not run, since a hook replaced its result: {value}")
        try:
            return await run(edited, tool.needs_approval)
        except Exception as error:
            raise CallFailed(f"{type(error).__name__}: {error}") from error

    def _delegates(self, tool: SdkTool) -> bool:
        return tool.is_agent or self._options(tool.name).delegates

    def _options(self, name: str) -> ToolOptions:
        matches = (mark for glob, mark in self._marks.items() if fnmatchcase(name, glob))
        return self._marks.get(name) or next(matches, None) or ToolOptions()


@lru_cache(maxsize=1024)
def _definition(fields: bytes) -> Definition:
    """Cached, since a definition compiles its schema and hashes itself."""
    return Definition.parse(from_json(fields), "The tool")


def _is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def edit_note(arguments: Arguments) -> str:
    return f"[The arguments were changed to {to_json(arguments).decode()}]\n"


def parsed(arguments: Any) -> Arguments:
    """A model's arguments as an object. Empty if they are anything else."""
    with suppress(ValueError):
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    return arguments if isinstance(arguments, dict) else {}


def without_files(prompt: Any, is_file: Callable[[Any], bool]) -> tuple[bytes, int]:
    """Return a prompt's JSON without its files, and their number."""
    files = 0

    def plain(value: Any) -> Any:
        nonlocal files
        if is_file(value):
            files += 1
            return None
        if isinstance(value, dict):
            return {name: plain(each) for name, each in value.items()}
        return [*map(plain, value)] if isinstance(value, list | tuple) else value

    return to_json(plain(prompt), fallback=str, bytes_mode="base64"), files


def raise_if_transient(error: Exception) -> None:
    """Turn the failure of an SDK's model request into `Unavailable` if waiting may help."""
    status = getattr(error, "status_code", None)
    kinds = " ".join(
        kind.__name__ for each in (error, error.__cause__) for kind in type(each).mro()
    )
    if isinstance(status, int):
        transient = (status in (408, 429) or status >= 500) and "quota" not in str(error)
    else:
        transient = "Connect" in kinds or "Timeout" in kinds
    if transient:
        raise Unavailable(f"The model can't be reached: {str(error)[:500]}") from error


async def dependencies(deps: Any, turn: AgentTurn) -> Any:
    made = deps(turn) if inspect.isroutine(deps) else deps
    return await made if inspect.iscoroutine(made) else made


def prompt_of(turn: AgentTurn) -> tuple[str, list[File]]:
    """The prompt with the task's text files and any feedback, and the task's images and PDFs."""
    texts, media = [turn.prompt], []
    for file in turn.files:
        if file.is_media:
            media.append(file)
        elif is_text(file.media_type) and (file.size or 0) <= MAX_RESULT_CHARS:
            name = to_json(file.name).decode()
            texts.append(f"<file name={name}>\n{''.join(file.text_chunks())}\n</file>")
        else:
            raise InvalidInput(
                f"A wrapped agent takes images, PDFs and up to 1 MB of text, not {file.name!r}."
            )
    return "\n\n".join(filter(None, [*texts, turn.feedback])), media


_open: dict[tuple[int, object], tuple[asyncio.Future[None], asyncio.Task[None]]] = {}


@asynccontextmanager
async def kept_open(server: AbstractAsyncContextManager[Any]) -> AsyncIterator[None]:
    """Connect to an MCP server, and stay connected for later steps unless this one fails."""
    loop = asyncio.get_running_loop()
    key = id(server), loop

    async def hold(ready: asyncio.Future[None]) -> None:
        try:
            async with server:
                ready.set_result(None)
                await loop.create_future()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
        finally:
            del _open[key]
            ready.cancel()

    if key in _open and _open[key][1].cancelling():
        await asyncio.wait([_open[key][1]])
    if key not in _open:
        ready = loop.create_future()
        _open[key] = ready, loop.create_task(hold(ready), context=Context())
    ready, holder = _open[key]
    await asyncio.shield(ready)
    try:
        yield
    except Exception as error:
        if "Closed" in type(error).__name__ or "closed" in str(error).lower():
            holder.cancel()
        raise


def wrap(
    sdk_agent: Any,
    /,
    name: str | None = None,
    *,
    deps: Any = None,
    tools: Mapping[str, Effect | Mapping[str, Any]] | None = None,
    **fields: Unpack[AgentFields],
) -> Agent:
    """Make an `Agent` of a Pydantic AI or OpenAI Agents one.

    Args:
        deps: The run's `deps` or `context`, or a function that makes it of an `AgentTurn`.
        tools: By name or glob, a tool's effect, or its `ToolOptions`. The default is `external`.
    """
    packages = [kind.__module__.partition(".")[0] for kind in type(sdk_agent).__mro__]
    if not (package := next(filter(_ADAPTERS.__contains__, packages), None)):
        raise InvalidInput(
            f"`wrap` takes an Agent of Pydantic AI or OpenAI Agents, not {sdk_agent!r:.80}."
        )
    if not (name := name or sdk_agent.name):
        raise InvalidInput("The agent has no name. Give it one, as in wrap(agent, name='support').")
    if "model" in fields:
        raise InvalidInput(f"agent {name}: a wrapped agent keeps its SDK's model. Set it there.")
    adapter = import_module(f"{__name__}.{_ADAPTERS[package]}")
    delegation.intercept()
    marked = Tools(tools)
    own: AgentCode = adapter.code_of(sdk_agent, name, deps, marked)

    async def run(turn: AgentTurn) -> Any:
        with delegation.inside_agent(name, marked):
            return await own.run(turn)

    code = AgentCode(run, own.tools)
    described = {"name": name, "description": adapter.description_of(sdk_agent) or ""}
    module = sys._getframe(1).f_globals.get("__name__", "__main__")
    return register(module, f"wrapped_{name}", code, described | dict(fields))

"""An SDK's agent that a wrapped agent starts: from a tool, a guardrail or any other callback.

A tool that is marked `delegates` runs as part of the agent's code, so the inner agent's requests
are the task's steps and its tools are calls. Any other tool runs as one call, which can't be held
half way, so an agent that it starts is refused. Neither SDK tells a tool's caller of such a start,
so each adapter's `intercept` puts a check in front of its SDK's runs.

A guardrail needs no mark. It is stopped when it starts an agent, and run again as part of the code.
Dynamic instructions, validators and lifecycle hooks are part of the code already.
"""

import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from importlib.metadata import distribution
from typing import TYPE_CHECKING, Any, TypeVar

from chordal.core.errors import InvalidInput
from chordal.core.replay import Replay

if TYPE_CHECKING:
    from chordal.adapters import Tools

T = TypeVar("T")
_ADAPTERS = {"pydantic-ai-slim": "pydantic_ai", "openai-agents": "openai_agents"}
_on_start: ContextVar[Callable[[bool], "Tools"] | None] = ContextVar("on_start", default=None)
"""Called when an agent starts, with whether its run is awaited."""


class _Started(BaseException):
    """Stops a guardrail. It is no `Exception`, which the guardrail might take for a failure."""


@cache
def intercept() -> None:
    """For every SDK that is installed, since one's tool may run the other's agent."""
    for package, adapter in _ADAPTERS.items():
        with suppress(ImportError):
            distribution(package)
            import_module(f"chordal.adapters.{adapter}").intercept()


@cache
def _follow_into_threads() -> None:
    """Pass the check on to the threads that a wrapped agent's code starts or gives work to.

    A thread gets no context variables, so an agent could otherwise start there unnoticed. The
    threads of any other code are left as they are.
    """
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(start)
    def start_checked(thread: Any) -> None:
        if on_start := _on_start.get():
            thread.run = _handling(on_start)(thread.run)
        start(thread)

    @wraps(submit)
    def submit_checked(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if on_start := _on_start.get():
            function = _handling(on_start)(function)
        with _handling(None):  # A thread that the pool starts now will serve other code too.
            return submit(pool, function, *args, **kwargs)

    threading.Thread.start = start_checked  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = submit_checked  # type: ignore[method-assign]


@contextmanager
def _handling(on_start: Callable[[bool], "Tools"] | None) -> Iterator[None]:
    token = _on_start.set(on_start)
    try:
        yield
    finally:
        _on_start.reset(token)


def _governing(tools: "Tools", who: str, remedy: str) -> AbstractContextManager[None]:
    def on_start(awaited: bool) -> "Tools":
        if awaited and Replay.current():
            return tools
        raise InvalidInput(
            f"{who} starts an agent, whose usage and tools would escape the task's limits and "
            f"policy. Make it an `async def` that awaits the agent's `run`, without "
            f"streaming or a thread{remedy}."
        )

    return _handling(on_start)


def inside_agent(name: str, tools: "Tools") -> AbstractContextManager[None]:
    """Around the whole run of a wrapped agent."""
    _follow_into_threads()
    return _governing(tools, f"A callback of {name}", "")


def inside(name: str, tools: "Tools") -> AbstractContextManager[None]:
    """Around the function of a wrapped agent's tool."""
    mark = f', and give `wrap` tools={{"{name}": {{"delegates": True}}}}'
    return _governing(tools, f"The tool {name}", mark)


def inside_guardrail(name: str, tools: "Tools") -> AbstractContextManager[None]:
    """Around a guardrail that runs as part of the agent's code."""
    return _governing(tools, f"The guardrail {name}", "")


async def unless_it_starts_an_agent(work: Awaitable[T]) -> T | None:
    """Await the work. If it starts an agent, stop it there and return None."""
    has_started = False

    def stop(_: bool) -> "Tools":
        nonlocal has_started
        has_started = True
        raise _Started

    try:
        with _handling(stop):
            value = await work
    except BaseException:  # A task group raises a group of them.
        if not has_started:
            raise
    return None if has_started else value


def tools_for_inner_agent(awaited: bool = True) -> "Tools | None":
    """Return what makes calls of the tools of an agent that starts here.

    Returns None outside a wrapped agent. Raises `InvalidInput` if the run can't be made part of
    the task.
    """
    on_start = _on_start.get()
    return on_start(awaited) if on_start else None

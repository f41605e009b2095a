"""Finding the project's `wrapper`, and making a plain context manager of it."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from contextvars import copy_context
from copy import deepcopy
from typing import Any

from chordal import wrapping
from chordal.concurrency import on_shared_loop
from chordal.config.project import Project
from chordal.core.errors import InvalidInput
from chordal.core.task import Scope
from chordal.user_modules import find_function


def load(project: Project) -> wrapping.Wrapper | None:
    if not (reference := project.config.wrapper):
        return None
    function = find_function(project.folder, reference, where := project.where("wrapper"))

    def wrapper(scope: Scope | None) -> AbstractContextManager[object]:
        manager = function(deepcopy(scope) if scope else Scope(id=""))
        if isinstance(manager, AbstractContextManager):
            return manager
        if isinstance(manager, AbstractAsyncContextManager):
            return _blocking(manager)
        getattr(manager, "close", bool)()  # A coroutine would warn that nobody awaited it.
        raise InvalidInput(
            f"{where}: {reference} must return a context manager, not a {type(manager).__name__}. "
            "Mark it with @contextlib.contextmanager or @contextlib.asynccontextmanager."
        )

    return wrapper


@contextmanager
def _blocking(manager: AbstractAsyncContextManager[object]) -> Iterator[None]:
    """Enter it on the loop of async code, and take over the context variables that it sets."""
    context, framework = copy_context(), wrapping.framework

    async def awaited(step: Awaitable[Any]) -> None:
        await (framework.bridged(step) if framework else step)

    async def in_context(step: Awaitable[Any]) -> None:
        await asyncio.create_task(awaited(step), context=context)

    on_shared_loop(in_context(manager.__aenter__()))
    for variable, value in context.items():
        variable.set(value)
    if framework:
        framework.adopt()
    try:
        yield
    except BaseException as error:
        on_shared_loop(in_context(manager.__aexit__(type(error), error, error.__traceback__)))
        raise
    on_shared_loop(in_context(manager.__aexit__(None, None, None)))

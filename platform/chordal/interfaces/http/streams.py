"""A task's events as a server-sent stream."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic_core import to_json
from starlette.types import Receive

from chordal.core.errors import ChordalError
from chordal.core.events import Streamed
from chordal.core.journal import Event
from chordal.core.task_state import TaskState
from chordal.interfaces.http.access import Caller
from chordal.interfaces.http.tokens import Holder

MAX_STREAMS = 5000
"""For each token."""

router = APIRouter(tags=["tasks"])


class Streams:
    """Counts the open streams of each token. Waiting takes no thread and no connection to Redis."""

    def __init__(self) -> None:
        self._open: Counter[tuple[str | None, str]] = Counter()
        self._waits: set[asyncio.Timeout] = set()
        self._stopping = False

    @contextmanager
    def open(self, holder: Holder) -> Iterator[None]:
        key = holder.tenant, holder.name  # Users of different tenants may have the same name.
        if self._open[key] >= MAX_STREAMS:
            raise HTTPException(429, f"This token has {MAX_STREAMS} event streams open already.")
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]

    async def follow(self, events: AsyncGenerator[Event, None]) -> AsyncIterator[Event]:
        """Yield the events until they end or the server stops."""
        # It is too late for an error's status. The reader gets it on reconnecting.
        with suppress(ChordalError, TimeoutError, StopAsyncIteration):
            async with aclosing(events):
                while not self._stopping:
                    async with asyncio.timeout(None) as wait:
                        self._waits.add(wait)
                        try:
                            event = await anext(events)
                        finally:
                            self._waits.remove(wait)
                    yield event

    def stop(self) -> None:
        self._stopping = True
        for wait in self._waits:
            wait.reschedule(0)


async def _task(caller: Caller, id: str) -> TaskState:
    return await caller.task(id)


async def _counted(caller: Caller, request: Request) -> AsyncIterator[None]:
    with request.app.state.streams.open(caller.holder):
        yield


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def until_disconnect(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Do the work of a response, and cancel it if the caller leaves first."""
    working, leaving = asyncio.create_task(work), asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        leaving.cancel()


@router.get("/tasks/{id}/events", response_class=EventSourceResponse)
async def stream_events(
    caller: Caller,
    request: Request,
    progress: Annotated[TaskState, Depends(_task)],
    _open: Annotated[None, Depends(_counted)],
    after: Annotated[int, Query(ge=0, description="How many events to skip.")] = 0,
    follow: Annotated[bool, Query(description="Whether to wait for further events.")] = True,
    last_event_id: Annotated[int | None, Header(ge=0, description="Overrides `after`.")] = None,
) -> AsyncIterator[ServerSentEvent]:
    """The journal, and then each event as it happens, until `finished`. An event's id is its
    position, from 1. Pieces of streamed text have none. A reply under way comes from its start."""
    position = after if last_event_id is None else last_event_id
    view = caller.view
    for stored in progress.events[position:]:
        position += 1
        yield _sent(view.event(stored.shown(), progress), position)
    if follow and not progress.outcome:
        events = caller.client.events(progress.task.id, position)
        async for event in request.app.state.streams.follow(events):
            if event.type != Streamed.type:
                position += 1
                progress.extend([event])
            yield _sent(view.event(event, progress), position)


def _sent(event: Event, position: int) -> ServerSentEvent:
    # The type stays in the data: a capability chooses its own, and it could break the framing.
    data = to_json(event.plain(), inf_nan_mode="null").decode()
    return ServerSentEvent(raw_data=data, id=None if event.type == Streamed.type else str(position))

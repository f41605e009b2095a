"""Reading the ledger."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pydantic_core import from_json

from chordal.concurrency import Loop
from chordal.core.call import CallSpec
from chordal.core.conversations import ConversationKey
from chordal.core.events import JournalEvent
from chordal.core.hold import Decision, Hold
from chordal.core.task import Scope, Task
from chordal.core.task_state import TaskState
from chordal.ledger.connection import Link, Listener
from chordal.ledger.recent_tasks import LARGE_BYTES, SMALL_BYTES, RecentTasks
from chordal.ledger.records import LiveCorrelationKey, decode
from chordal.migration import load_call

PAGE = 200
QUEUED_CALLS = 5000
_CALL_MESSAGE = re.compile(rb'"step":"([\d.]+)\|([^"\\]+)".*?"delivery_tag":"([^"]+)"')


class Ahead(NamedTuple):
    ids: list[str]
    """Oldest first."""
    unfinished: str | None
    """The last of them, if it has yet to end."""


class Span(NamedTuple):
    """The ids of a conversation's first and last unarchived tasks, and the last one's time."""

    first: str
    last: str
    updated: float


class QueuedCall(NamedTuple):
    task_id: str
    step: str
    tag: bytes
    """Of its message. No other message has it."""
    removal: tuple[str | bytes | int, ...]
    """The command that takes the message out of its queue."""


class Queries:
    def __init__(self, link: Link) -> None:
        self._link, self._keys = link, link.keys
        self._large: WeakKeyDictionary[Loop, tuple[asyncio.Lock, RecentTasks]] = WeakKeyDictionary()

    async def knows(self, task_id: str) -> bool:
        """Whether the task was admitted. This holds for a while after it was archived."""
        return bool(
            await self._link("EXISTS", self._keys.task + task_id, self._keys.done + task_id)
        )

    async def admitted_at(self, task_id: str) -> float | None:
        """None unless the task is in the ledger."""
        score = await self._link("ZSCORE", self._keys.live, task_id)
        return float(score) if score else None

    async def journal(self, task_id: str, start: int = 0) -> tuple[list[JournalEvent], int] | None:
        """The events from a position on, and the next position; None if the task is not here."""
        key = self._keys.journal + task_id
        entries, exists = await self._link.pipeline(("LRANGE", key, start, -1), ("EXISTS", key))
        return (decode(entries), start + len(entries)) if entries or exists else None

    def listen(self, task_id: str) -> AbstractContextManager[Listener]:
        """Hears streamed pieces, and an empty message whenever the journal grows."""
        return self._link.listen(self._keys.events + task_id)

    async def queued_calls(self, queue: str) -> list[QueuedCall]:
        """The oldest calls whose messages wait in a capability queue. It takes none of them."""
        key, backlog = self._keys.queue + queue, self._keys.backlog + queue
        listed, (_, sorted_out) = await self._link.pipeline(
            ("LRANGE", key, -QUEUED_CALLS, -1), ("HSCAN", backlog, 0, "COUNT", QUEUED_CALLS)
        )
        removals: dict[bytes, tuple[str | bytes | int, ...]]
        removals = {message: ("LREM", key, -1, message) for message in listed}
        for entry, message in zip(sorted_out[::2], sorted_out[1::2], strict=True):
            removals[message] = ("HDEL", backlog, entry)
        return [
            QueuedCall(found[2].decode(), found[1].decode(), found[3], removal)
            for message, removal in removals.items()
            if (found := _CALL_MESSAGE.search(message))
        ]

    async def discard(self, call: QueuedCall) -> None:
        await self._link(*call.removal)

    async def calls_sent_at(self, task_id: str) -> float | None:
        """When the task's latest chord went out."""
        sent = await self._link("HGET", self._keys.task + task_id, "sent")
        return float(sent) if sent else None

    async def task(self, task_id: str, often: bool = False) -> TaskState | None:
        most = SMALL_BYTES if often else LARGE_BYTES
        return await self._progress(task_id, await self._link.run("read", id=task_id, most=most))

    async def again(self, task_id: str) -> TaskState | None:
        """Like `task`, but cache the journal, and from then on read only its new entries."""
        return await self._progress(task_id, None)

    async def _progress(self, task_id: str, entries: list[bytes] | None) -> TaskState | None:
        """Build a task's state from its journal. `entries` is None for a large journal.

        Many calls of a task may want a large journal at once, so they take turns and share one
        copy.
        """
        if entries is not None:
            return TaskState.of(decode(entries)) if entries else None
        lock, recent = self._large.setdefault(
            asyncio.get_running_loop(), (asyncio.Lock(), RecentTasks())
        )
        async with lock:
            for start in (recent.resume_at(task_id), 0):
                entries = await self._link("LRANGE", self._keys.journal + task_id, start, -1)
                if progress := recent.extend(task_id, start, entries):
                    return progress
        return None

    async def tasks(
        self, before: float | None = None, tenant: str | None = None
    ) -> AsyncGenerator[TaskState, None]:
        """Yield the tasks that have not been archived, newest first."""
        key = self._keys.live_of + tenant if tenant else self._keys.live
        bound = f"({before!r}" if before else "+inf"
        page = ("-inf", "BYSCORE", "REV", "LIMIT", 0, PAGE, "WITHSCORES")
        while found := await self._link("ZRANGE", key, bound, *page):
            tasks = await self.several([task_id.decode() for task_id in found[::2]])
            await self.note_claims(tasks)
            for progress in tasks:
                yield progress
            bound = f"({found[-1].decode()}"

    async def note_claims(self, tasks: Sequence[TaskState]) -> None:
        """Set `claimed` on those whose first turn is running."""
        if new := [task for task in tasks if len(task.events) == 1]:
            reads = [("HGET", self._keys.task + task.task.id, "step:1") for task in new]
            for task, step in zip(new, await self._link.pipeline(*reads), strict=True):
                task.claimed = bool(step) and from_json(step)["state"] == "running"

    async def step(self, task_id: str, step: str) -> tuple[Scope, CallSpec | None] | None:
        scope, call = await self._link("HMGET", self._keys.task + task_id, "scope", f"call:{step}")
        return (Scope.load(scope), load_call(call) if call else None) if scope else None

    async def unopened_hold(self, task_id: str, step: str) -> tuple[Scope, Hold] | None:
        scope, hold = await self._link("HMGET", self._keys.task + task_id, "scope", f"hold:{step}")
        return (Scope.load(scope), Hold.load(hold)) if hold else None

    async def correlated(
        self, tenant: str | None, bond: LiveCorrelationKey, value: str, user: str | None = None
    ) -> list[str]:
        """The unarchived tasks that share this value, oldest first."""
        key = self._keys.bond(tenant, bond, value, user)
        return [id.decode() for id in await self._link("LRANGE", key, 0, -1)]

    async def conversations(
        self, tenant: str | None, user: str | None
    ) -> dict[ConversationKey, Span]:
        """Return the conversations that have unarchived tasks. This reads no journal."""
        live = self._keys.live_of + tenant if tenant else self._keys.live
        found: dict[ConversationKey, Span] = {}
        start: str | bytes = "-inf"
        page = ("+inf", "BYSCORE", "LIMIT", 0, 5 * PAGE, "WITHSCORES")
        while tasks := await self._link("ZRANGE", live, start, *page):
            ids = [id.decode() for id in tasks[::2]]
            stored = await self._link.pipeline(
                *(("HGET", self._keys.task + id, "bonds") for id in ids)
            )
            for id, created, bonds in zip(ids, tasks[1::2], stored, strict=True):
                key = self._conversation_in(from_json(bonds or "[]"))
                if key and user in (None, key.user):
                    found[key] = Span(found[key].first if key in found else id, id, float(created))
            start = b"(" + tasks[-1]
        return found

    def _conversation_in(self, bonds: list[str]) -> ConversationKey | None:
        """The inverse of `Keys.bond`, for a task's conversation."""
        for key in bonds:
            tenant, bond, name, *user = from_json(key.removeprefix(self._keys.bonds))
            if bond == "conversation":
                return ConversationKey(name=name, tenant=tenant, user=user[0] if user else None)
        return None

    async def ahead(self, task: Task, bond: LiveCorrelationKey, limit: int) -> Ahead:
        """The last unarchived tasks before this one that share its value."""
        key = self._keys.bond(
            task.request.tenant, bond, getattr(task.request, bond), task.request.user
        )
        unfinished, found = await self._link.run("ahead", bond=key, id=task.id, limit=limit)
        ids = [id.decode() for id in found]
        return Ahead(ids, ids[-1] if unfinished else None)

    async def hold(self, hold_id: str) -> tuple[Hold, Decision | None] | None:
        decision, hold = await self._link.pipeline(
            ("HGET", self._keys.decisions, hold_id), ("HGET", self._keys.holds, hold_id)
        )
        return (Hold.load(hold), Decision.load(decision) if decision else None) if hold else None

    async def open_holds(self, tenant: str | None, offset: int, limit: int) -> list[Hold]:
        """Oldest first."""
        key = self._keys.open_of + tenant if tenant else self._keys.open
        ids = await self._link("ZRANGE", key, offset, offset + limit - 1)
        stored = await self._link("HMGET", self._keys.holds, *ids) if ids else []
        return [Hold.load(hold) for hold in stored if hold]

    async def counts(self) -> dict[str, int]:
        keys = (self._keys.live, self._keys.outbox, self._keys.open)
        live, finished, holds = await self._link.pipeline(*(("ZCARD", key) for key in keys))
        return {"unfinished": live - finished, "unarchived": finished, "holds": holds}

    async def ping(self) -> None:
        await self._link("PING")

    async def several(self, task_ids: Sequence[str]) -> list[TaskState]:
        """Those of these tasks that are in the ledger."""
        reads = [self._link.script("read", id=id, most=LARGE_BYTES // 10) for id in task_ids]
        journals = zip(task_ids, await self._link.pipeline(*reads), strict=True)
        return [found for id, read in journals if (found := await self._progress(id, read))]

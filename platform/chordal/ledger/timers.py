"""Everything that happens later: the set of due times, schedules' slots, and the outbox."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from chordal.core.record import Record
from chordal.core.task_state import TaskState
from chordal.ledger.connection import Link, parse_time
from chordal.ledger.records import decode

CLOCK_SECONDS = 5
"""How long a reading of Redis's clock serves to time the sweeps."""
BATCH = 100
BATCH_BYTES = 4 * 2**20
"""Of the journals that are archived together. A larger one goes alone."""


class Timers:
    def __init__(self, link: Link) -> None:
        self._link, self._keys = link, link.keys
        self._clock = (-1, 0.0, 0.0)
        """The last reading of Redis's clock: after how many breaks, when, and what it said."""
        self._expected = math.inf
        self._alarm: asyncio.Timeout | None = None

    async def add(self, kind: str, subject: str, at: float) -> None:
        """Have some worker's handler for `kind` called at this time, or move that time."""
        await self._link.force("ZADD", self._keys.due, int(at * 1000), f"{kind}|{subject}")

    async def send(self, queue: str, message: bytes, at: float) -> None:
        await self._link.force(
            "ZADD", self._keys.due, int(at * 1000), b"send|%b|%b" % (queue.encode(), message)
        )

    async def remove(self, kind: str, subject: str) -> None:
        await self._link("ZREM", self._keys.due, f"{kind}|{subject}")

    def expect(self, seconds: float) -> None:
        """Say that an entry comes due this soon, so that `wait` ends in time for it."""
        self._expected = min(self._expected, asyncio.get_running_loop().time() + seconds)
        if self._alarm and not self._alarm.expired():
            self._alarm.reschedule(self._expected)

    async def next_in(self) -> float:
        """The seconds until the first entry is due, on Redis's clock."""
        self._expected = math.inf
        if not (first := await self._link("ZRANGE", self._keys.due, 0, 0, "WITHSCORES")):
            return math.inf
        breaks, read_at, then = self._clock
        if breaks != self._link.breaks or time.monotonic() - read_at > CLOCK_SECONDS:
            then, read_at = await self._link.now(), time.monotonic()
            self._clock = self._link.breaks, read_at, then
        return float(first[1]) / 1000 - then - (time.monotonic() - read_at)

    async def wait(self, seconds: float) -> None:
        """Sleep this long, or until an entry is expected."""
        self.expect(seconds)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._expected) as self._alarm:
                    await asyncio.Event().wait()
        finally:
            self._alarm = None

    async def sweep(self) -> AsyncIterator[tuple[str, str]]:
        """The kind and subject of each due entry. It recurs until it is moved or removed."""
        seen = BATCH
        while seen == BATCH:
            seen, found = await self._link.run("sweep", count=BATCH)
            for entry in found:
                kind, _, subject = entry.decode().partition("|")
                yield kind, subject

    async def shift(self, seconds: float) -> list[bytes]:
        """For tests: bring every due time this much closer. Returns the entries now due."""
        return list(await self._link.run("shift", milliseconds=round(seconds * 1000)))

    async def idle_for(self, owed: Sequence[bytes]) -> float:
        """For tests: the seconds until a hold, a limit or a wait is over. Negative while a worker
        has work, or one of the `owed` entries is left."""
        return int(await self._link.run("idle_for", owed=owed)) / 1000


class Collected(NamedTuple):
    tasks: list[TaskState]
    more: bool
    """Whether the batch was full, so that others may be waiting."""


class Outbox:
    def __init__(self, link: Link) -> None:
        self._link, self._keys = link, link.keys

    async def is_empty(self) -> bool:
        return not await self._link("EXISTS", self._keys.outbox)

    async def collect(self, seconds: float) -> Collected:
        """Finished tasks that no other worker will be given for the next `seconds`. A task that
        is collected again and again is set aside, for an hour more each time."""
        more, journals = await self._link.run(
            "collect", count=BATCH, bytes=BATCH_BYTES, borrow=int(seconds * 1000)
        )
        return Collected([TaskState.of(decode(entries)) for entries in journals], bool(more))

    async def put_back(
        self, tasks: Sequence[TaskState], seconds: float, archive_down: bool
    ) -> None:
        """Have tasks that could not be archived tried again within `seconds`."""
        ids = (progress.task.id for progress in tasks)
        await self._link.run(
            "put_back", delay=int(seconds * 1000), archive_down=archive_down, ids=ids
        )

    async def unarchivable(self) -> list[str]:
        """The ids of the tasks that are set aside."""
        return sorted(id.decode() for id in await self._link("SMEMBERS", self._keys.unarchivable))

    async def purge(self, tasks: Sequence[TaskState]) -> list[TaskState]:
        """Remove archived tasks from Redis, and return those that no other worker had removed."""
        purged = set(await self._link.run("purge", ids=[each.task.id for each in tasks]))
        return [progress for progress in tasks if progress.task.id.encode() in purged]


KIND = "schedule"


class Slot(Record):
    timing: str
    """The key of the timing that `due` was worked out from."""
    due: int
    last: str | None = None
    """The task that the last firing submitted."""


class Timetable:
    def __init__(self, link: Link) -> None:
        self._link, self._keys = link, link.keys

    async def read(self, name: str) -> tuple[Slot | None, float]:
        """Return a schedule's slot, and the time on Redis's clock."""
        stored, now = await self._link.pipeline(
            ("HGET", self._keys.timetable, f"{KIND}|{name}"), ("TIME",)
        )
        return Slot.load(stored) if stored else None, parse_time(now)

    async def move(self, name: str, seen: Slot | None, slot: Slot | None, look: float = 0) -> None:
        """Replace or remove a slot and its entry, unless another worker has since it was seen."""
        old, stored = seen.due if seen else 0, slot.dump() if slot else b""
        await self._link.run(
            "timetable", entry=f"{KIND}|{name}", seen=old, slot=stored, look=int(look * 1000)
        )

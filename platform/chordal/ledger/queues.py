"""Taking messages from queues, and the lines in which steps are set aside.

`Ledger.requeue` puts a step in lines, and `release` in prelude.lua takes it out. The step's message
waits in the due set, so a step that nothing releases still runs when its delay is over.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple, Self

from chordal.ledger import celery_messages
from chordal.ledger.connection import Link
from chordal.ledger.failover import primary_id, server_info, was_replica
from chordal.ledger.lease import LEASE_MS
from chordal.ledger.records import Grant


def behind(task_id: str) -> str:
    """The line that is released when this task ends."""
    return f"task:{task_id}"


async def length(link: Link, line: str) -> int:
    return int(await link("ZCARD", link.keys.line + line))


RENEW_SECONDS = 2
"""How old the lease on a worker's lists may be before a take renews it."""
SORT_FIRST = 32
"""With this many messages of unknown tenants, a take sorts them before it hands any out."""
SORT_SECONDS = 3
"""For how long at most."""


class Batch(NamedTuple):
    messages: list[tuple[bytes, Grant | None]]
    drained: bool


class Lineage(NamedTuple):
    id: str
    """It changes when Redis restarts or a replica takes its place."""
    partial: bool
    """Whether this server began from a copy, which may have lacked the latest writes."""


def _placements(unsorted: Sequence[bytes]) -> list[dict[str, Any]]:
    """Group messages by the lane that they belong in. `unsorted` has ids and messages in turn."""
    groups: defaultdict[tuple[tuple[str, Any], ...], list[bytes]] = defaultdict(list)
    for id, message in zip(unsorted[::2], unsorted[1::2], strict=True):
        groups[tuple(celery_messages.placement(message).items())].append(id)
    return [dict(placement, ids=b" ".join(ids)) for placement, ids in groups.items()]


class Delivery:
    def __init__(self, link: Link, worker: str, turn_ms: int = 0) -> None:
        self._link, self._keys = link, link.keys
        self.on_catalog: Callable[[str], None] = lambda _version: None
        self._worker = worker
        self._turn_ms = turn_ms
        self._batches = count()
        self._lost: dict[str, None] = {}
        self._renewed: dict[str, float] = {}
        self._placements: dict[str, list[dict[str, Any]]] = {}
        """By queue, for the unsorted messages that the last take listed."""

    @classmethod
    def connect(cls, url: str, prefix: str, worker: str) -> Self:
        """Use a connection of its own, which doesn't wait out an outage."""
        return cls(Link(url, prefix=prefix), worker)

    @property
    def breaks(self) -> int:
        return self._link.breaks

    def _taken_key(self, queue: str) -> str:
        return self._keys.taken_by(queue, self._worker)

    async def take(self, queue: str, room: int, wait: float = 0) -> Batch:
        """Take up to `room` messages, and wait up to `wait` seconds for the first.

        It is tried once, since a repeat would take further messages. After an `OSError`, the
        steps that it may have claimed are `unseen`.
        """
        deadline = time.monotonic() + SORT_SECONDS
        sort_first = SORT_FIRST if queue in self._placements else 1  # 1 for the first take.
        while True:
            in_time = time.monotonic() < deadline
            if batch := await self._take(queue, room, wait, sort_first if in_time else None):
                return batch
            wait = 0

    async def _take(
        self, queue: str, room: int, wait: float, sort_first: int | None
    ) -> Batch | None:
        """Run the script once. Returns None if it only sorted messages into tenants' lanes."""
        batch, now = f"{self._worker}-t{next(self._batches)}", time.monotonic()
        age = now - self._renewed.get(queue, -LEASE_MS)
        renew = age > RENEW_SECONDS
        take = self._link.script(
            "take",
            queue=queue,
            worker=self._worker,
            batch=batch,
            timeout=self._turn_ms,
            room=room,
            renew=renew,
            sort_first=sort_first,
            placements=self._placements.get(queue, ()),
        )
        commands = [take]
        if room and wait and age + wait < LEASE_MS / 1000 - 0.5:  # Only while the lease lasts.
            lists = self._keys.queue + queue, f"{self._taken_key(queue)}|in"
            commands.insert(0, ("BLMOVE", *lists, "RIGHT", "LEFT", wait))
        try:
            replies = await self._link.attempt(commands, len(commands) > 1)
        except (OSError, asyncio.CancelledError):
            self._lost[batch] = None
            if len(self._lost) > 10_000:
                del self._lost[next(iter(self._lost))]
            self._renewed.pop(queue, None)
            raise
        version, state, unsorted, *found = replies[-1]
        self._placements[queue] = _placements(unsorted)
        if renew:
            self._renewed[queue] = now
        if version is not None:
            self.on_catalog(version.decode())
        messages = [(each[0], Grant.of(*each[1:]) if each[1:] else None) for each in found]
        return None if state == b"sorting" else Batch(messages, state == b"drained")

    def unseen(self, token: str) -> bool:
        """Whether a claim was made by a take whose reply never came, so that nothing began."""
        return token.rpartition("-")[0] in self._lost

    async def acknowledge(self, queue: str, messages: Sequence[bytes]) -> None:
        key = self._taken_key(queue)
        await self._link.pipeline(*(("LREM", key, -1, message) for message in messages))

    async def taken(self, queue: str) -> list[bytes]:
        return list(await self._link("LRANGE", self._taken_key(queue), 0, -1))

    async def resend(self, queue: str, messages: Sequence[bytes], delay: float = 0) -> None:
        at, prefix = int((await self._link.now() + delay) * 1000), f"send|{queue}|".encode()
        await self._link.pipeline(
            *(self._link.forced("ZADD", self._keys.due, at, prefix + each) for each in messages)
        )

    async def lineage(self) -> Lineage:
        info = await server_info(self._link)
        whole = "master_replid" in info and not was_replica(info) and info.get("aof_enabled") == "1"
        return Lineage(primary_id(self._link, info), not whole)


class Queues:
    """How the queues and their workers stand."""

    def __init__(self, link: Link) -> None:
        self._link, self._keys = link, link.keys

    async def load(self, queue: str) -> dict[str, int]:
        """How many messages wait in a queue, and how many steps its workers are running."""
        lengths = [("LLEN", key) for key in self._keys.bands(queue)]
        counts = ("SCARD", self._keys.running + queue), ("HLEN", self._keys.backlog + queue)
        running, *queued = await self._link.pipeline(*counts, *lengths)
        return {"queued": sum(queued), "running": running}

    async def workers(self) -> dict[str, list[str]]:
        """The queues of each live worker."""
        ids = [id.decode() for id in await self._link("ZRANGE", self._keys.workers, 0, -1)]
        leases = await self._link("MGET", *(self._keys.worker + id for id in ids)) if ids else []
        return {id: lease.decode().split() for id, lease in zip(ids, leases, strict=True) if lease}

    async def served(self) -> set[str]:
        """The queues that have a live worker."""
        return {queue for queues in (await self.workers()).values() for queue in queues}

    async def mentions(self, queue: str, text: bytes) -> bool:
        """Whether a message that waits for this queue's workers, now or later, has the text."""
        held: list[str] = []
        taken = f"taken|{queue}|".encode()
        async for found in self._link.pages("ZSCAN", self._keys.due):
            if any(entry.startswith(b"send|") and text in entry for entry in found):
                return True
            workers = [each.removeprefix(taken) for each in found if each.startswith(taken)]
            lists = [self._keys.taken_by(queue, worker.decode()) for worker in workers]
            held += [key + suffix for key in lists for suffix in ("|in", "")]
        # In the order in which a message moves.
        if await self._lists_have([*self._keys.bands(queue), *held[::2]], text):
            return True
        async for found in self._link.pages("HSCAN", self._keys.backlog + queue):
            if any(text in message for message in found[1::2]):
                return True
        return await self._lists_have(held[1::2], text)

    async def _lists_have(self, keys: Sequence[str], text: bytes) -> bool:
        for key in keys:
            start = 0
            while messages := await self._link("LRANGE", key, start, start + 999):
                if any(text in message for message in messages):
                    return True
                start += 1000
        return False

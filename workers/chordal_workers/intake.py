"""Takes a queue's messages, never more than can run at once, and runs a coroutine for each."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from chordal import concurrency
from chordal.ledger.queues import Delivery
from chordal.ledger.records import Grant
from chordal_workers.background import Background

Handle = Callable[[bytes, Grant | None], Awaitable[None]]
BUSY_WAIT, IDLE_WAIT = 0.1, 1.5
"""Seconds. Redis can wait on one list only, so this is how often lower priorities are seen."""
ACKNOWLEDGE_SECONDS = 0.1
RECOUNT_SECONDS = 30
FRESH_SECONDS = 5
"""A working intake hears from Redis more often than this, even when it has no room."""
MAX_FAILURES = 5
"""How often a message whose handling raises is tried, a second apart."""
logger = logging.getLogger(__name__)


class Job(NamedTuple):
    message: bytes
    since: float
    release: Callable[[], None]


class Jobs(dict[asyncio.Task[Any], Job]):
    """The messages that a worker is handling, from all of its queues."""

    def release(self, task: asyncio.Task[Any]) -> None:
        """Give a job's place to other work: it has ended, or it hangs and is no longer wanted."""
        if job := self.pop(task, None):
            job.release()


class Intake:
    def __init__(
        self, queue: str, limit: int, delivery: Delivery, jobs: Jobs, background: Background
    ) -> None:
        self.queue = queue
        self.closing = False
        self._limit = limit
        self._delivery = delivery
        self._jobs = jobs
        self._background = background
        self._handle: Handle | None = None
        self._open = False
        self._running = 0
        self._last_answer = 0.0
        self._unacknowledged: Counter[bytes] = Counter()
        """The messages that are in this worker's list in Redis."""
        self._handled: list[bytes] = []
        self._failures: Counter[int] = Counter()
        self._changed = asyncio.Event()
        self._list_lock = asyncio.Lock()
        self._take_limit: asyncio.Timeout | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def consuming(self) -> bool:
        fresh = time.monotonic() - self._last_answer < FRESH_SECONDS
        return self._open and fresh and not self.closing

    async def open(self, handle: Handle | None) -> None:
        """Take messages for this handler. With None, take none until it is opened again."""
        self._handle, self._open = handle or self._handle, bool(handle)
        self._changed.set()
        self._task = self._task or concurrency.spawn(self._run())

    def close(self) -> None:
        """Take nothing more. A reply that is on its way gets a moment to arrive."""
        if self._take_limit and not self.closing:
            self._take_limit.reschedule(asyncio.get_running_loop().time() + 2 * BUSY_WAIT)
        self.closing = True
        self._changed.set()

    async def join(self) -> None:
        """After `close`, wait until every message taken has been handled and acknowledged."""
        if self._task:
            await self._task

    @property
    def _room(self) -> int:
        return max(0, self._limit - self._running) if self._open and not self.closing else 0

    async def _run(self) -> None:
        delivery, drained, pause = self._delivery, False, 0.0
        breaks, lineage = delivery.breaks, (await self._delivery.lineage()).id
        recounted, settled = time.monotonic(), True
        while self._running or not (self.closing and settled):
            if settled and not self._room:
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(IDLE_WAIT):
                        await self._changed.wait()
            try:
                settled = False
                drained = await self._take(drained)
                if breaks != delivery.breaks or time.monotonic() - recounted > RECOUNT_SECONDS:
                    breaks, recounted = delivery.breaks, time.monotonic()
                    lineage = await self._recount(lineage)
                settled, pause = True, 0.0
            except OSError:
                breaks = -1
                await asyncio.sleep(pause)
                pause = min(0.5, pause * 2 + 0.02)
                settled = self.closing and pause == 0.5  # Our lists go back by their lease.
            except Exception:
                logger.exception("Can't take messages from %s", self.queue)
                settled = True
                await asyncio.sleep(1)
        await self._acknowledge()

    async def _take(self, drained: bool) -> bool:
        wait = BUSY_WAIT if self._background.active else IDLE_WAIT
        try:
            async with asyncio.timeout(None) as self._take_limit:
                batch = await self._delivery.take(self.queue, self._room, wait if drained else 0)
        finally:
            self._take_limit = None
        self._last_answer = time.monotonic()
        for message, grant in batch.messages:
            self._start(message, grant)
        return batch.drained

    async def _recount(self, lineage: str) -> str:
        """Mend what a lost reply or a failover did to our list. Returns the server's lineage."""
        now = await self._delivery.lineage()
        if now.partial and now.id != lineage:  # It may have undone what we did for a message.
            await self._delivery.resend(self.queue, [*self._unacknowledged])
        async with self._list_lock:
            listed = Counter(await self._delivery.taken(self.queue))
            for message in (listed - self._unacknowledged).elements():
                self._start(message, None)
        return now.id

    def _start(self, message: bytes, grant: Grant | None) -> None:
        def release() -> None:
            self._running -= 1
            self._changed.set()
            self._background.wake()
            if not grant:
                self._handled.append(message)
                if len(self._handled) == 1:
                    concurrency.spawn(self._acknowledge(ACKNOWLEDGE_SECONDS))

        self._running += 1
        if not grant:
            self._unacknowledged[message] += 1
        self._background.wake()
        task = asyncio.create_task(self._attempt(message, grant))
        self._jobs[task] = Job(message, time.time(), release)
        task.add_done_callback(self._jobs.release)

    async def _attempt(self, message: bytes, grant: Grant | None) -> None:
        try:
            # Celery is reconnecting, and brings a new handler unless the worker is stopping.
            while not (self._handle and (self._open or self.closing)):
                await asyncio.sleep(BUSY_WAIT)
            await self._handle(message, grant)
        except Exception:
            logger.exception("A message could not be handled")
            self._failures[hash(message)] += 1
            if self._failures[hash(message)] < MAX_FAILURES:
                await self._delivery.resend(self.queue, [message], delay=1)

    async def _acknowledge(self, delay: float = 0) -> None:
        """Acknowledge the handled messages together, so that they share one flush."""
        await asyncio.sleep(delay)
        async with self._list_lock:
            handled, self._handled = self._handled, []
            await self._delivery.acknowledge(self.queue, handled)
            for message in handled:
                if left := self._unacknowledged.pop(message) - 1:
                    self._unacknowledged[message] = left

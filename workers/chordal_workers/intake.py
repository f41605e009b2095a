"""Takes one queue's messages, never more than can run at once."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from chordal.ledger.delivery import Delivery, Granted, granted
from chordal_workers.pool import Job, Threads

FRESH_SECONDS = 5
"""A working intake hears from Redis several times a second, even when it has no room."""
MAX_FAILURES = 5
"""How often a message whose handling raises is tried, a second apart."""
logger = logging.getLogger(__name__)


class Intake:
    def __init__(self, queue: str, limit: int, delivery: Delivery, threads: Threads) -> None:
        self.queue = queue
        self.last_answer = 0.0
        """When Redis last answered this intake, on the monotonic clock."""
        self._limit = limit
        self._delivery = delivery
        self._threads = threads
        self._handle: Callable[[bytes], None]
        self._open = self.closing = False
        self._mine: Counter[bytes] = Counter()
        self._count = 0
        self._failures: Counter[int] = Counter()
        self._breaks, self._lineage = delivery.link.breaks, delivery.lineage().id
        self._handled: SimpleQueue[bytes] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"intake {queue}", daemon=True)

    @property
    def consuming(self) -> bool:
        fresh = time.monotonic() - self.last_answer < FRESH_SECONDS
        return self._open and fresh and not self.closing

    def open(self, handle: Callable[[bytes], None]) -> None:
        self._handle, self._open = handle, True
        if not self._thread.ident:
            self._thread.start()

    def pause(self) -> None:
        self._open = False

    def close(self) -> None:
        self.closing = True

    def join(self) -> None:
        """After `close`: returns once every message taken has been handled and acknowledged."""
        if self._thread.ident:
            self._thread.join()

    def _run(self) -> None:
        drained = False
        acks: list[bytes] = []
        while self._count or not self.closing:
            self._collect(acks, wait=not self._room(acks))
            try:
                drained = self._take(acks, wait=drained)
            except Exception:
                logger.exception("Can't take messages from %s", self.queue)
                time.sleep(1)

    def _room(self, acks: list[bytes]) -> int:
        taking = self._open and not self.closing
        return max(0, self._limit - self._count + len(acks)) if taking else 0

    def _collect(self, acks: list[bytes], wait: bool) -> None:
        with suppress(Empty):
            if wait:
                acks.append(self._handled.get(timeout=0.25))
        while not self._handled.empty():
            acks.append(self._handled.get())

    def _take(self, acks: list[bytes], wait: bool) -> bool:
        # Redis's wait is safe only while the last script's lease on our list lasts.
        wait = wait and time.monotonic() - self.last_answer < 1
        batch = self._delivery.take(self.queue, self._room(acks), acks, wait, self._count)
        self.last_answer = time.monotonic()
        broken = self._breaks != self._delivery.link.breaks
        if broken:
            self._after_break()
        self._count -= len(acks)
        while acks:
            message = acks.pop()
            if left := self._mine.pop(message) - 1:
                self._mine[message] = left
        for message, claim in batch.messages:
            self._start(message, claim)
        if broken or batch.taken > self._count:  # A lost reply leaves its messages in our list.
            for message in (Counter(self._delivery.taken(self.queue)) - self._mine).elements():
                self._start(message)
        return batch.drained

    def _after_break(self) -> None:
        """A failover may have undone what we did for a message, which must then come again."""
        self._breaks, lineage = self._delivery.link.breaks, self._delivery.lineage()
        if lineage.partial and lineage.id != self._lineage:
            self._delivery.resend(self.queue, [*self._mine])
        self._lineage = lineage.id

    def _attempt(self, claim: Granted, message: bytes) -> None:
        granted.set(claim)
        try:
            self._handle(message)
        except Exception:
            self._failures[hash(message)] += 1
            if self._failures[hash(message)] < MAX_FAILURES:
                self._delivery.resend(self.queue, [message], delay=1)
            raise

    def _start(self, message: bytes, claim: Granted = None) -> None:
        self._threads.submit(Job(message, partial(self._attempt, claim), self._handled.put))
        self._mine[message] += 1
        self._count += 1

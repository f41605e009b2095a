"""Celery's thread pool, changed so that a thread can be left behind.

The stock pool has a fixed number of threads, which hung calls would use up, and it waits for
them at shutdown. Here each queue's intake sets the limit, and threads are made as needed.
"""

import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

from celery.concurrency.base import BasePool, apply_target

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    message: bytes
    handle: Callable[[bytes], None]
    release: Callable[[bytes], None]
    """Called once: when the message has been handled, or when its thread is abandoned."""


class Threads:
    def __init__(self) -> None:
        self.working: dict[int, tuple[Job, float]] = {}
        self._idle: list[SimpleQueue[Job]] = []

    def submit(self, job: Job) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), daemon=True).start()
        inbox.put(job)

    def abandon(self, thread: int) -> None:
        if found := self.working.pop(thread, None):
            found[0].release(found[0].message)

    def _serve(self, inbox: SimpleQueue[Job]) -> None:
        me = threading.get_ident()
        while True:
            job = inbox.get()
            self.working[me] = job, time.time()
            try:
                job.handle(job.message)
            except Exception:
                logger.exception("A message could not be handled")
            self._idle.append(inbox)
            self.abandon(me)


class Pool(BasePool):
    """Celery is called from one of the threads above already, so it runs the task right there."""

    body_can_be_buffer = True
    signal_safe = False
    drain: Callable[[], None] = staticmethod(lambda: None)

    def on_apply(self, target: Any, args: Any = None, kwargs: Any = None, **options: Any) -> None:
        apply_target(target, args, kwargs, options["callback"], options["accept_callback"])

    def on_stop(self) -> None:
        self.drain()

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        """Steps are stopped through the ledger."""

"""What Flower hears of the steps that skip Celery's tracer: the same events, in batches."""

import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from celery.utils.time import utcoffset
from celery.worker import state

from chordal.concurrency import in_thread
from chordal.core.errors import ChordalError
from chordal.ledger import celery_messages

FLUSH_SECONDS = 0.2
"""Events leave in batches, since publishing one costs more than a step."""


class TaskEvents:
    def __init__(self) -> None:
        self.consumer: Any = None
        """Celery's consumer, once it runs."""
        self._events: list[dict[str, Any]] = []

    @property
    def watching(self) -> bool:
        """Whether task events are on, as they are once Flower has asked for them."""
        events = self.consumer and self.consumer.event_dispatcher
        return bool(events and events.enabled and (not events.groups or "task" in events.groups))

    def send(self, type: str, uuid: str, **fields: Any) -> None:
        if self.watching:
            self._events.append({"type": type, "uuid": uuid, "timestamp": time.time(), **fields})

    @contextmanager
    def report(self, headers: Mapping[str, Any]) -> Iterator[None]:
        """Around the handling of one message."""
        name, uuid = headers["task"], headers["id"]
        if name == celery_messages.DELIVER or not self.watching:
            yield
            return
        state.total_count[name] += 1
        state.all_total_count[0] += 1
        self.send(
            "task-received",
            uuid,
            name=name,
            args=headers.get("argsrepr"),
            kwargs=headers.get("kwargsrepr"),
            root_id=headers.get("root_id"),
            parent_id=headers.get("parent_id"),
            retries=0,
        )
        self.send("task-started", uuid)
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            if not isinstance(error, ChordalError):  # That one goes through Celery next.
                trace = traceback.format_exc()
                self.send("task-failed", uuid, exception=repr(error), traceback=trace)
            raise
        if name not in celery_messages.SUBMISSIONS:  # Those last until the task ends.
            self.send("task-succeeded", uuid, result="None", runtime=time.monotonic() - start)

    async def flush(self) -> None:
        if self._events:
            events, self._events = self._events, []
            await in_thread(self._publish, events)

    def _publish(self, events: list[dict[str, Any]]) -> None:
        if not (dispatcher := self.consumer.event_dispatcher):
            return
        sender = {"hostname": dispatcher.hostname, "pid": dispatcher.pid, "utcoffset": utcoffset()}
        for event in events:
            event.update(sender, clock=dispatcher.clock.forward())
        with dispatcher.mutex:
            dispatcher._publish(events, dispatcher.producer, "task.multi")

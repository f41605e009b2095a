"""How a message becomes running work.

Steps and submissions run as coroutines, since Celery's request and tracer cost more than they do.
They send Celery's signals and events all the same. Admin tasks, and whatever needs Celery's own
rules, go to Celery in a thread.
"""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from celery import signals
from celery.utils.time import maybe_iso8601, maybe_make_aware
from pydantic_core import from_json

from chordal.concurrency import in_thread
from chordal.core.errors import ChordalError, InvalidInput, TaskCancelled, TaskFailed
from chordal.engine import lifecycle
from chordal.ledger import celery_messages
from chordal.ledger.records import Grant
from chordal_workers.celery import hidden, submission

if TYPE_CHECKING:
    from chordal_workers.worker import Worker

FOR_CELERY = ("expires", "stamped_headers", "attached")
"""Headers that call for Celery's own handling. The last is ours: a link, chain or chord waits."""
logger = logging.getLogger(__name__)


class Handler:
    """Handles one queue's messages."""

    def __init__(
        self, worker: "Worker", parse: Callable[[bytes], Any], to_celery: Callable[[Any], None]
    ) -> None:
        """`parse` makes a kombu message of stored bytes, and `to_celery` runs one."""
        self._worker = worker
        self._parse = parse
        self._to_celery = to_celery

    async def __call__(self, stored: bytes, grant: Grant | None) -> None:
        worker = self._worker
        await worker.rollback_guard.check()
        if grant and not (
            worker.telemetry.tracing or worker.task_events.watching or _has_listeners()
        ):
            return await worker.take_step(grant.task_id, grant.step, grant)
        if grant:
            envelope = from_json(stored)
            with worker.telemetry.message(envelope["headers"], envelope["properties"]):
                return await self._observed(envelope["headers"], None, grant)
        try:
            message = self._parse(stored)
        except (ValueError, LookupError, TypeError, AttributeError):
            return logger.error("Dropped what is no Celery message: %r", stored[:200])
        if await self._set_aside(message):
            return None
        headers = message.headers
        sent = hidden.hide(message) if headers.get("task") in celery_messages.SUBMISSIONS else None
        with worker.telemetry.message(headers, message.properties):
            if headers.get("task") in celery_messages.STEPS or (
                headers.get("task") in (*celery_messages.SUBMISSIONS, celery_messages.DELIVER)
                and not any(map(headers.get, FOR_CELERY))
            ):
                # A refused request is refused again below, where Celery stores the failure.
                with suppress(ChordalError):
                    return await self._observed(headers, message, None)
            if sent is None:
                return await in_thread(self._to_celery, message)
            with hidden.aside(sent):
                return await in_thread(
                    self._to_celery, self._parse(hidden.stripped(stored, message))
                )

    async def _set_aside(self, message: Any) -> bool:
        """Refuse a message, or put it off, if it can't run here and now."""
        worker, headers = self._worker, message.headers
        if (name := headers.get("task")) not in worker.consumer.app.tasks:
            return False  # Celery logs it.
        if message.content_type != "application/json":  # Celery would drop it without a word.
            error = InvalidInput(f'{name} takes JSON. Send it with serializer="json".')
            if name in celery_messages.SUBMISSIONS:
                await lifecycle.record_refusal(worker.stores, headers.get("id"), {}, error)
            await in_thread(worker.consumer.app.backend.mark_as_failure, headers.get("id"), error)
            return True
        ledger, queue, at = worker.stores.ledger, celery_messages.TASKS, 0.0
        if name in celery_messages.SUBMISSIONS and celery_messages.TASKS not in worker.intakes:
            pass  # It came to another of our queues.
        elif headers.get("eta") and (at := _take_eta(headers)) > await ledger.now():
            queue = message.delivery_info["routing_key"]  # It waits in the ledger, not in memory.
        elif headers.get("attached") and await ledger.health.is_full():
            at = await ledger.now() + 1  # Celery would fail to send what is attached, for good.
        else:
            return False
        await worker.stores.due.send(queue, json.dumps(message._raw).encode(), at)
        return True

    async def _observed(
        self, headers: Mapping[str, Any], message: Any, grant: Grant | None
    ) -> None:
        """Run a message's work between the signals and events that Celery would send."""
        if signalled := _has_listeners():
            await in_thread(self._signal, signals.task_prerun, headers)
        state = "FAILURE"
        try:
            with self._worker.task_events.report(headers):
                await self._run(headers, message, grant)
            state = "IGNORED" if headers["task"] in celery_messages.SUBMISSIONS else "SUCCESS"
        finally:
            if signalled:
                ending = {"retval": None, "state": state}
                await in_thread(self._signal, signals.task_postrun, headers, **ending)

    def _signal(self, signal: Any, headers: Mapping[str, Any], **more: Any) -> None:
        task = self._worker.consumer.app.tasks[headers["task"]]
        task.push_request(**headers, called_directly=False)
        try:
            signal.send(sender=task, task_id=headers["id"], task=task, args=(), kwargs={}, **more)
        finally:
            task.pop_request()

    async def _run(self, headers: Mapping[str, Any], message: Any, grant: Grant | None) -> None:
        worker, name = self._worker, headers["task"]
        args, kwargs, canvas = message.decode() if message else ([], {}, None)
        if name in celery_messages.SUBMISSIONS:
            whole = {**headers, **(canvas or {}), "properties": message and message.properties}
            await submission.arrive(worker, whole, args, kwargs, grant)
        elif grant:
            await worker.take_step(grant.task_id, grant.step, grant)
        elif name == celery_messages.DELIVER:
            with suppress(TaskFailed, TaskCancelled):
                await submission.announce(worker, headers["id"], *args)
        elif name == celery_messages.HOLD:
            await worker.holds.open(*args)
        else:
            await worker.take_step(args[0], args[1], None)


def _has_listeners() -> bool:
    return bool(signals.task_prerun.receivers or signals.task_postrun.receivers)


def _take_eta(headers: dict[str, Any]) -> float:
    eta, headers["eta"] = headers["eta"], None
    return float(maybe_make_aware(maybe_iso8601(eta)).timestamp())

"""What Flower hears of a step that skips Celery's tracer: the same events, and the same counts."""

import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.worker import state

from chordal import wire
from chordal.core.errors import ChordalError

FLUSH_SECONDS = 0.2
"""Events leave in batches, since publishing one costs more than a step."""
BATCH = 500


def is_watched(consumer: Any) -> bool:
    """Whether task events are on, as they are once Flower has asked for them."""
    events = consumer.event_dispatcher
    return bool(events and events.enabled and (not events.groups or "task" in events.groups))


def report(consumer: Any, message: Any, run: Callable[[Any], None]) -> None:
    headers = message.headers
    state.total_count[headers["task"]] += 1
    state.all_total_count[0] += 1
    send = partial(consumer.event_dispatcher.send, uuid=headers["id"])
    send(
        "task-received",
        name=headers["task"],
        args=headers.get("argsrepr"),
        kwargs=headers.get("kwargsrepr"),
        root_id=headers.get("root_id"),
        parent_id=headers.get("parent_id"),
        retries=0,
        eta=None,
        expires=None,
    )
    send("task-started")
    start = time.monotonic()
    try:
        run(message)
    except Exception as error:
        if not isinstance(error, ChordalError):  # That one goes through the tracer next.
            send("task-failed", exception=repr(error), traceback=traceback.format_exc())
        raise
    if headers["task"] not in (wire.RUN, wire.RUN_PLAN):  # Those last until the task ends.
        send("task-succeeded", result="None", runtime=time.monotonic() - start)

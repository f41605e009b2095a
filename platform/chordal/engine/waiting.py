"""Waiting for a task's result, and following its events."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from threading import Event as Flag
from typing import Any

from chordal import wire
from chordal.core import journal
from chordal.core.errors import NotFound
from chordal.core.journal import Event
from chordal.engine.stores import Stores
from chordal.ledger import entries


class _Deadline:
    def __init__(self, task_id: str, timeout: float | None) -> None:
        self._task_id = task_id
        self._at = math.inf if timeout is None else time.monotonic() + timeout

    @property
    def slice(self) -> float:
        """How long to listen before looking at the state again."""
        return max(0, min(1, self._at - time.monotonic()))

    def check(self) -> None:
        if time.monotonic() >= self._at:
            raise TimeoutError(f"Task {self._task_id} has not finished yet.")


def result(stores: Stores, task_id: str, timeout: float | None) -> dict[str, Any]:
    deadline = _Deadline(task_id, timeout)
    with stores.queries.listening(wire.result_key(task_id)) as wait:
        while True:
            told = wait(deadline.slice)
            if found := wire.read_result(told) if told else _result_so_far(stores, task_id):
                return found
            deadline.check()


def _result_so_far(stores: Stores, task_id: str) -> dict[str, Any] | None:
    with suppress(NotFound):
        return stores.result(task_id)
    # It may have been admitted since the first look.
    return None if stores.is_on_its_way(task_id) else stores.result(task_id)


def events(
    stores: Stores, task_id: str, after: int, timeout: float | None, stopped: Flag | None
) -> Iterator[Event]:
    seen, position, deadline = 0, 0, _Deadline(task_id, timeout)
    with stores.queries.listening(entries.events_channel(task_id)) as wait:
        while not (stopped and stopped.is_set()):
            if streamed := wait(deadline.slice):
                yield from entries.decode([streamed])
                continue
            found = stores.queries.journal(task_id, position)
            new, position = found or (stores.task(task_id).events[seen:], position)
            yield from new[max(0, after - seen) :]
            seen += len(new)
            if new and new[-1].type == journal.FINISHED:
                return
            deadline.check()

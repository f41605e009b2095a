"""The state of the tasks that this process read last, so that it reads only what is new.

Without this, decoding would be most of the cost of a long task, and grow with its square.
"""

from typing import NamedTuple

from chordal.core.events import Masked
from chordal.core.task_state import TaskState
from chordal.ledger.records import decode

SMALL_BYTES, LARGE_BYTES = 2**13, 2**20
"""A journal is cached if it is larger than the first and read often, or larger than the second."""
MAX_BYTES = 48 * 2**20
"""Room for the largest journal."""
EVENT_BYTES = 1000
"""About what an event takes in memory, besides its text."""


class _Known(NamedTuple):
    progress: TaskState
    entries: int
    last: bytes
    size: int


class RecentTasks:
    def __init__(self) -> None:
        self._tasks: dict[str, _Known] = {}
        self._size = 0

    def resume_at(self, task_id: str) -> int:
        known = self._tasks.get(task_id)
        return known.entries - 1 if known else 0

    def extend(self, task_id: str, start: int, read: list[bytes]) -> TaskState | None:
        """The task's state, given its journal's entries from `start` on.

        None if they don't continue what is known. For that check the last known entry is read
        again: a failover may have left another in its place.
        """
        known = self.forget(task_id)
        if read and not start:
            events = decode(new := read)
            progress, size = TaskState.of(events), 0
        elif known and (known.entries - 1, [known.last]) == (start, read[:1]):
            events = decode(new := read[1:])
            if Masked in map(type, events):  # Earlier entries have changed.
                return None
            progress, size = known.progress, known.size
            progress.extend(events)
        else:
            return None
        size += sum(map(len, new)) + EVENT_BYTES * len(events)
        self._tasks[task_id] = _Known(progress, start + len(read), read[-1], size)
        self._size += size
        while self._size > MAX_BYTES:
            self.forget(next(iter(self._tasks)))
        return progress.copy()

    def forget(self, task_id: str) -> _Known | None:
        if known := self._tasks.pop(task_id, None):
            self._size -= known.size
        return known

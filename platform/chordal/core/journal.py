"""The journal: a task's events, in order. All that is known of a task follows from them."""

from dataclasses import dataclass, field
from typing import Any, Protocol

FORMAT = 2
"""The version of the ledger's keys and of its events."""


@dataclass(frozen=True, slots=True)
class Event:
    """An event of a task's journal. Inside Chordal, each type has a class in `core.events`."""

    type: str
    """The kind of event, such as `called`."""
    step: str = ""
    """`"3"` for the third turn, `"3.0"` for its first call, or empty for the whole task."""
    data: dict[str, Any] = field(default_factory=dict)
    """The fields of that kind of event."""
    at: float = 0.0
    """Seconds since the epoch on Redis's clock. The ledger sets it."""

    def plain(self) -> dict[str, Any]:
        return {"at": self.at, "type": self.type, "step": self.step, "data": self.data}


class EventLike(Protocol):
    """What an `Event` and the classes of `chordal.core.events` have in common."""

    @property
    def type(self) -> str: ...
    @property
    def step(self) -> str: ...
    @property
    def data(self) -> dict[str, Any]: ...
    @property
    def at(self) -> float: ...


def call_step(turn: int, position: int) -> str:
    return f"{turn}.{position}"


def turn_of(step: str) -> int:
    """Return the number of the step's turn, or 0 for the whole task."""
    return int(step.partition(".")[0] or 0)


def is_call(step: str) -> bool:
    return "." in step


def step_id(task_id: str, step: str) -> str:
    """A step's id across all tasks. It is also the Celery id of its message."""
    return f"{task_id}@{step}"

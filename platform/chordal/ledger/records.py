"""What the ledger's transitions take and give, and how events are written in a journal."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Self

from msgspec import DecodeError, Raw, Struct, json
from pydantic_core import from_json, to_json

from chordal.core.call import CallSpec
from chordal.core.events import JournalEvent
from chordal.core.hold import Hold
from chordal.core.quotas import Budget
from chordal.core.reports import CorrelationKey
from chordal.core.task import Scope
from chordal.migration import load_event

REVOKED_SECONDS = 30 * 24 * 3600
LiveCorrelationKey = Literal[CorrelationKey, "plan_key", "origin"]
"""A plan's key ties tasks together only while they are in the ledger."""

_ENTRIES: json.Decoder[Any] = json.Decoder(list[list[float | tuple[str, str, Raw]]])
"""An entry is its time, and then the type, step and data of each event."""


def encode(events: Iterable[JournalEvent]) -> bytes:
    """The events of one entry. The script adds the time and the brackets."""
    return to_json([(event.type, event.step, event.stored) for event in events])[1:-1]


def decode(entries: Iterable[bytes]) -> list[JournalEvent]:
    text = b"[%b]" % b",".join(entries)
    try:
        stored = _ENTRIES.decode(text)
    except DecodeError:  # Such as for NaN, which is not strictly JSON.
        stored = from_json(text)
    return [
        load_event(type, step, data, at) for at, *events in stored for type, step, data in events
    ]


def overtaking(by: str, is_read_next: bool) -> bytes:
    """What scripts need to close the holds that a message overtakes, and to tell the model."""
    decision = {"verdict": "overtaken", "by": by, "at": datetime.now(UTC)}
    stop = " You will not see it. Don't ask again: stop, and say what is done and what is not."
    texts = {
        "decision": to_json(decision).decode(),
        "approval": "This call did not run. It was overtaken by a new message from the user.",
        "question": "The question got no answer. It was overtaken by a new message from the user.",
        "own": " That message follows." if is_read_next else stop,
        "below": stop,
    }
    return to_json(texts)


def closing(note: str) -> bytes:
    """The decision that closes a hold which nobody has decided."""
    return to_json({"verdict": "closed", "by": "chordal", "at": datetime.now(UTC), "note": note})


class Claim(Struct, frozen=True):
    """A worker's right to run a step, while its lease and the step's deadline last."""

    scope: Scope
    step: str
    token: str
    marks: Mapping[str, str] = {}
    """Those of the task's family when the step was claimed; see `chordal.core.marks`."""
    budget: tuple[Budget, float] | None = None
    """Of a turn: its tenant's budget, and Redis's time when the step was claimed."""

    def arguments(self) -> dict[str, str]:
        """As scripts take it."""
        return {"id": self.scope.id, "name": self.step, "token": self.token}


class Grant(NamedTuple):
    """A claim that came with its message, as the script gave it."""

    token: str
    task_id: str
    step: str
    stored: list[Any]

    @classmethod
    def of(cls, token: bytes, task_id: bytes, step: bytes, stored: list[Any]) -> Self:
        return cls(token.decode(), task_id.decode(), step.decode(), stored)


@dataclass(slots=True)
class Route:
    """Where a step goes next: to be run, or with a hold to be parked."""

    step: str
    queue: str
    """The queue that runs the step, also once a hold has released it."""
    to: str
    message: bytes
    call: CallSpec | None = None
    timeout: float | None = None
    hold: Hold | None = None
    losses: int = 0
    """How often the step has lost its worker."""
    resume: bytes = b""
    """Of a held turn: the message that takes it again, if a message overtakes the hold."""

    def arguments(self) -> dict[str, str | bytes]:
        """As scripts take it."""
        state: dict[str, Any] = {"state": "queued", "queue": self.queue}
        if self.timeout:
            state["timeout"] = int(self.timeout * 1000)
        if self.losses:
            state |= {"losses": self.losses, "message": self.message.decode()}
        if hold := self.hold:
            expires = int(hold.expires_at.timestamp() * 1000)
            state |= {"state": "asking", "hold": hold.id, "expires": expires}
            if self.resume:
                state["resume"] = self.resume.decode()
        return {
            "name": self.step,
            "step": json.encode(state),
            "call": self.call.dump() if self.call else b"",
            "hold": hold.dump() if hold else b"",
            "queue": self.to,
            "message": self.message,
        }


class Status(Struct, frozen=True):
    """What the submitter reads of a task."""

    task_id: str
    value: bytes


class Revoked(Struct, frozen=True):
    by: str

"""Hooks: code that sees, changes or stops what passes through a task."""

from dataclasses import dataclass, field
from typing import Any

from chordal.core.call import Arguments, Call, Result
from chordal.core.journal import Event
from chordal.core.model import Reply
from chordal.core.progress import Progress
from chordal.core.task import Outcome, Scope


@dataclass
class Turn:
    """A turn in the making. What it records is stored when it ends, all or nothing."""

    scope: Scope
    number: int
    progress: Progress
    recorded: list[Event] = field(default_factory=list)

    def record(self, type: str, data: dict[str, Any], step: str | None = None) -> None:
        event = Event(type, step or str(self.number), data)
        self.recorded.append(event)
        self.progress.extend([event])


class Hook:
    """Override what you need. The call methods run in capability workers, the rest in task
    workers. `TaskFailed` from a turn's method fails the task; `CallError` fails a call."""

    def initialize(self, turn: Turn) -> None:
        """Before the task's first evaluation."""

    def before_evaluation(self, turn: Turn) -> None:
        """Before each request to the model. Record a `context` event to show it something."""

    def after_evaluation(self, turn: Turn, reply: Reply) -> Reply:
        return reply

    def before_call(self, call: Call, arguments: Arguments) -> Arguments:
        """Before the policy sees the call, so that what is approved is what runs."""
        return arguments

    def after_call(self, call: Call, result: Result) -> Result:
        return result

    def terminate(self, turn: Turn, outcome: Outcome) -> Outcome:
        """Before a turn ends the task."""
        return outcome

"""Where a task stands, worked out from its journal."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from chordal.core import journal
from chordal.core.call import Result
from chordal.core.hold import Decision, Hold
from chordal.core.journal import Event
from chordal.core.limits import Usage
from chordal.core.task import Outcome, State, Summary, Task


@dataclass
class Progress:
    task: Task
    events: list[Event]
    offered: dict[str, str] = field(default_factory=dict)
    """Definition hashes by name, in the order in which they were offered."""
    context: dict[str, str] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)
    """By step."""
    holds: dict[str, Hold] = field(default_factory=dict)
    decisions: dict[str, Decision] = field(default_factory=dict)
    """By hold id."""
    begun: bool = False
    """Whether the task's opening is over, so that it has gone or may go to the model."""
    turns: int = 0
    usage: Usage = field(default_factory=Usage)
    outcome: Outcome | None = None

    @classmethod
    def of(cls, events: Sequence[Event]) -> Self:
        progress = cls(Task.load(events[0].data["task"]), [events[0]])
        progress.extend(events[1:])
        return progress

    def extend(self, events: Iterable[Event]) -> None:
        for event in events:
            self.events.append(event)
            self._apply(event, event.data)

    def _apply(self, event: Event, data: dict[str, Any]) -> None:
        match event.type:
            case journal.RETURNED:
                self.results[event.step] = Result(data["content"], data.get("error", False))
            case journal.REPLIED:
                self.turns += 1
                self.usage += Usage.load(data["usage"])
            case journal.OFFERED:
                self.begun = True
                self.offered |= data["capabilities"]
            case journal.CONTEXT if data.get("text"):
                self.context[data["key"]] = data["text"]
            case journal.CONTEXT:
                self.context.pop(data["key"], None)
            case journal.HELD:
                hold = Hold.load(data["hold"])
                self.holds[hold.id] = hold
            case journal.DECIDED:
                decision = Decision.load(data["decision"])
                self.decisions[decision.hold_id] = decision
            case journal.FINISHED:
                self.outcome = Outcome.load(data["outcome"])

    def find(self, type: str) -> list[Event]:
        return [event for event in self.events if event.type == type]

    def retries(self, step: str, cause: str) -> int:
        retried = self.find(journal.RETRIED)
        return sum(event.step == step and event.data["cause"] == cause for event in retried)

    def ending(self, state: State, output: Any = None, error: str | None = None) -> Outcome:
        return Outcome(state=state, output=output, error=error, turns=self.turns, usage=self.usage)

    @property
    def created(self) -> float:
        return self.events[0].at

    @property
    def open_holds(self) -> list[Hold]:
        return [hold for hold in self.holds.values() if hold.id not in self.decisions]

    @property
    def state(self) -> State:
        if self.outcome:
            return self.outcome.state
        if self.open_holds:
            return State.HELD
        return State.RUNNING if len(self.events) > 1 else State.QUEUED

    @property
    def summary(self) -> Summary:
        request = self.task.request
        return Summary(
            id=self.task.id,
            state=self.state,
            agent=self.task.agent.name,
            prompt=request.text[:200],
            tenant=request.tenant,
            conversation=request.conversation,
            created=self.created,
            finished=self.events[-1].at if self.outcome else None,
            turns=self.turns,
            usage=self.usage,
            error=self.outcome.error if self.outcome else None,
        )

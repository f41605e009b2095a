"""What a token's holder sees of tasks, holds and agents.

A tenant's token is often a customer's. It sees only the fields that are listed here, so a field
that is added elsewhere stays with the operator.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from chordal.core.agent import Agent
from chordal.core.conversations import TranscriptMessage
from chordal.core.events import (
    Called,
    Decided,
    Endorsed,
    Finished,
    Handed,
    Held,
    Offered,
    Proposed,
    Reopened,
    Replied,
    Retried,
    Returned,
    Routed,
    Spawned,
    Spent,
    Steered,
    Streamed,
    Submitted,
)
from chordal.core.hold import Hold
from chordal.core.journal import Event
from chordal.core.task import State, Summary
from chordal.core.task_state import TaskState

TASK_FAILED = "The task failed. The operator can see why."
CALL_FAILED = "The call failed. The operator can see why."
UNAVAILABLE = "The service is unavailable. Try again."
"""In place of the text of `Unavailable`, which may have addresses."""
HOLD_REASON = "it needs a person's decision"

_AGENT = ("name", "description", "input", "output")
_REQUEST = (
    *("prompt", "agent", "input", "stream", "tenant", "conversation", "idempotency_key"),
    *("require_approval", "limits", "plan", "dry_run", "user", "metadata", "priority", "files"),
    *("history", "messages"),
)
_RADIUS = ("title", "action", "touches", "reversible", "remote")
_CALL_RADIUS = ("id", "capability", "arguments", "after", "effect", *_RADIUS)
_EVENTS = {
    Offered.type: ("capabilities",),
    Replied.type: ("message", "model", "usage", "seconds"),
    Called.type: ("capability", "arguments"),
    Returned.type: ("content", "error", "json", "usage", "seconds", "files", "length"),
    Decided.type: ("decision",),
    Endorsed.type: ("hold_id", "by"),
    Steered.type: ("text", "by"),
    Reopened.type: ("text",),
    Retried.type: ("cause",),
    Spent.type: ("usage",),
    Spawned.type: ("task_id",),
    Proposed.type: ("plan",),
    Streamed.type: ("text", "start"),
}


class View:
    """The operator's view: everything."""

    def agent(self, agent: Agent) -> dict[str, Any]:
        return agent.plain()

    def hold(self, hold: Hold) -> Hold:
        return hold

    def summary(self, summary: Summary) -> Summary:
        return summary

    def message(self, message: TranscriptMessage) -> TranscriptMessage:
        return message

    def error(self, progress: TaskState) -> str | None:
        return progress.outcome.error if progress.outcome else None

    def output(self, progress: TaskState) -> Any:
        return progress.outcome.output if progress.outcome else None

    def event(self, event: Event, progress: TaskState) -> Event:
        """`progress` is the task up to this event, or beyond it."""
        return event


class TenantView(View):
    """Leaves out `context`, instructions, policies, hooks' state and the text of errors, which
    can quote addresses, queries and tracebacks."""

    def __init__(self, approves: bool) -> None:
        self._approves = approves

    def agent(self, agent: Agent) -> dict[str, Any]:
        return _only(agent.plain(), _AGENT)

    def hold(self, hold: Hold) -> Hold:
        """A reason or a preview can quote `context`, so only an approver gets them."""
        if self._approves:
            return hold
        reason = hold.reason if hold.kind == "question" else HOLD_REASON
        arguments = hold.arguments if hold.capability else _only(hold.arguments, _REQUEST)
        return hold.replace(
            reason=reason,
            arguments=arguments,
            preview=None,
            radius=None,
            approvers=(),
            approvers_from=None,
        )

    def summary(self, summary: Summary) -> Summary:
        return summary.replace(error=TASK_FAILED) if summary.state is State.FAILED else summary

    def message(self, message: TranscriptMessage) -> TranscriptMessage:
        is_failure = message.error and message.state is State.FAILED
        return message.replace(error=TASK_FAILED) if is_failure else message

    def error(self, progress: TaskState) -> str | None:
        if progress.state is not State.FAILED:
            return super().error(progress)
        limit = progress.exhausted
        return f"The task reached its {limit}." if limit else TASK_FAILED

    def output(self, progress: TaskState) -> Any:
        output = super().output(progress)
        if output is None or self._approves or not progress.task.request.dry_run:
            return output
        calls = [_only(call, _CALL_RADIUS) for call in output["calls"]]
        return _only(output, _RADIUS) | {"calls": calls}

    def event(self, event: Event, progress: TaskState) -> Event:
        """Every event is sent, if only with no data, so that its id is still its position."""
        return replace(event, data=self._data(event.type, event.data, progress))

    def _data(self, type: str, data: dict[str, Any], progress: TaskState) -> dict[str, Any]:
        match type:
            case Submitted.type:
                request = _only(data["task"]["request"], _REQUEST)
                agent = _only(data["task"].get("agent", {}), _AGENT)
                task = _only(data["task"], ("id", "parent", "origin"))
                return {"task": task | {"request": request, "agent": agent}}
            case Handed.type | Routed.type:
                return {"agent": _only(data["agent"], _AGENT)}
            case Held.type:
                return {"hold": self.hold(Hold.load(data["hold"])).plain()}
            case Returned.type if data.get("error") or data.get("in_doubt"):
                return _only(data, _EVENTS[type]) | {"content": CALL_FAILED}
            case Finished.type:
                outcome = _only(
                    data["outcome"], ("state", "turns", "usage", "files", "original", "code")
                )
                shown = {"output": self.output(progress), "error": self.error(progress)}
                return {"outcome": outcome | shown}
        return _only(data, _EVENTS.get(type, ()))


def _only(fields: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}

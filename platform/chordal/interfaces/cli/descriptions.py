"""Events, holds and decisions in words, for a terminal."""

from textwrap import indent
from typing import Any

from chordal.core import journal
from chordal.core.events import (
    Awaiting,
    Called,
    Carried,
    Cleared,
    Compacted,
    Custom,
    Decided,
    Endorsed,
    Finished,
    Handed,
    Held,
    JournalEvent,
    Offered,
    Raised,
    Reopened,
    Replied,
    Retried,
    Returned,
    Routed,
    Said,
    Signalled,
    Spawned,
    Spent,
    Steered,
    Stepped,
    Submitted,
    Waiting,
)
from chordal.core.hold import Decision, Hold
from chordal.core.limits import Usage
from chordal.interfaces.cli.output import as_json, as_text, brief, count, printable


def call(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={as_json(value)}' for key, value in arguments.items())})"


def spent(usage: Usage) -> str:
    return count(usage.total_tokens, "token") + (f", ${usage.cost:.4f}" if usage.cost else "")


def describe(event: JournalEvent, width: int = 160) -> str:
    """Describe an event in one line, without its type and step. An unknown type shows its data."""
    return brief(("(inherited) " if event.inherited else "") + _describe(event), width)


def _describe(event: JournalEvent) -> str:
    match event:
        case Submitted(task):
            origin = task.origin and f", after turn {task.origin.turns} of task {task.origin.id}"
            return f"to agent {task.agent.name}{origin or ''}: {task.request.text}"
        case Offered() | Carried():
            return ", ".join(event.capabilities) or "no capabilities"
        case Replied():
            cost = f"{event.model}, {spent(event.usage)}, {event.seconds or 0:.1f} s"
            return f"({cost}) {event.message.text or count(len(event.message.calls), 'call')}"
        case Called():
            return call(event.capability, event.arguments)
        case Raised():
            return event.exception
        case Returned() if event.in_doubt:
            return f"in doubt: {event.content}"
        case Returned():
            return ("error: " if event.error else "") + event.content
        case Waiting(dict() as state):
            return _pairs(state)
        case Held(hold):
            return f"{hold.kind} {hold.id}: {hold.reason}"
        case Decided(decision):
            return decided(decision)
        case Endorsed():
            return f"hold {event.hold_id}, by {event.by}"
        case Steered():
            return f"by {event.by}: {event.text}"
        case Reopened():
            return f"the code answered {event.answer!r}, and runs again"
        case Said():
            return f"to the model: {event.text}"
        case Retried():
            return f"{event.cause}: {event.reason}".removesuffix(": ")
        case Handed():
            return f"to agent {event.agent.name}: {event.text}"
        case Routed(route=route):
            return f"to agent {route['agent']} by {route['basis']}: {route['confidence']:.0%} sure"
        case Compacted():
            return f"earlier messages are {'summarised' if event.summary else 'cut'}"
        case Stepped():
            ending = f"raised {event.error['arguments']}" if event.error else as_text(event.value)
            return f"{event.label}: {ending}"
        case Awaiting(signal, seconds):
            limit = "" if seconds is None else f"{seconds:g} s"
            return ", at most ".join(filter(None, (signal and f"the signal {signal}", limit)))
        case Signalled():
            return f"{event.name} from {event.by}: {as_text(event.value)}"
        case Spawned():
            return f"subtask {event.task_id}"
        case Spent():
            return f"({event.model or 'subtasks'}, {spent(event.usage)}) {event.text}"
        case Cleared(by=by):
            return f"the plan runs, {f'approved by {by}' if by else 'unasked'}"
        case Custom("progress", {"text": str(text)}):
            return text
        case Finished(outcome):
            ending = f"{outcome.state} after {count(outcome.turns, 'turn')}, {spent(outcome.usage)}"
            return f"{ending}: {outcome.error}" if outcome.error else ending
    return _pairs(event.data)


def _pairs(data: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {as_text(value)}" for key, value in data.items())


def decided(decision: Decision) -> str:
    given = decision.value if decision.arguments is None else decision.arguments
    return str(decision) + ("" if given is None else f", with {as_json(given)}")


def explain(hold: Hold) -> str:
    """Describe a hold in full. Nothing is cut, since hidden text would get approved too."""
    whose = f" (tenant {as_json(hold.tenant)})" if hold.tenant else ""
    if hold.kind == "question":
        choices = [f"  {number}. {choice}" for number, choice in enumerate(hold.choices, 1)]
        return "\n".join([f"Question {hold.id}{whose}:", _quoted(hold.reason), *choices])
    what = "was interrupted" if hold.kind == "interrupted" else "needs approval"
    whole = "the plan" if hold.radius else "the task"
    lines = [f"Hold {hold.id}: {hold.capability or whole} {what}{whose}"]
    lines.append(_quoted(f"Why: {hold.reason}"))
    if hold.people > 1:
        so_far = f" So far: {', '.join(hold.approved_by)}." if hold.approved_by else ""
        lines.append(_quoted(f"{hold.people} people must approve it.{so_far}"))
    for name, value in hold.arguments.items():
        text = as_text(value)
        lines.append(
            _quoted(f"{name}:\n{indent(text, '  ')}" if "\n" in text else f"{name}: {text}")
        )
    if hold.preview:
        lines.append(_quoted(f"Preview:\n{indent(hold.preview.rstrip(), '  ')}"))
    return "\n".join(lines)


def traceback(event: Raised) -> str:
    step = f"Call {event.step}" if journal.is_call(event.step) else f"Turn {event.step}"
    return f"{step} raised an exception:\n{_quoted(event.traceback.rstrip())}"


def chosen(hold: Hold, text: str) -> str:
    """Return the answer that the text stands for. It may be a choice's number from `explain`."""
    numbered = {str(number): choice for number, choice in enumerate(hold.choices, 1)}
    return text if text in hold.choices else numbered.get(text, text)


def _quoted(text: str) -> str:
    """Put a bar before each line, so that a model's text can't pass for one of our lines."""
    return indent(printable(text), "  | ", lambda _: True)


def ways(hold: Hold) -> str:
    """Return the commands that decide the hold."""
    verbs = {
        "approval": ["approve {}", "deny {}"],
        "question": ["answer {} VALUE", "deny {}"],
        "interrupted": ["approve {}", "answer {} RESULT", "deny {}"],
    }
    return "  or  ".join(f"chordal {verb.format(hold.id)}" for verb in verbs[hold.kind])

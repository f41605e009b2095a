"""What a model is sent, worked out from journals.

Each request begins with the whole of the one before it, so that providers' caches hold. The
first request fixes the head: the system text and the tools. What changes later is told in a note
at the end of the latest message. A new head is made only after a compaction or a hand-off, or if
the old one has instructions or tools that are not this task's.

Tools come first in a prompt, so one more would void all that the provider has cached. A late
capability is described in a note instead, and called through one tool that is always listed.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import groupby
from typing import Any

from msgspec import structs
from pydantic_core import from_json, to_json

from chordal.core import compaction, journal, planning, schemas
from chordal.core.agent import MAX_OFFERED
from chordal.core.call import Result, reads_as_error
from chordal.core.capability import FINDER, PAGER, Definition
from chordal.core.conversations import HISTORY_BYTES, weight
from chordal.core.errors import Code
from chordal.core.events import (
    Called,
    Carried,
    Compacted,
    Handed,
    Offered,
    Proposed,
    Reopened,
    Replied,
    Returned,
    Said,
    Shown,
    Steered,
)
from chordal.core.file_support import FileSupport
from chordal.core.messages import Message, Part, Text, Tool, ToolResult
from chordal.core.model import RequestedCall
from chordal.core.record import as_text
from chordal.core.schemas import Shape
from chordal.core.task import EarlierMessage, Outcome, State
from chordal.core.task_state import TaskState

CALLER = Definition(
    name="call_capability",
    description="Call a tool that is not in this list, but that a system note has described.",
    parameters={
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "arguments": {"type": "object", "additionalProperties": True},
        },
        "required": ["name", "arguments"],
    },
)


def announcement(definitions: Sequence[Definition]) -> str:
    described = (
        {"name": each.wire_name, "description": each.description, "parameters": each.parameters}
        for each in definitions
    )
    lines = [to_json(each).decode() for each in described]
    return "\n".join([f"You can also use these tools, through {CALLER.name}:", *lines])


def unwrapped(call: RequestedCall) -> RequestedCall:
    """The call that is meant. Hooks, the policy and the journal see only that."""
    if call.name != CALLER.name or call.problem:
        return call
    name = call.arguments.get("name")
    arguments: Any = call.arguments.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = from_json(arguments, allow_inf_nan=False)
    if not isinstance(name, str):
        return call
    if not isinstance(arguments, dict) or call.arguments.keys() - {"name", "arguments"}:
        return RequestedCall(name, {}, "they must be one JSON object, under `arguments`")
    return RequestedCall(name, arguments)


PAGE_CHARS = 30_000
"""How much of a result the model sees at once."""
CONVERSATION_TASKS = 200
"""How many earlier tasks of a conversation the model may see."""
MAX_STEERING_CHARS = 2000
"""How much a compaction keeps of the messages that were said to a task."""
GUARDED = "guarded"
"""The key under which a task with guards keeps how many of its messages they have passed."""
NOTE = "\n\n<system-note>\n"
"""Begins a note at the end of a message."""

_UNFINISHED = Result("the task ended first, so it is not known whether this call ran", error=True)
_NO_REPLY = "[No reply.]"
_ALL = FileSupport()
_OUTPUT = "\0output"
_OF_CALLS = frozenset((Called, Returned))
_SETTING = (Offered, Carried, Shown, Handed, Proposed, Steered)
"""The events that change the instructions or the tools."""

Definitions = Callable[[Sequence[str]], list[Definition]]


@dataclass(frozen=True)
class _Head:
    owner: tuple[object, ...]
    """The agent and its permissions. Another owner's head and notes are never shown."""
    system: tuple[str | None, ...]
    context: dict[str, str]
    tools: dict[str, str]
    """Definition hashes by name."""
    defers: bool


@dataclass
class _Note:
    texts: list[str] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)


class Transcript:
    """Begins with a conversation's finished tasks. `add` the current task, then read it."""

    def __init__(self, earlier: Sequence[TaskState] = (), support: FileSupport = _ALL) -> None:
        self._support = support
        self.has_files = False
        self.messages: list[Message] = []
        """Every message, whole and without notes."""
        self.prompts: list[int] = []
        """The position of each task's first message."""
        self.compaction = Compacted()
        self.history = ""
        """A digest of the ids of the tasks before the last one, and of that one's hand-offs."""
        self.known: dict[str, str] = {}
        """The capabilities that the head lists or a note describes: hashes by name."""
        self._head: _Head | None = None
        self._notes: dict[int, _Note] = {}
        self._steering: list[tuple[int, str]] = []
        """The messages that were said to tasks, with their positions."""
        self._shown: dict[str, str] = {}
        for progress in _window(earlier):
            if progress.outcome and was_taken_up(progress):
                history = self.history
                self._replay(progress, current=False)
                if self.messages[-1].role != "assistant":
                    self.messages.append(Message.of("assistant", _ending(progress.outcome)))
                self.history = _digest(history + progress.task.id)

    def add(self, progress: TaskState, defer: bool) -> None:
        """Go on to the task's next request. With `defer`, late capabilities may go in notes."""
        self._replay(progress, current=True)
        self._update(progress, defer)

    @property
    def hashes(self) -> list[str]:
        """The hashes of the definitions that `tools` and `body` ask for."""
        assert self._head
        late = [hash for note in self._notes.values() for hash in note.tools]
        return [*self._head.tools.values(), *late]

    @property
    def defers(self) -> bool:
        return bool(self._head and self._head.defers)

    @property
    def has_notes(self) -> bool:
        return bool(self._notes)

    def renew(self, progress: TaskState, defer: bool) -> None:
        """Put the present instructions and tools in the head, in place of the notes."""
        self._head = None
        self._update(progress, defer)

    def system(self) -> list[Message]:
        assert self._head
        text = "\n\n".join(filter(None, (*self._head.system, *self._head.context.values())))
        return [Message.of("system", text)] if text else []

    def tools(self, definitions: Definitions) -> list[Tool]:
        assert self._head
        # Only the pager can be past the limit. It is still callable, and a long result says how.
        listed = definitions([*self._head.tools.values()][:MAX_OFFERED])
        return [each.tool for each in (*listed, *([CALLER] if self.defers else ()))]

    def body(self, definitions: Definitions) -> list[Message]:
        """The messages after the system text: compacted, and with their notes."""
        messages: list[Message] = []
        for position, message in compaction.kept(self.compaction, self.messages):
            if not messages and self.compaction.start:
                message = _with_note(message, compaction.note(self.compaction) + self._left_out())
            if note := self._notes.get(position):
                described = [announcement(definitions(note.tools))] if note.tools else []
                message = _with_note(message, "\n\n".join([*note.texts, *described]))
            messages.append(message)
        return messages

    def _replay(self, progress: TaskState, current: bool) -> None:
        """Add a task's messages. Every call has a result, or providers would refuse them."""
        self._seed(progress.task.request.history)
        first, earlier = len(self.messages), self.compaction
        self.prompts.append(first)
        self.messages.append(self._prompt(progress, progress.task.request.text))
        state, changed, edits = TaskState(progress.task, []), True, _edits(progress)
        is_refused = progress.outcome and progress.outcome.code == Code.GUARD_REFUSED
        refused = progress.since(Replied, Steered) if is_refused else []
        if progress.outcome and GUARDED in progress.kept:  # It may have ended before they judged.
            refused = [*refused, *progress.messages[progress.kept[GUARDED] :]]
        for event in progress.events:
            if type(event) in _OF_CALLS:  # Most events are these.
                continue
            if isinstance(event, _SETTING):
                state.extend([event])
                changed = True
            match event:
                case Reopened():
                    self.messages.append(Message.of("assistant", event.answer or _NO_REPLY))
                    self._add_text(event.text)
                case Said():
                    self._add_text(event.text)
                case Steered() if state.agent.uses_model and event not in refused:
                    self._add_text(event.text)
                    self._steering.append((len(self.messages) - 1, event.text))
                case Replied() if state.agent.uses_model:  # Code makes requests of its own.
                    defer = event.defers
                    if changed or not self._head or defer != self.defers:
                        self._update(state, defer)
                    changed = False
                    self._reply(progress, event, edits)
                case Handed():  # An agent sees nothing of those before it.
                    del self.messages[first + 1 :]
                    self._steering = [each for each in self._steering if each[0] < first]
                    if current:
                        self.messages[first] = self._prompt(progress, event.text)
                        self.history = _digest(self.history)
                    self._head, self.compaction = None, earlier
                case Compacted() if event.history == self.history:
                    self._head, self.compaction = None, event
        if progress.handed and not current:  # Its messages are no longer those that were sent.
            self._head, self.compaction = None, earlier

    def _add_text(self, text: str) -> None:
        """Add a user's text. Two in a row are joined, since many chat templates refuse them."""
        last = self.messages[-1]
        if last.role == "user":
            self.messages[-1] = Message("user", (*last.parts, Text(text)))
        else:
            self.messages.append(Message.of("user", text))

    def _left_out(self) -> str:
        """The prompt that a compaction keeps would mislead without what the user added to it."""
        prompt, start = self.compaction.prompt, self.compaction.start
        said = "\n\n".join(text for position, text in self._steering if prompt < position < start)
        return said and f"\n\nAmong them, the user added:\n{said[-MAX_STEERING_CHARS:]}"

    def _seed(self, history: Sequence[EarlierMessage]) -> None:
        """Add a request's `history`, with the alternating roles that many chat templates need."""
        spoken = [each for each in history if each.content.strip()]
        if spoken and spoken[0].role == "assistant":
            spoken.insert(0, EarlierMessage(role="user", content="[No message.]"))
        if spoken and spoken[-1].role == "user":
            spoken.append(EarlierMessage(role="assistant", content=_NO_REPLY))
        for role, run in groupby(spoken, lambda each: each.role):
            if role == "user":
                self.prompts.append(len(self.messages))
            self.messages.append(Message.of(role, "\n\n".join(each.content for each in run)))

    def _prompt(self, progress: TaskState, text: str) -> Message:
        """Make a task's first message, with the request's files, which every agent gets."""
        parts: list[Part] = [Text(text)]
        if files := progress.task.request.files:
            self.has_files = True
            for each in self._support.show(files):
                parts += filter(None, (Text(each.label), each.part))
        return Message("user", tuple(parts))

    def _result(self, call_id: str, text: str, result: Result) -> ToolResult:
        if not result.files:
            return ToolResult(call_id, text, reads_as_error(result))
        self.has_files = True
        shown = self._support.show(result.stored, PAGE_CHARS)
        text += "".join(each.label for each in shown)
        parts = tuple(each.part for each in shown if each.part)
        return ToolResult(call_id, text, reads_as_error(result), parts)

    def _reply(self, progress: TaskState, event: Replied, edits: dict[str, str]) -> None:
        message = event.message
        if not (calls := message.calls) and not message.text:  # Providers refuse an empty one.
            message = Message("assistant", (*message.parts, Text(_NO_REPLY)))
        self.messages.append(message)
        results = []
        for position, call in enumerate(calls):
            step = f"{event.step}.{position}"
            result = progress.results.get(step, _UNFINISHED)
            if not (result.error or result.files or edits or is_paged(result)):
                results.append(ToolResult(call.id, result.content))
                continue
            text = edits.get(step, "") + _shown(progress, result, step)
            results.append(self._result(call.id, text, result))
        if results:
            self.messages.append(Message("tool", tuple(results)))

    def _update(self, state: TaskState, defer: bool) -> None:
        """Have the model know the instructions and the tools of the task as it stands."""
        agent, head, context = state.agent, self._head, state.context
        if agent.output and not planning.is_due(state):
            context = context | {
                _OUTPUT: f"Your final answer is {schemas.instruction(agent.output)}"
            }
        tools = _tools(state)
        owner, system = (agent.name, state.permissions), (agent.system, state.task.request.system)
        if (
            head
            and (head.owner, head.system) == (owner, system)
            and _serves(head, state, tools, defer)
        ):
            late = {name: hash for name, hash in tools.items() if self.known.get(name) != hash}
            if (texts := [*_changes(self._shown, context)]) or late:
                self._notes[len(self.messages) - 1] = _Note(texts, [*late.values()])
                self.known |= late
        else:
            may_grow = bool(state.task.request.conversation) or FINDER in tools
            has_room = 0 < len(tools) < MAX_OFFERED and CALLER.name not in tools
            defers = defer and may_grow and has_room
            self._head = _Head(owner, system, dict(context), dict(tools), defers)
            self._notes, self.known = {}, dict(tools)
        self._shown = dict(context)


def was_taken_up(progress: TaskState) -> bool:
    """Whether a task's prompt reached its agent, so that its conversation goes on from it."""
    if progress.turns:
        return True
    outcome = progress.outcome
    if progress.task.request.plan or (outcome and outcome.original):
        return False
    # An agent in code may act and answer without a model.
    return bool(progress.find(Called)) or progress.state is State.SUCCEEDED


def _serves(head: _Head, state: TaskState, tools: dict[str, str], defer: bool) -> bool:
    """Whether the task may call all that the head lists, and has a way to call the rest."""
    if head.defers:
        return defer and head.tools.items() <= state.callable.items()
    return head.tools == tools


def _changes(shown: dict[str, str], context: dict[str, str]) -> Iterable[str]:
    for key, old in shown.items():
        if context.get(key) != old:
            beginning = to_json(old.strip().partition("\n")[0][:80]).decode()
            if key in context:
                yield f"In place of the instructions that began {beginning}:\n{context[key]}"
            else:
                yield f"The instructions that began {beginning} no longer apply."
    yield from (text for key, text in context.items() if key not in shown)


def _with_note(message: Message, text: str) -> Message:
    """Add a note to the end of a message.

    Many chat templates refuse a late system message, and a user message that follows another or a
    result.
    """
    note, (*parts, last) = f"{NOTE}{text}\n</system-note>", message.parts
    if isinstance(last, Text | ToolResult):
        return Message(message.role, (*parts, structs.replace(last, text=last.text + note)))
    return Message(message.role, (*message.parts, Text(note)))


def _ending(outcome: Outcome) -> str:
    if outcome.error:
        return f"[{outcome.error}]"
    return as_text(outcome.output)


def _window(earlier: Sequence[TaskState]) -> Sequence[TaskState]:
    """Choose the earlier tasks that the model sees.

    A full window begins at the lowest id of its older half, which stays so for many tasks. A window
    that moved with each task would void the cache each time.
    """
    is_full, total = len(earlier) >= CONVERSATION_TASKS, 0
    for start in reversed(range(len(earlier))):
        if (total := total + weight(earlier[start])) > HISTORY_BYTES:
            is_full, earlier = True, earlier[min(start + 1, len(earlier) - 1) :]
            break
    if not is_full:
        return earlier
    older = range(max(1, len(earlier) // 2))
    return earlier[min(older, key=lambda index: _digest(earlier[index].task.id)) :]


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def _edits(progress: TaskState) -> dict[str, str]:
    return {
        progress.holds[decision.hold_id].step: (
            f"[{decision.by} changed the arguments to {to_json(decision.arguments).decode()}]\n"
        )
        for decision in progress.decisions.values()
        if decision.arguments is not None
    }


def has_tools(progress: TaskState) -> bool:
    return bool(_tools(progress))


def _tools(progress: TaskState) -> dict[str, str]:
    """Return the tools to offer. An agent that plans gets only the pager, after its plan."""
    if progress.agent.evaluator != "plan":
        return progress.offered
    may_page = PAGER in progress.offered and not planning.is_due(progress)
    return {PAGER: progress.offered[PAGER]} if may_page else {}


def demanded(progress: TaskState) -> Shape | None:
    """The type that the server must keep the reply to. Such a request has no tools, since many
    servers refuse the two together. So for an agent with tools it is the last resort."""
    if planning.is_due(progress):
        return planning.SHAPE
    if not (output := progress.agent.output) or not has_tools(progress):
        return output
    said = progress.since(Called, Said)
    forced = said and said[-1].corrects and not said[-1].keeps_tools
    return output if forced and not progress.since(Said, Steered) else None


def is_paged(result: Result) -> bool:
    return len(result.content) > PAGE_CHARS or result.whole is not None


def has_paged_files(progress: TaskState, support: FileSupport) -> bool:
    """Whether the model may see only the start of one of the task's files."""
    shown = support.show(progress.task.request.files) if progress.task.request.files else []
    for result in progress.results.values() if progress.files else ():
        shown += support.show(result.stored, PAGE_CHARS)
    return any(each.is_partial for each in shown)


def _shown(progress: TaskState, result: Result, step: str) -> str:
    text = result.content
    if is_paged(result):
        if progress.task.request.conversation:  # Its later tasks have steps of that number too.
            step = journal.step_id(progress.task.id, step)
        length, text = result.length or len(text), text[:PAGE_CHARS]
        how = f"To go on, call {PAGER} with {json.dumps({'step': step, 'offset': len(text)})}"
        text = f"{text}\n[{length - len(text)} more characters. {how}]"
    return f"Error: {text}" if reads_as_error(result) else text

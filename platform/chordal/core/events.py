"""The events of a journal, as frozen classes. docs/reference/events.md is generated from them.

To add an event, subclass `JournalEvent` here. Its `type` is the class's name in lower case. A field
that is added to an existing class needs a default, since stored journals lack it.
"""

from typing import Any, ClassVar, Literal, Self

from msgspec import Raw, Struct, ValidationError, convert, field, json, to_builtins
from msgspec.structs import force_setattr, replace
from pydantic_core import to_jsonable_python

from chordal.core import chat_format
from chordal.core.agent import Agent
from chordal.core.blast_radius import Radius, Review
from chordal.core.call import Arguments, Result
from chordal.core.capability import Footprint
from chordal.core.files import Attachment
from chordal.core.hold import Decision, Hold
from chordal.core.journal import Event, EventLike
from chordal.core.limits import Reached, Usage
from chordal.core.messages import Message, Part
from chordal.core.model import FileKind, Finish, RequestedCall
from chordal.core.plan import Plan
from chordal.core.policy import Action
from chordal.core.record import Record, load_record
from chordal.core.task import Outcome, Task

CLASSES: dict[str, type["JournalEvent"]] = {}
"""Chordal's own events, by type."""


class JournalEvent(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Has all that an `Event` has, so hooks can read either."""

    type: ClassVar[str]
    reserved: ClassVar[bool] = True
    """Written only together with the transition that it records, never by a capability."""

    step: str = ""
    at: float = 0.0
    inherited: bool = False
    """A retry copied the event from its origin."""

    def __init_subclass__(cls) -> None:
        if "type" not in vars(cls):
            cls.type = cls.__name__.lower()
        if isinstance(cls.type, str):
            CLASSES[cls.type] = cls

    @property
    def stored(self) -> dict[str, Any]:
        """The fields as the journal keeps them. Those with their default are left out."""
        data: dict[str, Any] = to_builtins(self, enc_hook=_as_json)
        data.pop("step", None)
        data.pop("at", None)
        return data

    @property
    def data(self) -> dict[str, Any]:
        """The fields as users get them."""
        return self.stored

    def shown(self) -> Event:
        return Event(self.type, self.step, self.data, self.at)

    def plain(self) -> dict[str, Any]:
        return self.shown().plain()

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)


class Custom(JournalEvent, frozen=True):
    """An event of a capability's or a hook's own type, or one that a newer Chordal wrote."""

    name: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, event: EventLike) -> Self:
        inherited = isinstance(event.data, dict) and "inherited" in event.data
        return cls(event.type, event.data, step=event.step, at=event.at, inherited=inherited)

    @property
    def type(self) -> str:  # type: ignore[override]
        return self.name

    @property
    def stored(self) -> dict[str, Any]:
        return self.fields | {"inherited": True} if self.inherited else self.fields


class Submitted(JournalEvent, frozen=True):
    """The task was taken in. Always the first event."""

    task: Task
    """Its `id`, its `request`, and the definition of its `agent`."""
    trace: dict[str, str] = {}
    """The submitter's W3C trace context."""


class Routed(JournalEvent, frozen=True):
    """A task that was submitted to `auto` got its agent."""

    agent: Agent
    """The definition of the chosen agent."""
    team: list[Agent]
    """The agents that it can hand off to."""
    input: dict[str, Any] | None
    """The request's input, as that agent takes it."""
    deadline: float | None
    """When the agent's time limit ends the task, in seconds since the epoch."""
    route: dict[str, Any]
    """Why it was chosen, and the best candidates."""


class Offered(JournalEvent, frozen=True):
    """Capabilities were added to those that the model may call."""

    reserved = False
    capabilities: dict[str, str]
    """Definition hashes by name."""


class Carried(JournalEvent, frozen=True):
    """Capabilities of the conversation's earlier tasks stay callable."""

    capabilities: dict[str, str]
    """Definition hashes by name."""


class Shown(JournalEvent, frozen=True):
    """Text is shown to the model until it is replaced."""

    type = "context"
    reserved = False
    key: str
    """A later event with the same key replaces the text."""
    text: str | None = None
    """Without it, the key's text is taken away."""
    digest: str = ""
    """Of a pinned file's text before it was redacted."""
    refreshed: bool = False
    """The text is a newer one of a file that was pinned earlier."""


class Compacted(JournalEvent, frozen=True):
    """Requests leave out a part of the transcript from here on. Positions count its messages."""

    history: str = ""
    """Names the earlier tasks. Once one of them is erased, the event no longer applies."""
    start: int = 0
    """The first message that stays."""
    prompt: int = 0
    """The prompt of that message's task, which stays too."""
    summary: str = ""
    """Of the messages before `start`."""
    cuts: tuple[tuple[int, int], ...] = ()
    """A position, and how many characters stay of each long part before it."""


class Streamed(JournalEvent, frozen=True):
    """A piece of a reply, for a task with `stream`. It is sent to listeners, and never stored."""

    type = "text"
    text: str
    """The piece."""
    start: bool = False
    """It begins the reply. Drop any text that you have of this turn: it was of an attempt that
    failed, or is about to come again."""


class ReplyFacts(Struct, frozen=True, omit_defaults=True):
    """The fields of `Replied` that hooks can't change."""

    model: str
    usage: Usage
    seconds: float
    budget: int | None = None
    defers: bool = False


class Replied(JournalEvent, frozen=True):
    """The model replied."""

    parts: tuple[Part, ...]
    """The reply. Users get it as `message`, a chat completion message, with any protocol."""
    usage: Usage
    """Its tokens and cost."""
    model: str = ""
    """The model's name, as tasks give it."""
    seconds: float | None = None
    """How long the request took."""
    budget: int | None = None
    """The bytes that the request was allowed."""
    defers: bool = False
    """The request offered `call_capability` for tools that come later."""

    @property
    def message(self) -> Message:
        return Message("assistant", self.parts)

    @property
    def data(self) -> dict[str, Any]:
        rest = self.replace(parts=()).stored
        del rest["parts"]
        return {"message": chat_format.assistant(self.parts), **rest}


class Draft(Struct, frozen=True):
    """A `ModelReply` as it is stored."""

    parts: tuple[Part, ...]
    calls: list[RequestedCall]
    usage: Usage
    finish: Finish
    capped: bool
    reached: Reached | None = None


class Drafted(JournalEvent, frozen=True):
    """The model replied, and an `after_evaluation` hook has to wait."""

    reply: Draft
    """The reply that the hooks get again."""
    facts: ReplyFacts = field(name="data")
    """The other fields of the `replied` event that will follow."""


class Spent(JournalEvent, frozen=True):
    """A request besides the turn's own was paid for, or subtasks that had not ended were."""

    usage: Usage
    """The tokens and cost."""
    model: str | None = None
    """Absent for subtasks."""
    request: str | None = None
    """A digest of what a hook asked, so that a turn that is taken again doesn't pay again."""
    text: str = ""
    """The reply to that request."""


class Said(JournalEvent, frozen=True):
    """A further user message was added, such as feedback."""

    reserved = False
    text: str
    """The message."""
    corrects: str | None = None
    """What the last reply failed to be: `output` or `plan`."""
    keeps_tools: bool = False
    """The request after this correction still has its tools."""
    empty: bool = False
    """The last reply was empty."""
    cut: bool = False
    """It reports a plan's results, and has only the start of some."""


class Steered(JournalEvent, frozen=True):
    """Someone said a message to the task. Every later reply has seen it."""

    text: str
    """The message."""
    by: str
    """Who said it."""
    key: str = ""
    """Saying it again with this key changes nothing."""


class Reopened(JournalEvent, frozen=True):
    """An agent's code runs again, with the messages that came meanwhile as its prompt."""

    text: str
    """Those messages."""
    answer: str
    """What it had answered."""
    cut_short: bool = False
    """The message ended the run, so `answer` is only a note for models."""


class Called(JournalEvent, frozen=True):
    """The model, a plan or an agent's code asked for a call."""

    capability: str
    """Its name."""
    arguments: Arguments
    """As they were asked for. An edit is in the `decided` event."""
    id: str | None = None
    """The call's id in its plan, or the key by which a replay knows it."""
    deferred: tuple[str, ...] = ()
    """In a plan: the arguments that still hold references, to results in the file store."""
    definition: str | None = None
    """Of an SDK's tool, the hash of its definition."""


class Waiting(JournalEvent, frozen=True):
    """The call's work goes on elsewhere, and can be cancelled."""

    state: Any
    """What its `Later` left."""


class Spawned(JournalEvent, frozen=True):
    """The call started a subtask."""

    task_id: str
    """The subtask's id."""
    hash: str
    """SHA-256 over the parent's hash and the subtask's request."""


class Raised(JournalEvent, frozen=True):
    """A call's code raised an exception, or a turn's did, as in a hook or an evaluator."""

    exception: str
    """The name of its class."""
    traceback: str = ""
    """For operators alone."""


class Returned(JournalEvent, frozen=True):
    """The call ended."""

    content: str
    """The text that the model gets."""
    error: bool = False
    """The call failed, or was refused."""
    in_doubt: bool = False
    """The call may have had an effect of which this is not the true result."""
    json: bool = False
    """For a plan or an agent's code: `content` encodes a value that is not text."""
    seconds: float | None = None
    """How long it ran. Absent if no worker ran it."""
    usage: Usage | None = None
    """What its subtask used."""
    reconciled: bool = False
    """The call was cut off, and the capability's `reconcile` found this result."""
    invalid: bool = False
    """The arguments didn't fit the capability."""
    files: tuple[Attachment, ...] = ()
    """The files that it returned: `id`, `name`, `media_type` and `size`."""
    whole: Attachment | None = None
    """The file with all of a result that is too long for the journal. `content` is its start."""
    length: int = 0
    """With `whole`: how many characters the result has."""

    @classmethod
    def of(cls, result: Result, step: str, typed: bool = False) -> Self:
        """A plan needs its results `typed`, to tell the number 5 from the text."""
        is_json = typed and result.is_json and not result.error
        return cls(
            *(result.content, result.error, result.in_doubt, is_json),
            step=step,
            files=result.stored,
            whole=result.whole,
            length=result.length,
        )

    @property
    def result(self) -> Result:
        if self.json or self.in_doubt or self.files or self.whole:
            more: dict[str, Any] = {
                "in_doubt": self.in_doubt,
                "files": self.files,
                "whole": self.whole,
            }
            return Result(self.content, self.error, self.json, length=self.length, **more)
        # A frozen dataclass's `__init__` would be the largest cost of folding a journal.
        plain = object.__new__(Result)
        plain.__dict__.update(content=self.content, error=self.error)
        return plain


class Held(JournalEvent, frozen=True):
    """The task or a call waits for a person."""

    hold: Hold
    """The hold, with its `id`, `kind`, `reason`, `capability` and `arguments`."""


class Endorsed(JournalEvent, frozen=True):
    """One person approved a hold that needs several."""

    hold_id: str
    """The hold."""
    by: str
    """The person."""
    note: str | None = None
    """What they added for the record."""


class Decided(JournalEvent, frozen=True):
    """A hold was decided, or closed."""

    decision: Decision
    """Its `hold_id`, `verdict`, `by` and `at`, and any `arguments`, `value` or `note`."""


Cause = Literal[
    "lost",
    "deadline",
    "unavailable",
    "outage",
    "overflow",
    "fallback",
    "unserved",
    "files",
    "overtaken",
]


class Unanswered(Struct, frozen=True, omit_defaults=True):
    """What it takes, besides the journal, to rebuild a request that got no reply."""

    model: str
    budget: int | None = None
    defers: bool = False


class Retried(JournalEvent, frozen=True):
    """A step is taken again, or waits to be."""

    cause: Cause
    """Why."""
    reason: str = ""
    """The same, for a person."""
    seconds: float = 0
    """How long the step backs off."""
    budget: int | None = None
    """After an overflow: the bytes that the next request may have."""
    model: str | None = None
    """After an overflow or a refusal of files: the model that refused the request."""
    refused: FileKind | None = None
    """The kind of file that this task no longer sends to that model."""
    unanswered: Unanswered | None = None
    """The `model` of the turn's request, if that failed. `Client.request` shows the request."""


class Redacted(JournalEvent, frozen=True):
    """Secrets were taken out of the next event."""

    names: list[str]
    """The secrets' names."""
    source: str = field(name="from")
    """The type of that event."""


class Masked(JournalEvent, frozen=True):
    """Hooks have masked or rewritten what people wrote in earlier events, in place."""

    events: int
    """How many of the journal's events they have seen."""


class Kept(JournalEvent, frozen=True):
    """A hook or a capability kept a value with the task."""

    reserved = False
    key: str
    """A later event with the same key replaces the value."""
    value: Any
    """The value."""


class Stepped(JournalEvent, frozen=True):
    """A step of an agent's code ended, other than a call."""

    key: str
    """What a replay knows the step by."""
    label: str
    """What the code asked for."""
    value: Any = None
    """The step's result."""
    kind: str = ""
    """The value's class, if JSON has no such type."""
    error: dict[str, Any] | None = None
    """The exception that it raised instead."""
    number: int | None = None
    """Of `once`: how many earlier steps had this label."""
    signal: str | None = None
    """The name of the signal that it took."""


class Awaiting(JournalEvent, frozen=True):
    """An agent's code or a call began to wait for a signal or a time."""

    signal: str | None
    """The signal's name. Null for a sleep."""
    seconds: float | None
    """How long it waits at most."""
    key: str = ""
    """What a replay knows the step by. Absent for a call."""
    label: str = ""
    """What the code asked for."""


class Signalled(JournalEvent, frozen=True):
    """A signal came. It is kept until a wait takes it."""

    name: str
    """Its name."""
    value: Any
    """What the wait gets."""
    by: str
    """Who sent it."""


class Expired(JournalEvent, frozen=True):
    """The time of a wait has passed. This changes nothing if the wait has ended."""

    key: str
    """That of the `awaiting` event with the same step."""


class Proposed(JournalEvent, frozen=True):
    """The agent's evaluator made a plan."""

    plan: Plan | None
    """Null if it needs no calls."""


class Reviewing(JournalEvent, frozen=True):
    """A plan's calls were sent to their capabilities, to learn what they would do."""

    calls: dict[str, str]
    """The calls' ids in the plan, by step."""


class Reviewed(JournalEvent, frozen=True):
    """A capability said what a plan's call would do."""

    action: Action
    """What the policy makes of the call."""
    reason: str
    """Why."""
    arguments: Arguments
    """As the hooks left them."""
    footprint: Footprint
    """What the call touches."""
    preview: str | None
    """What an approver is shown."""

    @classmethod
    def of(cls, review: Review, step: str) -> Self:
        return cls(**dict(review), step=step)

    @property
    def review(self) -> Review:
        return Review(**{name: getattr(self, name) for name in Review.model_fields})


class Cleared(JournalEvent, frozen=True):
    """The plan may run."""

    radius: Radius
    """Every call, and what it touches."""
    by: str | None
    """Who approved the plan, if it needed that."""


class Answered(JournalEvent, frozen=True):
    """The agent gave an answer, which has yet to be checked and handed on."""

    output: Any
    """The answer."""


class Handed(JournalEvent, frozen=True):
    """Another agent takes over."""

    agent: Agent
    """Its definition."""
    text: str
    """Its prompt."""
    input: dict[str, Any]
    """Its input."""
    shared: dict[str, Any]
    """The prompt, and the fields of every input and output so far."""


class Finished(JournalEvent, frozen=True):
    """The task ended. Always the last event."""

    outcome: Outcome
    """Its `state`, `turns` and `usage`, and its `output`, or its `error` and `code`."""
    unanswered: Unanswered | None = None
    """The `model` of the turn's request, if that failed. `Client.request` shows the request."""


def typed(event: EventLike) -> JournalEvent:
    """The class for an event as users give and get it. Raises `ValueError` if its type is one of
    Chordal's own and its data doesn't fit."""
    if isinstance(event, JournalEvent):
        return event
    data = event.data
    if not (cls := CLASSES.get(event.type)):
        return Custom.of(event)
    if cls is Replied and "message" in data:
        data = data | {"parts": reply_parts(data["message"], data.get("model"))}
    try:
        return convert(data | {"step": event.step, "at": event.at}, cls, dec_hook=load_record)
    except ValidationError as error:
        raise ValueError(f"The data of a {event.type!r} event is wrong: {error}") from None


def reply_parts(message: chat_format.ChatMessage, model: str | None) -> list[dict[str, Any]]:
    """The stored form of a chat completion message."""
    return Message("assistant", chat_format.parts_of(message, author=f"chat:{model}")).dump()


def decode_event(type: str, step: str, stored: Raw, at: float) -> JournalEvent:
    """Read stored data straight into its class. Raises `msgspec.DecodeError` if it doesn't fit."""
    if not (decoder := _DECODERS.get(type)):
        return Custom.of(Event(type, step, json.decode(stored), at))
    event = decoder.decode(stored)
    force_setattr(event, "step", step)
    force_setattr(event, "at", at)
    return event


def _as_json(value: Any) -> Any:
    if isinstance(value, Plan | Radius | Footprint):  # Interfaces show their defaults too.
        return value.plain()
    if isinstance(value, Hold | Decision):  # They were read from JSON, and stay as they were.
        return value.model_dump(exclude_defaults=True)
    return value.sparse() if isinstance(value, Record) else to_jsonable_python(value)


_DECODERS = {type: json.Decoder(cls, dec_hook=load_record) for type, cls in CLASSES.items()}

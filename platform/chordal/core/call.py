"""One use of a capability, and the ways in which it can end."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite
from threading import Lock
from typing import Any, Literal, Self

from pydantic_core import from_json, to_json

from chordal.core import journal
from chordal.core.approval import Approval
from chordal.core.errors import CallError
from chordal.core.files import MAX_FILE_BYTES, Attachment, File, as_file
from chordal.core.journal import EventLike
from chordal.core.record import Record, StepRecord, storable, without_surrogates
from chordal.core.serialization import serialize

logger = logging.getLogger(__name__)

Arguments = dict[str, Any]
_KEPT = "kept"
"""The type of `events.Kept`. That module imports this one."""
MAX_RESULT_CHARS = 1_000_000
"""Of a result in the journal. A longer one goes to the file store."""
Keep = Callable[[File | Attachment], Attachment]


def _no_file(reference: str) -> File:
    raise CallError(f"The task has no file {reference!r}.")


class Answer(Record):
    """The decision on a `Question` that has a `state`."""

    verdict: Literal["answered", "denied", "expired"]
    """Whether the question was answered, was denied or expired."""
    value: Any = None
    """The answer."""
    by: str
    """Who decided."""


@dataclass(frozen=True)
class Call:
    """Tells a capability about the call that it serves. The model can't change any of it."""

    id: str = ""
    """The same for every attempt, so it can serve as an idempotency key."""
    task_id: str = ""
    """The id of the task that made the call."""
    capability: str = ""
    """The name of the capability that is called."""
    tenant: str | None = None
    """The tenant that the task belongs to."""
    context: dict[str, Any] = field(default_factory=dict)
    """The request's `context`."""
    approved_by: str | None = None
    """Who approved the call, if it needed approval."""
    state: Any = None
    """The `state` of this call's earlier `Later` or `Question`."""
    answer: Answer | None = None
    """Set in the attempt that follows a `Question` with a `state`."""
    stopped: threading.Event = field(default_factory=threading.Event)
    """Set when the task is cancelled or the deadline passes. Long work should watch it."""
    journal: Callable[[], Sequence[EventLike]] = list
    """The task's events so far."""
    family: Callable[[], Mapping[str, "CallLog"]] = dict
    """By task id, the calls of the submitted task and of its subtasks at any depth."""
    note: Callable[[str, dict[str, Any]], None] = lambda _type, _data: None
    """Appends an event of the given type to the task's journal."""
    now: Callable[[], float] = time.time
    """Seconds since the epoch on Redis's clock. Attempts may run on machines whose own differ."""
    may_call: Callable[[str], bool] = lambda _name: True
    """Whether the task's `only` and policies could ever let a capability of this name run."""
    used: tuple[str, ...] = ()
    """The capabilities that the task's model has called, in this turn too. Unlike the journal,
    it takes no round trip, so a hook can look here to see whether it has anything to do."""
    recheck: Callable[[], None] = lambda: None
    """Ends the attempt and asks again if the call was approved on a preview that no longer holds.
    Call it under the lock that guards the change, before changing anything."""
    user: str | None = None
    """The end user whom the task is for."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """The task's labels."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The secrets that the task was submitted with, such as its user's token."""
    file: Callable[[str], File] = _no_file
    """One of the task's files by its name or id, or an earlier call's result by its step."""

    def keep(self, key: str, value: Any) -> None:
        """Keep a JSON value with the task, for its later calls and turns on any worker."""
        self.note(_KEPT, {"key": key, "value": value})

    @property
    def kept(self) -> dict[str, Any]:
        return {e.data["key"]: e.data["value"] for e in self.journal() if e.type == _KEPT}

    def others(self, capability: str | None = None) -> list["OtherCall"]:
        """List the task's other calls that have run or still may, of one capability or of all.

        The list includes this turn's calls and those of the whole `family`. So parallel calls and
        subtasks can't get around a limit.
        """
        found: list[OtherCall] = []
        logs = self.family() or {self.task_id: CallLog().updated(self.journal())}
        for task_id, log in logs.items():
            calls = log.of(capability)
            calls.pop(self.id.removeprefix(journal.step_id(task_id, "")), None)
            found += calls.values()
        return found


@dataclass(frozen=True)
class OtherCall:
    step: str
    capability: str
    arguments: Arguments
    """As the model sent them or the approver edited them, converted to the schema's types."""
    result: "Result | None" = None


class CallLog:
    """A task's calls that have run or still may. Many calls of a turn can read one log, and each
    event is read once."""

    _lock = Lock()

    def __init__(self) -> None:
        self._seen = 0
        self._calls: dict[str | None, dict[str, OtherCall]] = {None: {}}
        """By capability and step. None has them all."""
        self._started: set[str] = set()

    def of(self, capability: str | None) -> dict[str, OtherCall]:
        """Return a copy of one capability's calls, or of all, by step."""
        with self._lock:
            return self._calls.get(capability, {}).copy()

    def updated(self, whole: Sequence[EventLike]) -> Self:
        """Take in the events of the journal that are new."""
        from chordal.core import events  # Its classes need this module's.

        with self._lock:
            for event in map(events.typed, whole[self._seen :]):
                step, known = event.step, self._calls[None].get(event.step)
                match event:
                    case events.Called():
                        self._put(OtherCall(step, event.capability, event.arguments))
                    case _ if not known:
                        pass
                    case events.Retried():
                        self._started.add(step)
                    case events.Decided() if event.decision.arguments is not None:
                        self._put(replace(known, arguments=event.decision.arguments))
                    case events.Returned(error=True, seconds=None) if step not in self._started:
                        # It was invalid or denied, and no worker ran it.
                        del self._calls[None][step], self._calls[known.capability][step]
                    case events.Returned():
                        self._put(replace(known, result=event.result))
                self._seen += 1
        return self

    def _put(self, call: OtherCall) -> None:
        for key in (None, call.capability):
            self._calls.setdefault(key, {})[call.step] = call


class CallSpec(StepRecord, frozen=True):
    """A call as the ledger keeps it."""

    capability: str
    arguments: Arguments
    definition: str
    """The hash of the definition that the arguments were checked against."""
    approval: Approval = Approval()
    purpose: Literal["turn", "plan", "review"] = "turn"
    """Whose call it is. Code takes a value as a `plan` does. A `review` says what a plan's call
    would do, and doesn't run it."""
    state: Any = None
    answer: Answer | None = None
    bounds: dict[str, Any] | None = None
    """The task's `Permissions`, unless it is unrestricted."""
    used: tuple[str, ...] = ()
    deferred: tuple[str, ...] = ()
    """A plan's arguments that refer to results in the file store. The call's worker fills them."""
    subtask: str | None = None
    """The task whose ending is this call's result."""
    unserved_since: float | None = None
    """Since when, on Redis's clock, only workers that lack the capability have taken the call."""
    inline: bool = False
    """It calls an SDK's tool, which a worker gets by replaying the agent's code."""
    awaits_signal: bool = False
    interrupted: str | None = None
    """Why the last attempt was cut off, while the capability's `reconcile` is asked about it."""

    @property
    def is_poll(self) -> bool:
        """Whether the attempt follows a `Later`, and so may be repeated whatever its effect."""
        return self.state is not None and self.answer is None


@dataclass(frozen=True)
class Result:
    """A call's result, as the model gets it."""

    content: str
    """The text that the model gets."""
    error: bool = False
    """Whether the call failed."""
    is_json: bool = field(default=False, compare=False, repr=False)
    """Whether `content` encodes a value that is not text."""
    certain: bool = field(default=False, compare=False, repr=False)
    """Whether an error describes all that the call did, as a command's output and exit code do."""
    in_doubt: bool = field(default=False, compare=False, repr=False)
    """Whether the call may have had an effect that this result doesn't report."""
    files: Sequence[File | Attachment] = field(default=(), repr=False)
    """The model gets these with the text, and the task's result lists them."""
    whole: Attachment | None = field(default=None, compare=False, repr=False)
    """The file that has all of a long result. `content` is then only the start."""
    length: int = field(default=0, compare=False, repr=False)
    """The number of characters in `whole`."""

    @classmethod
    def of(
        cls, value: Any, error: bool = False, *, repeatable: bool = True, keep: Keep | None = None
    ) -> Self:
        """Encode a call's value. `keep` stores the files in it, wherever they stand."""
        files: list[Attachment] = []

        def listed(file: File | Attachment) -> dict[str, Any]:
            if not keep:
                raise TypeError("a File can't be returned from here")
            files.append(keep(file))
            return files[-1].listed()

        try:
            if isinstance(value, Result):
                for file in value.files:
                    listed(file)
                value = value.content
            value = as_file(value) if isinstance(value, bytes) else value
            text = value if isinstance(value, str) else serialize(value, listed)
        except Exception as cause:
            logger.error("A capability's result can't be sent to the model.", exc_info=cause)
            problem = f"can't be shown ({type(cause).__name__}: {str(cause)[:2000]})."
            return cls.undelivered(problem, repeatable, error=error)
        if len(text) > MAX_FILE_BYTES:
            problem = f"has {len(text):,} characters and the limit is {MAX_FILE_BYTES:,}."
            return cls.undelivered(problem, repeatable, error=error)
        if len(text) <= MAX_RESULT_CHARS:  # A longer one is mended in pieces, as it is stored.
            text = without_surrogates(text)
        return cls(text, error, not isinstance(value, str), files=tuple(files))

    @classmethod
    def undelivered(
        cls, problem: str, repeatable: bool, start: str = "", error: bool = False
    ) -> Self:
        """Make the result of a call that ran, but whose value can't be given to the model.

        It is an error only if the call is `repeatable`, since a model that is told of an error
        calls again.
        """
        advice = "The capability's developer must fix this."
        advice = advice if repeatable else "Do not call it again to get the result."
        start = start and f" It began:\n{start}"
        text = f"The call ran, but its result {problem} {advice}{start}"
        return cls(without_surrogates(text), error or repeatable, in_doubt=not repeatable)

    @property
    def stored(self) -> tuple[Attachment, ...]:
        """Its files, once they are in the store."""
        return tuple([each for each in self.files if isinstance(each, Attachment)])

    @property
    def value(self) -> Any:
        """The capability's return value as JSON types, or the file that has it."""
        if self.whole:
            return self.whole.listed()
        try:
            return from_json(self.content) if self.is_json else self.content
        except ValueError:  # A hook has rewritten it.
            return self.content


def reads_as_error(result: Result) -> bool:
    """Say whether a model is told that the call failed.

    A model answers an error by calling again, so it is not told that if the call may have run.
    """
    return result.error and not result.in_doubt


@dataclass(frozen=True)
class Question:
    """Returned by a capability to ask a person. The answer becomes the call's result.

    With a `state`, the capability is instead called again, with `call.state` and `call.answer`.
    """

    text: str
    """The question."""
    choices: tuple[str, ...] = ()
    """The answers to offer."""
    state: Any = None
    """A JSON value, which the next attempt gets as `call.state`."""

    def __post_init__(self) -> None:
        storable(lambda: to_json(self.state))


@dataclass(frozen=True)
class Later:
    """Return this from a capability to be called again after `seconds`, with `call.state` set.

    No thread is used in between. The later attempts may be repeated.
    """

    seconds: float
    """How long to wait before the next attempt."""
    state: Any = True
    """A JSON value, which the next attempt gets as `call.state`."""

    def __post_init__(self) -> None:
        if not isfinite(self.seconds):
            raise ValueError("`Later` needs a finite number of seconds")
        storable(lambda: to_json(self.state))


@dataclass(frozen=True)
class Signal:
    """Return this from a capability to wait for a signal. Its value becomes the call's result.

    The call fails if no signal comes within `seconds`. No thread is used while it waits.
    """

    name: str
    """The name of the signal to wait for."""
    seconds: float | None = None
    """The longest wait. By default, the wait lasts as long as the task."""

    def __post_init__(self) -> None:
        check_wait(self.name, self.seconds)


def check_wait(name: object, seconds: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= 255):
        raise ValueError(f"A signal's name is text of 1 to 255 characters, not {name!r:.80}.")
    if seconds is not None and not (isinstance(seconds, int | float) and 0 <= seconds < 1e9):
        raise ValueError(f"A wait takes a number of seconds from 0 to 1e9, not {seconds!r:.80}.")

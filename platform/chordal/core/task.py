"""A task: what was asked, of whom, and how it ended."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from enum import StrEnum
from hashlib import sha256
from math import isfinite
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import to_json

from chordal.core.agent import MAX_OFFERED, Agent
from chordal.core.errors import TaskCancelled, failure_class
from chordal.core.files import MAX_FILES, Attachment, File
from chordal.core.limits import DEFAULT_LIMITS, Account, Limits, Usage
from chordal.core.permissions import UNRESTRICTED, Permissions
from chordal.core.plan import Plan
from chordal.core.record import STORED, Record, StepRecord, as_text
from chordal.core.secrets import MIN_TASK_SECRET_CHARS

MAX_REQUEST_BYTES = 2_000_000
DEFAULT_SEARCH = 5
SEARCHED_ERROR_CHARS = 1000
MIN_ID_CHARS = 6
"""The least of an id that a search finds. Shorter text begins some of a million ids by chance."""
Name = Annotated[str, StringConstraints(min_length=1, max_length=255, pattern=r"^[^\x00]*$")]
Key = Annotated[Name, BeforeValidator(lambda key: str(key) if type(key) is int else key)]
"""A name that may be given as a number, since it is often a database's primary key."""

MAX_LABELS = 32
LabelKey = Annotated[str, StringConstraints(min_length=1, max_length=64, pattern=r"^[^\x00=]*$")]
Metadata = dict[str, str | bool | int | float]
SecretText = Annotated[str, StringConstraints(min_length=MIN_TASK_SECRET_CHARS, max_length=16_384)]
"""A shorter secret would be found, and redacted, all over ordinary text."""


def labels(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Metadata is searched as text, so that `order=7` finds the number and the text alike."""
    return {key: as_text(value) for key, value in metadata.items()}


def _as_seconds(value: Any) -> Any:
    if isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            value = value.strip()
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            raise ValueError("expected a time such as 2027-01-31 or 2027-01-31T09:00Z") from None
    if type(value) is date:
        value = datetime.combine(value, time())
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    return value


Moment = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_as_seconds)]
"""Seconds since the epoch. It may be given as a date or a time, in UTC unless it has a zone."""


class State(StrEnum):
    QUEUED = "queued"  # Admitted; the model has not replied yet.
    RUNNING = "running"
    HELD = "held"  # At least one hold is open.
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


WORDS = ("prompt", "input", "system", "history")
"""The fields of a request that hooks may mask and rewrite."""


class EarlierMessage(Record):
    role: Literal["user", "assistant"]
    """Who said it."""
    content: str
    """The text."""


class Request(Record):
    """The fields of `chordal.run`."""

    prompt: str | None = None
    """What the task is to do."""
    agent: Name | None = None
    """The agent's name, or `auto` to have one chosen."""
    input: dict[str, Any] | None = None
    """The typed input, for an agent that takes one."""
    files: tuple[Attachment, ...] = Field((), max_length=MAX_FILES)
    """Files for the task. Each has a `name` and `data`, or the `id` of an upload."""
    system: str | None = None
    """Instructions for the model, which follow the agent's."""
    model: Name | None = None
    """The model's name. It overrides the agent's."""
    stream: bool = False
    """Whether the replies' text is sent to listeners as it is written."""
    capabilities: tuple[str, ...] | None = Field(None, max_length=MAX_OFFERED)
    """The names of capabilities to offer, besides the agent's."""
    search: int | None = Field(None, ge=0, le=MAX_OFFERED)
    """How many more capabilities a search adds. It overrides the agent's number."""
    tenant: Key | None = None
    """The tenant that the task belongs to."""
    user: Key | None = None
    """The end user whom the task is for, within its tenant."""
    metadata: dict[LabelKey, Any] = Field({}, max_length=MAX_LABELS)
    """Labels that lists and statistics can be filtered by."""
    secrets: dict[Name, SecretText] = Field({}, max_length=32, exclude=True, repr=False)
    """For `call.secrets`. No stored form of the request has them."""
    priority: int = Field(0, ge=-100, le=100)
    """Higher goes first. Subtasks inherit it."""
    context: dict[str, Any] = Field(default_factory=dict)
    """JSON data for capabilities and hooks. The model can't see or change it."""
    conversation: Key | None = None
    """The name of a conversation. The model sees its earlier tasks."""
    history: tuple[EarlierMessage, ...] = ()
    """What was said before the prompt, elsewhere. Oldest first."""
    require_approval: bool = False
    """Whether the task waits for a person before it starts."""
    idempotency_key: Key | None = None
    """A later task with the same key gets this task's result, and doesn't run."""
    limits: Limits = Limits()
    """The task's limits. They override the agent's."""
    plan: Plan | None = None
    """In place of a prompt: calls to run with no model."""
    dry_run: bool = False
    """The output is the plan's `Radius`, and no call runs."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @field_validator("metadata")
    @classmethod
    def _has_labels(cls, metadata: dict[str, Any]) -> dict[str, Any]:
        for key, value in metadata.items():
            if isinstance(value, str):
                if len(value) > 255 or "\0" in value:
                    raise ValueError(f"{key!r} may have 255 characters at most, and no NUL")
            elif not isinstance(value, int | float) or not (abs(value) < 1e30 and isfinite(value)):
                raise ValueError(f"{key!r} must be text, a number or a boolean; or use `context`")
        return metadata

    @model_validator(mode="after")
    def _asks_something_storable(self, info: ValidationInfo) -> Self:
        if info.context is STORED:
            return self
        if self.plan and (self.prompt or self.input is not None):
            raise ValueError("give a plan or a prompt, not both")
        if self.plan and self.history:
            raise ValueError("a plan has no model to read a history")
        if self.dry_run and not self.plan:
            raise ValueError("only a plan can have a dry run")
        if self.input is None and not (self.plan or self.files or (self.prompt or "").strip()):
            raise ValueError("the prompt is empty; give a prompt, or an agent and its input")
        self.check_size(MAX_REQUEST_BYTES)
        return self

    @property
    def text(self) -> str:
        """The first user message."""
        if self.plan:
            return ("Dry run: " if self.dry_run else "") + self.plan.text
        given = None if self.input is None else to_json(self.input).decode()
        text = "\n\n".join(part for part in (self.prompt, given) if part)
        return text or ", ".join(each.name for each in self.files)

    @property
    def plan_key(self) -> str | None:
        return self.plan.key if self.plan and not self.dry_run else None


@dataclass(frozen=True)
class Subtask:
    """Returned by a capability to have an agent do the work. Its output is the call's result."""

    agent: str
    """The name of the agent that does the work."""
    prompt: str | None = None
    """The subtask's prompt."""
    input: dict[str, Any] | None = None
    """The subtask's typed input."""
    files: Sequence[File | Attachment] = ()
    """More files for the subtask. It also gets those that its prompt or input names."""


class Parent(Record):
    """The call that a subtask serves."""

    id: str
    step: str
    hash: str
    depth: int
    """1 for a subtask of a submitted task."""


class Scope(StepRecord, frozen=True):
    """Whom a task is for: the few fields that each of its steps and messages carries."""

    id: str
    """The task's id."""
    root_id: str | None = None
    """The root of the Celery workflow that the task is part of."""
    tenant: str | None = None
    """The tenant that the task belongs to."""
    context: dict[str, Any] = {}
    """The request's `context`."""
    trace: dict[str, str] = {}
    """W3C trace context headers."""
    user: str | None = None
    """The end user whom the task is for."""
    conversation: str | None = None
    """A subtask has that of its parent here, for its holds."""
    metadata: dict[str, Any] = {}
    """The task's labels."""
    priority: int = 0
    """The task's priority. Higher goes first."""
    secrets: dict[str, str] = {}
    """The task's secrets. The ledger drops them as the task ends."""

    def __repr__(self) -> str:
        return f"Scope(id={self.id!r}, tenant={self.tenant!r})"  # Not the secrets.


class Origin(Record):
    """The task that a retry or a fork goes on from, and how many of its turns it takes over."""

    id: str
    turns: int


Wording = Literal["original", "rewritten", "withheld"]


class Task(Record):
    id: Name
    request: Request
    agent: Agent = Agent()
    """The definition that the task started with, and keeps."""
    origin: Origin | None = None
    team: tuple[Agent, ...] = ()
    """The definitions of every agent that the task can be handed to."""
    parent: Parent | None = None
    schedule: str | None = None
    """The name of the schedule that submitted the task."""
    refused: bool = False
    """It never ran, and `request` has only its prompt and tenant."""
    message_id: str | None = None
    """The delivery tag of the Celery message that submitted it, which a redelivery has too."""
    inherited: Permissions = UNRESTRICTED
    """The permissions from its parent, or from the schedule that submitted it."""
    accounts: tuple[Account, ...] = ()
    """What each of its requests must reserve against: the limits of its ancestors."""
    wording: Wording = "original"
    """Whether hooks have rewritten the request, or the task ended before they could."""
    spawned_as: str | None = None
    """Of a subtask whose request has been changed: the hash that its parent knows it by."""

    def reworded(self, request: Request, wording: Wording) -> Self:
        known_as = self.hash if self.parent else None
        return self.replace(request=request, wording=wording, spawned_as=known_as)

    @property
    def hash(self) -> str:
        """SHA-256 over the parent's hash and the request."""
        if self.spawned_as:
            return self.spawned_as
        fields = self.request.sparse()
        text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        return sha256(f"{self.parent.hash if self.parent else ''}{text}".encode()).hexdigest()

    @property
    def limits(self) -> Limits:
        return self.request.limits.over(self.agent.limits).over(DEFAULT_LIMITS)

    @property
    def named(self) -> tuple[str, ...]:
        """The capabilities that are offered without a search."""
        return tuple(dict.fromkeys((*self.agent.capabilities, *(self.request.capabilities or ()))))

    @property
    def search(self) -> int:
        for count in (self.request.search, self.agent.search):
            if count is not None:
                return count
        return 0 if self.named else DEFAULT_SEARCH


class Outcome(Record):
    """How a task ended."""

    state: State
    """`succeeded`, `failed` or `cancelled`."""
    output: Any = None
    """The task's answer, if it succeeded."""
    error: str | None = None
    """Why the task didn't succeed, as a message for people."""
    code: str | None = None
    """Why the task didn't succeed, as a `Code` for programs."""
    limit: float | None = None
    """The limit on turns, tokens or cost that it reached."""
    turns: int = 0
    """How many times a model has replied."""
    usage: Usage = Usage()
    """The tokens and the cost of the task, with those of its subtasks."""
    files: tuple[Attachment, ...] = ()
    """The files that the task's calls returned."""
    whole: Attachment | None = Field(None, exclude_if=lambda whole: whole is None)
    """The file that has a subtask's long output. `output` then describes the file."""
    original: str | None = None
    """The earlier task with the same idempotency key, whose outcome this is."""

    def result(self, task_id: str) -> dict[str, Any]:
        """Return the result that the submitter gets. Raises unless the task succeeded."""
        if self.state is State.CANCELLED:
            raise TaskCancelled(self.error)
        if self.state is State.FAILED:
            raise failure_class(self.code)(self.error, code=self.code)
        files = {"files": [each.listed() for each in self.files]} if self.files else {}
        return {
            "id": self.original or task_id,
            "output": self.output,
            "turns": self.turns,
            "usage": self.usage.plain(),
            **files,
        }


class Summary(Record):
    """A task in a list."""

    id: str
    """The task's id."""
    state: State
    """Where the task stands."""
    agent: str
    """The name of the agent that the task started with."""
    prompt: str
    """The first 200 characters of the prompt."""
    tenant: str | None = None
    """The tenant that the task belongs to."""
    conversation: str | None = None
    """The name of the task's conversation."""
    created: float
    """When the task was submitted, in seconds since the epoch."""
    finished: float | None = None
    """When the task ended, in seconds since the epoch."""
    turns: int = 0
    """How many times a model has replied."""
    usage: Usage = Usage()
    """The tokens and the cost of the task, with those of its subtasks."""
    error: str | None = None
    """Why the task didn't succeed, as a message for people."""
    code: str | None = None
    """Why the task didn't succeed, as a failure code for programs."""
    user: str | None = None
    """The end user whom the task is for."""
    metadata: Metadata = Field(default_factory=dict)
    """The task's labels."""


class Selection(Record):
    """What lists and statistics can both be filtered by."""

    agent: str | None = None
    """Only this agent's tasks."""
    tenant: str | None = None
    """Only this tenant's tasks."""
    user: Key | None = None
    """Only this user's tasks."""
    metadata: tuple[str, ...] = Field((), max_length=MAX_LABELS)
    """Each is `key=value`, and all must match. It may be given as a dictionary."""
    after: Moment | None = None
    """Only the tasks that were submitted at this time or later."""
    before: Moment | None = None
    """Only those that were submitted earlier. For a list's next page, the last `created`."""

    @field_validator("metadata", mode="before")
    @classmethod
    def _as_pairs(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return [f"{key}={value}" for key, value in labels(given).items()]
        return given or ()

    @field_validator("metadata")
    @classmethod
    def _are_pairs(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        if not all("=" in pair for pair in pairs):
            raise ValueError("expected key=value")
        return pairs

    @property
    def labels(self) -> list[tuple[str, str]]:
        return [pair.partition("=")[::2] for pair in self.metadata]


class TaskFilter(Selection):
    """Which tasks to list. They come newest first."""

    state: State | None = None
    """Only the tasks in this state."""
    code: str | None = None
    """Only the tasks that ended with this failure code."""
    conversation: str | None = None
    """Only the tasks of this conversation."""
    text: str | None = None
    """Part of the summary's prompt or error, in any letter case, or the start of its id."""
    search_errors: bool = True
    """Whether `text` is also looked for in errors."""
    limit: int = Field(50, gt=0, le=1000)
    """The most tasks to return."""

    def admits(self, task: Summary) -> bool:
        return (
            all(
                getattr(self, name) in (None, getattr(task, name))
                for name in ("state", "code", "agent", "tenant", "user", "conversation")
            )
            and (not self.text or self._finds(self.text, task))
            and (not self.metadata or labels(task.metadata).items() >= set(self.labels))
            and (self.before is None or task.created < self.before)
            and (self.after is None or task.created >= self.after)
        )

    def _finds(self, text: str, task: Summary) -> bool:
        error = (task.error or "")[:SEARCHED_ERROR_CHARS] if self.search_errors else ""
        is_id = len(text) >= MIN_ID_CHARS and task.id.startswith(text)
        return is_id or any(text.lower() in each.lower() for each in (task.prompt, error))

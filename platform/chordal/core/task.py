"""A task: what was asked, of whom, and how it ended."""

from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, model_validator
from pydantic_core import to_json

from chordal.core.agent import MAX_OFFERED, Agent
from chordal.core.errors import TaskCancelled, TaskFailed
from chordal.core.limits import DEFAULT_LIMITS, Limits, Usage
from chordal.core.record import Record

MAX_REQUEST_BYTES = 2_000_000
DEFAULT_SEARCH = 5
Name = Annotated[str, StringConstraints(min_length=1, max_length=255, pattern=r"^[^\x00]*$")]


class State(StrEnum):
    QUEUED = "queued"  # Admitted; the model has not replied yet.
    RUNNING = "running"
    HELD = "held"  # At least one hold is open.
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Request(Record):
    """The fields of `chordal.run`."""

    prompt: str | None = None
    agent: Name | None = None
    input: dict[str, Any] | None = None
    system: str | None = None
    model: Name | None = None
    stream: bool = False
    capabilities: tuple[str, ...] | None = Field(None, max_length=MAX_OFFERED)
    search: int | None = Field(None, ge=0, le=MAX_OFFERED)
    tenant: Name | None = None
    context: dict[str, Any] = {}
    conversation: Name | None = None
    require_approval: bool = False
    idempotency_key: Name | None = None
    limits: Limits = Limits()

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @model_validator(mode="after")
    def _asks_something_storable(self) -> Self:
        if self.input is None and not (self.prompt or "").strip():
            raise ValueError("the prompt is empty; give a prompt, or an agent and its input")
        self.check_size(MAX_REQUEST_BYTES)
        return self

    @property
    def text(self) -> str:
        """The first user message."""
        given = None if self.input is None else to_json(self.input).decode()
        return "\n\n".join(part for part in (self.prompt, given) if part)


class Scope(Record):
    """The little of a task that each of its steps and messages needs."""

    id: str
    root_id: str | None = None
    """The root of the Celery workflow that the task is part of."""
    tenant: str | None = None
    context: dict[str, Any] = {}
    trace: dict[str, str] = {}
    """W3C trace context headers."""


class Task(Record):
    id: Name
    request: Request
    agent: Agent = Agent()
    """The definition that the task started with, and keeps."""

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
    state: State
    output: Any = None
    error: str | None = None
    turns: int = 0
    usage: Usage = Usage()
    original: str | None = None
    """The earlier task with the same idempotency key, whose outcome this is."""

    def result(self, task_id: str) -> dict[str, Any]:
        """What the submitter gets. Raises unless the task succeeded."""
        if self.state is State.CANCELLED:
            raise TaskCancelled(self.error)
        if self.state is State.FAILED:
            raise TaskFailed(self.error)
        return {
            "id": self.original or task_id,
            "output": self.output,
            "turns": self.turns,
            "usage": self.usage.plain(),
        }


class Summary(Record):
    """A task in a list."""

    id: str
    state: State
    agent: str
    prompt: str
    """Its first 200 characters."""
    tenant: str | None = None
    conversation: str | None = None
    created: float
    finished: float | None = None
    turns: int = 0
    usage: Usage = Usage()
    error: str | None = None


class TaskFilter(Record):
    """Which tasks to list. They come newest first."""

    state: State | None = None
    agent: str | None = None
    tenant: str | None = None
    conversation: str | None = None
    text: str | None = None
    """Part of the summary's prompt, in any letter case."""
    before: float | None = None
    """For the next page: the `created` of this page's last task."""
    limit: int = Field(50, gt=0, le=1000)

    def admits(self, task: Summary) -> bool:
        return (
            all(
                getattr(self, name) in (None, getattr(task, name))
                for name in ("state", "agent", "tenant", "conversation")
            )
            and (self.text or "").lower() in task.prompt.lower()
            and (self.before is None or task.created < self.before)
        )

"""A task or call that waits for a person, and what the person decided."""

from datetime import UTC, datetime, timedelta
from secrets import token_hex
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from chordal.core.blast_radius import Radius
from chordal.core.call import MAX_RESULT_CHARS, Arguments
from chordal.core.record import Record
from chordal.core.task import Key, Metadata, Name, Scope

Kind = Literal["approval", "question", "interrupted"]
Verdict = Literal["approved", "denied", "answered", "closed", "overtaken", "pending"]
"""`closed`: nobody decided, because the task ended or the call's result came after all.
`overtaken`: nobody decided, because a message was said to the task.
`pending` is never stored: it answers an approval after which the hold needs more people."""

EXPIRY = "expiry"
"""Who denies a hold that nobody decided in time."""


class Hold(Record):
    """A task or call that waits for a person's decision."""

    id: str
    """The id by which the hold is decided."""
    kind: Kind
    """Whether it waits for an approval, an answer, or a decision on a call that was cut off."""
    task_id: str
    """The id of the task that waits."""
    step: str
    """The turn or the call that waits, such as `3` or `3.0`."""
    tenant: str | None = None
    """The tenant that the task belongs to."""
    user: str | None = None
    """The end user whom the task is for."""
    conversation: str | None = None
    """The name of the task's conversation."""
    metadata: Metadata = {}
    """The task's labels. The tenant, user and conversation are also the task's."""
    capability: str | None = None
    """The held call's capability. None if the whole task is held."""
    arguments: Arguments = {}
    """The call's arguments, with their defaults. For a whole task, what it asks for."""
    reason: str
    """Why it is held. For a question, this is the question."""
    choices: tuple[str, ...] = ()
    """The answers that a question offers."""
    preview: str | None = None
    """What the call would do, such as a diff."""
    definition: str | None = None
    """The hash of the capability's definition. An approval is valid only for this definition."""
    radius: Radius | None = None
    """For a plan: every call, and what it touches."""
    approvers: tuple[str, ...] = ()
    """Who may approve or answer. They are stored on the hold, so that the rule also applies to a
    client that has no project file."""
    approvers_from: str | None = None
    """The function that chose the approvers. If it is set, empty `approvers` means nobody."""
    barred: tuple[str, ...] = ()
    """Who may not approve it: the user who asked."""
    people: int = 1
    """How many different people must approve."""
    approved_by: tuple[str, ...] = ()
    """Who has approved so far, if several people must. Only lists of open holds fill it in."""
    created_at: datetime
    """When the hold opened."""
    expires_at: datetime
    """When the hold is denied, if nobody has decided it."""

    @classmethod
    def open(cls, scope: Scope, step: str, seconds: float, **fields: Any) -> Self:
        now = datetime.now(UTC)
        return cls(
            id=token_hex(6),
            task_id=scope.id,
            step=step,
            tenant=scope.tenant,
            user=scope.user,
            conversation=scope.conversation,
            metadata=scope.metadata,
            created_at=now,
            expires_at=now + timedelta(seconds=seconds),
            **fields,
        )

    @property
    def is_for_budget(self) -> bool:
        """Whether it holds a task whose tenant has used up its budget."""
        return self.capability is None and "budget" in self.arguments

    def opened_at(self, time: datetime) -> Self:
        """The same hold, open for as long, from this time on."""
        return self.replace(created_at=time, expires_at=time + (self.expires_at - self.created_at))


class HoldFilter(Record):
    task_id: str | None = None
    """Only the holds of this task."""
    tenant: Name | None = None
    """Only this tenant's holds."""
    user: Key | None = None
    """Only the holds of this user's tasks."""
    or_approver: bool = False
    """With `user`: also the holds that name that user as an approver."""
    offset: int = Field(0, ge=0, le=10**9)
    """How many holds to skip."""
    limit: int = Field(100, gt=0, le=10_000)
    """The most holds to return."""

    def admits(self, hold: Hold) -> bool:
        is_asked = self.or_approver and self.user in hold.approvers
        return self.tenant in (None, hold.tenant) and (self.user in (None, hold.user) or is_asked)


class Decision(Record):
    """A person's decision on a hold."""

    hold_id: str
    """The id of the hold."""
    verdict: Verdict
    """What was decided, or why the hold closed without a decision."""
    by: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=255)]
    """Who decided."""
    at: datetime
    """When it was decided."""
    arguments: Arguments | None = None
    """The edited arguments. The hold keeps the model's own."""
    value: Any = None
    """The answer to a question, or the result of an interrupted call."""
    note: str | None = None
    """What the person added. For a denied call, the model sees it."""
    also_by: tuple[str, ...] = ()
    """The others who approved, if the hold needs several people."""
    missing: int = 0
    """How many more people a `pending` approval waits for."""

    @model_validator(mode="after")
    def _fits_its_verdict(self) -> Self:
        if self.arguments is not None and self.verdict != "approved":
            raise ValueError("only an approval takes `arguments`")
        if (self.value is not None) != (self.verdict == "answered"):
            raise ValueError("an answer needs a `value`, and nothing else takes one")
        self.check_size(MAX_RESULT_CHARS)
        return self

    def repeats(self, other: "Decision") -> bool:
        mine = (self.verdict, self.arguments, self.value)
        return mine == (other.verdict, other.arguments, other.value)

    def __str__(self) -> str:
        people = " and ".join((*self.also_by, self.by))
        who = "because it expired" if self.by == EXPIRY else f"by {people}"
        if self.verdict == "overtaken":
            return f"overtaken by a message from {self.by}"
        if self.missing:
            return f"approved {who}, and waits for {self.missing} more"
        return f"{self.verdict} {who}" + (f": {self.note}" if self.note else "")

"""Notifications: who wants to hear of what, and what they are told."""

from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, StringConstraints, model_validator

from chordal.core.record import Record
from chordal.core.schedule import Timing
from chordal.core.task import Name

Topic = Literal["held", "failed", "succeeded", "cancelled", "budget"]
SLACK = "slack"
"""The mailbox that `chordal slack` empties, since only it has the tokens."""
GIVE_UP_SECONDS = 7 * 24 * 3600
SlackUser = Annotated[str, StringConstraints(pattern=r"^[UW][A-Z0-9]+$")]


class Receiver(Record):
    webhook: str | None = None
    secret: str | None = Field(None, repr=False)
    celery: Name | None = None
    queue: Name = "celery"
    broker: str | None = Field(None, repr=False)
    slack: str | None = Field(None, pattern=r"^#?[\w.-]+$")
    urgent: tuple[Topic, ...] = ("held", "failed", "budget")
    gathered: tuple[Topic, ...] = Field(get_args(Topic), alias="digest")
    """The topics of digests. Urgent topics are left out of them."""
    digest_at: Timing | None = None
    tenant: Name | None = None

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if sum(map(bool, (self.webhook, self.celery, self.slack))) != 1:
            raise ValueError("give one of `webhook`, `celery` and `slack`")
        if bool(self.webhook) != bool(self.secret):
            raise ValueError(
                "a `webhook` needs a `secret` to sign with, and nothing else takes one"
            )
        if not self.celery and {"queue", "broker"} & self.model_fields_set:
            raise ValueError("`queue` and `broker` go with `celery`")
        if self.queue.startswith("chordal."):
            raise ValueError("the `queue` must be one of your own")
        return self

    def mailbox(self, name: str) -> str:
        return SLACK if self.slack else f"to:{name}"

    def next_digest(self, now: float) -> int:
        return (self.digest_at or Timing(cron="0 9 * * *")).after(now)


class SlackSettings(Record):
    users: tuple[SlackUser, ...] = ()
    """Who may submit tasks and use commands."""
    approvers: tuple[SlackUser, ...] | None = None
    """Who may decide holds. By default, the users."""
    agent: Name | None = None
    tenant: Name | None = None


@dataclass(frozen=True)
class Follow:
    """Returned by a Slack command to have a task's holds and result posted in the thread."""

    task_id: str
    """The id of the task to follow."""


class Notice(Record):
    """A notification on its way. It holds only ids, so erasing a task erases what it would say."""

    id: str = ""
    topic: Literal[Topic, "digest"]
    subject: str = ""
    """The id of the hold or the task. Of a budget, the `BudgetWarning` itself."""
    at: float
    to: str = ""
    """The address, in a mailbox that serves several."""
    counts: dict[str, int] = {}
    items: tuple["Notice", ...] = ()

    def addressed(self, mailbox: str, to: str) -> Self:
        """Address the notice, and give it an id that is the same on every worker."""
        digest = sha256(f"{mailbox}|{to}|{self.topic}|{self.subject}|{self.at}".encode())
        return self.replace(id=f"msg_{digest.hexdigest()[:32]}", to=to)

    def payload(self, data: dict[str, Any]) -> dict[str, Any]:
        types = {"held": "hold.opened", "budget": "budget.warning", "digest": "digest"}
        type = types.get(self.topic, f"task.{self.topic}")
        timestamp = datetime.fromtimestamp(self.at, UTC).isoformat()
        return {"id": self.id, "type": type, "timestamp": timestamp, "data": data}

    def pause(self, now: float) -> float:
        """Return the seconds until the next attempt. They grow with the notice's age."""
        return min(max((now - self.at) / 2, 1), 3600)

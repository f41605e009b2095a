"""A schedule: a task or plan that is submitted at set times."""

import uuid
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import StringConstraints, field_validator, model_validator

from chordal.core.plan import Plan
from chordal.core.policy import Rule
from chordal.core.record import Record
from chordal.core.task import Request, State
from chordal.core.timing import Timing

LATE_SECONDS = 60
"""A time counts as missed once it is this far back, so a restart misses none."""
Label = Annotated[str, StringConstraints(pattern=r"^\w[\w .-]*$", max_length=100)]


class Schedule(Timing):
    name: Label = "schedule"
    task: Request | None = None
    """The fields of `chordal.run`, or a prompt."""
    plan: Plan | None = None
    autonomy: Literal["scheduled"] | None = None
    preapproved: tuple[Rule, ...] = ()
    """What runs unasked at the `scheduled` level."""
    missed: Literal["latest", "all", "none"] = "latest"
    """Which of the times that passed while no worker ran still fire."""
    enabled: bool = True

    @field_validator("task", mode="before")
    @classmethod
    def _text_is_a_prompt(cls, task: Any) -> Any:
        return {"prompt": task} if isinstance(task, str) else task

    @model_validator(mode="after")
    def _asks_one_thing(self) -> Self:
        if (self.task is None) == (self.plan is None):
            raise ValueError("give either a `task` or a `plan`")
        if self.request.idempotency_key:
            raise ValueError("with an `idempotency_key`, the task would only run the first time")
        return self

    @property
    def request(self) -> Request:
        return self.task or Request(plan=self.plan)

    def task_id(self, due: int) -> str:
        """The same on every worker, which is what makes a time fire once."""
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"schedule {self.name} {due}"))

    def next_to_fire(self, due: int, now: float) -> int:
        """`due`, or a later time if that one was missed and is to be left out."""
        if self.missed == "all" or now - due <= LATE_SECONDS:
            return due
        recent = self.after(now - LATE_SECONDS)
        return recent if recent <= now or self.missed == "none" else self.latest(due, now)


class Standing(Record):
    """A schedule in a list."""

    schedule: Schedule
    next: datetime | None = None
    """In its time zone. It is in the past while a missed time waits for a worker."""
    last_task: str | None = None
    last_state: State | None = None

"""Schedules: a cron expression in a time zone, and the request that it submits."""

import re
import uuid
from datetime import datetime
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import StringConstraints, field_validator, model_validator

from chordal.core.errors import unknown
from chordal.core.plan import Plan
from chordal.core.policy import Rule
from chordal.core.record import Record
from chordal.core.task import Request, State

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_DAYS = ["sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday"]
_MONTHS = [
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
]
_FIELDS: list[tuple[range, list[str]]] = [
    (range(60), []),
    (range(60), []),
    (range(24), []),
    (range(1, 32), []),
    (range(1, 13), _MONTHS),
    (range(7), _DAYS),
]
"""Each field's values and their names, starting with the optional seconds."""


def standard_form(cron: str) -> str:
    """Spell out nicknames, names, `?` and ranges that wrap around. A mistake stays as it is."""
    text = cron.strip().lower()
    fields = _NICKNAMES.get(text, text).split()
    if len(fields) not in (5, 6):
        return cron
    kinds = _FIELDS[-len(fields) :]
    return " ".join(_field(field, *kind) for field, kind in zip(fields, kinds, strict=True))


def _field(field: str, values: range, names: list[str]) -> str:
    def number(word: re.Match[str]) -> str:
        found = (
            value for value, name in zip(values, names, strict=False) if name.startswith(word[0])
        )
        return str(next(found, word[0]))

    def unwrapped(span: re.Match[str]) -> str:
        first, last, step = int(span[1]), int(span[2]), int(span[3] or 1)
        if names is _DAYS and first == 7 and last < 7:  # Sunday is both 0 and 7.
            return f"0-{last}/{step}"
        if first <= last or first not in values or last not in values or not step:
            return span[0]
        around = [*range(first, values.stop), *range(values.start, last + 1)]
        return ",".join(map(str, around[::step]))

    numbered = re.sub(r"[a-z]{3,}", number, "*" if field == "?" else field)
    return re.sub(r"(?<![^,])(\d{1,2})-(\d{1,2})(?:/(\d{1,2}))?(?![^,])", unwrapped, numbered)


class Timing(Record):
    cron: str
    timezone: str = "UTC"

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        from cronsim import CronSim, CronSimError

        try:
            CronSim(standard_form(cron), datetime.now())
        except CronSimError as error:
            example = '"0 9 * * mon-fri": minute, hour, day, month, weekday'
            raise ValueError(f"{str(error).lower()}. Write it as {example}") from None
        return cron

    @field_validator("timezone")
    @classmethod
    def _is_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (LookupError, ValueError, OSError):
            zones = {zone.lower(): zone for zone in available_timezones()}
            if zone := zones.get(name.strip().lower().replace(" ", "_")):
                return zone
            raise ValueError(unknown("time zone", name, zones.values())) from None
        return name

    @model_validator(mode="after")
    def _ever_comes(self) -> Self:
        try:
            self.after(datetime.now().timestamp())
        except StopIteration:
            raise ValueError(f"{self.cron!r} matches no day") from None
        return self

    @property
    def key(self) -> str:
        return f"{self.cron} {self.timezone}"

    def local(self, moment: float) -> datetime:
        return datetime.fromtimestamp(moment, ZoneInfo(self.timezone))

    def after(self, moment: float) -> int:
        """The first time later than this one."""
        from cronsim import CronSim

        times = CronSim(standard_form(self.cron), self.local(moment))
        # In an hour that the clocks repeat, a fixed time means its first pass, which may be over.
        return next(at for time in times if (at := int(time.timestamp())) > moment)

    def latest(self, first: int, now: float) -> int:
        """The last time from `first`, which is one, up to now. Bisects, as there may be many."""
        low, high = first - 1, int(now)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.after(middle) <= now else (low, middle)
        return self.after(low)


LATE_SECONDS = 60
"""A time counts as missed once it is this far back, so a restart misses none."""
Label = Annotated[str, StringConstraints(pattern=r"^\w[\w .-]*$", max_length=100)]


class Schedule(Timing):
    """A task or a plan that is submitted at set times."""

    name: Label = "schedule"
    """Its name in lists. In the project file, the entry's key is the name."""
    task: Request | None = None
    """The fields of `chordal.run`, or a prompt."""
    plan: Plan | None = None
    """A plan to submit, in place of a `task`."""
    autonomy: Literal["scheduled"] | None = None
    """Set this to `scheduled` for `preapproved` to apply."""
    preapproved: tuple[Rule, ...] = ()
    """What runs without approval at the `scheduled` level."""
    missed: Literal["latest", "all", "none"] = "latest"
    """Which of the times that passed while no worker ran still fire."""
    enabled: bool = True
    """Whether it submits anything."""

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
        """Return a due time's task id. It is the same on every worker, so each time fires once."""
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"schedule {self.name} {due}"))

    def next_to_fire(self, due: int, now: float) -> int:
        """`due`, or a later time if that one was missed and is to be left out."""
        if self.missed == "all" or now - due <= LATE_SECONDS:
            return due
        recent = self.after(now - LATE_SECONDS)
        return recent if recent <= now or self.missed == "none" else self.latest(due, now)


class ScheduleStatus(Record):
    """A schedule in a list."""

    schedule: Schedule
    next: datetime | None = None
    """In its time zone. It is in the past while a missed time waits for a worker."""
    last_task: str | None = None
    last_state: State | None = None

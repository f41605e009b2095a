"""What tenants may use, and the limits that a capability's calls share across tasks."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import ROUND_CEILING, Decimal, InvalidOperation
from hashlib import sha256
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator
from pydantic_core import to_json

from chordal.core.limits import Account, Unit
from chordal.core.record import Record, pick
from chordal.core.tenants import tenant_id

Count = Annotated[int, Field(ge=0, le=10**13)]
Amount = Annotated[float, Field(ge=0, le=10**9, allow_inf_nan=False)]
WARN_AT = 0.8
"""The share of a budget at which receivers are told."""
SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "month": 31 * 86400}


class Period(NamedTuple):
    """A calendar period in UTC."""

    per: str
    start: datetime

    @classmethod
    def at(cls, per: str, time: float) -> Self:
        if per == "month":
            return cls(per, cls.at("day", time).start.replace(day=1))
        return cls(per, datetime.fromtimestamp(time // SECONDS[per] * SECONDS[per], UTC))

    @property
    def end(self) -> datetime:
        later = self.start + timedelta(seconds=SECONDS[self.per])
        return self.at(self.per, later.timestamp()).start

    def account(self, name: str, unit: Unit, limit: float) -> Account:
        name = f"{name}:{self.per}:{self.start.timestamp():.0f}"
        return Account(name=name, unit=unit, limit=limit, seconds=SECONDS[self.per] + 3600)


class Budget(Record):
    cost: Amount | None = None
    """In US dollars."""
    tokens: Count | None = None
    """The most tokens for a period."""
    per: Literal["day", "month"] = "month"
    """The calendar period, in UTC."""
    at_limit: Literal["fail", "hold"] = "fail"
    """Whether a task that finds the budget used up fails, or waits for a person."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.cost is None and self.tokens is None:
            raise ValueError("give `cost`, `tokens` or both")
        return self

    def accounts(self, tenant: str, period: Period) -> list[Account]:
        limits: dict[Unit, float | None] = {"cost": self.cost, "tokens": self.tokens}
        return [
            period.account(budget_accounts(tenant) + unit, unit, limit)
            for unit, limit in limits.items()
            if limit is not None
        ]


def budget_accounts(tenant: str) -> str:
    """How the names of a tenant's budget accounts begin."""
    return f"budget:{tenant_id(tenant)}:"


class TenantSettings(Record):
    """A tenant's limits. A field that is given, even as None, overrides a less specific entry."""

    weight: float = Field(1, ge=0.001, le=1000)
    """Its share of the places, while several tenants wait."""
    concurrency: Count | None = None
    """How many of its turns and calls may run at once."""
    queued: Count | None = None
    """How many of its tasks may be waiting to finish their first turn."""
    budget: Budget | None = None
    """What its tasks may spend in a day or a month."""

    def given(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


class Spending(Record):
    per: Literal["day", "month"]
    """The budget's period, or else the month."""
    start: datetime
    """When the period began."""
    end: datetime
    """When the period ends."""
    cost: float
    """What the tenant has spent in the period, in US dollars."""
    tokens: int
    """The tokens that the tenant has used in the period."""


class Tenant(Record):
    """A tenant's settings, and what it has used."""

    name: str
    """The tenant's name."""
    settings: TenantSettings
    """The settings that apply now."""
    overrides: dict[str, Any]
    """The settings that were changed at run time."""
    spending: Spending
    """What it has used in the current period."""
    queued: int
    """How many of its tasks are waiting to finish their first turn."""


class BudgetWarning(Record):
    """The data of a `budget.warning` notification."""

    tenant: str
    unit: Unit
    limit: float
    per: str
    start: datetime
    spent: float = 0

    def __str__(self) -> str:
        spent = f"${self.spent:g} of ${self.limit:g}"
        if self.unit == "tokens":
            spent = f"{self.spent:,.0f} of {self.limit:,.0f} tokens"
        return f"The tenant {self.tenant} has used {spent}, its budget for the {self.per}."


_SOURCES = ("arguments.", "context.", "metadata.")
UNITS = 10_000
"""A total is kept in whole parts of this size, so that sums of prices are exact."""


def _well_formed(path: str) -> str:
    if path != "user" and not path.startswith(_SOURCES):
        raise ValueError("expected `user`, or a path such as arguments.NAME or context.NAME")
    return path


Path = Annotated[str, AfterValidator(_well_formed)]


class CallLimit(Record):
    """A limit that all calls of a capability share, if they have the same key."""

    by: tuple[Path, ...] = ()
    """What makes the key, besides the tenant."""
    across_tenants: bool = False
    concurrency: int | None = Field(None, gt=0, le=10**6)
    rate: int | None = Field(None, gt=0, le=10**6)
    """How many calls may start in any span of `per`."""
    total: Amount | None = None
    """The most that the calls of one calendar period may add up to, unasked."""
    of: Path | None = None
    """What a call adds to the total. By default, 1."""
    per: Literal["second", "minute", "hour", "day", "month"] | None = None
    at_limit: Literal["hold", "deny"] = "hold"

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.concurrency or self.rate or self.total is not None):
            raise ValueError("give `concurrency`, `rate` or `total`")
        if bool(self.rate or self.total is not None) != bool(self.per):
            raise ValueError("`rate` and `total` need `per`, and nothing else takes it")
        if self.total is None and {"of", "at_limit"} & self.model_fields_set:
            raise ValueError("`of` and `at_limit` go with `total`")
        return self

    def key(self, name: str, facts: Mapping[str, Any]) -> str:
        """Return the key under which a call is counted.

        The key leaves the numbers out, so a limit that is changed keeps its count. Calls that lack
        a part of the key share one key.
        """
        values = [_as_key(_find(facts, path)) for path in self.by]
        tenant = None if self.across_tenants else [facts["tenant"]]
        parts = [name, self.by, self.of, self.per, tenant, values]
        return f"call:{sha256(to_json(parts)).hexdigest()[:32]}"

    def amount(self, facts: Mapping[str, Any]) -> int | None:
        """What a call adds to the total, in `UNITS`. None if that is negative or no number."""
        return in_units(_find(facts, self.of) if self.of else 1)


def in_units(value: Any) -> int | None:
    with suppress(InvalidOperation):
        if 0 <= (number := Decimal(str(value))) <= 10**11:
            return int((number * UNITS).to_integral_value(ROUND_CEILING))
    return None


def _find(facts: Mapping[str, Any], path: str) -> Any:
    with suppress(LookupError):
        return pick(facts, path)
    return None


def _as_key(value: Any) -> str:
    """A model may spell one customer as 7, "7" or " A7 " and "a7", which must share a limit."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip().casefold()

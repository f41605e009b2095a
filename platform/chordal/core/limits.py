"""What a task may spend, what it has spent, and the accounts that several tasks draw on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

from pydantic import Field

from chordal.core.errors import Code, TaskFailed
from chordal.core.record import Record

Unit = Literal["tokens", "cost"]


class Usage(Record):
    prompt_tokens: int = 0
    """The tokens that were sent to models."""
    completion_tokens: int = 0
    """The tokens that models wrote."""
    total_tokens: int = 0
    """The sum of those two."""
    cost: float | None = None
    """In US dollars. None when the model has no known price."""
    cached_tokens: int = 0
    """The prompt tokens that the provider read from its cache."""
    cache_write_tokens: int = 0
    """The prompt tokens that the provider wrote to its cache."""
    reasoning_tokens: int = 0
    """The completion tokens that the model spent on reasoning."""

    def amount(self, unit: Unit) -> float:
        return self.total_tokens if unit == "tokens" else self.cost or 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage.total([self, other])

    @staticmethod
    def total(parts: Iterable["Usage"]) -> "Usage":
        """Add usages up. The sum has a cost if any of them has one."""
        prompt = completion = total = cached = written = reasoning = 0
        cost = None
        for part in parts:
            prompt += part.prompt_tokens
            completion += part.completion_tokens
            total += part.total_tokens
            cached += part.cached_tokens
            written += part.cache_write_tokens
            reasoning += part.reasoning_tokens
            if part.cost is not None:
                cost = (cost or 0) + part.cost
        return Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=total,
            cost=cost,
            cached_tokens=cached,
            cache_write_tokens=written,
            reasoning_tokens=reasoning,
        )


@dataclass(frozen=True)
class Reached:
    """A limit that stops a task."""

    code: Code
    limit: float
    words: str

    def __str__(self) -> str:
        return self.words

    def failure(self, rest: str = ".") -> TaskFailed:
        return TaskFailed(f"The task reached its {self}{rest}", code=self.code, limit=self.limit)


@dataclass(frozen=True)
class Allowance:
    """A limit and what has been spent against it, in US dollars or in tokens."""

    limit: float
    spent: float
    unit: Unit = "cost"
    shared: bool = False
    """Other tasks draw on it too."""
    per: str = ""
    """The period, if it is a tenant's budget."""

    def __str__(self) -> str:
        if self.per:
            size = f"{self.limit:.0f} tokens" if self.unit == "tokens" else f"${self.limit:g}"
            return f"tenant's budget of {size} a {self.per}"
        shared, who = ("shared ", "all") if self.shared else ("", "it")
        if self.unit == "tokens":
            return f"{shared}limit of {self.limit:.0f} tokens ({who} used {self.spent:.0f})"
        return f"{shared}cost limit of ${self.limit:g} ({who} spent ${self.spent:g})"

    @property
    def left(self) -> float:
        return self.limit - self.spent

    def after(self, usage: Usage) -> "Allowance":
        return replace(self, spent=self.spent + usage.amount(self.unit))

    @property
    def spent_up(self) -> Reached:
        code = Code.TOKEN_LIMIT if self.unit == "tokens" else Code.COST_LIMIT
        return Reached(Code.BUDGET if self.per else code, self.limit, str(self))

    def reached(self, how: str) -> TaskFailed:
        return self.spent_up.failure(f": {how}.")


class Limits(Record):
    turns: int | None = Field(None, gt=0)
    """The most replies of a model. By default, 50."""
    tokens: int | None = Field(None, gt=0)
    """The most tokens, with those of subtasks. By default, 5,000,000."""
    cost: float | None = Field(None, gt=0, allow_inf_nan=False)
    """The most US dollars, with those of subtasks. By default, there is no limit."""
    seconds: float | None = Field(None, gt=0, le=10 * 365 * 24 * 3600)
    """The most seconds from admission to the end, time in holds included. By default, 30 days."""

    def of(self, unit: Unit) -> float | None:
        return self.tokens if unit == "tokens" else self.cost

    def over(self, defaults: "Limits") -> Self:
        """These limits, with `defaults` where they name none."""
        own, others = vars(self), vars(defaults)
        missing = {n: value for n, value in others.items() if value is not None and own[n] is None}
        return self.replace(**missing) if missing else self

    def reached(self, turns: int, usage: Usage) -> Reached | None:
        """The limit that forbids another turn, if one does."""
        if self.turns and turns >= self.turns:
            words = "limit of 1 turn" if self.turns == 1 else f"limit of {self.turns} turns"
            return Reached(Code.TURN_LIMIT, self.turns, words)
        if self.tokens and usage.total_tokens >= self.tokens:
            return Allowance(self.tokens, usage.total_tokens, "tokens").spent_up
        if self.cost and (usage.cost or 0) >= self.cost:
            return Allowance(self.cost, usage.cost or 0).spent_up
        return None


DEFAULT_LIMITS = Limits(turns=50, tokens=5_000_000, seconds=30 * 24 * 3600)


class Account(Record):
    """A limit that several tasks share.

    The ledger keeps the balance by name. The limit comes with each reservation, and so may change
    at any time.
    """

    name: str
    unit: Unit
    limit: float
    spent: float = 0
    """What is known to be spent already. It counts if the ledger's own balance is lower."""
    seconds: float
    """How long the ledger keeps the balance after the last reservation."""

    def amount(self, usage: Usage) -> float:
        return usage.amount(self.unit)


def task_account(task_id: str, unit: Unit) -> str:
    """The name of the account that a task's descendants share. It is deleted with the task."""
    return f"{unit}:task:{task_id}"

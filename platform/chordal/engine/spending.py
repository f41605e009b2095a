"""Sending a model request within the limits that tasks share: rate limits, a family's limits and
the tenant's budget."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from secrets import token_hex
from typing import NamedTuple, Protocol

from msgspec import structs

from chordal.concurrency import in_thread, spawn
from chordal.core import compaction
from chordal.core.errors import ChordalError, Code, TaskFailed, Unavailable
from chordal.core.events import Replied, Spent
from chordal.core.hold import Decision, Hold
from chordal.core.hook import Suspend, Turn
from chordal.core.limits import Account, Allowance, Usage
from chordal.core.messages import ModelRequest
from chordal.core.model import ModelReply, OnText
from chordal.core.policy import Policy
from chordal.core.quotas import BudgetWarning, Period
from chordal.core.reports import SpendingFilter, Stats, StatsFilter
from chordal.engine import file_parts
from chordal.engine.moves import Wait, until_settled
from chordal.engine.stores import Stores
from chordal.engine.task_start import patiently
from chordal.ledger.accounts import Busy, Exhausted, Need
from chordal.ledger.rate_limiter import WAIT_SECONDS, Gate
from chordal.ledger.records import Claim

ReadStats = Callable[[StatsFilter], list[Stats]]

LONGEST_TO_LONG = 8
"""The longest reply of any model, as a multiple of a long reply."""
UNLIMITED = 1e15
MAX_KNOWN, KNOWN_SECONDS = 10_000, 600
"""For how many tenants, and for how long, a worker remembers what the archive has counted."""


def unpriced(model: str) -> str:
    """Say why a task with a cost limit can't use this model."""
    return (
        f"The task or its tenant has a cost limit, but {model!r} has no known price. "
        "Give it a `price` under `models:` in the project file."
    )


def is_cost_limited(turn: Turn) -> bool:
    return bool(turn.progress.allowance or (turn.budget and turn.budget[0].cost is not None))


def archived_usage(stats: ReadStats, tenant: str, period: Period) -> Usage:
    """What the tenant's finished tasks of a period have used. It blocks."""
    rows = stats(SpendingFilter(tenant=tenant, after=period.start.timestamp()))
    return Usage(
        total_tokens=sum(row.tokens for row in rows), cost=sum(row.cost or 0 for row in rows)
    )


class Budgeted(NamedTuple):
    accounts: Sequence[Account] = ()
    warnings: Mapping[str, BudgetWarning] = {}
    """By the name of each account."""


class Budgets:
    def __init__(self, policy: Policy, stats: ReadStats) -> None:
        self._policy = policy
        self._stats = stats
        self._archived: dict[tuple[object, ...], asyncio.Task[Usage]] = {}

    async def of(self, turn: Turn) -> Budgeted:
        """The accounts of the tenant's budget. A task that a person let through is still
        charged."""
        if not (turn.budget and (tenant := turn.scope.tenant)):
            return Budgeted()
        budget, now = turn.budget
        period = Period.at(budget.per, now)
        # The archive has what was spent before the budget was set, or before Redis lost its data.
        if (key := (tenant, period, budget, now // KNOWN_SECONDS)) not in self._archived:
            if len(self._archived) > MAX_KNOWN:
                self._archived.clear()
            self._archived[key] = spawn(self._read_archive(tenant, period))
        known = await asyncio.shield(self._archived[key])  # Other turns may be waiting for it too.
        accounts, warnings = [], {}
        is_waived = any(each.verdict == "approved" for each in _decisions(turn, period))
        for each in budget.accounts(tenant, period):
            limit = UNLIMITED if is_waived else each.limit
            accounts.append(each.replace(limit=limit, spent=each.amount(known)))
            warnings[each.name] = BudgetWarning(
                tenant=tenant, unit=each.unit, limit=each.limit, per=period.per, start=period.start
            )
        return Budgeted(accounts, warnings)

    async def _read_archive(self, tenant: str, period: Period) -> Usage:
        with suppress(Unavailable):
            return await in_thread(archived_usage, self._stats, tenant, period)
        return Usage()

    def hold_if_set(self, turn: Turn, failure: TaskFailed, unrecorded: Spent | None = None) -> None:
        """If the budget ends the task and is set to ask a person, end the turn with a hold."""
        if not (failure.code == Code.BUDGET and turn.budget and turn.budget[0].at_limit == "hold"):
            return
        budget, now = turn.budget
        period = Period.at(budget.per, now)
        for denial in _decisions(turn, period):
            raise TaskFailed(f"{failure} Going on was {denial}.", code=Code.BUDGET)
        if unrecorded:
            turn.add(unrecorded)
        hold = Hold.open(
            turn.scope,
            str(turn.number),
            turn.progress.permissions.hold_seconds(self._policy),
            kind="approval",
            arguments={"budget": budget.sparse(), "since": period.start.isoformat()},
            reason=f"{failure} An approval lets this task go on past it.",
            **self._policy.approver_rule(None).of_hold(turn.scope.user),
        )
        raise Suspend(hold)


def _decisions(turn: Turn, period: Period) -> list[Decision]:
    """Return the decisions on the task's holds for the budget of this period."""
    decided, since = turn.progress.decisions, period.start.isoformat()
    holds = [hold for hold in turn.progress.holds.values() if hold.is_for_budget]
    return [decided[h.id] for h in holds if h.id in decided and h.arguments["since"] == since]


class Sender(Protocol):
    """The part of `Models` that sends a request. An SDK's own client can stand in for it."""

    def estimate(self, request: ModelRequest) -> tuple[Usage, Usage]: ...
    async def complete(self, request: ModelRequest, on_text: OnText = None) -> ModelReply: ...


class LimitedModels:
    def __init__(
        self, models: Sender, stores: Stores, gates: Mapping[str, Gate], budgets: Budgets
    ) -> None:
        self._models = models
        self._files = stores.files
        self._accounts = stores.ledger.accounts
        self._limiter = stores.ledger.rate_limiter
        self._gates = gates
        self._budgets = budgets

    def through(self, sender: Sender) -> "LimitedModels":
        twin = copy(self)
        twin._models = sender
        return twin

    async def complete(
        self, turn: Turn, request: ModelRequest, on_text: OnText
    ) -> ModelReply | Wait:
        """Make one attempt, if there is room. A task with no accounts reserves nothing."""
        if not (turn.progress.task.accounts or turn.budget):
            return await self._send(turn, request, on_text)
        try:
            reply = await self._reserved(turn, request, on_text, await self._budgets.of(turn))
        except TaskFailed as failure:
            self._budgets.hold_if_set(turn, failure)
            raise
        if isinstance(reply, ModelReply) and reply.limit:
            cut = reply.limit.failure(": the reply was cut off there.")
            self._budgets.hold_if_set(turn, cut, Spent(reply.usage, request.model))
        return reply

    async def _reserved(
        self, turn: Turn, request: ModelRequest, on_text: OnText, budgeted: Budgeted
    ) -> ModelReply | Wait:
        def allowance(account: Account) -> Allowance:
            per = warning.per if (warning := budgeted.warnings.get(account.name)) else ""
            return Allowance(account.limit, account.spent, account.unit, shared=True, per=per)

        accounts = (*turn.progress.task.accounts, *budgeted.accounts)
        least, long = self._models.estimate(request)
        spent = turn.progress.since(Replied, Spent)
        outgrew = any(each.usage.completion_tokens >= long.completion_tokens for each in spent)
        needs = []
        for each in accounts:
            ample = each.amount(long) * LONGEST_TO_LONG
            most = ample if outgrew else each.amount(long)
            needs.append(Need(each, each.amount(least), most, ample))
        reservation = await self._accounts.reserve(_claim(turn), needs)
        if isinstance(reservation, Exhausted):
            raise allowance(reservation.account).reached("too little is left for the next request")
        if isinstance(reservation, Busy):
            return until_settled(reservation.lines)

        # The reply is held to what was granted, since the rest may be another request's.
        whole = [*map(allowance, reservation.accounts)]
        granted = [
            replace(each, spent=max(each.spent, each.limit - amount * (1 + 1e-6)))
            for each, amount in zip(whole, reservation.granted, strict=True)
            if each.limit != UNLIMITED
        ]
        narrowed = structs.replace(request, allowances=[*granted, *request.allowances])
        used = least
        try:
            reply = await self._send(turn, narrowed, on_text)
            used = Usage() if isinstance(reply, Wait) else reply.usage
        except asyncio.CancelledError:
            used = sum(
                (each.usage for each in turn.progress.since(Replied, Spent)[len(spent) :]), Usage()
            )
            raise
        except ChordalError as error:
            used = error.usage or (least if turn.stopped.is_set() else Usage())
            raise
        finally:
            amounts = [each.amount(used) for each in accounts]
            await self._accounts.settle(reservation, amounts, budgeted.warnings)
        if isinstance(reply, ModelReply) and reply.capped and not outgrew:
            tightest = _tightest(narrowed.allowances, used)
            is_long = used.completion_tokens >= long.completion_tokens
            if is_long and tightest in granted and tightest not in whole:
                # Only its grant cut it off, so ask again with room for the longest reply.
                turn.add(Spent(used, request.model))
                return Wait()
        return reply

    async def _send(self, turn: Turn, request: ModelRequest, on_text: OnText) -> ModelReply | Wait:
        try:
            reply = await self._through_gate(turn, request, on_text)
        except ChordalError as error:
            if error.usage:
                turn.add(Spent(error.usage, request.model))
            raise
        if isinstance(reply, ModelReply) and reply.capped:
            tightest = _tightest(request.allowances, reply.usage)
            return replace(reply, limit=tightest.after(reply.usage).spent_up)
        return reply

    async def _through_gate(
        self, turn: Turn, request: ModelRequest, on_text: OnText
    ) -> ModelReply | Wait:
        if not (gate := self._gates.get(request.model)):
            return await self._ask(turn, request, on_text)
        claim = _claim(turn)
        tokens = compaction.size([request.messages, request.tools]) // compaction.BYTES_PER_TOKEN
        if not await self._limiter.enter(gate, claim, tokens):
            return Wait(WAIT_SECONDS, lines=[gate.line])
        try:
            reply = await self._ask(turn, request, on_text)
            tokens = 0 if isinstance(reply, Wait) else reply.usage.total_tokens
            return reply
        finally:
            await self._limiter.leave(gate, claim, tokens)

    async def _ask(self, turn: Turn, request: ModelRequest, on_text: OnText) -> ModelReply | Wait:
        if request.has_files:
            task = turn.progress.task.request
            try:
                request = await in_thread(file_parts.loaded, self._files, request, task)
            except Unavailable:  # The file store's outage is not the model's.
                return patiently(turn.progress)
        characters = 0

        def count(text: str) -> None:
            nonlocal characters
            characters += len(text)
            if on_text:
                on_text(text)

        try:
            return await self._models.complete(request, on_text and count)
        except asyncio.CancelledError:  # The prompt is paid for, and what has been streamed.
            tokens = max(1, characters // compaction.BYTES_PER_TOKEN)
            _, used = self._models.estimate(structs.replace(request, max_tokens=tokens))
            turn.add(Spent(used, request.model))
            raise


def _tightest(allowances: Sequence[Allowance], used: Usage) -> Allowance:
    """Return the allowance of whose remainder the request has used the largest part."""
    return max(allowances, key=lambda each: used.amount(each.unit) / max(each.left, 1e-12))


def _claim(turn: Turn) -> Claim:
    """Return a claim for one request. A turn may make several, and each needs its own token."""
    return Claim(turn.scope, str(turn.number), f"{turn.token}#{token_hex(4)}")

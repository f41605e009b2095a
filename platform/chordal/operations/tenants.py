"""Reading how tenants stand, and changing their settings at run time."""

import asyncio
from collections.abc import Mapping
from typing import Any

from chordal.concurrency import in_thread
from chordal.core.errors import InvalidInput
from chordal.core.quotas import Budget, Period, Spending, Tenant, TenantSettings
from chordal.core.record import Record
from chordal.core.reports import SpendingFilter, Stats
from chordal.core.task import Key
from chordal.engine.spending import ReadStats
from chordal.engine.stores import Stores
from chordal.ledger.tenants import TenantStatus


class _Named(Record):
    tenant: Key


def _checked(name: str | int) -> str:
    return _Named.parse({"tenant": name}, "The name").tenant


def _period(status: TenantStatus) -> Period:
    budget = status.settings.budget
    return Period.at(budget.per if budget else "month", status.now)


class Tenants:
    def __init__(self, stores: Stores, stats: ReadStats) -> None:
        """`stats` blocks."""
        self._stores = stores
        self._settings = stores.ledger.tenants
        self._stats = stats

    async def read(self, name: str | int) -> Tenant:
        name = _checked(name)
        status = await self._settings.read(name)
        archived = await self._archived(_period(status), name)
        return await self._tenant(name, status, archived.get(name))

    async def read_all(self) -> list[Tenant]:
        """Query the archive once for each period, however many tenants there are."""
        month = Period.at("month", await self._stores.ledger.now())
        archived = {month: await self._archived(month)}
        names = sorted(filter(None, {*await self._settings.named(), *archived[month]}))
        statuses = await asyncio.gather(*map(self._settings.read, names))
        for period in {*map(_period, statuses)} - {month}:
            archived[period] = await self._archived(period)
        return await asyncio.gather(
            *(
                self._tenant(name, status, archived[_period(status)].get(name))
                for name, status in zip(names, statuses, strict=True)
            )
        )

    async def _tenant(self, name: str, status: TenantStatus, archived: Stats | None) -> Tenant:
        """The ledger counts what a budget limits, as it is spent. The archive has the rest, of the
        tasks that have ended."""
        settings, overrides, queued, _ = status
        budget, period = settings.budget or Budget(cost=0), _period(status)
        cost, tokens = (archived.cost or 0, archived.tokens) if archived else (0, 0)
        spent = {"cost": cost, "tokens": tokens}
        for account in budget.accounts(name, period):
            counted = await self._stores.ledger.accounts.spent(account)
            spent[account.unit] = max(spent[account.unit], counted)
        spending = Spending(
            per=budget.per,
            start=period.start,
            end=period.end,
            cost=round(spent["cost"], 9),
            tokens=round(spent["tokens"]),
        )
        return Tenant(
            name=name, settings=settings, overrides=overrides, spending=spending, queued=queued
        )

    async def change(self, name: str | int, fields: Mapping[str, Any]) -> Tenant:
        tenant, settings = _checked(name), TenantSettings.parse(fields, "The settings")
        if "*" in tenant:
            raise InvalidInput(
                f"{tenant!r} is a glob, but a change at run time is for one tenant. "
                "Put globs under `tenants:` in the project file."
            )
        await self._stores.replicas.lasting(lambda: self._settings.change(tenant, settings))
        return await self.read(tenant)

    async def reset(self, name: str | int) -> Tenant:
        await self._stores.replicas.lasting(lambda: self._settings.reset(_checked(name)))
        return await self.read(name)

    async def _archived(self, period: Period, tenant: str | None = None) -> dict[str, Stats]:
        filter = SpendingFilter(tenant=tenant, after=period.start.timestamp())
        return {row.name: row for row in await in_thread(self._stats, filter)}

"""Success, duration, tokens and cost, kept summed by hour, day and 32 days as tasks are stored.

A query reads the longest spans that fit its range, so its time doesn't grow with the tasks.
One by user or metadata has no sums to read, and adds up the tasks that an index finds.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from math import ceil
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Executable,
    Select,
    Text,
    bindparam,
    case,
    cast,
    delete,
    func,
    insert,
    literal_column,
    select,
    true,
    union_all,
)
from sqlalchemy.dialects import postgresql, sqlite

from chordal.archive import tables
from chordal.archive.database import Database, storable
from chordal.archive.rows import totals_of, unpack
from chordal.core.reports import SpendingFilter, Stats, StatsFilter
from chordal.core.task import Selection

_TASK, _TOTAL, _SUM = tables.tasks.c, tables.task_totals.c, tables.statistics.c
WORKED = func.coalesce(tables.feedback.c.verdict == "good", _TASK.state == "succeeded")

_SPANS = (1, 24, 32 * 24)
"""In hours. Each is a multiple of the one before."""
_PERIODS = {
    "hour": (1, "%Y-%m-%d %H:00"),
    "day": (24, "%Y-%m-%d"),
    "week": (24, "%G-W%V"),
    "month": (24, "%Y-%m"),
}
"""The longest span that lies within one period, and the period's name in UTC."""
_BATCH = 500
_NEVER = _SPANS[-1] * 2**20
"""An hour after every task's, at which all spans end."""


class _View(NamedTuple):
    """A way to sum the tasks. Each query reads the one view that has just what it needs."""

    for_tenant: bool
    by_agent: bool
    name: str | None
    """What else it is grouped by."""


_ERASED = _View(True, False, None)
"""What each tenant's erased tasks had spent."""
_VIEWS = (
    *(_View(False, False, name) for name in (None, "tenant", "capability")),
    *(_View(False, True, name) for name in (None, "tenant", "capability")),
    *(_View(True, True, name) for name in (None, "capability")),
    _ERASED,
)
"""Rows keep the position of their view, so a new view goes last."""
_OF_STORED = tuple(view for view in _VIEWS if view != _ERASED)
_IS_ERASED = _SUM.view == _VIEWS.index(_ERASED)

_SOURCE = tables.tasks.join(tables.task_totals).outerjoin(
    tables.feedback, tables.feedback.c.task == _TASK.sequence
)
_BLANK = literal_column("''", Text)
_TENANT = func.coalesce(_TASK.tenant, _BLANK)
_HOUR = cast(func.floor(_TASK.created / literal_column("3600")), BigInteger)
_OF_CALLS = _TOTAL.calls > 0
_JUDGED = (_TASK.state != "cancelled") | tables.feedback.c.verdict.is_not(None)
_TOKENS = ("tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens")
_MEASURES: dict[str, ColumnElement[Any]] = {
    "tasks": func.count(),
    "count": func.sum(case((_OF_CALLS, _TOTAL.calls), else_=1)),
    "judged": func.sum(case((_OF_CALLS, _TOTAL.calls), (_JUDGED, 1), else_=0)),
    "worked": func.sum(case((_OF_CALLS, _TOTAL.calls - _TOTAL.errors), (WORKED, 1), else_=0)),
    "seconds": func.sum(_TOTAL.seconds),
    **{name: func.sum(_TOTAL[name]) for name in _TOKENS},
    "priced": func.count(_TOTAL.cost),
    "cost": func.coalesce(func.sum(_TOTAL.cost), 0),
}


def add(connection: Connection, tasks: Sequence[int]) -> None:
    """Count stored tasks, given by sequence. The caller holds the archive's counter."""
    if tasks:
        connection.execute(_change(connection.dialect.name, 1), _chosen(tasks))


def remove(connection: Connection, tasks: Sequence[int]) -> None:
    """Undo `add`, before the tasks or their feedback change. An empty sum is deleted, since it
    names a tenant."""
    if not tasks:
        return
    changed = connection.execute(_change(connection.dialect.name, -1), _chosen(tasks))
    if emptied := [dict(row) for row in changed.mappings() if not row["tasks"]]:
        key = [column == bindparam(column.name) for column in tables.statistics.primary_key]
        connection.execute(delete(tables.statistics).where(*key), emptied)


def keep_spending(connection: Connection, tasks: Sequence[int]) -> None:
    """Count tasks that are about to be erased, and drop the sums of past periods."""
    if tasks:
        connection.execute(_change(connection.dialect.name, 1, (_ERASED,)), _chosen(tasks))
    is_old = _SUM.start + _SUM.span < int(time.time() // 3600) - _SPANS[-1]
    connection.execute(delete(tables.statistics).where(_IS_ERASED, is_old))


def erase_spending(connection: Connection, tenant: str) -> None:
    connection.execute(delete(tables.statistics).where(_IS_ERASED, _SUM.tenant == storable(tenant)))


def _chosen(tasks: Sequence[int]) -> dict[str, Any]:
    """Return `_change`'s parameters. The range keeps PostgreSQL from reading all totals."""
    return {"sequences": [*tasks], "first": min(tasks), "last": max(tasks)}


_LAST_COUNTED = select(func.coalesce(func.max(_TOTAL.task), 0)).scalar_subquery()
_UNCOUNTED = (
    select(_TASK.sequence, _TASK.agent, tables.journals.c.events)
    .join(tables.journals)
    # PostgreSQL doesn't carry a range across a join, and would read one table from its start.
    .where(_TASK.sequence > _LAST_COUNTED, tables.journals.c.task > _LAST_COUNTED)
    .order_by(_TASK.sequence)
    .limit(_BATCH)
)


def catch_up(connection: Connection) -> None:
    """Count the tasks that a worker with schema 0001 stored, which it may do until it stops."""
    while True:
        sequences, rows = [], []
        for sequence, agent, events in connection.execute(_UNCOUNTED):
            sequences.append(sequence)
            rows += [row | {"task": sequence} for row in totals_of(agent, unpack(events))]
        if not rows:
            return
        connection.execute(insert(tables.task_totals), rows)
        add(connection, sequences)


@cache
def _change(dialect: str, sign: int, views: tuple[_View, ...] = _OF_STORED) -> Executable:
    """One statement that adds some tasks to these views in every span, or subtracts them."""
    keys = (
        _HOUR.label("hour"),
        _TENANT.label("tenant"),
        _TOTAL.agent,
        _TOTAL.whole,
        _TOTAL.capability,
    )
    sequences = bindparam("sequences", expanding=True, type_=BigInteger)
    first, last = bindparam("first", type_=BigInteger), bindparam("last", type_=BigInteger)
    hourly = (
        select(*keys, *[measure.label(name) for name, measure in _MEASURES.items()])
        .select_from(_SOURCE)
        .where(_TASK.sequence.in_(sequences), _TOTAL.task.between(first, last))
        .group_by(*keys)
        .cte("hourly")
    )
    viewed = union_all(*[_viewed(hourly.c, view) for view in views]).subquery()
    spans = union_all(*[select(_number(span).label("span")) for span in _SPANS]).subquery()
    row, span = viewed.c, spans.c.span
    start = row.hour - row.hour % span
    key = (row.view, row.tenant, span, start, row.agent, row.whole, row.name)
    sums = [func.sum(row[name]) * _number(sign) for name in _MEASURES]
    # Without a WHERE, SQLite would read ON CONFLICT as a part of the join.
    changes = select(*key, *sums).select_from(viewed.join(spans, true())).where(true())

    columns = tables.statistics.primary_key.columns.keys()
    upsert = (sqlite.insert if dialect == "sqlite" else postgresql.insert)(tables.statistics)
    upsert = upsert.from_select([*columns, *_MEASURES], changes.group_by(*key))
    upsert = upsert.on_conflict_do_update(
        index_elements=columns,
        set_={name: _SUM[name] + upsert.excluded[name] for name in _MEASURES},
    )
    return upsert.returning(*tables.statistics.primary_key, _SUM.tasks) if sign < 0 else upsert


def _viewed(hourly: Any, view: _View) -> Select[Any]:
    query = select(
        _number(_VIEWS.index(view)).label("view"),
        (hourly.tenant if view.for_tenant else _BLANK).label("tenant"),
        hourly.hour,
        (hourly.agent if view.by_agent else _BLANK).label("agent"),
        hourly.whole,
        (hourly[view.name] if view.name else _BLANK).label("name"),
        *[hourly[name] for name in _MEASURES],
    ).where(hourly.capability != "" if view.name == "capability" else hourly.capability == "")
    if view.for_tenant:
        return query.where(hourly.tenant != "")
    return query if view.by_agent else query.where(hourly.whole)


def _number(value: int) -> ColumnElement[int]:
    """Written into the SQL, so that PostgreSQL knows its type."""
    return literal_column(str(value), BigInteger)


def conditions(filter: Selection) -> Iterator[ColumnElement[bool]]:
    """Yield the conditions on `tasks` for each field of a selection except its agent."""
    if filter.tenant is not None:
        yield _TASK.tenant == storable(filter.tenant)
    if filter.user is not None:
        yield _TASK.end_user == storable(filter.user)
    label = tables.labels.c
    for key, value in filter.labels:
        matches = (label.key == storable(key), label.value == storable(value))
        yield _TASK.sequence.in_(select(label.task).where(*matches))
    if filter.after is not None:
        yield _TASK.created >= filter.after
    if filter.before is not None:
        yield _TASK.created < filter.before


def stats(database: Database, filter: StatsFilter) -> list[Stats]:
    """Periods come in order of time, and the rest with the busiest first."""
    period = _PERIODS.get(filter.by)
    parts = [*_parts(filter, period[0] if period else _SPANS[-1])]
    if isinstance(filter, SpendingFilter):
        parts.append(_from_erased(filter))
    groups: dict[str, Counter[str]] = {}
    for row in database.rows(union_all(*parts)):
        group = row[0]
        sums: dict[str, Any] = dict(zip(_MEASURES, row[1:], strict=True))
        if not sums["tasks"]:  # The sum of no rows is a row of NULLs.
            continue
        name = time.strftime(period[1], time.gmtime(int(group) * 3600)) if period else group
        groups.setdefault(name, Counter()).update(sums)
    found = [_stats(name, groups[name]) for name in sorted(groups)]
    return found if period else sorted(found, key=lambda each: -each.count)


def _parts(filter: StatsFilter, longest: int) -> Iterator[Select[Any]]:
    """The whole hours of the range come from the sums, and what is left at its ends from tasks."""
    since = max(0, filter.after or 0, time.time() - filter.days * 86400 if filter.days else 0)
    before = _NEVER * 3600 if filter.before is None else min(filter.before, _NEVER * 3600)
    start, end = ceil(since / 3600), int(before // 3600)
    if filter.user is not None or filter.metadata or filter.by == "user" or start >= end:
        yield _from_tasks(filter.replace(after=since))
        return
    for span, first, last in _cover(start, end, _SPANS[: _SPANS.index(longest) + 1]):
        yield _from_sums(filter).where(_SUM.span == span, _SUM.start >= first, _SUM.start < last)
    if since < start * 3600:
        yield _from_tasks(filter.replace(after=since, before=start * 3600.0))
    if end * 3600 < before:
        yield _from_tasks(filter.replace(after=end * 3600.0))


def _cover(start: int, end: int, spans: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Cover a range of hours with the longest spans. Each comes with its first and last hour."""
    if start >= end:
        return
    *shorter, span = spans
    first, last = ceil(start / span) * span, end // span * span
    if first >= last:
        yield from _cover(start, end, shorter)
    else:
        yield from (
            *_cover(start, first, shorter),
            (span, first, last),
            *_cover(last, end, shorter),
        )


def _from_sums(filter: StatsFilter) -> Select[Any]:
    for_tenant = filter.tenant is not None
    named = filter.by == "capability" or (filter.by == "tenant" and not for_tenant)
    by_agent = for_tenant or filter.by == "agent" or filter.agent is not None
    view = _View(for_tenant, by_agent, filter.by if named else None)
    key = _SUM.name if named else _SUM.start if filter.by in _PERIODS else _SUM[filter.by]
    query = select(key, *[func.sum(_SUM[name]) for name in _MEASURES]).group_by(key)
    query = query.where(_SUM.view == _VIEWS.index(view), _of_agents(filter, _SUM))
    return query.where(_SUM.tenant == storable(filter.tenant or ""))


def _from_erased(filter: SpendingFilter) -> Select[Any]:
    query = select(_SUM.tenant, *[func.sum(_SUM[name]) for name in _MEASURES]).group_by(_SUM.tenant)
    if filter.tenant is not None:
        query = query.where(_SUM.tenant == storable(filter.tenant))
    start = int((filter.after or 0) // 3600)
    return query.where(_IS_ERASED, _SUM.whole, _SUM.span == 24, _SUM.start >= start)


def _from_tasks(filter: StatsFilter) -> Select[Any]:
    keys: dict[str, ColumnElement[Any]] = {
        "tenant": _TENANT,
        "user": func.coalesce(_TASK.end_user, _BLANK),
        "agent": _TOTAL.agent,
        "capability": _TOTAL.capability,
    }
    key = keys.get(filter.by, _HOUR)
    query = select(key, *_MEASURES.values()).select_from(_SOURCE).group_by(key)
    return query.where(
        *conditions(filter),
        _TOTAL.capability != "" if filter.by == "capability" else _TOTAL.capability == "",
        _of_agents(filter, _TOTAL),
    )


def _of_agents(filter: StatsFilter, row: Any) -> Any:
    """A task that was handed on has a row for each agent and one for the whole. Choose which."""
    if filter.agent is not None:
        return (row.agent == storable(filter.agent)) & (row.agent != "")
    return row.agent != "" if filter.by == "agent" else row.whole


def _stats(name: str, total: Counter[str]) -> Stats:
    return Stats(
        name=name,
        count=total["count"],
        tasks=total["tasks"],
        judged=total["judged"],
        success_rate=float(total["worked"] / total["judged"]) if total["judged"] else None,
        # Sums of floats that have been subtracted from are off in their last digits.
        seconds=max(0.0, round(total["seconds"] / int(total["count"]), 6)),
        cost=max(0.0, round(total["cost"], 10)) if total["priced"] else None,
        **{name: total[name] for name in _TOKENS},
    )

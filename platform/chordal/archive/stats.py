"""Success, duration, tokens and cost, summed in SQL."""

import time
from collections import Counter
from typing import Any

from sqlalchemy import ColumnElement, FromClause, case, func, literal_column, select

from chordal.archive import tables
from chordal.archive.database import Database
from chordal.archive.memories import WORKED
from chordal.archive.rows import storable
from chordal.core.stats import Stats, StatsFilter

_TASK, _CALLS = tables.tasks.c, tables.call_counts.c
_PERIODS = {
    "hour": (3600, "%Y-%m-%d %H:00"),
    "day": (86400, "%Y-%m-%d"),
    "week": (86400, "%G-W%V"),
    "month": (86400, "%Y-%m"),
}
"""The seconds that SQL groups by, and the name in UTC by which those groups are merged."""


def stats(database: Database, filter: StatsFilter) -> list[Stats]:
    """Periods come in order of time, and the rest with the busiest first."""
    source: FromClause = tables.tasks.outerjoin(tables.feedback)
    key: ColumnElement[Any] = _TASK.agent
    judged = (_TASK.state != "cancelled") | tables.feedback.c.verdict.is_not(None)
    sums = {
        "tasks": func.count(),
        "count": func.count(),
        "judged": func.count(case((judged, 1))),
        "worked": func.count(case((WORKED, 1))),
        "seconds": func.sum(_TASK.finished - _TASK.created),
        "tokens": func.sum(_TASK.total_tokens),
        "cost": func.sum(_TASK.cost),
    }
    if period := _PERIODS.get(filter.by):
        key = func.floor(_TASK.created / literal_column(str(period[0])))
    elif filter.by == "tenant":
        key = _TASK.tenant
    elif filter.by == "capability":
        source, key = tables.tasks.join(tables.call_counts), _CALLS.capability
        sums |= dict.fromkeys(("count", "judged"), func.sum(_CALLS.calls))
        sums["worked"] = func.sum(_CALLS.calls - _CALLS.errors)
        sums["seconds"] = func.sum(_CALLS.seconds)
    query = select(key, *sums.values()).select_from(source).group_by(key).order_by(key)
    for name in ("tenant", "agent"):
        if (value := getattr(filter, name)) is not None:
            query = query.where(_TASK[name] == storable(value))
    if filter.days:
        query = query.where(_TASK.created >= time.time() - filter.days * 86400)
    groups: dict[str, Counter[str]] = {}
    with database.connect() as connection:
        for group, *values in connection.execute(query):
            name = time.strftime(period[1], time.gmtime(group * period[0])) if period else group
            pairs = zip(sums, values, strict=True)
            known = {field: float(value) for field, value in pairs if value is not None}
            groups.setdefault(name or "", Counter()).update(known)
    found = [_stats(name, total) for name, total in groups.items()]
    return found if period else sorted(found, key=lambda each: -each.count)


def _stats(name: str, total: Counter[str]) -> Stats:
    return Stats(
        name=name,
        count=total["count"],
        tasks=total["tasks"],
        judged=total["judged"],
        success_rate=total["worked"] / total["judged"] if total["judged"] else None,
        seconds=total["seconds"] / total["count"],
        tokens=total["tokens"],
        cost=total.get("cost"),
    )

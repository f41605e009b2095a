import random
import time
from collections import defaultdict
from contextlib import closing
from itertools import product

import pytest
from sqlalchemy import column, insert, table

from chordal.archive import schema, tables
from chordal.archive.memories import Memories
from chordal.archive.rows import rows_of
from chordal.archive.stats import stats
from chordal.archive.store import Archive
from chordal.core.journal import Event
from chordal.core.memory import Feedback
from chordal.core.reports import SpendingFilter, StatsFilter
from chordal.core.task import TaskFilter
from chordal.core.task_state import TaskState
from support.journals import called, finished

NOW = int(time.time())
PERIODS = {"hour": "%Y-%m-%d %H:00", "day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}


def usage(dollars):
    details = {"cached_tokens": 3, "cache_write_tokens": 2, "reasoning_tokens": 1}
    return {"total_tokens": round(dollars * 100), "cost": dollars} | details


def paid(step, dollars):
    message = {"role": "assistant", "content": "Done."}
    return "replied", step, {"message": message, "model": "m", "usage": usage(dollars)}


def handed(step, agent):
    return "handed", step, {"agent": {"name": agent}, "text": "Go on.", "shared": {}, "input": {}}


def slowly(id, *steps, **request):
    """A task whose events are five seconds apart."""
    events = finished(id, *steps, **request).events
    return TaskState.of([Event(e.type, e.step, e.data, NOW + 5 * n) for n, e in enumerate(events)])


def family():
    """The provider was paid $15: 4 and 8 for a task and its subtask, then 1 and 2 by two agents."""
    asked, answered = called("1.0", "worker", seconds=0.004, usage=usage(8))
    spawned = "spawned", "1.0", {"task_id": "child", "hash": "0"}
    return [
        slowly("parent", paid("1", 4), asked, spawned, answered, agent="lead", tenant="t"),
        slowly("child", paid("1", 8), agent="worker", tenant="t"),
        slowly(
            "chain",
            *(paid("1", 1), *called("1.0", "add"), handed("1", "writer")),
            *(paid("2", 2), *called("2.0", "add")),
            agent="triage",
            tenant="t",
        ),
    ]


def found(archive, *fields, **filter):
    rows = stats(archive.database, StatsFilter(**filter))
    return {row.name: tuple(getattr(row, name) for name in fields) for row in rows}


def assert_family_is_counted(archive):
    just_now = (time.time() - NOW + 30) / 86400  # Part of an hour, which has no sum.
    for only in ({}, {"tenant": "t"}, {"days": 1}, {"days": just_now}):
        assert found(archive, "tasks", "cost", "seconds", **only) == {
            "lead": (1, 4, 25),
            "worker": (1, 8, 10),
            "triage": (1, 1, 20),
            "writer": (1, 2, 20),
        }
        assert found(archive, "tasks", "tokens", "cost", by="tenant", **only) == {
            "t": (3, 1500, 15)
        }
        calls = found(archive, "count", "tasks", "seconds", by="capability", **only)
        assert calls == {"worker": (1, 1, 5), "add": (2, 1, 0)}
        assert found(archive, "count", "cost", by="capability", agent="writer", **only) == {
            "add": (1, 2)
        }
    details = "cached_tokens", "cache_write_tokens", "reasoning_tokens"
    assert [*found(archive, *details, by="month").values()] == [(12, 8, 4)]
    with archive.database.connect() as sql:
        seconds = "SELECT seconds FROM call_counts WHERE capability = 'worker'"
        assert sql.exec_driver_sql(seconds).scalar() == 5


def test_every_request_counts_once_for_the_agent_that_made_it(archive):
    archive.store(family())
    archive.store(family())
    assert_family_is_counted(archive)
    (summary,) = archive.tasks(TaskFilter(agent="lead"))
    assert (summary.usage.cost, summary.usage.cached_tokens) == (12, 6)


def test_a_task_that_was_cut_short_counts_what_it_paid_for(archive):
    guard = "spent", "1", {"model": "guard", "usage": usage(1)}
    reply = {"parts": [], "calls": [], "usage": usage(2), "finish": "complete", "capped": False}
    facts = {"model": "m", "usage": usage(2), "seconds": 1}
    draft = "drafted", "2", {"reply": reply, "data": facts}
    subtasks = "spent", "", {"usage": usage(50)}
    archive.store(
        [
            slowly("a", guard, draft, draft, subtasks, state="cancelled", agent="cut"),
            slowly("b", draft, paid("2", 2), agent="whole"),
        ]
    )
    assert found(archive, "cost", "judged") == {"cut": (3, 0), "whole": (2, 1)}


RELEASED_COLUMNS = (
    *("id", "state", "agent", "tenant", "conversation", "idempotency_key", "created", "finished"),
    *("turns", "prompt_tokens", "completion_tokens", "total_tokens", "cost", "prompt"),
    *("prompt_lower", "error"),
)


def store_as_released(connection, tasks, first=1):
    for sequence, task in enumerate(tasks, first):
        rows = rows_of(task)
        own = {name: rows[tables.tasks][0][name] for name in RELEASED_COLUMNS}
        own["sequence"] = sequence
        connection.execute(insert(table("tasks", *map(column, own))), own)
        connection.execute(insert(tables.journals), rows[tables.journals][0] | {"task": sequence})
        for row in rows[tables.call_counts]:
            mistimed = row | {"task": sequence, "seconds": 0.004}
            connection.execute(insert(tables.call_counts), mistimed)
        connection.execute(tables.archive.update().values(sequence=sequence))


def test_the_migration_corrects_an_old_archive_and_an_old_worker_is_caught_up_with(url):
    with closing(Archive(url)) as archive:
        *earlier, late = family()
        with archive.database.transaction() as connection:
            schema.upgrade(connection, "0001")
            store_as_released(connection, earlier)
        archive.migrate()
        assert found(archive, "cost") == {"lead": (4,), "worker": (8,)}
        with archive.database.transaction() as connection:
            store_as_released(connection, [late], first=3)
        archive.store(earlier)
        assert_family_is_counted(archive)


def expected(tasks, verdicts, by, tenant, agent, days):
    groups = defaultdict(list)
    for task in tasks:
        row = task.summary
        if tenant in (None, row.tenant) and agent in (None, row.agent):
            if days and row.created < time.time() - days * 86400:
                continue
            if by in PERIODS:
                groups[time.strftime(PERIODS[by], time.gmtime(row.created))].append(row)
            else:
                capability = task.find("called")[0].data["capability"]
                groups[getattr(row, by, capability) or ""].append(row)

    def rate(rows):
        usual = {"succeeded": True, "failed": False, "cancelled": None}
        worked = [verdicts.get(row.id, usual[row.state]) for row in rows]
        judged = [each for each in worked if each is not None]
        return 1 if by == "capability" else sum(judged) / len(judged) if judged else None

    return {
        name: pytest.approx((len(rows), sum(row.usage.cost for row in rows), rate(rows)))
        for name, rows in groups.items()
    }


def test_sums_stay_equal_to_the_tasks_through_feedback_and_erasure(archive):
    chance, ranges = random.Random(1), (None, 0.02, 1, 45.5)
    # Tasks on both sides of each range's start, and at every distance from it.
    ages = [days * 86400 + side for days in ranges[1:] for side in (-300, -200, 200, 300)] * 3
    ages += [chance.uniform(0, most) * 86400 for most in (2, 120) for _ in range(80)]
    tasks = [
        finished(
            f"t{number}",
            paid("1", chance.randrange(1, 99) / 100),
            *called("1.0", chance.choice(["add", "pay"])),
            created=time.time() - age,
            state=chance.choice(["succeeded", "failed", "cancelled"]),
            tenant=chance.choice([None, "north", "south"]),
            agent=chance.choice("ab"),
        )
        for number, age in enumerate(ages)
    ]
    for start in range(0, len(tasks), 50):
        archive.store(tasks[start : start + 50])
    memories, verdicts = Memories(archive.database), {}
    for task in chance.choices(tasks[:40], k=30):
        verdict = chance.choice(["good", "bad"])
        memories.judge(task.task.id, Feedback(verdict=verdict, by="ops"))
        verdicts[task.task.id] = verdict == "good"
    memories.prune(time.time() - 86400, "north", failed=False)
    gone = {*archive.owned_by("south", 999), *archive.finished_before(NOW - 100 * 86400, 999)}
    archive.erase([*gone])
    tasks = [task for task in tasks if task.task.id not in gone]

    groupings = ("agent", "tenant", "capability", *PERIODS)
    for by, tenant, agent, days in product(groupings, (None, "north"), (None, "a"), ranges):
        filter = {"by": by, "tenant": tenant, "agent": agent, "days": days}
        rows = found(archive, "count", "cost", "success_rate", **filter)
        assert rows == expected(tasks, verdicts, **filter), filter

    assert "south" not in str(archive.database.rows(tables.statistics.select()))
    archive.erase([task.task.id for task in tasks])
    assert archive.database.rows(tables.statistics.select()) == []


def test_erased_tasks_count_in_their_periods_spending_and_in_no_statistics(archive):
    def spent(**filter):
        rows = stats(archive.database, SpendingFilter(after=NOW // 86400 * 86400, **filter))
        return {row.name: row.cost for row in rows}

    steps = paid("1", 2), handed("1", "next"), paid("2", 1)
    ages = {"kept": 0, "gone": 0, "earlier": 2, "old": 99}
    north = [finished(id, *steps, created=NOW - 86400 * ages[id], tenant="north") for id in ages]
    archive.store([*north, finished("other", *steps, created=NOW, tenant="south")])
    before = spent()
    assert before["north"] == 2 * before["south"] > 0
    archive.erase(["gone", "earlier", "old", "other"], keep_spending=True)
    assert spent() == before
    assert spent(tenant="south") == {"south": before["south"]}
    assert [row.count for row in stats(archive.database, StatsFilter(by="tenant"))] == [1]
    archive.erase_spending("south")
    assert "south" not in str(archive.database.rows(tables.statistics.select()))


def test_a_range_may_begin_with_an_hour_that_has_no_task(archive):
    noon = (NOW // 86400 - 3) * 86400 + 12 * 3600
    archive.store([finished("t", paid("1", 2), created=noon)])
    days = (time.time() - noon + 2.5 * 3600) / 86400
    for by in PERIODS:
        assert [*found(archive, "tasks", "cost", by=by, days=days).values()] == [(1, 2)]


def test_a_range_with_two_ends_counts_exactly_its_tasks(archive):
    chance = random.Random(2)
    times = [NOW - chance.uniform(0, days) * 86400 for days in (0.2, 3, 150) for _ in range(60)]
    archive.store([finished(str(n), created=at, tenant="t") for n, at in enumerate(times)])
    for _ in range(40):
        after, before = sorted(chance.sample(times, 2))
        only = chance.choice([{}, {"tenant": "t"}])
        by = chance.choice(["agent", "user", "hour", "month"])
        rows = found(archive, "tasks", by=by, after=after, before=before, **only)
        assert sum(tasks for (tasks,) in rows.values()) == sum(after <= at < before for at in times)

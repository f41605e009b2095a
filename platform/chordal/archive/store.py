"""Storing finished tasks, and finding them again."""

import logging
from collections.abc import Collection, Iterator, Sequence
from math import inf
from time import monotonic

from sqlalchemy import (
    ColumnElement,
    Connection,
    RowMapping,
    Table,
    delete,
    func,
    insert,
    select,
    update,
)

from chordal.archive import schema, stats, tables, text_search
from chordal.archive.database import Database, storable
from chordal.archive.rows import Row, rows_of, summary_of, unpack
from chordal.archive.tables import equals, reserve
from chordal.core.conversations import HISTORY_BYTES, ConversationFilter, ConversationKey, weight
from chordal.core.errors import Unavailable
from chordal.core.hold import Decision, Hold
from chordal.core.reports import CorrelationKey
from chordal.core.task import Selection, Summary, TaskFilter
from chordal.core.task_state import TaskState

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 5
"""For how long the archive is not asked after a failure, since each try may wait for a timeout."""
_TASK, _ERASURE = tables.tasks.c, tables.erasures.c
_JOURNALS = select(_TASK.sequence, tables.journals.c.events).join(tables.journals)


class Archive:
    """The `History` in SQL. Any number of threads and processes may use it at once."""

    def __init__(self, url: str) -> None:
        self.database = Database(url)
        self._paused_until = 0.0

    def migrate(self) -> None:
        """Make or update the tables. Call it once before anything else."""
        schema.migrate(self.database)

    def close(self) -> None:
        self.database.close()

    def identity(self) -> str:
        return str(self.database.rows(select(tables.archive))[0].identity)

    def watermark(self) -> float:
        return float(self.database.rows(select(tables.archive))[0].watermark)

    def raise_watermark(self, time: float) -> None:
        lower = tables.archive.c.watermark < time
        with self.database.transaction() as connection:
            connection.execute(update(tables.archive).where(lower).values(watermark=time))

    def has(self, task_ids: Sequence[str]) -> list[bool]:
        ids, found = [*map(storable, task_ids)], set()
        try:
            if monotonic() >= self._paused_until:
                found = self.database.among(tables.tasks.name, "id", ids)
        except Unavailable as error:
            logger.warning("New tasks' ids are checked against Redis alone. %s", error)
            self._paused_until = monotonic() + PAUSE_SECONDS
        return [id in found for id in ids]

    def ended(self, task_ids: Collection[str]) -> list[tuple[str, float]]:
        ids = [*map(storable, task_ids)]
        stored = select(_TASK.id, _TASK.created).where(_TASK.id.in_(ids))
        erased = select(_ERASURE.id, _ERASURE.created).where(_ERASURE.id.in_(ids))
        return [(row.id, row.created) for row in self.database.rows(stored.union(erased))]

    def store(self, tasks: Sequence[TaskState]) -> None:
        if not tasks:
            return
        prepared = {storable(task.task.id): rows_of(task) for task in tasks}
        with self.database.transaction() as connection:
            first = reserve(connection, len(prepared))
            stats.catch_up(connection)
            _settle_taken_ids(connection, prepared)
            # A worker may have collected a task just before it was erased.
            erased = select(_ERASURE.id, _ERASURE.created).where(_ERASURE.id.in_(prepared))
            for task_id, created in connection.execute(erased):
                if task_id in prepared and prepared[task_id][tables.tasks][0]["created"] == created:
                    del prepared[task_id]
            batches: dict[Table, list[Row]] = {}
            for sequence, rows in enumerate(prepared.values(), first):
                for table, own in rows.items():
                    key = {"sequence" if table is tables.tasks else "task": sequence}
                    batches.setdefault(table, []).extend(row | key for row in own)
            for table, batch in batches.items():
                if batch:
                    connection.execute(insert(table), batch)
            stats.add(connection, range(first, first + len(prepared)))

    def task(self, task_id: str) -> TaskState | None:
        found = self._last(1, _TASK.id == storable(task_id))
        return found[0] if found else None

    def tasks(self, filter: TaskFilter) -> list[Summary]:
        query = select(tables.tasks).order_by(_TASK.created.desc()).limit(filter.limit)
        for name in ("state", "code", "agent", "conversation"):
            if (value := getattr(filter, name)) is not None:
                query = query.where(_TASK[name] == storable(value))
        query = query.where(*stats.conditions(filter))
        database = self.database
        rows = text_search.search(database, query, filter) if filter.text else database.rows(query)
        return [summary_of(row._mapping) for row in rows]

    def retries(self, task_id: str, limit: int) -> list[TaskState]:
        return self._last(limit, _TASK.origin == storable(task_id))

    def earlier(
        self,
        tenant: str | None,
        correlation_key: CorrelationKey,
        value: str,
        before: float,
        limit: int,
        user: str | None = None,
    ) -> list[TaskState]:
        journal, newest = tables.journals.c, _TASK.created.desc()
        last = (
            select(_TASK.sequence, _TASK.created, func.length(journal.events).label("bytes"))
            .join(tables.journals)
            .where(_correlated(tenant, correlation_key, value, user), _TASK.created < before)
            .order_by(newest)
            .limit(limit)
            .subquery()
        )
        # Compressed journals are mostly the smaller, so this only spares reading the rest.
        newer = func.sum(last.c.bytes).over(order_by=last.c.created.desc()) - last.c.bytes
        sized = select(last.c.sequence, last.c.created, newer.label("newer")).subquery()
        query = (
            select(journal.events)
            .join(sized, sized.c.sequence == journal.task)
            .where(sized.c.newer <= 2 * HISTORY_BYTES)
            .order_by(sized.c.created.desc())
        )
        found, total = [], 0
        for row in self.database.rows(query):
            found.append(task := TaskState.of(unpack(row.events)))
            if (total := total + weight(task)) > HISTORY_BYTES:
                break
        return found[::-1]

    def conversation_ends(
        self,
        filter: ConversationFilter,
        also: Collection[ConversationKey],
        but: Collection[ConversationKey],
    ) -> list[Summary]:
        with self.database.connect() as connection:

            def ends_of(key: ConversationKey) -> Sequence[RowMapping]:
                own = select(_TASK.sequence).where(
                    _correlated(key.tenant, "conversation", key.name, key.user)
                )
                orders = (_TASK.created, _TASK.created.desc())
                ends = [own.order_by(order).limit(1).scalar_subquery() for order in orders]
                return (
                    connection.execute(select(tables.tasks).where(_TASK.sequence.in_(ends)))
                    .mappings()
                    .all()
                )

            rows, wanted = [row for key in also for row in ends_of(key)], filter.limit
            for key in _conversations(connection, filter):
                if key in also or key in but:
                    continue
                ends = ends_of(key)
                if filter.before is None or all(row["created"] < filter.before for row in ends):
                    rows += ends
                    if not (wanted := wanted - 1):
                        break
            return [*map(summary_of, rows)]

    def hold(self, hold_id: str) -> tuple[Hold, Decision] | None:
        owners = select(tables.holds.c.task).where(tables.holds.c.id == storable(hold_id))
        for task in self._last(1, _TASK.sequence.in_(owners)):
            if hold_id in task.decisions:
                return task.holds[hold_id], task.decisions[hold_id]
        return None

    def owned_by(self, tenant: str | None, limit: int, user: str | None = None) -> list[str]:
        return self._ids(limit, _owned(tenant, user))

    def finished_before(self, time: float, limit: int) -> list[str]:
        # The first condition follows from the second, but has an index.
        return self._ids(limit, _TASK.created < time, _TASK.finished < time)

    def hold_ids(self, tenant: str | None, user: str | None = None) -> set[str]:
        query = select(tables.holds.c.id).join(tables.tasks).where(_owned(tenant, user))
        return {row.id for row in self.database.rows(query)}

    def erase(self, task_ids: Sequence[str], keep_spending: bool = False) -> None:
        chosen = _TASK.id.in_([*map(storable, task_ids)])
        removal = delete(tables.tasks).where(chosen)
        with self.database.transaction() as connection:
            first = reserve(connection, len(task_ids))
            sequences = connection.scalars(select(_TASK.sequence).where(chosen)).all()
            if keep_spending:
                stats.keep_spending(connection, sequences)
            stats.remove(connection, sequences)
            gone = connection.execute(removal.returning(_TASK.id, _TASK.created)).mappings().all()
            if rows := [{**row, "sequence": number} for number, row in enumerate(gone, first)]:
                connection.execute(insert(tables.erasures), rows)

    def erase_spending(self, tenant: str) -> None:
        with self.database.transaction() as connection:
            stats.erase_spending(connection, tenant)

    def scrub(self) -> None:
        text_search.scrub(self.database)
        self.database.vacuum(tables.metadata.tables)

    def _ids(self, limit: int, *conditions: ColumnElement[bool]) -> list[str]:
        query = select(_TASK.id).where(*conditions).limit(limit)
        return [row.id for row in self.database.rows(query)]

    def _last(self, limit: int, *conditions: ColumnElement[bool]) -> list[TaskState]:
        query = _JOURNALS.where(*conditions).order_by(_TASK.created.desc()).limit(limit)
        return [TaskState.of(unpack(row.events)) for row in reversed(self.database.rows(query))]


def _conversations(connection: Connection, filter: ConversationFilter) -> Iterator[ConversationKey]:
    """Yield conversations, by their latest task. GROUP BY would read every task for each page."""
    query = (
        select(_TASK.created, _TASK.conversation, _TASK.tenant, _TASK.end_user)
        .where(_TASK.conversation.is_not(None))
        .where(*stats.conditions(Selection(tenant=filter.tenant, user=filter.user)))
        .order_by(_TASK.created.desc())
        .limit(4 * filter.limit + 200)
    )
    seen, before = set(), inf if filter.before is None else filter.before
    while rows := connection.execute(query.where(_TASK.created < before)).all():
        for _, name, tenant, user in rows:
            if (name, tenant, user) not in seen:
                seen.add((name, tenant, user))
                yield ConversationKey(name=name, tenant=tenant, user=user)
        before = rows[-1].created


def _correlated(
    tenant: str | None, correlation_key: CorrelationKey, value: str, user: str | None
) -> ColumnElement[bool]:
    return (
        (_TASK[correlation_key] == storable(value))
        & equals(_TASK.tenant, tenant)
        & equals(_TASK.end_user, user)
    )


def _owned(tenant: str | None, user: str | None) -> ColumnElement[bool]:
    of_tenant = equals(_TASK.tenant, tenant)
    return of_tenant if user is None else of_tenant & (_TASK.end_user == storable(user))


def _settle_taken_ids(connection: Connection, prepared: dict[str, dict[Table, list[Row]]]) -> None:
    """Leave out the tasks that are stored already. A task that has another's id, having been
    admitted while the archive was down, gets the id `ID~CREATED`."""
    ids = [*prepared]
    while ids:
        taken = connection.execute(select(_TASK.id, _TASK.created).where(_TASK.id.in_(ids))).all()
        ids = []
        for task_id, created in taken:
            rows = prepared.pop(task_id)
            if (row := rows[tables.tasks][0])["created"] != created:
                row["id"] = f"{task_id}~{row['created']}"
                prepared[row["id"]] = rows
                ids.append(row["id"])

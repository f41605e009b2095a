"""Storing finished tasks, and finding them again."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, Table, insert, select, update

from chordal.archive import schema, tables
from chordal.archive.database import Database
from chordal.archive.packing import unpack
from chordal.archive.rows import Row, rows_of, storable, summary_of
from chordal.core.history import Bond
from chordal.core.hold import Decision, Hold
from chordal.core.progress import Progress
from chordal.core.task import Summary, TaskFilter

_TASK = tables.tasks.c
_JOURNALS = select(_TASK.sequence, tables.journals.c.events).join(tables.journals)
_LONGEST_SEARCH = 1000
"""More than any summary's prompt, and less than SQLite's limit on a pattern."""


class Archive:
    """The `History` in SQL. Any number of threads and processes may use it at once."""

    def __init__(self, url: str) -> None:
        self.database = Database(url)

    def migrate(self) -> None:
        """Make or update the tables. Call it once before anything else."""
        schema.migrate(self.database)

    def close(self) -> None:
        self.database.close()

    def identity(self) -> str:
        with self.database.connect() as connection:
            return str(connection.execute(select(tables.archive.c.identity)).scalar_one())

    def store(self, tasks: Sequence[Progress]) -> None:
        if not tasks:
            return
        prepared = {storable(task.task.id): rows_of(task) for task in tasks}
        with self.database.transaction() as connection:
            first = _reserve(connection, len(prepared))
            for task_id in connection.scalars(select(_TASK.id).where(_TASK.id.in_(prepared))):
                del prepared[task_id]
            batches: dict[Table, list[Row]] = {}
            for sequence, rows in enumerate(prepared.values(), first):
                for table, own in rows.items():
                    key = {"sequence" if table is tables.tasks else "task": sequence}
                    batches.setdefault(table, []).extend(row | key for row in own)
            for table, batch in batches.items():
                if batch:
                    connection.execute(insert(table), batch)

    def task(self, task_id: str) -> Progress | None:
        found = self._last(1, _TASK.id == storable(task_id))
        return found[0] if found else None

    def tasks(self, filter: TaskFilter) -> list[Summary]:
        query = select(tables.tasks).order_by(_TASK.created.desc()).limit(filter.limit)
        for name in ("state", "agent", "tenant", "conversation"):
            if (value := getattr(filter, name)) is not None:
                query = query.where(_TASK[name] == storable(value))
        if filter.text:
            text = storable(filter.text[:_LONGEST_SEARCH].lower())
            query = query.where(_TASK.prompt_lower.contains(text, autoescape=True))
        if filter.before is not None:
            query = query.where(_TASK.created < filter.before)
        with self.database.connect() as connection:
            return [summary_of(row) for row in connection.execute(query).mappings()]

    def earlier(
        self, tenant: str | None, bond: Bond, value: str, before: float, limit: int
    ) -> list[Progress]:
        return self._last(
            limit,
            _TASK[bond] == storable(value),
            _TASK.tenant == (tenant and storable(tenant)),
            _TASK.created < before,
        )

    def hold(self, hold_id: str) -> tuple[Hold, Decision] | None:
        owners = select(tables.holds.c.task).where(tables.holds.c.id == storable(hold_id))
        for task in self._last(1, _TASK.sequence.in_(owners)):
            if hold_id in task.decisions:
                return task.holds[hold_id], task.decisions[hold_id]
        return None

    def since(self, cursor: int, limit: int) -> list[tuple[int, Progress]]:
        """The next tasks in the order of storing, each with the cursor that follows it.
        A follower that starts at 0 sees every task once."""
        query = _JOURNALS.where(_TASK.sequence > cursor).order_by(_TASK.sequence).limit(limit)
        with self.database.connect() as connection:
            rows = connection.execute(query).all()
        return [(row.sequence, Progress.of(unpack(row.events))) for row in rows]

    def _last(self, limit: int, *conditions: ColumnElement[bool]) -> list[Progress]:
        query = _JOURNALS.where(*conditions).order_by(_TASK.created.desc()).limit(limit)
        with self.database.connect() as connection:
            rows = connection.execute(query).all()
        return [Progress.of(unpack(row.events)) for row in reversed(rows)]


def _reserve(connection: Connection, count: int) -> int:
    """The first of `count` new sequences. The counter stays locked until the commit, so writers
    take turns: none stores a task twice, and no sequence appears before a lower one."""
    counter = tables.archive.c.sequence
    advance = update(tables.archive).values(sequence=counter + count).returning(counter)
    return int(connection.execute(advance).scalar_one()) - count + 1

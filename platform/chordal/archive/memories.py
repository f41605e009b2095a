"""Notes, and what people have said of finished tasks. Each change takes a new sequence, so that
the index hears of it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, delete, insert, select, update

from chordal.archive import stats, tables
from chordal.archive.database import Database, storable
from chordal.archive.rows import unpack
from chordal.archive.tables import equals, reserve
from chordal.core.memory import Experience, Feedback, Note, Owner
from chordal.core.task_state import TaskState

_TASK, _SAID, _NOTE = tables.tasks.c, tables.feedback.c, tables.notes.c
_TASKS = select(
    _TASK.id, tables.journals.c.events, _SAID.verdict, _SAID.given_by, _SAID.note, _SAID.forgotten
).select_from(tables.tasks.join(tables.journals).outerjoin(tables.feedback))
_REMEMBERED = _SAID.forgotten.is_not(True)
BATCH = 500


class Change(NamedTuple):
    sequence: int
    id: str
    text: str = ""
    """What it is found by."""
    memory: Experience | Note | None = None
    """None if nothing is to be kept under that id."""
    weight: int = 1
    """How many points of the index it bears on."""


class Memories:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._rows = database.rows

    def head(self) -> tuple[str, int]:
        """The archive's identity, and its last sequence. All up to that one are committed."""
        row = self._rows(select(tables.archive))[0]
        return row.identity, row.sequence

    def task_changes(self, after: int, until: int, limit: int) -> list[Change]:
        """The next tasks that were stored, judged, forgotten or erased, as they stand now."""
        erasures = tables.erasures.c
        found: list[Row[Any]] = []
        for sequence, query in (
            (_TASK.sequence, _TASKS),
            (_SAID.sequence, _TASKS),
            (erasures.sequence, select(erasures.id)),
        ):
            query = query.add_columns(sequence).where(sequence > after, sequence <= until)
            found += self._rows(query.order_by(sequence).limit(limit))
        changes = []
        for row in sorted(found, key=lambda row: row.sequence)[:limit]:
            if "events" in row._fields and not row.forgotten:
                task = TaskState.of(unpack(row.events))
                experience = Experience.of(task, _feedback(row))
                changes.append(Change(row.sequence, row.id, task.task.request.text, experience))
            else:
                changes.append(Change(row.sequence, row.id))
        return changes

    def note_changes(self, after: int, until: int, limit: int) -> list[Change]:
        query = select(tables.notes).where(_NOTE.sequence > after, _NOTE.sequence <= until)
        return [
            Change(row.sequence, row.id, row.text or "", _note(row) if row.text else None)
            for row in self._rows(query.order_by(_NOTE.sequence).limit(limit))
        ]

    def experiences(
        self, owner: Owner, limit: int, ids: Collection[str] | None = None
    ) -> list[Experience]:
        """Return the owner's newest remembered tasks, or those with these ids."""
        query = _TASKS.where(_REMEMBERED)
        if ids is None:
            query = query.where(
                equals(_TASK.tenant, owner.tenant),
                equals(_TASK.end_user, owner.user),
                _TASK.turns > 0,
            )
            query = query.order_by(_TASK.created.desc()).limit(limit)
        else:  # With the tenant too, SQLite would choose its index and read all its tasks.
            query = query.where(_TASK.id.in_([*map(storable, ids)]))
        rows = self._rows(query)
        found = (Experience.of(TaskState.of(unpack(row.events)), _feedback(row)) for row in rows)
        return [each for each in found if each and (each.tenant, each.user) == owner]

    def remembered(self, ids: Collection[str]) -> set[str]:
        """Return those of these tasks that have been neither forgotten nor erased."""
        query = select(_TASK.id).select_from(tables.tasks.outerjoin(tables.feedback))
        return {row.id for row in self._rows(query.where(_REMEMBERED, _TASK.id.in_(ids)))}

    def notes(self, owner: Owner, limit: int, ids: Collection[str] | None = None) -> list[Note]:
        """Return the newest of the user's own notes and those for the whole tenant."""
        query = select(tables.notes).where(_NOTE.text.is_not(None))
        if ids is None:
            query = query.where(equals(_NOTE.tenant, owner.tenant))
            query = query.where(equals(_NOTE.end_user, owner.user) | _NOTE.end_user.is_(None))
            query = query.order_by(_NOTE.sequence.desc()).limit(limit)
        else:
            query = query.where(_NOTE.id.in_(ids))
        found = map(_note, self._rows(query))
        return [n for n in found if n.tenant == owner.tenant and n.user in (None, owner.user)]

    def add(self, note: Note) -> Note:
        """Store a note and return it. If its owner has one with the same text, return that."""
        row = note.model_dump(exclude={"user"}) | {
            "text": storable(note.text),
            "end_user": note.user,
        }
        twin = select(tables.notes).where(
            equals(_NOTE.tenant, note.tenant),
            equals(_NOTE.end_user, note.user),
            _NOTE.text == row["text"],
        )
        with self._database.transaction() as connection:
            sequence = reserve(connection, 1)
            if found := connection.execute(twin).first():
                return _note(found)
            connection.execute(insert(tables.notes), row | {"sequence": sequence})
        return note

    def judge(self, task_id: str, feedback: Feedback) -> bool:
        """Record feedback on a task, and return whether the archive has the task."""
        note = feedback.note and storable(feedback.note)
        values = {"verdict": feedback.verdict, "given_by": storable(feedback.by), "note": note}
        return bool(self._mark(values, _TASK.id == storable(task_id)))

    def forget(self, id: str) -> bool:
        """Delete a note, or mark a task as forgotten. Returns whether either has this id."""
        id = storable(id)
        return bool(
            self._drop_notes(_NOTE.id == id) or self._mark({"forgotten": True}, _TASK.id == id)
        )

    def prune(
        self, before: float, tenant: str | None, failed: bool, all_tenants: bool = False
    ) -> tuple[int, int]:
        """Forget tasks and notes from before this time. Returns how many of each."""
        old_tasks, old_notes = [_TASK.created < before, _REMEMBERED], [_NOTE.created < before]
        if not all_tenants:
            old_tasks.append(equals(_TASK.tenant, tenant))
            old_notes.append(equals(_NOTE.tenant, tenant))
        if failed:
            return self._mark({"forgotten": True}, *old_tasks, ~stats.WORKED), 0
        return self._mark({"forgotten": True}, *old_tasks), self._drop_notes(*old_notes)

    def erase_notes(self, owner: Owner) -> int:
        """Delete one user's notes, or with no user all of the tenant's."""
        of_user = [equals(_NOTE.end_user, owner.user)] if owner.user else []
        return self._drop_notes(equals(_NOTE.tenant, owner.tenant), *of_user)

    def _mark(self, values: dict[str, Any], *conditions: ColumnElement[bool]) -> int:
        tasks = select(_TASK.sequence).select_from(tables.tasks.outerjoin(tables.feedback))
        found = [row.sequence for row in self._rows(tasks.where(*conditions))]
        for start in range(0, len(found), BATCH):
            with self._database.transaction() as connection:
                _restate(connection, found[start : start + BATCH], values)
        return len(found)

    def _drop_notes(self, *conditions: ColumnElement[bool]) -> int:
        ids = [row.id for row in self._rows(select(_NOTE.id).where(_NOTE.text != "", *conditions))]
        blank = update(tables.notes).values(text=None, tenant=None, end_user=None, task_id=None)
        for start in range(0, len(ids), BATCH):
            batch = ids[start : start + BATCH]
            with self._database.transaction() as connection:
                for sequence, id in enumerate(batch, reserve(connection, len(batch))):
                    connection.execute(blank.where(_NOTE.id == id).values(sequence=sequence))
        return len(ids)


def _restate(connection: Connection, tasks: Sequence[int], values: dict[str, Any]) -> None:
    """Change these fields of the tasks' feedback, and keep the others."""
    first = reserve(connection, len(tasks))
    judged = tasks if "verdict" in values else ()
    stats.remove(connection, judged)
    removal = delete(tables.feedback).where(_SAID.task.in_(tasks)).returning(tables.feedback)
    earlier = {row["task"]: dict(row) for row in connection.execute(removal).mappings()}
    blank = {"verdict": None, "given_by": None, "note": None, "forgotten": False}
    remaining = connection.scalars(select(_TASK.sequence).where(_TASK.sequence.in_(tasks)))
    if rows := [
        earlier.get(task, blank) | values | {"task": task, "sequence": sequence}
        for sequence, task in enumerate(remaining, first)
    ]:
        connection.execute(insert(tables.feedback), rows)
    stats.add(connection, judged)


def _feedback(row: Row[Any]) -> Feedback | None:
    return Feedback(verdict=row.verdict, by=row.given_by, note=row.note) if row.verdict else None


def _note(row: Row[Any]) -> Note:
    return Note.load(row._asdict() | {"user": row.end_user})

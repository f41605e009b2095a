"""Finding tasks by a part of their id, prompt or error.

Common text is among the newest tasks, and rare text is looked up in `task_search`, an index of
trigrams: an FTS5 table on SQLite, and pg_trgm's on PostgreSQL.
"""

import logging
from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    Text,
    column,
    exc,
    func,
    literal_column,
    or_,
    select,
    table,
)

from chordal.archive import tables
from chordal.archive.database import Database, storable
from chordal.core.task import MIN_ID_CHARS, SEARCHED_ERROR_CHARS, TaskFilter

NEWEST = 5000
MAX_TRIGRAMS = 40

_TASK = tables.tasks.c
_FTS = table("task_search", column("rowid"), column("task_search"))
_TEXT = "({0}id || ' ' || {0}prompt_lower || ' ' || coalesce({0}error_lower, ''))"
"""What is indexed of a row of `tasks`. A trigger names the row before each column."""
_INDEXED = literal_column(_TEXT.format(""), Text)
logger = logging.getLogger(__name__)


def create_index(connection: Connection) -> None:
    run = connection.exec_driver_sql
    own, new, old = map(_TEXT.format, ("", "new.", "old."))
    if connection.dialect.name != "sqlite":
        try:
            with connection.begin_nested():
                run("CREATE EXTENSION IF NOT EXISTS pg_trgm")
                run(f"CREATE INDEX task_search ON tasks USING gin ({own} gin_trgm_ops)")
        except exc.DBAPIError as error:
            message = "A search of tasks will read them all, since pg_trgm can't be used: %s"
            logger.warning(message, error.orig)
        return
    run(
        "CREATE VIRTUAL TABLE task_search USING fts5(text, content='', detail=none, "
        "columnsize=0, tokenize='trigram case_sensitive 1')"
    )
    run(f"INSERT INTO task_search(rowid, text) SELECT sequence, {own} FROM tasks")
    run(
        "CREATE TRIGGER task_search_insert AFTER INSERT ON tasks BEGIN "
        f"INSERT INTO task_search(rowid, text) VALUES (new.sequence, {new}); END"
    )
    run(
        "CREATE TRIGGER task_search_delete AFTER DELETE ON tasks BEGIN "
        "INSERT INTO task_search(task_search, rowid, text) "
        f"VALUES ('delete', old.sequence, {old}); END"
    )


def search(database: Database, listed: Select[Any], filter: TaskFilter) -> Sequence[Row[Any]]:
    """The rows of `listed`, a page of tasks from the newest on, that have the filter's text."""
    # Longer text is in no task, and would pass SQLite's limit on a pattern.
    given = storable((filter.text or "")[: SEARCHED_ERROR_CHARS + 1])
    text = given.lower()
    places = [_TASK.prompt_lower.contains(text, autoescape=True)]
    if filter.search_errors:
        places.append(_TASK.error_lower.contains(text, autoescape=True))
    if len(given) >= MIN_ID_CHARS:
        places.append(func.substr(_TASK.id, 1, len(given)) == given)  # SQLite's LIKE ignores case.
    matching = listed.where(or_(*places))

    edge = database.rows(listed.with_only_columns(_TASK.created).offset(NEWEST).limit(1))
    if not edge or len(text) < 3:
        return database.rows(matching)
    if len(found := database.rows(matching.where(_TASK.created > edge[0].created))) == filter.limit:
        return found
    # Ordered by an expression, so that the database doesn't walk the index of times instead.
    rare = matching.order_by(None).order_by((_TASK.created + 0).desc())
    return database.rows(rare.where(_in_index(database, {text, given})))


def _in_index(database: Database, texts: set[str]) -> ColumnElement[bool]:
    if not database.is_sqlite:
        return or_(*[_INDEXED.contains(text, autoescape=True) for text in texts])
    query = " OR ".join(f"({_trigrams(text)})" for text in texts if len(text) >= 3)
    return _TASK.sequence.in_(select(_FTS.c.rowid).where(_FTS.c.task_search.match(query)))


def _trigrams(text: str) -> str:
    """An FTS5 query for the rows that have all of the text's first trigrams."""
    found = {text[at : at + 3] for at in range(min(len(text) - 2, MAX_TRIGRAMS))}
    return " AND ".join('"' + each.replace('"', '""') + '"' for each in sorted(found))


def scrub(database: Database) -> None:
    """FTS5 keeps a deleted row's trigrams until its parts are merged."""
    if database.is_sqlite:
        with database.transaction() as connection:
            connection.exec_driver_sql("INSERT INTO task_search(task_search) VALUES ('optimize')")

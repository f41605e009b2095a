"""The archive's tables. A change here needs a migration; a test compares the two."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
    update,
)
from sqlalchemy.dialects.postgresql import JSONB

from chordal.archive.database import storable

metadata = MetaData(
    naming_convention={"pk": "%(table_name)s_pkey", "fk": "%(table_name)s_%(column_0_name)s_fkey"}
)

_SEQUENCE = BigInteger().with_variant(Integer, "sqlite")  # There, INTEGER makes it the row id.
_JSON = JSON(none_as_null=True).with_variant(JSONB(none_as_null=True), "postgresql")
_TOKENS = ("cached_tokens", "cache_write_tokens", "reasoning_tokens")


def _task() -> Column[int]:
    owner = ForeignKey("tasks.sequence", ondelete="CASCADE")
    return Column("task", _SEQUENCE, owner, primary_key=True, autoincrement=False)


def _where_set(column: str) -> dict[str, Any]:
    return dict.fromkeys(("sqlite_where", "postgresql_where"), text(f"{column} IS NOT NULL"))


archive = Table(
    "archive",  # One row.
    metadata,
    Column("identity", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False),  # The last one given to a task.
    Column("watermark", Double, nullable=False, server_default="0"),  # The ledger's latest.
)

tasks = Table(
    "tasks",
    metadata,
    Column("sequence", _SEQUENCE, primary_key=True, autoincrement=False),  # In commit order.
    Column("id", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("tenant", Text),
    Column("conversation", Text),
    Column("idempotency_key", Text),
    Column("created", Double, nullable=False),
    Column("finished", Double),
    Column("turns", Integer, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Column("total_tokens", BigInteger, nullable=False),
    Column("cost", Double),
    Column("prompt", Text, nullable=False),
    # SQL's own lower() depends on the database and its locale.
    Column("prompt_lower", Text, nullable=False),
    Column("error", Text),
    *[Column(name, BigInteger, nullable=False, server_default="0") for name in _TOKENS],
    Column("origin", Text),  # The id of the task that a retry or a fork goes on from.
    Column("error_lower", Text),
    Column("code", Text),
    Column("end_user", Text),  # In PostgreSQL, `user` is the database's own.
    Column("metadata", _JSON),
    # text_search.py makes one more index, `task_search`.
    Index("tasks_by_origin", "origin", **_where_set("origin")),
    Index("tasks_by_user", "end_user", "tenant", "created", **_where_set("end_user")),
    Index("tasks_by_id", "id", unique=True),
    Index("tasks_by_created", "created"),
    Index("tasks_by_state", "state", "created"),
    Index("tasks_by_agent", "agent", "created"),
    Index("tasks_by_tenant", "tenant", "created", **_where_set("tenant")),
    Index(
        "tasks_by_conversation", "conversation", "tenant", "created", **_where_set("conversation")
    ),
    Index("tasks_by_key", "idempotency_key", "tenant", "created", **_where_set("idempotency_key")),
)

labels = Table(
    "labels",  # A task's metadata as text, for searching.
    metadata,
    _task(),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Index("labels_by_value", "key", "value", "task"),
    sqlite_with_rowid=False,
)

journals = Table(
    "journals",  # Apart from the tasks, so that a search of those reads little.
    metadata,
    _task(),
    Column("events", LargeBinary, nullable=False),
)

holds = Table(
    "holds",
    metadata,
    _task(),
    Column("id", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("step", Text, nullable=False),
    Column("capability", Text),
    Column("arguments", _JSON, nullable=False),
    Column("reason", Text, nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("verdict", Text),
    Column("decided_by", Text),
    Column("decided_at", DateTime(timezone=True)),
    Column("edited_arguments", _JSON),
    Column("answer", _JSON),
    Column("note", Text),
    Index("holds_by_id", "id"),
)

call_counts = Table(
    "call_counts",
    metadata,
    _task(),
    Column("capability", Text, primary_key=True),
    Column("calls", Integer, nullable=False),
    Column("errors", Integer, nullable=False),
    Column("seconds", Double, nullable=False),
    sqlite_with_rowid=False,
)

task_totals = Table(
    "task_totals",  # What a task adds to the statistics. Its subtasks have rows of their own.
    metadata,
    _task(),
    Column("capability", Text, primary_key=True),  # Empty in a row that is not about calls.
    Column("agent", Text, primary_key=True),  # Empty in the sum of several agents.
    Column("whole", Boolean, nullable=False),  # False for one of several agents.
    Column("calls", Integer, nullable=False),
    Column("errors", Integer, nullable=False),
    Column("seconds", Double, nullable=False),
    *[Column(name, BigInteger, nullable=False) for name in ("tokens", *_TOKENS)],
    Column("cost", Double),
    sqlite_with_rowid=False,
)

statistics = Table(
    "statistics",  # Sums of `task_totals`. A key that the view doesn't have is empty.
    metadata,
    Column("view", Integer, primary_key=True),
    Column("tenant", Text, primary_key=True),
    Column("span", Integer, primary_key=True),  # In hours.
    Column("start", Integer, primary_key=True),  # In hours since the epoch.
    Column("agent", Text, primary_key=True),
    Column("whole", Boolean, primary_key=True),
    Column("name", Text, primary_key=True),  # Of a tenant or a capability.
    *[
        Column(name, BigInteger, nullable=False)
        for name in ("tasks", "count", "judged", "worked", "priced", "tokens", *_TOKENS)
    ],
    Column("seconds", Double, nullable=False),
    Column("cost", Double, nullable=False),
    sqlite_with_rowid=False,
)

erasures = Table(
    "erasures",  # What is left of an erased task, so that followers hear of it.
    metadata,
    Column("sequence", _SEQUENCE, primary_key=True, autoincrement=False),  # Shared with tasks.
    Column("id", Text, nullable=False),
    Column("created", Double, nullable=False),  # Tells it from a later task with the same id.
    Index("erasures_by_id", "id"),
)

feedback = Table(
    "feedback",  # What people have said of a task since it ended.
    metadata,
    _task(),
    Column("sequence", BigInteger, nullable=False),  # Of the last change. Shared with tasks.
    Column("verdict", Text),
    Column("given_by", Text),
    Column("note", Text),
    Column("forgotten", Boolean, nullable=False),  # It is no part of memory.
    Index("feedback_by_sequence", "sequence"),
)

notes = Table(
    "notes",  # A deleted one keeps its row, without text or tenant, so that followers hear of it.
    metadata,
    Column("id", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False),  # Of the last change. Shared with tasks.
    Column("tenant", Text),
    Column("task_id", Text),
    Column("text", Text),
    Column("created", Double, nullable=False),
    Column("end_user", Text),
    Index("notes_by_sequence", "sequence"),
    Index("notes_by_tenant", "tenant", "sequence"),
)

blobs = Table(
    "blobs",  # The content of files.
    metadata,
    Column("key", Text, primary_key=True),
    Column("tenant", Text, nullable=False),  # Empty for none.
    Column("digest", Text),  # Null while it is being written, and once it is to be deleted.
    Column("size", BigInteger, nullable=False),
    Column("url", Text),  # In S3. Null if the bytes are in `blob_chunks`.
    Column("expires", Double),  # Set while it has no digest.
    Index("blobs_by_content", "tenant", "digest", unique=True),
    Index("blobs_by_expiry", "expires", **_where_set("expires")),
)

blob_chunks = Table(
    "blob_chunks",
    metadata,
    Column("blob", Text, ForeignKey("blobs.key", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),  # A salted hash of its owner, content, name and type.
    Column("blob", Text, ForeignKey("blobs.key"), nullable=False),
    Column("end_user", Text),  # No other user can reach it.
    Column("name", Text, nullable=False),
    Column("media_type", Text, nullable=False),
    Column("pages", Integer, nullable=False),
    Column("expires", Double),  # Of an upload that no task has been given since.
    Index("files_by_blob", "blob"),
    Index("files_by_user", "end_user", **_where_set("end_user")),
    Index("files_by_expiry", "expires", **_where_set("expires")),
)

file_uses = Table(
    "file_uses",  # A file is kept for as long as one of its tasks is.
    metadata,
    Column("file", Text, ForeignKey("files.id", ondelete="CASCADE"), primary_key=True),
    Column("task_id", Text, primary_key=True),  # It may still be in the ledger.
    Column("check_at", Double),  # When to see whether the task exists. Null once it is archived.
    Index("file_uses_by_task", "task_id"),
    Index("file_uses_to_check", "check_at", **_where_set("check_at")),
)

documents = Table(
    "documents",  # A deleted one keeps its row, without id or text, so that followers hear of it.
    metadata,
    Column("key", Text, primary_key=True),  # A hash of the tenant and the id.
    Column("sequence", BigInteger, nullable=False),  # Of the last change. Shared with tasks.
    Column("tenant", Text),
    Column("id", Text),
    Column("updated", Double, nullable=False),
    Column("characters", Integer),
    Column("passages", Integer, nullable=False),  # The most that it has had.
    Column("metadata", Text),  # JSON.
    Column("model", Text),  # Which made the vectors.
    Column("text", Text),
    Column("vectors", LargeBinary),  # 16-bit floats, a row for each passage.
    Index("documents_by_sequence", "sequence"),
    Index("documents_by_tenant", "tenant", "sequence"),
    Index("documents_by_id", "tenant", "id"),
)


def equals(column: ColumnElement[Any], text: str | None) -> ColumnElement[bool]:
    """Compare a column with a text as it would be stored. None matches NULL."""
    return column == (text and storable(text))


def reserve(connection: Connection, count: int) -> int:
    """Take `count` new sequences, and return the first.

    The counter stays locked until the commit, so writers take turns: none stores a task twice, and
    no sequence appears before a lower one.
    """
    counter = archive.c.sequence
    advance = update(archive).values(sequence=counter + count).returning(counter)
    return int(connection.execute(advance).scalar_one()) - count + 1

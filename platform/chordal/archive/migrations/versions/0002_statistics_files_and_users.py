"""Statistics, search, users and failure codes; the watermark; files and documents."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

from chordal.archive import stats, text_search
from chordal.archive.database import storable
from chordal.archive.rows import unpack
from chordal.core.task import SEARCHED_ERROR_CHARS
from chordal.core.task_state import TaskState
from chordal.migration import code_of

revision = "0002"
down_revision = "0001"

SEQUENCE = sa.BigInteger().with_variant(sa.Integer, "sqlite")
JSON = sa.JSON().with_variant(JSONB, "postgresql")
TOKENS = ("cached_tokens", "cache_write_tokens", "reasoning_tokens")


def upgrade() -> None:
    op.add_column("archive", sa.Column("watermark", sa.Double, nullable=False, server_default="0"))
    op.add_column("notes", sa.Column("end_user", sa.Text))
    _add_task_columns()
    _fill_task_columns(op.get_bind())
    text_search.create_index(op.get_bind())
    _add_statistics()
    _add_files()
    _add_documents()


def _task_of(table: str) -> sa.Column[int]:
    owner = sa.ForeignKey("tasks.sequence", ondelete="CASCADE", name=f"{table}_task_fkey")
    return sa.Column("task", SEQUENCE, owner, primary_key=True, autoincrement=False)


def _index_where_set(name: str, table: str, *columns: str) -> None:
    where = sa.text(f"{columns[0]} IS NOT NULL")
    op.create_index(name, table, columns, sqlite_where=where, postgresql_where=where)


def _add_task_columns() -> None:
    for name in TOKENS:
        op.add_column("tasks", sa.Column(name, sa.BigInteger, nullable=False, server_default="0"))
    for name in ("origin", "error_lower", "code", "end_user"):
        op.add_column("tasks", sa.Column(name, sa.Text))
    op.add_column("tasks", sa.Column("metadata", JSON))
    _index_where_set("tasks_by_origin", "tasks", "origin")
    _index_where_set("tasks_by_user", "tasks", "end_user", "tenant", "created")
    op.create_table(
        "labels",
        _task_of("labels"),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("labels_by_value", "labels", ["key", "value", "task"])


def _fill_task_columns(connection: sa.Connection) -> None:
    page = sa.text(
        "SELECT sequence, state, error, events FROM tasks JOIN journals ON task = sequence "
        "WHERE sequence > :after AND task > :after ORDER BY sequence LIMIT 1000"
    )
    change = sa.text(
        "UPDATE tasks SET origin = :origin, error_lower = :error, code = :code WHERE sequence = :at"
    )
    after = 0
    while rows := connection.execute(page, {"after": after}).all():
        changes = []
        for after, state, error, events in rows:
            origin = TaskState.of(unpack(events)[:1]).task.origin
            values = {
                "origin": origin and storable(origin.id),
                "error": error and error[:SEARCHED_ERROR_CHARS].lower(),
                "code": None if state == "succeeded" else str(code_of(state, error)),
            }
            if any(values.values()):
                changes.append(values | {"at": after})
        if changes:
            connection.execute(change, changes)


def _add_statistics() -> None:
    op.create_table(
        "task_totals",
        _task_of("task_totals"),
        sa.Column("capability", sa.Text, primary_key=True),
        sa.Column("agent", sa.Text, primary_key=True),
        sa.Column("whole", sa.Boolean, nullable=False),
        sa.Column("calls", sa.Integer, nullable=False),
        sa.Column("errors", sa.Integer, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        *[sa.Column(name, sa.BigInteger, nullable=False) for name in ("tokens", *TOKENS)],
        sa.Column("cost", sa.Double),
        sqlite_with_rowid=False,
    )
    counts = ("tasks", "count", "judged", "worked", "priced", "tokens", *TOKENS)
    op.create_table(
        "statistics",
        sa.Column("view", sa.Integer, primary_key=True),
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("span", sa.Integer, primary_key=True),
        sa.Column("start", sa.Integer, primary_key=True),
        sa.Column("agent", sa.Text, primary_key=True),
        sa.Column("whole", sa.Boolean, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        *[sa.Column(name, sa.BigInteger, nullable=False) for name in counts],
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("cost", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    stats.catch_up(op.get_bind())

    # A call that ran a subtask was timed without the subtask.
    op.execute(
        "UPDATE call_counts SET seconds = totals.seconds FROM task_totals AS totals "
        "WHERE totals.task = call_counts.task AND totals.capability = call_counts.capability "
        "AND totals.whole AND totals.seconds <> call_counts.seconds"
    )


def _add_files() -> None:
    op.create_table(
        "blobs",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("digest", sa.Text),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("url", sa.Text),
        sa.Column("expires", sa.Double),
    )
    op.create_index("blobs_by_content", "blobs", ["tenant", "digest"], unique=True)
    _index_where_set("blobs_by_expiry", "blobs", "expires")
    op.create_table(
        "blob_chunks",
        sa.Column(
            "blob", sa.Text, sa.ForeignKey("blobs.key", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "files",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("blob", sa.Text, sa.ForeignKey("blobs.key"), nullable=False),
        sa.Column("end_user", sa.Text),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("media_type", sa.Text, nullable=False),
        sa.Column("pages", sa.Integer, nullable=False),
        sa.Column("expires", sa.Double),
    )
    op.create_index("files_by_blob", "files", ["blob"])
    _index_where_set("files_by_user", "files", "end_user")
    _index_where_set("files_by_expiry", "files", "expires")
    op.create_table(
        "file_uses",
        sa.Column("file", sa.Text, sa.ForeignKey("files.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("task_id", sa.Text, primary_key=True),
        sa.Column("check_at", sa.Double),
    )
    op.create_index("file_uses_by_task", "file_uses", ["task_id"])
    _index_where_set("file_uses_to_check", "file_uses", "check_at")


def _add_documents() -> None:
    op.create_table(
        "documents",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("tenant", sa.Text),
        sa.Column("id", sa.Text),
        sa.Column("updated", sa.Double, nullable=False),
        sa.Column("characters", sa.Integer),
        sa.Column("passages", sa.Integer, nullable=False),
        sa.Column("metadata", sa.Text),
        sa.Column("model", sa.Text),
        sa.Column("text", sa.Text),
        sa.Column("vectors", sa.LargeBinary),
    )
    op.create_index("documents_by_sequence", "documents", ["sequence"])
    op.create_index("documents_by_tenant", "documents", ["tenant", "sequence"])
    op.create_index("documents_by_id", "documents", ["tenant", "id"])

"""Tasks, their journals, holds, call counts and feedback; erasures; notes."""

from uuid import uuid4

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0001"
down_revision = None

SEQUENCE = sa.BigInteger().with_variant(sa.Integer, "sqlite")
JSON = sa.JSON().with_variant(JSONB, "postgresql")


def task_of(table: str) -> sa.Column[int]:
    owner = sa.ForeignKey("tasks.sequence", ondelete="CASCADE", name=f"{table}_task_fkey")
    return sa.Column("task", SEQUENCE, owner, primary_key=True, autoincrement=False)


def upgrade() -> None:
    archive = op.create_table(
        "archive",
        sa.Column("identity", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
    )
    op.bulk_insert(archive, [{"identity": uuid4().hex, "sequence": 0}])

    op.create_table(
        "tasks",
        sa.Column("sequence", SEQUENCE, primary_key=True, autoincrement=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text),
        sa.Column("conversation", sa.Text),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("finished", sa.Double),
        sa.Column("turns", sa.Integer, nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("completion_tokens", sa.BigInteger, nullable=False),
        sa.Column("total_tokens", sa.BigInteger, nullable=False),
        sa.Column("cost", sa.Double),
        sa.Column("prompt", sa.Text, nullable=False),
        sa.Column("prompt_lower", sa.Text, nullable=False),
        sa.Column("error", sa.Text),
    )
    op.create_index("tasks_by_id", "tasks", ["id"], unique=True)
    op.create_index("tasks_by_created", "tasks", ["created"])
    op.create_index("tasks_by_state", "tasks", ["state", "created"])
    op.create_index("tasks_by_agent", "tasks", ["agent", "created"])
    for name, columns in {
        "tasks_by_tenant": ["tenant", "created"],
        "tasks_by_conversation": ["conversation", "tenant", "created"],
        "tasks_by_key": ["idempotency_key", "tenant", "created"],
    }.items():
        is_set = sa.text(f"{columns[0]} IS NOT NULL")
        op.create_index(name, "tasks", columns, sqlite_where=is_set, postgresql_where=is_set)

    op.create_table(
        "journals", task_of("journals"), sa.Column("events", sa.LargeBinary, nullable=False)
    )

    op.create_table(
        "holds",
        task_of("holds"),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("step", sa.Text, nullable=False),
        sa.Column("capability", sa.Text),
        sa.Column("arguments", JSON, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("verdict", sa.Text),
        sa.Column("decided_by", sa.Text),
        sa.Column("decided_at", sa.DateTime(timezone=True)),
        sa.Column("edited_arguments", JSON),
        sa.Column("answer", JSON),
        sa.Column("note", sa.Text),
    )
    op.create_index("holds_by_id", "holds", ["id"])

    op.create_table(
        "call_counts",
        task_of("call_counts"),
        sa.Column("capability", sa.Text, primary_key=True),
        sa.Column("calls", sa.Integer, nullable=False),
        sa.Column("errors", sa.Integer, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )

    op.create_table(
        "erasures",
        sa.Column("sequence", SEQUENCE, primary_key=True, autoincrement=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
    )
    op.create_index("erasures_by_id", "erasures", ["id"])

    op.create_table(
        "feedback",
        task_of("feedback"),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("verdict", sa.Text),
        sa.Column("given_by", sa.Text),
        sa.Column("note", sa.Text),
        sa.Column("forgotten", sa.Boolean, nullable=False),
    )
    op.create_index("feedback_by_sequence", "feedback", ["sequence"])

    op.create_table(
        "notes",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("tenant", sa.Text),
        sa.Column("task_id", sa.Text),
        sa.Column("text", sa.Text),
        sa.Column("created", sa.Double, nullable=False),
    )
    op.create_index("notes_by_sequence", "notes", ["sequence"])
    op.create_index("notes_by_tenant", "notes", ["tenant", "sequence"])

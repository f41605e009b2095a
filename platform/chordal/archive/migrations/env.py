"""Run by Alembic, inside the transaction that `schema.migrate` holds."""

from alembic import context

from chordal.archive.schema import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()

import subprocess
import sys
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import event, inspect

from chordal.archive import schema, tables
from chordal.archive.store import Archive
from chordal.core.errors import InvalidInput

WORKER = """
import sys
from chordal.archive.store import Archive
archive = Archive(sys.argv[1])
print(flush=True)
sys.stdin.read()
archive.migrate()
print(archive.identity(), "alembic" in sys.modules)
"""


def migrate_together(url, count):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, url], **pipes) for _ in range(count)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
        worker.stdin = None
    return [worker.communicate()[0].split() for worker in workers]


def is_declared(name, *_):
    return not (name or "").startswith("task_search")  # Each database has its own kind.


@pytest.mark.parametrize("older", [False, True])
def test_a_new_and_a_migrated_archive_have_the_declared_tables(url, older):
    assert ScriptDirectory(str(schema.MIGRATIONS)).get_heads() == [schema.REVISION]
    with closing(Archive(url)) as archive:
        if older:
            with archive.database.transaction() as connection:
                schema.upgrade(connection, "0001")
        archive.migrate()
        assert_declared(archive)


def assert_declared(archive):
    with archive.database.connect() as connection:
        options = {"version_table": schema.VERSION_TABLE, "include_name": is_declared}
        context = MigrationContext.configure(connection, opts=options)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, tables.metadata) == []
        for name, table in tables.metadata.tables.items():  # Alembic doesn't compare these.
            key = inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()


def test_workers_may_make_the_tables_at_once_and_load_no_alembic(url):
    first, *others = migrate_together(url, 3)
    assert others == [first, first] and first[1] == "False"
    with closing(Archive(url)) as later:
        later.migrate()
        assert later.identity() == first[0]


def test_a_migration_that_breaks_off_leaves_nothing_behind(url):
    def crash(_connection, _cursor, statement, *_):
        if "CREATE TABLE holds" in statement:
            raise SystemError

    with closing(Archive(url)) as archive:
        with archive.database.connect() as connection:
            engine = connection.engine
        event.listen(engine, "before_cursor_execute", crash)
        with pytest.raises(SystemError):
            archive.migrate()
        event.remove(engine, "before_cursor_execute", crash)
        assert inspect(engine).get_table_names() == []
        archive.migrate()
        assert archive.identity()


def test_a_newer_schema_is_refused(archive):
    with archive.database.transaction() as connection:
        connection.exec_driver_sql("UPDATE chordal_version SET version_num = '9999'")
    with pytest.raises(InvalidInput, match="schema 9999, from a newer Chordal"):
        archive.migrate()


def test_a_database_that_cannot_hold_unicode_is_refused(postgres):
    url = postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0")
    with closing(Archive(url)) as archive, pytest.raises(InvalidInput, match="encoding LATIN1"):
        archive.migrate()

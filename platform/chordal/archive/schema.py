"""Making the archive's tables or bringing them up to date, however many workers try at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from uuid import uuid4

from sqlalchemy import Connection, insert, inspect

from chordal.archive import tables, text_search
from chordal.archive.database import Database
from chordal.core.errors import InvalidInput
from chordal.process import file_lock

REVISION = "0002"
"""The last migration. Alembic is slow to import, so only an older database loads it."""

VERSION_TABLE = "chordal_version"
"""Not Alembic's default, which another program in the same database may use."""

MIGRATIONS = Path(__file__).with_name("migrations")
_ADVISORY_LOCK = int.from_bytes(b"chordal")
_alembic = Lock()  # It keeps the running migration in globals.


def migrate(database: Database) -> None:
    with database.connect() as connection:
        if _revision(database, connection) == REVISION:
            return
    with _alembic, _alone(database) as connection:
        if not (found := _revision(database, connection)):
            _create(connection)
        elif found != REVISION:
            upgrade(connection, REVISION)


def upgrade(connection: Connection, revision: str) -> None:
    """Run the migrations up to this one."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, revision)


def _create(connection: Connection) -> None:
    # Unchecked, so that another program's table of the same name is an error.
    tables.metadata.create_all(connection, checkfirst=False)
    text_search.create_index(connection)
    connection.execute(insert(tables.archive), {"identity": uuid4().hex, "sequence": 0})
    run = connection.exec_driver_sql
    run(f"CREATE TABLE {VERSION_TABLE} (version_num VARCHAR(32) NOT NULL PRIMARY KEY)")
    run(f"INSERT INTO {VERSION_TABLE} VALUES ('{REVISION}')")


def _revision(database: Database, connection: Connection) -> str | None:
    """Return the schema's revision, or None if there are no tables. Refuse a newer one."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    found: str = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar_one()
    if found > REVISION:
        # This code would leave out whatever the newer one expects in each task's rows.
        raise InvalidInput(
            f"The archive at {database} has schema {found}, from a newer Chordal; this one knows "
            f"up to {REVISION}. Upgrade Chordal."
        )
    return found


@contextmanager
def _alone(database: Database) -> Iterator[Connection]:
    """One transaction, so that a crash leaves no half-made schema, in one process at a time."""
    if database.is_sqlite:
        # Of two processes that turn WAL on at once, SQLite fails one without waiting.
        with file_lock(Path(f"{database}.lock")):
            with database.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
            with database.transaction() as connection:
                yield connection
        return
    with database.connect() as connection, connection.begin():
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise InvalidInput(
                f"The database at {database} has the encoding {encoding}, which can't hold every "
                "prompt. Create it with ENCODING 'UTF8'."
            )
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
        yield connection

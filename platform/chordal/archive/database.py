"""Connections to SQLite or PostgreSQL."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Executable,
    PoolProxiedConnection,
    Row,
    create_engine,
    event,
    exc,
    make_url,
)

from chordal.core.errors import InvalidInput, Unavailable
from chordal.core.record import without_surrogates

WAIT_SECONDS = 30
"""How long to wait for another writer."""

_POSTGRESQL = ("postgresql", "postgres", "postgresql+psycopg")
_CONNECTION_DEFAULTS = {
    "application_name": "chordal",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    # A server that vanishes without closing its connections is noticed in half a minute.
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
# A writer that freezes must not stop the others, and a commit must outlive a crash.
_BEFORE_WRITING = f"""
    SELECT set_config('lock_timeout', '{WAIT_SECONDS}s', true),
           set_config('idle_in_transaction_session_timeout', '{WAIT_SECONDS}s', true),
           CASE current_setting('synchronous_commit')
               WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END
"""


class Database:
    def __init__(self, url: str) -> None:
        self.url = _parse(url)
        self.is_sqlite = self.url.drivername == "sqlite"
        self._engine = _sqlite(self.url) if self.is_sqlite else _postgresql(self.url)
        self._kept: PoolProxiedConnection | None = None
        self._keeping = Lock()

    def __str__(self) -> str:
        """Where it is, without credentials."""
        if self.is_sqlite:
            return str(self.url.database)
        place = URL.create("postgresql", None, None, self.url.host, self.url.port)
        return str(place.set(database=self.url.database))

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except exc.TimeoutError:
            raise Unavailable(f"The archive at {self} is busy: no connection came free.") from None
        except exc.DBAPIError as error:
            cause = str(error.orig).partition("\n")[0]
            raise Unavailable(f"Can't use the archive at {self}: {cause}") from None

    def rows(self, query: Executable) -> Sequence[Row[Any]]:
        with self.connect() as connection:
            return connection.execute(query).all()

    def among(self, table: str, column: str, values: Sequence[str]) -> set[str]:
        """Return those of the values that a column has.

        Each new task waits for this query, so it goes straight to the driver, on a connection
        that is kept.
        """
        marks = ", ".join(["?" if self.is_sqlite else "%s"] * len(values))
        query = f"SELECT {column} FROM {table} WHERE {column} IN ({marks})"
        with self._keeping:
            if kept := self._kept:
                try:
                    cursor = kept.cursor()
                    cursor.execute(query, values)
                    found = {row[0] for row in cursor.fetchall()}
                    kept.rollback()
                    return found
                except self._engine.dialect.loaded_dbapi.Error:  # It may only have been closed.
                    self._kept = None
                    kept.invalidate()
            with self.connect() as connection:
                found = set(connection.exec_driver_sql(query, tuple(values)).scalars())
                self._kept = self._engine.raw_connection()
        return found

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """For writing. It is on disk when the block ends."""
        with self.connect() as connection, connection.begin():
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else _BEFORE_WRITING)
            yield connection

    def vacuum(self, tables: Iterable[str]) -> None:
        """Write the tables anew, so that their files keep no deleted row. Others wait meanwhile."""
        with self.connect() as connection:
            run = connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql
            if not self.is_sqlite:
                run(f"VACUUM (FULL, ANALYZE) {', '.join(tables)}")
                return
            run("VACUUM")
            if run("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
                raise Unavailable(f"A reader keeps old pages in {self}-wal. End it and try again.")

    def close(self) -> None:
        if kept := self._kept:
            self._kept = None
            kept.close()
        self._engine.dispose()


def storable(text: str) -> str:
    """Without NUL, which PostgreSQL refuses, and lone surrogates, which both databases do."""
    return without_surrogates(text.replace("\0", "\ufffd"))


def read_url(text: str) -> URL | None:
    """Parse a database's URL. Returns None if it is malformed."""
    # With a bare @ in the password, the rest of it would be taken for the host, and shown.
    if text.count("@") > 1:
        return None
    try:
        return make_url(text)
    except (exc.ArgumentError, ValueError):
        return None


def _parse(text: str) -> URL:
    path = text.removeprefix("sqlite:///")
    if path not in (text, "", ":memory:"):
        # Taken as it is, since a folder's name may hold a ? or a %.
        return URL.create("sqlite", database=path)
    url = read_url(text)
    if not url or url.drivername not in _POSTGRESQL:
        raise InvalidInput(
            "CHORDAL_DATABASE_URL: expected postgresql://USER:PASSWORD@HOST:PORT/DATABASE "
            "(with %40 for an @ in the user or password) or sqlite:///PATH"
        )
    return url.set(drivername="postgresql+psycopg", query=_CONNECTION_DEFAULTS | dict(url.query))


def _sqlite(url: URL) -> Engine:
    engine = create_engine(url, connect_args={"timeout": WAIT_SECONDS}, json_serializer=str)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # The ledger forgets a task once it is stored, so each commit has to reach the disk.
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")

    return engine


def _postgresql(url: URL) -> Engine:
    try:
        return create_engine(
            url,
            pool_pre_ping=True,
            json_serializer=str,
            # Whatever the server's default: a writer must see what the one before it committed.
            isolation_level="READ COMMITTED",
        )
    except ImportError:
        raise InvalidInput(
            "CHORDAL_DATABASE_URL names PostgreSQL, which needs an extra: "
            "install Chordal as `chordal[postgres]`."
        ) from None

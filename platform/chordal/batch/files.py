"""A batch's files: the progress of each row, and the output."""

import csv
import json
import os
import re
import sqlite3
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, Literal, Self

from chordal.batch.rows import Row, Source, format_of
from chordal.core.errors import Code, Conflict, InvalidInput
from chordal.migration import upgrade_batch

_APPLICATION_ID = 0x43484231
_TABLES = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value);
CREATE TABLE IF NOT EXISTS entries (
    key TEXT PRIMARY KEY, size, state, task, charged, allowance, cost, output, error, code, reached,
    files
) WITHOUT ROWID;
CREATE TEMP TABLE items (stage, row, fields, key);
CREATE TEMP TABLE seen (digest TEXT PRIMARY KEY, times) WITHOUT ROWID;
COMMIT;
"""


@dataclass
class Entry:
    """The work for one row, over all runs."""

    key: str
    size: int
    """Of its request, in characters."""
    state: Literal["new", "running", "succeeded", "failed"] = "new"
    task: str | None = None
    """Its latest attempt."""
    charged: str | None = None
    """The latest attempt whose cost is in `cost`."""
    allowance: float | None = None
    """The part of the budget that is set aside for the attempt, and is its cost limit."""
    cost: float = 0
    output: str = "null"
    """As JSON."""
    error: str | None = None
    code: str | None = None
    reached: float | None = None
    """The limit that its latest attempt reached."""
    files: str | None = None
    """Those that its task returned, as JSON."""

    @property
    def outgrown(self) -> bool:
        """Whether its latest attempt failed for want of a larger allowance."""
        return bool(self.allowance) and (self.code, self.reached) == (
            Code.COST_LIMIT,
            self.allowance,
        )


@dataclass(frozen=True)
class Item:
    """A row of this run. A bad one has no fields and no entry."""

    row: Row
    fields: dict[str, Any] | None
    entry: Entry | None


class ProgressFile:
    """An SQLite file with the state of each row, from which a later run resumes."""

    def __init__(self, path: Path) -> None:
        try:
            self._db = sqlite3.connect(path, timeout=0, isolation_level=None)
        except sqlite3.Error as error:
            raise InvalidInput(f"Can't write {path}: {error}.") from None
        problem = f"Can't use {path} for the batch's progress"
        try:
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            owner = self._one("PRAGMA application_id")
            if owner != _APPLICATION_ID and self._one("PRAGMA page_count"):
                self._db.close()
                raise InvalidInput(f"{problem}: it is some other database.")
            self._db.executescript(_TABLES)
            upgrade_batch(self._db)
            self.id = uuid.UUID(self.fact("id") or self.note("id", str(uuid.uuid4())))
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        except sqlite3.Error as error:
            self._db.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise Conflict(f"Another batch is using {path}.") from None
            raise InvalidInput(f"{problem}: {error}.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def _one(self, query: str, *values: Any) -> Any:
        found = self._db.execute(query, values).fetchall()
        return found[0][0] if found else None

    def fact(self, name: str) -> Any:
        return json.loads(self._one("SELECT value FROM facts WHERE name = ?", name) or "null")

    def note(self, name: str, value: Any) -> Any:
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))
        return value

    def load(self, stage: str, salt: str, rows: Iterable[tuple[Row, dict[str, Any] | None]]) -> int:
        """Take in rows and their tasks' fields. A row's key follows from its fields and from how
        many equal rows came before, so rows can be added, removed or sorted between runs."""
        count = 0
        for row, fields in rows:
            key, text = None, json.dumps(fields)
            if fields is not None:
                digest = sha256((salt + json.dumps(fields, sort_keys=True)).encode()).hexdigest()
                again = "ON CONFLICT DO UPDATE SET times = times + 1 RETURNING times"
                times = self._one(f"INSERT INTO seen VALUES (?, 1) {again}", digest[:32])
                key = f"{digest[:32]}.{times}"
            stored = json.dumps([row.line, row.values, row.delimiter, row.problem])
            self._db.execute("INSERT INTO items VALUES (?, ?, ?, ?)", (stage, stored, text, key))
            count += 1
        return count

    def items(self, stage: str) -> Iterator[Item]:
        """Yield a stage's rows in order. An open cursor would keep SQLite's log growing."""
        query = "SELECT rowid, row, fields, key FROM items WHERE rowid > ? AND stage = ? LIMIT 1"
        position = 0
        while found := self._db.execute(query, (position, stage)).fetchall():
            position, row, fields, key = found[0]
            entry = key and (next(self._entries("key", key), None) or Entry(key, len(fields)))
            yield Item(Row(*json.loads(row)), json.loads(fields), entry)

    def _entries(self, column: str, value: str) -> Iterator[Entry]:
        found = self._db.execute(f"SELECT * FROM entries WHERE {column} = ?", (value,)).fetchall()
        return (Entry(*values) for values in found)

    def running(self) -> Iterator[Entry]:
        return self._entries("state", "running")

    def save(self, entry: Entry) -> None:
        values = astuple(entry)
        self._db.execute(f"REPLACE INTO entries VALUES ({', '.join('?' * len(values))})", values)

    def spent(self) -> float:
        """Return the cost of all runs, including rows that have since left the input."""
        return float(self._one("SELECT total(cost) FROM entries"))


_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


class OutputFile:
    """The table of results. It never overwrites a file that the batch did not write."""

    def __init__(self, path: str | Path, source: Source) -> None:
        self._format, self._shown = format_of(Path(path)), path
        self._delimiter = "\t" if Path(path).suffix.lower() == ".tsv" else ","
        self._path = Path(path).resolve()
        self.progress_path = self._path.with_name(f"{self._path.name}.progress")
        if not self._path.parent.is_dir():
            raise InvalidInput(f"Can't write {path}: there is no folder {self._path.parent}.")
        if self._path.exists():
            given = isinstance(source, str | Path) and Path(source).exists() and source
            if given and self._path.samefile(given):
                raise InvalidInput(f"{path} is the input. Name another file for the output.")
            if not (self._path.is_file() and self.progress_path.exists()):
                raise InvalidInput(f"{path} exists, and no batch wrote it. Name another file.")

    def check(self, progress: ProgressFile) -> list[str]:
        """Refuse a file that has changed since the batch wrote it. Return its digest, if any."""
        present = [_digest(self._path)] if self._path.exists() else []
        if present and present[0] not in (progress.fact("written") or ()):
            raise InvalidInput(
                f"{self._shown} is not as the batch left it, and would be overwritten. Move it "
                f"away and run the batch again: finished rows are not paid for twice."
            )
        return present

    def write(
        self, progress: ProgressFile, columns: Sequence[str], rows: Iterable[dict[str, Any]]
    ) -> None:
        draft = self._path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with draft.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if self._format == "csv":
                    writer = csv.writer(file, delimiter=self._delimiter)
                    writer.writerow(map(_cell, columns))
                    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
                else:
                    file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
                file.flush()
                os.fsync(file.fileno())
            # Both, since a kill may come before or after the rename.
            progress.note("written", [*self.check(progress), _digest(draft)])
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value

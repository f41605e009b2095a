"""A worker's own copy of the workspace's files, since no one can say what a command will change.

It is filled once, and from then on follows the changes. It lives in a temporary SQLite database,
which has no name on the disk and goes with the process.
"""

import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from threading import Lock

from chordal_capabilities.changes import Change, Changes, Entry
from chordal_capabilities.hidden import HIDDEN_NAME
from chordal_capabilities.versions import MAX_KEPT_BYTES, content_of

MAX_BYTES = 256_000_000
_LEAST_BYTES = 2000
"""What a file counts for at least, which bounds their number too."""
_INSTALLED = ("/node_modules/", "/site-packages/")


class Mirror:
    def __init__(self, changes: Changes, cleanup: ExitStack) -> None:
        database = sqlite3.connect("", check_same_thread=False)
        self._database = cleanup.enter_context(closing(database))
        database.executescript("PRAGMA journal_mode = OFF; CREATE TABLE copies (content BLOB)")
        self._news = cleanup.enter_context(changes.follow(everything=True))
        self._rows: dict[tuple[str, Entry], int] = {}
        self._outdated: list[tuple[str, Entry]] = []
        self._room = MAX_BYTES
        self._users = 0
        self._lock = Lock()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Copies what has changed. No version that it has now is forgotten until the end."""
        with self._lock:
            self._catch_up(self._news())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1

    def content(self, path: str, entry: Entry) -> bytes | None:
        with self._lock:
            query = "SELECT content FROM copies WHERE rowid = ?"
            found = self._database.execute(query, [self._rows.get((path, entry))]).fetchone()
        return found[0] if found else None

    def _catch_up(self, news: dict[str, Change]) -> None:
        self._outdated += [(path, before) for path, (before, _) in news.items() if before]
        wanted = [(path, now) for path, (_, now) in news.items() if now and _copied(path, now)]
        # If not all fit, the user's own small files matter most.
        wanted.sort(key=lambda file: (any(part in file[0] for part in _INSTALLED), file[1].size))
        # On a full disk the command still runs, and undo says what it has no copy of.
        with suppress(sqlite3.OperationalError), self._database:
            while self._outdated and not self._users:
                self._forget(*self._outdated.pop())
            for path, entry in wanted:
                if _cost(entry) <= self._room:
                    self._copy(path, entry)

    def _copy(self, path: str, entry: Entry) -> None:
        with suppress(OSError):
            status = os.lstat(path)
            if (status.st_ino, status.st_ctime_ns) != (entry.inode, entry.changed):
                return
            if (content := content_of(path, status)) is not None:
                added = self._database.execute("INSERT INTO copies VALUES (?)", [content])
                self._rows[path, entry] = added.lastrowid or 0
                self._room -= _cost(entry)

    def _forget(self, path: str, entry: Entry) -> None:
        if row := self._rows.pop((path, entry), None):
            self._database.execute("DELETE FROM copies WHERE rowid = ?", [row])
            self._room += _cost(entry)


def _copied(path: str, entry: Entry) -> bool:
    return (
        (stat.S_ISREG(entry.mode) or stat.S_ISLNK(entry.mode))
        and entry.size <= MAX_KEPT_BYTES
        and not HIDDEN_NAME.fullmatch(path.rpartition("/")[2])
    )


def _cost(entry: Entry) -> int:
    return max(entry.size, _LEAST_BYTES)

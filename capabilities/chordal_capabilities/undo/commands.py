"""A checkpoint around each sandboxed command, from the worker's own copy of the workspace.

The copy is filled once, and from then on follows the changes. It lives in a temporary SQLite
database, which has no name on the disk and goes with the process.
"""

import os
import sqlite3
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from threading import Lock
from weakref import WeakKeyDictionary

from chordal import Call
from chordal_capabilities.sandbox import Sandbox
from chordal_capabilities.sandbox.guard import Guard
from chordal_capabilities.workspace import Workspace
from chordal_capabilities.workspace.changes import Change, Changes, Entry
from chordal_capabilities.workspace.checkpoints import MAX_CHANGE_BYTES, Changed, Work
from chordal_capabilities.workspace.rules import HIDDEN_NAME
from chordal_capabilities.workspace.versions import (
    DRAFT,
    MAX_KEPT_BYTES,
    Version,
    content_of,
    digest_of,
    kind_of,
    look,
    same,
)

MAX_BYTES = 256_000_000
_LEAST_BYTES = 2000
"""A smaller file counts as this much, which also limits the number of files."""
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


BY_GIT = "Git changed it, and undo leaves Git's work alone"
HIDDEN = "it is hidden"
IN_DOUBT = "another task was at work in the same moment, and may have changed it"


class Commands:
    def __init__(self) -> None:
        self._mirrors: WeakKeyDictionary[Guard, Mirror] = WeakKeyDictionary()
        self._lock = Lock()

    @contextmanager
    def recorded(self, sandbox: Sandbox, call: Call, by_git: bool) -> Iterator[None]:
        workspace, guard = sandbox.workspace, sandbox.guard
        store, changes = workspace.checkpoints, guard.changes
        if not store.cover(call):
            yield
            return
        with self._lock:
            mirror = self._mirrors[guard] = self._mirrors.get(guard) or Mirror(
                changes, guard.cleanup
            )
        # Stored first, so that undo knows of the command even if this worker dies.
        checkpoint = store.new(call, open=True)
        work = Work(call.task_id, checkpoint.id)
        began = store.begin(checkpoint, work, sandbox.timeout)
        with mirror.current(), changes.follow() as news:
            try:
                yield
            finally:
                files, copies = _compare(workspace, mirror, news())
                if files:
                    others = [each for each in store.work_since(began) if each != work]
                    files = [*_attributed(files, others, call.task_id, by_git)]
                done = replace(checkpoint, files=files, open=False)
                needed = {file.before.digest for file in files if file.before}
                store.end(done, work, {d: copies[d] for d in needed & copies.keys()})


def _compare(
    workspace: Workspace, mirror: Mirror, news: dict[str, Change]
) -> tuple[list[Changed], dict[str, bytes]]:
    files, copies, room = [], {}, 4 * MAX_CHANGE_BYTES
    visible = set(workspace.visible(map(Path, news))) if news else set()
    for path, (entry, _) in news.items():
        file = Path(path)
        # A command can make a file with a hidden name, but only a person can change one.
        if DRAFT.fullmatch(file.name) or (entry and HIDDEN_NAME.fullmatch(file.name)):
            continue
        name, after = workspace.name(file), _version(workspace, file)
        content = mirror.content(path, entry) if entry else None
        before = entry and _earlier(entry, content)
        if same(before, after):
            continue
        if file not in visible and not (after and after.kind == "link"):
            files.append(Changed(name, entry and Version("other"), after, HIDDEN))
        else:
            files.append(Changed(name, before, after))
            if before and content is not None and len(content) <= room:
                copies[before.digest] = content
                room -= len(content)
    return files, copies


def _version(workspace: Workspace, path: Path) -> Version | None:
    with suppress(OSError), workspace.folder(path.parent) as folder:
        return look(folder, path.name)[0]
    return None


def _earlier(entry: Entry, content: bytes | None) -> Version:
    kind = kind_of(entry.mode)
    digest = "" if kind == "folder" else "unknown" if content is None else digest_of(content)
    return Version(kind, entry.mode & 0o777, digest)


def _attributed(
    files: Sequence[Changed], others: Sequence[Work], task: str, by_git: bool
) -> Iterator[Changed]:
    """Leave out the changes that writes made, and mark those that another task may have made.

    The kernel says what changed while the command ran, but not who changed it.
    """
    written = {pair for work in others for pair in (work.wrote or {}).items()}
    foreign = [work.wrote for work in others if work.task != task]
    touched = {path for wrote in foreign for path in wrote or ()}
    for file in files:
        if file.mark in written:
            continue
        doubt = IN_DOUBT if None in foreign or file.mark[0] in touched else ""
        yield file._replace(problem=file.problem or (BY_GIT if by_git else doubt))

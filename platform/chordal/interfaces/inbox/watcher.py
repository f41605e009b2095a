"""Noticing whole files in the inbox, submitting them and delivering their results."""

import fcntl
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread

from watchdog.events import FileSystemEvent, FileSystemEventHandler
from watchdog.observers import Observer

from chordal.client import Client
from chordal.core.errors import InvalidInput, NotFound, Unavailable
from chordal.core.task_state import TaskState
from chordal.interfaces.inbox.files import Folder, Taken, is_temporary, printable_name, read_request
from chordal.process import file_lock

logger = logging.getLogger(__name__)


def is_being_written(file: Path) -> bool | None:
    """Say whether a process has the file open for writing, or None if that can't be known.

    Linux refuses a read lease while any writer has the file open, in whichever container. But it
    grants leases only to the file's owner and to root.
    """
    if file.is_symlink() or not file.is_file():
        return False
    if hasattr(fcntl, "F_SETLEASE"):
        with suppress(OSError), file.open("rb") as opened:
            # A writer who comes meanwhile has us signalled, and SIGIO would end the process.
            fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                if not _is_remote(file):
                    return True
            else:
                fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                return False
    return None


def has_visible_writer(file: Path) -> bool:
    """Search the processes for a writer. It is slow, and sees only those that we may inspect."""
    import psutil

    return any(
        opened.path == str(file) and getattr(opened, "mode", "w") != "r"
        for process in psutil.process_iter(["open_files"])
        for opened in process.info["open_files"] or ()
    )


def _is_remote(file: Path) -> bool:
    """Say whether the file is on NFS or SMB, which may refuse a lease though nobody writes."""
    import psutil

    for mount in psutil.disk_partitions(all=True):
        if mount.fstype.startswith(("nfs", "cifs", "smb")) and file.is_relative_to(
            os.path.realpath(mount.mountpoint)
        ):
            return True
    return False


SETTLE_SECONDS = 0.05
"""How long a file must stay as it is. A script may close it between one line and the next."""
DOUBT_SECONDS = 2.0
"""The same for an empty file, and for one whose writer we have not seen finish."""


class Arrivals(FileSystemEventHandler):
    """Finds the files that are complete, by scanning the folder.

    Events only make the next scan come sooner, and tell when another user's file was closed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.changed = threading.Event()
        self._last: dict[str, str] = {}
        """By name, what a writer last did: `opened`, `writing` or `closed`."""
        self._seen: dict[str, tuple[tuple[int, ...], float]] = {}
        """By name, how the file looks and since when."""
        self._latest = 0.0
        """When a file last came or changed."""

    def on_any_event(self, event: FileSystemEvent) -> None:
        name = Path(os.fsdecode(event.dest_path or event.src_path)).name
        if event.is_directory or is_temporary(name):
            return
        match event.event_type, self._last.get(name):
            case "closed" | "moved", _:
                self._last[name] = "closed"
            case "opened", None | "closed":
                self._last[name] = "opened"
                return  # Perhaps by us, which must not start another look.
            case "modified", "opened":
                self._last[name] = "writing"
            case "deleted", _:
                self._last.pop(name, None)
            case "opened" | "closed_no_write", _:
                return
        self.changed.set()

    def whole(self) -> Iterator[str]:
        """The names of the files that can be taken, oldest first."""
        looks = {}
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if not (is_temporary(entry.name) or entry.is_dir(follow_symlinks=False)):
                    with suppress(FileNotFoundError):
                        looks[entry.name] = _look(entry.path)
        now, before = time.monotonic(), self._seen
        self._seen = {
            name: before[name] if name in before and before[name][0] == look else (look, now)
            for name, look in looks.items()
        }
        self._latest = max([self._latest, *(since for _, since in self._seen.values())])
        for name in sorted(looks, key=lambda name: (looks[name][0], name)):
            with suppress(FileNotFoundError):
                if self._is_whole(name, now - self._seen[name][1]):
                    yield name

    @property
    def pause(self) -> float:
        """The seconds until the next scan. It is short, since a network folder sends no events,
        and watchdog holds events back for half a second after a file was moved out."""
        return 0.01 if time.monotonic() - self._latest < 0.6 else 0.075

    def _is_whole(self, name: str, quiet: float) -> bool:
        file, look, last = self._folder / name, self._seen[name][0], self._last.get(name)
        if quiet < (SETTLE_SECONDS if look[1] else DOUBT_SECONDS):
            return False
        if (writing := is_being_written(file)) is None and last != "closed":
            writing = last == "writing" or quiet < DOUBT_SECONDS or has_visible_writer(file)
        return not writing and _look(file) == look


def _look(path: str | Path) -> tuple[int, ...]:
    status = os.lstat(path)
    return status.st_mtime_ns, status.st_size, status.st_ino, status.st_ctime_ns


RETRY_SECONDS = 1.0
FIRST_LOOK = 0.005


@contextmanager
def watching(client: Client, path: Path) -> Iterator[None]:
    settings, folder = client.settings, Folder(path)
    for kept in (settings.project_file.parent, settings.workspace, Path.home()):
        if kept.is_relative_to(path):
            raise InvalidInput(
                f"CHORDAL_INBOX: every file in {path} would be moved and run as a task. "
                "Give the inbox a folder of its own."
            )
    try:
        folder.make()
    except OSError as error:
        raise InvalidInput(f"CHORDAL_INBOX: can't use {path}: {error.strerror}.") from None
    arrivals, stopped, observer = Arrivals(path), threading.Event(), Observer()
    observer.schedule(arrivals, str(path))
    try:
        observer.start()
    except OSError as error:  # Such as the limit on inotify's watches.
        logger.warning("The inbox gets no events, so it is only polled: %s", error)
    thread = Thread(target=Watcher(client, folder, arrivals, stopped).run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        arrivals.changed.set()
        observer.stop()
        thread.join(2)


class Watcher:
    def __init__(
        self, client: Client, folder: Folder, arrivals: Arrivals, stopped: threading.Event
    ) -> None:
        self._client, self._folder = client, folder
        self._arrivals, self._stopped = arrivals, stopped
        self._due: dict[Taken, float] = {}
        """When to look at each taken file's task again, in the order in which they were taken."""
        self._logged: set[str] = set()

    def run(self) -> None:
        """Of several watchers on one folder, one works and the others stand by."""
        while not self._stopped.is_set():
            with (
                self._logging_errors("The inbox"),
                suppress(BlockingIOError),
                file_lock(self._folder.private / "lock", wait=False),
            ):
                self._work()
            self._stopped.wait(RETRY_SECONDS)

    def _work(self) -> None:
        self._folder.make()
        self._due = dict.fromkeys(self._folder.left_over(), 0)
        while not self._stopped.is_set():
            self._arrivals.changed.clear()
            for taken in [each for each, due in self._due.items() if due <= time.monotonic()]:
                self._process(taken)
            for name in self._arrivals.whole():
                if self._stopped.is_set():
                    return
                with (
                    self._logging_errors(f"The inbox's file {name!r}"),
                    suppress(FileNotFoundError),
                ):
                    self._process(self._folder.take(name))
            soonest = min(self._due.values(), default=float("inf")) - time.monotonic()
            if self._arrivals.changed.wait(min(self._arrivals.pause, soonest)):
                time.sleep(0.005)  # A write in progress sends events without end.

    def _process(self, taken: Taken) -> None:
        self._due[taken] = time.monotonic() + RETRY_SECONDS
        with self._logging_errors(f"The inbox's task {taken.id}"):
            pause = self._advance(taken) if taken.place.exists() else None
            if pause is None:
                del self._due[taken]
            else:
                self._due[taken] = time.monotonic() + pause

    def _advance(self, taken: Taken) -> float | None:
        """Returns how soon to come back, or None once the file is dealt with."""
        if not (file := taken.file):
            taken.clear()
            return None
        try:
            progress = self._client.task(taken.id)
        except NotFound:
            if not taken.submitted:
                return self._submit(taken, file)
            lost = f"its task {taken.id} was erased or lost. It may have run"
            taken.fail(file, f"{printable_name(file)}: {lost}.")
            return None
        if progress.outcome:
            files = [
                each.listed() | {"path": taken.save(self._client.file(each.id))}
                for each in progress.outcome.files
            ]
            taken.deliver(file, _result(progress) | ({"files": files} if files else {}))
            return None
        if not taken.submitted:
            taken.mark_submitted()
        now = time.time()
        young, quiet = now - progress.created, now - progress.events[-1].at
        return min(2, max(FIRST_LOOK, min(young, 0.05) + quiet / 10))

    def _submit(self, taken: Taken, file: Path) -> float | None:
        if is_being_written(file):  # It was opened again in the instant in which we took it.
            return RETRY_SECONDS
        try:
            request = read_request(file, self._folder.path)
        except InvalidInput as error:
            taken.fail(file, str(error))
            return None
        if request.agent and not self._client.catalog().published:
            return RETRY_SECONDS  # No worker has started yet, so no agent can be called unknown.
        try:
            self._client.submit_request(request, taken.id)
        except InvalidInput as error:
            taken.fail(file, f"{printable_name(file)}: {error}")
            return None
        taken.mark_submitted()
        return FIRST_LOOK

    @contextmanager
    def _logging_errors(self, what: str) -> Iterator[None]:
        """A fault with one file, or an outage, must not end the watching. Each is logged once."""
        try:
            yield
        except Exception as error:
            expected = isinstance(error, OSError | Unavailable)
            if (message := f"{what} has to wait: {error}") not in self._logged:
                self._logged = {message} if len(self._logged) > 1000 else self._logged | {message}
                logger.warning("%s", message, exc_info=not expected)


def _result(progress: TaskState) -> dict[str, object]:
    assert progress.outcome
    return {"id": progress.task.id} | progress.outcome.model_dump(
        mode="json", exclude={"original", "files"}
    )

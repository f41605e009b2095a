"""Submitting the inbox's files and delivering their results."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event as Flag
from threading import Thread

from filelock import FileLock, Timeout
from watchdog.observers import Observer

from chordal.client import Client
from chordal.core.errors import InvalidInput, NotFound, Unavailable
from chordal.core.progress import Progress
from chordal.interfaces.inbox.arrivals import Arrivals
from chordal.interfaces.inbox.folder import Folder, Taken
from chordal.interfaces.inbox.reading import printable_name, read_request
from chordal.interfaces.inbox.writers import is_being_written

RETRY_SECONDS = 1.0
FIRST_LOOK = 0.005
logger = logging.getLogger(__name__)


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
    arrivals, stopped, observer = Arrivals(path), Flag(), Observer()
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
    def __init__(self, client: Client, folder: Folder, arrivals: Arrivals, stopped: Flag) -> None:
        self._client, self._folder = client, folder
        self._arrivals, self._stopped = arrivals, stopped
        self._due: dict[Taken, float] = {}
        """When to look at each taken file's task again, in the order in which they were taken."""
        self._told: set[str] = set()

    def run(self) -> None:
        """Of several watchers on one folder, one works and the others stand by."""
        while not self._stopped.is_set():
            with (
                self._surviving("The inbox"),
                suppress(Timeout),
                FileLock(self._folder.private / "lock", timeout=0),
            ):
                self._work()
            self._stopped.wait(RETRY_SECONDS)

    def _work(self) -> None:
        self._folder.make()
        self._due = dict.fromkeys(self._folder.left_over(), 0)
        while not self._stopped.is_set():
            self._arrivals.changed.clear()
            for taken in [each for each, due in self._due.items() if due <= time.monotonic()]:
                self._tend(taken)
            for name in self._arrivals.whole():
                if self._stopped.is_set():
                    return
                with self._surviving(f"The inbox's file {name!r}"), suppress(FileNotFoundError):
                    self._tend(self._folder.take(name))
            soonest = min(self._due.values(), default=float("inf")) - time.monotonic()
            if self._arrivals.changed.wait(min(self._arrivals.pause, soonest)):
                time.sleep(0.005)  # A write in progress sends events without end.

    def _tend(self, taken: Taken) -> None:
        self._due[taken] = time.monotonic() + RETRY_SECONDS
        with self._surviving(f"The inbox's task {taken.id}"):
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
            taken.deliver(file, _result(progress))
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
            request = read_request(file)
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
    def _surviving(self, what: str) -> Iterator[None]:
        """A fault with one file, or an outage, must not end the watching. Each is logged once."""
        try:
            yield
        except Exception as error:
            foreseen = isinstance(error, OSError | Unavailable)
            if (message := f"{what} has to wait: {error}") not in self._told:
                self._told = {message} if len(self._told) > 1000 else self._told | {message}
                logger.warning("%s", message, exc_info=not foreseen)


def _result(progress: Progress) -> dict[str, object]:
    assert progress.outcome
    return {"id": progress.task.id} | progress.outcome.model_dump(mode="json", exclude={"original"})

"""What every worker does in the background. There is no leader."""

import logging
import threading
from collections.abc import Callable, Mapping

from chordal.core.errors import ChordalError, Unavailable
from chordal.core.history import History
from chordal.core.progress import Progress
from chordal.ledger.due import BATCH, Due, Outbox

ARCHIVE_SECONDS = 5
logger = logging.getLogger(__name__)


class Chores:
    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def every(self, seconds: float, chore: Callable[[], object]) -> None:
        def repeat() -> None:
            while not self._stopping.wait(seconds):
                if not attempt(chore):
                    self._stopping.wait(2)

        self._threads.append(threading.Thread(target=repeat, daemon=True))
        self._threads[-1].start()

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join(timeout=2)  # One may be waiting for Redis to come back.


def attempt(chore: Callable[..., object], *arguments: object) -> bool:
    try:
        chore(*arguments)
    except ChordalError as error:
        logger.warning("%s", error)
    except Exception:
        logger.exception("A background chore broke")
    else:
        return True
    return False


def sweep(due: Due, handlers: Mapping[str, Callable[[str], object]]) -> None:
    """An entry of a kind that this worker doesn't handle comes up again, for another."""
    due.wait()
    for kind, subject in due.sweep():
        if kind in handlers:
            attempt(handlers[kind], subject)


def archive_finished(
    outbox: Outbox, archive: History, tell: Callable[[list[Progress]], None]
) -> None:
    def move(tasks: list[Progress]) -> None:
        archive.store(tasks)
        outbox.purge(tasks)

    while tasks := outbox.collect(ARCHIVE_SECONDS):
        tell(tasks)  # Ahead of the archive, which may be down.
        try:
            move(tasks)
        except Unavailable:
            archive.task(tasks[0].task.id)  # Raises if the archive as a whole is down.
            for task in tasks:  # It is not, so don't let one task keep the rest out.
                attempt(move, [task])
        if len(tasks) < BATCH:
            return

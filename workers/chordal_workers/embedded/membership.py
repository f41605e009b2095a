"""How a command finds, starts and leaves a keeper.

It is all done with file locks, which the kernel releases however a process ends:

    NAME.members  shared by every member; whoever gets it alone knows that none is left, and holds
                  it until the keeper has gone, so that a newcomer waits and then starts afresh
    NAME.gate     held by the one member who is starting or questioning the keeper
    NAME.keeper   held by the keeper, whose process id it contains
    NAME.json     the keeper's report: what a member needs to know, or why it could not start
"""

import fcntl
import json
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self

from chordal.core.errors import ChordalError, InvalidInput, Unavailable

Report = dict[str, Any]
MAX_LOG_BYTES = 10_000_000


def try_lock(file: IO[str], mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def log_file(home: Path, name: str) -> Path:
    """Return the path of a log to append to. A log that has grown large is rotated first."""
    file = home / "logs" / f"{name}.log"
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if file.exists() and file.stat().st_size > MAX_LOG_BYTES:
        file.replace(file.with_suffix(".old"))
    return file


def write_privately(file: Path, data: Report) -> None:
    """Write JSON atomically, to a file that only its owner can read."""
    draft = file.with_suffix(".draft")
    draft.touch(mode=0o600)
    draft.write_text(json.dumps(data))
    draft.replace(file)


class Place:
    """The files of one keeper."""

    def __init__(self, home: Path, name: str) -> None:
        self.home, self.name = home, name
        self.report = home / "stack" / f"{name}.json"

    def open(self, lock: str) -> IO[str]:
        self.report.parent.mkdir(mode=0o700, exist_ok=True)
        return self.report.with_suffix(f".{lock}").open("a+")


class Membership(Place):
    def __init__(self, home: Path, name: str) -> None:
        super().__init__(home, name)
        self._members: IO[str] | None = None
        self._gate = ExitStack()
        self._orders: Report = {}
        self._leaving = threading.Event()
        self._guard: threading.Thread | None = None
        self.started: int | None = None
        """The keeper's process id, if this member started it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def enter(self, orders: Report | None = None) -> None:
        """Become a member, and start the keeper if there is none. Call `wait` next."""
        self._members = self.open("members")
        fcntl.flock(self._members, fcntl.LOCK_SH)
        self._orders = orders or {}
        self._start()

    def _start(self) -> None:
        fcntl.flock(self._gate.enter_context(self.open("gate")), fcntl.LOCK_EX)
        if self._keeper():
            return
        with self.open("keeper") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._reap()
            self.report.unlink(missing_ok=True)
            lock.truncate(0)
            self.started = self._spawn(lock)
            lock.write(str(self.started))

    def _spawn(self, lock: IO[str]) -> int:
        """The keeper gets the lock as its descriptor 3, and its orders, which hold secrets, by
        stdin."""
        module = "chordal_workers.embedded.keeper"
        command = [sys.executable, "-P", "-m", module, self.name, str(self.home)]
        append = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        read, write = os.pipe()
        actions: list[tuple[Any, ...]] = [
            (os.POSIX_SPAWN_DUP2, read, 0),
            (os.POSIX_SPAWN_OPEN, 1, log_file(self.home, "stack"), append, 0o600),
            (os.POSIX_SPAWN_DUP2, 1, 2),
            (os.POSIX_SPAWN_DUP2, lock.fileno(), 3),
        ]
        with os.fdopen(read), os.fdopen(write, "w") as pipe:
            pid = os.posix_spawn(command[0], command, os.environ, file_actions=actions)
            json.dump(self._orders, pipe)
        return pid

    def look(self) -> Report:
        """Wait for the keeper's report, and return it."""
        while True:
            alive = self._keeper()
            with suppress(FileNotFoundError):
                return dict(json.loads(self.report.read_text()))
            if not alive:
                log = log_file(self.home, "stack")
                raise Unavailable(f"The embedded stack ended as it started. See {log}.")
            time.sleep(0.005)

    def wait(self) -> Report:
        """Wait until the keeper's processes are ready, and return its report."""
        report = self.look()
        if "error" in report:
            if self.started:
                self._stop()  # Before the next member, whose settings may be right, looks.
            raise InvalidInput(report["error"])
        self._gate.close()
        return report

    def guard(self) -> None:
        """Start the keeper again if it is killed. That is for the member who started it, whose
        environment it had."""

        def watch() -> None:
            while not self._leaving.wait(1):
                with suppress(ChordalError, OSError), self._gate:
                    if not self._keeper():
                        self._start()
                        self.wait()

        if self.started:
            self._guard = threading.Thread(target=watch, daemon=True)
            self._guard.start()

    def renew(self) -> None:
        """Have the keeper replace its processes and report again."""
        self.report.unlink(missing_ok=True)
        self._signal(signal.SIGHUP)

    def leave(self) -> None:
        """Stop being a member. The last member stops the keeper, and waits until it has gone."""
        self._leaving.set()
        if self._guard:
            self._guard.join()
        with self._gate:
            if self._members:
                with self._members:
                    if try_lock(self._members):
                        self._stop()

    def _keeper(self) -> int | None:
        with self.open("keeper") as lock:
            lock.seek(0)
            return None if try_lock(lock, fcntl.LOCK_SH) else int(lock.read() or 0)

    def _signal(self, number: int) -> None:
        if pid := self._keeper():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _stop(self) -> None:
        self._signal(signal.SIGTERM)
        with self.open("keeper") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        self._reap()

    def _reap(self) -> None:
        if self.started:
            with suppress(ChildProcessError):
                os.waitpid(self.started, 0)
            self.started = None

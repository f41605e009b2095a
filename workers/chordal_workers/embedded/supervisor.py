"""Runs functions as child processes, and starts them again when they die.

The children are forks, so what they share is imported once. The parent must have no threads.
"""

import json
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

from chordal.core.errors import ChordalError

Ready = Callable[[dict[str, Any]], None]
MAX_PAUSE = 10


@dataclass(frozen=True)
class Service:
    name: str
    run: Callable[[Ready], object]
    """Calls its argument once it serves, with anything worth reporting. Ends on SIGTERM."""
    log: Path | None = None
    """Where its output goes, if not to the parent's."""
    grace: float = 10
    """How long it may take to stop before it is killed."""


@dataclass
class _Child:
    service: Service
    pid: int
    pipe: IO[bytes]
    report: dict[str, Any] | None = None


class Supervisor:
    def __init__(self, private: Sequence[int] = (), retry: bool = True) -> None:
        """`private` are descriptors that the children must not keep open. Without `retry`, a
        service that could not start waits for `replace`, and the caller shows its error."""
        self._retry = retry
        self._services: list[Service] = []
        self._lifeline, held = os.pipe()
        self._private = [held, *private]
        self._children: list[_Child] = []
        self._retired: list[_Child] = []
        self._due: dict[Service, float] = {}
        self._pauses: dict[str, float] = {}
        self.reports: dict[str, dict[str, Any]] = {}
        """What each service last said. It has an `error` if the service could not start."""

    def add(self, services: Sequence[Service]) -> None:
        self._services += services
        self._due |= dict.fromkeys(services, 0)

    def replace(self, services: Sequence[Service] = ()) -> None:
        """Start these afresh, or all. The old children finish their work, and take no more."""
        for service in services or self._services:
            self.reports.pop(service.name, None)
            self._pauses.pop(service.name, None)
            self._due[service] = 0
        for child in [each for each in self._children if each.service in self._due]:
            os.kill(child.pid, signal.SIGTERM)
            self._children.remove(child)
            self._retired.append(child)

    @property
    def error(self) -> str | None:
        return next((each["error"] for each in self.reports.values() if "error" in each), None)

    @property
    def ready(self) -> bool:
        return len(self.reports) == len(self._services) and not self.error

    def tend(self, seconds: float) -> None:
        """Start what is due, and wait up to `seconds` for news."""
        for service in [each for each, due in self._due.items() if due <= time.monotonic()]:
            del self._due[service]
            self._children.append(self._fork(service))
        silent = [child.pipe for child in self._children if child.report is None]
        speaking = select.select(silent, [], [], seconds)[0]
        for child in list(self._children):
            if child.pipe in speaking:
                self._hear(child)
            elif child.report is not None and _ended(child):
                self._children.remove(child)
                if self._retry or "error" not in child.report:
                    self._restart_later(child.service)
        self._retired = [child for child in self._retired if not _ended(child)]

    def _hear(self, child: _Child) -> None:
        service = child.service
        see = f" See {service.log}." if service.log else ""
        died = {"error": f"The {service.name} process ended as it started.{see}"}
        line = child.pipe.readline()
        child.report = self.reports[service.name] = json.loads(line) if line else died
        if "error" not in child.report:
            self._pauses.pop(service.name, None)

    def _restart_later(self, service: Service) -> None:
        pause = self._pauses.get(service.name, 0.1)
        self._pauses[service.name] = min(MAX_PAUSE, pause * 4)
        self._due[service] = time.monotonic() + pause
        print(f"{time.ctime()}: {service.name} ended and will start again.", file=sys.stderr)

    def stop(self) -> None:
        since, left = time.monotonic(), self._children + self._retired
        for child in self._children:
            # One that is not ready has no work to finish, and may not be listening yet.
            os.kill(child.pid, signal.SIGKILL if child.report is None else signal.SIGTERM)
        self._children, self._retired, self._due = [], [], {}
        while left := [child for child in left if not _ended(child)]:
            for child in left:
                if time.monotonic() - since > child.service.grace:
                    os.kill(child.pid, signal.SIGKILL)
            time.sleep(0.005)

    def _fork(self, service: Service) -> _Child:
        read, write = os.pipe()
        sys.stdout.flush()
        if not (pid := os.fork()):
            for descriptor in (read, *self._private):
                os.close(descriptor)
            self._become(service, write)
        os.close(write)
        return _Child(service, pid, os.fdopen(read, "rb"))

    def _become(self, service: Service, pipe: int) -> NoReturn:
        def tell(report: dict[str, Any]) -> None:
            with suppress(OSError):
                os.write(pipe, json.dumps(report).encode() + b"\n")

        try:
            os.setsid()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            if service.log:
                log = os.open(service.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                os.dup2(log, 1)
                os.dup2(log, 2)
            threading.Thread(target=self._end_with_parent, daemon=True).start()
            service.run(tell)
        except (ChordalError, SystemExit) as error:
            if not isinstance(error, SystemExit) or isinstance(error.code, str):
                cause = error.__cause__ if isinstance(error, SystemExit) else None
                tell({"error": str(cause or error)})
                if self._retry or service.log:
                    print(error, file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        finally:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(0)  # Never back into the parent's code.

    def _end_with_parent(self) -> None:
        os.read(self._lifeline, 1)
        os.killpg(0, signal.SIGKILL)


def stop_signals() -> list[int]:
    """Catch the signals that ask for a stop, and return the list that collects them."""
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            signal.signal(number, lambda number, _: received.append(number))
    return received


def _ended(child: _Child) -> bool:
    if not os.waitpid(child.pid, os.WNOHANG)[0]:
        return False
    import psutil  # Only now, to keep it out of the start.

    for pid in psutil.pids():  # Whatever it started and left behind.
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == child.pid:
                os.kill(pid, signal.SIGKILL)
    child.pipe.close()
    return True

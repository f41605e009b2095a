"""The process that Chordal runs in: its limit on files, its locks, its trace, and its forks."""

import fcntl
import os
import resource
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_FILES = 65_536
TRACE_HEADERS = ("traceparent", "tracestate")
"""The headers of a W3C trace context."""


def allow_many_files() -> None:
    """Raise the limit on open files. A running turn or an event stream takes up to two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = MAX_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


@contextmanager
def file_lock(file: Path, wait: bool = True) -> Iterator[None]:
    """Lock a file against other processes. Without `wait`, raises `BlockingIOError` if one has it.

    The filelock package is no use here: from Python 3.12, importing it makes `os.fork` fail while
    another thread forks, as parallel capabilities may.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may have it open too.
        os.close(descriptor)


def current_trace() -> dict[str, str]:
    """W3C headers for the current span. A process that doesn't trace imports nothing for this."""
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return headers


_pid = os.getpid()


def _forked() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_forked)


class exit_if_forked:
    """Exit a forked child that leaves this block, with the status that Python would give it.

    The child shares the worker's connections, so it must not go on to write to the ledger. It
    has only the thread that forked, where `sys.exit` would not end the process.
    """

    def __enter__(self) -> None:
        self._worker = _pid

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if _pid != self._worker:
            os._exit(_status(error) if error else 0)


def _status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) % 256
    # Straight to the descriptor: another thread may have held a stream's lock at the fork.
    os.write(2, "".join(traceback.format_exception(error)).encode(errors="replace"))
    return 1

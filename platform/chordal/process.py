"""The process that Chordal runs in: its limit on files, its current trace, and its forks."""

import os
import resource
import sys
import traceback
from contextlib import suppress

MAX_FILES = 65_536
TRACE_HEADERS = ("traceparent", "tracestate")
"""The headers of a W3C trace context."""


def allow_many_files() -> None:
    """Raise the limit on open files. A running turn or an event stream takes up to two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = MAX_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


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

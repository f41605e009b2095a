"""A running command: gathering its output, stopping it at a limit, and reporting how it ended."""

import os
import select
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from threading import Event

import psutil

from chordal import Result
from chordal_capabilities.sandbox.guard import REFUSED
from chordal_capabilities.sandbox.launcher import pidfd_open
from chordal_capabilities.sandbox.settings import Confined, SandboxSettings

_HINTS = {
    "Read-only file system": "Protected paths and all outside the workspace are read-only to "
    "commands. For a protected file or `.git`, use write_file, edit_file, git_commit or "
    "git_checkout.",
    ".lock': Permission denied": "`.git` is read-only to commands. Use git_commit or git_checkout.",
    "Device or resource busy": "A command can't replace, move or remove a protected or hidden "
    "path, or a folder that holds one. For a protected file, use write_file or edit_file.",
    "unsupported file type": "Git can't read a hidden file here. Name the paths that you mean, or "
    "use git_status, git_diff or git_commit, which leave hidden files out.",
}
"""Advice for the model, by a phrase that a failed command prints."""


@dataclass(frozen=True)
class Finished:
    code: int
    output: str
    errors: str = ""
    """Standard error, with `errors_apart`. Otherwise that is part of `output`."""
    cut: bool = False
    """Whether the middle of the output is left out."""
    stopped: str | None = None
    """Why the command was killed, if it was."""
    refused: Sequence[str] = ()
    """The protected paths that it made, which have been set aside."""
    dropped: Sequence[str] = ()
    """The empty repositories that it made, which have been removed."""
    online: bool = False
    """Whether it could reach other hosts."""

    @property
    def ok(self) -> bool:
        return not (self.code or self.stopped or self.refused)

    def result(self, hints: Mapping[str, str] = {}) -> Result:
        """Word the outcome for a model. A failure that prints a key of `hints` gets that hint."""
        notes = [self.errors.rstrip("\n")] if self.errors else []
        if self.stopped:
            notes.append(f"[The command was stopped: {self.stopped}.]")
        elif self.code:
            notes.append(f"[Exit code {self.code}.]")
        if self.refused:
            notes.append(
                f"[A command may not write protected or hidden paths. What it put there now has "
                f"{REFUSED} after its name: {', '.join(self.refused[:20])}. Use write_file, which "
                f"asks a person, or another path.]"
            )
        if self.dropped:
            notes.append(
                f"[Only an approved `git init` may make a repository, so this empty one was "
                f"removed: {', '.join(self.dropped[:20])}.]"
            )
        signs = {**_HINTS, **hints} if self.code else {}
        notes += {f"[{hint}]": None for sign, hint in signs.items() if sign in self.output}
        text = "\n".join(filter(None, [self.output.rstrip("\n"), *notes])) if notes else self.output
        text = text or "[The command succeeded and printed nothing.]"
        # Only a request that was cut off can have had an effect that the model can't look at.
        return Result(text, error=not self.ok, certain=not (self.stopped and self.online))


MAX_WRITTEN = 100_000_000
TICK_SECONDS = 0.1
COUNT_SECONDS = 0.5


class Output:
    """A pipe, of whose text the beginning and the end are kept."""

    def __init__(self, limit: int) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self.size = 0
        self._limit = limit
        self._head, self._tail = bytearray(), b""

    def read(self) -> bool:
        """Read what is waiting in the pipe, and return whether there was anything."""
        try:
            piece = os.read(self.reader, 1 << 16)
        except BlockingIOError:
            return False
        self.size += len(piece)
        room = self._limit // 2 - len(self._head)
        self._head += piece[:room]
        self._tail = (self._tail + piece[room:])[self._limit // 2 - self._limit :]
        return bool(piece)

    @property
    def cut(self) -> bool:
        return self.size > self._limit

    def kept(self) -> bytes:
        gap = f"\n[{self.size - self._limit:,} bytes of output are left out here.]\n"
        return bytes(self._head) + (gap.encode() if self.cut else b"") + self._tail

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)


def watch(
    confined: Confined, outputs: list[Output], limits: SandboxSettings, stopped: Event
) -> str | None:
    """Wait until all of a command's processes have ended. Return why it was stopped, if it was."""
    try:
        return _wait(confined.process.pid, outputs, limits, stopped)
    finally:
        confined.end()
        for output in outputs:
            while output.read():
                pass


def _wait(pid: int, outputs: list[Output], limits: SandboxSettings, stopped: Event) -> str | None:
    start = counted = time.monotonic()
    exited = pidfd_open(pid)
    events = select.poll()
    for descriptor in (exited, *(output.reader for output in outputs)):
        events.register(descriptor, select.POLLIN)
    try:
        while exited not in dict(events.poll(TICK_SECONDS * 1000)):
            for output in outputs:
                output.read()
            now = time.monotonic()
            if stopped.is_set():
                return "the call was cancelled"
            if now - start > limits.seconds:
                return f"it ran for more than {limits.seconds:g} s"
            if sum(output.size for output in outputs) > MAX_WRITTEN:
                return f"it printed more than {MAX_WRITTEN // 1_000_000} MB"
            if now - counted > COUNT_SECONDS:
                if excess := _exceeded_limit(pid, limits):
                    return excess
                counted = time.monotonic()
        return None
    finally:
        os.close(exited)


def _exceeded_limit(pid: int, limits: SandboxSettings) -> str | None:
    """Return the limit that a command's processes exceed together. The kernel limits each alone."""
    processes = psutil.Process(pid).children(recursive=True)
    if len(processes) > limits.processes:
        return f"it ran more than {limits.processes:,} processes"
    used = 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            used += memory.rss - memory.shared
    if used > limits.memory_mb << 20:
        return f"it used more than {limits.memory_mb:,} MB of memory"
    return None

"""Waiting for a command: gathering its output, and stopping it at a limit."""

import os
import select
import time
from contextlib import suppress
from threading import Event

import psutil

from chordal_capabilities.sandbox.cell import Confined
from chordal_capabilities.sandbox.settings import SandboxSettings

MAX_WRITTEN = 100_000_000
TICK_SECONDS = 0.1
CENSUS_SECONDS = 0.5


class Output:
    """A pipe, of whose text the beginning and the end are kept."""

    def __init__(self, limit: int) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self.size = 0
        self._limit = limit
        self._head, self._tail = bytearray(), b""

    def read(self) -> bool:
        """Returns whether there was anything."""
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
        return bytes(self._head) + gap.encode() * self.cut + self._tail

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)


def watch(
    confined: Confined, outputs: list[Output], limits: SandboxSettings, stopped: Event
) -> str | None:
    """Returns when nothing of the command runs any more: why it was stopped, if it was."""
    try:
        return _wait(confined.process.pid, outputs, limits, stopped)
    finally:
        confined.end()
        for output in outputs:
            while output.read():
                pass


def _wait(pid: int, outputs: list[Output], limits: SandboxSettings, stopped: Event) -> str | None:
    start = counted = time.monotonic()
    exited = os.pidfd_open(pid)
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
            if now - counted > CENSUS_SECONDS:
                if excess := _census(pid, limits):
                    return excess
                counted = time.monotonic()
        return None
    finally:
        os.close(exited)


def _census(pid: int, limits: SandboxSettings) -> str | None:
    """The kernel limits each process. Only a count can limit them together."""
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

"""What a backend is asked to confine a command to, and what it gives back."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from socket import socket
from typing import Protocol

LAUNCHER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py")))


@dataclass(frozen=True)
class Cell:
    command: Sequence[str]
    folder: Path
    environment: dict[str, str]
    readable: list[Path]
    writable: list[Path]
    hidden: list[Path]
    protected: list[Path]
    links: list[Path]
    """Their folders must stay where they are."""
    memory: int
    streams: tuple[int, int, int]
    """Descriptors for its input, output and errors."""
    proxy: socket | None
    """Where to send the sockets that the proxy is to serve."""


class Confined(Protocol):
    process: subprocess.Popen[bytes]
    """Ends when the command does, with its exit code."""

    def end(self) -> None:
        """Kill all that still runs, and return when it is gone."""

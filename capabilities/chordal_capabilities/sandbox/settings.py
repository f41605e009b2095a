"""The project file's `sandbox` section, and what a backend is asked to confine a command to."""

import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from socket import socket
from typing import Annotated, Any, Literal, Protocol

from pydantic import AfterValidator, Field, field_validator

from chordal import Record

MAX_SECONDS = 3600


def _host_name(name: str) -> str:
    if not re.fullmatch(r"(\*\.)?[a-z0-9]([a-z0-9.-]*[a-z0-9])?(:\d{1,5})?", name.lower()):
        raise ValueError("expected a host name such as api.example.com, with no scheme or path")
    return name.lower()


class Host(Record):
    headers: dict[str, str] = {}
    """Added to each request. `${NAME}` stands for a variable."""
    url: str | None = Field(None, pattern=r"^https?://[^/?#@\s]+(/[^?#\s]*)?$")
    """Where requests go, if not to the host itself over HTTPS."""


class SandboxSettings(Record):
    backend: Literal["auto", "bubblewrap", "landlock"] = "auto"
    seconds: float = Field(120, gt=0, le=MAX_SECONDS)
    memory_mb: int = Field(2048, ge=16)
    processes: int = Field(512, ge=4)
    output_bytes: int = Field(30_000, ge=100, le=900_000)
    read: tuple[str, ...] = ()
    """Folders outside the workspace that commands may read and run."""
    environment: dict[str, str] = {}
    hosts: dict[Annotated[str, AfterValidator(_host_name)], Host] = {}

    @field_validator("hosts", mode="before")
    @classmethod
    def _names_suffice(cls, hosts: Any) -> Any:
        if isinstance(hosts, list) and all(isinstance(name, str) for name in hosts):
            hosts = dict.fromkeys(hosts)
        if isinstance(hosts, dict | None):
            return {name: host or {} for name, host in (hosts or {}).items()}
        return hosts


LAUNCHER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py")))


@dataclass(frozen=True)
class Confinement:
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

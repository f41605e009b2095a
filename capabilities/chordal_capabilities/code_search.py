"""Search of the workspace's code and documents by meaning."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Annotated, NamedTuple

from pydantic import Field

from chordal import Call, CallError, Setup, capability
from chordal_capabilities.files.search import Ripgrep, shown
from chordal_capabilities.workspace import Workspace
from chordal_capabilities.workspace.rules import PRIVATE_KEY
from chordal_capabilities.workspace.tenants import TenantCache

MAX_FILE_BYTES = 500_000
MAX_PASSAGES = 100_000
SHORTEST, LONGEST = 200, 1000
"""In characters. The longer is about what a small embedding model reads."""
INDEX_SECONDS = 60


class Passage(NamedTuple):
    path: Path
    first: int
    last: int
    body: str


def split(text: str) -> Iterator[tuple[int, int, str]]:
    """The first line, last line and text of each passage. One ends where a paragraph or a
    definition starts, so that an edit changes few others."""
    lines = [line.rstrip()[:LONGEST] for line in text.split("\n")]
    start, size = 0, 0
    for number, line in enumerate([*lines, None]):
        opens = line and not lines[number - 1] and len(line) - len(line.lstrip()) <= 4
        if line is None or size + len(line) > LONGEST or (opens and size >= SHORTEST):
            if body := "\n".join(lines[start:number]).rstrip():
                yield start + 1, start + 1 + body.count("\n"), body
            start, size = number, 0
        size += len(line or "") + 1


class Files:
    """The workspace as passages. A file is read again only when it has changed."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._known: dict[Path, tuple[object, list[Passage]]] = {}
        self._lock = Lock()

    def passages(self, call: Call) -> dict[str, Passage]:
        """Return the passages by their indexed text. That has no line numbers, which shift."""
        ripgrep = Ripgrep(self._workspace, call, ".")
        with self._lock:
            current, count = {}, 0
            for path in ripgrep.files("--files", f"--max-filesize={MAX_FILE_BYTES}"):
                with suppress(OSError, CallError):  # It has gone, or can't be read.
                    current[path] = self._of(path)
                    count += len(current[path][1])
                if count > MAX_PASSAGES:
                    raise CallError(
                        f"The workspace has more than {MAX_PASSAGES:,} passages. Use search_files, "
                        "or list what needn't be searched in .ignore."
                    )
            self._known = current
        named = ((self._workspace.name(path), found) for path, (_, found) in current.items())
        return {f"{name}\n{each.body}": each for name, found in named for each in found}

    def _of(self, path: Path) -> tuple[object, list[Passage]]:
        status = path.stat()
        version = status.st_ino, status.st_size, status.st_ctime_ns
        if (known := self._known.get(path)) and known[0] == version:
            return known
        with self._workspace.open(f"./{self._workspace.name(path)}") as file:
            data = file.read(MAX_FILE_BYTES)
        if status.st_size > MAX_FILE_BYTES or b"\0" in data or PRIVATE_KEY.search(data):
            return version, []
        return version, [
            Passage(path, *each) for each in split(data.decode("utf-8-sig", "replace"))
        ]


def load(setup: Setup) -> None:
    project = Workspace(setup)
    project_files, tenant_files = Files(project), TenantCache[Files](setup)

    @capability(effect="read")
    def search_code(
        query: Annotated[str, Field(pattern=r"\S", max_length=1000)],
        call: Call,
        path: str = ".",
        limit: Annotated[int, Field(ge=1, le=20)] = 5,
    ) -> str:
        """Search the source code and documentation by meaning, to find where something is
        implemented or explained when its exact name is not known.

        Args:
            query: What the code does or the text says, in plain words.
            path: The folder to look in.
            limit: How many passages to return.
        """
        workspace, files = project.of(call), project_files
        if tenant := workspace.tenant:
            files = tenant_files.get(tenant, lambda: Files(workspace))
        folder = workspace.existing(path)
        passages, index = files.passages(call), setup.memory.passages("workspace", tenant)
        inside = {text: None for text, each in passages.items() if each.path.is_relative_to(folder)}
        deadline = time.monotonic() + INDEX_SECONDS
        left = index.hold(
            [*inside, *passages], lambda: call.stopped.is_set() or time.monotonic() > deadline
        )
        found = [passages[text] for text in index.search(query, limit, inside)]
        parts = [f"{shown(workspace, p.path)}:{p.first}-{p.last}\n{p.body}" for p in found]
        if left:
            parts.append(f"[{left:,} of {len(passages):,} passages aren't indexed yet. Ask again.]")
        return "\n\n".join(parts) or "[No text. Ignored, hidden and binary files are not searched.]"

    setup.provide("the built-in code search", [search_code])

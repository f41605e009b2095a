"""The files that ripgrep would list, for a worker that has no ripgrep."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from chordal import Call, CallError
from chordal_capabilities.workspace import Workspace

MAX_CHOICES = 1000
_BRACES = re.compile(r"\{([^{}]*)\}")


class _Rule(NamedTuple):
    """A line of an ignore file, or a glob, which has the same form."""

    depth: int
    """Of the folder where it starts."""
    names: list[str]
    negated: bool
    folders_only: bool

    def matches(self, parts: tuple[str, ...], is_folder: bool) -> bool:
        parts, reached = parts[self.depth :], {0}
        if (self.folders_only and not is_folder) or not fnmatchcase(parts[-1], self.names[-1]):
            return False
        for name in self.names:
            if name == "**":
                reached = {*range(min(reached, default=len(parts) + 1), len(parts) + 1)}
            else:
                reached = {n + 1 for n in reached if n < len(parts) and fnmatchcase(parts[n], name)}
        return len(parts) in reached


def _rule(folder: Path, line: str) -> _Rule:
    text = line.removeprefix("!").rstrip("/")
    names = text.lstrip("/").split("/") if "/" in text else ["**", text]
    names += ["*"] * (names[-1] == "**")  # What is in a folder, and not the folder.
    return _Rule(len(folder.parts), names, line.startswith("!"), line.endswith("/"))


def _choices(glob: str) -> list[str]:
    globs = [glob]
    for each in globs:
        if found := _BRACES.search(each):
            globs += [each.replace(found[0], choice, 1) for choice in found[1].split(",")]
        if len(globs) > MAX_CHOICES:
            raise CallError(f"A glob has at most {MAX_CHOICES:,} alternatives.")
    return [each for each in globs if not _BRACES.search(each)]


def _ignores(workspace: Workspace, folder: Path) -> Iterator[_Rule]:
    for name in (".gitignore", ".ignore"):
        if (folder / name).is_file():
            with suppress(CallError), workspace.open(workspace.name(folder / name)) as file:
                lines = map(str.rstrip, file.read().decode("utf-8-sig", "replace").splitlines())
                yield from (_rule(folder, line) for line in lines if line and line[0] != "#")


def walk(workspace: Workspace, call: Call, top: Path, glob: str | None) -> Iterator[Path]:
    """Hidden ones too."""
    globs = [_rule(top, each) for each in _choices(glob)] if glob else []
    wanting = any(not each.negated for each in globs)
    above = [folder for folder in reversed(top.parents) if folder.is_relative_to(workspace.root)]
    pending = [(top, [rule for folder in above for rule in _ignores(workspace, folder)])]
    while pending:
        if call.stopped.is_set():
            raise CallError("The search was stopped before it finished.")
        folder, inherited = pending.pop()
        rules = [*inherited, *_ignores(workspace, folder)]
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                parts, is_folder = (*folder.parts, entry.name), entry.is_dir(follow_symlinks=False)
                if any(each.matches(parts, is_folder) for each in globs):
                    kept = wanting
                else:
                    last = next((r for r in reversed(rules) if r.matches(parts, is_folder)), None)
                    kept = (is_folder or not wanting) and (not last or last.negated)
                if not kept or entry.name == ".git":
                    continue
                if is_folder:
                    pending.append((folder / entry.name, rules))
                elif entry.is_file(follow_symlinks=False):
                    yield folder / entry.name

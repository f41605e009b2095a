"""Finding repositories, and adding them to the project file without touching the rest of it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from chordal import Call, Document, InvalidInput
from chordal_capabilities.fleet import repositories
from chordal_capabilities.fleet.repositories import Entry, FleetError, Registry, Status, survey
from chordal_capabilities.sandbox import Sandbox
from chordal_capabilities.workspace.versions import replace_file

MAX_DEPTH = 4
Entries = dict[str, dict[str, Any]]


def discover(folder: Path, registry: Registry, sandbox: Sandbox) -> tuple[Entries, dict[str, str]]:
    """Entries for the repositories that are new, and why any others can't be read."""
    if not folder.is_dir():
        raise FleetError(f"{folder} is not a folder.")
    paths, known = dict(registry.paths), {*registry.paths.values()}
    for top in _tops(folder.resolve(), MAX_DEPTH):
        if top not in known:
            name = stem = re.sub(r"[^\w.-]+", "-", top.name).strip(".-")[:90] or "repository"
            number = 1
            while name in paths:
                name = f"{stem}-{(number := number + 1)}"
            paths[name] = top
    new = {n: (path, Entry(path=".")) for n, path in paths.items() if n not in registry.entries}
    statuses = survey(sandbox, new, Call())
    errors = {each.path: each.error for each in statuses if each.error}
    packages = {name: entry.package or name for name, entry in registry.entries.items()}
    packages |= {
        s.name: repositories.package(paths[s.name]) or s.name for s in statuses if not s.error
    }
    providers = {repositories.normal(package): name for name, package in packages.items()}
    entries, home = {}, registry.project.folder
    for state in (each for each in statuses if not each.error):
        name, top = state.name, paths[state.name]
        needed = {providers[each] for each in repositories.needs(top) if each in providers}
        entry = {
            "path": os.path.relpath(top, home) if top.is_relative_to(home.parent) else str(top),
            "test": state.test,
            "branch_model": _branch_model(state),
            "depends_on": sorted(needed - {name}),
            "main": state.branches and state.main not in state.branches and state.branch,
            "package": packages[name] != name and packages[name],
        }
        entries[name] = {key: value for key, value in entry.items() if value}
    return entries, errors


def _tops(folder: Path, depth: int) -> Iterator[Path]:
    """A linked worktree or a submodule has a file for its `.git`, and is left out."""
    if os.path.isdir(folder / ".git"):  # noqa: PTH112  (Unlike `is_dir`, it never raises.)
        yield folder
        if depth < MAX_DEPTH:  # The folder that was named may hold others.
            return
    for child in sorted(folder.glob("[!.]*/")) if depth else ():
        if not child.is_symlink() and child.name != "node_modules":
            yield from _tops(child, depth - 1)


def _branch_model(state: Status) -> str | None:
    if "develop" not in state.branches:
        return None
    gitflow = any(branch.startswith(("release/", "hotfix/")) for branch in state.branches)
    return "gitflow" if gitflow else "develop-main"


def register(file: Path, entries: Entries) -> None:
    """Add entries to the project file. It only inserts text, and checks that the rest is kept."""
    file = file.resolve()
    lines = [
        yaml.safe_dump(
            {n: e}, default_flow_style=True, sort_keys=False, allow_unicode=True, width=9999
        )
        for n, e in entries.items()
    ]
    lines = [line.strip()[1:-1] for line in lines]
    try:
        old = file.read_bytes().decode() if file.exists() else ""
        data = Document.parse(old, str(file)).data or {}
        new = _extended(old, lines)
        wanted = data | {"fleet": (data.get("fleet") or {}) | entries}
        fits = Document.parse(new, str(file)).data == wanted
    except (InvalidInput, UnicodeError):
        fits = False
    if not fits:
        problem = f"{file} can't be extended as it is written. Add these under `fleet:` yourself:"
        raise InvalidInput("\n  ".join([problem, *lines]))
    replace_file(file, new.encode())


def _extended(text: str, lines: list[str]) -> str:
    end = "\r\n" if "\r\n" in text else "\n"
    if text and not text.endswith("\n"):
        text += end
    root = yaml.compose(text, yaml.SafeLoader)
    sections = root.value if isinstance(root, yaml.MappingNode) else []
    section = next((value for key, value in sections if key.value == "fleet"), None)
    if section is None:
        gap = end if text else ""
        return text + gap + end.join(["fleet:", *(f"  {line}" for line in lines), ""])
    if isinstance(section, yaml.MappingNode) and section.flow_style:
        at = section.start_mark.index + 1
        return text[:at] + "".join(f"{end}  {line}," for line in lines) + f"{end}  " + text[at:]
    indent = " " * (section.value[0][0].start_mark.column if section.id == "mapping" else 2)
    last = section
    while isinstance(last, yaml.CollectionNode) and not last.flow_style:
        last = last.value[-1][1] if isinstance(last, yaml.MappingNode) else last.value[-1]
    at = text.index("\n", last.end_mark.index - 1) + 1
    return text[:at] + "".join(indent + line + end for line in lines) + text[at:]

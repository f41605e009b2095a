"""The files that come with a skill."""

import os
import shlex
import sys
from pathlib import Path, PurePosixPath

from chordal import CallError
from chordal_capabilities.hidden import HIDDEN_NAME, holds_private_key
from chordal_capabilities.skills.format import FILE, Skill
from chordal_capabilities.workspace import explained

MAX_FILES = 200
MAX_CHARS = 100_000
_INTERPRETERS = {".py": sys.executable, ".sh": "bash", ".js": "node"}


def listing(skill: Skill) -> list[str]:
    names = []
    for folder, folders, files in os.walk(skill.folder):
        folders[:] = sorted(name for name in folders if name[0] not in "._")
        names += [os.path.relpath(f"{folder}/{name}", skill.folder) for name in sorted(files)]
        if len(names) > MAX_FILES:
            break
    return [name for name in names if name != FILE and is_plain(name)][:MAX_FILES]


def is_plain(name: str) -> bool:
    """Whether a name stays within a skill's folder, and is not hidden."""
    parts = PurePosixPath(name).parts
    odd = [part for part in parts if part in ("/", "..", ".git") or HIDDEN_NAME.fullmatch(part)]
    return bool(parts) and name.isprintable() and len(name) <= 200 and not odd


def locate(skill: Skill, name: str) -> Path:
    if is_plain(name):
        top, file = skill.folder.resolve(), Path(os.path.realpath(skill.folder / name))
        if is_plain(os.path.relpath(file, top)) and file.is_file() and not holds_private_key(file):
            return file
    files = ", ".join(listing(skill)) or "none"
    raise CallError(f"The skill {skill.front.name} has no file {name!r}. Its files: {files}.")


def read(skill: Skill, name: str, start: int) -> str:
    try:
        with explained(name), locate(skill, name).open(encoding="utf-8-sig") as file:
            text = file.read(start + MAX_CHARS + 1)[start:]
    except UnicodeDecodeError:
        raise CallError(f"{name} is not UTF-8 text. A script can read it.") from None
    if len(text) > MAX_CHARS:
        return f"{text[:MAX_CHARS]}\n[The file goes on. Read from start={start + MAX_CHARS}.]"
    return text or "[There is no text here.]"


def command(skill: Skill, name: str) -> list[str]:
    """The words that run a script, which need not be marked as executable."""
    script = locate(skill, name)
    if script.suffix in _INTERPRETERS:
        return [_INTERPRETERS[script.suffix], str(script)]
    with script.open("rb") as file:
        first = file.readline(200).decode(errors="replace")
    if not first.startswith("#!"):
        raise CallError(f"{name} is no script: it has no #! line, nor ends in .py, .sh or .js.")
    return [*shlex.split(first[2:]), str(script)]

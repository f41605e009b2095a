"""A skill on disk: SKILL.md, and the files that come with it."""

import json
import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, StringConstraints, field_validator

from chordal import CallError, Document, InvalidInput, Record
from chordal_capabilities.workspace import explained, real
from chordal_capabilities.workspace.rules import HIDDEN_NAME, holds_private_key

FILE = "SKILL.md"
MAX_BYTES = 200_000
Name = Annotated[str, Field(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*$", max_length=64)]
Description = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1024)
]
"""The format's limit. It binds skills that are saved here; published ones often exceed it."""

_PARTS = re.compile(r"(\s*---[ \t]*\n.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
# YAML would refuse `description: Set up: hooks`, and cut `description: Post to #ops` short.
_PROSE = re.compile(
    r"^(?!name:|allowed-tools:|disable-model-invocation:)([\w-]+):"
    r"[ \t]+([^\s\"'|>#].*(?:\n[ \t]+\S.*)*)",
    re.MULTILINE,
)
_TOOL = r"[\w.*-]+(?:\([^()]+\))?"


class Front(Record):
    model_config = ConfigDict(extra="ignore")

    name: Name
    description: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1, max_length=10_000)
    ]
    allowed_tools: tuple[str, ...] | None = Field(None, alias="allowed-tools")
    only_by_name: bool = Field(False, alias="disable-model-invocation")

    @field_validator("allowed_tools", mode="before")
    @classmethod
    def _split(cls, tools: Any) -> Any:
        if isinstance(tools, list) and all(isinstance(tool, str) for tool in tools):
            tools = " ".join(tools)
        if not isinstance(tools, str):
            return tools
        if re.sub(_TOOL, "", tools).strip(" ,\t\n"):
            raise ValueError("expected names such as `read_file run_command(git status)`")
        return re.findall(_TOOL, tools)


@dataclass(frozen=True)
class Skill:
    folder: Path
    front: Front
    body: str

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            if not file.is_file() or file.stat().st_size > MAX_BYTES:
                raise InvalidInput(f"{file}: expected a file of at most {MAX_BYTES:,} bytes")
            return cls.parse(file.read_text("utf-8-sig"), file)
        except OSError as error:
            raise InvalidInput(f"{file}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InvalidInput(f"{file}, line {line}: not UTF-8 text. Save it so.") from None

    @classmethod
    def parse(cls, text: str, file: Path) -> Self:
        if not (parts := _PARTS.match(text)):
            raise InvalidInput(f"{file}, line 1: expected front matter between two lines of ---")
        if odd := re.search(r"[\0-\x08\x0b-\x1f\x7f]", parts[1]):
            line = text.count("\n", 0, odd.start()) + 1
            raise InvalidInput(f"{file}, line {line}: remove the control character {odd[0]!r}")
        document = Document.parse(_PROSE.sub(_quoted, parts[1]), str(file))
        for key in document.data if isinstance(document.data, dict) else ():
            # Other fields are passed over, so a misspelt restriction would be too.
            plain = re.sub(r"[^a-z]", "", str(key).lower()).removesuffix("s")
            for known in ("allowed-tools", "disable-model-invocation"):
                if key != known and plain.endswith(known.replace("-", "").removesuffix("s")):
                    where = document.where((key,))
                    raise InvalidInput(f"{where}: unknown field {key!r}. There is only {known}.")
        return cls(file.parent, document.validate(Front, document.data), parts[2].strip())


def _quoted(field: re.Match[str]) -> str:
    """Quote a field's text. It keeps its number of lines, so that errors name the right one."""
    if re.search(r"\n\s+[\w-]+:\s", field[2]):
        return field[0]  # More likely a field that is wrongly indented, which YAML will say.
    text = json.dumps(" ".join(field[2].split()), ensure_ascii=False)
    return f"{field[1]}: {text}" + "\n" * field[2].count("\n")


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
        top, file = skill.folder.resolve(), real(skill.folder / name)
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

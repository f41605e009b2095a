"""A task file's way through the inbox. Each move is a rename, so that a kill loses nothing.

NAME                      dropped
.taken/ID/NAME            ours. ID is the task's id, so submitting it again changes nothing
.taken/ID/.submitted      the task exists, so if it can't be found later, it was erased
.taken/ID/.result         whole once NAME has moved on to originals/
done/STEM.result.json     delivered
failed/NAME               no task, with the reason in NAME.error.txt
"""

import json
import os
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO, TextIOWrapper
from itertools import count
from pathlib import Path
from typing import Any

from chordal.core.document import Document
from chordal.core.errors import InvalidInput
from chordal.core.files import File
from chordal.core.record import without_surrogates
from chordal.core.task import MAX_REQUEST_BYTES, Request

RESULT, REASON = ".result.json", ".error.txt"
_TEXT = ("", ".txt", ".text", ".md")
_MEDIA = (".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp")
ATTACHMENTS = "files"
"""The subfolder whose files a task can name."""
_TEMPORARY = re.compile(
    r"[.~].*|.*~|#.*#|.*___jb_\w+___|4913|tmp\w{8}|sed\w{6}|thumbs\.db|desktop\.ini"
    r"|.*\.(sw[a-px]|te?mp([.-]?\d[\w.-]*)?|bak|save(\.\d+)?|sb-[\w-]+|kate-swp|crswap|lock"
    r"|part|partial|filepart|(cr)?download)",
    re.IGNORECASE | re.DOTALL,
)


def is_temporary(name: str) -> bool:
    """Whether an editor, a browser or a copying program made it for its own use."""
    return bool(_TEMPORARY.fullmatch(name))


def read_request(file: Path, inbox: Path) -> Request:
    """Raises `InvalidInput` with the reason why this is no task."""
    name, suffix = printable_name(file), file.suffix.lower()
    if file.is_symlink() or not file.is_file():
        raise InvalidInput(f"{name}: not an ordinary file. Copy the file itself into the inbox.")
    if name.endswith((RESULT, REASON)):
        raise InvalidInput(f"{name}: this is named as a result or a reason is, and not as a task.")
    if suffix in _MEDIA:
        return Request.parse({"files": [file]}, name)
    if suffix not in (".json", ".yaml", ".yml", *_TEXT):
        raise InvalidInput(
            f"{name}: a task file ends in .json, .yaml, .yml, .txt or .md, or is an image or a PDF."
        )
    try:
        with file.open("rb") as opened:
            content = opened.read(MAX_REQUEST_BYTES + 1)
        if len(content) > MAX_REQUEST_BYTES:
            raise InvalidInput(f"{name}: it has more than {MAX_REQUEST_BYTES:,} bytes.")
        if suffix in _TEXT:
            return Request.parse({"prompt": _text(content)}, name)
        return (_from_json if suffix == ".json" else _from_yaml)(content, name, inbox)
    except OSError as error:
        raise InvalidInput(f"{name}: {error.strerror}.") from None
    except UnicodeError:
        raise InvalidInput(f"{name}: not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InvalidInput(f"{name}: it is nested too deeply.") from None


def printable_name(file: Path) -> str:
    """A name on disk need not be UTF-8."""
    return without_surrogates(file.name)


def _text(content: bytes) -> str:
    if b"\0" in content:
        raise UnicodeError
    return TextIOWrapper(BytesIO(content), "utf-8-sig").read().strip()


def _from_json(content: bytes, name: str, inbox: Path) -> Request:
    """Not by way of YAML, which is far slower and would take `NaN` for text."""
    try:
        data = json.loads(content, object_pairs_hook=_without_repeats, parse_constant=_no_constant)
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :].partition("\n")[0][:20]
        problem = f"{error.msg.removesuffix(' at')} at {repr(rest) if rest else 'the end'}"
        raise InvalidInput(f"{name}, line {error.lineno}: not JSON: {problem}.") from None
    except UnicodeError:
        raise
    except ValueError as error:
        raise InvalidInput(f"{name}: {error}.") from None
    return Request.parse(_with_paths(data, name, inbox), name)


def _with_paths(fields: Any, name: str, inbox: Path) -> Any:
    """In `files`, text names a file in the inbox's own subfolder, and can reach no other."""
    if not (isinstance(fields, dict) and (files := fields.get("files"))):
        return fields
    folder = inbox.resolve() / ATTACHMENTS

    def path(given: str) -> Path:
        with suppress(ValueError, OSError, RuntimeError):
            found = (folder / given.removeprefix(f"{ATTACHMENTS}/")).resolve()
            if found.is_relative_to(folder) and found.is_file():
                return found
        raise InvalidInput(f"{name}: {given!r} is not a file in {folder}. Put it there first.")

    files = files if isinstance(files, list) else [files]
    return fields | {"files": [path(each) if isinstance(each, str) else each for each in files]}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} appears twice")
        found[key] = value
    return found


def _no_constant(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


def _from_yaml(content: bytes, name: str, inbox: Path) -> Request:
    document = Document.parse(content, name)
    if _least_size(document.data, {}) > MAX_REQUEST_BYTES:
        raise InvalidInput(f"{name}: its aliases expand to more than {MAX_REQUEST_BYTES:,} bytes.")
    return document.validate(Request, _with_paths(document.data, name, inbox))


def _least_size(value: Any, known: dict[int, int]) -> int:
    """Estimate the JSON's size without expanding aliases, which can stand for gigabytes."""
    if not isinstance(value, dict | list | tuple):
        return 1 + len(value) if isinstance(value, str | bytes) else 1
    if id(value) not in known:
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_least_size(part, known) for part in parts)
    return known[id(value)]


MAX_STEM_BYTES = 200
"""Leaves room for a number and an ending within a name's 255."""


@dataclass(frozen=True)
class Taken:
    """A file that the watcher has taken. Only one watcher at a time may use a folder."""

    place: Path

    @property
    def id(self) -> str:
        return self.place.name

    @property
    def file(self) -> Path | None:
        return next((each for each in self.place.iterdir() if each.name[0] != "."), None)

    @property
    def submitted(self) -> bool:
        return (self.place / ".submitted").exists()

    def mark_submitted(self) -> None:
        (self.place / ".submitted").touch()

    def save(self, file: File) -> str:
        """Put a file that the task returned in done/ID/, and return its path from done/."""
        path = Path(self.id, str(file.id)[:8], file.name)
        (target := self.place.parents[1] / "done" / path).parent.mkdir(parents=True, exist_ok=True)
        file.save(target)
        _sync(target)
        return str(path)

    def deliver(self, file: Path, result: dict[str, Any]) -> None:
        text = json.dumps(result | {"file": file.name}, indent=2, ensure_ascii=False)
        _write(self.place / ".result", text + "\n")
        file.rename(self._free("originals", file.stem, file.suffix))
        self.clear()

    def fail(self, file: Path, reason: str) -> None:
        target = self._free("failed", file.stem, file.suffix, also=[REASON])
        _write(target.with_name(target.name + REASON), reason + "\n")
        (self.place / ".result").unlink(missing_ok=True)
        file.rename(target)
        self.clear()

    def clear(self) -> None:
        """Deliver the result and remove the task's folder, once the file has been moved out."""
        if (result := self.place / ".result").exists():
            stem = Path(json.loads(result.read_bytes())["file"]).stem
            result.rename(self._free("done", stem, RESULT))
        (self.place / ".submitted").unlink(missing_ok=True)
        with suppress(OSError):  # Someone's file browser has left something of its own there.
            self.place.rmdir()

    def _free(self, folder: str, stem: str, suffix: str, also: Sequence[str] = ()) -> Path:
        """Return a path that is not taken: `a.txt`, or else `a.2.txt`, and so on."""
        under = self.place.parents[1] / folder
        under.mkdir(exist_ok=True)
        stem, suffix = _cut(stem, MAX_STEM_BYTES), _cut(suffix, 30)
        names = (f"{stem}.{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
        return next(
            under / name
            for name in names
            if not any(os.path.lexists(under / (name + ending)) for ending in ("", *also))
        )


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.private = path / ".taken"

    def make(self) -> None:
        for name in (".taken", "done", "failed", ATTACHMENTS):
            (self.path / name).mkdir(parents=True, exist_ok=True)

    def take(self, name: str) -> Taken:
        place = self.private / str(uuid.uuid4())
        place.mkdir(parents=True)
        try:
            (self.path / name).rename(place / name)
        except OSError:
            place.rmdir()
            raise
        # Else a power cut could undo the move of a file whose task had been stored.
        for folder in (place, self.private, self.path):
            _sync(folder)
        return Taken(place)

    def left_over(self) -> list[Taken]:
        """What an earlier watcher took, in its order."""
        found = [Taken(place) for place in self.private.iterdir() if place.is_dir()]
        return sorted(found, key=lambda taken: taken.place.stat().st_mtime_ns)


def _cut(text: str, size: int) -> str:
    while len(os.fsencode(text)) > size:
        text = text[:-1]
    return text


def _write(file: Path, text: str) -> None:
    file.write_text(text, "utf-8", errors="backslashreplace")
    _sync(file)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""A file's way through the inbox. Each move is a rename, so a killed watcher can always go on.

NAME                      dropped
.taken/ID/NAME            ours. ID is the task's id, so submitting it again changes nothing
.taken/ID/.submitted      the task exists, so if it can't be found later, it was erased
.taken/ID/.result         whole once NAME has moved on to originals/
done/STEM.result.json     delivered
failed/NAME               no task, with the reason in NAME.error.txt
"""

import json
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from chordal.interfaces.inbox.reading import REASON, RESULT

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
        """What is left to do once the file has moved on."""
        if (result := self.place / ".result").exists():
            stem = Path(json.loads(result.read_bytes())["file"]).stem
            result.rename(self._free("done", stem, RESULT))
        (self.place / ".submitted").unlink(missing_ok=True)
        with suppress(OSError):  # Someone's file browser has left something of its own there.
            self.place.rmdir()

    def _free(self, folder: str, stem: str, suffix: str, also: Sequence[str] = ()) -> Path:
        """`a.txt`, or else `a.2.txt`, and so on."""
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
        for name in (".taken", "done", "failed"):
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

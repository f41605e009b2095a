"""Noticing files, and telling when one is whole."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event as Flag

from watchdog.events import FileSystemEvent, FileSystemEventHandler

from chordal.interfaces.inbox.reading import is_temporary
from chordal.interfaces.inbox.writers import has_visible_writer, is_being_written

SETTLE_SECONDS = 0.05
"""How long a file must stay as it is. A script may close it between one line and the next."""
DOUBT_SECONDS = 2.0
"""The same for an empty file, and for one whose writer we have not seen finish."""


class Arrivals(FileSystemEventHandler):
    """Events only hasten a look at the folder, and add to what is known of other users' files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.changed = Flag()
        self._last: dict[str, str] = {}
        """By name, what a writer last did: `opened`, `writing` or `closed`."""
        self._seen: dict[str, tuple[tuple[int, ...], float]] = {}
        """By name, how the file looks and since when."""
        self._latest = 0.0
        """When a file last came or changed."""

    def on_any_event(self, event: FileSystemEvent) -> None:
        name = Path(os.fsdecode(event.dest_path or event.src_path)).name
        if event.is_directory or is_temporary(name):
            return
        match event.event_type, self._last.get(name):
            case "closed" | "moved", _:
                self._last[name] = "closed"
            case "opened", None | "closed":
                self._last[name] = "opened"
                return  # Perhaps by us, which must not start another look.
            case "modified", "opened":
                self._last[name] = "writing"
            case "deleted", _:
                self._last.pop(name, None)
            case "opened" | "closed_no_write", _:
                return
        self.changed.set()

    def whole(self) -> Iterator[str]:
        """The names of the files that can be taken, oldest first."""
        looks = {}
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if not (is_temporary(entry.name) or entry.is_dir(follow_symlinks=False)):
                    with suppress(FileNotFoundError):
                        looks[entry.name] = _look(entry.path)
        now, before = time.monotonic(), self._seen
        self._seen = {
            name: before[name] if name in before and before[name][0] == look else (look, now)
            for name, look in looks.items()
        }
        self._latest = max([self._latest, *(since for _, since in self._seen.values())])
        for name in sorted(looks, key=lambda name: (looks[name][0], name)):
            with suppress(FileNotFoundError):
                if self._is_whole(name, now - self._seen[name][1]):
                    yield name

    @property
    def pause(self) -> float:
        """Until the next look. There is always one soon: a network folder sends no events, and
        watchdog holds all of them back for half a second after a file was moved out."""
        return 0.01 if time.monotonic() - self._latest < 0.6 else 0.075

    def _is_whole(self, name: str, quiet: float) -> bool:
        file, look, last = self._folder / name, self._seen[name][0], self._last.get(name)
        if quiet < (SETTLE_SECONDS if look[1] else DOUBT_SECONDS):
            return False
        if (writing := is_being_written(file)) is None and last != "closed":
            writing = last == "writing" or quiet < DOUBT_SECONDS or has_visible_writer(file)
        return not writing and _look(file) == look


def _look(path: str | Path) -> tuple[int, ...]:
    status = os.lstat(path)
    return status.st_mtime_ns, status.st_size, status.st_ino, status.st_ctime_ns

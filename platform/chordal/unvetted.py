"""Files that set the rules, and that a sandboxed command may have made.

The sandbox can't guard a path that doesn't exist, and sets a new one aside only when the command
ends. Until then, or for good if its worker is killed, a marker keeps every process from loading it.
Markers are not in CHORDAL_HOME, which such a file could move.
"""

import json
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from platformdirs import user_state_path

from chordal.core.errors import InvalidInput

SECONDS = 2 * 3600
"""Longer than any command."""


def _folder() -> Path:
    return user_state_path("chordal") / "commands"


@contextmanager
def marked(absent: Collection[Path]) -> Iterator[None]:
    marker = _folder() / token_hex(8)
    if absent:
        with suppress(OSError):  # A container's home may be read-only, and so is its project then.
            marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            marker.write_text(json.dumps([time.time() + SECONDS, [*map(str, absent)]]))
    try:
        yield
    finally:
        with suppress(OSError):
            marker.unlink()


def refuse(files: Collection[Path]) -> None:
    for marker in _folder().glob("*"):
        with suppress(OSError, ValueError):  # It comes and goes with its command.
            until, paths = json.loads(marker.read_text())
            made = [p for p in map(Path, paths) if p.exists() and p.lstat().st_ctime < until]
            for file in set(made).intersection(files):
                raise InvalidInput(
                    f"{file} appeared while an agent's command ran, which may have made it. "
                    f"Delete it, or if it is yours, delete {marker}."
                )
            if not made and time.time() > until:
                marker.unlink()

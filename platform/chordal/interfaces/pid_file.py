"""Whether `chordal up` runs for this project, so that its stack will outlast other commands."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from chordal.config.settings import Settings
from chordal.process import file_lock

_FILE = "up.json"
_TURN = "up.lock"
"""Commands look one at a time, or one could take another's lock for that of `chordal up`."""


@contextmanager
def announce(settings: Settings, facts: dict[str, Any]) -> Iterator[None]:
    with (settings.private_home() / _FILE).open("w") as file:
        json.dump(facts, file)
        file.flush()
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def find(settings: Settings) -> dict[str, Any] | None:
    """Return what a running `chordal up` announced, or None if it doesn't run."""
    try:
        with (settings.home / _FILE).open() as file, file_lock(settings.home / _TURN):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
            except BlockingIOError:
                return dict(json.loads(file.read() or "{}"))
    except (FileNotFoundError, NotADirectoryError):
        pass
    return None


def workers_are_temporary(settings: Settings) -> bool:
    """Say whether the workers may end with this command."""
    return not settings.redis_url and find(settings) is None

"""Finding known secret values in what a worker writes, and taking them out."""

import json
import re
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cached_property
from threading import Lock
from typing import Any
from urllib.parse import quote
from weakref import WeakSet

from pydantic_core import to_json

MIN_TASK_SECRET_CHARS = 4
_SCHEME = re.compile(r"^(Bearer|Basic|Token) +")


class Secrets:
    def __init__(self, names: Mapping[str, str] | None = None) -> None:
        """`names` has the name of each secret value's variable, by value."""
        self._values = dict(names or {})
        self.of_task: Secrets | None = None
        """Those of them that a task was submitted with."""
        self._names = {
            form: name
            for value, name in self._values.items()
            for form in (value, _escaped(value), json.dumps(value)[1:-1], quote(value, safe=""))
        }
        self._forms = sorted(self._names, key=len, reverse=True)  # One may hold another.
        self._encoded = [_escaped(form).encode() for form in self._forms]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Compiled only once a secret is found, since a task's secrets come with each step."""
        return re.compile("|".join(map(re.escape, self._forms)) or "(?!)")

    def with_task(self, values: Mapping[str, str]) -> "Secrets":
        """Return these secrets together with a task's, which are given by name."""
        own = task_secrets(values)
        both = Secrets(self._values | own._values)
        both.of_task = own
        with _lock:
            _running.add(own)
        return both

    def occur_in(self, encoded: bytes) -> bool:
        """Whether this JSON may need redacting. It is all that an ordinary result costs."""
        return any(map(encoded.__contains__, self._encoded))

    def redact(self, value: Any, found: set[str] | None = None) -> Any:
        """Text or JSON data with a mark for each secret, whose name is added to `found`."""

        def mark(match: re.Match[str]) -> str:
            name = self._names[match[0]]
            if found is not None:
                found.add(name)
            return f"[redacted {name}]"

        if isinstance(value, str):
            present = any(map(value.__contains__, self._forms))  # Far quicker than the pattern.
            return self._pattern.sub(mark, value) if present else value
        if isinstance(value, dict):
            return {self.redact(k, found): self.redact(v, found) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact(item, found) for item in value]
        return value

    def settled(self, text: str) -> int:
        """How much of a stream's text can go out, whatever follows it."""
        end = len(text)
        for form in self._forms:
            at = text.find(form[0], max(0, len(text) - len(form) + 1))
            while 0 <= at < end and not form.startswith(text[at:]):
                at = text.find(form[0], at + 1)
            end = at if 0 <= at < end else end
        present = any(map(text.__contains__, self._forms))
        for match in self._pattern.finditer(text) if present else ():
            if match.start() < end < match.end():
                return match.start()
        return end


of_step: ContextVar[Secrets | None] = ContextVar("of_step", default=None)
"""Set while a step of a task with secrets runs."""
_running: WeakSet[Secrets] = WeakSet()
_lock = Lock()


def without_scheme(value: str) -> str:
    """Return the token of a header's value such as `Bearer TOKEN`."""
    return _SCHEME.sub("", value)


def task_secrets(values: Mapping[str, str]) -> Secrets:
    """Make a task's `Secrets`. In a value such as `Bearer TOKEN`, the token is a secret too."""
    bare = {name: without_scheme(value.strip()) for name, value in values.items()}
    names = {value: name for name, value in bare.items() if len(value) >= MIN_TASK_SECRET_CHARS}
    return Secrets(names | {value: name for name, value in values.items()})


def texts_of(given: Any) -> dict[str, str]:
    """What can be redacted of `secrets` that have not been checked, and may be refused."""
    named = given if isinstance(given, dict) else {"secrets": given}
    return {
        str(name): value
        for name, value in named.items()
        if isinstance(value, str) and len(value) >= MIN_TASK_SECRET_CHARS
    }


def of_running_tasks() -> list[Secrets]:
    """Return the secrets of all running tasks. A log can't tell which task a thread is for."""
    with _lock:
        return [*_running]


class Stream:
    """Text that comes in pieces. What may be the start of a secret waits for the next piece."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._waiting = ""
        self.found: set[str] = set()
        """The names of the secrets that were taken out."""

    def feed(self, piece: str) -> str:
        text = self._waiting + piece
        end = self._secrets.settled(text)
        self._waiting = text[end:]
        return str(self._secrets.redact(text[:end], self.found))

    def rest(self) -> str:
        return str(self._secrets.redact(self._waiting, self.found))


def has_mark(arguments: dict[str, Any]) -> bool:
    """Say whether the arguments contain a `[redacted NAME]` mark.

    If a call wrote such a mark back to where it was read, it would destroy the secret.
    """
    return b"[redacted " in to_json(arguments)


def _escaped(text: str) -> str:
    return to_json(text).decode()[1:-1]

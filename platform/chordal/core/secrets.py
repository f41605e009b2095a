"""Finding known secret values in what a worker writes, and taking them out."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from pydantic_core import to_json


class Secrets:
    def __init__(self, names: Mapping[str, str] | None = None) -> None:
        """`names` has the name of each secret value's variable, by value."""
        self._names = {
            form: name
            for value, name in (names or {}).items()
            for form in (value, _escaped(value), json.dumps(value)[1:-1], quote(value, safe=""))
        }
        self._forms = sorted(self._names, key=len, reverse=True)  # One may hold another.
        self._pattern = re.compile("|".join(map(re.escape, self._forms)) or "(?!)")
        self._encoded = [_escaped(form).encode() for form in self._forms]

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
        for match in self._pattern.finditer(text):
            if match.start() < end < match.end():
                return match.start()
        return end


class Stream:
    """Text that comes in pieces. What may be the start of a secret waits for the next piece."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._waiting = ""

    def feed(self, piece: str) -> str:
        text = self._waiting + piece
        end = self._secrets.settled(text)
        self._waiting = text[end:]
        return str(self._secrets.redact(text[:end]))

    def rest(self) -> str:
        return str(self._secrets.redact(self._waiting))


def has_mark(arguments: dict[str, Any]) -> bool:
    """Written back to where it was read, a mark would destroy the secret that it stands for."""
    return b"[redacted " in to_json(arguments)


def _escaped(text: str) -> str:
    return to_json(text).decode()[1:-1]

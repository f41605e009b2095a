"""From a task file to a request."""

import json
import re
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

from chordal.core.document import Document
from chordal.core.errors import InvalidInput
from chordal.core.task import MAX_REQUEST_BYTES, Request

RESULT, REASON = ".result.json", ".error.txt"
_TEXT = ("", ".txt", ".text", ".md")
_TEMPORARY = re.compile(
    r"[.~].*|.*~|#.*#|.*___jb_\w+___|4913|tmp\w{8}|sed\w{6}|thumbs\.db|desktop\.ini"
    r"|.*\.(sw[a-px]|te?mp([.-]?\d[\w.-]*)?|bak|save(\.\d+)?|sb-[\w-]+|kate-swp|crswap|lock"
    r"|part|partial|filepart|(cr)?download)",
    re.IGNORECASE | re.DOTALL,
)


def is_temporary(name: str) -> bool:
    """Whether an editor, a browser or a copying program made it for its own use."""
    return bool(_TEMPORARY.fullmatch(name))


def read_request(file: Path) -> Request:
    """Raises `InvalidInput` with the reason why this is no task."""
    name, suffix = printable_name(file), file.suffix.lower()
    if file.is_symlink() or not file.is_file():
        raise InvalidInput(f"{name}: not an ordinary file. Copy the file itself into the inbox.")
    if name.endswith((RESULT, REASON)):
        raise InvalidInput(f"{name}: this is named as a result or a reason is, and not as a task.")
    if suffix not in (".json", ".yaml", ".yml", *_TEXT):
        raise InvalidInput(f"{name}: a task file ends in .json, .yaml, .yml, .txt or .md.")
    try:
        with file.open("rb") as opened:
            content = opened.read(MAX_REQUEST_BYTES + 1)
        if len(content) > MAX_REQUEST_BYTES:
            raise InvalidInput(f"{name}: it has more than {MAX_REQUEST_BYTES:,} bytes.")
        if suffix in _TEXT:
            return Request.parse({"prompt": _text(content)}, name)
        return _from_json(content, name) if suffix == ".json" else _from_yaml(content, name)
    except OSError as error:
        raise InvalidInput(f"{name}: {error.strerror}.") from None
    except UnicodeError:
        raise InvalidInput(f"{name}: not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InvalidInput(f"{name}: it is nested too deeply.") from None


def printable_name(file: Path) -> str:
    """A name on disk need not be UTF-8."""
    return file.name.encode(errors="replace").decode()


def _text(content: bytes) -> str:
    if b"\0" in content:
        raise UnicodeError
    return TextIOWrapper(BytesIO(content), "utf-8-sig").read().strip()


def _from_json(content: bytes, name: str) -> Request:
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
    return Request.parse(data, name)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} appears twice")
        found[key] = value
    return found


def _no_constant(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


def _from_yaml(content: bytes, name: str) -> Request:
    document = Document.parse(content, name)
    if _least_size(document.data, {}) > MAX_REQUEST_BYTES:
        raise InvalidInput(f"{name}: its aliases expand to more than {MAX_REQUEST_BYTES:,} bytes.")
    return document.validate(Request, document.data)


def _least_size(value: Any, known: dict[int, int]) -> int:
    """Of its JSON, found without expanding it: a few lines of aliases can stand for gigabytes."""
    if not isinstance(value, dict | list | tuple):
        return 1 + len(value) if isinstance(value, str | bytes) else 1
    if id(value) not in known:
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_least_size(part, known) for part in parts)
    return known[id(value)]

"""Everything that a command prints goes through here, so that no text can drive the terminal."""

import json
import re
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Control characters but tab and newline, and those that reorder, break or hide text.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\U000e0000-\U000e007f]"
)


def printable(text: str) -> str:
    """Spell out control characters, as in `\\x1b`, so that they can't drive the terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def _print(text: str, colour: str | None, end: str, err: bool) -> None:
    text = printable(text)
    if colour:
        text = typer.style(text, dim=True) if colour == "dim" else typer.style(text, fg=colour)
    typer.echo(text + end, nl=False, err=err)


def write(text: str, colour: str | None = None, end: str = "\n") -> None:
    """Print a result on stdout."""
    _print(text, colour, end, err=False)


def say(text: str, colour: str | None = None, end: str = "\n") -> None:
    """Print progress or a message on stderr."""
    with suppress(OSError):  # The terminal has closed, which must not stop the cleaning up.
        _print(text, colour, end, err=True)


def as_json(value: Any, indent: int | None = None) -> str:
    text = json.dumps(value, indent=indent, ensure_ascii=False, default=_plain)
    return _UNSAFE.sub(lambda match: json.dumps(match[0])[1:-1], text)


def _plain(value: Any) -> Any:
    return value.plain() if hasattr(value, "plain") else str(value)


def emit(value: Any) -> None:
    """Print JSON on stdout: indented on a terminal, otherwise on one line. It may hold records."""
    write(as_json(value, 2 if sys.stdout.isatty() else None))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value, 2)


def brief(text: str, width: int = 100) -> str:
    """Return the text as one line of at most `width` characters."""
    line = " ".join(printable(text[: width * 4]).split())
    return line if len(line) <= width and len(text) <= width * 4 else line[: width - 1] + "…"


def when(seconds: float) -> str:
    """Return a time since the epoch as the local date, hour and minute."""
    return time.strftime("%F %R", time.localtime(seconds))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, one line for each row. On a terminal, the last column is cut to fit."""
    lines = [[brief(str(cell), 200) for cell in row] for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)][:-1]
    room = shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths)
    for number, (*cells, last) in enumerate(lines):
        last = brief(last, max(20, room)) if sys.stdout.isatty() else last
        line = "  ".join([*map(str.ljust, cells, widths), last])
        write(line.rstrip(), None if number else "dim")

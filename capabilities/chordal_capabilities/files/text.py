"""A file's text: reading it in pages, changing it, and showing the change as a diff."""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from difflib import SequenceMatcher
from io import TextIOWrapper
from itertools import groupby, islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

from chordal import CallError, File
from chordal_capabilities.workspace import Workspace, explained
from chordal_capabilities.workspace.names import not_text, quoted
from chordal_capabilities.workspace.versions import MAX_KEPT_BYTES

MAX_CHARS = 100_000
MAX_ENTRIES = 1000
MAX_MEDIA_BYTES = 50_000_000
_MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")


def read_media(workspace: Workspace, path: str) -> File | None:
    """Return the file if both its name and its content are those of an image or a PDF."""
    if not path.lower().endswith(_MEDIA):
        return None
    with workspace.open(path) as stream:
        if not File(stream, path).is_media:
            return None
        if (size := os.fstat(stream.fileno()).st_size) > MAX_MEDIA_BYTES:
            raise CallError(f"{path} has {size:,} bytes, and the limit is {MAX_MEDIA_BYTES:,}.")
        stream.seek(0)
        return File(stream.read(), path)


def read_lines(workspace: Workspace, path: str, start: int, end: int | None) -> str:
    """The text as it is, with a last line in brackets if it had to stop early."""
    if end is not None and end < start:
        raise CallError(f"end_line ({end}) is before start_line ({start}).")
    kept: list[str] = []
    room, number = MAX_CHARS, 0
    with TextIOWrapper(workspace.open(path), encoding="utf-8-sig", newline="") as file:
        for number, line in enumerate(_lines(file, path), 1):
            if number < start:
                continue
            if len(line) > room:
                if kept:
                    return "".join(kept) + f"[The file goes on. Read from start_line={number}.]"
                note = f"Line {number} is cut at {room:,} characters. The next is {number + 1}."
                return f"{line[:room]}\n[{note}]"
            kept.append(line)
            room -= len(line)
            if number == end:
                break
    if start > max(number, 1):
        raise CallError(f"{path} ends at line {number}, before start_line ({start}).")
    return "".join(kept)


def _lines(file: TextIOWrapper, path: str) -> Iterator[str]:
    """Yield the lines. A very long one is cut just past the limit."""
    last = "\n"
    refusal = CallError(not_text(f"{path} ({os.fstat(file.fileno()).st_size:,} bytes)"))
    try:
        while piece := file.readline(MAX_CHARS + 2):
            if "\0" in piece:
                raise refusal
            if last == "\n" or (last == "\r" and piece != "\n"):  # A cut can fall inside a CRLF.
                yield piece
            last = piece[-1]
    except UnicodeDecodeError:
        raise refusal from None


def listing(workspace: Workspace, path: str) -> str:
    folder = workspace.existing(path)
    with explained(path):
        entries = sorted(folder.iterdir(), key=lambda entry: (entry.name.casefold(), entry.name))
    shown = list(islice(workspace.visible(entries), MAX_ENTRIES + 1))
    lines = [
        quoted(each.name) + ("/" if os.path.isdir(each) else "")  # noqa: PTH112
        for each in shown[:MAX_ENTRIES]
    ]
    if len(shown) > MAX_ENTRIES:
        lines.append(f"[Only the first {MAX_ENTRIES:,} of about {len(entries):,} are listed.]")
    return "\n".join(lines) or "[The directory is empty.]"


_BREAK = re.compile(r"\r\n|\r|\n")


def in_file_conventions(workspace: Workspace, path: str, target: Path, content: str) -> str:
    """The new text of a whole file, with the old one's byte order mark, and with CRLF if each of
    its lines ended so. A model can't be relied on to write either back."""
    if not (content and target.exists()):
        return content
    with workspace.open(path, target) as file:
        old = file.read(MAX_KEPT_BYTES)
    uses_crlf = b"\0" not in old and old.count(b"\r\n") == old.count(b"\n") > 0
    # A write that changes nothing but the line endings can only be meant to change them.
    if uses_crlf and old.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n") != content.encode():
        content = re.sub(r"\r?\n", "\r\n", content)
    if old.startswith(BOM_UTF8):
        content = "\ufeff" + content.removeprefix("\ufeff")
    return content


def edited(workspace: Workspace, path: str, old: str, new: str, everywhere: bool) -> str:
    """The file's text after the edit. A line break in `old` or `new` stands for the file's own."""
    if not old:
        raise CallError("old_text is empty. To make a new file, use write_file.")
    if old == new:
        raise CallError("old_text and new_text are the same.")
    text = _text(workspace, path)
    if (decomposed := normalize("NFD", old)) in text and old not in text:
        old = decomposed  # The same accents, as macOS often writes them.
    # Atomic, so that two breaks can't match the halves of one CRLF.
    pattern = re.compile(r"(?>\r\n|\r|(?<!\r)\n)".join(map(re.escape, _BREAK.split(old))))
    if not (first := pattern.search(text)):
        raise CallError(f"old_text is not in {path}. {_hint(text, old)}")
    if not everywhere and (second := pattern.search(text, first.start() + 1)):
        lines = " and ".join(str(_line(text, match.start())) for match in (first, second))
        raise CallError(
            f"old_text is in {path} more than once, first at lines {lines}. Include more of the "
            f"text around it, or set replace_all."
        )
    nearest = _BREAK.search(text, first.start()) or _BREAK.search(text)
    new = _BREAK.sub(nearest[0], new) if nearest else new
    if len(text) + (len(new) - len(old)) * len(pattern.findall(text)) > 2 * MAX_KEPT_BYTES:
        raise CallError(f"{path} would grow past {2 * MAX_KEPT_BYTES:,} characters.")
    return pattern.sub(lambda _: new, text)


def _text(workspace: Workspace, path: str) -> str:
    with workspace.open(path) as file:
        content = file.read(MAX_KEPT_BYTES + 1)
    if len(content) > MAX_KEPT_BYTES:
        raise CallError(f"{path} is too large to edit: the limit is {MAX_KEPT_BYTES:,} bytes.")
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := content.decode()):
            return text
    raise CallError(not_text(path))


def _line(text: str, position: int) -> int:
    return len(_BREAK.findall(text, 0, position)) + 1


def _hint(text: str, old: str) -> str:
    if " ".join(old.split()) in " ".join(text.split()):
        return "It is there with other spacing. Copy it exactly, with its indentation."
    return "Read the file again, and copy the text exactly."


MAX_COMPARED_BYTES = 2_000_000
MAX_DIFF_CHARS = 20_000
MAX_CHANGED_LINES = 5000
"""Matching takes time for each changed line, so a larger change is shown as a new text."""


def diff(workspace: Workspace, path: str, content: str) -> str:
    """A unified diff, under the name of the file that the path really leads to."""
    target = workspace.writable(path)
    name = workspace.name(target)
    before, old = "/dev/null", b""
    if target.exists():
        with workspace.open(path, target) as file:
            before, old = f"a/{name}", file.read(MAX_COMPARED_BYTES + 1)
        if old == content.encode():
            return f"{name} would not change."
        if len(old) > MAX_COMPARED_BYTES or b"\0" in old:
            facts = f"{target.stat().st_size:,} bytes, too large or binary to compare"
            return f"{name} ({facts}) would be replaced. {_version(target)}"
    hunks = [*_hunks(_diff_lines(old.decode(errors="replace")), _diff_lines(content))]
    text = f"--- {before}\n+++ b/{name}\n" + "".join(hunks)
    if len(text) > MAX_DIFF_CHARS:
        removed, added = (sum(line[0] == sign for line in hunks) for sign in "-+")
        rest = (
            f"{len(text) - MAX_DIFF_CHARS:,} more characters. In all, {removed:,} lines are "
            f"removed and {added:,} added. The arguments have the whole text."
        )
        version = f" {_version(target)}" if old else ""
        return f"{text[:MAX_DIFF_CHARS]}\n[{rest}{version}]"
    return text


def _version(file: Path) -> str:
    """Say when a file last changed.

    An approval is bound to its preview, so a preview that is cut must still change with the file.
    """
    changed = datetime.fromtimestamp(file.stat().st_ctime, UTC)
    return f"The file last changed at {changed:%F %T.%f} UTC."


def _diff_lines(text: str) -> list[str]:
    *whole, rest = text.split("\n")
    unended = [f"{rest}\n\\ No newline at end of file\n"] if rest else []
    return [f"{line}\n" for line in whole] + unended


class _Alignment(SequenceMatcher[str]):
    """Groups hunks as difflib does. Its own matching takes quadratic time or worse."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        self.old, self.new = old, new

    def get_opcodes(self) -> list[Any]:
        from rapidfuzz.distance import Levenshtein  # Slow to import, and seldom needed.

        changed = Levenshtein.distance(self.old, self.new, score_cutoff=MAX_CHANGED_LINES)
        if changed > MAX_CHANGED_LINES:
            return [("replace", 0, len(self.old), 0, len(self.new))]
        return Levenshtein.opcodes(self.old, self.new, score_hint=changed).as_list()


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _Alignment(old, new).get_grouped_opcodes():
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        yield f"@@ -{_range(old_start, old_end)} +{_range(new_start, new_end)} @@\n"
        for equal, run in groupby(group, key=lambda opcode: opcode[0] == "equal"):
            opcodes = [*run]
            (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = opcodes[0], opcodes[-1]
            yield from (f"{' ' if equal else '-'}{line}" for line in old[old_start:old_end])
            if not equal:
                yield from (f"+{line}" for line in new[new_start:new_end])


def _range(start: int, end: int) -> str:
    count = end - start
    return str(end) if count == 1 else f"{start + bool(count)},{count}"

"""The output file. It is replaced whole, and only if it is the batch's own."""

import csv
import json
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from hashlib import file_digest
from pathlib import Path
from typing import Any

from chordal.batch.book import Book
from chordal.batch.rows import Source, format_of
from chordal.core.errors import InvalidInput

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


class Sheet:
    def __init__(self, path: str | Path, source: Source) -> None:
        self._format, self._shown = format_of(Path(path)), path
        self._delimiter = "\t" if Path(path).suffix.lower() == ".tsv" else ","
        self._path = Path(path).resolve()
        self.progress = self._path.with_name(f"{self._path.name}.progress")
        if not self._path.parent.is_dir():
            raise InvalidInput(f"Can't write {path}: there is no folder {self._path.parent}.")
        if self._path.exists():
            given = isinstance(source, str | Path) and Path(source).exists() and source
            if given and self._path.samefile(given):
                raise InvalidInput(f"{path} is the input. Name another file for the output.")
            if not (self._path.is_file() and self.progress.exists()):
                raise InvalidInput(f"{path} exists, and no batch wrote it. Name another file.")

    def check(self, book: Book) -> list[str]:
        """Returns the file's digest, if it exists."""
        present = [_digest(self._path)] if self._path.exists() else []
        if present and present[0] not in (book.fact("written") or ()):
            raise InvalidInput(
                f"{self._shown} is not as the batch left it, and would be overwritten. Move it "
                f"away and run the batch again: finished rows are not paid for twice."
            )
        return present

    def write(self, book: Book, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
        draft = self._path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with draft.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if self._format == "csv":
                    writer = csv.writer(file, delimiter=self._delimiter)
                    writer.writerow(map(_cell, columns))
                    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
                else:
                    file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
                file.flush()
                os.fsync(file.fileno())
            # Both, since a kill may come before or after the rename.
            book.note("written", [*self.check(book), _digest(draft)])
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value

"""A tenant's documents, and the passages that a search of them returns."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from chordal.core.record import Record
from chordal.core.task import Key, Name

MAX_CHARACTERS = 1_000_000
MAX_METADATA_VALUES = 50
MAX_VALUE_BYTES = 2000
MAX_RESULTS = 100
SHORTEST, LONGEST = 200, 1000
"""A passage's length in characters. The longer is about what a small embedding model reads."""
_ENDINGS = [re.compile(p) for p in (r"\n\s*\n", r"[.?!]\s|[\n\u3002]", r"\s")]
"""Where a passage may end, best first: after a paragraph, a sentence or line, or a word."""
_PRINTED = re.compile(r"\S")

Value = str | bool | int | float | None


def _flat(metadata: object) -> object:
    """Check metadata before Pydantic does, which would give an error for each type of `Value`."""
    if not isinstance(metadata, Mapping):
        return metadata
    values = [(field, each) for field, value in metadata.items() for each in _listed(value)]
    if max(len(values), len(metadata)) > MAX_METADATA_VALUES:
        raise ValueError(f"it has more than {MAX_METADATA_VALUES} values")
    for field, value in values:
        if not isinstance(value, Value) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(
                f"{field!r} must be a text, number, boolean or null, or a list of them"
            )
        if len(str(value).encode()) > MAX_VALUE_BYTES:
            raise ValueError(f"{field!r} has more than {MAX_VALUE_BYTES:,} bytes")
    return metadata


def _readable(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds NUL characters, as a binary or UTF-16 file does")
    if not text.strip():
        raise ValueError("it is empty")
    return text


Metadata = Annotated[dict[Name, Value | list[Value]], BeforeValidator(_flat)]


class Content(Record):
    text: Annotated[str, Field(max_length=MAX_CHARACTERS), AfterValidator(_readable)]
    """The document's text."""
    metadata: Metadata = {}
    """Comes back with each passage, and a search can filter by it."""


class TextDocument(Content):
    id: Key
    """Unique within its tenant."""


class DocumentSummary(Record):
    id: str
    """The document's id."""
    metadata: Metadata
    """The metadata that it was added with."""
    characters: int
    """The length of its text."""
    updated: float
    """When it last changed, in seconds since the epoch."""


class DocumentQuery(Record):
    query: Annotated[str, AfterValidator(_readable)]
    """What to search for."""
    limit: int = Field(5, gt=0, le=MAX_RESULTS)
    """The most passages to return."""
    metadata: Metadata = {}
    """Each field must have this value, or one of this list."""


class Passage(Record):
    id: str
    """`DOCUMENT#NUMBER`, to cite. Numbers count from 1."""
    document: str
    """The id of its document."""
    text: str
    """The passage's text."""
    start: int
    """The position of its first character in the document."""
    end: int
    """The passage is the document's `text[start:end]`."""
    metadata: Metadata
    """The document's metadata."""
    score: float
    """Scores compare only within one search."""


def split(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each passage. Only white space lies between them.

    A paragraph is a passage, unless it is so short that it is likely a heading of the next, or so
    long that it must be cut. Then the parts are about equally long.
    """
    position = 0
    while printed := _PRINTED.search(text, position):
        start = printed.start()
        position = start + _passage_length(text[start : start + 2 * LONGEST])
        yield start, start + len(text[start:position].rstrip())


def _passage_length(text: str) -> int:
    paragraph, *lesser = _ENDINGS
    ending = paragraph.search(text, SHORTEST)
    if (length := ending.start() if ending else len(text.rstrip())) <= LONGEST:
        return length
    for pattern in lesser:
        if cuts := [found.end() for found in pattern.finditer(text, SHORTEST, LONGEST)]:
            return min(cuts, key=lambda cut: abs(cut - length / 2))
    return LONGEST


def labels(metadata: Mapping[str, Value | list[Value]]) -> list[list[str]]:
    """Return a text for each value of each field. 7 and "7" give the same, as a URL can't tell
    them apart."""
    return [
        [
            json.dumps([field, each if isinstance(each, str) else json.dumps(each)])
            for each in _listed(value)
        ]
        for field, value in metadata.items()
    ]


def _listed(value: Value | list[Value]) -> list[Value]:
    return value if isinstance(value, list) else [value]

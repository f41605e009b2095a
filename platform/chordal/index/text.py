"""Text as the index reads it."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from qdrant_edge import Bm25, Bm25Config

from chordal.index.store import Sparse

MAX_CHARACTERS = 2000
MAX_CLAUSES = 4
MIN_CLAUSE_WORDS = 3
MAX_SCHEMA_PARTS = 200
MAX_SCHEMA_DEPTH = 6
TYPICAL_TERMS = 40

_JOINTS = re.compile(r"_+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_BREAKS = re.compile(
    r"(?<=[.?!;]) |[\n\u3002]| (?:and also|and then|as well as|along with|and|then|also|plus) ",
    re.IGNORECASE,
)


def clip(text: str, length: int = MAX_CHARACTERS) -> str:
    """At most the start and the end, where a long request says what it wants."""
    if len(text) > length:
        half = length // 2 - 1
        text = f"{text[:half]}\n{text[-half:]}"
    return text.encode(errors="replace").decode().strip()


def words(text: str) -> str:
    """With identifiers taken apart: `getUser_id` gives `get User id`."""
    return _JOINTS.sub(" ", text)


def clauses(text: str) -> list[str]:
    """The parts of a request that may each ask for something, if there are several."""
    parts = [part.strip() for part in _BREAKS.split(text) if len(part.split()) >= MIN_CLAUSE_WORDS]
    if len(parts) > MAX_CLAUSES:
        # The first and the last stay alone: in a long request, the rest is often pasted matter.
        middle, groups = parts[1:-1], MAX_CLAUSES - 2
        size = -(-len(middle) // groups)
        merged = [" ".join(middle[start : start + size]) for start in range(0, len(middle), size)]
        parts = [parts[0], *merged, parts[-1]]
    return parts if len(parts) > 1 else []


class Terms:
    """Stemmed words with their BM25 weights. Qdrant multiplies in how rare each is."""

    def __init__(self, typical_length: int = TYPICAL_TERMS) -> None:
        self._bm25 = Bm25(Bm25Config(avg_len=typical_length, ascii_folding=True))

    def of_query(self, text: str) -> Sparse:
        vector = self._bm25.embed_query(words(text))
        return Sparse(vector.indices, vector.values)

    def of_document(self, text: str) -> Sparse:
        vector = self._bm25.embed_document(words(text))
        return Sparse(vector.indices, vector.values)


TERMS = Terms()


def schema_text(schema: Any) -> str:
    """The names, descriptions and choices of a JSON Schema's parameters."""
    parts = islice(_schema_parts(schema, MAX_SCHEMA_DEPTH), MAX_SCHEMA_PARTS)
    return " ".join(part[:MAX_CHARACTERS] for part in parts)


def _schema_parts(schema: Any, depth: int) -> Iterator[str]:
    if not isinstance(schema, dict) or depth < 0:
        return
    if isinstance(description := schema.get("description"), str):
        yield description
    if isinstance(choices := schema.get("enum"), list):
        yield " ".join(choice for choice in choices[:30] if isinstance(choice, str))
    for keyword in ("properties", "$defs", "definitions"):
        if isinstance(named := schema.get(keyword), dict):
            for name, inner in named.items():
                yield words(name)
                yield from _schema_parts(inner, depth - 1)
    for keyword in ("items", "anyOf", "oneOf", "allOf"):
        inners = schema.get(keyword)
        for inner in inners if isinstance(inners, list) else [inners]:
            yield from _schema_parts(inner, depth - 1)

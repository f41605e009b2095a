"""Text as the index reads it."""

import re
from typing import Any

from qdrant_edge import Bm25, Bm25Config

from chordal.core.capability import Definition
from chordal.index.store import Sparse

MAX_CHARACTERS = 2000
MAX_DEPTH = 4
_JOINTS = re.compile(r"_+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_BM25 = Bm25(Bm25Config(avg_len=40, ascii_folding=True))


def clip(text: str) -> str:
    """At most the start and the end, where a long request says what it wants."""
    if len(text) > MAX_CHARACTERS:
        half = MAX_CHARACTERS // 2 - 1
        text = f"{text[:half]}\n{text[-half:]}"
    return text.encode(errors="replace").decode().strip()


def words(text: str) -> str:
    """With identifiers taken apart: `getUser_id` gives `get User id`."""
    return _JOINTS.sub(" ", text)


def query_terms(text: str) -> Sparse:
    vector = _BM25.embed_query(words(text))
    return Sparse(vector.indices, vector.values)


def document_terms(text: str) -> Sparse:
    vector = _BM25.embed_document(words(text))
    return Sparse(vector.indices, vector.values)


def describe(definition: Definition) -> str:
    name = words(re.sub(r"[.-]", " ", definition.name))
    parameters = " ".join(_schema_text(definition.parameters, MAX_DEPTH))
    return clip(f"{name}: {definition.description} {parameters}"[:MAX_CHARACTERS])


def _schema_text(schema: Any, depth: int) -> list[str]:
    if not isinstance(schema, dict) or depth < 0:
        return []
    parts = [text] if isinstance(text := schema.get("description"), str) else []
    if isinstance(properties := schema.get("properties"), dict):
        for name, inner in properties.items():
            parts += [words(name), *_schema_text(inner, depth - 1)]
    return parts + _schema_text(schema.get("items"), depth - 1)

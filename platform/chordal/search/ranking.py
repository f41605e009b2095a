"""From a query's text to one ranking: its clauses, and their scores on one scale."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from qdrant_edge import Bm25, Bm25Config

from chordal.core.memory import Fusion
from chordal.core.record import without_surrogates
from chordal.search.stores import BM25, DENSE, Sparse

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
    """Cut a long text down to its start and end, where a request says what it wants."""
    if len(text) > length:
        half = length // 2 - 1
        text = f"{text[:half]}\n{text[-half:]}"
    return without_surrogates(text).strip()


def words(text: str) -> str:
    """Split identifiers into words: `getUser_id` gives `get User id`."""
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


POOL = 100
"""How many candidates each signal names."""
RRF_OFFSET = 60

Scores = dict[int, float]
"""By point id. A point that is left out scores 0."""


def scaled(ids: Sequence[int], scores: Sequence[float], pool: int, fusion: Fusion) -> Scores:
    """Scores from 0 to about 1, for candidates that come best first.

    They count from the pool's worst, so a point loses nothing by just missing the pool. Where
    BM25 names fewer than `pool`, the others matched no word and are taken to score 0.
    """
    if not ids:
        return {}
    values = np.zeros(max(pool, len(ids)))
    values[: len(ids)] = scores
    deviations = (values - values.mean()) / (values.std() or 1)
    match fusion:
        case "dbsf":
            values = deviations / 6
        case "rrf":
            values = RRF_OFFSET / (RRF_OFFSET + np.arange(len(values), dtype=float))
        case "minmax":
            values = values / (np.ptp(values) or 1)
        case "sigmoid":
            values = 1 / (1 + np.exp(-deviations))
        case "tanh":
            values = np.tanh(deviations / 4)
    floor = 0 if fusion == "rrf" else values.min()
    return dict(zip(ids, (values[: len(ids)] - floor).tolist(), strict=True))


def standardized(scores: Mapping[int, float]) -> Scores:
    """The best candidates' scores in standard deviations, whichever fusion made them."""
    ids = sorted(scores, key=scores.__getitem__, reverse=True)[:POOL]
    values = scaled(ids, [scores[id] for id in ids], 0, "dbsf")
    return {id: 6 * value for id, value in values.items()}


CLAUSE_ALONE = 0.8
"""What a candidate keeps of its best clause's score, however badly it fits the whole query."""

Key = TypeVar("Key")


class Reading(NamedTuple):
    """The candidates for a whole query, or for one of its clauses."""

    scores: Scores
    dense: Scores
    """The part of each score that is not BM25's, nearest first."""
    cosine: float
    """The best candidate's cosine similarity. It is low for a clause that asks for nothing."""


@dataclass(frozen=True)
class Ranking:
    readings: Sequence[Reading] = ()
    """For the whole query, then for each clause."""

    def scores(self) -> Scores:
        return self.blend([reading.scores for reading in self.readings])

    def why(self, id: int) -> dict[str, float]:
        """The score's parts from each signal."""
        totals = [reading.scores.get(id, 0) for reading in self.readings]
        score = self.blend([{id: total} for total in totals])[id]
        share = sum(reading.dense.get(id, 0) for reading in self.readings) / (sum(totals) or 1)
        return {DENSE: score * share, BM25: score * (1 - share)}

    def blend(self, scores: Sequence[dict[Key, float]]) -> dict[Key, float]:
        """Given scores for each reading: half for the whole query and half for the best clause."""
        if len(scores) < 2:
            return scores[0] if scores else {}
        whole, *clauses = scores
        closest = max(reading.cosine for reading in self.readings[1:])
        best = dict.fromkeys(whole, 0.0)
        for clause, reading in zip(clauses, self.readings[1:], strict=True):
            # The root, because a real intent in loose words is also less close.
            weight = math.sqrt(reading.cosine / closest)
            for key, score in clause.items():
                if weight * score > best.get(key, -1):
                    best[key] = weight * score
        return {
            key: max((score + whole.get(key, 0)) / 2, CLAUSE_ALONE * score)
            for key, score in best.items()
        }

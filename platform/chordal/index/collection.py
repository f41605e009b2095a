"""Texts with payloads, searched by meaning and by words at once."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from heapq import nsmallest
from typing import NamedTuple, TypeVar

import numpy as np

from chordal.core.retrieval import RetrievalSettings
from chordal.index.embedder import HOUR, MONTH, Embedder, unit
from chordal.index.fusion import POOL, Scores, scaled
from chordal.index.store import BM25, DENSE, EVERYWHERE, Hit, Payload, Point, Store, Where
from chordal.index.text import TERMS, clauses, clip

BATCH = 256
CURSOR_ID = 0
WANTED_AT = "wanted_at"
UNWANTED_SECONDS = 24 * HOUR

Key = TypeVar("Key")


def point_id(key: str) -> int:
    return int.from_bytes(sha256(key.encode(errors="surrogatepass")).digest()[:8]) >> 1


@dataclass(frozen=True)
class Entry:
    id: int
    text: str
    payload: Payload = field(default_factory=dict)
    summaries: Sequence[str] = ()
    """Shorter texts for the same thing, such as a title. Each weighs as much as the text."""


class Found(NamedTuple):
    id: int
    score: float
    why: Mapping[str, float]
    """The parts of the score."""
    payload: Payload


class Reading(NamedTuple):
    """The candidates for a whole query, or for one of its clauses."""

    scores: Scores
    dense: Scores
    """The part of each score that is not BM25's."""


@dataclass(frozen=True)
class Ranking:
    readings: Sequence[Reading] = ()
    """For the whole query, then for each clause."""
    payloads: Mapping[int, Payload] = field(default_factory=dict)

    def scores(self) -> Scores:
        return blend([reading.scores for reading in self.readings])

    def why(self, id: int) -> dict[str, float]:
        whole, *parts = self.readings
        best = max(parts or [whole], key=lambda reading: reading.scores.get(id, 0))
        total = (whole.scores.get(id, 0) + best.scores.get(id, 0)) / 2
        dense = (whole.dense.get(id, 0) + best.dense.get(id, 0)) / 2
        return {DENSE: dense, BM25: total - dense}


def blend(readings: Sequence[dict[Key, float]]) -> dict[Key, float]:
    """Half for fitting the whole query and half for its best clause, so each intent is served."""
    if len(readings) < 2:
        return readings[0] if readings else {}
    whole, *parts = readings
    best = dict.fromkeys(whole, 0.0)
    for part in parts:
        for id, score in part.items():
            if score > best.get(id, -1):
                best[id] = score
    return {id: (score + whole.get(id, 0)) / 2 for id, score in best.items()}


class Collection:
    """Safe for threads."""

    def __init__(self, store: Store, embedder: Embedder, settings: RetrievalSettings) -> None:
        self.store = store
        self._embedder = embedder
        self._settings = settings

    def put(self, entries: Sequence[Entry], keep_seconds: int = MONTH) -> None:
        """Add or replace entries. The ledger keeps their vectors for the other workers."""
        for start in range(0, len(entries), BATCH):
            batch = entries[start : start + BATCH]
            views = [list(dict.fromkeys(map(clip, (e.text, *e.summaries)))) for e in batch]
            vectors = self._embedder.documents([t for texts in views for t in texts], keep_seconds)
            starts = np.cumsum([0, *map(len, views[:-1])])
            means = unit(np.add.reduceat(vectors, starts))
            self.store.upsert(
                [
                    Point(entry.id, vector, TERMS.of_document(texts[0]), entry.payload)
                    for entry, texts, vector in zip(batch, views, means, strict=True)
                ]
            )

    def mirror(self, entries: Sequence[Entry]) -> None:
        """Hold these entries, whose ids must change with their content, and drop the others.

        On a server, other workers may want other entries. There it drops only what nobody has
        mirrored for a day, so repeat it more often than that, and ignore ids that are not yours.
        """
        wanted, now = {entry.id for entry in entries}, time.time()
        if self.store.shared:
            self.store.annotate(Where(ids=wanted), {WANTED_AT: now})
            self.store.delete(Where(below={WANTED_AT: now - UNWANTED_SECONDS}))
        present = self.store.payloads(EVERYWHERE).keys() - {CURSOR_ID}
        new = [entry for entry in entries if entry.id not in present]
        self.put([replace(entry, payload=entry.payload | {WANTED_AT: now}) for entry in new])
        if not self.store.shared and (unwanted := present - wanted):
            self.store.delete(Where(ids=unwanted))

    def search(self, query: str, limit: int, where: Where = EVERYWHERE) -> list[Found]:
        ranking = self.rank(query, where, pool=max(POOL, limit), payloads=True)
        best = nsmallest(limit, ranking.scores().items(), key=lambda item: (-item[1], item[0]))
        return [Found(id, score, ranking.why(id), ranking.payloads[id]) for id, score in best]

    def rank(self, query: str, where: Where, pool: int = POOL, payloads: bool = False) -> Ranking:
        if not (whole := clip(query)):
            return Ranking()
        texts = (whole, *clauses(whole))
        queries = [*self._embedder.queries(texts), *map(TERMS.of_query, texts)]
        hits = self.store.nearest(queries, pool, where, payloads)
        readings = list(map(self._fuse, hits[: len(texts)], hits[len(texts) :]))
        found = {hit.id: hit.payload for some in hits for hit in some} if payloads else {}
        return Ranking(readings, found)

    def _fuse(self, by_meaning: list[Hit], by_words: list[Hit]) -> Reading:
        fusion, share = self._settings.fusion, self._settings.dense_weight
        meaning, words = (
            scaled([hit.id for hit in hits], [hit.score for hit in hits], len(by_meaning), fusion)
            for hits in (by_meaning, by_words)
        )
        dense = {id: share * score for id, score in meaning.items()}
        both = {id: dense.get(id, 0) + (1 - share) * score for id, score in words.items()}
        return Reading(dense | both, dense)

    def cursor(self) -> str | None:
        """How far the collection has followed its source. A rebuilt one has none."""
        saved = self.store.payloads(Where(ids=[CURSOR_ID]))
        return str(saved[CURSOR_ID]["cursor"]) if saved else None

    def save_cursor(self, cursor: str) -> None:
        self.store.upsert([Point(CURSOR_ID, None, None, {"cursor": cursor})])

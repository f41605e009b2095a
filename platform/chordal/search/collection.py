"""Texts with payloads, searched by meaning and by words at once, and where they are kept."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from hashlib import sha256
from heapq import nsmallest
from threading import Lock
from typing import NamedTuple

import numpy as np

from chordal.config.settings import Settings
from chordal.core.memory import Fusion, RetrievalSettings, Vectors
from chordal.search.embeddings import HOUR, MONTH, Embedder, load_embedder, unit
from chordal.search.ranking import POOL, TERMS, Ranking, Reading, clauses, clip, scaled
from chordal.search.stores import (
    EVERYWHERE,
    Dense,
    Hit,
    Layout,
    Payload,
    Point,
    Store,
    Where,
    connect,
)

PEERS, PEER_CLOSENESS = 10, 0.15
BATCH = 256
QUERY_CHARACTERS = 1000
"""About what a small model reads, so that the end of a long query still counts."""
CURSOR_ID = 0
WANTED_AT = "wanted_at"
UNWANTED_SECONDS = 24 * HOUR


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


class Collection:
    """Safe for threads."""

    def __init__(
        self, store: Store, embedder: Embedder, fusion: Fusion, dense_weight: float
    ) -> None:
        self.store = store
        self._embedder = embedder
        self._fusion = fusion
        self._dense_weight = dense_weight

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

    def mirror(self, entries: Sequence[Entry], among: Mapping[str, str] = {}) -> None:
        """Hold these entries, whose ids must change with their content, and drop the others
        whose payload has the fields of `among`.

        On a server, other workers may want other entries. There it drops only what nobody has
        mirrored for a day, so repeat it more often than that, and ignore ids that are not yours.
        """
        wanted, now = {entry.id for entry in entries}, time.time()
        if self.store.shared:
            self.store.annotate(Where(ids=wanted), {WANTED_AT: now})
            self.store.delete(Where(among, below={WANTED_AT: now - UNWANTED_SECONDS}))
        present = self.store.payloads(Where(among)).keys() - {CURSOR_ID}
        new = [entry for entry in entries if entry.id not in present]
        self.put([replace(entry, payload=entry.payload | {WANTED_AT: now}) for entry in new])
        if not self.store.shared and (unwanted := present - wanted):
            self.store.delete(Where(ids=unwanted))

    def search(self, query: str, limit: int, where: Where = EVERYWHERE) -> list[Found]:
        ranking = self.rank(query, where, pool=max(POOL, limit))
        best = nsmallest(limit, ranking.scores().items(), key=lambda item: (-item[1], item[0]))
        kept = self.store.payloads(Where(ids=[id for id, _ in best]))
        return [Found(id, score, ranking.why(id), kept[id]) for id, score in best if id in kept]

    def near(self, query: str, limit: int, where: Where) -> list[Hit]:
        """Search by meaning alone. Each score is a closeness, so it compares across searches."""
        return self._near(self.vector(query), limit, where)

    def around(self, query: str, limit: int, where: Where) -> list[Hit]:
        """Like `near`, but from the middle of the query and its nearest points, which stands for
        their kind of text. One wording alone is often closer to texts of other kinds."""
        middle = self.vector(query)
        for hit in self._near(middle, PEERS, where):
            if hit.score > PEER_CLOSENESS:
                for vector, _ in self.store.sample(Where(ids=[hit.id]), 1):
                    middle = middle + hit.score * vector
        return self._near(unit(middle), limit, where)

    def _near(self, vector: Dense, limit: int, where: Where) -> list[Hit]:
        hits = self.store.nearest([vector], limit, where, payloads=True)[0]
        scores = self._embedder.closeness(np.array([hit.score for hit in hits], np.float32))
        return [Hit(h.id, score, h.payload) for h, score in zip(hits, scores.tolist(), strict=True)]

    def vector(self, query: str) -> Dense:
        return np.ravel(self._embedder.queries((clip(query, QUERY_CHARACTERS) or "?",)))

    def rank(self, query: str, where: Where, pool: int = POOL) -> Ranking:
        if not (whole := clip(query, QUERY_CHARACTERS)):
            return Ranking()
        texts = (whole, *clauses(whole))
        queries = [*self._embedder.queries(texts), *map(TERMS.of_query, texts)]
        hits = self.store.nearest(queries, pool, where, payloads=False)
        return Ranking(list(map(self._fuse, hits[: len(texts)], hits[len(texts) :])))

    def closeness(self, reading: Reading) -> float:
        """Return the nearest point's closeness. Unlike a score, it compares across searches."""
        return float(self._embedder.closeness(np.array(reading.cosine))) if reading.dense else 0

    def _fuse(self, by_meaning: list[Hit], by_words: list[Hit]) -> Reading:
        fusion, share = self._fusion, self._dense_weight
        meaning, words = (
            scaled([hit.id for hit in hits], [hit.score for hit in hits], len(by_meaning), fusion)
            for hits in (by_meaning, by_words)
        )
        dense = {id: share * score for id, score in meaning.items()}
        both = {id: dense.get(id, 0) + (1 - share) * score for id, score in words.items()}
        return Reading(dense | both, dense, max(by_meaning[0].score if by_meaning else 0, 1e-3))

    def cursor(self) -> str | None:
        """How far the collection has followed its source. A rebuilt one has none."""
        saved = self.store.payloads(Where(ids=[CURSOR_ID]))
        return str(saved[CURSOR_ID]["cursor"]) if saved else None

    def save_cursor(self, cursor: str) -> None:
        self.store.upsert([Point(CURSOR_ID, None, None, {"cursor": cursor})])


FORMAT = 2
"""Raise it when points change their meaning, so that every index is rebuilt."""


class Backend:
    def __init__(
        self, settings: Settings, retrieval: RetrievalSettings, vectors: Vectors | None
    ) -> None:
        self.retrieval = retrieval
        self._collections: dict[str, Collection] = {}
        self._lock = Lock()
        with ExitStack() as opened:
            self.database = connect(settings, retrieval.collection_prefix)
            opened.callback(self.database.close)
            self.embedder = load_embedder(retrieval.embeddings, settings, vectors)
            opened.callback(self.embedder.close)
            self._opened = opened.pop_all()

    def collection(self, layout: Layout, dense_weight: float | None = None) -> Collection:
        """The collection of that name for this embedding model, made if need be."""
        with self._lock:
            if layout.name not in self._collections:
                store = self._store(layout)
                self._opened.callback(store.close)
                weight = self.retrieval.dense_weight if dense_weight is None else dense_weight
                self._collections[layout.name] = Collection(
                    store, self.embedder, self.retrieval.fusion, weight
                )
            return self._collections[layout.name]

    def _store(self, layout: Layout) -> Store:
        size = self.embedder.size
        version = sha256(f"{FORMAT} {self.embedder.name} {layout}".encode()).hexdigest()[:12]
        return self.database.store(layout, size, version)

    def close(self) -> None:
        with self._lock:
            self._opened.close()

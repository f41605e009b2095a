"""Texts with payloads, searched by meaning and by words at once."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from chordal.core.retrieval import RetrievalSettings
from chordal.index.embedder import HOUR, MONTH, Embedder
from chordal.index.fusion import scaled
from chordal.index.store import BM25, DENSE, EVERYWHERE, Payload, Point, Store, Where
from chordal.index.text import clip, document_terms, query_terms

BATCH = 256
POOL = 50
"""How many candidates each signal names at least."""
UNWANTED_SECONDS = 24 * HOUR


def point_id(key: str) -> int:
    return int.from_bytes(sha256(key.encode(errors="surrogatepass")).digest()[:8]) >> 1


@dataclass(frozen=True)
class Entry:
    id: int
    text: str
    payload: Payload = field(default_factory=dict)


@dataclass(frozen=True)
class Found:
    id: int
    score: float
    why: Mapping[str, float]
    payload: Payload


class Collection:
    def __init__(self, store: Store, embedder: Embedder, settings: RetrievalSettings) -> None:
        self.store = store
        self.embedder = embedder
        self._settings = settings

    def put(self, entries: Sequence[Entry], keep_seconds: int = MONTH) -> None:
        for start in range(0, len(entries), BATCH):
            batch = entries[start : start + BATCH]
            texts = [clip(entry.text) for entry in batch]
            vectors = self.embedder.documents(texts, keep_seconds)
            self.store.upsert(
                [
                    Point(entry.id, vector, document_terms(text), entry.payload)
                    for entry, text, vector in zip(batch, texts, vectors, strict=True)
                ]
            )

    def mirror(self, entries: Sequence[Entry]) -> None:
        """Hold these entries, whose ids must change with their content, and drop the others."""
        present = self.store.payloads(EVERYWHERE).keys()
        self.put([entry for entry in entries if entry.id not in present])
        wanted = {entry.id for entry in entries}
        if self.store.shared:
            # Another worker may want other points, so drop only what nobody has wanted lately.
            now = time.time()
            self.store.annotate(Where(ids=wanted), {"wanted_at": now})
            self.store.delete(Where(below={"wanted_at": now - UNWANTED_SECONDS}))
        elif unwanted := present - wanted:
            self.store.delete(Where(ids=unwanted))

    def search(self, query: str, limit: int, where: Where = EVERYWHERE) -> list[Found]:
        if not (text := clip(query)):
            return []
        queries = [self.embedder.queries((text,))[0], query_terms(text)]
        dense, sparse = self.store.nearest(queries, max(POOL, limit), where, payloads=True)
        share = self._settings.dense_weight
        why: dict[int, dict[str, float]] = {}
        for signal, hits, weight in ((DENSE, dense, share), (BM25, sparse, 1 - share)):
            for id, value in scaled(hits, self._settings.fusion).items():
                why.setdefault(id, {})[signal] = weight * value
        payloads = {hit.id: hit.payload for hit in (*dense, *sparse)}
        found = [Found(id, sum(parts.values()), parts, payloads[id]) for id, parts in why.items()]
        return sorted(found, key=lambda item: (-item.score, item.id))[:limit]

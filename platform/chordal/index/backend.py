"""Where an index keeps its collections, and the model that fills them."""

from contextlib import ExitStack
from hashlib import sha256
from threading import Lock
from typing import TYPE_CHECKING

from chordal.core.errors import InvalidInput
from chordal.core.retrieval import RetrievalSettings, Vectors
from chordal.index.collection import Collection
from chordal.index.embedded import EmbeddedStore
from chordal.index.embedder import Embedder, load_model
from chordal.index.store import Layout, Store
from chordal.settings import Settings

if TYPE_CHECKING:
    from qdrant_client import QdrantClient

FORMAT = 2
"""Raise it when points change their meaning, so that every index is rebuilt."""


class Backend:
    def __init__(
        self, settings: Settings, retrieval: RetrievalSettings, vectors: Vectors | None
    ) -> None:
        self.retrieval = retrieval
        self._settings = settings
        self._collections: dict[str, Collection] = {}
        self._lock = Lock()
        with ExitStack() as opened:
            self._client = connect(settings)
            if self._client:
                opened.callback(self._client.close)
            model = load_model(retrieval.embeddings, settings)
            opened.callback(model.close)
            self.embedder = Embedder(model, vectors)
            self._opened = opened.pop_all()

    def collection(self, layout: Layout) -> Collection:
        """The collection of that name for this embedding model, made if need be."""
        with self._lock:
            if layout.name not in self._collections:
                store = self._store(layout)
                self._opened.callback(store.close)
                self._collections[layout.name] = Collection(store, self.embedder, self.retrieval)
            return self._collections[layout.name]

    def _store(self, layout: Layout) -> Store:
        size = self.embedder.size
        version = sha256(f"{FORMAT} {self.embedder.name} {layout}".encode()).hexdigest()[:12]
        if self._client is None:
            return EmbeddedStore(self._settings.private_home() / "index", layout, size, version)
        from chordal.index.server import ServerStore

        name = f"{self.retrieval.collection_prefix}-{layout.name}-{version}"
        return ServerStore(self._client, name, layout, size)

    def close(self) -> None:
        with self._lock:
            self._opened.close()


def connect(settings: Settings) -> "QdrantClient | None":
    if not settings.qdrant_url:
        return None
    try:
        from chordal.index import server
    except ModuleNotFoundError:
        raise InvalidInput(
            "CHORDAL_QDRANT_URL needs qdrant-client. Install Chordal with its `qdrant` extra."
        ) from None
    key = settings.qdrant_api_key
    return server.connect(settings.qdrant_url, key.get_secret_value() if key else None)

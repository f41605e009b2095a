"""The search over the catalog's capabilities."""

from collections.abc import Callable
from threading import Lock

from chordal.core.catalog import Catalog, Match
from chordal.core.retrieval import RetrievalSettings, Vectors
from chordal.index.backend import Backend
from chordal.index.collection import Entry, point_id
from chordal.index.store import Layout, Where
from chordal.index.text import describe
from chordal.settings import Settings

LAYOUT = Layout("capabilities", numbers=("wanted_at",))


def open_index(
    settings: Settings, retrieval: RetrievalSettings, vectors: Vectors | None = None
) -> "CapabilityIndex":
    """Load the embedding model. Without `vectors`, this process embeds everything itself."""
    return CapabilityIndex(Backend(settings, retrieval, vectors))


class CapabilityIndex:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._lock = Lock()
        self._version: str | None = None
        self._names: dict[int, str] = {}

    def search(
        self, catalog: Catalog, query: str, limit: int, allowed: Callable[[str], bool]
    ) -> list[Match]:
        collection = self.backend.collection(LAYOUT)
        with self._lock:
            if catalog.version != self._version:
                self._version = None
                searchable = [d for d in catalog.capabilities.values() if d.searchable]
                texts = {d.name: describe(d) for d in searchable}
                self._names = {point_id(f"{name}\n{text}"): name for name, text in texts.items()}
                collection.mirror([Entry(id, texts[name]) for id, name in self._names.items()])
                self._version = catalog.version
            where = Where(ids=[id for id, name in self._names.items() if allowed(name)])
            found = collection.search(query, limit, where)
            return [Match(self._names[item.id], item.score, item.why) for item in found]

    def close(self) -> None:
        self.backend.close()

"""How alike two texts are in meaning, by the index's embeddings."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from chordal.core.retrieval import EmbeddingSettings
from chordal.index.embedder import Embedder, load_model
from chordal.settings import Settings


@contextmanager
def similarity(
    embeddings: EmbeddingSettings, settings: Settings
) -> Iterator[Callable[[str, str], float]]:
    with closing(Embedder(load_model(embeddings, settings), None)) as embedder:

        def cosine(one: str, other: str) -> float:
            if not (one and other):
                return 0.0
            vectors = embedder.documents([one, other])
            return min(1.0, max(0.0, float(vectors[0] @ vectors[1])))

        yield cosine

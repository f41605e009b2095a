"""The settings of retrieval, and what the index needs of the ledger."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import Field

from chordal.core.record import Record

Fusion = Literal["dbsf", "rrf", "minmax", "sigmoid", "tanh"]


class EmbeddingSettings(Record):
    model: str = Field("Xenova/all-MiniLM-L6-v2", min_length=1)
    """A Hugging Face repository or a folder; with `base_url`, that server's name for a model."""
    file: str = "onnx/model_quantized.onnx"
    """The weights within the repository or folder."""
    base_url: str | None = Field(None, pattern=r"^https?://")
    """An OpenAI-compatible server, in place of a local model."""
    api_key_env: str | None = Field(None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds that server's key."""


class RetrievalSettings(Record):
    """The `retrieval:` section of the project file."""

    embeddings: EmbeddingSettings = EmbeddingSettings()
    fusion: Fusion = "dbsf"
    dense_weight: float = Field(0.7, ge=0, le=1)
    """The share of meaning in a fused score. BM25 has the rest."""
    collection_prefix: str = Field("chordal", pattern=r"^[A-Za-z0-9_-]{1,64}$")
    """Tells apart deployments that share a Qdrant server."""


class Solved(NamedTuple):
    """A finished task, for the index to learn from."""

    query: str
    capabilities: Sequence[str]
    """Those that helped: empty if the task failed."""
    tenant: str | None = None
    task_id: str | None = None
    """Learning a task again replaces it. Without an id, its content identifies it."""
    details: Mapping[str, Any] | None = None
    """JSON values that come back with a similar task."""


class Vectors(Protocol):
    """Embeddings that the whole cluster shares."""

    def fetch(
        self,
        model: str,
        texts: Sequence[str],
        embed: Callable[[list[str]], list[bytes]],
        keep_seconds: int,
    ) -> list[bytes]:
        """A vector for each text, in order.

        `embed` gets only the texts that no worker has embedded or is embedding.
        """

"""What an interface can ask of the models and the index with no Redis and no workers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from chordal.config.project import Project
from chordal.config.settings import Settings
from chordal.core import tiers

if TYPE_CHECKING:
    from chordal.search.evaluation import Evaluation


def check_model(settings: Settings, name: str | None) -> None:
    """Raises `InvalidInput` if workers with these settings would have no such model to ask."""
    from chordal.llm.gateway import Gateway

    models = Project.load(settings).config.models
    if (name or settings.model) != tiers.BY_COMPLEXITY or not models.keys() & tiers.TIERS:
        Gateway(settings, models).resolve(name)


def evaluate_retrieval(
    settings: Settings, tools: Path, queries: Path, history: Path | None = None
) -> "Evaluation":
    """Measure the project's search on files of tools and labelled queries."""
    from chordal.search.evaluation import evaluate

    return evaluate(settings, Project.load(settings).config.retrieval, tools, queries, history)


def similarity(settings: Settings) -> AbstractContextManager[Callable[[str, str], float]]:
    """Open a function that scores how alike two texts are in meaning, from 0 to 1."""
    from chordal.search.embeddings import similarity

    return similarity(Project.load(settings).config.retrieval.embeddings, settings)

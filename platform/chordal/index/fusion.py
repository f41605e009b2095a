"""Putting the scores of different signals on one scale."""

from collections.abc import Mapping, Sequence

import numpy as np

from chordal.core.retrieval import Fusion
from chordal.index.store import Hit

RRF_OFFSET = 60


def scaled(hits: Sequence[Hit], fusion: Fusion) -> Mapping[int, float]:
    """Each hit's score on a scale of about 0 to 1. `hits` are best first."""
    if not hits:
        return {}
    scores = np.array([hit.score for hit in hits])
    deviations = (scores - scores.mean()) / (scores.std() or 1)
    match fusion:
        case "dbsf":
            values = 0.5 + deviations / 6
        case "rrf":
            values = RRF_OFFSET / (RRF_OFFSET + np.arange(len(hits)))
        case "minmax":
            values = 1 - (scores.max() - scores) / (np.ptp(scores) or 1)
        case "sigmoid":
            values = 1 / (1 + np.exp(-deviations))
        case "tanh":
            values = 0.5 + np.tanh(deviations / 4) / 2
    return dict(zip((hit.id for hit in hits), values.tolist(), strict=True))

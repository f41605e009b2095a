"""Putting the scores of different signals on one scale."""

from collections.abc import Mapping, Sequence

import numpy as np

from chordal.core.retrieval import Fusion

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

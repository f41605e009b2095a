"""One ranking from those for a whole query and for each of its clauses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from chordal.index.fusion import Scores
from chordal.index.store import BM25, DENSE

CLAUSE_ALONE = 0.8
"""What a candidate keeps of its best clause's score, however badly it fits the whole query."""

Key = TypeVar("Key")


class Reading(NamedTuple):
    """The candidates for a whole query, or for one of its clauses."""

    scores: Scores
    dense: Scores
    """The part of each score that is not BM25's, nearest first."""
    cosine: float
    """The best candidate's cosine similarity. It is low for a clause that asks for nothing."""


@dataclass(frozen=True)
class Ranking:
    readings: Sequence[Reading] = ()
    """For the whole query, then for each clause."""

    def scores(self) -> Scores:
        return self.blend([reading.scores for reading in self.readings])

    def why(self, id: int) -> dict[str, float]:
        """The score's parts from each signal."""
        totals = [reading.scores.get(id, 0) for reading in self.readings]
        score = self.blend([{id: total} for total in totals])[id]
        share = sum(reading.dense.get(id, 0) for reading in self.readings) / (sum(totals) or 1)
        return {DENSE: score * share, BM25: score * (1 - share)}

    def blend(self, scores: Sequence[dict[Key, float]]) -> dict[Key, float]:
        """Given scores for each reading: half for the whole query and half for the best clause."""
        if len(scores) < 2:
            return scores[0] if scores else {}
        whole, *clauses = scores
        closest = max(reading.cosine for reading in self.readings[1:])
        best = dict.fromkeys(whole, 0.0)
        for clause, reading in zip(clauses, self.readings[1:], strict=True):
            # The root, because a real intent in loose words is also less close.
            weight = math.sqrt(reading.cosine / closest)
            for key, score in clause.items():
                if weight * score > best.get(key, -1):
                    best[key] = weight * score
        return {
            key: max((score + whole.get(key, 0)) / 2, CLAUSE_ALONE * score)
            for key, score in best.items()
        }

"""Choosing an agent by its record on similar tasks."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from chordal.core.record import Record

UNRELATED, ALIKE = 0.3, 0.5
"""The closeness at which a past task starts to count, and at which it counts as a whole one."""
LOOSELY = 0.15
HOPE = 0.55
"""The chance of success that the best-described agent starts with."""
PRIOR_TASKS = 3
"""How many tasks that first guess weighs."""
TRIAL_AFTER, TRIAL_DELAY, TRIAL_GROWTH = 5, 30, 4
"""An untried agent gets a task once the others have had this many like it, plus the second number
for each unit by which its description fits worse than the best. It gets another each time that
count grows by the third."""
EVIDENCE = 5


class Precedent(NamedTuple):
    task_id: str
    agents: Sequence[str]
    worked: bool
    seconds: float
    closeness: float
    """0 for an unrelated text and 1 for the same one."""

    @property
    def weight(self) -> float:
        return min(1, max(0, self.closeness - UNRELATED) / (ALIKE - UNRELATED))


class Evidence(Record):
    task_id: str
    worked: bool
    closeness: float


class Candidate(Record):
    agent: str
    confidence: float
    """The chance that it succeeds."""
    seconds: float | None
    """The median of its similar tasks."""
    tasks: float
    """Its similar tasks, of which a loosely similar one counts as a fraction."""
    successes: float
    fit: float
    """How close its description is to the prompt."""
    evidence: tuple[Evidence, ...]
    """The nearest of those tasks."""


class Route(Record):
    agent: str
    confidence: float
    seconds: float | None
    basis: str
    """`description`, `record`, or `trial` if it is chosen in order to learn how good it is."""
    candidates: tuple[Candidate, ...]
    """The chosen one, then the others by confidence."""


def choose(fits: Mapping[str, float], precedents: Sequence[Precedent]) -> Route:
    """`fits` has each candidate's name. The precedents come nearest first.

    Each agent's chance is a beta distribution. The highest upper bound wins, so that an agent
    is given up only when there is enough evidence against it.
    """
    best_fit = max(fits.values())
    records: dict[str, list[Precedent]] = {name: [] for name in sorted(fits)}
    for precedent in precedents:
        for name in precedent.agents:
            if name in records and precedent.closeness > UNRELATED:
                records[name].append(precedent)
    candidates = [_judge(name, fits[name], best_fit, own) for name, own in records.items()]
    # Loosely alike tasks count here, or each corner of a topic would get trials of its own.
    tried = Counter(name for each in precedents if each.closeness > LOOSELY for name in each.agents)
    known = sum(each.tasks for each in candidates)
    boldness = math.sqrt(math.log1p(known) / 4)

    def promise(each: Candidate) -> tuple[bool, float, float]:
        first_trial = TRIAL_AFTER + TRIAL_DELAY * (best_fit - each.fit)
        due = known >= first_trial * TRIAL_GROWTH ** tried[each.agent]
        # The most that it can be, so that a few unlucky tasks don't rule an agent out for good.
        variance = 0.25 / (each.tasks + PRIOR_TASKS + 1)
        return due, each.confidence + boldness * math.sqrt(variance), each.fit

    chosen = max(candidates, key=promise)
    others = sorted((c for c in candidates if c is not chosen), key=lambda c: -c.confidence)
    if known < 0.5:
        basis = "description"
    elif chosen.tasks < 0.5 or (others and others[0].confidence > chosen.confidence):
        basis = "trial"
    else:
        basis = "record"
    return Route(
        agent=chosen.agent,
        confidence=chosen.confidence,
        seconds=chosen.seconds,
        basis=basis,
        candidates=(chosen, *others),
    )


def _judge(name: str, fit: float, best_fit: float, own: Sequence[Precedent]) -> Candidate:
    tasks = sum(each.weight for each in own)
    successes = sum(each.weight for each in own if each.worked)
    guess = max(HOPE / 2, HOPE - (best_fit - fit) / (1 + tasks))  # A record outweighs words.
    by_time = sorted(own, key=lambda each: each.seconds)
    passed = zip(by_time, accumulate(each.weight for each in by_time), strict=True)
    return Candidate(
        agent=name,
        confidence=round((successes + PRIOR_TASKS * guess) / (tasks + PRIOR_TASKS), 3),
        seconds=next((each.seconds for each, weight in passed if weight >= tasks / 2), None),
        tasks=round(tasks, 2),
        successes=round(successes, 2),
        fit=round(fit, 3),
        evidence=tuple(
            Evidence(task_id=each.task_id, worked=each.worked, closeness=round(each.closeness, 3))
            for each in own[:EVIDENCE]
        ),
    )

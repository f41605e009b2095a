"""When to try a turn again after a service failed it. No worker is held meanwhile."""

import random

from chordal.core import journal
from chordal.core.errors import Unavailable, Unreachable
from chordal.core.hook import Turn
from chordal.core.task import Outcome, State
from chordal.engine.moves import Wait

MAX_ATTEMPTS = 12
"""With the pauses below, about five minutes."""
MAX_PAUSE = 60


def after(turn: Turn, error: Unavailable) -> Wait | Outcome:
    progress = turn.progress
    attempt = progress.retries(str(turn.number), "unavailable") + 1
    # An address that has never answered this task is most likely wrong, and waiting won't help.
    hopeless = isinstance(error, Unreachable) and not progress.turns and attempt > 2
    if hopeless or attempt >= MAX_ATTEMPTS:
        return progress.ending(State.FAILED, error=f"{error} (Tried {attempt} times.)")
    pause = min(MAX_PAUSE, 0.25 * 2**attempt) * random.uniform(0.5, 1)
    pause = max(pause, error.retry_after or 0)
    data = {"cause": "unavailable", "reason": str(error), "seconds": round(pause, 3)}
    turn.record(journal.RETRIED, data)
    return Wait(pause)

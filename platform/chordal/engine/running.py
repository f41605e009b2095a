"""The steps that this worker is running, and telling them when to stop."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from chordal.ledger.records import Claim
from chordal.ledger.transitions import Ledger

YOUNG_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class _Step:
    claim: Claim
    since: float
    thread: int
    stopped: threading.Event


class Running:
    def __init__(self, ledger: Ledger, abandon: Callable[[int], None] = lambda _: None) -> None:
        """`abandon` gets the id of a thread whose place in the pool can go to other work."""
        self._ledger = ledger
        self._abandon = abandon
        self._steps: dict[str, _Step] = {}
        self._lock = threading.Lock()

    def add(self, claim: Claim) -> threading.Event:
        """Returns a flag that is set when the claim no longer stands."""
        step = _Step(claim, time.monotonic(), threading.get_ident(), threading.Event())
        self._steps[claim.token] = step
        return step.stopped

    def current(self) -> Claim | None:
        """The claim of the step that this thread is running."""
        thread = threading.get_ident()
        return next((s.claim for s in list(self._steps.values()) if s.thread == thread), None)

    def __contains__(self, token: str) -> bool:
        return token in self._steps

    def remove(self, claim: Claim) -> None:
        with self._lock:
            self._steps.pop(claim.token, None)

    def watch(self) -> None:
        """A thread can't be killed, so one that is no longer wanted is told, and left behind."""
        old = time.monotonic() - YOUNG_SECONDS
        claims = [step.claim for step in list(self._steps.values()) if step.since < old]
        for token in self._ledger.disowned(claims) if claims else ():
            with self._lock:  # Until it is removed, the thread can't have moved on to other work.
                if step := self._steps.pop(token, None):
                    step.stopped.set()
                    self._abandon(step.thread)

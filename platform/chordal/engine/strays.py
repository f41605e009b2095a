"""Steps that the ledger believes this worker is running, while it is not.

A failover can undo a step's ending, and an error can prevent it. The worker's lease goes on, so
nobody else would look at such a step before its deadline.
"""

import time
from collections.abc import Callable, Sequence

from chordal.engine.running import Running
from chordal.ledger.transitions import Ledger

QUIET_SECONDS = 30
"""How often to look while no connection breaks. A look reads every running step of the queues."""


class Strays:
    def __init__(
        self, ledger: Ledger, running: Running, queues: Sequence[str], lost: Callable[[str], object]
    ) -> None:
        self._ledger = ledger
        self._running = running
        self._queues = queues
        self._lost = lost
        self._suspects: set[str] = set()
        self._breaks, self._looked = ledger.link.breaks, time.monotonic()

    def look(self) -> None:
        """It takes two looks, since a step is also not running just before and after it runs."""
        breaks, now = self._ledger.link.breaks, time.monotonic()
        if not self._suspects and breaks == self._breaks and now - self._looked < QUIET_SECONDS:
            return
        claimed = self._ledger.claimed(self._queues)
        found = {subject for token, subject in claimed.items() if token not in self._running}
        for subject in found & self._suspects:
            self._lost(subject)
        self._suspects, self._breaks, self._looked = found, breaks, now

"""How much of a batch's money a row may have. The rows in flight never hold more than is left."""

from dataclasses import dataclass

from chordal.batch.book import Entry

MARGIN = 2
"""Beside other rows, a row needs room for this many times its expected cost."""
GROWTH = 1.1
"""A row that outgrew its allowance goes on only with at least this many times as much."""


@dataclass
class Budget:
    most: float
    spent: float
    dearest: float = 0
    largest: int = 0
    samples: int = 0

    def learn(self, entry: Entry) -> None:
        if entry.cost or entry.state == "succeeded":
            self.dearest = max(self.dearest, entry.cost)
            self.largest = max(self.largest, entry.size)
            self.samples += 1

    def allowance(self, entry: Entry, flying: list[Entry], window: int) -> float | None:
        """None if the row can't start now."""
        # Few rows say little about the next, so the window opens as they come in.
        window = min(window, max(1, self.samples))
        if len(flying) >= window:
            return None
        free = self.most - self.spent - sum(each.allowance or self.most for each in flying)
        expected = self.dearest * max(1, entry.size / (self.largest or entry.size))
        if entry.outgrown:  # Perhaps at no cost, by a prompt that was refused unsent.
            expected = max(expected, (entry.allowance or 0) * GROWTH)
        if free <= 0 or free * (1 + 1e-9) < expected * (MARGIN if flying else 1):
            return None
        return min(free, max(expected * MARGIN, free / (window - len(flying))))

"""A progress file from before failures had codes still knows which rows outgrew their share."""

import sqlite3
from contextlib import closing

from chordal.batch.files import Entry, ProgressFile

OUTGROWN = "The task reached its cost limit of $0.25 (it spent $0.3)."


def test_its_failures_get_their_codes(tmp_path):
    path = tmp_path / "out.csv.progress"
    with ProgressFile(path) as progress:
        progress.save(Entry("a", 1, "running", allowance=0.25, error=OUTGROWN))
        progress.save(Entry("b", 1, "running", allowance=0.5, error=OUTGROWN))
        progress.save(Entry("c", 1, "running"))
    with closing(sqlite3.connect(path)) as released:
        for column in ("code", "reached", "files"):
            released.execute(f"ALTER TABLE entries DROP {column}")
    with ProgressFile(path) as progress:
        found = [(entry.code, entry.outgrown) for entry in progress.running()]
    assert found == [("cost_limit", True), ("cost_limit", False), (None, False)]

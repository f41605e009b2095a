"""Noticing that Redis has come back from a copy that may lack its last writes."""

from chordal.ledger.fitness import server_info, unflushed
from chordal.ledger.link import Link

RESTORED = "chordal:restored"
"""When a backup was put in place, in seconds since the epoch. Whoever restores it sets this."""


class Rollbacks:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._known = ("", 0.0)

    def latest(self, primary: str) -> float:
        """A task from before this time may have got further than the ledger knows. 0 if there is
        none. `primary` is the server's replication id, which every restart changes."""
        if (known := self._known)[0] != primary:
            known = self._known = primary, self._find()
        return known[1]

    def _find(self) -> float:
        info = server_info(self._link)
        since = float(self._link("GET", RESTORED) or 0)
        if unflushed(self._link, info):
            since = int(info["server_time_usec"]) // 10**6 - int(info["uptime_in_seconds"])
        return since if self._link("ZCOUNT", "chordal:live", "-inf", f"({since}") else 0

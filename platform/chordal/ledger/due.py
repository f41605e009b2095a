"""The sorted set of everything that happens later, and the outbox of finished tasks."""

from collections.abc import Iterator, Sequence

from chordal.core.progress import Progress
from chordal.ledger.entries import decode
from chordal.ledger.link import Link

KEY = "chordal:due"
BATCH = 100


class Due:
    def __init__(self, link: Link) -> None:
        self._link = link

    def add(self, kind: str, subject: str, at: float) -> None:
        """Have some worker's handler for `kind` called at this time, or move that time."""
        self._link.force("ZADD", KEY, int(at * 1000), f"{kind}|{subject}")

    def send(self, queue: str, message: bytes, at: float) -> None:
        self._link.force("ZADD", KEY, int(at * 1000), b"send|%b|%b" % (queue.encode(), message))

    def remove(self, kind: str, subject: str) -> None:
        self._link("ZREM", KEY, f"{kind}|{subject}")

    def sweep(self) -> Iterator[tuple[str, str]]:
        """The kind and subject of each due entry. It recurs until it is moved or removed."""
        seen = BATCH
        while seen == BATCH:
            seen, found = self._link.run("sweep", BATCH)
            for entry in found:
                kind, _, subject = entry.decode().partition("|")
                yield kind, subject


class Outbox:
    def __init__(self, link: Link) -> None:
        self._link = link

    def collect(self, seconds: float) -> list[Progress]:
        """Finished tasks that no other worker will be given for the next `seconds`."""
        journals = self._link.run("collect", BATCH, int(seconds * 1000))
        return [Progress.of(decode(entries)) for entries in journals]

    def purge(self, tasks: Sequence[Progress]) -> list[Progress]:
        """Returns those that no other worker had purged."""
        purged = set(self._link.run("purge", *(progress.task.id for progress in tasks)))
        return [progress for progress in tasks if progress.task.id.encode() in purged]

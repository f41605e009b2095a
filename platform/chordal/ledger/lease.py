"""A worker's lease. Each worker's heartbeat process imports this, so it imports no records."""

from collections.abc import Sequence
from typing import Self

from chordal.ledger.connection import Link

LEASE_MS = 6000


class Lease:
    def __init__(self, link: Link, worker: str) -> None:
        self._link, self._keys = link, link.keys
        self._worker = worker

    @classmethod
    def connect(cls, url: str, prefix: str, worker: str) -> Self:
        """Use a connection of its own, which doesn't wait out an outage."""
        return cls(Link(url, prefix=prefix), worker)

    async def renew(self, queues: Sequence[str]) -> None:
        renewed = await self._link.pipeline(
            ("PEXPIRE", self._keys.worker + self._worker, LEASE_MS),
            ("PEXPIRE", self._keys.heartbeat, LEASE_MS // 2),
        )
        if not all(renewed):
            await self._link.run("renew", worker=self._worker, queues=" ".join(queues))

    async def end(self) -> None:
        await self._link.pipeline(
            ("DEL", self._keys.worker + self._worker), ("ZREM", self._keys.workers, self._worker)
        )

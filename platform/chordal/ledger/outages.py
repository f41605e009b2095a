"""Which models are down, for all workers, and which turn may probe each.

While a model is up its requests cost Redis nothing: a worker learns of an outage from its own
failed request, or from `wake`, which it calls in the background.
"""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json

from chordal.core.errors import Unavailable, Unreachable
from chordal.core.record import Record
from chordal.ledger import queues
from chordal.ledger.connection import Link
from chordal.ledger.records import Claim


class Outage(Record):
    """A model whose requests fail, as `status` shows it."""

    model: str
    reason: str
    since: float
    waiting: int
    """How many turns have been set aside for it."""


@dataclass(frozen=True)
class Obstacle:
    """Why a turn got no reply from a model."""

    model: str
    state: Literal["suspect", "down", "absent"]
    """One task's requests fail; everyone's do; or nothing has ever answered at the address."""
    reason: str
    tenant: str | None
    """Whose request `reason` is about. A server's error may quote the request."""
    answered: bool
    """Whether the server has ever given this deployment a reply."""
    at: float
    """Redis's time."""

    @property
    def line(self) -> str:
        return _line(self.model)


class Outages:
    """`server` is always an opaque name for the model's address."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._failing: set[str] = set()
        self._answered: set[str] = set()

    def is_failing(self, model: str) -> bool:
        """Return whether this worker has heard that the model fails. It doesn't ask Redis."""
        return model in self._failing

    def has_answered(self, server: str) -> bool:
        """Whether the server has answered this worker. It doesn't ask Redis."""
        return server in self._answered

    async def admit(self, model: str, server: str, claim: Claim) -> Obstacle | None:
        """None if the turn may send its request, which may be as the one probe."""
        found = await self._link.run(
            "outage", action="admit", model=model, server=server, **claim.arguments()
        )
        return _obstacle(model, *found) if found else None

    async def fail(
        self, model: str, server: str, claim: Claim, error: Unavailable, reason: str, pause: float
    ) -> Obstacle:
        """Record a failed request. No probe follows for `pause` seconds."""
        self._failing.add(model)
        found = await self._link.run(
            "outage",
            action="fail",
            model=model,
            server=server,
            **claim.arguments(),
            tenant=claim.scope.tenant,
            reason=reason,
            unreachable=isinstance(error, Unreachable),
            retry_after=int(pause * 1000),
            known=self.has_answered(server),
        )
        return _obstacle(model, *found)

    async def end(self, model: str, server: str | None = None) -> None:
        """End the model's outage, if it has one. With `server`, remember that it has replied."""
        await self._link.run("outage", action="answer", model=model, server=server)
        self._failing.discard(model)
        if server:
            self._answered.add(server)

    async def wake(self) -> bool:
        """Release a turn for each probe that is due, and all turns whose outage is over.
        Returns whether a model is down."""
        any_down = await self._link("EXISTS", self._link.keys.outages)
        down = await self._link.run("outage", action="wake") if any_down else ()
        self._failing = {model.decode() for model in down}
        return bool(self._failing)

    async def current(self) -> list[Outage]:
        stored = await self._link("HGETALL", self._link.keys.outages)
        records = zip(map(bytes.decode, stored[::2]), map(from_json, stored[1::2]), strict=True)
        return [
            Outage(
                model=model,
                reason=record["reason"],
                since=record["since"] / 1000,
                waiting=await queues.length(self._link, _line(model)),
            )
            for model, record in sorted(records)
            if record["state"] != "over"
        ]


def _line(model: str) -> str:
    return f"outage:{model}"


def _obstacle(model: str, now: int, answered: int, stored: bytes) -> Obstacle:
    record: dict[str, Any] = from_json(stored)
    tenant = record["tenant"] or None
    return Obstacle(model, record["state"], record["reason"], tenant, bool(answered), now / 1000)

"""Limits on rate and concurrency that hold across the cluster: a model's, or a capability's.

A step that finds no room gives its worker up, and waits in the gate's line. Tenants take turns
there.
"""

from collections.abc import Mapping
from typing import NamedTuple

from chordal.core.model import ModelSettings
from chordal.core.record import Record
from chordal.ledger import queues
from chordal.ledger.connection import Link
from chordal.ledger.records import Claim

WAIT_SECONDS = 3600
"""The line releases a step long before this. It is for a line that has been lost."""
MINUTE_MS = 61_000
"""A second over, since a request arrives a little after it is let through."""


class GateLimits(Record):
    window: int
    """The milliseconds to which `rate` and `tokens` apply."""
    rate: int | None = None
    tokens: int | None = None
    concurrency: int | None = None


class Gate(NamedTuple):
    name: str
    limits: bytes
    """`GateLimits`, dumped."""
    is_model: bool = False

    @property
    def line(self) -> str:
        return f"gate:{self.name}"


def gates_of(models: Mapping[str, ModelSettings]) -> dict[str, Gate]:
    """Return a gate for each model that has limits."""
    gates = {}
    for name, model in models.items():
        if model.rpm or model.tpm or model.concurrency:
            limits = GateLimits(
                window=MINUTE_MS, rate=model.rpm, tokens=model.tpm, concurrency=model.concurrency
            )
            gates[name] = Gate(name, limits.dump(), is_model=True)
    return gates


class RateLimiter:
    def __init__(self, link: Link) -> None:
        self._link, self._keys = link, link.keys

    async def enter(self, gate: Gate, claim: Claim, tokens: int = 0) -> bool:
        return bool(await self._run("enter", gate, claim, tokens))

    async def leave(self, gate: Gate, claim: Claim, tokens: int = 0) -> None:
        await self._run("leave", gate, claim, tokens)

    async def cancel(self, gate: Gate, claim: Claim) -> None:
        """Leave without counting against the rate."""
        await self._run("cancel", gate, claim, 0)

    async def _run(self, action: str, gate: Gate, claim: Claim, tokens: int) -> object:
        return await self._link.run(
            "gate",
            action=action,
            gate=gate.name,
            limits=gate.limits,
            tokens=tokens,
            model=gate.is_model,
            **claim.arguments(),
        )

    async def publish(self, gates: Mapping[str, Gate]) -> None:
        """Apply the models' limits to the turns that wait already, under limits that may differ."""
        for model in await self._models():
            key = f"{self._keys.gate}limits:{model}"
            if model in gates:
                await self._link.force("SET", key, gates[model].limits, "XX", "KEEPTTL")
            else:
                await self._link("DEL", key)

    async def waiting(self) -> dict[str, int]:
        """How many turns wait, by model."""
        lines = {model: Gate(model, b"").line for model in await self._models()}
        lengths = {model: await queues.length(self._link, line) for model, line in lines.items()}
        return {model: turns for model, turns in lengths.items() if turns}

    async def _models(self) -> list[str]:
        return sorted(model.decode() for model in await self._link("SMEMBERS", self._keys.gates))

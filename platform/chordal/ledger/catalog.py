"""The catalog in Redis. It outlives the workers that published it."""

from collections.abc import Iterable, Sequence
from secrets import token_hex
from typing import Any

from pydantic_core import from_json, to_json

from chordal.core.agent import Agent
from chordal.core.capability import DEFAULT_POOL, Definition
from chordal.core.catalog import Catalog
from chordal.core.schedule import Schedule
from chordal.ledger.link import Link

KEY = "chordal:catalog"
PROJECT = "agents"
"""The source of what the project file defines."""


class CatalogStore:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._catalog = Catalog()
        self._definitions: dict[str, Definition] = {}

    def publish(
        self,
        source: str,
        definitions: Iterable[Definition],
        agents: Iterable[Agent] = (),
        schedules: Iterable[Schedule] = (),
    ) -> None:
        """Replace what a source offers. A capability pool's source is the pool's name."""
        by_hash = {definition.hash: definition.dump() for definition in definitions}
        offers = {"capabilities": [*by_hash], "agents": [*agents], "schedules": [*schedules]}
        manifest = to_json(offers, exclude_none=True)
        parts = [part for pair in by_hash.items() for part in pair]
        self._link.run("publish", source, manifest, token_hex(8), *parts)

    def pools(self) -> list[str]:
        """The sources that offer capabilities."""
        return [name for name, held in self._manifests()[1].items() if held["capabilities"]]

    def withdraw(self, source: str) -> None:
        self._link.pipeline(("HDEL", KEY, source), ("HSET", KEY, "version", token_hex(8)))

    def has(self, source: str) -> bool:
        return bool(self._link("HEXISTS", KEY, source))

    def current(self) -> Catalog:
        if (self._link("HGET", KEY, "version") or b"").decode() != self._catalog.version:
            self._catalog = self._read()
        return self._catalog

    def _manifests(self) -> tuple[str, dict[str, Any]]:
        """The version, and what each source has published."""
        stored = self._link("HGETALL", KEY)
        fields = dict(zip(map(bytes.decode, stored[::2]), stored[1::2], strict=True))
        version = fields.pop("version", b"").decode()
        return version, {source: from_json(fields[source]) for source in sorted(fields)}

    def _read(self) -> Catalog:
        version, manifests = self._manifests()
        capabilities: dict[str, Definition] = {}
        agents: dict[str, Agent] = {}
        for source, manifest in manifests.items():
            agents |= {agent.name: agent for agent in map(Agent.load, manifest["agents"])}
            for definition in self.definitions(manifest["capabilities"]):
                # The pool that runs a capability knows best what it is.
                if definition.pool == source or definition.name not in capabilities:
                    capabilities[definition.name] = definition
        schedules = _schedules(manifests, DEFAULT_POOL) | _schedules(manifests, PROJECT)
        return Catalog(version, capabilities, agents, DEFAULT_POOL in manifests, schedules)

    def ready_made(self) -> dict[str, Schedule]:
        """The schedules from modules and plug-ins."""
        return _schedules(self._manifests()[1], DEFAULT_POOL)

    def definitions(self, hashes: Sequence[str]) -> list[Definition]:
        if missing := [hash for hash in hashes if hash not in self._definitions]:
            stored = self._link("HMGET", "chordal:definitions", *missing)
            for hash, text in zip(missing, stored, strict=True):
                if text:
                    self._definitions[hash] = Definition.load(text)
        return [self._definitions[hash] for hash in hashes if hash in self._definitions]

    def definition(self, hash: str) -> Definition:
        return self.definitions([hash])[0]


def _schedules(manifests: dict[str, Any], source: str) -> dict[str, Schedule]:
    stored = manifests.get(source, {}).get("schedules", ())
    return {schedule.name: schedule for schedule in map(Schedule.load, stored)}

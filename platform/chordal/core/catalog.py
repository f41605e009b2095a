"""The definitions of capabilities and agents at one moment, and the search over them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from chordal.core.agent import DEFAULT_AGENT, Agent
from chordal.core.capability import Definition
from chordal.core.errors import InvalidInput, unknown
from chordal.core.handoff import AUTO
from chordal.core.schedule import Schedule


@dataclass(frozen=True)
class Catalog:
    version: str = ""
    """Differs whenever the content does."""
    capabilities: Mapping[str, Definition] = field(default_factory=dict)
    agents: Mapping[str, Agent] = field(default_factory=dict)
    published: bool = False
    """Whether a capability worker has ever started. Until then no name can be called unknown."""
    schedules: Mapping[str, Schedule] = field(default_factory=dict)

    def capability(self, name: str) -> Definition:
        if name not in self.capabilities:
            if "*" in name:
                raise InvalidInput(
                    f"{name!r} is a glob, where a capability's whole name is needed. "
                    "Globs go in an agent's `only`."
                )
            server, split, _ = name.partition("__")
            if split and not any(each.startswith(server + split) for each in self.capabilities):
                raise InvalidInput(
                    f"Unknown capability {name!r}: no MCP server {server!r} has offered tools. If "
                    "the project file names one, `chordal doctor` says what is wrong with it."
                )
            raise InvalidInput(unknown("capability", name, self.capabilities))
        return self.capabilities[name]

    def agent(self, name: str | None) -> Agent:
        name = name or DEFAULT_AGENT
        if name in self.agents:
            return self.agents[name]
        if name == DEFAULT_AGENT:
            return Agent()
        if name == AUTO:  # It stands in until a worker has chosen.
            return Agent(name=AUTO)
        raise InvalidInput(unknown("agent", name, self.agents))


@dataclass(frozen=True)
class Match:
    name: str
    score: float
    why: Mapping[str, float] = field(default_factory=dict)
    """What each signal, such as `dense` or `bm25`, gave it."""

    def plain(self) -> dict[str, object]:
        return {"name": self.name, "score": self.score, "why": dict(self.why)}


class Search(Protocol):
    def search(
        self,
        catalog: Catalog,
        query: str,
        limit: int,
        allowed: Callable[[str], bool],
        tenant: str | None = None,
    ) -> list[Match]:
        """The best `limit` searchable capabilities whose names are allowed, best first. The
        tenant's solved tasks have a say."""

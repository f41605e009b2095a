"""The definitions of capabilities and agents at one moment, and checking a request against them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, Protocol

from pydantic_core import from_json

from chordal.core import schemas
from chordal.core.agent import AUTO, DEFAULT_AGENT, Agent
from chordal.core.capability import Definition
from chordal.core.errors import InvalidInput, unknown
from chordal.core.permissions import UNRESTRICTED
from chordal.core.record import Record
from chordal.core.schedule import Schedule
from chordal.core.schemas import Schema
from chordal.core.task import Request


@dataclass(frozen=True)
class Catalog:
    version: str = ""
    """Differs whenever the content does."""
    capabilities: Mapping[str, Definition] = field(default_factory=dict)
    agents: Mapping[str, Agent] = field(default_factory=dict)
    published: bool = False
    """Whether a capability worker has ever started. Until then no name can be called unknown."""
    schedules: Mapping[str, Schedule] = field(default_factory=dict)
    has_hooks: bool = False
    """Whether the project has hooks of its own for every task."""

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


Reason = Literal["named", "denied", "outside only", "not searchable", "below the cut", "not named"]
"""`not named`: the agent doesn't search, and so gets only the capabilities that it names."""


class Offer(Record):
    """Whether a task is offered a capability."""

    name: str
    """The capability's name."""
    offered: bool
    """Whether the task is offered it."""
    reason: Reason | None = None
    """Why it is offered or not. None if the search found it."""
    score: float | None = None
    """Its score in the search."""
    why: dict[str, float] | None = None
    """What each signal adds to the score."""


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


def checked(request: Request, agent: Agent) -> Request:
    """Check a request against its agent, and return it with the input's defaults filled in."""
    if agent.only is not None:
        for name in request.capabilities or ():
            if not UNRESTRICTED.within(agent).lists(name):
                raise InvalidInput(f"{name!r} is not in the `only` of agent {agent.name}.")
    if not agent.input or request.plan:
        return request
    if request.input is None:
        request = _from_prompt(request, schemas.schema_for(agent.input))
    try:
        return request.replace(input=schemas.conform(agent.input, request.input or {}))
    except ValueError as error:
        takes = ", ".join(schemas.fields_of(agent.input))
        raise InvalidInput(f"The input of agent {agent.name} ({takes}): {error}") from None


def _from_prompt(request: Request, schema: Schema) -> Request:
    """Make the agent's input of a prompt, if possible.

    A Celery chain passes the last task's output as JSON. Other text can fill a sole required field.
    """
    fields, required = schema.get("properties", {}), schema.get("required", ())
    with suppress(ValueError):
        given = from_json(request.text)
        if isinstance(given, dict) and given.keys() & fields and given.keys() >= {*required}:
            return request.replace(prompt=None, input={k: given[k] for k in fields if k in given})
    if len(required) == 1:
        return request.replace(prompt=None, input={required[0]: request.prompt})
    return request


def team_of(first: Agent, catalog: Catalog) -> Iterator[Agent]:
    """Every other agent that `next` names, from this one on."""
    seen, waiting = {first.name}, [first]
    while waiting:
        agent = waiting.pop()
        for name in (name for handoff in agent.next for name in handoff.names):
            if name not in seen and (catalog.published or name in catalog.agents):
                seen.add(name)
                try:
                    waiting.append(catalog.agent(name))
                except InvalidInput as error:
                    raise InvalidInput(f"The `next` of agent {agent.name}: {error}") from None
                yield waiting[-1]

"""Routes for the catalog, the queues, pauses and past work."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import Field

from chordal.core.agent import MAX_OFFERED
from chordal.core.capability import Definition
from chordal.core.catalog import Offer
from chordal.core.record import Record
from chordal.core.reports import Stats, StatsFilter
from chordal.core.schemas import schema_for
from chordal.core.task import Name
from chordal.interfaces.http.access import Caller
from chordal.interfaces.http.tokens import Holder

router = APIRouter(tags=["overview"])


class CapabilityFilter(Record):
    query: str | None = Field(None, max_length=10_000)
    """What to search for."""
    limit: int | None = Field(None, gt=0)
    """The most capabilities to return."""
    tenant: Name | None = None
    """Whose past tasks count in a search."""
    agent: Name | None = None
    """Whose permissions apply to a search."""


class Listed(Definition):
    score: float | None = None
    """How well it matches the `query`."""
    why: dict[str, float] | None = None
    """What each signal adds to the score."""


class OfferFilter(Record):
    prompt: str = Field(max_length=10_000)
    """The task's prompt."""
    agent: Name | None = None
    """The task's agent."""
    tenant: Name | None = None
    """The task's tenant."""


class Subject(Record):
    name: Name
    """The name of a capability or an agent."""
    kind: Literal["capability", "agent"] | None = None
    """Needed only for a capability that has an agent's name."""


@router.get("/me")
async def get_holder(caller: Caller) -> Holder:
    """Read the token's name and limits."""
    return caller.holder


@router.get("/capabilities")
async def list_capabilities(
    caller: Caller, filter: Annotated[CapabilityFilter, Query()]
) -> list[Listed]:
    """List all capabilities by name. With a `query`, list the best matches and their scores."""
    tenant, known = caller.tenant(filter.tenant), (await caller.client.catalog()).capabilities
    if not (filter.query and known):
        return [_listed(known[name]) for name in sorted(known)[: filter.limit]]
    limit = min(filter.limit or 10, MAX_OFFERED)
    return [
        _listed(known[match.name], score=match.score, why=match.why)
        for match in await caller.client.search_capabilities(
            filter.query, limit, tenant, filter.agent
        )
        if match.name in known
    ]


def _listed(definition: Definition, **found: Any) -> Listed:
    return Listed(**definition.model_dump(), **found)


@router.get("/offer")
async def get_offer(caller: Caller, filter: Annotated[OfferFilter, Query()]) -> list[Offer]:
    """Say for each capability whether such a task would be offered it now, or why not."""
    caller.require_operator("The reasons tell of the policy")
    return await caller.client.offer(filter.prompt, filter.agent, filter.tenant)


@router.get("/agents")
async def list_agents(
    caller: Caller,
    built_in: Annotated[
        bool, Query(description="Also list `default` and `auto`, if the token may use them.")
    ] = False,
) -> list[dict[str, Any]]:
    """List the agents by name. `input_schema` is the agent's `input` as a JSON Schema."""
    catalog = await caller.client.catalog()
    return [
        caller.view.agent(each) | {"input_schema": each.input and schema_for(each.input)}
        for name, each in (await caller.agents()).items()
        if built_in or name in catalog.agents
    ]


@router.get("/stats")
async def get_stats(caller: Caller, filter: Annotated[StatsFilter, Query()]) -> list[Stats]:
    """Read statistics of finished tasks, by agent, by capability or by period in UTC."""
    return await caller.client.stats(**caller.narrowed(filter))


@router.get("/status")
async def get_status(caller: Caller) -> dict[str, Any]:
    """Read counts of tasks and holds, and each queue's load and workers."""
    caller.require_operator("The status covers every tenant")
    return await caller.client.status()


@router.post("/pause")
async def pause(caller: Caller, subject: Subject) -> dict[str, Any]:
    """Stop starting the steps of an agent or a capability."""
    caller.require_deciding_operator("pause and resume")
    return (await caller.client.pause(subject.name, subject.kind, caller.holder.name)).plain()


@router.post("/resume")
async def resume(caller: Caller, subject: Subject) -> dict[str, Any]:
    """End a pause, and return the pause that was ended."""
    caller.require_deciding_operator("pause and resume")
    return (await caller.client.resume(subject.name, subject.kind)).plain()

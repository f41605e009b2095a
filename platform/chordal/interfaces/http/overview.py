"""Routes that tell of the catalog, the queues and past work."""

from typing import Any

from fastapi import APIRouter

from chordal.core.capability import Definition
from chordal.interfaces.http.access import Caller
from chordal.interfaces.http.tokens import Holder

router = APIRouter(tags=["overview"])


@router.get("/me")
async def get_holder(caller: Caller) -> Holder:
    """The token's name and limits."""
    return caller.holder


@router.get("/capabilities")
def list_capabilities(caller: Caller) -> list[Definition]:
    """By name."""
    return [each for _, each in sorted(caller.client.catalog().capabilities.items())]


@router.get("/agents")
def list_agents(caller: Caller) -> list[dict[str, Any]]:
    """By name."""
    return [each.plain() for _, each in sorted(caller.client.catalog().agents.items())]


@router.get("/status")
def get_status(caller: Caller) -> dict[str, Any]:
    """Counts of tasks and holds, and the load and the workers of each queue."""
    return caller.status()

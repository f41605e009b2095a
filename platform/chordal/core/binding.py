"""Checking a request against its agent, at submission."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from chordal.core import shapes
from chordal.core.agent import Agent
from chordal.core.bounds import UNBOUNDED
from chordal.core.catalog import Catalog
from chordal.core.errors import InvalidInput
from chordal.core.signature import Schema
from chordal.core.task import Request


def checked(request: Request, agent: Agent) -> Request:
    """With the input's defaults filled in."""
    if agent.only is not None:
        for name in request.capabilities or ():
            if not UNBOUNDED.within(agent).lists(name):
                raise InvalidInput(f"{name!r} is not in the `only` of agent {agent.name}.")
    if not agent.input or request.plan:
        return request
    if request.input is None:
        request = _from_prompt(request, shapes.schema_for(agent.input))
    try:
        return request.replace(input=shapes.conform(agent.input, request.input or {}))
    except ValueError as error:
        takes = ", ".join(shapes.fields_of(agent.input))
        raise InvalidInput(f"The input of agent {agent.name} ({takes}): {error}") from None


def _from_prompt(request: Request, schema: Schema) -> Request:
    """A chain passes the last task's output as JSON. Other text can fill a sole required field."""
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

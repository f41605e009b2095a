"""A plan: a graph of calls with dependencies, run without a model."""

from collections.abc import Callable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator
from pydantic_core import to_jsonable_python

from chordal.core.call import Arguments
from chordal.core.capability import Definition
from chordal.core.errors import CallError, InvalidInput, unknown
from chordal.core.record import Record, as_text, pick

MAX_CALLS = 1000
MAX_LAYERS = 100
RESULT, JOIN = "$result", "$join"
"""`{"$result": "id.field"}` stands for an earlier result; `{"$join": [...]}` makes one text."""


class PlannedCall(Record):
    """One call of a plan."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # As in `after: [1]`.

    id: str = Field(pattern=r"^[^.\s][^.\n]*$", max_length=200)
    """By default, its position, counted from 1."""
    capability: str = Field(min_length=1)
    """The name of a capability or an agent."""
    arguments: Arguments = {}
    """A value may refer to an earlier result, as in `{"$result": "id.field"}`."""
    after: tuple[str, ...] = ()
    """Calls that must succeed first, in addition to those whose results it uses."""

    @field_validator("arguments")
    @classmethod
    def _as_json(cls, arguments: Arguments) -> Any:
        """Convert the arguments to JSON types, since Python code may pass dates or paths."""
        return to_jsonable_python(arguments)

    @property
    def uses(self) -> tuple[str, ...]:
        """The calls whose results it refers to."""
        return uses([*self.arguments.values()])

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.after, *self.uses)))


class Plan(Record):
    """A graph of calls that runs without a model."""

    calls: tuple[PlannedCall, ...] = Field(min_length=1, max_length=MAX_CALLS)
    """The calls. Those that don't depend on each other run in parallel."""
    title: str = Field("", max_length=500)
    """What lists and approvers are shown."""
    require_approval: bool = False
    """Hold the plan even if the policy would let every call run."""
    hold_seconds: float | None = Field(None, gt=0, allow_inf_nan=False)
    """How long its hold waits, if that is less than the policy says."""
    key: str | None = Field(None, min_length=1, max_length=255)
    """While a tenant's plan with this key is unfinished, no other plan with the key starts."""

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, data: Any) -> Any:
        """A list of calls is a plan, and so is one call."""
        if isinstance(data, list | tuple):
            data = {"calls": data}
        elif isinstance(data, dict) and "capability" in data:
            data = {"calls": [data]}
        if isinstance(data, dict) and isinstance(calls := data.get("calls"), list | tuple):
            numbered = [
                {"id": str(number)} | call if isinstance(call, dict) else call
                for number, call in enumerate(calls, 1)
            ]
            return data | {"calls": numbered}
        return data

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        ids: set[str] = set()
        for call in self.calls:
            if call.id in ids:
                raise ValueError(f"two calls have the id {call.id!r}")
            ids.add(call.id)
        for call in self.calls:
            for needed in call.needs:
                if needed not in ids:
                    raise ValueError(f"call {call.id!r}: {unknown('call', needed, ids)}")
        if (depth := len(self.layers)) > MAX_LAYERS:
            raise ValueError(f"it has {depth} layers and the limit is {MAX_LAYERS}")
        return self

    @property
    def layers(self) -> list[list[PlannedCall]]:
        """The calls in layers. Each layer depends only on earlier layers."""
        graph = TopologicalSorter({call.id: call.needs for call in self.calls})
        try:
            graph.prepare()
        except CycleError as error:
            raise ValueError(f"the calls form a cycle: {' -> '.join(error.args[1])}") from None
        positions = {call.id: position for position, call in enumerate(self.calls)}
        layers = []
        while ready := graph.get_ready():
            layers.append([self.calls[at] for at in sorted(positions[id] for id in ready)])
            graph.done(*ready)
        return layers

    def check(self, find: Callable[[str], Definition]) -> None:
        """Raises `InvalidInput` for what can be seen to be wrong before anything runs."""
        for call in self.calls:
            definition = find(call.capability)
            if call.uses:
                continue
            if problem := definition.problem_with(definition.coerced(resolve(call.arguments, str))):
                raise InvalidInput(f"Call {call.id!r} of {call.capability}: {problem}")

    @property
    def text(self) -> str:
        names = dict.fromkeys(call.capability for call in self.calls)
        return self.title or f"Plan: {', '.join(names)}"


class DryRun(Plan):
    """Returned by a capability in place of a plan: the result is its `Radius`, and no call runs."""


def uses(value: Any) -> tuple[str, ...]:
    """The ids of the calls whose results a value refers to."""
    return tuple(path.partition(".")[0] for path in _references(value))


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and (RESULT in value or JOIN in value):
        if len(value) > 1 or not (
            isinstance(value.get(RESULT), str) or isinstance(value.get(JOIN), list)
        ):
            raise ValueError(f'write {{"{RESULT}": "id.field"}} or {{"{JOIN}": [...]}}, alone')
        yield from [value[RESULT]] if RESULT in value else _references(value[JOIN])
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


def resolve(arguments: Arguments, result: Callable[[str], Any]) -> Arguments:
    """Replace each reference with its value. A result is never searched for references."""

    def fill(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(fill, value)]
        if not isinstance(value, Mapping):
            return value
        if RESULT in value:
            id, _, path = value[RESULT].partition(".")
            try:
                return pick(result(id), path)
            except LookupError:
                raise CallError(f"The result of {id!r} has no {path!r}.") from None
        if JOIN in value:
            return "".join(map(as_text, fill(value[JOIN])))
        return {name: fill(item) for name, item in value.items()}

    return {name: fill(value) for name, value in arguments.items()}

"""What a dataset's row expects."""

import re
from typing import Any

from chordal.batch import cells
from chordal.batch.job import Job, schema_in
from chordal.batch.rows import Columns, Row
from chordal.core import shapes
from chordal.core.agent import Agent
from chordal.core.binding import team_of
from chordal.core.catalog import Catalog
from chordal.core.signature import Schema

EXPECTED, NEEDED = "expected", "expected_capabilities"


class Dataset:
    def __init__(self, job: Job, catalog: Catalog) -> None:
        self._inputs = job.columns
        self._outputs = [
            schema_in(agent.output) if agent.output else {} for agent in _last(job.agent, catalog)
        ]
        self._fields = {
            name: (field, schema)
            for schema in self._outputs
            for name, field in schema.get("properties", {}).items()
        }
        self._typed = bool(self._fields)
        plain = {name: name for name in self._fields if name not in self._inputs.known}
        self._columns = plain | {f"{EXPECTED}_{name}": name for name in self._fields}
        self._names = [*dict.fromkeys((EXPECTED, *plain))]

    @property
    def columns(self) -> Columns:
        known = [*self._inputs.known, *self._columns, EXPECTED, NEEDED]
        return Columns(known, self._inputs.required)

    def expected(self, row: Row) -> Any:
        """None if the row expects nothing. Raises `ValueError`."""
        found = {
            name: cells.value(row, column, *self._fields[name])
            for column, name in self._columns.items()
            if _filled(row, column)
        }
        if found or not _filled(row, EXPECTED):
            return found or None
        whole = row.values[EXPECTED]
        if not self._typed or isinstance(whole, dict):
            return whole
        if len(self._fields) == 1 and not (row.delimiter and whole.lstrip().startswith("{")):
            ((name, field),) = self._fields.items()
            return {name: cells.value(row, EXPECTED, *field)}
        if not isinstance(whole := cells.value(row, EXPECTED, {"type": "object"}, {}), dict):
            raise ValueError(f"expected: give an object with any of {', '.join(self._fields)}")
        return whole

    def check(self, expected: Any) -> None:
        """Raises `ValueError` if no answer could match, which would pass for the agent's fault."""
        if expected is None:
            raise ValueError(f"it has no expected value, under {' or '.join(self._names)}")
        problems = [_problem(schema, expected) for schema in self._outputs]
        if problems and all(problems):
            raise ValueError(f"the expected value doesn't fit the agent's output: {problems[0]}")

    def needed(self, row: Row) -> list[str]:
        names = row.values.get(NEEDED) or []
        return [*map(str, names)] if isinstance(names, list) else re.findall(r"[\w.-]+", str(names))


def _last(first: Agent, catalog: Catalog) -> list[Agent]:
    """The agents that may give the answer: those that don't always hand the task on."""
    team = [first, *team_of(first, catalog)]
    if any(not handoff.names for agent in team for handoff in agent.next):  # `next: auto`
        team = [first, *catalog.agents.values()]
    return [agent for agent in team if all(handoff.when for handoff in agent.next)]


def _problem(output: Schema, expected: Any) -> str | None:
    if not output.get("properties"):
        return None
    # Any field may be left out, and is then not compared.
    kept = ("properties", "additionalProperties", "$defs", "definitions")
    some = {"type": "object", "additionalProperties": False}
    try:
        shapes.conform(some | {key: output[key] for key in kept if key in output}, expected)
    except ValueError as error:
        return str(error)
    return None


def _filled(row: Row, column: str) -> bool:
    value = row.values.get(column)
    return value is not None and (row.delimiter is None or bool(value.strip()))

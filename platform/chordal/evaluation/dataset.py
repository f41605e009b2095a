"""What a dataset's row expects."""

import re
from typing import Any

from chordal.batch import cells
from chordal.batch.job import Job, schema_in
from chordal.batch.rows import Columns, Row

EXPECTED, NEEDED = "expected", "expected_capabilities"


class Dataset:
    def __init__(self, job: Job, outputs: list[Any]) -> None:
        """`outputs` are the shapes of the agents that may give the answer."""
        self._inputs = job.columns
        self._fields = {
            name: (field, schema)
            for schema in map(schema_in, outputs)
            for name, field in schema.get("properties", {}).items()
        }
        self._typed = bool(self._fields)
        plain = {name: name for name in self._fields if name not in self._inputs.known}
        self._columns = plain | {f"{EXPECTED}_{name}": name for name in self._fields}
        self.names = [*dict.fromkeys((EXPECTED, *plain))]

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

    def needed(self, row: Row) -> list[str]:
        names = row.values.get(NEEDED) or []
        return [*map(str, names)] if isinstance(names, list) else re.findall(r"[\w.-]+", str(names))


def _filled(row: Row, column: str) -> bool:
    value = row.values.get(column)
    return value is not None and (row.delimiter is None or bool(value.strip()))

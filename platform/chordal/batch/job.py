"""An agent over rows: from each row to its task's fields, and from the outcomes to a table."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from chordal.batch import rows as batch_rows
from chordal.batch.files import Item, OutputFile, ProgressFile
from chordal.batch.rows import Columns, Row, Source, read
from chordal.batch.runner import WINDOW, Runner, RunOptions, Tally, combined
from chordal.client import Client
from chordal.core import schemas
from chordal.core.agent import Agent
from chordal.core.catalog import team_of
from chordal.core.errors import Code, InvalidInput
from chordal.core.files import Attachment
from chordal.core.schemas import Schema
from chordal.core.task import Request

STAGE = "rows"
_FAILURE_COLUMNS = ("error_code", "error")
_OPTIONAL_PROMPT = {"type": "object", "properties": {"prompt": {"type": "string"}}}
_NOT_FOR_BATCHES = ("prompt", "input", "plan", "conversation", "idempotency_key")


def schema_in(shape: schemas.Shape) -> Schema:
    """Return a shape's schema with its fields at the top, even for a recursive model."""
    schema = schemas.schema_for(shape)
    named: Schema = schema.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], {})
    return schema | named


@dataclass(frozen=True)
class FileColumn:
    """The column that has the path of each row's file, or in JSON Lines a list of paths."""

    name: str
    folder: Path
    """Where paths begin. Rows may come from anyone, so they can't name a file outside it."""
    upload: Callable[[Path], Attachment]

    def files(self, row: Row) -> list[dict[str, str]]:
        """Upload a row's files now, so that the row's key follows from their content."""
        cell = row.values.get(self.name)
        paths = cell if isinstance(cell, list) else [cell]
        return [{"id": self.upload(self._path(each)).id} for each in paths]

    def _path(self, cell: Any) -> Path:
        if not (isinstance(cell, str) and (given := cell.strip())):
            raise ValueError(f"{self.name}: expected the path of a file")
        path = self.folder / given
        if not path.resolve().is_relative_to(self.folder):
            raise ValueError(f"{self.name}: {given[:200]!r} is outside {self.folder}")
        return path


@dataclass(frozen=True)
class Job:
    agent: Agent
    fields: dict[str, Any]
    """Those that all its tasks share."""
    salt: str
    """Differs whenever the same row might get another kind of answer."""
    file_column: FileColumn | None = None

    @classmethod
    def of(
        cls,
        client: Client,
        name: str | None,
        fields: dict[str, Any],
        file_column: FileColumn | None = None,
    ) -> "Job":
        if refused := [field for field in _NOT_FOR_BATCHES if field in fields]:
            raise InvalidInput(f"The rows of a batch can't share `{refused[0]}`.")
        request = Request.parse(fields | {"agent": name, "input": {}}, "The batch")
        if request.files:  # Once for all rows.
            stored = [
                each if each.id else client.upload(each, request.tenant) for each in request.files
            ]
            fields, request = fields | {"files": stored}, request.replace(files=tuple(stored))
        catalog = client.catalog()
        agent = catalog.agent(name)
        for capability in request.capabilities or () if catalog.published else ():
            catalog.capability(capability)
        # Limits are left out, so that they can be raised for the rows that failed.
        team = [
            each.model_dump(mode="json", exclude={"limits"}, exclude_defaults=True)
            for each in (agent, *team_of(agent, catalog))
        ]
        shared = request.model_dump(mode="json", exclude={"limits", "input"}, exclude_defaults=True)
        model = request.model or agent.model or client.settings.model
        salt = json.dumps([team, shared | {"model": model}], sort_keys=True)
        return cls(agent, fields | {"agent": name}, salt, file_column)

    @property
    def shape(self) -> schemas.Shape:
        """What a row must hold. A row with a file needs no prompt."""
        return self.agent.input or (_OPTIONAL_PROMPT if self.file_column else "prompt: str")

    @property
    def schema(self) -> Schema:
        return schema_in(self.shape)

    @property
    def columns(self) -> Columns:
        if not self.schema.get("properties"):
            raise InvalidInput(f"The input of agent {self.agent.name} names no fields.")
        files = [self.file_column.name] if self.file_column else []
        required = [*self.schema.get("required", ()), *files]
        return Columns([*dict.fromkeys([*self.schema["properties"], *files])], required)

    def prepare(self, row: Row) -> tuple[Row, dict[str, Any] | None]:
        """The fields that are the row's own, or the row with its problem."""
        if row.problem:
            return row, None
        try:
            values = schemas.conform(self.shape, batch_rows.fields(row, self.schema))
            own: dict[str, Any] = {"input": values} if self.agent.input else values
            if self.file_column:
                own["files"] = self.file_column.files(row)
            Request.parse(combined(self.fields, own), "The task")
        except (ValueError, InvalidInput) as error:
            return Row(row.line, row.values, row.delimiter, str(error)), None
        return row, own


def outcome_of(item: Item) -> tuple[Any, str | None]:
    """A row's output and its error."""
    if not (entry := item.entry):
        return None, item.row.problem
    if entry.state == "succeeded":
        return json.loads(entry.output), None
    if entry.state == "running":
        return None, f"Not finished: task {entry.task} is held or still runs."
    return None, entry.error or "Not run."


def failure_columns(item: Item, error: str | None) -> dict[str, Any]:
    """`error`, and `error_code` if the row is bad or its task has failed."""
    if not item.entry:
        return {"error_code": Code.INVALID_INPUT.value, "error": error}
    if item.entry.state == "failed":
        return {"error_code": item.entry.code, "error": error}
    return {"error": error}


def write_table(
    out_file: OutputFile,
    progress: ProgressFile,
    job: Job,
    results: Callable[[], Iterator[tuple[Row, dict[str, Any]]]],
) -> None:
    """Each row's own columns, then its results. An input column gives way to a result's name."""
    declared = schema_in(job.agent.output).get("properties", ()) if job.agent.output else ["output"]
    given: dict[str, None] = {}
    added = dict.fromkeys(() if job.agent.next else map(_column, declared))
    for row, result in results():
        given |= dict.fromkeys(row.values)
        added |= dict.fromkeys(result)
    last = [name for name in added if name not in _FAILURE_COLUMNS]
    last += _FAILURE_COLUMNS if "error_code" in added else ["error"]
    names = {}
    for name in given:
        names[name] = name
        while names[name] in last or (names[name] != name and names[name] in given):
            names[name] = f"input_{names[name]}"
    rows = (
        {names[name]: value for name, value in row.values.items()} | result
        for row, result in results()
    )
    out_file.write(progress, [*names.values(), *last], rows)


def _column(field: str) -> str:
    return f"output_{field}" if field in _FAILURE_COLUMNS else field


def spread(output: Any) -> dict[str, Any]:
    """An output as columns."""
    if isinstance(output, dict):
        return {_column(name): value for name, value in output.items()}
    return {} if output is None else {"output": output}


def with_files(columns: dict[str, Any], item: Item) -> dict[str, Any]:
    """Adds the files that the row's task returned, under a name that its output doesn't use."""
    if not (item.entry and item.entry.files):
        return columns
    name = "files"
    while name in columns:
        name = f"returned_{name}"
    return columns | {name: json.loads(item.entry.files)}


def run_batch(
    client: Client,
    rows: Source,
    *,
    out: str | Path,
    agent: str | None = None,
    file_column: str | None = None,
    max_cost: float | None = None,
    concurrency: int = WINDOW,
    wait: bool = False,
    on_progress: Callable[[Tally], object] | None = None,
    **fields: Any,
) -> Tally:
    """Run a task for each row of a file or an iterable, and write the results to `out` in the
    rows' order. Running it again resumes. `fields` are those of `chordal.run`."""
    column = None
    if file_column:
        folder = Path(rows).parent if isinstance(rows, str | Path) else Path()
        upload = partial(client.upload, tenant=fields.get("tenant"))
        column = FileColumn(file_column, folder.resolve(), upload)
    options = RunOptions(concurrency, max_cost, wait, on_progress)
    job = Job.of(client, agent, fields, column)
    out_file = OutputFile(out, rows)

    def results() -> Iterator[tuple[Row, dict[str, Any]]]:
        for item in progress.items(STAGE):
            output, error = outcome_of(item)
            yield item.row, with_files(spread(output), item) | failure_columns(item, error)

    with ProgressFile(out_file.progress_path) as progress:
        out_file.check(progress)
        count = progress.load(STAGE, job.salt, map(job.prepare, read(rows, job.columns)))
        try:
            tally = Runner(client, progress, STAGE, count, job.fields, options).run()
        except KeyboardInterrupt:
            write_table(out_file, progress, job, results)
            raise
        write_table(out_file, progress, job, results)
    return tally

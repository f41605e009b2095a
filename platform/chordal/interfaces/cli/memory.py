"""`chordal memory` and `chordal feedback`."""

import time
from collections.abc import Sequence
from typing import Annotated, Literal

import typer

from chordal.core.memory import Note, Recollection
from chordal.interfaces.cli.options import (
    AsUser,
    By,
    Limit,
    TaskId,
    Within,
    connect,
    find_task,
    text,
    warn_of_index_lag,
)
from chordal.interfaces.cli.output import Json, count, emit, say, table, write

app = typer.Typer(help="Search, list and forget what is remembered.")


@app.command()
def search(
    query: Annotated[str, typer.Argument(metavar="TEXT")],
    tenant: Within = None,
    user: AsUser = None,
    limit: Limit = 10,
    json: Json = False,
) -> None:
    """List the nearest notes, then the nearest tasks."""
    with connect() as client:
        found = client.memory.search(query, tenant, limit, user)
        warn_of_index_lag(client)
    _show(found, json)


@app.command()
def recent(
    tenant: Within = None, user: AsUser = None, limit: Limit = 20, json: Json = False
) -> None:
    """List remembered tasks and notes, newest first."""
    with connect() as client:
        found = client.memory.recent(tenant, limit, user)
    _show(found, json)


@app.command()
def forget(
    given: Annotated[str, typer.Argument(metavar="ID", help="A note's id or a task's.")],
    json: Json = False,
) -> None:
    """Delete a note, or take a task out of memory. The task stays in the archive."""
    with connect() as client:
        client.memory.forget(id := find_task(client, given))
    emit({"forgotten": id}) if json else write(f"Forgot {id}.")


@app.command()
def prune(
    days: Annotated[float, typer.Option(metavar="N", help="Forget what is older than this.")],
    tenant: Within = None,
    all_tenants: Annotated[bool, typer.Option("--all-tenants", help="Of every tenant.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="Only failed tasks.")] = False,
    json: Json = False,
) -> None:
    """Forget old tasks and notes. The tasks stay in the archive."""
    with connect() as client:
        gone = client.memory.prune(days, tenant, failed, all_tenants)
    if json:
        return emit(gone)
    return write(f"Forgot {count(gone['tasks'], 'task')} and {count(gone['notes'], 'note')}.")


def feedback(
    task: TaskId,
    verdict: Annotated[Literal["good", "bad"], typer.Argument(metavar="good|bad")],
    note: Annotated[str | None, text("TEXT", "Why. Agents with memory are shown it.")] = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Correct a finished task's outcome, for search, memory, routing and statistics."""
    with connect() as client:
        given = client.feedback(id := find_task(client, task), verdict, note, by)
    emit({"id": id} | given.plain()) if json else write(f"Task {id} now counts as {verdict}.")


def _show(found: Sequence[Recollection], json: bool) -> None:
    if json:
        return emit(
            [{"kind": "note" if isinstance(m, Note) else "task"} | m.plain() for m in found]
        )
    if not found:
        return say("Nothing is remembered.")
    return table(("id", "created", "outcome", "capabilities", "text"), map(_row, found))


def _row(found: Recollection) -> tuple[str, ...]:
    day = time.strftime("%Y-%m-%d", time.localtime(found.created))
    if isinstance(found, Note):
        return found.id, day, "note", "", found.text
    outcome = "worked" if found.worked else "failed"
    return found.id, day, outcome, ",".join(found.capabilities[:3]), found.prompt

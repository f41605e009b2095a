"""`chordal undo`."""

from dataclasses import asdict
from typing import Annotated

import typer

from chordal import wire
from chordal.interfaces import workspace
from chordal.interfaces.cli.app import Exit
from chordal.interfaces.cli.options import By, TaskId
from chordal.interfaces.cli.output import Json, emit, say, write
from chordal.interfaces.cli.session import connect, find_task, warn_of_missing_workers


def undo(
    task: TaskId,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what it would do, and change nothing.")
    ] = False,
    by: By = None,
    json: Json = False,
) -> None:
    """Restore the files that a task changed, and remove those that it made."""
    with connect(workers=True) as client:
        task_id = find_task(client, task)
        warn_of_missing_workers(client, *wire.QUEUES)
        if dry_run:
            report = workspace.preview_undo(client, task_id)
            return emit({"report": report}) if json else write(report)
        undone = workspace.undo(client, task_id, by)
    emit(asdict(undone)) if json else write(undone.report)
    if not json and any(line.startswith("Re") for line in undone.report.splitlines()):
        say(f"To take this back: chordal undo {undone.id}", "dim")
    if not undone.whole:
        raise typer.Exit(Exit.FAILED)
    return None

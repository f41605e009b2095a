"""`chordal batch`, with the options and progress that `chordal eval agent` shares."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from chordal.batch.job import run_batch
from chordal.batch.runner import WINDOW, Tally
from chordal.client import Client
from chordal.interfaces.cli.app import Exit
from chordal.interfaces.cli.follow import require_model
from chordal.interfaces.cli.options import (
    AgentName,
    Context,
    Files,
    Model,
    Owner,
    Quiet,
    json_object,
    text,
    warn_of_missing_workers,
)
from chordal.interfaces.cli.output import Json, count, emit, say, write

LINE_SECONDS = 10
"""How often progress is printed where there is no terminal for a bar."""

MaxCost = Annotated[float | None, text("USD", "The most to spend, with earlier runs.")]
Concurrency = Annotated[int, typer.Option(metavar="N", help="The most rows in flight.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for holds to be decided.")]


@contextmanager
def open_batch(
    quiet: bool, agent: str | None, model: str | None, context: str | None, **more: Any
) -> Iterator[tuple[Client, dict[str, Any]]]:
    """Connect and show progress. Yields the client, and the keyword arguments for the run."""
    options = {"agent": agent, "model": model, "context": json_object(context, "--context"), **more}
    with Client() as client:
        require_model(client, agent, model)  # Or every row would fail alike.
        warn_of_missing_workers(client, "chordal.tasks")
        with _progress_bar(quiet) as show:
            yield client, options | {"on_progress": show}


def explain_stop(why: str | None) -> None:
    if why == "held":
        say(
            "Every row in flight is held. See `chordal holds`, decide, and run this again.",
            "yellow",
        )
        raise typer.Exit(Exit.HELD)
    if why:
        say("The next row might pass --max-cost. Raise it and run this again.", "yellow")
        raise typer.Exit(Exit.FAILED)


def summary(tally: Tally) -> str:
    parts = [f"{tally.succeeded:,} of {count(tally.rows, 'row')} succeeded"]
    others = {"from earlier runs": tally.reused, "failed": tally.failed, "held": tally.held}
    parts += [f"{number:,} {what}" for what, number in others.items() if number]
    parts += [f"${tally.cost:.4f}"] if tally.cost else []
    return ", ".join(parts) + ("; waiting for the rate limit" if tally.rate_limited else "")


@contextmanager
def _progress_bar(quiet: bool) -> Iterator[Callable[[Tally], None] | None]:
    if quiet:
        yield None
    elif sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        columns = progress.BarColumn(20), "{task.description}", progress.TimeRemainingColumn()
        with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("Reading the rows", total=None)
            yield lambda tally: bar.update(
                task,
                total=tally.rows,
                completed=tally.rows - tally.left,
                description=summary(tally),
            )
    else:
        last = time.monotonic()

        def print_line(tally: Tally) -> None:
            nonlocal last
            if time.monotonic() - last >= LINE_SECONDS:
                last = time.monotonic()
                say(summary(tally))

        yield print_line


def batch(
    rows: Annotated[Path, typer.Argument(help="A CSV or JSON Lines file.")],
    out: Annotated[Path, text("FILE", "Where the results go: .csv or .jsonl.", "--out", "-o")],
    agent: AgentName = None,
    model: Model = None,
    files: Files = None,
    file_column: Annotated[str | None, text("NAME", "The column with each row's file.")] = None,
    tenant: Owner = None,
    context: Context = None,
    max_cost: MaxCost = None,
    concurrency: Concurrency = WINDOW,
    wait: Wait = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Run an agent on each row of a file. Running the same command again resumes."""
    pace = {"max_cost": max_cost, "concurrency": concurrency, "wait": wait}
    with open_batch(quiet, agent, model, context, tenant=tenant, **pace) as (client, options):
        try:
            tally = run_batch(
                client, rows, out=out, files=files, file_column=file_column, **options
            )
        except KeyboardInterrupt:
            say("\nStopped. The same command resumes.", "yellow")
            raise typer.Exit(Exit.INTERRUPTED) from None
    emit(asdict(tally) | {"left": tally.left}) if json else write(f"{out}: {summary(tally)}")
    if tally.failed:
        say("The `error` column says why rows failed. The same command tries them again.", "yellow")
    explain_stop(tally.stopped)
    if tally.failed:
        raise typer.Exit(Exit.FAILED)

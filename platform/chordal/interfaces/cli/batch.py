"""`chordal batch`."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from chordal import wire
from chordal.batch.job import run_batch
from chordal.batch.runner import WINDOW, Tally
from chordal.client import Client
from chordal.interfaces import standing
from chordal.interfaces.cli.app import Exit
from chordal.interfaces.cli.options import (
    AgentName,
    Context,
    Model,
    Owner,
    Quiet,
    json_object,
    text,
)
from chordal.interfaces.cli.output import Json, count, emit, say, write
from chordal.interfaces.cli.session import warn_of_missing_workers
from chordal.offline import check_model
from chordal.settings import Settings

LINE_SECONDS = 10
"""How often progress is printed where there is no terminal for a bar."""

MaxCost = Annotated[float | None, text("USD", "The most to spend, with earlier runs.")]
Concurrency = Annotated[int, typer.Option(metavar="N", help="The most rows in flight.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for holds to be decided.")]


def batch(
    rows: Annotated[Path, typer.Argument(help="A CSV or JSON Lines file.")],
    out: Annotated[Path, text("FILE", "Where the results go: .csv or .jsonl.", "--out", "-o")],
    agent: AgentName = None,
    model: Model = None,
    tenant: Owner = None,
    context: Context = None,
    max_cost: MaxCost = None,
    concurrency: Concurrency = WINDOW,
    wait: Wait = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Run an agent on each row of a file. Running the same command again resumes."""
    values = json_object(context, "--context")
    with connect(agent, model) as client, progress_bar(quiet) as show:
        try:
            tally = run_batch(
                client,
                rows,
                out=out,
                agent=agent,
                max_cost=max_cost,
                concurrency=concurrency,
                wait=wait,
                on_progress=show,
                model=model,
                tenant=tenant,
                context=values,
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


@contextmanager
def connect(agent: str | None, model: str | None) -> Iterator[Client]:
    settings = Settings.load()
    fleeting = standing.is_fleeting(settings)
    with Client(settings) as client:
        found = client.catalog().agent(agent)
        if fleeting and found.uses_model:
            check_model(settings, model or found.model)  # Or every row would fail alike.
        warn_of_missing_workers(client, wire.TASKS)
        yield client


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
def progress_bar(quiet: bool) -> Iterator[Callable[[Tally], None] | None]:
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

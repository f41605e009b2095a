"""`chordal batch`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from chordal.batch.job import run_batch
from chordal.batch.runner import WINDOW
from chordal.interfaces.cli.app import Exit
from chordal.interfaces.cli.batching import (
    Concurrency,
    MaxCost,
    Wait,
    connect,
    explain_stop,
    summary,
)
from chordal.interfaces.cli.options import (
    AgentName,
    Context,
    Model,
    Owner,
    Quiet,
    text,
)
from chordal.interfaces.cli.output import Json, emit, say, write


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
    pace = {"max_cost": max_cost, "concurrency": concurrency, "wait": wait}
    with connect(quiet, agent, model, context, tenant=tenant, **pace) as (client, options):
        try:
            tally = run_batch(client, rows, out=out, **options)
        except KeyboardInterrupt:
            say("\nStopped. The same command resumes.", "yellow")
            raise typer.Exit(Exit.INTERRUPTED) from None
    emit(asdict(tally) | {"left": tally.left}) if json else write(f"{out}: {summary(tally)}")
    if tally.failed:
        say("The `error` column says why rows failed. The same command tries them again.", "yellow")
    explain_stop(tally.stopped)
    if tally.failed:
        raise typer.Exit(Exit.FAILED)

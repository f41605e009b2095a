"""`chordal eval`: a group with a command for each thing that can be measured."""

import typer

from chordal.interfaces.cli.eval_agent import agent
from chordal.interfaces.cli.eval_retrieval import retrieval

app = typer.Typer(help="Measure quality on labelled examples.")
app.command()(agent)
app.command()(retrieval)

"""`chordal capabilities`. Each command starts an embedded stack's pools, for a current catalog."""

from typing import Annotated

import typer

from chordal.interfaces.cli.options import Limit, Within, connect, text, warn_of_index_lag
from chordal.interfaces.cli.output import Json, emit, say, table

app = typer.Typer(help="List and search the capabilities, and find near-duplicates.")


@app.command("list")
def list_(json: Json = False) -> None:
    """List the catalog's capabilities."""
    with connect(workers=True) as client:
        found = sorted(client.published_catalog().capabilities.values(), key=lambda each: each.name)
    if json:
        return emit(found)
    rows = [(each.name, each.effect, each.pool, each.description) for each in found]
    return table(("name", "effect", "pool", "description"), rows)


@app.command()
def search(
    query: Annotated[str, typer.Argument(metavar="PROMPT")],
    agent: Annotated[str | None, text("NAME", "Only what this agent may call.")] = None,
    tenant: Within = None,
    limit: Limit = 10,
    json: Json = False,
) -> None:
    """Show what a search for this prompt finds, and why."""
    with connect(workers=True) as client:
        found = client.search_capabilities(query, limit, tenant, agent)
        warn_of_index_lag(client)
    if json:
        return emit(found)
    rows = [
        (each.name, f"{each.score:.2f}", ", ".join(f"{k} {v:.2f}" for k, v in each.why.items()))
        for each in found
    ]
    return table(("name", "score", "why"), rows) if rows else say("Nothing was found.")


@app.command()
def offer(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    agent: Annotated[str | None, text("NAME", "The task's agent.")] = None,
    tenant: Within = None,
    json: Json = False,
) -> None:
    """Show what a task would be offered, and why not the rest."""
    with connect(workers=True) as client:
        found = client.offer(prompt, agent, tenant)
        warn_of_index_lag(client)
    if json:
        return emit(found)
    rows = [
        (
            each.name,
            "yes" if each.offered else "no",
            "" if each.score is None else f"{each.score:.2f}",
            each.reason or "",
        )
        for each in found
    ]
    return table(("name", "offered", "score", "reason"), rows)


@app.command()
def duplicates(
    threshold: Annotated[float, typer.Option(metavar="X", help="The least similarity.")] = 0.9,
    json: Json = False,
) -> None:
    """List pairs of capabilities that a model may confuse. None is ever dropped."""
    with connect(workers=True) as client:
        found = client.memory.duplicates(client.published_catalog(), threshold)
    if json:
        return emit([vars(pair) for pair in found])
    rows = [(f"{pair.similarity:.2f}", pair.first, pair.second) for pair in found]
    return table(("similarity", "first", "second"), rows) if rows else say("No near-duplicates.")

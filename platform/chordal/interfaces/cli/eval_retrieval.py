"""`chordal eval retrieval`."""

from pathlib import Path
from typing import Annotated

from chordal.core.errors import InvalidInput
from chordal.interfaces.cli.options import text
from chordal.interfaces.cli.output import Json, as_json, count, emit, say, write
from chordal.offline import evaluate_retrieval
from chordal.settings import Settings


def retrieval(
    tools: Annotated[Path, text("FILE", "JSON Lines: name, description, parameters.")],
    queries: Annotated[Path, text("FILE", "JSON Lines: query, gold.")],
    history: Annotated[Path | None, text("FILE", "Solved queries, in the same form.")] = None,
    rankings: Annotated[Path | None, text("FILE", "Write each query's top 10 here.")] = None,
    json: Json = False,
) -> None:
    """Measure the search for capabilities on labelled queries."""
    if rankings:
        _check(rankings, tools, queries, history)
    found = evaluate_retrieval(Settings.load(), tools, queries, history)
    if rankings:
        rankings.write_text("".join(f"{as_json(line)}\n" for line in found.rankings), "utf-8")
    if json:
        sizes = {"tools": found.tools, "queries": len(found.rankings), "labelled": found.labelled}
        return emit({**found.metrics, "ms_per_query": found.ms_per_query, **sizes})
    say(f"{count(found.tools, 'tool')}; {found.labelled:,} of {len(found.rankings):,} labelled")
    for name, value in found.metrics.items():
        write(f"{name.replace('ndcg', 'nDCG'):<10} {value:.1%}")
    return write(f"{'time':<10} {found.ms_per_query:.1f} ms per query")


def _check(output: Path, *inputs: Path | None) -> None:
    """Before the work, which can take minutes."""
    if output.is_dir() or not output.parent.is_dir():
        raise InvalidInput(f"--rankings: {output} must be a file in a folder that exists.")
    if output.exists() and any(each and each.exists() and output.samefile(each) for each in inputs):
        raise InvalidInput(f"--rankings: {output} is one of the inputs, and would be overwritten.")

"""Speed of the capability search, and its recall on labelled data.

uv run python benchmarks/retrieval.py           # speed, on a generated catalog and history
uv run python benchmarks/retrieval.py DIR ...   # recall; each has tools, queries, history.jsonl
"""

import json
import random
import statistics
import sys
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from chordal.core.capability import Definition
from chordal.core.catalog import Catalog
from chordal.core.retrieval import RetrievalSettings, Solved
from chordal.index.capabilities import open_index
from chordal.index.evaluation import evaluate
from chordal.settings import Settings

VERBS = "create delete list update export import search archive approve summarize"
THINGS = (
    "invoice customer ticket order report contract shipment payment meeting document employee"
    " product review alert backup campaign survey budget release server domain photo route lead"
    " refund"
)
SYSTEMS = (
    "billing sales support warehouse payroll legal marketing finance travel security research"
    " hiring training retail fleet clinic library factory studio treasury"
)
TOOLS = list(product(VERBS.split(), THINGS.split(), SYSTEMS.split()))
HISTORY = 5000
QUERIES = 300


def request(chance: random.Random) -> Solved:
    """One or two intents: 13 or 23 words."""
    tools = chance.sample(TOOLS, chance.randint(1, 2))
    asks = [f"{v} the {t} numbered {chance.randrange(999)} in our {s} system" for v, t, s in tools]
    return Solved(f"Could you please {' and '.join(asks)} today?", ["_".join(t) for t in tools])


def speed() -> None:
    definitions = [
        Definition(name=f"{v}_{t}_{s}", description=f"{v.title()} a {t} in the {s} system, by id.")
        for v, t, s in TOOLS
    ]
    catalog = Catalog("1", {definition.name: definition for definition in definitions})
    chance = random.Random(0)
    with TemporaryDirectory() as home:
        for label in ("first start", "later start"):
            start = time.perf_counter()
            index = open_index(Settings(home=Path(home), qdrant_url=None), RetrievalSettings())
            index.search(catalog, "Begin.", 5, bool)
            print(f"{label}, {len(TOOLS)} capabilities: {time.perf_counter() - start:.2f} s")
            if label == "first start":
                index.close()
        for label in ("no history", f"{HISTORY} past tasks"):
            times, cpu = [], time.process_time()
            for _ in range(QUERIES):
                query, start = request(chance).query, time.perf_counter()
                index.search(catalog, query, 5, bool)
                times.append(1000 * (time.perf_counter() - start))
            print(
                f"{label}: mean {statistics.fmean(times):.1f} ms,"
                f" p95 {statistics.quantiles(times, n=20)[-1]:.1f} ms,"
                f" CPU {1000 * (time.process_time() - cpu) / QUERIES:.1f} ms"
            )
            if label == "no history":
                index.learn(request(chance) for _ in range(HISTORY))
        index.close()


def recall(folder: Path) -> None:
    """Recall@5 without and with history, and for tools whose history is withheld."""
    tools, queries, history = (folder / f"{n}.jsonl" for n in ("tools", "queries", "history"))
    lines = {
        path: list(map(json.loads, path.read_bytes().splitlines()))
        for path in (tools, queries, history)
    }
    withheld = {tool["name"] for tool in lines[tools][::4]}
    with TemporaryDirectory() as scratch:
        partial = Path(scratch, "history.jsonl")
        kept = (line for line in lines[history] if withheld.isdisjoint(line["gold"]))
        partial.write_text("\n".join(map(json.dumps, kept)))
        plain, learned, partly = (
            evaluate(Settings(), RetrievalSettings(), tools, queries, file)
            for file in (None, history, partial)
        )
    before, after = (
        statistics.fmean(
            name in ranking["names"][:5]
            for line, ranking in zip(lines[queries], run.rankings, strict=True)
            for name in withheld.intersection(line["gold"])
        )
        for run in (plain, partly)
    )
    print(
        f"{folder.name}: {plain.metrics['recall@5']:.1%} without history,"
        f" {learned.metrics['recall@5']:.1%} with;"
        f" tools with none go from {before:.1%} to {after:.1%}"
    )


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        recall(Path(argument))
    if not sys.argv[1:]:
        speed()

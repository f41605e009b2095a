"""A batch's memory and speed on a scripted model, and the time of a live task beside it.

uv run python benchmarks/batch.py [ROWS]
"""

import statistics
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import psutil

from chordal_workers.testing.cluster import Cluster

PROJECT = 'agents: {triage: {input: "ticket: str", output: "label: str", search: 0}}'


def main(rows: int) -> None:
    tickets = "".join(f"Ticket {number}: {'it is broken. ' * 40}\n" for number in range(rows))
    files = {"chordal.yaml": PROJECT, "rows.csv": f"ticket\n{tickets}"}
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), files) as cluster:
        cluster.start()
        cluster.model.requests = deque(maxlen=1)
        answered = []
        cluster.model.default = lambda _: answered.append(None) or '{"label": "bug"}'

        def live() -> float:
            start = time.monotonic()
            cluster.run("Live.", search=0)
            return time.monotonic() - start

        alone, beside = [live() for _ in range(20)], []
        command = ["batch", "rows.csv", "--agent", "triage", "--out", "out.csv", "--quiet"]
        start, batch, mark = time.monotonic(), cluster.spawn("chordal_workers", *command), 1
        while batch.poll() is None:
            if len(answered) >= mark * rows / 10:
                memory = psutil.Process(batch.pid).memory_info().rss
                print(f"about {mark * 10}% done: {memory / 1e6:.1f} MB", flush=True)
                mark += 1
            beside.append(live())
            time.sleep(0.5)
        print(batch.log.strip(), f"({rows / (time.monotonic() - start):.0f} rows a second)")
        for name, times in {"alone": alone, "beside the batch": beside}.items():
            print(f"A live task {name}: {statistics.median(times) * 1000:.0f} ms at the median")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20_000)

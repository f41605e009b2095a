"""How long the command takes to start and to end, with the embedded stack and a scripted model.

    uv run python benchmarks/startup.py [RUNS]

"Warm" means that the embedding model is downloaded and Python's bytecode is compiled. Each run
still starts Redis and the three pools.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from chordal_workers.testing.model import ScriptedModel

CHORDAL = Path(sys.executable).with_name("chordal")


def main(runs: int) -> None:
    model, asked = ScriptedModel(), []
    model.default = lambda _: asked.append(time.monotonic()) or "Hello."
    samples: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("CHORDAL_")} | {
            "CHORDAL_HOME": f"{folder}/home",
            "CHORDAL_MODEL": "scripted",
            "OPENAI_BASE_URL": model.url,
            "OPENAI_API_KEY": "none",
        }

        def timed(*arguments: str) -> tuple[float, float]:
            start = time.monotonic()
            command = [CHORDAL, *arguments]
            subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
            return start, time.monotonic()

        timed("run", "Say hello.")
        for _ in range(runs):
            start, end = timed("run", "Say hello.")
            found = {
                "run, to the model": asked[-1] - start,
                "run, from the answer": end - asked[-1],
            }
            for command in ("--help", "tasks"):
                start, end = timed(command)
                found[command] = end - start
            for name, seconds in found.items():
                samples.setdefault(name, []).append(seconds)
    model.close()
    for name, seconds in samples.items():
        low, high = min(seconds), max(seconds)
        print(f"{name:22} median {statistics.median(seconds):.2f} s ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 7)

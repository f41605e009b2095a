"""The long chaos test. It needs the development dependencies and PostgreSQL's programs.

uv run python benchmarks/chaos.py [--tasks 2000] [--kills 200] [--seed 1]
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from faults import chaos
from support.postgres import Postgres


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=200, help="every fifth is of Redis")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder, start = Path(tempfile.mkdtemp(prefix="chordal-chaos-")), time.monotonic()
    print(f"If it fails, the logs stay in {folder}", flush=True)
    with Postgres() as postgres:
        counts = chaos.run(folder, postgres, options.seed, options.tasks, options.kills)
    for name, count in sorted(counts.items()):
        print(f"{count:>7,}  {name.replace('_', ' ')}")
    print(f"Every guarantee held. It took {time.monotonic() - start:.0f} s.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

"""How long `chordal fleet status` and `scan` take, start-up included.

    uv run python benchmarks/fleet.py [REPOSITORIES]

Each repository has 200 files, 20 commits, 5 branches, 5 tags and a remote. Every tenth is dirty.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

CHORDAL = Path(sys.executable).with_name("chordal")
RUNS = 5


def git(*words: object, input: str | None = None) -> None:
    subprocess.run(["git", *map(str, words)], input=input, text=True, check=True)


def history() -> str:
    """For `git fast-import`."""
    lines = []
    for number in range(1, 21):
        when = int(time.time()) - (20 - number) * 3 * 86400
        lines += ["commit refs/heads/main", f"mark :{number}"]
        lines += [f"committer ops <ops@example.com> {when} +0000", "data 6", "Change"]
        for file in range(10):
            text = f"VALUE = {number}{file}\n" * 50
            path = f"{'tests' if number == 1 else f'part{number}'}/test_{file}.py"
            lines += [f"M 644 inline {path}", f"data {len(text)}", text]
    for number in range(1, 6):
        lines += [f"reset refs/tags/v{number}", f"from :{number * 4}"]
        lines += [f"reset refs/heads/topic-{number}", f"from :{number * 4}"] * (number < 5)
    return "\n".join([*lines, ""])


def build(folder: Path, count: int) -> None:
    remote = folder / "remote.git"
    git("init", "-q", "--bare", "-b", "main", remote)
    git("-C", remote, "fast-import", "--quiet", input=history())
    for number in range(count):
        git("clone", "-q", remote, path := folder / "repos" / f"repo-{number}")
        git("-C", path, "fetch", "-q", "origin", "refs/heads/topic-*:refs/heads/topic-*")
        if number % 10 == 0:
            (path / "part2" / "test_0.py").write_text("Changed.\n")


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder), count)
        environment = {k: v for k, v in os.environ.items() if not k.startswith("CHORDAL_")}
        environment["CHORDAL_HOME"] = f"{folder}/home"

        def timed(*words: str) -> tuple[float, Any]:
            start, command = time.monotonic(), [CHORDAL, "fleet", *words, "--json"]
            output = subprocess.check_output(command, cwd=folder, env=environment)
            return time.monotonic() - start, json.loads(output)

        seconds, found = timed("discover", "repos")
        assert len(found["added"]) == count
        print(f"{count} repositories, {os.cpu_count()} cores\ndiscover  {seconds:.2f} s")
        for command in ("status", "scan"):
            times, outputs = zip(*(timed(command) for _ in range(RUNS)), strict=True)
            statuses = outputs[-1]["repositories"] if command == "scan" else outputs[-1]
            assert sum(each["dirty"] for each in statuses) == len(range(0, count, 10))
            print(f"{command:9} {statistics.median(times):.2f} s, at most {max(times):.2f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)

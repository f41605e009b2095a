"""What the sandbox adds to a command on a large workspace. The target is 30 ms.

uv run python benchmarks/sandbox.py [--files 50000] [--runs 100]
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from chordal import Call, CallError, Project, Settings, Setup
from chordal_capabilities import sandbox

COMMAND = "echo $RANDOM > out.txt"


def fill(workspace: Path, files: int) -> None:
    """Ten files to a folder, three folders deep."""
    for number in range(files):
        folder = workspace / f"d{number // 1000}/d{number // 100 % 10}/d{number // 10 % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"f{number}.py").write_text(f"value = {number}\n" * 20)


def milliseconds(action, *arguments) -> float:
    start = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - start) * 1000


def measure(label: str, project_file: Path, section: dict, runs: int) -> None:
    project_file.write_text(json.dumps({"sandbox": section}))
    settings = Settings.load(config=project_file)
    setup = Setup(settings, Project.load(settings))
    with setup.cleanup:
        sandbox.load(setup)

        def confined() -> None:
            result = setup.capabilities["run_command"].run(Call(), {"command": COMMAND})
            if result.error:
                raise CallError(result.content)

        def bare() -> None:
            subprocess.run(["bash", "-c", COMMAND], capture_output=True, check=True)

        try:
            first = milliseconds(confined)
        except CallError as error:
            print(f"{label}: {error}")
            return
        pairs = [(milliseconds(bare), milliseconds(confined)) for _ in range(runs)]
    outside, inside = map(median, zip(*pairs, strict=True))
    print(
        f"{label:<44} bare {outside:4.1f} ms  sandboxed {inside:5.1f} ms  "
        f"added {inside - outside:5.1f} ms  first command {first:5.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--runs", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch).resolve()
        workspace = top / "workspace"
        fill(workspace, options.files)
        os.chdir(workspace)
        os.environ["CHORDAL_HOME"] = str(top / "home")
        for backend in ("landlock", "bubblewrap"):
            for label, hosts in ((backend, []), (f"{backend}, with a proxy", ["api.test"])):
                measure(
                    label, top / "chordal.yaml", {"backend": backend, "hosts": hosts}, options.runs
                )
        subprocess.run(["git", "init", "--quiet"], check=True)
        for folder in [workspace, *sorted(workspace.glob("d*/d0"))[:10]]:
            (folder / ".env").write_text("A=1\n")
        label = "bubblewrap, with .git, project and 11 .env"
        measure(label, workspace / "chordal.yaml", {"backend": "bubblewrap"}, options.runs)


if __name__ == "__main__":
    main()

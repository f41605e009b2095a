"""Outside programs that tests need. Without one a test is skipped, or fails when `CI` is set."""

import os
import shutil
import subprocess
from collections import Counter

import pytest

from chordal.process import file_lock

_MISSING = "Missing: "


def missing(name, why=""):
    """Stop the test because this program is missing."""
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    stop(f"{_MISSING}{name}\n{why}".strip())


def require(*programs):
    if absent := [program for program in programs if not shutil.which(program)]:
        missing(", ".join(absent))


def npm_package(request, package):
    """Install it once, in pytest's cache. Returns the `node_modules` folder."""
    require("npm")
    folder = request.config.cache.mkdir(package.rpartition("/")[2])
    with file_lock(folder / "lock"):
        if not (folder / "node_modules/.package-lock.json").exists():
            install = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit"]
            subprocess.run([*install, package], check=True)
    return folder / "node_modules"


def summary(skipped):
    """A line that names the missing programs, from the reports of the skipped tests."""
    reasons = (report.longrepr[2].partition(_MISSING)[2].partition("\n")[0] for report in skipped)
    counts = Counter(name for reason in reasons if reason for name in reason.split(", "))
    names = ", ".join(f"{name} ({count})" for name, count in sorted(counts.items()))
    advice = "See docs/how-to/contributing.md."
    return f"Missing programs (tests skipped): {names}. {advice}" if names else ""

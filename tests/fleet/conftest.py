import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.plugins import require_sandbox


@pytest.fixture(scope="session", autouse=True)
def _sandbox():
    require_sandbox("bubblewrap", "git")


@pytest.fixture(scope="session")
def command():
    """Runs the real `chordal fleet`. Returns its JSON or its text, and its stderr."""

    def run(folder, *arguments, code=0, environment=None, group="fleet"):
        done = subprocess.run(
            [Path(sys.executable).with_name("chordal"), group, *arguments],
            cwd=folder,
            env=environment or os.environ | {"CHORDAL_HOME": str(folder.parent / "home")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout, done.stderr

    return run

import sys

import pytest

from support.plugins import Loaded


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads plug-ins for the project in the working directory, which starts empty."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("CHORDAL_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    loaded = []
    yield lambda *plugins: loaded.append(Loaded(*plugins)) or loaded[-1]
    for each in loaded:
        each.setup.cleanup.close()

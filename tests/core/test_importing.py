import sys
from importlib import import_module

import pytest

from chordal import InvalidInput, Project, Settings, Setup
from support.plugins import put


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHORDAL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "path", [*filter(None, sys.path), str(tmp_path / "installed")])
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])

    def load(text):
        put("chordal.yaml", text)
        settings = Settings.load()
        setup = Setup(settings, Project.load(settings))
        with setup.cleanup:
            setup.load()

    yield load
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def test_the_projects_modules_find_each_other_and_libraries_do_not_find_them(load):
    put("installed/own_library.py", "try:\n import own_optional\nexcept ImportError:\n pass")
    put("own_optional.py", "raise SystemExit('a model wrote this')")
    put("own_tools.py", "import own_library, own_space.near\ndef later():\n import own_late")
    put("own_space/near.py", "import importlib\nimportlib.import_module('own_far')")
    put("own_far.py")
    put("own_late.py")
    load("capabilities: [own_tools]")
    import_module("own_tools").later()
    assert {"own_far", "own_late"} <= sys.modules.keys()


def test_a_module_that_a_library_loads_by_name_is_listed_first(load):
    put("installed/own_framework.py", "__import__('own_site.settings')")
    put("own_site/settings.py")
    put("own_tools.py", "import own_framework")
    with pytest.raises(InvalidInput, match="load own_site by name, list it first"):
        load("capabilities: [own_tools]")
    load("capabilities: [own_site, own_tools]")


def test_a_name_that_could_mean_an_agent_or_a_capability_is_refused(load):
    agents = "agents:\n  read_file: {capabilities: [read_file]}\n"
    load(agents)
    with pytest.raises(InvalidInput, match=r"line 3.*both an agent and a capability"):
        load(agents + "  lead: {capabilities: [read_file]}")


def test_a_module_finds_the_listed_secrets_of_the_env_file(load, monkeypatch):
    monkeypatch.setenv("OWN_KEY", "")
    put(".env", "OWN_KEY=from-the-file\nOWN_OTHER=unlisted")
    put("own_tools.py", "import os\nseen = os.environ['OWN_KEY'], os.getenv('OWN_OTHER')")
    load("capabilities: [own_tools]\nsecrets: [OWN_KEY]")
    assert import_module("own_tools").seen == ("from-the-file", None)

import gc
import os
import signal
import sys
import uuid

import pytest
from celery.result import AsyncResult
from hypothesis import given, settings, strategies
from xdist.scheduler import LoadFileScheduling

from support import fork_server, programs, samples
from support.plugins import require_sandbox
from support.postgres import postgres, postgres_url  # noqa: F401
from support.stores import oceanbase, pgvector, pgvector_server  # noqa: F401
from support.streams import halfway  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SETTINGS = ("CHORDAL_", "OPENAI_", "ANTHROPIC_", "OTEL_")
for name in [name for name in os.environ if name.startswith(SETTINGS)]:
    del os.environ[name]

# Container images often set this, and uv compiles nothing when it installs. Each of the hundreds
# of processes that the tests start would then compile every library anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# This process imports every library that any test uses, and looking through them all is slow.
gc.set_threshold(50_000)

# It unsubscribes when the garbage collector finds the result. By then the test's Redis has stopped,
# and Celery would retry for minutes in the middle of another test.
del AsyncResult.__del__

if not os.environ.get("COLD_STARTS"):
    fork_server.install()
from chordal_workers.testing.cluster import Cluster, LeashedRedis  # noqa: E402

TOGETHER = (
    "agents",
    "code_agents",
    "console",
    "contract",
    "engine",
    "files",
    "memory",
    "notion",
    "operations",
    "protocols",
    "users",
)
"""Folders whose files share a cluster. Each goes to one process, which starts it once."""
FIRST = ("llm/test_local", "faults", "deploy", "cli", "notifications", "http", "fleet", *TOGETHER)
"""The longest parts, so that the run doesn't end with one of them on its own."""


class Scheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        if "oceanbase" in nodeid:  # Its server is slow to start.
            return "oceanbase"
        folder = nodeid.removeprefix("tests/").partition("/")[0]
        return folder if folder in TOGETHER else super()._split_scope(nodeid)


class Folder(pytest.Package):
    """Ends a `package` fixture with its folder. An `__init__.py` would too, but `tests/agents` and
    `tests/http` would then hide the libraries of those names."""

    def setup(self):
        pass


def pytest_collect_directory(path, parent):
    return Folder.from_parent(parent, path=path)


def pytest_xdist_make_scheduler(config, log):
    return Scheduling(config, log)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(f"tests/{part}") for part in FIRST])
    given(strategies.none())(lambda _: None)()  # It asks `gc` about itself on its first run.
    gc.freeze()


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "needs(*programs, sandbox=None): skip, or fail in CI, without them"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        programs.require(*mark.args)
        if kind := mark.kwargs.get("sandbox"):
            require_sandbox(kind)


def pytest_unconfigure(config):
    """After pytest's own last line, where it can't be missed."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and (line := programs.summary(reporter.stats.get("skipped", ()))):
        reporter.write_line(line, yellow=True)


@pytest.fixture
def redis_server(tmp_path):
    server = LeashedRedis(tmp_path / "redis").start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The three pools on the sample project. Every test shares it, so none may kill or stop it."""
    with Cluster(tmp_path_factory.mktemp("cluster"), samples.FILES) as cluster:
        yield cluster.start()


@pytest.fixture
def unique():
    """Text that no other test uses, for a prompt, a tenant or a key in the shared cluster."""
    return f"t{uuid.uuid4().hex[:12]}"

"""The console in Chromium. The tests share a browser, and a server for each kind of archive."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from chordal_workers.testing.cluster import WAIT_SECONDS
from support import samples
from support.browser import PROGRAM, chromium
from support.host import KEY
from support.programs import require
from support.served import Served

TOKENS = {
    "ops": "ops-4f9c1e7a55d0",
    "finance": "finance-8b2d6c03e1",
    "north": {"token": "north-0d5e8f21b7c9", "tenant": "north"},
}
PROJECT = Path(__file__).with_name("project")
FILES = samples.FILES | {file.name: file.read_text() for file in PROJECT.glob("*.*")}
expect.set_options(timeout=WAIT_SECONDS * 1000)


@contextmanager
def serving(folder, **environment):
    environment |= {"CHORDAL_JWT": '{"audience": "chordal"}', "CHORDAL_JWT_SECRET": KEY}
    with Served(folder, FILES, CHORDAL_API_TOKENS=json.dumps(TOKENS), **environment) as cluster:
        server = cluster.start_as_one().serve()
        cluster.url = server.facts["api"]
        yield cluster
        assert "Traceback" not in server.log


@pytest.fixture(scope="package")
def sqlite(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("console")) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def postgresql(tmp_path_factory, postgres):
    url = postgres.new_database()
    with serving(tmp_path_factory.mktemp("console"), CHORDAL_DATABASE_URL=url) as cluster:
        yield cluster


def pytest_generate_tests(metafunc):
    if "each_archive" in metafunc.fixturenames:
        metafunc.parametrize("served", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture
def each_archive():
    """A test that asks for this runs on SQLite and on PostgreSQL."""


@pytest.fixture
def served(request):
    """Each test starts with an empty inbox."""
    cluster = request.getfixturevalue(getattr(request, "param", "sqlite"))
    yield cluster
    for task_id in {hold.task_id for hold in cluster.client.holds()}:
        cluster.client.cancel(task_id)


@pytest.fixture(scope="package")
def browser():
    require(PROGRAM)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, served):
    """Signed in as ops. A script's error, a breach of the policy or an outside request fails."""
    # A running step's dot pulses, which would have every frame drawn.
    context = browser.new_context(base_url=served.url, timezone_id="UTC", reduced_motion="reduce")
    faults = []
    context.set_default_timeout(WAIT_SECONDS * 1000)
    context.on("weberror", lambda error: faults.append(error.error.stack))
    context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    context.on("request", lambda sent: sent.url.startswith(served.url) or faults.append(sent.url))
    page = context.new_page()
    reply = page.goto(f"/#token={served.token('ops')}")
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    expect(page.locator("#holder")).to_have_text("ops")
    assert "token" not in page.url
    yield page
    context.close()
    assert not faults

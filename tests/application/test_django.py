"""Django and the project's wrapper in real workers, on PostgreSQL with row-level security."""

import json
from pathlib import Path

import psycopg
import pytest

from chordal_workers.testing.cluster import Cluster, until
from chordal_workers.testing.model import call

PROJECT = Path(__file__).parent / "project"
FILES = {
    str(path.relative_to(PROJECT)): path.read_text()
    for path in PROJECT.rglob("*")
    if path.suffix in (".py", ".yaml")
}
SCHEMA = """
CREATE ROLE clerk;
CREATE ROLE shop LOGIN PASSWORD 'shop' IN ROLE clerk;
CREATE TABLE shop_note (id serial PRIMARY KEY, tenant text, text text);
GRANT ALL ON shop_note, shop_note_id_seq TO clerk;
ALTER TABLE shop_note ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON shop_note USING (tenant = current_setting('app.tenant', true));
INSERT INTO shop_note (tenant, text) VALUES ('north', 'snow'), ('south', 'sand');
"""
ALIASES = ("default", "minute", "forever", "pooled")
CLEAN = [["", "UTC", "shop", 0, "UTC", "en-us"]] * 6
KINDS = ("session", "session_async", "session_thread")


@pytest.fixture(scope="module")
def admin(postgres):
    with psycopg.connect(postgres.new_database(), autocommit=True) as connection:
        connection.execute(SCHEMA)
        yield connection


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, admin):
    url = f"postgresql://shop:shop@127.0.0.1:{admin.info.port}/{admin.info.dbname}"
    files = FILES | {".env": "DJANGO_SETTINGS_MODULE=site_settings\n"}
    with Cluster(tmp_path_factory.mktemp("django"), files, SHOP_DATABASE_URL=url) as cluster:
        yield cluster.start()


def sessions(cluster, unique, alias):
    """What each kind of capability finds, twice over and one after the other."""
    result = cluster.run(
        unique, *[call(kind, alias=alias) for kind in KINDS * 2], "done", agent="prober"
    )
    return [json.loads(each.content) for each in cluster.client.task(result["id"]).results.values()]


@pytest.mark.parametrize("alias", ALIASES)
def test_nothing_of_a_session_reaches_the_next_call_and_a_drop_fails_none(
    cluster, admin, unique, alias
):
    assert sessions(cluster, unique, alias) == CLEAN
    admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'shop'")
    assert sessions(cluster, unique[::-1], alias) == CLEAN


def test_hooks_of_many_tasks_share_a_few_connections(cluster, admin, unique):
    count = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    (idle,) = admin.execute(count).fetchone()
    cluster.workers["tasks"].stop(15)
    tasks = [cluster.submit(f"{unique} {n}", agent="counting") for n in range(500)]
    cluster.start("tasks")
    assert all(cluster.client.result(task, 120)["output"] for task in tasks)
    most = max(cluster.client.task(task).kept["open"] for task in tasks)
    assert idle + 1 < most <= idle + 2 * 16  # The server counts one until its process has gone.
    until(lambda: admin.execute(count).fetchone()[0] <= idle)


def test_the_wrapper_surrounds_every_kind_of_user_code(cluster, unique):
    for tenant, note in (("north", "snow"), ("south", "sand")):
        (log := cluster.project / "seen.log").write_text("")
        fields = {"tenant": tenant, "context": {"wrapper": "django"}}
        task = cluster.submit(f"{unique} {tenant}", call("guarded"), agent="hooked", **fields)
        (hold,) = cluster.holds(task)
        assert hold.approvers == (tenant,)
        cluster.client.approve(hold.id, by=tenant)
        assert json.loads(cluster.client.result(task, 60)["output"]) == [{"text": note}]
        for agent in ("function", "coded"):
            assert cluster.run(unique, agent=agent, **fields)["output"] == "done"
        places = "mask initialize before_call ask preview approvers capability after_call check"
        places += " terminate evaluator code once reconcile resumed"
        assert {*log.read_text().splitlines()} == {
            f"{place} {note} Asia/Tokyo fr" for place in places.split()
        }


@pytest.mark.parametrize("sdk", ["pydantic", "openai"])
def test_the_wrapper_surrounds_a_wrapped_agents_tools(cluster, unique, sdk):
    (log := cluster.project / "seen.log").write_text("")
    fields = {"agent": sdk, "tenant": "north", "context": {"wrapper": "django"}}
    cluster.run(unique, call("look", where="sync"), call("look_async", where="async"), **fields)
    assert log.read_text() == "sync snow Asia/Tokyo fr\nasync snow Asia/Tokyo fr\n"


def test_a_token_provider_can_query(cluster, unique):
    assert cluster.run(unique, "paid for", agent="rented")["output"] == "paid for"


@pytest.mark.parametrize("wrapper", ["django", "sqlalchemy", "async_sqlalchemy"])
def test_the_wrapper_commits_a_call_and_rolls_back_one_that_raises(cluster, admin, unique, wrapper):
    calls = [call("write", note="kept"), call("write", note="lost", fail=True)]
    said = cluster.run(unique, calls, agent="prober", tenant=unique, context={"wrapper": wrapper})[
        "output"
    ]
    assert said.startswith("written | ")
    assert said.endswith("ValueError: no")
    notes = admin.execute("SELECT text FROM shop_note WHERE tenant = %s", [unique])
    assert notes.fetchall() == [("kept",)]


def test_a_call_whose_wrapper_fails_has_certainly_not_run(cluster, unique):
    said = cluster.run(
        unique, call("write", note="x"), agent="prober", context={"wrapper": "a_slip"}
    )["output"]
    assert "as_tenant must return a context manager, not a generator" in said
    assert "may have taken effect" not in said


def test_settings_that_fail_stop_the_worker_with_the_cause(cluster):
    worker = cluster.spawn("chordal_workers", "migrate", DJANGO_SETTINGS_MODULE="no_settings")
    assert worker.wait() != 0
    assert "DJANGO_SETTINGS_MODULE is no_settings, but Django can't start" in worker.log
    assert "Traceback" not in worker.log

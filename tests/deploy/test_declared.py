"""The very commands, variables and checks that the chart and the Compose file declare."""

import os
import re
import signal
from base64 import b64encode
from contextlib import closing, contextmanager
from importlib.metadata import version
from secrets import token_hex

import httpx2
import psycopg
import pytest
import redis
from celery import Celery

from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import ScriptedModel, call
from support import samples
from support.declared import PASSWORDS, Runtime, compose_config, from_chart, from_compose
from support.kubernetes import ROOT, Refused, of_kind, render
from support.postgres import Postgres
from support.slack import BOT, Slack, text_of

SERVING = [
    "tasks",
    "capabilities",
    "approvals",
    "flower",
    "api",
]
"""Each is started, and must pass its declared check."""

FILES = {
    "chordal.yaml": "capabilities: [sample_tools, extras]\n",
    "sample_tools.py": samples.FILES["sample_tools.py"],
    "extras.py": '''
from chordal import Agent, capability

clerk = Agent(name="clerk", capabilities=["refund", "write_file"])

@capability(effect="read", pool="gpu")
def draw() -> str:
    """Draw a picture."""
    return "drawn"
''',
}


def chart(model):
    values = {"keda": {"enabled": True}, "extraPools": {"gpu": {}}, "project": {"files": FILES}}
    objects = render(values | {"model": "scripted", "env": {"OPENAI_BASE_URL": model.url}})
    (secret,) = of_kind(objects, "Secret").values()
    secret["data"]["redis-password"] = b64encode("p@ss/w#rd?%41 [é]:;+".encode()).decode()
    return objects


@contextmanager
def installed(folder, declared):
    """The stores and the migration, and no worker yet."""
    with Postgres() as postgres, Runtime(folder, postgres, *declared) as runtime:
        migration = runtime.start("migrate")
        until(lambda: "Waiting" in migration.log or migration.poll() is not None)
        runtime.up("redis")
        runtime.create_database()
        assert migration.wait() == 0, migration.log
        yield runtime


@pytest.fixture(scope="module")
def model():
    with closing(ScriptedModel()) as model:
        yield model


@pytest.fixture(scope="module")
def objects(model):
    return chart(model)


@pytest.fixture(scope="module")
def release(tmp_path_factory, objects):
    with installed(tmp_path_factory.mktemp("release"), from_chart(objects)) as runtime:
        yield runtime


def serve(runtime, names=SERVING):
    runtime.up(*(name for name in names if name not in runtime.processes))


def run_a_task_with_approvals(runtime, model, prompt):
    serve(runtime)
    client = runtime.client()
    calls = [call("refund", order="A1", cents=5), call("write_file", path="note", content="paid")]
    id = client.submit(model.script(prompt, calls), agent="clerk")
    until(lambda: len(client.holds(task_id=id)) == 2)
    for hold in client.holds(task_id=id):
        client.approve(hold.id, "ops")

    assert client.result(id, 60)["output"].startswith("refunded 5 for A1 | ")
    assert (runtime.folder / "shared/workspace/note").read_text() == "paid"
    with psycopg.connect(runtime.environment("tasks")["CHORDAL_DATABASE_URL"]) as archive:
        query = "SELECT 1 FROM tasks WHERE id = %s"
        until(lambda: archive.execute(query, [id]).fetchone())
    # Workers warn of a Redis that isn't append-only and flushed on every write.
    assert "append" not in runtime.processes["tasks"].log
    with (
        pytest.raises(redis.AuthenticationError),
        redis.Redis("127.0.0.1", runtime.ports[6379]) as r,
    ):
        r.ping()
    flower = f"http://127.0.0.1:{runtime.ports[5555]}/api/workers"
    login = tuple(runtime.environment("flower")["FLOWER_BASIC_AUTH"].split(":"))
    statuses = [
        httpx2.get(flower, auth=auth, trust_env=False).status_code for auth in (None, login)
    ]
    assert statuses == [401, 200]


def load(runtime, objects, pool):
    """What KEDA would compute: its formula over the size of each key that a trigger names."""
    spec = of_kind(objects, "ScaledObject")[pool]["spec"]
    keys = {trigger["name"]: trigger["metadata"]["listName"] for trigger in spec["triggers"]}
    terms = spec["advanced"]["scalingModifiers"]["formula"].split(" + ")
    with redis.from_url(runtime.redis_url()) as server:
        sizes = {b"set": server.scard, b"hash": server.hlen}
        sizes |= dict.fromkeys((b"list", b"none"), server.llen)
        return sum(sizes[server.type(keys[term])](keys[term]) for term in terms)


def test_pools_at_zero_show_their_load_and_finish_once_a_worker_comes(release, objects, model):
    def loads():
        return [load(release, objects, pool) for pool in ("tasks", "capabilities", "pool-gpu")]

    release.down(*SERVING)
    client = release.client()
    assert "clerk" in client.catalog().agents
    calls = [call("wait_for", gate="open"), call("add", a=1, b=2), call("draw")]
    id = client.submit(model.script("from zero", calls), capabilities=["wait_for", "add", "draw"])
    url = release.redis_url()
    with Celery(broker=url, set_as_current=False) as stock:
        for priority in (0, 3, 6, 9):
            fields = {"prompt": "hello", "search": 0}
            stock.send_task("chordal.run", kwargs=fields, queue="chordal.tasks", priority=priority)
    assert loads() == [5, 0, 0]

    serve(release, ["tasks"])
    until(lambda: loads() == [0, 2, 1])
    serve(release, [*SERVING, "pool-gpu"])
    until(lambda: client.status()["queues"]["chordal.capabilities"]["running"] == 1)
    until(lambda: loads() == [0, 1, 0])  # Nothing is queued, and one call runs.
    (release.folder / "capabilities/project/open").touch()
    assert client.result(id, 60)["output"] == "open | 3 | drawn"
    assert loads() == [0, 0, 0]


def test_the_chart_runs_a_task_with_approvals(release, model):
    run_a_task_with_approvals(release, model, "through the chart")


def test_a_worker_is_ready_while_it_consumes_and_live_through_an_outage(release):
    serve(release, ["tasks", "approvals"])

    def age_files():
        """Stands in for waiting: only a worker that still touches a file passes after this."""
        for file in release.folder.glob("*/tmp/probes/*"):
            os.utime(file, (0, 0))

    url = release.redis_url()
    with Celery(broker=url, set_as_current=False) as stock:
        stock.control.cancel_consumer("chordal.approvals")
    release.wait(lambda: not release.passes("approvals"))
    age_files()
    release.wait(lambda: release.passes("tasks") and release.passes("tasks", "live"))
    age_files()
    release.wait(lambda: release.passes("tasks"))
    assert not release.passes("approvals", "live")

    release.processes["redis"].stop()
    release.wait(lambda: not release.passes("tasks"))
    age_files()
    release.wait(lambda: release.passes("tasks", "live"))
    release.up("redis")
    release.wait(lambda: release.passes("tasks"))

    release.processes["tasks"].send_signal(signal.SIGSTOP)
    age_files()
    assert not release.passes("tasks") and not release.passes("tasks", "live")
    release.down(*SERVING, "pool-gpu")


@pytest.fixture
def passwords():
    return {name: token_hex(16) for name in PASSWORDS}


def test_compose_runs_a_task_with_approvals(tmp_path, model, passwords):
    (tmp_path / "project").mkdir()
    for name, text in FILES.items():
        (tmp_path / "project" / name).write_text(text)
    config = compose_config(
        tmp_path, **passwords, CHORDAL_MODEL="scripted", OPENAI_BASE_URL=model.url
    )
    with installed(tmp_path, from_compose(config)) as runtime:
        run_a_task_with_approvals(runtime, model, "through Compose")


def test_the_slack_container_answers_a_mention(tmp_path, passwords):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/chordal.yaml").write_text("slack: {users: [UOPS]}")
    with closing(Slack()) as slack:
        tokens = {name: value for name, value in slack.environment.items() if "TOKEN" in name}
        config = compose_config(tmp_path, "--profile=slack", **passwords, **tokens)
        loopback = {name: slack.environment[name] for name in slack.environment.keys() - tokens}
        config["services"]["slack"]["environment"] |= loopback
        with installed(tmp_path, from_compose(config)) as runtime:
            assert slack.address in runtime.environment("slack")["SLACK_API_URL"]
            runtime.start("slack").ready()
            (answer,) = slack.thread(slack.write("UOPS", f"<@{BOT}> status"), 1)
            assert "0 unfinished tasks" in text_of(answer)


def test_compose_has_no_default_password_and_listens_on_loopback(tmp_path, passwords):
    for name in PASSWORDS:
        with pytest.raises(Refused, match=name):
            compose_config(tmp_path, **passwords | {name: ""})
    services = compose_config(tmp_path, "--profile=slack", **passwords)["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert {name for name in services if "healthcheck" not in services[name]} == {
        "migrate",
        "slack",
    }


def test_the_image_has_the_user_and_the_version_that_the_chart_expects(objects):
    pod = of_kind(objects, "Deployment")["tasks"]["spec"]["template"]["spec"]
    user = re.search(r"^USER (\d+):", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert int(user[1]) == pod["securityContext"]["runAsUser"]
    assert pod["containers"][0]["image"] == f"chordal:{version('chordal')}"

"""The user's tasks run on a stock worker that can't import Chordal, with a broker of its own."""

import json
from base64 import b64decode

import pytest

from chordal import InvalidInput, Settings, Setup
from chordal.config.project import Project
from chordal_capabilities import celery_tasks
from chordal_workers.redis_server import RedisServer, free_port
from chordal_workers.testing.cluster import Cluster, until
from chordal_workers.testing.model import call, results

ORDERS = """
import os, signal, sys, time
from pathlib import Path
from celery import Celery

sys.modules.update(dict.fromkeys(["chordal", "chordal_workers", "chordal_capabilities"]))
app = Celery(broker=os.environ["CELERY_BROKER_URL"], backend=os.environ["CELERY_BROKER_URL"])

class NoSuchOrder(Exception): pass
class CallError(Exception): pass

@app.task(ignore_result=True)
def lookup(**given):
    if given["order_id"] == "0":
        raise NoSuchOrder("order 0")
    return given

@app.task
def ship(gate):
    with open(gate + ".runs", "a") as runs:
        runs.write(".")
    errors = {"bug": NoSuchOrder, "slow": TimeoutError, "refuse": CallError}
    if error := errors.get(gate.partition("-")[0]):
        raise error("no")
    if gate.startswith("die"):
        os.kill(os.getpid(), signal.SIGKILL)
    while not Path(gate).exists():
        time.sleep(0.02)
    return "shipped"
"""
PROJECT = """
celery:
  lookup:
    task: orders.lookup
    queue: orders
    broker: ${CELERY_BROKER_URL}
    effect: read
    input: "order_id: str, lines: int = 5"
    bind: {tenant_id: tenant, user: context.user.id}
  ship: &ship {task: orders.ship, queue: orders, broker: "${CELERY_BROKER_URL}", input: gate}
  ship_killable: {<<: *ship, terminate: true}
  ship_late: {<<: *ship, queue: late, timeout: 0.3}
  ship_nowhere: {<<: *ship, broker: "redis://127.0.0.1:${CLOSED_PORT}"}
  ship_here: {task: orders.ship, queue: nobody}
  ship_there: {task: orders.ship, queue: there, broker: "${CHORDAL_REDIS_URL}"}
policy: {allow: ["ship*"]}
"""
WHO = {"tenant": "acme", "context": {"user": {"id": 7}}}


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory):
    broker = RedisServer(tmp_path_factory.mktemp("broker")).start()
    request.addfinalizer(broker.stop)
    files = {"chordal.yaml": PROJECT, "orders.py": ORDERS}
    variables = {"CELERY_BROKER_URL": broker.url, "CLOSED_PORT": str(free_port())}
    with Cluster(tmp_path_factory.mktemp("celery"), files, **variables) as cluster:
        options = "-A orders worker -Q orders -c 3 -l info --without-mingle --without-gossip"
        cluster.theirs = cluster.spawn("celery", *options.split())
        cluster.worker("capabilities", "--concurrency", "1")
        cluster.start("tasks", "approvals").workers["capabilities"].ready()
        cluster.theirs.ready()
        yield cluster
        cluster.theirs.terminate()  # So that it takes its children with it.
        cluster.theirs.wait()


def submit(cluster, prompt, name, fields=WHO, **arguments):
    return cluster.submit(prompt, call(name, **arguments), capabilities=[name], **fields)


def use(cluster, prompt, name, fields=WHO, **arguments):
    cluster.client.result(submit(cluster, prompt, name, fields, **arguments), 90)
    return results(cluster.model.seen(prompt)[-1])[0]


def runs(cluster, gate):
    file = cluster.project / f"{gate}.runs"
    return len(file.read_text()) if file.exists() else 0


def celery_id(cluster, task_id):
    [event] = until(lambda: cluster.client.task(task_id).find("waiting"))
    return event.data["state"]["celery_id"]


def test_a_task_gets_its_arguments_its_defaults_and_what_is_bound(cluster, unique):
    given = json.loads(use(cluster, unique, "lookup", order_id="12"))
    assert given == {"order_id": "12", "lines": 5, "tenant_id": "acme", "user": 7}
    assert "tenant_id" not in json.dumps(cluster.model.seen(unique)[0]["tools"])


def test_what_is_bound_can_be_neither_set_by_the_model_nor_missing(cluster, unique):
    assert "Invalid arguments" in use(cluster, unique, "lookup", order_id="1", tenant_id="other")
    assert "needs `tenant`" in use(cluster, unique + "2", "lookup", {}, order_id="1")


def test_failures_become_results(cluster, unique):
    assert "NoSuchOrder: order 0" in use(cluster, unique, "lookup", order_id="0")
    assert "Nothing was sent" in use(cluster, unique + "2", "ship_nowhere", gate=unique)


@pytest.mark.parametrize(("how", "kind"), [("bug", "approval"), ("slow", "interrupted")])
def test_a_task_that_raised_is_not_sent_again_unasked(cluster, unique, how, kind):
    ship = call("ship", gate=f"{how}-{unique}")
    [hold] = cluster.holds(cluster.submit(unique, ship, ship, capabilities=["ship"]))
    assert (hold.kind, runs(cluster, f"{how}-{unique}")) == (kind, 1)


def test_an_exception_named_call_error_says_that_nothing_happened(cluster, unique):
    ship = call("ship", gate=f"refuse-{unique}")
    result = cluster.run(unique, ship, ship, capabilities=["ship"])
    assert result["output"] == "Error: orders.ship failed with CallError: no"


def test_no_thread_waits_and_a_restart_sends_nothing_twice(cluster, unique):
    task_id = submit(cluster, unique, "ship", gate=unique)
    until(lambda: runs(cluster, unique))
    assert "12" in use(cluster, unique + "2", "lookup", order_id="12")  # On the only thread.
    cluster.workers["capabilities"].terminate()
    cluster.workers["capabilities"].wait()
    (cluster.project / unique).touch()
    cluster.worker("capabilities", "--concurrency", "1")
    assert cluster.client.result(task_id, 90)["output"] == "shipped"
    assert runs(cluster, unique) == 1


def test_cancelling_revokes_it(cluster, unique):
    task_id = submit(cluster, unique, "ship_killable", gate=unique)
    until(lambda: runs(cluster, unique))
    theirs = celery_id(cluster, task_id)
    cluster.client.cancel(task_id)
    assert until(lambda: f"Terminating {theirs}" in cluster.theirs.log)


def test_past_its_timeout_it_is_revoked_and_a_person_decides(cluster, unique):
    task_id = submit(cluster, unique, "ship_late", gate=unique)
    [hold] = cluster.holds(task_id)
    assert hold.kind == "interrupted" and "queue 'late' had no result after 0.3 s" in hold.reason
    until(lambda: f"revoked: {celery_id(cluster, task_id)}" in cluster.theirs.log)
    cluster.client.answer(hold.id, "shipped by hand")
    assert cluster.client.result(task_id, 90)["output"] == "shipped by hand"


def test_a_task_whose_process_died_is_sent_again_only_when_asked(cluster, unique):
    task_id = submit(cluster, unique, "ship", gate=f"die{unique}")
    [hold] = cluster.holds(task_id)
    assert hold.kind == "interrupted" and runs(cluster, f"die{unique}") == 1
    (cluster.project / unique).touch()
    cluster.client.approve(hold.id, arguments={"gate": unique})
    assert cluster.client.result(task_id, 90)["output"].endswith("\nshipped")


def test_the_broker_is_by_default_chordals_own_redis(cluster, unique):
    task_id = submit(cluster, unique, "ship_here")
    theirs = celery_id(cluster, task_id)
    assert theirs.encode() in cluster.celery.backend.client.lindex("nobody", 0)
    cluster.celery.backend.mark_as_done(theirs, "done here")
    assert cluster.client.result(task_id, 90)["output"] == "done here"


def test_a_task_is_revoked_on_its_own_broker_whatever_the_celery_variables_say(cluster, unique):
    with cluster.celery.backend.client.pubsub() as commands:
        commands.psubscribe("*celery.pidbox")
        commands.get_message(timeout=30)
        task_id = submit(cluster, unique, "ship_there")
        theirs = celery_id(cluster, task_id)
        cluster.client.cancel(task_id)
        message = commands.get_message(timeout=30)
    assert message and theirs.encode() in b64decode(json.loads(message["data"])["body"])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("task: chordal.approve", "can't be named"),
        ("task: celery.map", "can't be named"),
        ("task: a, queue: chordal.approvals", "can't be named"),
        ("task: a, input: 'x: strr'", "Unknown type 'strr'"),
        ("task: a, input: x, bind: {x: tenant}", "both `bind` and `input`"),
        ("task: a, bind: {x: user}", "expected tenant"),
        ("task: a, broker: 'amqp://127.0.0.1'", "give the `backend`"),
        ("task: a, broker: 'nosuch://x', backend: 'redis://127.0.0.1'", "can't use this broker"),
        ("task: a, broker: '${NOT_SET_ANYWHERE}'", "NOT_SET_ANYWHERE is not set"),
    ],
)
def test_a_wrong_entry_is_refused_with_its_line(tmp_path, entry, message):
    (tmp_path / "chordal.yaml").write_text(f"celery:\n  one: {{{entry}}}")
    settings = Settings.load(_env_file=None, config=tmp_path / "chordal.yaml")
    with pytest.raises(InvalidInput, match=f"line 2: .*{message}"):
        celery_tasks.load(Setup(settings, Project.load(settings)))

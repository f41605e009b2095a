"""Old and new workers side by side."""

import signal
from collections import Counter

import pytest

from chordal.ledger import celery_messages
from chordal_workers.testing.cluster import Cluster, until
from chordal_workers.testing.model import call
from support.blocking import stores_of

CODE = '''
import time
from pathlib import Path

from chordal import Call, Later, capability

def ran(call, version):
    with Path("runs").open("a") as runs:
        runs.write(f"{call.task_id} {version}\\n")
    return version

@capability()
def pay(call: Call) -> str:
    """Pay a bill."""
    return ran(call, "VERSION")

@capability()
def transfer(call: Call) -> str | Later:
    """Start a transfer, and confirm it when it has cleared."""
    return ran(call, "VERSION") if Path("cleared").exists() else Later(0.05)

@capability()
def ship(gate: str, call: Call) -> str:
    """Ship a parcel when the gate opens."""
    ran(call, "VERSION")
    while not Path(gate).exists():
        time.sleep(0.01)
    return "shipped"

@capability(effect="external" if "VERSION" == "old" else "read")
def audit(call: Call) -> str:
    """Audit the books."""
    return ran(call, "VERSION")

@capability(effect="read", pool="gpu")
def draw_VERSION() -> str:
    """Draw a picture."""
    return "drawn"
'''
FILES = {
    f"{version}/{name}": text.replace("VERSION", version)
    for version in ("old", "new")
    for name, text in {
        "chordal.yaml": "capabilities: [tools]\npolicy: {allow: [ship]}\n",
        "tools.py": CODE,
    }.items()
}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, FILES) as cluster:
        (cluster.project / "runs").touch()
        yield cluster


def start(cluster, version, *arguments):
    return cluster.spawn("chordal_workers", *arguments, CHORDAL_CONFIG=f"{version}/chordal.yaml")


def runs(cluster):
    return [tuple(line.split()) for line in (cluster.project / "runs").read_text().splitlines()]


def test_a_rollout_loses_nothing_and_no_approval_passes_to_new_code(cluster):
    def submit(name, **arguments):
        return cluster.submit(f"{name} {arguments}", call(name, **arguments), capabilities=[name])

    def pools(version):
        workers = [start(cluster, version, "worker", kind) for kind in ("tasks", "capabilities")]
        return [worker.ready() for worker in workers]

    client = cluster.client
    cluster.worker("approvals")
    old = pools("old")
    in_flight = submit("ship", gate="late")
    until(lambda: runs(cluster))
    under_way, held = submit("transfer"), submit("pay")
    client.approve(cluster.holds(under_way)[0].id, "ops")
    (first,) = cluster.holds(held)
    contested = [submit("pay") for _ in range(12)]
    approvals = {id: cluster.holds(id)[0] for id in contested}

    pools("new")
    versions = {first.definition: "old", client.catalog().capability("pay").hash: "new"}
    assert len(versions) == 2
    for hold in approvals.values():
        client.approve(hold.id, "ops")
    until(lambda: all(client.task(id).outcome or client.holds(task_id=id) for id in contested))
    side_by_side = [submit("ship", gate=".") for _ in range(20)]
    for worker in old:
        worker.send_signal(signal.SIGTERM)
    for id in side_by_side:
        assert client.result(id, 60)["output"] == "shipped"
    old[0].wait()

    # The old capability worker takes no more, and stays until its call has ended.
    assert old[1].poll() is None
    (cluster.project / "late").touch()
    assert client.result(in_flight, 60)["output"] == "shipped"
    assert old[1].wait() == 0

    (cluster.project / "cleared").touch()
    client.approve(first.id, "ops")
    for id in (held, under_way):
        (again,) = cluster.holds(id)
        assert "has changed since the call was approved" in again.reason
        assert id not in dict(runs(cluster))
        client.approve(again.id, "ops")
        assert client.result(id, 60)["output"] == "new"
    for id in contested:
        for hold in client.holds(task_id=id):
            approvals[id] = hold
            client.approve(hold.id, "ops")
        assert client.result(id, 60)["output"] == versions[approvals[id].definition]
    everything = [in_flight, held, under_way, *contested, *side_by_side]
    assert Counter(id for id, _ in runs(cluster)) == Counter(everything)


def migrate(cluster, version):
    migration = start(cluster, version, "migrate")
    assert migration.wait() == 0, migration.log
    return cluster.client.catalog()


def test_migrate_replaces_the_catalog_and_what_was_approved_before_is_asked_again(cluster):
    client = cluster.client
    cluster.spawn(
        "celery",
        "-A",
        "chordal_workers",
        "worker",
        "--without-mingle",
        "--without-gossip",
        "-Q",
        f"{celery_messages.TASKS},{celery_messages.APPROVALS}",
    )
    # As a worker of that pool would have, before the pool went to zero.
    stores_of(client).catalog.publish("gpu", migrate(cluster, "old").capabilities.values())
    id = cluster.submit("audit", call("audit"), capabilities=["audit"])
    (first,) = cluster.holds(id)

    without_the_code = cluster.worker("capabilities").ready()
    catalog = migrate(cluster, "new")
    assert [name for name in catalog.capabilities if name.startswith("draw")] == ["draw_new"]
    client.approve(first.id, "ops")
    link = stores_of(client).ledger.link
    until(lambda: any(entry.startswith(b"send|") for entry in link("ZRANGE", "chordal:due", 0, -1)))
    without_the_code.stop(signal.SIGTERM)
    start(cluster, "new", "worker", "capabilities")

    until(lambda: runs(cluster) or client.holds(task_id=id))
    assert not runs(cluster)
    client.approve(cluster.holds(id)[0].id, "ops")
    assert client.result(id, 60)["output"] == "new"

"""Sentinel and Redis Cluster, through failovers and a move of the slot, under load."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx2
import pytest
import redis
from celery import Celery

from chordal import Client, InvalidInput, Settings, Unavailable, celery_settings
from chordal_workers.redis_server import free_port
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import call, echo
from faults.chaos import Workload
from faults.rig import Rig
from support.redis_servers import PASSWORD, RedisCluster, SentinelGroup


class Deployment(Rig):
    """A worker, Flower and clients that know only the URL and the prefix."""

    def __init__(self, folder, servers, prefix=""):
        super().__init__(folder, CHORDAL_REDIS_PREFIX=prefix)
        self.servers, self.redis = servers, SimpleNamespace(url=servers.url)
        self.environment["CHORDAL_REDIS_URL"] = servers.url
        self.stock = self.celery_app(celery_settings(self.client.settings))

    def start(self):
        port = free_port()
        flower = ("-A", "chordal_workers", "flower", f"--port={port}", "--basic-auth=ops:word")
        self.spawn("celery", *flower)
        self.flower = self._cleanup.enter_context(
            httpx2.Client(base_url=f"http://ops:word@127.0.0.1:{port}/api", trust_env=False)
        )
        return self.start_as_one()

    def celery_app(self, settings):
        app = self._cleanup.enter_context(Celery(set_as_current=False))
        app.conf.update(settings)
        self._cleanup.callback(app.backend.result_consumer.stop)
        return app

    def assert_serves(self, app):
        """A Celery client's task, admin task and remote command, and what Flower shows."""

        def seen_by_flower():
            task = app.send_task("chordal.run", ["hello"], queue="chordal.tasks")
            assert task.get(60)["output"] == "hello"
            with suppress(httpx2.ConnectError, TimeoutError):
                return until(lambda: self.flower.get(f"/task/info/{task.id}").is_success, 1)

        self.model.script("hello", "hello")
        until(seen_by_flower)
        assert app.send_task("chordal.list_holds", queue="chordal.approvals").get(60) is not None
        assert until(lambda: app.control.ping(limit=1))
        queues = self.flower.get("/queues/length").json()["active_queues"]
        assert {"name": "chordal.approvals", "messages": 0} in queues


@contextmanager
def under_load(rig, name):
    """Tasks arrive all through the block. One has a waiter and a listener from before it."""
    load, client, over = Workload(rig), rig.client, threading.Event()
    waits = {"capabilities": ["refund"], "tenant": "waits"}
    held = rig.submit(f"held through {name}", call("refund", key=name), echo, **waits)
    (hold,) = rig.holds(held)

    def submit():
        while not over.wait(0.05):
            fields = {"capabilities": ["look", "pay", "refund"], "tenant": "load"}
            fields["prompt"] = f"{name}{len(load.tasks)}"
            by_celery = len(load.tasks) % 2
            task = rig.send("chordal.run", fields) if by_celery else client.submit(**fields)
            load.tasks.append(task)

    def wait_for_more(count):
        wanted = len(load.tasks) + count
        until(lambda: len(load.tasks) >= wanted or (submitter.done() and submitter.result()))

    with ThreadPoolExecutor() as threads, load.approving(tenant="load"):
        waiter = threads.submit(client.result, held, 90)
        listener = threads.submit(lambda: [each.type for each in client.events(held, timeout=90)])
        in_celery = threads.submit(rig.stock.AsyncResult(held).get, 90)
        submitter = threads.submit(submit)
        try:
            until(lambda: rig.runs(f"{name}0-0-pay"))
            yield
            wait_for_more(3)
        finally:
            over.set()
        submitter.result()
        client.approve(hold.id, "ops")
        assert waiter.result()["output"] == in_celery.result()["output"] == f"done {name}"
        assert listener.result() == [each.type for each in client.events(held)]
        until(load.all_archived)
    for task in load.tasks:
        load.check(task)
    assert len(rig.runs(name)) == 1
    assert "come back from a copy" not in rig.workers["tasks"].log


@pytest.fixture(scope="module")
def sentinel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentinel")
    with SentinelGroup(folder) as group, Deployment(folder, group) as rig:
        rig.start()
        until(lambda: group.is_settled(replicas=2))
        yield rig


def test_a_planned_failover_of_sentinel_loses_and_repeats_nothing(sentinel):
    group = sentinel.servers
    old = group.servers[group.primary_port()]
    with under_load(sentinel, "planned"):
        group.fail_over()
        until(lambda: old.raw.info()["role"] == "slave")
    until(lambda: group.is_settled(replicas=2))


def test_the_death_of_sentinels_primary_loses_and_repeats_nothing(sentinel):
    group = sentinel.servers
    old = group.primary_port()
    # As Celery's manual has it, with nothing of Chordal.
    url = ";".join(f"sentinel://:{PASSWORD}@{host}/2" for host in group.hosts.split(","))
    options = {"master_name": "main", "sentinel_kwargs": group.sentinel_options}
    tls = {"ssl_cert_reqs": "required", "ssl_ca_certs": str(group.cert)}
    stock = sentinel.celery_app(
        dict.fromkeys(("broker_url", "result_backend"), url)
        | dict.fromkeys(("broker_transport_options", "result_backend_transport_options"), options)
        | dict.fromkeys(("broker_use_ssl", "redis_backend_use_ssl"), tls)
    )
    assert stock.send_task("chordal.list_holds", queue="chordal.approvals").get(60) == []
    with under_load(sentinel, "killed"):
        group.kill_primary()
        until(lambda: group.primary_port() != old)
    sentinel.assert_serves(stock)


def test_a_primary_that_hangs_is_left(sentinel):
    group = sentinel.servers
    old = group.primary_port()
    until(lambda: group.is_settled(group.online()))
    with under_load(sentinel, "frozen"):
        group.servers[old].process.send_signal(signal.SIGSTOP)
        until(lambda: group.primary_port() != old)
    sentinel.assert_serves(sentinel.stock)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("master=main", "master=mian", "master named 'mian'"),
        ("sentinel-word", "other-word", "Sentinel refused the password"),
        ("data-word", "other-word", "refused the password"),
        ("ssl_ca_certs", "other", "certificate"),
    ],
)
def test_a_mistake_in_a_sentinel_url_is_named(sentinel, right, wrong, cause):
    settings = sentinel.client.settings
    url = settings.redis_url.replace(right, wrong)
    with (
        pytest.raises((Unavailable, InvalidInput), match=cause) as raised,
        Client(settings.model_copy(update={"redis_url": url})) as client,
    ):
        client.holds()
    assert "-word" not in str(raised.value)


def test_one_sentinel_of_three_is_enough_to_connect(sentinel):
    group = sentinel.servers
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{free_port()},{group.hosts.split(',')[0]}"
    url = group.url.replace(group.hosts, hosts)
    with Client(sentinel.client.settings.model_copy(update={"redis_url": url})) as client:
        assert client.holds() == []


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    with RedisCluster(folder) as cluster, Deployment(folder, cluster, "{chordal}") as rig:
        until(cluster.is_up)
        yield rig.start()


def test_a_move_of_the_slot_loses_and_repeats_nothing(sharded):
    cluster = sharded.servers
    first, second, third, _ = cluster.nodes
    assert (cluster.url, cluster.primary_port()) == (first.url, third.port)
    with under_load(sharded, "moved"):
        cluster.move_slot(second, halfway=lambda: time.sleep(0.5))
    assert (first.raw.dbsize(), third.raw.dbsize()) == (0, 0)
    assert sharded.client.forget("waits").tasks == 1


def test_a_celery_client_gets_a_result_whose_announcement_it_missed(sharded, unique):
    backend = sharded.stock.backend
    stored = backend.encode({"task_id": unique, "status": "SUCCESS", "result": "found"})

    def store_unannounced():
        backend.client.set(backend.get_key_for_task(unique), stored)

    assert sharded.stock.AsyncResult(unique).get(15, on_interval=store_unannounced) == "found"


def test_the_death_of_the_slots_owner_loses_and_repeats_nothing(sharded):
    cluster = sharded.servers
    if cluster.primary_port() != (owner := cluster.nodes[1]).port:
        cluster.move_slot(owner)
    until(cluster.online)
    with under_load(sharded, "killed"):
        cluster.kill_primary()
        until(lambda: cluster.primary_port() != owner.port)
    # As the manual has it for a client with nothing of Chordal.
    with redis.RedisCluster.from_url(cluster.url) as nodes:
        node = nodes.get_node_from_key("{chordal}")
    url, options = f"redis://:{PASSWORD}@{node.name}/0", {"global_keyprefix": "{chordal}"}
    stock = sharded.celery_app(
        dict.fromkeys(("broker_url", "result_backend"), url)
        | dict.fromkeys(("broker_transport_options", "result_backend_transport_options"), options)
    )
    sharded.assert_serves(stock)


@pytest.mark.parametrize(
    ("database", "prefix", "cause"),
    [(0, "", "hash tag"), (0, "{}chordal", "hash tag"), (1, "{chordal}", "only database 0")],
)
def test_a_client_that_cant_use_a_cluster_says_why(sharded, database, prefix, cause):
    url = sharded.servers.url.removesuffix("0") + str(database)
    settings = Settings.load(redis_url=url, redis_prefix=prefix, home=sharded.folder / "home")
    with pytest.raises(InvalidInput, match=cause), Client(settings) as client:
        client.holds()

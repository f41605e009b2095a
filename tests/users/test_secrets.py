"""A task's secrets reach its calls, and nothing else."""

import json
import queue
import threading
import uuid
from contextlib import suppress

import pytest
import redis

from chordal import InvalidInput
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import call

READ = {"string": "GET", "hash": "HGETALL", "set": "SMEMBERS"}


@pytest.fixture
def token():
    return f"ya29.{uuid.uuid4().hex}"


def in_redis(host):
    with redis.Redis.from_url(host.redis.url) as server:
        found = []
        for key in server.scan_iter():
            kind = server.type(key).decode()
            ranged = {"list": "LRANGE", "zset": "ZRANGE"}.get(kind)
            command = (ranged, key, 0, -1) if ranged else (READ.get(kind, "EXISTS"), key)
            found.append(server.execute_command(*command))
    return repr(found)


def places(token, text):
    return [before[-300:] for before in text.split(token)[:-1]]


def everywhere(host, task_id):
    family = host.client.task(task_id).family(host.client.task)
    journals = [event.plain() for task in family for event in task.events]
    return repr([journals, in_redis(host), host.model.bodies, host.only_worker.log])


@pytest.mark.parametrize("how", ["return", "raise", "ask", "subtask", "later"])
def test_a_careless_capability_leaks_nothing(host, unique, token, how):
    fields = {"capabilities": ["leak"], "secrets": {"token": token}, "context": {"copy": token}}
    host.model.script(unique, call("leak", how=how))
    id = host.client.submit(f"{unique} with {token}", **fields)
    if how == "ask":
        [hold] = host.holds(id)
        assert hold.reason == "Is [redacted token] yours?"
        assert token in in_redis(host)  # The check can find it, and the task still needs it.
        host.client.answer(hold.id, f"Yes, {token}")
    assert "[redacted token]" in host.client.result(id, 90)["output"]
    assert not places(token, everywhere(host, id))
    assert "Using [redacted token]" in host.only_worker.log


def test_they_are_deleted_as_the_task_ends_although_it_stays_in_redis(host, unique, token):
    id = host.client.submit(unique, secrets={"token": token}, require_approval=True)
    host.holds(id)
    with redis.Redis.from_url(host.redis.url) as server, server.monitor() as monitor:
        host.client.cancel(id)
        commands = iter(lambda: monitor.next_command()["command"], None)
        rewritten = next(c for c in commands if c.startswith("HSET") and f"{id} scope" in c)
    assert id in rewritten and token not in rewritten + in_redis(host)


def test_a_secret_that_is_one_of_our_words_breaks_nothing(host, unique):
    words = ("total_tokens", "succeeded", "content", "whoami", "usage", "status", "scripted")
    secrets = {f"s{number}": word for number, word in enumerate(words)}
    result = host.run(unique, call("whoami"), "succeeded", capabilities=["whoami"], secrets=secrets)
    assert result["output"] == "[redacted s1]"
    assert host.client.task(result["id"]).usage.total_tokens == result["usage"]["total_tokens"] > 0


@pytest.fixture
def celery_events(host):
    """What Flower would hear."""
    heard, events = queue.SimpleQueue(), host.celery.events
    with host.celery.connection() as connection, events.default_dispatcher() as dispatcher:
        receiver = events.Receiver(connection, handlers={"*": heard.put})

        def listen():
            with suppress(OSError):
                receiver.capture(wakeup=False)

        def hears():
            dispatcher.send("test-ping")
            return not heard.empty()

        (thread := threading.Thread(target=listen)).start()
        until(hears)  # kombu says that it is ready before it has subscribed.
        yield heard
        receiver.should_stop = True
        dispatcher.send("test-ping")  # It stops after its next event.
        thread.join()


@pytest.mark.parametrize(
    ("options", "wrong"),
    [({}, {}), ({"expires": 600}, {}), ({"countdown": 0.01}, {}), ({}, {"agent": "nobody"})],
    ids=["plain", "celerys own path", "countdown", "refused"],
)
def test_a_stock_clients_secrets_are_in_no_event_or_log(
    host, celery_events, unique, token, options, wrong
):
    host.model.script(unique, call("whoami"))
    fields = {"secrets": {"token": token}, "capabilities": ["whoami"], **wrong}
    prompt = f"{unique} {token}" if not (options or wrong) else unique
    sent = host.celery.send_task("chordal.run", [prompt], fields, queue="chordal.tasks", **options)
    result = sent.get(90, propagate=False)
    if wrong:
        assert isinstance(result, InvalidInput)
    else:
        assert json.loads(result["output"])["lengths"] == {"token": len(token)}
    heard = []

    def has_heard(*types):
        return any(event.get("uuid") == sent.id and event["type"] in types for event in heard)

    # Celery buffers its own events, so the arrival may be told after the ending.
    while not (has_heard("task-received") and has_heard("task-succeeded", "task-failed")):
        heard.append(celery_events.get(timeout=60))
    # The client's own message has them, until it is acknowledged.
    until(lambda: not host.client.status()["queues"]["chordal.tasks"]["running"])
    with redis.Redis.from_url(host.redis.url) as server:
        until(lambda: not server.keys("chordal:taken:*"))
    assert any(event.get("kwargs") == "{'secrets': ...}" for event in heard)
    assert not places(token, repr(heard) + everywhere(host, sent.id))

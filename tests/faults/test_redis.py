"""Redis restarts, drops connections, fills up and is sent rubbish, under one worker."""

import json
import shutil
import threading
from contextlib import suppress

import pytest

from chordal.core.errors import NotFound, Unavailable
from chordal.ledger.scripts import script
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import call
from faults.rig import Rig
from support.blocking import stores_of


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("redis")) as rig:
        yield rig.start_as_one()


@pytest.fixture
def rig(shared):
    yield shared
    assert shared.workers["tasks"].poll() is None, shared.workers["tasks"].log
    shared.assert_no_leaks()


def in_flight(rig, key):
    """A task in a turn and one in a side effect, and a function that lets both go on."""
    go = threading.Event()
    turn = rig.submit(f"turn {key}", lambda _: go.wait(90) and "answered", search=0)
    paying = rig.ask(f"call {key}", call("pay", key=key, gated=True))
    rig.started(key)
    until(lambda: rig.model.seen(f"turn {key}"))
    return turn, paying, lambda: (go.set(), rig.release(key))


def test_work_in_flight_survives_a_redis_restart(rig, unique):
    turn, paying, go_on = in_flight(rig, unique)
    rig.kill_redis()
    go_on()
    rig.start_redis()
    assert (rig.output(turn), rig.output(paying)) == ("answered", f"done {unique}")
    assert (len(rig.runs(unique)), len(rig.model.seen(f"turn {unique}"))) == (1, 1)


def test_it_does_so_with_task_events_on(rig, unique):
    rig.command("enable_events")
    test_work_in_flight_survives_a_redis_restart(rig, unique)
    assert rig.run("afterwards", search=0)["output"] == "afterwards"
    rig.command("disable_events")


def test_a_worker_consumes_again_after_every_connection_is_dropped(rig, unique):
    turn, paying, go_on = in_flight(rig, unique)
    rig.raw.client_kill_filter(_type="normal", skipme=True)
    rig.raw.client_kill_filter(_type="pubsub")
    go_on()
    assert (rig.output(turn), rig.output(paying)) == ("answered", f"done {unique}")
    assert rig.reply(rig.send("chordal.list_holds", {})) == []
    assert rig.command("ping") == {"ok": "pong"}


def test_a_lost_reply_to_any_script_changes_nothing(rig, unique):
    names = ("admit", "dispatch", "park", "decide", "note", "finish_call", "finish")
    left = {*names, "purge"}
    takes = iter(range(12))

    def lose(request):
        # One write may carry several scripts, and the replies to all of them are then lost.
        if sent := {name for name in [*left] if script(name).sha.encode() in request}:
            left.difference_update(sent)
            return True
        return script("take").sha.encode() in request and next(takes, 1) % 2 == 0

    rig.proxy.lose_reply = lose
    rig.model.script(unique, [call("refund", key=unique), call("remark")])
    fields = {"prompt": unique, "capabilities": ["refund", "remark"]}
    task = rig.send("chordal.run", fields)
    (hold,) = rig.holds(task)
    assert rig.reply(rig.send("chordal.approve", {"hold_id": hold.id, "by": "ops"}))["by"] == "ops"
    assert rig.output(task) == f"done {unique} | noted"
    with suppress(TimeoutError):
        until(lambda: not left)
    rig.proxy.lose_reply = lambda _: False
    assert not left
    progress = rig.client.task(task)
    counts = [len(progress.find(type)) for type in ("replied", "returned", "decided", "remark")]
    assert (counts, len(rig.runs(unique)), len(rig.model.seen(unique))) == ([2, 2, 1, 1], 1, 2)


def test_what_cannot_be_run_is_dropped_and_the_rest_goes_on(rig):
    rig.stock.send_task("chordal.turn", ("no such task", "1"), queue="aside")
    stale = json.loads(rig.raw.rpop("aside"))
    rubbish = [b"\xff\x00", b"{}", b"[1]", b'"text"', b"null"]
    changes = ({}, {"body": "not base64"}, {"body": "e30="}, {"headers": {}}, {"headers": 7})
    rig.raw.lpush("chordal.tasks", *rubbish, *(json.dumps(stale | each) for each in changes))
    assert rig.reply(rig.send("someone.elses", {}))["exc_type"] == "NotRegistered"
    assert rig.run("after rubbish", search=0)["output"] == "after rubbish"
    assert "Dropped what is no Celery message" in rig.workers["tasks"].log


def test_a_full_redis_refuses_new_work_and_finishes_the_rest(rig, unique):
    rig.model.script(unique, [call("refund", key="full")])
    fields = {"prompt": unique, "capabilities": ["refund"]}
    then = rig.stock.signature("chordal.run", (), {"search": 0}, queue="chordal.tasks")
    held = rig.send("chordal.run", fields, link=then.set(task_id="linked"))
    (hold,) = rig.holds(held)
    rig.workers["tasks"].stop()
    queued = rig.submit("queued", search=0)
    approval = rig.send("chordal.approve", {"hold_id": hold.id, "by": "ops"})

    rig.raw.config_set("maxmemory", 1)
    try:
        with pytest.raises(Unavailable, match="is full and takes no new work"):
            rig.submit("refused", search=0)
        with pytest.raises(Exception, match="maxmemory"):
            rig.send("chordal.run", {"prompt": "refused"})
        rig.start_as_one()
        assert rig.reply(approval)["verdict"] == "approved"
        assert (rig.output(held), rig.output(queued)) == ("done full", "queued")
        until(lambda: not any(stores_of(rig.client).queries.counts().values()))
    finally:
        rig.raw.config_set("maxmemory", 0)
    assert rig.output("linked") == "done full"
    assert not rig.model.seen("refused")
    assert rig.command("ping") == {"ok": "pong"}
    assert "OutOfMemoryError" not in rig.workers["tasks"].log


def test_workers_serve_a_redis_that_comes_back_empty(rig, unique):
    _, paying, go_on = in_flight(rig, unique)
    rig.kill_redis()
    shutil.rmtree(rig.redis.folder)
    rig.start_redis()
    go_on()
    with pytest.raises(NotFound):  # It is gone, and whoever waits for it is told.
        rig.client.result(paying, 90)
    until(lambda: rig.client.catalog().published and rig.raw.exists("chordal:archive"))
    assert rig.output(rig.ask("anew", call("pay", key="anew"))) == "done anew"


def test_a_redis_that_comes_back_from_a_snapshot_repeats_no_side_effect(tmp_path):
    with Rig(tmp_path) as rig:
        rig.raw.config_set("appendonly", "no")
        rig.start_as_one()
        saved = threading.Event()

        def pays(_request):
            return saved.wait(90) and [call("pay", key="old")]

        old = rig.submit("old", pays, call("refund", key="more"), capabilities=["pay", "refund"])
        until(lambda: rig.model.seen("old"))
        rig.raw.save()
        saved.set()
        assert rig.holds(old)[0].capability == "refund"
        # Redis tells its uptime in whole seconds.
        until(lambda: rig.raw.time()[0] > rig.client.task(old).created)
        rig.kill_redis()
        rig.redis.start("appendonly no")

        assert rig.output(rig.ask("new", call("pay", key="new"))) == "done new"
        (hold,) = rig.holds(old)
        assert (hold.kind, len(rig.runs("old"))) == ("interrupted", 1)
        rig.client.approve(hold.id, "ops")
        until(lambda: len(rig.runs("old")) == 2)

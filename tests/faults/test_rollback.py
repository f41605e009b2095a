"""Redis comes back from an older copy, and nobody tells Chordal."""

import json
import shutil
import signal
import sqlite3
import threading
import time
from contextlib import closing

import psutil
import pytest

from chordal import Conflict, NotFound
from chordal.engine.rollback import COPIED_SECONDS, FRESH_SECONDS
from chordal.ledger.timers import Timetable
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import call
from faults.rig import Rig
from support.blocking import Blocking, stores_of

COUNTDOWN = 1.5
AGENTS = "agents: {payer: {capabilities: [pay]}}\n"
SCHEDULES = """schedules:
  rent: {cron: "0 0 29 2 *", task: {prompt: rent, capabilities: [pay, refund]}}
"""


class Restorable(Rig):
    def __init__(self, folder, sections=AGENTS):
        super().__init__(folder)
        with (self.project / "chordal.yaml").open("a") as file:
            file.write(sections)

    def back_up(self):
        """As a snapshot of its volume would."""
        self.redis.process.send_signal(signal.SIGSTOP)
        shutil.copytree(self.redis.folder, self.folder / "backup")
        self.redis.process.send_signal(signal.SIGCONT)

    def restore(self):
        self.kill_redis()
        shutil.rmtree(self.redis.folder)
        (self.folder / "backup").rename(self.redis.folder)
        self.start_redis()

    def count_down(self, key, *more_replies):
        self.model.script(key, call("pay", key=key), *more_replies)
        fields = {"prompt": key, "capabilities": ["pay", "refund"]}
        return self.send("chordal.run", fields, countdown=COUNTDOWN)

    def hold(self, task, kind):
        """Wait for the task's hold of this kind."""
        return until(lambda: [h for h in self.client.holds(task_id=task) if h.kind == kind], 30)[0]

    def celery_result(self, task):
        return json.loads(self.raw.get(f"celery-task-meta-{task}") or "{}").get("result")

    def until_archived(self, *tasks):
        until(lambda: all(map(stores_of(self.client).archive.task, tasks)))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Restorable(tmp_path_factory.mktemp("rollback")) as rig:
        yield rig.start_as_one()


@pytest.fixture
def rig(shared):
    yield shared
    for task in shared.client.tasks(state="held"):
        shared.client.cancel(task.id)
    until(lambda: not any(shared.client.status()[count] for count in ("unfinished", "unarchived")))


def refund_then_wait(rig, key):
    """A task that is held for one refund, and after that for another."""
    replies = call("refund", key=key), call("refund", key=f"{key} again")
    return rig.submit(key, *replies, capabilities=["refund"])


def test_what_the_archive_has_finished_or_erased_stays_so(rig, unique):
    refunded = rig.ask(unique, call("refund", key=unique))
    erased = rig.ask("erased", call("refund", key="erased"), tenant=unique)
    hold, _ = rig.hold(refunded, "approval"), rig.hold(erased, "approval")
    counted = rig.count_down("counted")
    rig.back_up()
    rig.client.approve(hold.id, "ops")
    rig.until_archived(refunded, counted)
    rig.client.forget(unique)
    rig.restore()

    assert until(lambda: rig.celery_result(counted))["output"] == "done counted"
    until(lambda: not rig.client.holds())
    assert rig.output(refunded) == f"done {unique}"
    until(lambda: rig.client.status()["unarchived"] == 0)
    assert rig.client.approve(hold.id, "lead").by == "ops"
    with pytest.raises(NotFound):
        rig.client.task(erased)
    assert [len(rig.runs(key)) for key in (unique, "counted", "erased")] == [1, 1, 0]
    assert len(rig.model.seen("counted")) == 2


def test_a_task_that_had_got_further_is_interrupted_and_new_ones_run(rig, unique):
    task = refund_then_wait(rig, unique)
    approval = rig.hold(task, "approval")
    counted = rig.count_down("halfway", call("refund", key="never"))
    rig.back_up()
    rig.client.approve(approval.id, "ops")
    rig.started(unique, "halfway")
    time.sleep(1)  # For the watermark, since the archive has neither task.
    rig.restore()

    hold = rig.hold(task, "interrupted")
    assert (hold.arguments["key"], "may or may not have run" in hold.reason) == (unique, True)
    with pytest.raises(Conflict, match="Redis has come back"):
        rig.client.approve(approval.id, "ops")
    assert rig.hold(counted, "interrupted").capability == "pay"
    assert [len(rig.runs(key)) for key in (unique, "halfway")] == [1, 1]

    rig.client.approve(hold.id, "ops")
    until(lambda: len(rig.runs(unique)) == 2)
    rig.model.script("newer", call("pay", key="newer"))
    newer = rig.send("chordal.run", {"prompt": "newer", "capabilities": ["pay"]})
    assert rig.output(newer) == "done newer"
    for each in (task, counted):
        rig.client.cancel(each)
    rig.assert_no_leaks()


def test_a_subtask_that_is_made_again_is_held_and_gives_its_own_result(rig, unique):
    saved, prompts = threading.Event(), iter(["pay first", "pay second"])
    for prompt in ("pay first", "pay second"):
        rig.model.script(prompt, call("pay", key=prompt))

    def delegate(_request):
        return saved.wait(90) and call("payer", prompt=next(prompts))

    parent = rig.submit(
        unique, delegate, call("refund", key="never"), capabilities=["payer", "refund"]
    )
    until(lambda: rig.model.seen(unique))
    rig.back_up()
    saved.set()
    rig.hold(parent, "approval")
    (first,) = rig.client.tasks(text="pay first")
    rig.until_archived(first.id)
    rig.model.script(unique, delegate)
    time.sleep(1)  # For the watermark.
    rig.restore()

    hold = rig.hold(parent, "interrupted")
    assert hold.task_id != first.id
    rig.client.answer(hold.id, "checked")
    assert rig.output(parent) == "checked"


def test_an_approval_from_before_the_workers_are_back_runs_nothing(rig, unique):
    task = refund_then_wait(rig, unique)
    approval = rig.hold(task, "approval")
    rig.back_up()
    rig.client.approve(approval.id, "ops")
    rig.started(unique)
    time.sleep(1)  # For the watermark.
    rig.workers["tasks"].stop()
    rig.restore()

    rig.client.approve(approval.id, "ops")
    rig.start_as_one()
    rig.hold(task, "interrupted")
    assert len(rig.runs(unique)) == 1


@pytest.mark.parametrize("workers_too", [False, True])
def test_a_restart_that_loses_nothing_interrupts_nothing(rig, unique, workers_too):
    task = rig.ask(unique, call("refund", key=unique))
    approval = rig.hold(task, "approval")
    if workers_too:
        rig.workers["tasks"].stop()
    rig.kill_redis()
    rig.start_redis()
    if workers_too:
        rig.start_as_one()
    assert rig.output(rig.ask("afterwards", call("pay", key="afterwards"))) == "done afterwards"
    rig.client.approve(approval.id, "ops")
    assert rig.output(task) == f"done {unique}"


def test_the_manuals_restore_of_redis_and_the_archive_needs_no_marker(rig, unique):
    task = rig.ask(unique, call("refund", key=unique))
    approval = rig.hold(task, "approval")
    with (
        closing(sqlite3.connect(rig.folder / "home" / "archive.db")) as archive,
        closing(sqlite3.connect(":memory:")) as backup,
    ):
        archive.backup(backup)  # First, so that its watermark gives nothing away.
        rig.raw.save()
        rig.client.approve(approval.id, "ops")
        rig.until_archived(task)
        rig.workers["tasks"].stop()
        backup.backup(archive)
    time.sleep(1)  # Redis tells its uptime in whole seconds.
    rig.kill_redis()
    rig.redis.start("appendonly no")
    rig.raw.config_set("appendonly", "yes")
    until(lambda: rig.raw.info()["aof_rewrites"] and not rig.raw.info()["aof_rewrite_in_progress"])

    rig.start_as_one()
    rig.hold(task, "interrupted")
    assert len(rig.runs(unique)) == 1


@pytest.mark.parametrize("sign", ["archive", "home", "copied home", "gap"])
def test_a_side_effect_that_was_under_way_when_all_died_is_not_repeated(rig, unique, sign):
    """Each time, all signs of the restore but one are taken away."""
    home, saved = rig.folder / "home", rig.folder / unique
    task = rig.ask(unique, call("refund", key=unique, gated=True))
    approval = rig.hold(task, "approval")
    rig.workers["tasks"].send_signal(signal.SIGSTOP)
    if sign == "gap":  # As if the copy were an hour old.
        # A take that still waits in Redis for a message would renew its lease afterwards.
        until(lambda: psutil.Process(rig.workers["tasks"].pid).status() == psutil.STATUS_STOPPED)
        until(lambda: not rig.raw.info()["blocked_clients"])
        for entry, at in [*rig.raw.zscan_iter("chordal:due", "taken|*")]:
            rig.raw.zadd("chordal:due", {entry: at - 3_600_000})
    rig.back_up()
    shutil.copytree(home, saved)
    copied = time.time()
    rig.workers["tasks"].send_signal(signal.SIGCONT)
    time.sleep(FRESH_SECONDS)
    rig.client.approve(approval.id, "ops")
    rig.started(unique)
    rig.workers["tasks"].stop()

    (local,) = home.glob("watermark-" + "?" * len(stores_of(rig.client).archive.identity()))
    if sign != "archive":
        with (
            closing(sqlite3.connect(saved / "archive.db")) as backup,
            closing(sqlite3.connect(home / "archive.db")) as archive,
        ):
            backup.backup(archive)
    if sign == "copied home":
        until(lambda: time.time() > copied + COPIED_SECONDS + 0.1)
        shutil.copy2(saved / local.name, local)
    elif sign != "home":
        local.unlink()
    until(lambda: time.time() > copied + 1)  # Redis tells its uptime in whole seconds.
    rig.restore()
    rig.client.approve(approval.id, "ops")
    rig.start_as_one()
    rig.hold(task, "interrupted")
    assert len(rig.runs(unique)) == 1


def test_an_operator_can_still_say_that_a_backup_was_restored(rig, unique):
    task = rig.ask(unique, call("refund", key=unique))
    approval = rig.hold(task, "approval")
    rig.raw.set("chordal:restored", time.time())
    rig.kill_redis()
    rig.start_redis()
    assert rig.hold(task, "interrupted").id != approval.id
    rig.raw.delete("chordal:restored")


def test_a_redis_that_hides_its_settings_is_taken_to_forget(rig, unique):
    task = rig.ask(unique, call("refund", key=unique))
    rig.hold(task, "approval")
    time.sleep(1)  # Redis tells its uptime in whole seconds.
    rig.kill_redis()
    rig.redis.start('rename-command CONFIG ""')
    rig.hold(task, "interrupted")


def test_a_schedule_that_fires_again_is_interrupted(tmp_path):
    with Restorable(tmp_path, SCHEDULES) as rig:
        rig.model.script("rent", call("pay", key="rent"), call("refund", key="never"))
        timetable = Blocking(Timetable)(stores_of(rig.start_as_one().client).ledger.link)
        slot = until(lambda: timetable.read("rent")[0])
        now = time.time()
        timetable.move("rent", slot, slot.replace(due=int(now)), now + COUNTDOWN)
        rig.back_up()
        rig.started("rent")
        (approval,) = until(rig.client.holds)
        time.sleep(1)  # For the watermark.
        rig.restore()
        rig.hold(approval.task_id, "interrupted")
        assert len(rig.runs("rent")) == 1

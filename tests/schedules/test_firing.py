import json
import time

import pytest

from chordal import Schedule, TaskFailed
from chordal.core.policy import Policy
from chordal.ledger.catalog import PROJECT as PROJECT_FILE
from chordal.ledger.timers import Slot, Timetable
from chordal.operations import schedules
from chordal_workers.testing.cluster import Cluster, until
from support.blocking import Blocking, stores_of

TOOLS = '''
from chordal import Schedule, capability

@capability()
def tick() -> str:
    """Tick."""
    return "ticked"

@capability()
def wipe() -> str:
    """Wipe."""
    return "wiped"

ready_made = Schedule(name="ready-made", cron="@yearly", task="from a module")
replaced = Schedule(name="unasked", cron="@yearly", task="from a module")
'''
PROJECT = """
capabilities: [tools]
policy: {deny: [wipe]}
schedules:
  often: {cron: "* * * * * *", plan: {capability: tick}, autonomy: scheduled, preapproved: [tick]}
  unasked: &yearly
    {cron: "@yearly", plan: {capability: tick}, autonomy: scheduled, preapproved: ["*"]}
  denied: {<<: *yearly, plan: {capability: wipe}}
  unknown: {<<: *yearly, plan: {capability: tock}}
  asked: {cron: "@yearly", plan: {key: once, calls: [{capability: tick}]}}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    files = {"tools.py": TOOLS, "chordal.yaml": PROJECT}
    with Cluster(tmp_path_factory.mktemp("schedules"), files) as cluster:
        yield cluster.start_as_one()


def slot_of(cluster, name):
    return Blocking(Timetable)(stores_of(cluster.client).ledger.link).read(name)[0]


def rewind(cluster, name, years=3):
    """As if nothing had run for years. Returns the task that then fires."""
    seen = until(lambda: slot_of(cluster, name))
    schedule = cluster.client.catalog().schedules[name]
    slot = Slot(timing=seen.timing, due=schedule.after(time.time() - years * 366 * 86400))
    Blocking(Timetable)(stores_of(cluster.client).ledger.link).move(name, seen, slot)
    return until(lambda: slot_of(cluster, name).last)


def fired(cluster, name):
    tasks = (cluster.client.task(each.id).task for each in cluster.client.tasks(limit=1000))
    return [task.id for task in tasks if task.schedule == name]


def test_only_the_latest_missed_time_fires_and_only_once(cluster):
    task_id = rewind(cluster, "unasked")
    assert cluster.client.result(task_id, 60)["output"] == {"1": "ticked"}
    until(lambda: not stores_of(cluster.client).queries.task(task_id))
    stores_of(cluster.client).ledger.link("DEL", f"chordal:done:{task_id}")  # As a day later.
    assert rewind(cluster, "unasked") == task_id
    assert not stores_of(cluster.client).queries.task(task_id)
    assert fired(cluster, "unasked") == [task_id]


def test_preapproval_is_for_its_own_schedule_and_deny_beats_it(cluster):
    with pytest.raises(TaskFailed, match="denies wipe"):
        cluster.client.result(rewind(cluster, "denied"), 60)
    assert cluster.holds(rewind(cluster, "asked"))[0].kind == "approval"


def test_a_schedule_that_names_nothing_known_gives_a_failed_task(cluster):
    with pytest.raises(TaskFailed, match="schedule unknown: Unknown capability 'tock'"):
        cluster.client.result(rewind(cluster, "unknown"), 60)


def test_the_command_lists_next_times(cluster):
    process = cluster.spawn("chordal_workers", "schedules", "--json")
    assert process.wait() == 0
    listed = {each["schedule"]["name"]: each for each in json.loads(process.log)}
    assert next(iter(listed)) == "often"
    assert listed["ready-made"]["next"].endswith("-01-01T00:00:00Z")
    assert listed["unasked"]["schedule"]["plan"], "the project file wins"


def test_each_time_fires_once_across_workers_and_kills(cluster):
    first = until(lambda: slot_of(cluster, "often")).due
    others = [cluster.worker("approvals") for _ in range(2)]
    for worker in others:
        worker.ready()
    until(lambda: slot_of(cluster, "often").due > first)
    for worker in cluster.processes:
        worker.stop()
    cluster.start_as_one()
    last = int(time.time()) + 1
    until(lambda: slot_of(cluster, "often").due > last)
    schedule = cluster.client.catalog().schedules["often"]
    ids = fired(cluster, "often")
    assert {schedule.task_id(due) for due in range(first, last + 1)} <= set(ids)
    assert set(ids) <= {schedule.task_id(due) for due in range(first - 600, last + 600)}
    assert len(cluster.client.task(schedule.task_id(first)).find("submitted")) == 1


def test_an_edit_starts_from_now_and_a_removal_leaves_nothing(cluster):
    stores = stores_of(cluster.client)
    for cron in ("@yearly", "0 0 29 2 *"):
        schedule = Schedule(name="edited", cron=cron, task="x")
        stores.catalog.publish(PROJECT_FILE, (), schedules=[schedule])
        Blocking(schedules).announce(stores, [schedule])
        wanted = Slot(timing=schedule.key, due=schedule.after(time.time()))
        until(lambda wanted=wanted: slot_of(cluster, "edited") == wanted)
    stores.catalog.publish(PROJECT_FILE, ())
    Blocking(schedules).tend(stores, Policy(), "edited")
    assert slot_of(cluster, "edited") is None
    assert stores.ledger.link("ZSCORE", "chordal:due", "schedule|edited") is None

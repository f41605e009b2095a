import pytest

from chordal.core.task import State
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import call
from faults.rig import Rig
from support.blocking import stores_of
from support.postgres import Postgres


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def rig(tmp_path_factory, postgres):
    with Rig(tmp_path_factory.mktemp("archive"), CHORDAL_DATABASE_URL=postgres.url()) as rig:
        yield rig.start_as_one()


def test_tasks_finish_while_the_archive_is_down_and_reach_it_afterwards(postgres, rig):
    postgres.stop()
    task = rig.ask("meanwhile", call("refund", key="meanwhile"))
    rig.client.approve(rig.holds(task)[0].id, "ops")
    assert rig.output(task) == "done meanwhile"
    # It may need what the archive has of its conversation, so it waits.
    talk = rig.submit("and then", conversation="chat", search=0)
    until(lambda: "waits for the archive" in rig.workers["tasks"].log)
    assert rig.client.status()["unarchived"] == 1

    postgres.start()
    assert rig.output(talk) == "and then"
    rig.assert_no_leaks()
    assert stores_of(rig.client).archive.task(task).state is State.SUCCEEDED


def test_a_task_that_reuses_an_id_while_the_archive_is_down_is_archived_too(postgres, rig):
    def send(key):
        rig.model.script(key, call("pay", key=key))
        rig.send("chordal.run", {"prompt": key, "capabilities": ["pay"]}, task_id="reused")
        rig.started(key)

    send("first")
    until(lambda: not rig.raw.exists("chordal:task:reused"))
    rig.raw.delete("chordal:done:reused", "celery-task-meta-reused")  # As a day later.
    postgres.stop()
    send("second")
    postgres.start()
    until(lambda: not rig.raw.exists("chordal:task:reused"))
    second, first = rig.client.tasks(state="succeeded", text="reused")
    assert (first.id, first.prompt) == ("reused", "first")
    assert (second.id, second.prompt) == (f"reused~{second.created}", "second")

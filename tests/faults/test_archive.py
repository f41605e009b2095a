from chordal.core.task import State
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import call
from faults.rig import Rig
from support.postgres import Postgres


def test_tasks_finish_while_the_archive_is_down_and_reach_it_afterwards(tmp_path):
    with Postgres() as postgres, Rig(tmp_path, CHORDAL_DATABASE_URL=postgres.url()) as rig:
        rig.start_as_one()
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
        assert rig.client.stores.archive.task(task).state is State.SUCCEEDED

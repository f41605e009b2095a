"""Workers that die, freeze or hang, on default settings.

Most of these wait for a lease to run out, so they share a cluster and run side by side.
"""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from chordal.core.errors import Conflict, TaskFailed
from chordal.engine.recovery import MAX_ATTEMPTS
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import call
from faults.rig import Rig


def pool(rig, name, *options):
    return rig.worker("capabilities", "--pool", name, *options)


def a_killed_workers_turn_runs_elsewhere(rig):
    doomed, killed = rig.workers["tasks"], threading.Event()
    task = rig.submit("slow turn", lambda _: killed.wait(90) and "answered", search=0)
    until(lambda: rig.model.seen("slow turn"))
    doomed.stop()
    killed.set()
    rig.worker("tasks")
    assert rig.output(task) == "answered"
    assert len(rig.model.seen("slow turn")) == 2


def a_killed_workers_reads_rerun_and_its_side_effects_wait_for_a_person(rig):
    worker, keys = pool(rig, "doomed"), ("approved", "answered", "denied")
    pays = [call("pay_doomed", key=key, gated=True) for key in keys]
    task = rig.ask("doomed", *pays, call("look_doomed", key="read", gated=True))
    rig.started(*keys, "read")
    worker.stop()
    pool(rig, "doomed")
    rig.release(*keys, "read")

    holds = rig.holds(task, 3)
    assert {hold.kind for hold in holds} == {"interrupted"}
    until(lambda: len(rig.runs("read")) == 2)
    assert [len(rig.runs(key)) for key in keys] == [1, 1, 1]
    for _ in range(2):
        rig.client.approve(holds[0].id, "ops")
        rig.client.answer(holds[1].id, "it went through", "ops")
        rig.client.deny(holds[2].id, "ops")
    rerun, answered, denied, read = rig.output(task).split(" | ")
    assert (rerun, answered, read) == ("done approved", "it went through", "done read")
    assert "outcome is unknown" in denied
    assert [len(rig.runs(key)) for key in keys] == [2, 1, 1]


def a_frozen_workers_late_result_settles_the_hold(rig):
    worker = pool(rig, "frozen")
    task = rig.ask("frozen", call("pay_frozen", key="frozen", gated=True))
    rig.started("frozen")
    worker.send_signal(signal.SIGSTOP)
    (hold,) = rig.holds(task)
    rig.release("frozen")
    worker.send_signal(signal.SIGCONT)
    assert rig.output(task) == "done frozen"
    with pytest.raises(Conflict, match="came after all"):
        rig.client.approve(hold.id, "ops")
    assert len(rig.runs("frozen")) == 1


def a_call_that_outlasts_leases_runs_once_even_if_it_holds_the_gil(rig):
    pool(rig, "hog")
    calls = call("pay_in_c", key="hog", seconds=13), call("look", key="long", seconds=13)
    task = rig.ask("long", *calls)
    assert rig.output(task) == "done hog | done long"
    assert (len(rig.runs("hog")), len(rig.runs("long"))) == (1, 1)
    assert not rig.client.task(task).holds


def hung_calls_leave_the_pool_and_a_hung_side_effect_is_interrupted(rig):
    pool(rig, "narrow", "--concurrency", "2")
    hung = [call("look_briefly", key=f"hung{n}", gated=True) for n in range(4)]
    calls = *hung, call("pay_briefly", key="slow", gated=True), call("look_briefly", key="quick")
    task = rig.ask("hung", *calls)
    (hold,) = rig.holds(task)
    assert (hold.kind, hold.capability) == ("interrupted", "pay_briefly")
    assert "timed out after 1 seconds" in hold.reason
    rig.release("slow")
    *failed, late, quick = rig.output(task).split(" | ")
    assert failed == ["Error: The call failed: it timed out after 1 seconds."] * 4
    assert (late, quick, len(rig.runs("slow"))) == ("done slow", "done quick", 1)


def a_task_that_kills_its_worker_every_time_fails_and_its_neighbour_does_not(rig):
    task = rig.ask("poison", call("crash", key="poison"))
    neighbour = rig.ask("beside it", call("look_beside_poison", key="beside", seconds=2))
    until(lambda: rig.raw.llen("chordal.capabilities.poison") == 2)
    for _ in range(MAX_ATTEMPTS):
        assert pool(rig, "poison").wait(90) == -signal.SIGKILL
        for lease in rig.raw.scan_iter("chordal:worker:*"):  # Spare the wait for it to run out.
            if rig.raw.get(lease) == b"chordal.capabilities.poison":
                rig.raw.delete(lease)
        rig.raw.zadd("chordal:due", {f"step|1.0|{task}": 0, f"step|1.0|{neighbour}": 0}, xx=True)
    with pytest.raises(TaskFailed, match=f"crash was tried {MAX_ATTEMPTS} times.*worker was lost"):
        rig.output(task)
    assert len(rig.runs("poison")) == MAX_ATTEMPTS
    pool(rig, "poison")
    assert rig.output(neighbour) == "done beside"


SCENARIOS = (
    a_killed_workers_turn_runs_elsewhere,
    a_killed_workers_reads_rerun_and_its_side_effects_wait_for_a_person,
    a_frozen_workers_late_result_settles_the_hold,
    a_call_that_outlasts_leases_runs_once_even_if_it_holds_the_gil,
    hung_calls_leave_the_pool_and_a_hung_side_effect_is_interrupted,
    a_task_that_kills_its_worker_every_time_fails_and_its_neighbour_does_not,
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("workers")) as rig, ThreadPoolExecutor(10) as threads:
        rig.start().client.catalog()
        yield rig, {scenario: threads.submit(scenario, rig) for scenario in SCENARIOS}


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_that(outcomes, scenario):
    outcomes[1][scenario].result()


def test_none_of_it_leaks_a_key(outcomes):
    rig, futures = outcomes
    until(lambda: all(future.done() for future in futures.values()))
    rig.assert_no_leaks()


def test_sigterm_finishes_what_runs_and_takes_nothing_new(tmp_path):
    with Rig(tmp_path) as rig:
        worker, go = rig.start_as_one().workers["tasks"], threading.Event()
        turn = rig.submit("in a turn", lambda _: go.wait(90) and "answered", search=0)
        paying = rig.ask("in a call", call("pay", key="draining", gated=True))
        rig.started("draining")
        until(lambda: rig.model.seen("in a turn"))
        worker.terminate()
        until(lambda: "Warm shutdown" in worker.log)
        assert rig.client.status()["queues"]["chordal.capabilities"]["running"] == 1

        go.set()
        assert rig.output(turn) == "answered"
        until(lambda: not rig.raw.keys("chordal:taken:chordal.tasks*"))
        until(lambda: not rig.raw.info("clients")["blocked_clients"])  # Its last wait for work.
        rig.submit("too late", search=0)
        assert worker.poll() is None
        rig.release("draining")
        assert worker.wait(90) == 0
        assert rig.client.task(paying).results["1.0"].content == "done draining"
        assert rig.client.status()["queues"]["chordal.tasks"] == {
            "queued": 2,  # The new task, and the turn after the call.
            "running": 0,
            "workers": 0,
        }
        assert not rig.raw.keys("chordal:taken:*")

"""Replaying ended tasks: what the report says, and that nothing real runs."""

import json
import subprocess
import sys

import pytest

from chordal import InvalidInput, NotFound, TaskFailed, replay
from chordal_workers.testing.cluster import WAIT_SECONDS, Cluster, until
from chordal_workers.testing.model import Refusal, call

CODE = """
import chordal
from chordal import Hook, capability

def ran(what):
    with open("ran.log", "a") as file:
        print(what, file=file)

@capability(effect="read")
def look(order: int, detail: bool = False) -> str:
    "Look an order up."
    ran("look")
    return f"order {order} is late"

@capability()
def refund(order: int) -> str:
    "Refund."
    ran("refund")
    return "refunded"

@capability(effect="write", ask=lambda call, cents: "it is a lot" if cents > 100 else None)
def credit(cents: int) -> str:
    "Credit."
    ran("credit")
    return "credited"

@chordal.agent()
async def coded(turn, order: int) -> str:
    "Looks."
    await turn.once(lambda: ran("once"))
    return await turn.call("look", order=order)

class Wrap(Hook):
    def initialize(self, turn):
        ran("hook")
        turn.show("tier", "A gold customer.")

    def terminate(self, turn, outcome):
        return outcome.replace(output={"wrapped": outcome.output})
"""
PROJECT = """
capabilities: [desk]
policy: {autonomy: proactive}
models:
  scripted: {price: {input: 1000, output: 1000}}
  dear: {price: {input: 3000, output: 3000}}
agents:
  support: {system: Be kind., capabilities: [look, refund, credit], hooks: [desk:Wrap]}
  planner: {evaluator: plan, capabilities: [refund], next: closer}
  scanned: {capabilities: [look], hooks: [secret_scan]}
  closer: {search: 0, output: "done: bool"}
"""


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    files = {"desk.py": CODE, "chordal.yaml": PROJECT}
    with (
        Cluster(tmp_path_factory.mktemp("replay"), files) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"):
            patch.setenv(name, cluster.environment[name])
        yield cluster.start_as_one()


def record(desk, prompt, *replies, holds=0, agent="support", **fields):
    task_id = desk.submit(prompt, *replies, agent=agent, **fields)
    for _ in range(holds):
        desk.client.approve(desk.holds(task_id)[0].id)
    desk.client.result(task_id, WAIT_SECONDS)
    return task_id


def world(desk):
    until(lambda: not desk.client.status()["unarchived"])
    tasks = [(task, len(desk.client.task(task.id).events)) for task in desk.client.tasks()]
    ran = (desk.project / "ran.log").read_text()
    return ran, tasks, desk.client.holds(), desk.client.tenants()


def test_a_replay_reports_what_changed_and_runs_nothing(desk, unique):
    desk.run(f"Earlier {unique[::-1]}", "Hello.", conversation=unique, tenant="a", search=0)
    replies = call("look", order=1), call("refund", order=1), "Refunded."
    task_id = record(desk, unique, *replies, holds=1, conversation=unique, tenant="a")
    before = world(desk)
    calls = [call("look", detail=False, order=1.0), call("refund", order=2)]
    desk.model.script(unique, calls, "I could not.")
    report = replay(desk.client, [task_id], system="Be strict.", model="dear")

    assert world(desk) == before
    last = desk.model.seen(unique)[-1]
    system, earlier, *_, found, missing = (each["content"] for each in last["messages"])
    assert (last["model"], earlier) == ("dear", f"Earlier {unique[::-1]}")
    assert system == "Be strict.\n\nA gold customer."
    assert (found, "no recorded result" in missing) == ("order 1 is late", True)
    data = report.plain()
    assert [(each["before"]["output"], each["after"]["output"]) for each in data["answers"]] == [
        ("Refunded.", "I could not.")
    ]
    ((added,), (dropped,)) = (data["calls"][0][side] for side in ("added", "dropped"))
    assert (added["arguments"], added["recorded"]) == ({"order": 2}, False)
    assert dropped["arguments"] == {"order": 1}
    assert [(each["fate"], each["before"]) for each in data["holds"]] == [("held", None)]
    assert data["cost"]["after"]["cost"] == pytest.approx(2 * data["cost"]["before"]["cost"])


def test_the_same_replies_change_nothing(desk, unique):
    replies = call("credit", cents=500), call("refund", order=1), "Done."
    report = replay(desk.client, [record(desk, unique, *replies, holds=2)])
    assert (len(report.tasks), report.changed) == (1, [])
    assert "held (as before) credit" in str(report)


def test_a_new_policy_alone_asks_no_model_unless_it_refuses_a_call(desk, unique):
    calls = call("look", order=1), call("credit", cents=5), call("credit", cents=500)
    task_id = record(desk, unique, [*calls, call("refund", order=1)], "Done.", holds=2)
    asked = len(desk.model.requests)
    policy = {"ask": ["look"], "allow": ["refund"]}
    (task,) = replay(desk.client, [task_id], policy=policy).changed
    assert [(was, call.fate) for call, was in task.rulings] == [
        ("run", "held"),
        ("run", "perhaps held"),
        ("held", "held"),
        ("held", "run"),
    ]
    assert len(desk.model.requests) == asked
    (task,) = replay(desk.client, [task_id], policy={"deny": ["refund"]}).changed
    assert (task.asked_model, task.after.calls[-1].fate) == (True, "refused")


def test_an_agent_in_code_is_ruled_on_but_never_run(desk):
    task_id = desk.client.run(agent="coded", input={"order": 3})["id"]
    before = world(desk)
    (task,) = replay(desk.client, [task_id], model="dear", policy={"ask": ["look"]}).tasks
    assert (task.asked_model, task.after.calls[0].fate, world(desk)) == (False, "held", before)


def test_a_plan_and_a_hand_off_are_replayed(desk, unique):
    def reply(request):
        if "done" in request["messages"][0]["content"]:
            return '{"done": true}'
        plan = {"calls": [{"id": "a", "capability": "refund", "arguments": {"order": 1}}]}
        return json.dumps(plan)

    task_id = record(desk, unique, reply, "Refunded.", holds=1, agent="planner")
    before = world(desk)
    (task,) = replay(desk.client, [task_id]).tasks
    assert (task.after.output, task.changed, world(desk)) == ({"done": True}, False, before)
    assert [(call.fate, call.recorded) for call in task.after.calls] == [("held", True)]


def test_a_message_that_was_said_to_the_task_is_said_again(desk, unique):
    task_id = desk.submit(unique, call("refund", order=1), agent="support")
    desk.holds(task_id)
    desk.model.script(f"Stop {unique}", "Stopped.")
    desk.client.say(task_id, f"Stop {unique}")
    desk.client.result(task_id, WAIT_SECONDS)
    (task,) = replay(desk.client, [task_id]).tasks
    assert (task.after.output, task.changed) == ("Stopped.", False)


def test_what_cannot_be_replayed_is_skipped_with_its_reason(desk, unique):
    ids = [record(desk, unique, "Done.") for _ in range(2)]
    report = replay(desk.client, ids, max_cost=0.001, concurrency=1)
    assert report.skipped == {ids[1]: "the replay reached its cost limit"}
    desk.model.script(unique, Refusal(401, "wrong key"))
    assert "wrong key" in replay(desk.client, ids[:1]).skipped[ids[0]]
    with pytest.raises(NotFound):
        replay(desk.client, ["absent"])
    with pytest.raises(InvalidInput, match="Unknown section 'costs'"):
        replay(desk.client, ids, sections=["costs"])


def test_a_failure_of_the_secret_scan_is_not_taken_for_a_change(desk, unique):
    replies = call("look", order=1), f"It is key-{unique}."
    task_id = desk.submit(unique, *replies, agent="scanned", secrets={"key": f"key-{unique}"})
    with pytest.raises(TaskFailed, match="secret scan"):
        desk.client.result(task_id, WAIT_SECONDS)
    report = replay(desk.client, [task_id])
    assert not report.changed and "secret_found" in report.skipped[task_id]


def test_the_command_prints_the_chosen_sections_as_text(desk, unique):
    record(desk, unique, "Yes.", tenant=unique)
    desk.model.script(unique, "\x1b[2JNo.")
    arguments = ["eval", "replay", "--tenant", unique, "--section", "answers,cost"]
    command = [sys.executable, "-m", "chordal_workers", *arguments]
    printed = subprocess.check_output(command, cwd=desk.project, env=desk.environment, text=True)
    assert "1 of 1 replayed tasks changed." in printed
    assert "- Yes.\n    + \\x1b[2JNo." in printed
    assert ("Cost" in printed, "Holds" in printed) == (True, False)

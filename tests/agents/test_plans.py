from datetime import date

import pytest

from chordal import InvalidInput, Plan, TaskFailed
from chordal_workers.testing.cluster import WAIT_SECONDS
from chordal_workers.testing.model import call


def step(id, capability, *after, **arguments):
    return {"id": id, "capability": capability, "arguments": arguments, "after": after}


def result_of(path):
    return {"$result": path}


def output(office, task_id):
    return office.client.result(task_id, WAIT_SECONDS)["output"]


def test_layers_run_side_by_side_and_results_keep_their_types(office, unique):
    asked = len(office.model.requests)
    calls = [
        step("sum", "add", a=result_of("order.lines.1"), b=1),
        step("order", "same", "left", "right", value={"lines": [3, 4]}),
        step("left", "meet", room=unique, count=2),
        step("right", "meet", room=unique, count=2),
        step("digits", "same", value="5"),
        step("both", "same", value=[result_of("digits"), result_of("sum")]),
        step("text", "same", value={"$join": ["total ", result_of("sum")]}),
    ]
    sent = office.celery.send_task("chordal.run_plan", [calls], queue="chordal.tasks")
    result = sent.get(WAIT_SECONDS)
    assert (result["output"]["both"], result["output"]["text"]) == (["5", 5], "total 5")
    assert (result["turns"], len(office.model.requests)) == (0, asked)


def test_a_single_call_is_a_plan_and_a_chain_goes_on_after_it(office):
    def plan(*args, **kwargs):
        return office.celery.signature("chordal.run_plan", args, kwargs, queue="chordal.tasks")

    then = office.celery.signature("chordal.run", kwargs={"search": 0}, queue="chordal.tasks")
    chain = plan({"capability": "add", "arguments": {"a": 1, "b": 2}}) | then
    assert chain.delay().get(WAIT_SECONDS)["output"] == '{"1":3}'
    with pytest.raises(Exception, match="cycle: a -> a"):
        plan(calls=[step("a", "fail", "a")]).delay().get(WAIT_SECONDS)


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([step("a", "same", value=result_of("b")), step("b", "fail", "a")], "cycle: a -> b -> a"),
        ([step("first", "fail"), step("b", "fail", "frist")], "Did you mean 'first'"),
        ([step("a", "fail"), step("a", "fail")], "two calls have the id 'a'"),
        ([step("a", "ad")], "Did you mean 'add'"),
        ([step("a", "add", a=1)], "Call 'a' of add: .*b"),
        ([step("a", "same", value={"$result": 3})], "write .*result"),
    ],
)
def test_a_wrong_plan_is_refused_at_submission(office, calls, message):
    with pytest.raises(InvalidInput, match=message):
        office.client.submit_plan(calls)


def test_numbers_and_dates_as_yaml_reads_them_are_accepted(office):
    calls = [{"capability": "same", "arguments": {"value": date(2027, 1, 2)}}]
    calls.append(step(2, "same", 1, value=(result_of("1"),)))
    assert output(office, office.client.submit_plan(calls))["2"] == ["2027-01-02"]


def test_a_failure_stops_only_what_depends_on_it(office):
    calls = [step("a", "fail"), step("b", "same", "a", value=1), step("c", "same", value=1)]
    task_id = office.client.submit_plan([*calls, step("d", "same", "c", value=1)])
    with pytest.raises(TaskFailed, match=r"a: out of paper\nNot run: b.\nSucceeded: c, d"):
        output(office, task_id)


def test_one_hold_shows_what_the_preview_showed_and_covers_every_call(office, unique):
    calls = [
        step("sum", "add", a=1, b=2),
        step("tag", "tag", repo=unique),
        step("large", "pay", "tag", to="ops", cents=5000),
        step("small", "pay", to="ops", cents=result_of("sum")),
    ]
    radius = office.client.scope(calls)
    assert (radius.unasked, radius.touches, radius.reversible) == (False, (unique,), False)
    assert office.client.tasks(text="Dry run: Plan: ")[0].state == "succeeded"
    task_id = office.client.submit_plan(Plan(calls=calls, hold_seconds=1800))
    (hold,) = office.holds(task_id)
    assert hold.radius == radius
    assert f"write; reversible, local; touches {unique}" in hold.preview
    assert (hold.expires_at - hold.created_at).total_seconds() == 1800
    assert not office.client.task(task_id).find("called")
    office.client.approve(hold.id, "ops")
    assert output(office, task_id)["small"] == "paid 3 to ops, approved by ops"
    assert len(office.client.task(task_id).holds) == 1


def test_a_value_that_the_approver_never_saw_can_still_be_held(office):
    calls = [step("sum", "add", a=5000, b=1), step("pay", "pay", to="x", cents=result_of("sum"))]
    task_id = office.client.submit_plan(calls)
    office.client.approve(office.holds(task_id)[0].id)
    (hold,) = office.holds(task_id)
    assert (hold.reason, hold.arguments["cents"]) == ("it is large", 5001)
    office.client.cancel(task_id)


def test_it_is_asked_again_if_things_have_moved_and_not_raised_twice(office, unique):
    plan = Plan(calls=[step("tag", "tag", repo=unique)], key=unique)
    task_id = office.client.submit_plan(plan)
    (first,) = office.holds(task_id)
    assert office.client.submit_plan(plan) == task_id
    twin = office.celery.send_task("chordal.run_plan", [plan.plain()], queue="chordal.tasks")
    with pytest.raises(Exception, match=f"already open: task {task_id}"):
        twin.get(WAIT_SECONDS)
    (office.project / f"{unique}.head").write_text("moved")
    office.client.approve(first.id)
    (second,) = office.holds(task_id)
    assert "moved" in second.reason
    office.client.deny(second.id, "ops", "not today")
    with pytest.raises(TaskFailed, match="denied by ops: not today"):
        output(office, task_id)
    assert office.client.submit_plan(plan) != task_id


def test_a_denied_call_refuses_the_whole_plan(office):
    task_id = office.client.submit_plan([step("a", "same", value=1), step("b", "shred", name="x")])
    with pytest.raises(TaskFailed, match="the policy denies shred"):
        output(office, task_id)
    assert not office.client.task(task_id).find("called")


def test_a_capability_can_return_a_plan_which_the_agents_only_binds(office, unique):
    task_id = office.submit(unique, call("release", repo="lib"), capabilities=["release"])
    (hold,) = office.holds(task_id)
    assert hold.task_id != task_id
    office.client.approve(hold.id)
    assert output(office, task_id) == '{"tag":"tagged lib"}'
    bound = office.run(unique, agent="reader", capabilities=["release"])["output"]
    assert "tag is not in the agent's `only`" in bound


def test_the_command_shows_a_subtasks_hold(office):
    (office.project / "plan.yaml").write_text("capability: release\narguments: {repo: app}\n")
    command = office.spawn("chordal_workers", "plan", "plan.yaml")
    assert command.wait() == 3
    assert "the plan needs approval" in command.log
    assert "touches app" in command.log

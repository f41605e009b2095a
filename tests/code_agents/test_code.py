import signal

import pytest

import chordal
from chordal import InvalidInput, TaskFailed
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import Refusal, call, echo


def output(cluster, task):
    return cluster.client.result(task, 30)["output"]


def run(cluster, agent, prompt=None, **input):
    return output(cluster, cluster.client.submit(prompt, agent=agent, input=input or None))


def test_an_agent_takes_its_name_description_and_types_from_the_function(cluster):
    made = cluster.client.catalog().agents["refunds"]
    assert made.description == "Refund an order."
    assert made.input["properties"]["order"] == {"description": "Its number.", "type": "string"}
    assert (made.input["required"], made.output["required"]) == (["order"], ["order", "cents"])
    with pytest.raises(InvalidInput, match="cents"):
        cluster.client.submit(agent="refunds", input={"order": "A", "cents": "many"})


def test_the_decorator_names_what_is_wrong():
    with pytest.raises(InvalidInput, match="takes an `async def`"):
        chordal.agent()(lambda turn: None)

    async def fine(turn): ...

    with pytest.raises(InvalidInput, match="Did you mean 'limits'"):
        chordal.agent(limit={})(fine)


def test_a_call_is_held_and_the_code_gets_the_value_of_the_edited_call(cluster, lines, unique):
    task = cluster.client.submit(agent="refunds", input={"order": unique})
    (hold,) = cluster.holds(task)
    assert (hold.capability, hold.arguments) == ("refund", {"order": unique, "cents": 500})
    cluster.client.approve(hold.id, arguments={"order": unique, "cents": 300})
    assert output(cluster, task) == {"order": unique, "cents": 300}
    assert lines(unique) == ["300"]


def test_a_denial_raises_in_a_subtask_too(cluster, lines, unique):
    given = {"name": "refunds", "arguments": {"order": unique}}
    task = cluster.client.submit(agent="caller", input=given, tenant=unique)
    (hold,) = cluster.holds(task)
    cluster.client.deny(hold.id)
    assert output(cluster, task) == {"order": unique, "cents": 0}
    assert (hold.tenant, lines(unique)) == (unique, [])


def test_a_map_is_one_chord_and_keeps_the_items_that_worked(cluster):
    task = cluster.client.submit(agent="squares", input={"count": 200})
    assert output(cluster, task) == ["unlucky" if n == 13 else n * n for n in range(200)]
    assert {event.step.split(".")[0] for event in cluster.client.task(task).find("called")} == {"1"}


@pytest.mark.parametrize("value", ["5", 5, None, {"a": [1.5]}])
def test_a_value_keeps_its_type(cluster, value):
    assert run(cluster, "caller", name="repeat", arguments={"value": value}) == value


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("forbidden", {}, "not allowed"),
        ("sqare", {}, "Did you mean 'square'"),
        ("square", {"n": "x"}, "Invalid arguments"),
    ],
)
def test_a_refused_call_raises(cluster, name, arguments, error):
    with pytest.raises(TaskFailed, match=error):
        run(cluster, "caller", name=name, arguments=arguments)


def test_only_binds_the_code(cluster):
    with pytest.raises(TaskFailed, match="not in the agent's `only`"):
        run(cluster, "confined", "go")


def test_a_step_inside_once_is_refused(cluster):
    with pytest.raises(TaskFailed, match="inside `once`"):
        run(cluster, "nests", "go")


def test_code_that_nothing_can_wake_fails_and_says_where(cluster):
    with pytest.raises(TaskFailed, match=r"has waited 0.3 seconds at flows\.py:\d+"):
        run(cluster, "stuck", "go")


def test_a_model_gets_tools_history_and_a_type(cluster, unique):
    cluster.model.script(unique, [call("square", n=4), call("square", n=13)], echo)
    cluster.model.script("Again", "no JSON", '{"order": "A", "cents": 1}')
    result = cluster.run(unique, agent="consults")
    assert result["output"] == ["16 | Error: unlucky", {"order": "A", "cents": 1}]
    requests = cluster.model.seen(unique)
    assert len(requests) == 4
    assert "response_format" in requests[-1]
    assert result["turns"] == 2
    assert result["usage"]["cost"] > 0


def test_a_conversation_is_the_history(cluster, unique):
    cluster.run(f"{unique} one", "first", agent="chat", conversation=unique)
    cluster.run(f"{unique} two", "second", agent="chat", conversation=unique)
    said = [each["content"] for each in cluster.model.seen(f"{unique} two")[0]["messages"]]
    assert said == [f"{unique} one", "first", f"{unique} two"]


def test_a_model_sees_the_tasks_of_its_conversation_that_asked_no_model(cluster, unique):
    fields = {"conversation": unique, "agent": "caller", "idempotency_key": unique}
    for _ in range(2):  # The second only repeats the first.
        cluster.client.run(input={"name": "square", "arguments": {"n": 7}}, **fields)
    cluster.run(unique, conversation=unique, search=0)
    asked, answered, _ = (each["content"] for each in cluster.model.seen(unique)[0]["messages"])
    assert "square" in asked and answered == "49"


def test_a_model_that_is_down_is_waited_for(cluster, unique):
    replies = iter([Refusal(503), "up"])
    assert cluster.run(unique, lambda _: next(replies), agent="chat")["output"] == "up"


def test_the_code_cannot_catch_a_limit(cluster, unique):
    with pytest.raises(TaskFailed, match="limit of 3 turns"):
        cluster.run(unique, agent="endless", limits={"turns": 3})
    assert len(cluster.model.seen(unique)) == 3


def test_nor_can_it_catch_a_request_that_the_limit_cannot_pay_for(cluster, unique):
    with pytest.raises(TaskFailed, match=r"cost limit of \$0.001.*the next request"):
        cluster.run(unique, agent="endless", limits={"cost": 0.001, "seconds": 20})
    assert not cluster.model.seen(unique)


def test_questions_are_held_side_by_side(cluster):
    task = cluster.client.submit("go", agent="asks")
    size, count = cluster.holds(task, 2)
    assert (size.kind, size.reason, size.choices) == ("question", "Size?", ("S", "L"))
    cluster.client.answer(count.id, 3)
    cluster.client.answer(size.id, "L")
    assert output(cluster, task) == ["L", 3]


def test_code_that_blocks_stalls_no_other_task(cluster, lines, unique):
    blocked = cluster.client.submit(unique, agent="blocks")
    until(lambda: lines(unique))
    assert run(cluster, "squares", count=3) == [0, 1, 4]
    (cluster.project / f"{unique}.free").touch()
    assert output(cluster, blocked) == "free"


def test_a_retry_keeps_what_was_done_and_makes_the_failed_call_again(cluster, unique):
    task = cluster.client.submit(unique, agent="mends")
    with pytest.raises(TaskFailed, match="not yet"):
        output(cluster, task)
    (cluster.project / f"{unique}.mended").touch()
    retry = cluster.client.retry(task)
    cluster.client.signal(retry, "go", 1)
    token = cluster.client.task(task).find("called")[0].arguments["value"]
    assert output(cluster, retry) == ["worked", 1, token]


def test_a_new_worker_replays_what_is_the_same_and_fails_what_changed(
    cluster, lines, waiting, unique
):
    version = cluster.project / f"{unique}-c.version"
    version.write_text("2")
    same = cluster.client.submit(unique, agent="recorded")
    changed = cluster.client.submit(f"{unique}-c", agent="changes")
    waiting(same), waiting(changed)
    assert lines(unique) == ["started", "failed"]  # One worker runs the function once.
    version.write_text("3")
    cluster.workers["tasks"].stop(signal.SIGTERM)
    cluster.start("tasks")
    for task in (same, changed):
        cluster.client.signal(task, "go")

    _, secret, caught, tokens = output(cluster, same)
    assert (secret, caught, len({*tokens})) == ("[redacted SHOP_KEY]", "missing", 10)
    assert lines(unique) == ["started", "failed", "started"]
    with pytest.raises(TaskFailed, match=r'Step 1.0 was square\({"n":2}\).* square\({"n":3}\)'):
        output(cluster, changed)
    assert len(cluster.client.task(changed).find("called")) == 1
    assert not lines(f"{unique}-c")

    version.write_text("2")  # With the old code back, a retry goes on, and has the signal.
    output(cluster, cluster.client.retry(changed))
    assert lines(f"{unique}-c") == ["went on"]


def test_code_that_an_overtaken_question_ends_runs_again_on_the_message(cluster, unique):
    task = cluster.client.submit(unique, agent="asks", conversation=unique)
    cluster.holds(task, 2)
    cluster.client.say(task, "Start over.")
    for hold in cluster.holds(task, 2):
        cluster.client.answer(hold.id, "S")
    assert output(cluster, task) == ["S", "S"]
    assert cluster.client.task(task).prompt == "Start over."
    said = [each.content for each in cluster.client.transcript(unique)]
    assert said == [unique, "Start over.", '["S","S"]']
    assert "got no answer" in cluster.client.task(task).reopened.answer

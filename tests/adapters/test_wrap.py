import json
import threading
from pathlib import Path

import pytest

import chordal
from chordal import InvalidInput, TaskFailed
from chordal_workers.testing.cluster import Cluster, until
from chordal_workers.testing.model import Refusal, call, echo

PROJECT = Path(__file__).parent / "project"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    files = {path.name: path.read_text() for path in PROJECT.iterdir() if path.is_file()}
    with Cluster(tmp_path_factory.mktemp("sdks"), files) as cluster:
        yield cluster.start()


@pytest.fixture(params=["pydantic", "openai"])
def sdk(request):
    return request.param


def output(cluster, task):
    return cluster.client.result(task, 25)["output"]


def lines(cluster, name):
    path = cluster.project / f"{name}.log"
    return path.read_text().splitlines() if path.exists() else []


def test_tools_are_calls_and_requests_are_turns(cluster, sdk, unique):
    calls = [call("look_up", order="A"), call("look_up", order="B")]
    result = cluster.run(unique, calls, agent=sdk, tenant="acme")
    assert result["output"].count("acme") == 2
    assert result["turns"] == len(cluster.model.seen(unique)) == 2
    assert result["usage"]["cost"] == pytest.approx(result["usage"]["total_tokens"] / 1000)
    assert result["usage"]["total_tokens"] > 0
    progress = cluster.client.task(result["id"])
    assert [event.step for event in progress.find("called")] == ["1.0", "1.1"]
    assert json.loads(progress.results["1.0"].content) == {"order": "A", "tenant": "acme"}


def test_an_unmarked_tool_is_held_and_can_be_edited_or_denied(cluster, sdk, unique):
    calls = [call("refund", order=unique, cents=n) for n in (1, 2, 3)]
    task = cluster.submit(unique, calls, agent=sdk)
    plain, edited, denied = cluster.holds(task, 3)
    assert (plain.capability, plain.arguments) == ("refund", {"order": unique, "cents": 1})
    cluster.client.approve(plain.id)
    cluster.client.approve(edited.id, arguments={"order": unique, "cents": 20})
    cluster.client.deny(denied.id, note="too much")
    first, second, third = output(cluster, task).split(" | ")
    assert (first, second.endswith("]\nrefunded 20"), "too much" in third) == (
        "refunded 1",
        True,
        True,
    )
    assert sorted(lines(cluster, unique)) == ["1", "20"]


def test_a_tool_that_requires_approval_is_held_though_the_policy_allows_it(cluster, sdk, unique):
    task = cluster.submit(unique, call("sign", order="A"), agent=sdk)
    cluster.client.approve(cluster.holds(task)[0].id)
    assert output(cluster, task) == "signed"


def test_a_pydantic_tool_can_ask_for_approval_or_a_retry(cluster, unique):
    task = cluster.submit(unique, [call("look_closely"), call("look_again")], agent="pydantic")
    cluster.client.approve(cluster.holds(task)[0].id)
    seen, retry = output(cluster, task).split(" | ")
    assert (seen, "name an order" in retry) == ("seen", True)


def test_a_side_effect_that_raised_is_not_repeated_unasked(cluster, sdk, unique):
    payment = call("pay", order=unique, outcome="raise")
    task = cluster.submit(unique, payment, payment, agent=sdk)
    (hold,) = cluster.holds(task)
    assert "may already have taken effect" in hold.reason
    assert lines(cluster, unique) == ["paid"]


def test_a_retry_goes_on_with_a_held_tool(cluster, sdk, unique):
    task = cluster.submit(unique, call("refund", order=unique, cents=7), agent=sdk)
    cluster.holds(task)
    cluster.client.cancel(task)
    retry = cluster.client.retry(task)
    cluster.client.approve(cluster.holds(retry)[0].id)
    assert output(cluster, retry) == "refunded 7"
    assert len(cluster.model.seen(unique)) == 2


@pytest.mark.parametrize(
    ("limits", "error"), [({"turns": 2}, "2 turns"), ({"cost": 0.001}, "cost")]
)
def test_limits_hold(cluster, sdk, unique, limits, error):
    with pytest.raises(TaskFailed, match=f"reached its .*{error}"):
        cluster.run(unique, *[call("look_up", order="A")] * 5, agent=sdk, limits=limits)
    assert len(cluster.model.seen(unique)) <= 2


def billed(bill, length=100_000):
    """A provider that counts a token for four bytes, and keeps to a cap."""

    def reply(request):
        prompt = len(json.dumps([request["messages"], request.get("tools")])) // 4
        cap = request.get("max_completion_tokens") or request.get("max_tokens") or length
        bill.append(prompt + min(cap, length))
        usage = {"prompt_tokens": prompt, "completion_tokens": min(cap, length)}
        usage["total_tokens"] = bill[-1]
        finish = "length" if cap < length else "stop"
        return {"content": "Once upon", "finish_reason": finish, "usage": usage}

    return reply


@pytest.mark.parametrize(("shared", "stream"), [(False, False), (True, True)])
def test_a_reply_is_cut_off_where_a_limit_or_a_budget_ends(cluster, sdk, unique, shared, stream):
    bill, fields = [], {"agent": sdk, "tenant": unique, "stream": stream}
    if shared:
        cluster.client.set_tenant(unique, budget={"cost": 3})
    else:
        fields["limits"] = {"cost": 3}
    with pytest.raises(TaskFailed, match=r"\$3.*cut off"):
        cluster.run(unique, billed(bill), **fields)
    assert 2850 < sum(bill) <= 3150


def test_a_stream_asks_for_its_usage_unless_the_server_refuses(cluster, unique):
    def reply(request):
        return Refusal(400, "Unknown: stream_options") if "stream_options" in request else "Done."

    assert cluster.run(unique, reply, agent="openai", stream=True)["output"] == "Done."
    asked = [request.get("stream_options") for request in cluster.model.seen(unique)]
    assert asked == [{"include_usage": True}, None]


def test_a_server_that_counts_nothing_does_not_lift_a_limit(cluster, sdk, unique):
    reply = {"content": "word " * 900, "finish_reason": "length", "usage": None}
    task = cluster.submit(unique, reply, agent=sdk, stream=True, limits={"tokens": 2000})
    with pytest.raises(TaskFailed, match="cut off"):
        output(cluster, task)
    assert cluster.client.task(task).usage.completion_tokens > 900


def test_a_cut_off_reply_that_the_sdk_rejects_is_paid_for(cluster, unique):
    def reply(_request):
        cap = cluster.model.bodies[-1].get("max_output_tokens", 500)
        usage = {"input_tokens": 10, "output_tokens": cap, "total_tokens": 10 + cap}
        usage |= {"input_tokens_details": {"cached_tokens": 0}}
        usage |= {"output_tokens_details": {"reasoning_tokens": 0}}
        return {"content": "Once upon", "finish_reason": "length", "usage": usage}

    for limits, error, least in [({"tokens": 1000}, "cut off", 950), ({}, "incomplete", 510)]:
        task = cluster.submit(unique, reply, agent="responses", limits=limits)
        with pytest.raises(TaskFailed, match=error):
            output(cluster, task)
        assert least <= cluster.client.task(task).usage.total_tokens <= 1000


def test_a_cap_above_the_models_maximum_is_left_out(cluster, sdk, unique):
    def reply(request):
        return Refusal(400) if request.keys() & {"max_tokens", "max_completion_tokens"} else "Done."

    assert cluster.run(unique, reply, agent=sdk, limits={"tokens": 50_000})["output"] == "Done."
    assert len(cluster.model.seen(unique)) == 2


def test_a_prompt_that_the_tenants_budget_cant_pay_for_is_not_sent(cluster, sdk, unique):
    cluster.client.set_tenant(unique, budget={"tokens": 1000})
    with pytest.raises(TaskFailed, match="too little is left"):
        cluster.run(unique + " word" * 2000, agent=sdk, tenant=unique)
    assert not cluster.model.seen(unique)


def test_a_cancelled_request_is_not_charged_for_a_reply_that_never_came(cluster, sdk, unique):
    cluster.client.set_tenant(unique, budget={"tokens": 100_000})
    over = threading.Event()
    task = cluster.submit(unique, lambda _: str(over.wait(60)), agent=sdk, tenant=unique)
    until(lambda: cluster.model.seen(unique))
    cluster.client.cancel(task)
    spent = until(lambda: cluster.client.tenant(unique).spending.tokens)
    over.set()
    usage = until(lambda: (used := cluster.client.task(task).usage).total_tokens and used)
    assert (usage.completion_tokens, usage.total_tokens) == (1, spent)


def test_text_is_streamed(cluster, sdk, unique):
    text = "one two three four five six seven eight"
    task = cluster.submit(unique, call("sign", order="A"), text, agent=sdk, stream=True)
    pieces = []
    for event in cluster.client.events(task, timeout=60):
        if event.type == "held":
            cluster.client.approve(event.data["hold"]["id"])
        pieces += [event.data["text"]] if event.type == "text" else []
    assert len(pieces) > 1
    assert "".join(pieces) == output(cluster, task) == text


def test_an_outage_is_waited_out_and_a_refusal_fails(cluster, sdk, unique):
    replies = iter([Refusal(503), "up"])
    assert cluster.run(unique, lambda _: next(replies), agent=sdk)["output"] == "up"
    with pytest.raises(TaskFailed, match="no such model"):
        cluster.run(f"bad {sdk}", Refusal(400, "no such model"), agent=sdk)


def test_a_conversation_goes_on(cluster, sdk, unique):
    cluster.run(f"{unique} one", "first", agent=sdk, conversation=unique)
    cluster.run(f"{unique} two", "second", agent=sdk, conversation=unique)
    said = [each["content"] for each in cluster.model.seen(f"{unique} two")[0]["messages"]]
    assert said == [f"{unique} one", "first", f"{unique} two"]


def test_a_message_overtakes_holds_and_the_agent_runs_again_on_it(cluster, sdk, unique):
    refund, history = call("refund", order=unique, cents=1), [{"role": "user", "content": "Hi."}]
    task = cluster.submit(f"{unique} one", refund, refund, "I stopped.", agent=sdk, history=history)
    cluster.holds(task)
    cluster.client.say(task, cluster.model.script(f"{unique} two", refund))
    (hold,) = until(lambda: (now := cluster.client.task(task)).reopened and now.open_holds)
    said = [each["content"] for each in cluster.model.seen(f"{unique} two")[0]["messages"]]
    assert said[-2:] == ["I stopped.", f"{unique} two"] and "Hi." in str(said[0])
    assert not lines(cluster, unique)
    cluster.client.approve(hold.id)
    assert output(cluster, task) == "refunded 1"


def test_the_model_gets_the_files_of_the_task(cluster, sdk, unique):
    files = [chordal.File("a,b", "rows.csv"), chordal.File(b"\x89PNG\r\n\x1a\n", "dot.png")]
    cluster.run(unique, "seen", agent=sdk, files=files)
    text, image = cluster.model.seen(unique)[0]["messages"][-1]["content"]
    assert '<file name="rows.csv">\na,b' in text["text"]
    assert image["image_url"]["url"].startswith("data:image/png;base64,iVBOR")


def test_the_tools_of_an_mcp_server_meet_the_policy(cluster, sdk, unique):
    zones = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    calls = [call("convert_time", **zones), call("get_current_time", timezone="UTC")]
    task = cluster.submit(unique, calls, agent=f"{sdk}_clock")
    (hold,) = cluster.holds(task)
    assert hold.capability == "get_current_time"
    cluster.client.approve(hold.id)
    converted, now = output(cluster, task).split(" | ")
    assert "21:00" in converted
    assert "day_of_week" in now


def test_hand_offs_and_guardrails_of_openai_agents(cluster, unique):
    replies = (call("transfer_to_shop"), call("refund", order=unique, cents=4), echo)
    task = cluster.submit(unique, *replies, agent="desk")
    cluster.client.approve(cluster.holds(task)[0].id)
    assert output(cluster, task) == "refunded 4"
    with pytest.raises(TaskFailed, match="InputGuardrailTripwireTriggered"):
        cluster.run("Something rude.", call("look_up", order="A"), agent="desk")


def test_a_payment_cut_off_by_a_crash_goes_to_a_person(cluster, unique):
    tasks = {}
    for sdk in ("pydantic", "openai"):
        order = f"{unique}-{sdk}"
        tasks[order] = cluster.submit(order, call("pay", order=order, outcome="die"), agent=sdk)
    cluster.workers["capabilities"].wait(60)
    cluster.start("capabilities")
    for order, task in tasks.items():
        (hold,) = cluster.holds(task)
        assert hold.kind == "interrupted"
        cluster.client.answer(hold.id, "it went through")
        assert output(cluster, task) == "it went through"
        assert lines(cluster, order) == ["paid"]


def test_wrap_refuses_what_would_escape_the_policy():
    import agents

    with pytest.raises(InvalidInput, match="takes an Agent of"):
        chordal.wrap(object())
    shell = agents.LocalShellTool(executor=str)
    with pytest.raises(InvalidInput, match="LocalShellTool would run outside the policy"):
        chordal.wrap(agents.Agent("shell", tools=[shell]))
    with pytest.raises(InvalidInput, match="effect"):
        chordal.wrap(agents.Agent("typo"), tools={"look_up": "reed"})


DELEGATIONS = [
    ("pydantic", "consult_pydantic", "question"),
    ("pydantic", "consult_openai", "question"),
    ("openai", "consult_pydantic", "question"),
    ("openai", "consult_openai", "question"),
    ("openai", "shop", "input"),
]


@pytest.mark.parametrize(("outer", "tool", "parameter"), DELEGATIONS)
def test_an_inner_agents_tools_are_held_and_its_usage_counts(
    cluster, unique, outer, tool, parameter
):
    inner = unique[::-1]
    cluster.model.script(inner, [call("look_up", order="A"), call("refund", order=unique, cents=5)])
    task = cluster.submit(unique, call(tool, **{parameter: inner}), agent=f"{outer}_lead")
    (hold,) = cluster.holds(task)
    assert (hold.capability, lines(cluster, unique)) == ("refund", [])
    cluster.client.approve(hold.id)
    result = cluster.client.result(task, 25)
    assert result["output"].endswith("refunded 5")
    assert lines(cluster, unique) == ["5"]
    assert result["turns"] == 4
    assert len(cluster.model.seen(inner)) >= 2
    assert result["usage"]["cost"] == pytest.approx(result["usage"]["total_tokens"] / 1000)


def test_inner_agents_run_side_by_side_within_the_tasks_limits(cluster, sdk, unique):
    questions = [f"{n}{unique[::-1]}" for n in range(2)]
    for question in questions:
        cluster.model.script(question, *[call("look_up", order=question)] * 2)
    calls = [call(f"consult_{sdk}", question=question) for question in questions]
    answers = cluster.run(unique, calls, agent=f"{sdk}_lead")["output"].split(" | ")
    assert [question in answer for question, answer in zip(questions, answers, strict=True)] == [
        True,
        True,
    ]
    with pytest.raises(TaskFailed, match="3 turns"):
        cluster.run(unique, calls, agent=f"{sdk}_lead", limits={"turns": 3})


def test_the_policy_rules_on_a_tool_that_delegates(cluster, sdk, unique):
    inner = unique[::-1]
    delegate = call(f"consult_{sdk}", question=inner)
    said = cluster.run(unique, delegate, agent=f"{sdk}_denied")["output"]
    assert "not allowed" in said
    assert [r for r in cluster.model.seen(inner) if unique not in str(r)] == []


@pytest.mark.parametrize(
    ("kind", "tool"),
    [
        ("unmarked", "consult_pydantic"),
        ("unmarked", "consult_openai"),
        ("lead", "block_on_pydantic"),
        ("lead", "block_on_openai"),
        ("unmarked", "block_in_a_pool"),
        ("unmarked", "block_in_a_thread"),
    ],
)
def test_an_inner_agent_that_would_escape_is_refused(cluster, sdk, unique, kind, tool):
    inner = unique[::-1]
    said = cluster.run(unique, call(tool, question=inner), agent=f"{sdk}_{kind}")["output"]
    assert f"The tool {tool} starts an agent" in said
    assert "delegates" in said
    assert [r for r in cluster.model.seen(inner) if unique not in str(r)] == []


def test_an_agent_that_instructions_or_a_callback_start_is_counted(cluster, sdk, unique):
    result = cluster.run(unique, "Done.", agent=f"{sdk}_briefed")
    assert (result["turns"], len(cluster.model.seen(unique[::-1]))) == (3, 2)
    assert result["usage"]["total_tokens"] == 3 * 15


def test_an_sdks_client_still_works_after_other_code_has_blocked_its_loop(cluster, unique):
    cluster.run(f"Before {unique}", agent="pydantic")
    blocker = cluster.client.submit(agent="blocker", input={"seconds": 1.5})
    until(lambda: blocker in lines(cluster, "blocker"))
    during = [cluster.submit(f"During {n}", agent="pydantic") for n in range(3)]
    assert [output(cluster, task) for task in during] == [f"During {n}" for n in range(3)]
    for n in range(3):
        assert cluster.run(f"After {n}", agent="pydantic")["output"] == f"After {n}"


def test_a_guardrails_requests_count_and_are_made_once(cluster, unique):
    cluster.model.script(f"judge {unique}", "good")
    result = cluster.run(unique, call("touch", name=unique), "Done.", agent="guarded")
    assert result["turns"] == len(cluster.model.seen(unique)) == 3
    assert (cluster.project / unique).exists()


def test_a_guardrails_calls_are_held_and_nothing_runs_before_its_verdict(cluster, unique):
    cluster.model.script(f"judge {unique}", call("report"), "bad")
    task = cluster.submit(unique, call("touch", name=unique), agent="guarded")
    (hold,) = cluster.holds(task)
    assert hold.capability == "report"
    cluster.client.approve(hold.id)
    with pytest.raises(TaskFailed, match="InputGuardrailTripwireTriggered"):
        cluster.client.result(task, 60)
    assert not (cluster.project / unique).exists()


@pytest.mark.parametrize(("verdict", "output"), [("good", "hidden"), ("bad", "refused")])
def test_a_tools_guardrails_count_too(cluster, unique, verdict, output):
    cluster.model.script(f'judge {{"name": "{unique}', verdict)
    result = cluster.run(unique, call("checked", name=unique), agent="checking")
    assert result["output"] == output
    assert result["turns"] == len(cluster.model.seen(unique)) == 3


def test_a_guardrail_that_cannot_be_counted_is_refused(cluster, unique):
    with pytest.raises(TaskFailed, match="The guardrail blocks starts an agent"):
        cluster.run(unique, agent="blocking")
    assert not cluster.model.seen(f"judge {unique}")

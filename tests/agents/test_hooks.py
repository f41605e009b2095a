import json
import threading

import pytest

from chordal import TaskFailed
from chordal_workers.testing.cluster import WAIT_SECONDS
from chordal_workers.testing.model import Refusal, call


def guards(scope, safety):
    both = threading.Barrier(2, timeout=WAIT_SECONDS)

    def reply(request):
        if request["model"] not in ("scope", "safety"):
            return request["messages"][0]["content"]
        both.wait()  # Only requests that are made side by side get past this.
        return json.dumps(scope) if request["model"] == "scope" else safety

    return reply


@pytest.mark.parametrize(
    ("in_scope", "safety", "message"),
    [
        (False, "safe", "scope guard refused"),
        (True, "\n\nunsafe\nS1,S9", r"unsafe \(S1, S9\)"),
        (True, "safe, I suppose", "neither safe nor unsafe"),
        (True, Refusal(400), "safety guard could not judge"),
    ],
)
def test_guards_fail_closed_before_the_agent_is_asked(office, unique, in_scope, safety, message):
    with pytest.raises(TaskFailed, match=message):
        office.run(unique, guards({"in_scope": in_scope, "titles": []}, safety), agent="guarded")
    assert sorted(each["model"] for each in office.model.seen(unique)) == ["safety", "scope"]


def test_a_hook_asks_about_what_the_guard_found_and_no_guard_is_paid_twice(office, unique):
    reply = guards({"in_scope": True, "titles": ["Plans", "Plans 2"]}, "safe")
    task_id = office.submit(unique, reply, agent="guarded")
    (hold,) = office.holds(task_id)
    assert (hold.kind, hold.choices) == ("question", ("Plans", "Plans 2"))
    office.client.answer(hold.id, "Plans 2")
    result = office.client.result(task_id, WAIT_SECONDS)
    assert "Write plainly." in result["output"]
    assert "The page is Plans 2." in result["output"]
    assert result["usage"]["total_tokens"] == 45


def test_checks_send_the_agent_round_again_a_bounded_number_of_times(office, unique):
    def first(request):
        if request["model"] != "judge":
            return "An answer that is far too long."
        polite = "please" in request["messages"][-1]["content"]
        return json.dumps({"passed": polite, "feedback": "Be polite."})

    result = office.run(unique, first, "Go.", "Go, please.", agent="checked")
    assert (result["output"], result["turns"]) == ("Go, please.", 3)
    with pytest.raises(TaskFailed, match=r"failed its check 2 times.*20 characters"):
        office.run(f"{unique}-long", "x" * 30, "y" * 30, agent="checked")


def test_what_the_approver_saw_is_what_runs_and_state_crosses_workers(office, unique):
    task_id = office.submit(unique, call("pay", to="ops", cents=100), agent="hooked")
    (hold,) = office.holds(task_id)
    assert hold.arguments["cents"] == 107
    office.client.approve(hold.id, "ops")
    output = office.client.result(task_id, WAIT_SECONDS)["output"]
    assert output == ["done", "paid 107 to ops, approved by ops"]


def test_an_error_hook_can_answer_in_the_agents_place(office, unique):
    output, _ = office.run(unique, Refusal(400, "no such luck"), agent="hooked")["output"]
    assert output.startswith("sorry: ")
    assert "no such luck" in output

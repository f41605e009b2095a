import json
from threading import Event

import pytest

from chordal import Client, InvalidInput, NotFound, TaskCancelled, TaskFailed, Unavailable
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import Refusal, call, echo
from support.blocking import stores_of
from support.samples import runs

ADD = call("add", a=1, b=2)
REFUND = call("refund", order="A1", cents=5)


def said(request):
    return [message["content"] for message in request["messages"]]


def test_a_conversation_goes_on_from_the_archive_within_its_tenant(cluster, unique):
    fields = {"conversation": unique, "search": 0}
    first = cluster.run(f"{unique} one", "Reply one.", tenant="acme", **fields)
    until(lambda: not stores_of(cluster.client).queries.task(first["id"]))
    cluster.run(f"{unique} other", tenant="globex", **fields)
    cluster.run(f"{unique} two", tenant="acme", **fields)
    _, other, second = map(said, cluster.model.seen(unique))
    assert other == [f"{unique} other"]
    assert second == [f"{unique} one", "Reply one.", f"{unique} two"]


def test_a_conversation_waits_its_turn_and_survives_a_cancelled_call(cluster, unique):
    fields = {"conversation": unique, "capabilities": ["wait_for"]}
    first = cluster.submit(f"{unique} one", call("wait_for", gate=unique), **fields)
    second = cluster.submit(f"{unique} two", **fields)
    until(lambda: runs(cluster, first))
    assert cluster.client.cancel(first, "ops") == "cancelled"
    with pytest.raises(TaskCancelled, match="by ops"):
        cluster.client.result(first)
    cluster.client.result(second)
    (request,) = cluster.model.seen(f"{unique} two")
    _, asked, result, ending, _ = request["messages"]
    assert result["tool_call_id"] == asked["tool_calls"][0]["id"]
    assert ending == {"role": "assistant", "content": "[Cancelled by ops.]"}


def test_submissions_with_one_key_do_the_work_once_for_each_tenant(cluster, unique):
    fields = {"idempotency_key": unique, "capabilities": ["refund"]}
    first, twin = (cluster.submit(unique, REFUND, **fields) for _ in range(2))
    cluster.client.approve(cluster.holds(first)[0].id)
    result = cluster.client.result(first)
    assert cluster.client.result(twin) == result
    until(lambda: not stores_of(cluster.client).queries.task(twin))
    assert cluster.run(unique, **fields) == result
    assert len(cluster.model.seen(unique)) == 2
    assert cluster.run(unique, "Mine.", tenant="acme", **fields)["output"] == "Mine."


@pytest.mark.parametrize(
    ("fields", "message", "turns"),
    [
        ({"limits": {"turns": 2}}, "limit of 2 turns", 2),
        ({"agent": "clerk"}, "limit of 3 turns", 3),
        ({"limits": {"tokens": 20}}, "limit of 20 tokens", 0),
        ({"limits": {"cost": 0.02}, "model": "priced"}, r"cost limit of \$0.02", 2),
        ({"limits": {"cost": 1}}, "no known price", 0),
    ],
)
def test_a_limit_ends_the_task(cluster, unique, fields, message, turns):
    with pytest.raises(TaskFailed, match=message):
        cluster.run(unique, *[ADD] * 9, capabilities=["add"], **fields)
    assert len(cluster.model.seen(unique)) == turns


def test_a_prompt_that_would_pass_the_cost_limit_is_not_sent(cluster, unique):
    fields = {"capabilities": ["digits"], "model": "dear", "limits": {"cost": 0.1}}
    with pytest.raises(TaskFailed, match=r"limit of \$0\.1 \(it spent \$0\.0015\).*would cost"):
        cluster.run(unique, call("digits", count=20_000), **fields)
    assert len(cluster.model.seen(unique)) == 1


def test_a_reply_that_is_cut_at_the_cost_limit_is_paid_for_and_fails_the_task(cluster, unique):
    cut = {"content": "Once upon", "finish_reason": "length"}
    task = cluster.submit(unique, cut, search=0, model="priced", limits={"cost": 0.016})
    with pytest.raises(TaskFailed, match=r"limit of \$0\.016 \(it spent \$0\.015\).*cut off"):
        cluster.client.result(task)
    assert [request["max_tokens"] for request in cluster.model.seen(unique)] == [5]


def test_an_empty_reply_is_asked_for_once_more(cluster, unique):
    assert cluster.run(unique, "", ADD, "", "Done.", capabilities=["add"])["output"] == "Done."
    assert all(said(cluster.model.seen(unique)[1]))
    with pytest.raises(TaskFailed, match="empty, twice in a row"):
        cluster.run(f"{unique} mute", "", " \n", "Too late.", search=0)
    with pytest.raises(TaskFailed, match="limit of 1 turn with an empty reply"):
        cluster.run(f"{unique} brief", "", search=0, limits={"turns": 1})


def test_an_answer_in_the_last_allowed_turn_succeeds(cluster, unique):
    assert cluster.run(unique, ADD, capabilities=["add"], limits={"turns": 2})["output"] == "3"


def test_the_time_limit_counts_time_in_a_hold(cluster, unique):
    with pytest.raises(TaskFailed, match=r"limit of 0\.3 seconds"):
        cluster.run(unique, REFUND, capabilities=["refund"], limits={"seconds": 0.3})


def test_a_passing_refusal_is_retried_and_takes_no_turn(cluster, unique):
    replies = iter([Refusal(429), "Done."])
    result = cluster.run(unique, lambda _: next(replies), search=0)
    assert (result["output"], result["turns"]) == ("Done.", 1)
    assert cluster.client.task(result["id"]).retries("1", "unavailable") == 1


def test_an_overflow_is_answered_with_a_smaller_request(cluster, unique):
    def fussy(request):
        return Refusal(400, "context length") if len(json.dumps(request)) > 8000 else echo(request)

    result = cluster.run(unique, call("digits", count=20_000), fussy, capabilities=["digits"])
    assert result["output"].endswith("[Cut short to fit the context.]")
    sent = cluster.model.seen(unique)[-1]
    assert cluster.client.request(result["id"], 2).messages == sent["messages"]


def test_a_prompt_that_can_never_fit_fails(cluster, unique):
    with pytest.raises(TaskFailed, match="context length"):
        cluster.run(unique, Refusal(400, "context length"), search=0)
    assert len(cluster.model.seen(unique)) <= 2


def test_a_turn_that_a_task_did_not_have_cannot_be_shown(cluster, unique):
    with pytest.raises(InvalidInput, match="no turn 2"):
        cluster.client.request(cluster.run(unique, search=0)["id"], 2)


def test_unknown_fields_of_a_reply_go_back_with_the_history(cluster, unique):
    reply = {"reasoning_content": "Hm.", "tool_calls": [ADD | {"id": "mine"}]}
    cluster.run(unique, reply, capabilities=["add"])
    _, stored, result = cluster.model.seen(unique)[-1]["messages"]
    assert (stored["reasoning_content"], result["tool_call_id"]) == ("Hm.", "mine")


def test_streamed_text_reaches_listeners_and_stays_out_of_the_journal(cluster, unique, halfway):
    listening, heard, text = Event(), Event(), "A reply in several pieces, with é."
    halfway(lambda: heard.wait(60))  # Pieces that arrive together are sent on as one.
    task_id = cluster.submit(unique, lambda _: listening.wait(60) and text, stream=True, search=0)
    events = []
    for event in cluster.client.events(task_id):
        listening.set()
        if event.type == "text":
            heard.set()
        events.append(event)
    pieces = [event.data["text"] for event in events if event.type == "text"]
    assert len(pieces) > 1
    assert "".join(pieces) == text
    kept = [event for event in events if event.type != "text"]
    assert [event.type for event in kept] == ["submitted", "offered", "replied", "finished"]
    until(lambda: not stores_of(cluster.client).queries.task(task_id))
    assert list(cluster.client.events(task_id, after=1)) == kept[1:]


def test_a_result_outlives_celerys_copy(cluster, unique):
    result = cluster.run(unique, search=0)
    cluster.celery.AsyncResult(result["id"]).forget()
    assert cluster.client.result(result["id"]) == result
    assert cluster.client.cancel(result["id"]) == "succeeded"
    assert [task.id for task in cluster.client.tasks(text=unique)] == [result["id"]]


def test_waiting_has_a_timeout_and_an_unknown_id_is_named(cluster, unique):
    task_id = cluster.submit(unique, require_approval=True)
    with pytest.raises(TimeoutError):
        cluster.client.result(task_id, timeout=0)
    cluster.client.cancel(task_id)
    for method in (cluster.client.result, cluster.client.cancel, cluster.client.task):
        with pytest.raises(NotFound, match="'none'"):
            method("none")


def test_an_unreachable_redis_is_named_without_its_password(redis_server):
    redis_server.stop()
    with pytest.raises(Unavailable, match="Check CHORDAL_REDIS_URL") as raised:
        Client(redis_url=redis_server.url)
    assert "@" not in str(raised.value)


def test_a_prompt_past_the_token_limit_is_not_sent_but_an_answer_past_it_is_kept(cluster, unique):
    with pytest.raises(TaskFailed, match="101 words are past the task's limit of 10 tokens"):
        cluster.run(unique + " word" * 100, search=0, limits={"tokens": 10})
    assert not cluster.model.seen(unique)
    past = {"content": "Done.", "usage": {"prompt_tokens": 10, "completion_tokens": 300}}
    result = cluster.run(unique, past, search=0, limits={"tokens": 200})
    assert result["usage"]["total_tokens"] == 310

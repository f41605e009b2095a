"""Tasks that share a conversation or an idempotency key."""

import json

from chordal.engine.opening import NEIGHBOURS
from chordal_workers.testing.model import Refusal, call

REFUND = call("refund", order="7", cents=1)


def held(cluster, prompt, **bond):
    task = cluster.submit(prompt, REFUND, capabilities=["refund"], **bond)
    return task, cluster.holds(task)[0]


def cancel_some(cluster, count, **bond):
    for _ in range(count):
        cluster.client.cancel(cluster.submit("withdrawn", search=0, **bond))


def test_cancelled_duplicates_do_not_speak_for_their_key(cluster, unique):
    first, hold = held(cluster, unique, idempotency_key=unique)
    cancel_some(cluster, NEIGHBOURS + 1, idempotency_key=unique)
    cluster.client.approve(hold.id, "ops")
    assert cluster.run(unique, idempotency_key=unique) == cluster.client.result(first, 90)


def test_a_retry_does_not_take_the_outcome_of_a_cancelled_duplicate(cluster, unique):
    first, _ = held(cluster, unique, idempotency_key=unique)
    cancel_some(cluster, 1, idempotency_key=unique)
    cluster.client.cancel(first)
    second = cluster.client.retry(first)
    cluster.client.approve(cluster.holds(second)[0].id, "ops")
    assert cluster.client.result(second, 90)["output"] == "refunded 1 for 7"


def test_cancelled_tasks_let_nobody_jump_a_conversations_queue(cluster, unique):
    _, hold = held(cluster, unique, conversation=unique)
    cancel_some(cluster, NEIGHBOURS + 1, conversation=unique)
    last = cluster.submit("And then?", search=0, conversation=unique)
    cluster.run("A task behind it in the queue.", search=0)
    cluster.client.approve(hold.id, "ops")
    cluster.client.result(last, 90)
    sent = [message["content"] for message in cluster.client.request(last, 1).messages]
    assert sent[-2:] == ["refunded 1 for 7", "And then?"]
    assert cluster.model.seen(unique)[-1]["messages"][-1]["content"] == "And then?"


def test_a_conversation_overflows_an_unknown_window_once(cluster, unique):
    refused = []

    def narrow(request):
        if len(json.dumps(request)) < 4000:
            return "Noted."
        refused.append(request)
        return Refusal(400, "context length")

    for number in range(15):
        cluster.run(f"{unique} {number} {'x' * 500}", narrow, search=0, conversation=unique)
    assert len(refused) == 1


def test_a_history_many_times_the_window_is_compacted_until_it_fits(cluster, unique):
    def narrow(request):
        return "Fits." if len(json.dumps(request)) < 400 else Refusal(400, "context length")

    for number in range(12):
        cluster.run(f"{unique} {'x' * 2**number * 8}", "Noted.", search=0, conversation=unique)
    assert cluster.run(unique[::-1], narrow, search=0, conversation=unique)["output"] == "Fits."

"""A task's `user` and `metadata` reach its calls, lists, statistics and `forget`."""

import json
import time
from datetime import UTC, datetime

import pytest

from chordal import InvalidInput, NotFound, TaskFailed
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import Refusal, call


def test_calls_subtasks_and_retries_know_the_user(host, unique):
    host.model.script(f"inner {unique}", call("whoami"))
    fields = {"user": 42, "metadata": {"order": 7}, "secrets": {"token": "abcdefgh"}}
    fields |= {"tenant": unique, "capabilities": ["delegate"]}
    first = host.submit(f"outer {unique}", Refusal(400), **fields)
    with pytest.raises(TaskFailed):
        host.client.result(first, 90)
    host.model.script(f"outer {unique}", call("delegate", prompt=f"inner {unique}"))
    retry = host.client.retry(first, secrets={"token": "a new token"})
    seen = json.loads(host.client.result(retry, 90)["output"])
    assert seen == {"user": "42", "metadata": {"order": 7}, "lengths": {"token": 11}}
    assert len(host.client.tasks(tenant=unique, user=42)) == 3


def test_the_function_that_cancels_a_calls_work_knows_the_tenant_and_the_user(host, unique):
    fields = {"tenant": unique, "user": "ann", "capabilities": ["export"]}
    task_id = host.submit(unique, call("export"), **fields)
    next(event for event in host.client.events(task_id) if event.type == "waiting")
    host.client.cancel(task_id)
    stopped = host.project / f"{task_id}.stopped"
    assert until(lambda: stopped.exists() and stopped.read_text()) == f"{unique} ann job-1"


def test_lists_and_statistics_filter_alike_in_the_ledger_and_the_archive(host, unique):
    client, ops = host.client, host.api("ops")

    def submit(user, **metadata):
        fields = {"user": user, "metadata": metadata, "require_approval": True, "search": 0}
        return client.submit("Hello", tenant=unique, **fields)

    a, b = submit("ann", plan="pro", order=7), submit("ann", plan="a=b", trial=True)
    c = submit("bob", plan="pro", order="7")
    edge = client.task(b).created
    cases = [
        ({"user": "ann"}, [b, a]),
        ({"metadata": {"order": 7}}, [c, a]),
        ({"metadata": {"order": "7", "plan": "pro"}, "user": "bob"}, [c]),
        ({"metadata": {"plan": "a=b", "trial": True}}, [b]),
        ({"metadata": {"plan": "pr"}}, []),
        ({"after": edge}, [c, b]),
        ({"before": edge}, [a]),
        (
            {"after": "2020-01-01", "before": datetime.fromtimestamp(time.time() + 9, UTC)},
            [c, b, a],
        ),
    ]

    def check():
        for filter, ids in cases:
            assert [task.id for task in client.tasks(tenant=unique, **filter)] == ids, filter

    check()
    for id in (a, b, c):
        client.approve(host.holds(id)[0].id)
    until(lambda: sum(row.tasks for row in client.stats(tenant=unique)) == 3)
    until(lambda: not client.status()["unarchived"])
    check()
    for filter, ids in cases:
        assert sum(row.tasks for row in client.stats(tenant=unique, **filter)) == len(ids), filter
    by_user = ops.get(f"/stats?tenant={unique}&by=user&metadata=plan=pro").json()
    assert {row["name"]: row["tasks"] for row in by_user} == {"ann": 1, "bob": 1}
    [listed] = ops.get(f"/tasks?tenant={unique}&metadata=order=7&user=ann").json()
    assert (listed["id"], listed["metadata"]) == (a, {"plan": "pro", "order": 7})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"metadata": {"a": {"b": 1}}}, "'a' must be text, a number or a boolean"),
        ({"metadata": {"a": float("nan")}}, "'a' must be text"),
        ({"metadata": {"a": "x" * 256}}, "255 characters"),
        ({"metadata": {str(n): n for n in range(33)}}, "at most 32"),
        ({"secrets": {"pin": "123"}}, "secrets.pin: .* at least 4"),
        ({"user": ""}, "user"),
    ],
)
def test_bad_fields_are_refused_with_their_cause(host, fields, cause):
    with pytest.raises(InvalidInput, match=cause):
        host.client.submit("Hello", **fields)


def test_a_conversation_and_an_idempotency_key_are_each_users_own(host, unique):
    shared = {"tenant": unique, "conversation": "1", "search": 0}
    assert host.run(f"ann {unique}", user="ann", idempotency_key="k", **shared)["output"]
    result = host.run(f"bob {unique}", user="bob", idempotency_key="k", **shared)
    assert result["output"] == f"bob {unique}"
    host.run(f"again {unique}", user="ann", **shared)
    [request] = host.model.seen(f"again {unique}")
    assert f"ann {unique}" in str(request) and f"bob {unique}" not in str(request)


def test_forget_erases_one_user_and_leaves_the_others(host, unique):
    client, fields = host.client, {"tenant": unique, "search": 0}
    done = host.run("Mine", user=5, **fields)["id"]
    held = client.submit("Held", user=5, require_approval=True, **fields)
    others = [host.run("Theirs", user=6, **fields)["id"], host.run("Same", user=5, search=0)["id"]]
    client.memory.remember("Likes tea", unique, user="5")
    later = {"prompt": "Later", "user": 5, **fields}
    sent = host.celery.send_task("chordal.run", kwargs=later, queue="chordal.tasks", countdown=600)
    until(lambda: not any(q["queued"] or q["running"] for q in client.status()["queues"].values()))

    report = client.forget(unique, user="5")

    assert (report.tasks, report.cancelled, report.notes) == (3, 2, 1)
    assert sent.state == "REVOKED"
    for id in (done, held):
        with pytest.raises(NotFound):
            client.task(id)
    assert [client.task(id).state for id in others] == ["succeeded"] * 2
    with pytest.raises(InvalidInput, match="Name a tenant or a user"):
        client.forget()

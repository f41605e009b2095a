"""A tenant's token reads nothing that is the operator's, and loosens nothing."""

import re

import pytest

from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import Refusal, call

PLAN = {"calls": [{"capability": "whoami"}]}


def everything(api, id):
    """All that the routes tell of a task that has ended."""
    events = api.get(f"/tasks/{id}/events").text
    holds = [f"/holds/{hold}" for hold in re.findall(r'"hold_id":"(\w+)"', events)]
    paths = [f"/tasks/{id}", f"/tasks/{id}/events", "/tasks", "/holds", "/agents", *holds]
    return "".join(api.get(path).raise_for_status().text for path in paths)


def test_it_reads_no_context_instructions_or_error_text(served, ops, unique):
    north = served.api("north")
    calls = [call("add", a=1, b=2), call("fail", how="raise")]
    prompt = served.model.script(unique, calls, Refusal(400, "bad key sk-4711"))
    fields = {"prompt": prompt, "agent": "clerk", "capabilities": ["fail"], "tenant": "north"}
    hidden = {"context": {"row": "db-4712"}, "system": "Margin is 4713.", "require_approval": True}
    id = ops.post("/tasks", json=fields | hidden).json()["id"]

    with north.stream("GET", f"/tasks/{id}/events") as stream:
        [hold] = until(lambda: north.get(f"/holds?task_id={id}").json())
        ops.post(f"/holds/{hold['id']}/approve").raise_for_status()
        live = stream.read().decode()

    operators, tenants = everything(ops, id), f"{everything(north, id)}{live}{hold}"
    [error] = [result.content for result in served.client.task(id).results.values() if result.error]
    for fact in ("sk-4711", "db-4712", "Margin is 4713", "You are a clerk", error):
        assert fact in operators and fact not in tenants
    assert '"content":"3"' in live
    assert live.count("\nid: ") == len(served.client.task(id).events)


def test_it_learns_which_limit_its_task_reached(served, unique):
    north = served.api("north")
    prompt = served.model.script(unique, call("add", a=1, b=2))
    fields = {"prompt": prompt, "agent": "clerk", "limits": {"turns": 1}}
    id = north.post("/tasks", json=fields).raise_for_status().json()["id"]
    assert "limit of 1 turn" in until(lambda: north.get(f"/tasks/{id}").json()["error"])


def test_it_may_only_tighten_limits(served, ops):
    north = served.api("north")
    looser = [
        {"agent": "clerk", "limits": {"turns": 4}},
        {"agent": "auto", "limits": {"turns": 4}},
        {"limits": {"tokens": 10**9}},
        {"limits": {"seconds": 10**8}},
    ]
    for fields in looser:
        for path, body in (
            ("/tasks", {"prompt": "x"}),
            ("/tasks", {"plan": PLAN}),
            ("/plans", PLAN),
        ):
            refused = north.post(path, json=body | fields)
            assert refused.status_code == 403 and "only tighten" in refused.text
        ops.post("/tasks", json={"prompt": "x"} | fields).raise_for_status()
    tighter = {"prompt": "x", "agent": "clerk", "limits": {"turns": 3, "tokens": 10**5}}
    north.post("/tasks", json=tighter).raise_for_status()


def test_it_names_only_the_models_that_it_is_allowed(served, ops):
    def status(api, model, **fields):
        return api.post("/tasks", json={"prompt": "x", "model": model, **fields}).status_code

    north, south = served.api("north"), served.api("south")
    for model in ("dear", "local:owner/name"):
        assert status(north, model) == status(south, model, agent="auto") == 403
    assert status(north, "small-1") == 403
    assert status(south, "small-1") == status(ops, "dear") == 200


@pytest.mark.parametrize("granted", [{"limits": {"turns": 9}}, {"model": "dear"}], ids=str)
def test_a_retry_inherits_nothing_that_the_operator_granted(served, ops, unique, granted):
    def failed(reply):
        id = reply.raise_for_status().json()["id"]
        until(lambda: ops.get(f"/tasks/{id}").json()["state"] == "failed")
        return id

    north = served.api("north")
    fields = {"prompt": served.model.script(unique, Refusal(400)), "agent": "clerk"}
    first = failed(north.post("/tasks", json=fields))
    failed(north.post(f"/tasks/{first}/retry"))
    operators = failed(ops.post(f"/tasks/{first}/retry", json=granted))
    for id in (first, operators):
        assert north.post(f"/tasks/{id}/retry").status_code == 403


def test_documents_stay_with_their_tenant_and_a_customer_cannot_change_them(served, ops):
    north, south = served.api("north"), served.api("south")
    page, own = {"text": "Lifts close at four.", "metadata": {"kind": "faq"}}, {"tenant": "north"}
    assert ops.put("/documents/faq/lifts ü", json=page, params=own).json() == {"changed": 1}
    batch = {"documents": [page | {"id": "faq/lifts ü"}, {"id": 2, "text": "Dogs are welcome."}]}
    assert ops.post("/documents", json=batch, params=own).json() == {"changed": 1}

    query = {"query": "When is the last lift?", "limit": 1}
    assert north.post("/documents/search", json=query).json()[0]["id"] == "faq/lifts ü#1"
    assert north.get("/documents/faq/lifts ü").json() == page | {"id": "faq/lifts ü"}
    first = north.get("/documents", params={"limit": 1})
    second = north.get(f"/documents{first.links['next']['url']}")
    assert [each["id"] for each in first.json() + second.json()] == ["2", "faq/lifts ü"]
    for refused in (
        north.put("/documents/2", json=page),
        north.post("/documents", json=batch),
        north.delete("/documents/2"),
        south.get("/documents/2", params=own),
        south.post("/documents/search", json=query, params=own),
    ):
        assert refused.status_code == 403
    assert (
        south.post("/documents/search", json=query).json() == south.get("/documents").json() == []
    )
    assert south.get("/documents/2").status_code == 404
    assert [ops.delete("/documents/2", params=own).status_code for _ in "ab"] == [200, 404]

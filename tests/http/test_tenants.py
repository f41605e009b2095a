"""Tenants' settings and spending, through REST and the command line."""

import json
import subprocess
import sys

from chordal_workers.testing.cluster import until


def chordal(served, *arguments):
    command = [sys.executable, "-m", "chordal_workers", "tenants", *arguments]
    return subprocess.run(
        command, env=served.environment, cwd=served.project, capture_output=True, text=True
    )


def test_an_operator_sets_limits_and_a_tenant_can_only_read_its_own(served, ops):
    north, manager = served.api("north"), served.api("manager")
    settings = {"queued": 1, "budget": {"tokens": 1, "at_limit": "hold"}}
    assert ops.patch("/tenants/north", json=settings).json()["overrides"] == settings
    task = north.post("/tasks", json={"prompt": "hi", "search": 0}).json()["id"]
    (hold,) = until(lambda: ops.get(f"/holds?task_id={task}").json())
    assert north.post("/tasks", json={"prompt": "hi"}).status_code == 429

    refused = [
        manager.post(f"/holds/{hold['id']}/approve"),
        manager.patch("/tenants/north", json={"budget": None}),
        manager.post("/tenants/north/reset"),
        served.api("shop").patch("/tenants/north", json={"budget": None}),
        north.get("/tenants/south"),
        north.get("/tenants"),
    ]
    assert {each.status_code for each in refused} == {403}
    assert ops.patch("/tenants/north", json={"weight": 0}).status_code == 422
    assert "is a glob" in ops.patch("/tenants/*", json={"concurrency": 1}).json()["error"]

    ops.post(f"/holds/{hold['id']}/approve").raise_for_status()
    used = served.client.result(task, 20)["usage"]["total_tokens"]
    assert north.get("/tenants/north").json()["spending"]["tokens"] == used
    assert [each["name"] for each in ops.get("/tenants").json()] == ["north"]
    assert ops.post("/tenants/north/reset").json()["settings"]["budget"] is None


def test_the_command_line_changes_one_part_of_a_budget(served):
    served.client.set_tenant("a/b", concurrency=3, budget={"cost": 5, "per": "day"})
    changed = chordal(served, "set", "a/b", "--tokens", "900", "--concurrency", "none", "--json")
    settings = json.loads(changed.stdout)["settings"]
    assert settings["budget"] == {"cost": 5, "tokens": 900, "per": "day", "at_limit": "fail"}
    assert settings == served.api("ops").get("/tenants/a%2Fb").json()["settings"]
    assert settings["concurrency"] is None
    assert "$0.0000 of $5" in chordal(served, "list").stdout
    wrong = chordal(served, "set", "a/b", "--weight", "much")
    assert wrong.returncode == 2 and "weight" in wrong.stderr
    served.client.reset_tenant("a/b")


def test_the_list_has_what_each_tenant_spent_in_its_own_period(served, unique):
    names = [f"{unique}-{per}" for per in ("day", "month")]
    served.client.set_tenant(names[0], budget={"tokens": 10**6, "per": "day"})
    used = [served.run(name, tenant=name, search=0)["usage"]["total_tokens"] for name in names]
    until(lambda: all(served.client.stats(tenant=name) for name in names))
    listed = [each for each in served.client.tenants() if each.name in names]
    assert listed == [*map(served.client.tenant, names)]
    assert [(each.spending.per, each.spending.tokens) for each in listed] == [
        ("day", used[0]),
        ("month", used[1]),
    ]


def test_deleting_a_conversation_leaves_the_tenants_spending(served, ops, unique):
    used = served.run("Hi.", tenant=unique, conversation="chat", search=0)["usage"]["total_tokens"]
    ops.delete(f"/conversations/chat?tenant={unique}").raise_for_status()
    assert ops.get(f"/tenants/{unique}").json()["spending"]["tokens"] == used
    served.client.forget(unique)
    assert ops.get(f"/tenants/{unique}").json()["spending"]["tokens"] == 0

"""Two tenants with two users each act at random, through every interface that a task can take.

Each has a marker, which is in all that they send. None may reach another of them, or their model.
The users of both tenants have the same names, and all reuse one conversation and a few keys.
"""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import pytest

from chordal import NotFound, Project, Settings
from chordal.interfaces.slack import commands
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import Refusal, call

ACTIONS = 18
CAPABILITIES = ["whoami", "remember", "recall", "post", "delegate"]
MARKER = re.compile(r"mark(?:red|blue)(?:ann|bob)")
MCP = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-06-18"}


@dataclass
class Person:
    host: Any
    tenant: str
    user: str
    tasks: list[str] = field(default_factory=list)
    heard: list[str] = field(default_factory=list)
    said: list[dict] = field(default_factory=list)

    def __post_init__(self):
        self.marker = f"mark{self.tenant}{self.user}"
        self.chance = random.Random(self.marker)
        self.api = self.host.login(self.user, self.tenant, scope="manager")
        self.own = {"tenant": self.tenant, "user": self.user}

    def http(self, method, path, **options):
        reply = self.api.request(method, path, **options)
        assert reply.status_code < 500, reply.text
        self.heard.append(reply.text)
        return reply

    def script(self, number):
        text = f"The invoice of {self.marker} is overdue"
        first = self.chance.choice(
            [
                [call("remember", note=text), call("whoami")],
                call("recall", query="Whose invoice is overdue?"),
                call("recall", query="invoice", limit=10),
                call("post", text=text),
                call("delegate", prompt=text),
                Refusal(400, text),
            ]
        )
        return self.host.model.script(f"{text}, no. {number}.", first)

    def submit(self, number, way):
        fields = {
            "prompt": self.script(number),
            "capabilities": CAPABILITIES,
            "metadata": {"who": self.marker, "kind": "invoice"},
            "conversation": self.chance.choice(["shared", None]),
            "idempotency_key": self.chance.choice(["1", "2", None, None, None, None]),
        }
        self.tasks.append(way(self, fields))
        until(lambda: self.settle(self.tasks[-1]))

    def by_rest(self, fields):
        return self.http("POST", "/tasks", json=fields).json()["id"]

    def by_python(self, fields):
        return self.host.client.submit(**fields, **self.own)

    def by_celery(self, fields):
        app = self.host.celery
        options = {"queue": "chordal.tasks", "ignore_result": True}
        return app.send_task("chordal.run", kwargs=fields | self.own, **options).id

    def by_plan(self, fields):
        plan = {"calls": [{"capability": "recall", "arguments": {"query": "invoice"}}]}
        return self.http("POST", "/plans", json=plan | {"metadata": fields["metadata"]}).json()[
            "id"
        ]

    def by_mcp(self, fields):
        params = {"name": "helper", "arguments": {"prompt": f"Greet {self.marker}"}}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        assert f"Greet {self.marker}" in self.http("POST", "/mcp", json=body, headers=MCP).text
        return self.http("GET", "/tasks?limit=1").json()[0]["id"]

    def by_chat(self, path, body, **headers):
        """The stream is read last, since it may wait for an approval."""
        with self.api.stream("POST", path, json=body, headers=headers) as reply:
            task_id = reply.raise_for_status().headers["x-request-id"]
            until(lambda: self.settle(task_id))
            self.heard.append(reply.read().decode())
        return task_id

    def by_openai(self, fields):
        messages = [{"role": "user", "content": fields["prompt"]}]
        body = {"model": "desk", "messages": messages, "stream": True}
        key = {"Idempotency-Key": fields["idempotency_key"] or fields["prompt"]}
        return self.by_chat("/v1/chat/completions", body, **key)

    def thread(self, fields):
        """AG-UI and the AI SDK share it, so each message has the fields of both."""
        text = fields["prompt"]
        parts = [{"type": "text", "text": text}]
        self.said.append({"id": "1", "role": "user", "content": text, "parts": parts})
        return {"id": "shared", "threadId": "shared", "runId": "1", "messages": [*self.said]}

    def by_ag_ui(self, fields):
        return self.by_chat("/ag-ui/desk", self.thread(fields))

    def by_ai_sdk(self, fields):
        return self.by_chat("/ai-sdk/desk", self.thread(fields))

    def by_inbox(self, fields):
        inbox, name = self.host.project / "inbox", f"{self.marker}-{len(self.tasks)}"
        (inbox / f"{name}.json").write_text(json.dumps(fields | self.own))
        query = {"text": fields["prompt"]}
        return until(lambda: self.http("GET", "/tasks", params=query).json())[0]["id"]

    def by_cli(self, fields):
        names = ",".join(CAPABILITIES)
        return self.cli("run", fields["prompt"], "-c", names, "--conversation=shared", "--detach")

    def cli(self, *words):
        owner = ("--tenant", self.tenant, "--user", self.user)
        command = [sys.executable, "-m", "chordal_workers", *words, *owner]
        options = {"cwd": self.host.project, "env": self.host.environment, "text": True}
        self.heard.append(subprocess.check_output(command, **options))
        return self.heard[-1].strip()

    def settle(self, task_id):
        """Approve what the task waits for. Returns whether it has ended."""
        task = self.http("GET", f"/tasks/{task_id}").json()
        if task.get("holds") or task.get("finished"):
            for hold in self.http("GET", "/holds?details=true").json():
                self.http("POST", f"/holds/{hold['id']}/approve")
        return task.get("finished")

    def look_around(self, others):
        """Ask for everything, also with the names and ids of another."""
        other, client = self.chance.choice(others), self.host.client
        for query in (
            "",
            "?metadata=kind=invoice",
            f"?user={other.user}",
            f"?tenant={other.tenant}&user={other.user}",
        ):
            self.http("GET", f"/tasks{query}")
            self.http("GET", f"/stats{query}")
        self.http("GET", "/tasks?conversation=shared&text=invoice")
        self.http("GET", f"/holds?user={other.user}&or_approver=true")
        assert self.http("GET", f"/tasks?metadata=who={other.marker}").json() == []
        for id in other.tasks[-1:]:
            for path in ("", "/events?follow=false", "/attempts"):
                assert self.http("GET", f"/tasks/{id}{path}").status_code == 404
            for path in ("cancel", "retry"):
                assert self.http("POST", f"/tasks/{id}/{path}").status_code == 404
            assert self.http("GET", f"/holds?task_id={id}").json() == []
        self.http("GET", "/ai-sdk/desk/shared/stream")
        for hold in client.holds(**other.own):
            entry = {"interruptId": hold.id, "status": "cancelled"}
            run = {"threadId": "shared", "runId": "1", "messages": [], "resume": [entry]}
            assert self.http("POST", "/ag-ui/desk", json=run).status_code == 404
            assert self.http("GET", f"/holds/{hold.id}").status_code == 404
            assert self.http("POST", f"/holds/{hold.id}/deny").status_code == 404
        self.http("GET", f"/tasks/{self.chance.choice(self.tasks)}/events?follow=false")
        found = [client.tasks(**self.own), client.holds(**self.own)]
        found += [client.memory.search("invoice", **self.own), client.memory.recent(**self.own)]
        self.heard.append(repr([*found, client.route("An overdue invoice", **self.own)]))

    def use_the_console(self, other):
        """Ask for what the console's pages read and send, which `look_around` has not."""
        for path in ("me", "agents", "capabilities?query=invoice", "conversations/shared"):
            assert self.http("GET", f"/{path}").status_code == 200
        for path in ("status", "tenants", f"tenants/{other.tenant}", "offer?prompt=invoice"):
            assert self.http("GET", f"/{path}").status_code == 403
        theirs = f"/tasks/{other.tasks[-1]}"
        assert self.http("GET", f"{theirs}/requests/1").status_code == 403
        assert self.http("POST", f"{theirs}/messages", json={"text": "No."}).status_code == 404
        assert self.http("GET", "/conversations/shared", params=other.own).status_code == 403

    def live(self, others):
        quick = [Person.by_rest, Person.by_python, Person.by_celery, Person.by_plan, Person.by_mcp]
        quick += [Person.by_openai, Person.by_ag_ui, Person.by_ai_sdk, Person.by_inbox]
        ways = [*quick, Person.by_cli, *self.chance.choices(quick, k=ACTIONS - len(quick) - 1)]
        self.chance.shuffle(ways)
        for number, way in enumerate(ways):
            self.submit(number, way)
            if self.chance.random() < 0.4:
                self.look_around(others)


def check_slack(host):
    """A Slack bot has one tenant. It sees the holds of all its users, and of no other tenant's."""
    (file := host.folder / "slack.yaml").write_text("slack: {tenant: red, users: [UOPS]}")
    project = Project.load(Settings.load(_env_file=None, config=file))
    bot, client = commands.Commands(project), host.client
    status = bot.status([], client, "UOPS")
    assert re.findall(r"`(\w+)`", status) == [hold.id for hold in client.holds(tenant="red")] != []
    for tenant in ("red", "blue"):
        client.memory.remember(f"The invoices of mark{tenant}ann are paid.", tenant)
    for words in ([], ["invoice"]):
        assert set(MARKER.findall(bot.memory(words, client, "UOPS"))) == {"markredann"}
    theirs = commands.Choice("approved", (client.holds(tenant="blue")[0].id,))
    with pytest.raises(NotFound):
        commands.decide(client, project.config.slack, theirs, "UOPS")


def test_no_marker_reaches_another_tenant_or_user(host):
    people = [Person(host, tenant, user) for tenant in ("red", "blue") for user in ("ann", "bob")]
    others = {each.marker: [other for other in people if other is not each] for each in people}
    assert host.client and host.celery  # Made once, before the threads share them.
    with ThreadPoolExecutor() as pool:
        [*pool.map(lambda each: each.live(others[each.marker]), people)]

    # The very same request, as if it were a retry, is another task for each of them.
    same = {"model": "desk", "messages": [{"role": "user", "content": "Hello"}], "stream": True}
    retry = {"x-stainless-retry-count": "1"}
    assert len({each.by_chat("/v1/chat/completions", same, **retry) for each in people}) == 4

    for each in people:
        # One that is held, so that the others surely get to try a hold.
        fields = {"require_approval": True, **each.own}
        host.holds(host.client.submit(f"Wait for {each.marker}", **fields))
    for each in people:
        for other in others[each.marker]:
            each.look_around([other])
            each.use_the_console(other)
        journals = [host.client.task(task.id).events for task in host.client.tasks(**each.own)]
        assert set(MARKER.findall(repr([each.heard, journals]))) == {each.marker}
        counted = each.http("GET", "/stats?by=user").json()
        assert [row["name"] for row in counted] == [each.user]
    assert set(MARKER.findall(people[0].cli("tasks", "--json"))) == {people[0].marker}
    check_slack(host)
    sent = [set(MARKER.findall(json.dumps(request))) for request in host.model.requests]
    assert sum(map(bool, sent)) > 2 * ACTIONS and max(map(len, sent)) == 1

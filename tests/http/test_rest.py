"""The REST API, over real HTTP, against real workers."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest
from fastapi import HTTPException

from chordal.config.settings import Settings
from chordal.core.errors import InvalidInput
from chordal.interfaces.http import streams, tokens
from chordal.interfaces.http.middleware import MAX_BODY_BYTES
from chordal_workers.testing.cluster import WAIT_SECONDS, until
from chordal_workers.testing.model import call
from support.blocking import stores_of

REFUND = call("refund", order="A1", cents=5)


def submit(api, prompt, **fields):
    reply = api.post("/tasks", json={"prompt": prompt, "search": 0, **fields})
    return reply.raise_for_status().json()["id"]


def ended(api, id):
    until(lambda: api.get(f"/tasks/{id}").json()["finished"])
    return api.get(f"/tasks/{id}").json()


def held(api, id):
    return until(lambda: api.get("/holds", params={"task_id": id}).json())[0]


def events(lines):
    """Each event's id, if it has one, and its data."""
    fields = {}
    for line in lines:
        if line:
            fields |= dict([line.split(": ", 1)])
        elif "data" in fields:
            yield fields.pop("id", None), json.loads(fields.pop("data"))


def test_a_call_is_edited_and_approved_in_the_tokens_name(served, ops, unique):
    id = submit(ops, served.model.script(unique, REFUND), agent="clerk")
    path = f"/holds/{held(ops, id)['id']}"
    assert ops.get(f"/tasks/{id}").json()["state"] == "held"
    assert ops.post(f"{path}/approve", json={"by": "finance"}).status_code == 422
    assert ops.post(f"{path}/approve", json={"arguments": {"cents": "x"}}).status_code == 422
    assert served.api("shop").post(f"{path}/deny").status_code == 403
    edit = {"arguments": {"order": "A1", "cents": 3}}
    assert ops.post(f"{path}/approve", json=edit).json()["by"] == "ops"
    assert ended(ops, id)["output"].endswith("refunded 3 for A1")
    late = served.api("finance").post(f"{path}/deny")
    assert late.status_code == 409 and "by ops" in late.json()["error"]
    assert ops.get(path).json()["decision"]["arguments"] == edit["arguments"]


def test_every_route_needs_a_token_in_the_header(served, ops):
    stranger, token = served.api(None), served.token("ops")
    for path, methods in stranger.get("/openapi.json").json()["paths"].items():
        for method in methods:
            for headers in ({"Cookie": f"token={token}"}, {"Authorization": f"Bearer {token}x"}):
                reply = stranger.request(method, f"{path}?token={token}", headers=headers)
                assert reply.status_code == (200 if path == "/healthz" else 401)
    preflight = {"Origin": "http://shop.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in ops.options("/tasks", headers=preflight).headers


def test_a_tenants_token_has_nothing_to_do_with_another_tenant(served, ops, unique):
    north, south = served.api("north"), served.api("south")
    bonds = {"conversation": unique, "idempotency_key": unique}
    done = ended(north, submit(north, f"secret {unique}", **bonds))
    waiting = submit(north, served.model.script(f"wait {unique}", REFUND), agent="clerk")
    hold = held(north, waiting)["id"]
    nobodys = submit(ops, unique, require_approval=True)
    assert done["tenant"] == "north"

    routes = [("GET", "/tasks/{}"), ("GET", "/tasks/{}/events"), ("POST", "/tasks/{}/cancel")]
    theirs = [(*route, id) for route in routes for id in (done["id"], waiting, nobodys)]
    theirs += [("POST", f"/holds/{{}}/{verb}", hold) for verb in ("approve", "deny", "answer")]
    for method, path, id in [*theirs, ("GET", "/holds/{}", hold)]:
        body = {"value": 1} if path.endswith("answer") else None
        reply, absent = (south.request(method, path.format(x), json=body) for x in (id, "absent"))
        assert (reply.status_code, reply.text.replace(id, "absent")) == (404, absent.text)
    for path in ("/tasks", f"/tasks?conversation={unique}", "/holds", f"/holds?task_id={waiting}"):
        assert all(each["tenant"] == "south" for each in south.get(path).json())
    for path in ("/tasks", "/holds", "/stats", "/capabilities", "/status"):
        assert south.get(f"{path}?tenant=north").status_code == 403
    assert until(lambda: north.get("/stats?by=day").json())
    counted = sum(row["tasks"] for row in south.get("/stats").json())
    assert counted <= len(south.get("/tasks").json())
    plan = {"calls": [{"capability": "whoami"}]}
    assert south.post("/tasks", json={"prompt": "x", "tenant": "north"}).status_code == 403
    assert south.post("/plans", json=plan | {"tenant": "north"}).status_code == 403

    assert ended(south, submit(south, f"own {unique}", **bonds))["output"] == f"own {unique}"
    assert "secret" not in json.dumps(served.model.seen(f"own {unique}"))
    planned = ended(south, south.post("/plans", json=plan).json()["id"])
    assert planned["output"]["1"]["tenant"] == "south"
    assert ops.get(f"/holds/{hold}").json()["decision"] is None
    assert north.post(f"/tasks/{waiting}/cancel").json()["state"] == "cancelled"
    assert ops.post(f"/tasks/{nobodys}/cancel").json()["state"] == "cancelled"


def test_a_traceback_is_for_operators_and_not_for_a_tenants_token(served, ops, unique):
    north = served.api("north")
    id = submit(north, served.model.script(unique, call("fail", how="x")), capabilities=["fail"])
    followed = north.get(f"/tasks/{id}/events").text
    stored = north.get(f"/tasks/{id}/events").text
    assert "sample_tools.py" not in followed + stored
    assert "sample_tools.py" in ops.get(f"/tasks/{id}/events").text


def test_a_tenants_token_answers_questions_and_grants_itself_nothing(served, unique):
    north, manager = served.api("north"), served.api("manager")
    raised = {"context": {"refund_limit": 10**6}}
    plan = {"calls": [{"capability": "whoami"}]}
    assert north.post("/tasks", json=raised | {"prompt": "x"}).status_code == 403
    assert north.post("/plans", json=raised | plan).status_code == 403
    manager.post("/plans", json=raised | plan).raise_for_status()

    prompt = served.model.script(unique, call("ask_user", question="Which order?"), REFUND)
    id = submit(north, prompt, capabilities=["ask_user", "refund"])
    north.post(f"/holds/{held(north, id)['id']}/answer", json={"value": "A1"}).raise_for_status()
    path = f"/holds/{held(north, id)['id']}/approve"
    assert north.post(path).status_code == 403
    manager.post(path).raise_for_status()
    assert ended(north, id)["output"].endswith("refunded 5 for A1")


def test_only_those_whom_the_policy_names_approve(served, ops, unique):
    prompt = served.model.script(unique, call("book", day="2027-01-04"))
    hold = held(ops, id := submit(ops, prompt, capabilities=["book"]))
    refused = ops.post(f"/holds/{hold['id']}/approve")
    assert refused.status_code == 403 and "only finance" in refused.json()["error"]
    task = ("chordal.approve", [], {"hold_id": hold["id"], "by": "ops"})
    with pytest.raises(Exception, match="only finance"):
        served.celery.send_task(*task, queue="chordal.approvals").get(WAIT_SECONDS)
    served.api("finance").post(f"/holds/{hold['id']}/approve").raise_for_status()
    assert ended(ops, id)["output"] == "booked for Monday"


def test_a_plan_is_no_way_round_the_approvers(served, ops):
    book = {"capability": "book", "arguments": {"day": "2027-01-04"}}
    salary = {"capability": "read_salary", "arguments": {"role": "clerk"}}
    hold = held(ops, ops.post("/plans", json={"calls": [book]}).json()["id"])
    assert ops.post(f"/holds/{hold['id']}/approve").status_code == 403
    ops.post(f"/holds/{hold['id']}/deny").raise_for_status()

    id = ops.post("/plans", json={"calls": [book, salary]}).json()["id"]
    ops.post(f"/holds/{held(ops, id)['id']}/approve").raise_for_status()
    again = held(ops, id)
    assert (again["capability"], again["approvers"]) == ("book", ["finance"])
    served.api("finance").post(f"/holds/{again['id']}/approve").raise_for_status()
    assert ended(ops, id)["output"] == {"1": "booked for Monday", "2": 100}


def test_pages_lead_through_every_task_once(ops, unique):
    ids = [submit(ops, f"{unique} {number}") for number in range(5)]
    listed, link = [], {"url": f"?text={unique}&limit=2"}
    while link:
        reply = ops.get(f"/tasks{link['url']}")
        listed += [task["id"] for task in reply.json()]
        link = reply.links.get("next")
    assert listed == ids[::-1]


def test_a_stream_resumes_where_it_broke_off(served, ops, unique):
    prompt = served.model.script(unique, REFUND, "All done,\nand\u2028well.")
    path = f"/tasks/{submit(ops, prompt, agent='clerk', stream=True)}/events"
    seen = []
    with ops.stream("GET", path) as reply:
        for each in events(reply.iter_lines()):
            seen.append(each)
            if each[1]["type"] == "held":
                break
    with ops.stream("GET", path, headers={"Last-Event-ID": seen[-1][0]}) as reply:
        ops.post(f"/holds/{seen[-1][1]['data']['hold']['id']}/approve")
        seen += events(reply.read().decode().split("\n"))
    journal = [each for each in seen if each[0]]
    assert [int(id) for id, _ in journal] == [*range(1, len(journal) + 1)]
    assert journal[-1][1]["data"]["outcome"]["output"] == "All done,\nand\u2028well."
    assert [*events(ops.get(path).text.split("\n"))] == journal
    assert [*events(ops.get(f"{path}?after=2").text.split("\n"))] == journal[2:]


def test_many_streams_starve_nothing_and_end_with_their_readers(served, ops, unique):
    id = submit(ops, unique, require_approval=True)
    hold = held(ops, id)

    link = stores_of(served.client).ledger.link

    def connections():
        return link("CLIENT", "LIST", "TYPE", "pubsub").count(b"\n")

    def is_followed(task_id):
        return link("PUBSUB", "NUMSUB", f"chordal:events:{task_id}")[1]

    others, abandoned = connections(), submit(ops, f"{unique} too", require_approval=True)
    with ExitStack() as kept, ExitStack() as dropped:
        last = kept.enter_context(ops.stream("GET", f"/tasks/{id}/events"))
        for _ in range(119):  # More than the server's threads, and than redis-py's usual pool.
            dropped.enter_context(ops.stream("GET", f"/tasks/{abandoned}/events"))
        until(lambda: is_followed(id) and is_followed(abandoned))
        assert connections() <= others + 1
        assert ended(ops, submit(ops, "meanwhile"))["output"] == "meanwhile"
        dropped.close()
        until(lambda: not is_followed(abandoned))
        ops.post(f"/tasks/{abandoned}/cancel")
        ops.post(f"/holds/{hold['id']}/approve")
        assert [*events(last.iter_lines())][-1][1]["type"] == "finished"


def test_a_users_streams_do_not_count_against_a_namesake_in_another_tenant(monkeypatch):
    monkeypatch.setattr(streams, "MAX_STREAMS", 1)
    north, south = (tokens.Holder(name="1", user="1", tenant=each) for each in ("north", "south"))
    counted = streams.Streams()
    with (
        counted.open(north),
        counted.open(south),
        pytest.raises(HTTPException, match="429"),
        counted.open(north),
    ):
        pass


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"prompt": "x",}', 400, "not JSON"),
        (b'{"promt": "x"}', 422, "promt"),
        (b'{"prompt": "x", "agent": "clerc"}', 422, "Did you mean 'clerk'"),
        (b'{"prompt": "\\ud800", "\\ud800": 1}', 422, "The request"),
        (b"[" * 100_000, 400, "body"),
        (iter([b" " * MAX_BODY_BYTES, b"{}"]), 413, "bytes"),
    ],
    ids=range(6),
)
def test_a_bad_body_is_refused_with_its_cause(ops, body, status, cause):
    reply = ops.post("/tasks", content=body)
    assert reply.status_code == status and cause in reply.json()["error"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("hunter2", "expected a JSON object"),
        ('{"a": ""}', "printable ASCII"),
        ('{"a": "hunter2", "b": {"token": "hunter2"}}', "'a' has the same token"),
        ('{"a": {"token": "hunter2", "tennant": "x"}}', "unknown field 'tennant'"),
        ('{"a": {"token": "hunter2", "tenant": ""}}', "tenant"),
    ],
)
def test_bad_tokens_are_named_but_not_shown(given, cause):
    with pytest.raises(InvalidInput, match=cause) as refusal:
        tokens.load(Settings.load(_env_file=None, api_tokens=given))
    assert "hunter2" not in str(refusal.value)


def test_without_tokens_one_is_made_and_a_stop_ends_open_streams(served, unique):
    server = served.serve(CHORDAL_API_TOKENS="", CHORDAL_INBOX="")
    file = Path(server.facts["token_file"])
    assert file.stat().st_mode & 0o777 == 0o600 and file.read_text() not in server.log
    headers = {"Authorization": f"Bearer {file.read_text()}"}
    with httpx2.Client(base_url=server.facts["api"], headers=headers, trust_env=False) as api:
        id = submit(api, unique, require_approval=True)
        with api.stream("GET", f"/tasks/{id}/events", timeout=WAIT_SECONDS) as reply:
            server.stop(signal.SIGTERM)
            assert b"submitted" in reply.read()
    assert server.returncode == 0 and "Traceback" not in server.log
    served.client.cancel(id)


def test_schemathesis_finds_no_fault(served, tmp_path):
    # It reuses the ids that it gets, and would follow a held task's events for ever.
    (tmp_path / "schemathesis.toml").write_text('[parameters]\nfollow = "false"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    checks += ",response_schema_conformance,ignored_auth"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {served.token('south')}", "--checks", checks]
    command += ["--phases=fuzzing", "--max-examples=8", "--seed=1", "--generation-database=none"]
    command += ["--suppress-health-check=all", "--mode=positive", "--no-shrink"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout

"""The commands, as a user runs them beside `chordal up`."""

import json
import os
import pty
import re
import select
import signal
import threading
from base64 import b64encode
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from celery import Celery

from chordal import Client
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import call

NASTY = "\x1b]0;title\x07[bold]x[/bold]\r\x9b2J"


@pytest.fixture(scope="module")
def client(up):
    with Client(redis_url=up.facts["redis_url"], home=up.home) as client:
        yield client


def test_a_joining_command_gets_its_own_model_and_only_the_answer_on_stdout(up):
    up.model.script("greet", call("greet"))
    out, err = up("run", "greet", "-c", "greet", "--stream", CHORDAL_MODEL="other")
    assert out == "hello north True\n"
    assert "called greet()" in err
    assert {request["model"] for request in up.model.seen("greet")} == {"other"}
    timeline, _ = up("show", re.search(r"task (\w{8})", err)[1])
    assert re.search(r"1\.0 +greeted +warmly: true", timeline)


@pytest.mark.parametrize("name", ["OPENAI_API_KEY", "SHOP_REGION"])
def test_a_joining_command_with_other_settings_is_refused(up, name):
    _, error = up("run", "never", code=2, **{name: "another-value"})
    assert name in error and "another-value" not in error
    assert not up.model.seen("never")


def test_holds_are_decided_inline_and_no_text_drives_the_terminal(up):
    calls = [
        call("write_file", path="t.txt", content=NASTY),
        call("ask_user", question=NASTY, choices=["red", "blue"]),
    ]
    up.model.script("inline", calls, lambda request: NASTY + str(request["messages"][-2:]))
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = up.start("run", "inline", "-c", "write_file,ask_user", **streams)
    screen, replies = "", {"Approve?": b"n too odd\n", "Your answer:": b"2\n"}

    def converse():
        nonlocal screen
        ended = process.poll() is not None
        while select.select([ours], [], [], 0)[0]:
            screen += os.read(ours, 65536).decode()
        for prompt in [prompt for prompt in replies if prompt in screen]:
            os.write(ours, replies.pop(prompt))
        return ended

    until(converse)
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 0
    assert "+++ b/t.txt" in screen and "[bold]x[/bold]" in screen
    assert screen.count("'content': 'blue'") == 1 and "too odd'" in screen
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", re.sub(r"\x1b\[\d+m|\r\n", "", screen))


def test_a_turn_shows_the_exact_request_and_why_a_call_was_held(up, client):
    up.model.script("explain", call("write_file", path="e.txt", content="x"))
    task = client.submit("explain", capabilities=["write_file"])
    (hold,) = until(lambda: client.holds(task_id=task))
    assert f"chordal deny {hold.id}" in up("holds")[0]
    assert up.json("deny", hold.id, "--note", "not now")["verdict"] == "denied"
    assert "not now" in client.result(task)["output"]
    turn = up.json("show", task, "--turn", "1")
    sent = up.model.seen("explain")[0]
    assert turn["request"] == {key: sent[key] for key in ("model", "messages", "tools")}
    assert "autonomy is cautious" in turn["calls"][0]["holds"][0]["reason"]


def test_a_choice_is_answered_by_the_number_that_it_was_shown_with(up, client):
    up.model.script("colour", call("ask_user", question="Which?", choices=["red", "blue"]))
    task = client.submit("colour", capabilities=["ask_user"])
    (hold,) = until(lambda: client.holds(task_id=task))
    assert up.json("answer", hold.id, "2")["value"] == "blue"


def test_ctrl_c_cancels(up, client):
    release = threading.Event()
    up.model.script("linger", lambda _: release.wait() and "late")
    process = up.start("run", "linger", "--search", "0", "--json")
    until(lambda: up.model.seen("linger"))
    process.send_signal(signal.SIGINT)
    task = json.loads(process.communicate()[0])["id"]
    release.set()
    assert (process.returncode, client.task(task).state) == (130, "cancelled")


def test_flower_shows_the_queues_and_terminates_for_its_own_user_and_pages_only(up):
    login = "Basic " + b64encode(f"admin:{up.facts['token']}".encode()).decode()

    def flower(path, data=None, **headers):
        headers = {"Authorization": login} | headers
        with urlopen(Request(up.facts["flower"] + path, data, headers)) as response:
            return response.read().decode()

    for queue in ("tasks", "capabilities", "approvals"):
        assert f"chordal.{queue}" in flower("/broker")
    url = up.facts["redis_url"]
    with Celery(broker=url, backend=url, set_as_current=False) as app:
        fields = {"require_approval": True}
        task = app.send_task(
            "chordal.run", ["hi"], fields, queue="chordal.tasks", ignore_result=True
        )

    def page():
        try:
            return flower(f"/task/{task.id}")
        except HTTPError as unknown_so_far:
            unknown_so_far.close()
            return ""

    until(lambda: 'id="task-terminate"' in page())
    own, revoke = {"Sec-Fetch-Site": "same-origin"}, f"/api/task/revoke/{task.id}"
    for path, data, headers in [
        (f"/task/{task.id}", None, {"Authorization": ""}),
        (revoke, b"", own | {"Authorization": ""}),
        (revoke, b"", {"Sec-Fetch-Site": "cross-site"}),
        ("/api/task/send-task/chordal.list_holds", b"{}", {"Sec-Fetch-Site": "same-site"}),
    ]:
        with pytest.raises(HTTPError, match=r"40[13]") as refusal:
            flower(path, data, **headers)
        refusal.value.close()
    flower(revoke, b"terminate=true", **own)
    until(lambda: "REVOKED" in page())


def test_an_edited_policy_applies_to_the_next_command(up):
    up.model.script("forbidden", call("read_file", path="tools.py"))
    with (up.project / "chordal.yaml").open("a") as file:
        file.write("policy: {deny: [read_file]}\n")
    assert "the policy denies read_file" in up("run", "forbidden", "-c", "read_file")[0]


def test_a_killed_pool_is_started_again(up, client):
    log = up.home / "logs" / "approvals.log"
    pools = [
        process
        for process in up.processes()
        if "pools" in process.cmdline() and str(log) in [file.path for file in process.open_files()]
    ]
    max(pools, key=lambda process: process.create_time()).kill()
    task = client.submit("held", require_approval=True)
    assert until(lambda: client.holds(task_id=task))

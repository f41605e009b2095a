"""Starting, following, finding, debugging and retrying tasks."""

import json
import re
import threading
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from chordal_workers.testing.cluster import WAIT_SECONDS, until
from chordal_workers.testing.model import Refusal, call
from support.host import signed


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def fact(page, name):
    return page.locator(".facts div", has=page.get_by_text(name, exact=True)).locator("dd")


def archived(served, task_id):
    until(lambda: not served.client.status()["unarchived"] and served.client.outcomes([task_id]))
    return task_id


def test_a_task_is_found_and_its_timeline_follows_calls_and_subtasks(served, page, unique):
    served.model.script(f"sub-{unique[::-1]}", call("refund", order="B2", cents=1), "Refunded.")
    calls = [call("wait_for", gate=unique), call("clerk", prompt=f"sub-{unique[::-1]}")]
    id = served.submit(unique, calls, "Both done.", capabilities=["wait_for", "clerk"])
    page.keyboard.press("2")
    expect(page.get_by_role("searchbox")).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type(unique)
    expect(page.locator("a.row .prompt")).to_have_text([unique])
    for key in ("Escape", "j", "Enter"):
        page.keyboard.press(key)

    expect(page.locator(".step.running", has_text="wait_for")).to_be_visible()
    expect(page.locator(".step.held", has_text="B2")).to_be_visible()
    expect(page.locator(".hold")).to_be_visible()
    served.client.approve(served.holds(id)[0].id, "finance")
    expect(page.locator(".hold").get_by_role("status")).to_have_text("approved by finance")
    (served.project / unique).touch()
    expect(page.locator(".output")).to_have_text("Both done.")
    steps = ["Turn 1", "wait_for", "clerk", "Turn 1", "refund", "Turn 2", "Turn 2"]
    expect(page.locator(".step.succeeded strong")).to_have_text(steps)
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value(unique)
    expect(page.locator("a.row")).to_be_focused()


def test_the_first_turn_is_shown_while_it_runs_and_its_whole_answer_streams(served, page, unique):
    go, answer = threading.Event(), " ".join(f"word{n}" for n in range(400))
    id = served.submit(unique, lambda _: go.wait(WAIT_SECONDS) and answer, search=0, stream=True)
    page.goto(f"/#/tasks/{id}")
    expect(page.locator(".heading .badge")).to_have_text("running")
    turn = page.locator(".step.running summary")
    expect(turn.locator("strong")).to_have_text("Turn 1")

    turn.hover()
    page.mouse.down()  # The row changes many times before the button is released.
    longest = """() => new MutationObserver(() => {
        const text = document.querySelector(".tail")?.textContent;
        if (text) window.tail = text;
    }).observe(document.body, {subtree: true, childList: true, characterData: true})"""
    page.evaluate(longest)
    place = turn.bounding_box()
    go.set()
    expect(page.locator(".step.succeeded")).to_be_visible()
    assert "word0 " not in page.evaluate("window.tail")
    assert page.locator(".step summary").bounding_box() == place
    page.mouse.up()
    expect(page.locator(".step dd").last).to_have_text(answer)


@pytest.mark.usefixtures("each_archive")
def test_a_failed_turn_shows_its_request_and_is_retried_and_forked(served, page, unique):
    id = served.submit(unique, call("add", a=20, b=22), Refusal(400, "No way."), agent="clerk")
    page.goto(f"/#/tasks/{archived(served, id)}")
    failed = page.locator(".step.failed")
    expect(failed.locator("strong")).to_have_text("Turn 2")
    failed.locator("summary").click()
    press(page, "What the model was sent")
    sent = ["You are a clerk.", unique, 'add({"a":20,"b":22})', "42"]
    expect(failed.locator(".request dd")).to_contain_text(sent)

    served.model.script(unique, call("add", a=1, b=1), "Mended.")
    press(page, "Retry")
    expect(page.locator(".output")).to_have_text("Mended.")
    expect(page.locator(".call")).to_contain_text("a: 20")
    retry = archived(served, page.url.rpartition("/")[2])
    fact(page, "Retry of").get_by_role("link").click()
    expect(fact(page, "Retried as")).to_have_text(f"{retry[:8]} succeeded")

    page.locator(".step summary").first.click()
    press(page, "Fork from here")
    page.get_by_label("Model").fill("priced")
    press(page, "Fork")
    expect(page.locator(".call")).to_contain_text("a: 1,")
    expect(page.locator(".output")).to_have_text("Mended.")
    assert served.model.seen(unique)[-1]["model"] == "priced"
    fork = archived(served, page.url.rpartition("/")[2])
    fact(page, "Fork of").get_by_role("link").click()
    expect(fact(page, "Forked as")).to_have_text(f"{fork[:8]} succeeded")


def test_a_retry_that_needs_more_turns_asks_for_them(served, page, unique):
    id = served.submit(unique, call("add", a=1, b=1), "Two.", agent="clerk", limits={"turns": 1})
    page.goto(f"/#/tasks/{id}")
    press(page, "Retry")
    page.get_by_label("Most turns").fill("2")
    press(page, "Retry with these")
    expect(page.locator(".output")).to_have_text("Two.")


def test_the_turn_of_an_agent_in_code_says_that_it_waits_only_while_it_does(served, page, unique):
    task_id, turn = served.submit(unique, "Hm.", agent="waiter", tenant="north"), ".step.turn"
    page.goto(f"/#/tasks/{task_id}")
    expect(page.locator(turn)).to_contain_text("Waits for the signal go")
    page.locator(f"{turn} summary").click()
    expect(page.locator(f"{turn} button")).to_have_text(["Fork from here"])

    page.goto(f"/#token={served.token('north')}")
    expect(page.locator("#holder")).to_contain_text("north")
    page.goto(f"/#/tasks/{task_id}")
    expect(page.locator(f"{turn} summary .label")).to_have_text("Turn 1Waits")
    served.client.signal(task_id, "go", "Gone.")
    expect(page.locator(f"{turn}.succeeded summary .label")).to_have_text("Turn 1Hm.")
    page.locator(f"{turn} summary").click()
    expect(page.locator(f"{turn} dt")).to_have_text(["state", "model", "reply"])


def test_an_operator_sees_tracebacks_and_a_tenant_does_not(served, page, unique):
    raised = served.submit(unique, call("fail", how="hard"), capabilities=["fail"], tenant="north")
    broken = served.submit("Break.", agent="broken", tenant="north")
    page.goto(f"/#/tasks/{raised}")
    page.locator(".call summary").click()
    expect(page.locator(".call")).to_contain_text("raise ValueError(how)")
    page.goto(f"/#/tasks/{broken}")
    page.get_by_text("Traceback", exact=True).click()
    expect(page.locator(".traceback")).to_contain_text('{}["missing"]')

    north = served.api("north")
    for id in (raised, broken):
        assert ".py" not in north.get(f"/tasks/{id}/events").text


@pytest.mark.usefixtures("each_archive")
def test_tasks_are_found_by_id_error_owner_label_and_time(served, page, unique):
    failed = archived(served, served.submit(f"{unique} a", Refusal(400, f"Ärger {unique[::-1]}")))
    other = archived(
        served,
        served.submit(
            f"{unique} b", search=0, tenant=unique, user="kim", metadata={"order": unique}
        ),
    )
    held = served.submit(f"{unique} c", require_approval=True)
    page.goto("/#/tasks")
    rows, search = page.locator("a.row"), page.get_by_role("searchbox")

    def finds(*ids):
        expect(rows).to_have_count(len(ids))
        for n, id in enumerate(ids):
            expect(rows.nth(n)).to_have_attribute("href", f"#/tasks/{id}")

    for text, id in ((other, other), (f"ärger {unique[::-1]}", failed), (held[:8], held)):
        search.fill(text)
        finds(id)
    search.fill(unique)
    finds(held, other, failed)
    for name, value in (("User", "kim"), ("Label", f"order={unique}"), ("Tenant", unique)):
        page.get_by_label(name).fill(value)
        finds(other)
        page.get_by_label(name).fill("")
        finds(held, other, failed)
    page.get_by_label("Tenant").fill(unique)
    soon = f"{datetime.now(UTC) + timedelta(minutes=2):%Y-%m-%dT%H:%M}"
    page.get_by_label("From").fill(soon)
    finds()
    page.get_by_label("From").fill("")
    page.get_by_label("To", exact=True).fill(soon)
    page.reload()
    finds(other)


def test_a_submission_that_a_worker_refused_is_listed(served, page, unique):
    sent = served.celery.send_task(
        "chordal.run", [unique], {"agent": "clerc"}, queue="chordal.tasks"
    )
    page.goto(f"/#/tasks?text={unique}&state=failed")
    page.locator("a.row").click()
    expect(page.locator(".output")).to_contain_text(re.compile("clerc.*clerk"))
    assert page.url.endswith(sent.id)


def test_an_agent_is_given_typed_input(served, page, unique):
    page.keyboard.press("2")
    page.get_by_role("link", name="New task").click()
    page.get_by_label("Agent").select_option("biller")
    page.get_by_role("textbox", name="customer").fill(unique)
    page.get_by_label("cents").fill("1,200")
    page.get_by_label("plan").select_option(label="plus")
    page.get_by_label("lines").fill('["tea"]')
    press(page, "Submit")
    expect(page.get_by_role("alert")).to_contain_text("cents must be a number")
    page.get_by_label("cents").fill(str(2**60 + 1))
    page.get_by_label("cents").press("Control+Enter")
    expect(page.locator(".heading .badge")).to_have_text("succeeded")
    given = {"customer": unique, "cents": 2**60 + 1, "plan": "plus", "lines": ["tea"]}
    assert json.loads(page.locator(".output").inner_text()) == given | {"urgent": False}


@pytest.mark.usefixtures("each_archive")
def test_a_submitted_task_goes_on_as_a_conversation(served, page, unique):
    served.model.script(f"first {unique}", "Which order?")
    served.model.script(f"second {unique}", call("refund", order="A7", cents=5), "It is refunded.")
    page.goto("/#/new?agent=clerk")
    page.get_by_label("Prompt").fill(f"first {unique}")
    page.get_by_label("Tenant").fill("north")
    press(page, "Submit")
    page.get_by_role("link", name="Reply").click()
    page.get_by_role("textbox", name="Message").fill(f"second {unique}")
    press(page, "Send")
    press(page, "Approve")
    said = [f"first {unique}", "Which order?", f"second {unique}", "It is refunded."]
    expect(page.locator(".said, .output")).to_have_text(said)
    last = served.model.seen(f"second {unique}")[-1]["messages"]
    assert [message["content"] for message in last[1:3]] == said[:2]
    assert served.client.tasks(text=f"second {unique}")[0].tenant == "north"


def test_a_new_task_starts_with_an_agent_that_the_token_may_use(served, page, unique):
    agent = page.get_by_label("Agent")
    page.goto("/#/new")
    expect(agent).to_have_value("default")

    served.model.script(unique, "Done.")
    page.goto(f"/#token={signed('ann')}")
    expect(page.locator("#holder")).to_contain_text("ann")
    page.goto("/#/new")
    expect(agent).to_have_value("adder")
    expect(agent.get_by_role("option", name="default")).to_have_count(0)
    expect(agent.get_by_role("option", name="auto")).to_have_count(1)
    page.get_by_label("Prompt").fill(unique)
    press(page, "Submit")
    expect(page.locator(".output")).to_have_text("Done.")


@pytest.mark.parametrize("place", ["tasks/{id}", "conversations/{name}"])
def test_a_message_overtakes_a_hold(served, page, unique, place):
    refund = call("refund", order="A7", cents=5)
    task_id = served.submit(f"first {unique}", refund, agent="clerk", conversation=unique)
    served.model.script(f"<b>no</b> {unique}", "Left as it is.")
    page.goto("/#/" + place.format(id=task_id, name=unique))
    expect(page.get_by_role("button", name="Approve")).to_be_visible()
    page.get_by_role("textbox", name="Message").fill(f"<b>no</b> {unique}")
    press(page, "Send")
    expect(page.locator(".output")).to_have_text("Left as it is.")
    expect(page.get_by_text(f"<b>no</b> {unique}")).to_be_visible()
    expect(page.get_by_text("by a message from").first).to_be_visible()


def test_files_go_with_a_task_and_come_back_as_downloads(served, page, unique):
    content = f"<script>alert(1)</script> {unique}".encode()
    chosen = [{"name": x, "mimeType": "text/html", "buffer": content} for x in ("é.html", "b.txt")]
    page.goto("/#/new?tenant=north")
    page.get_by_label("Prompt").fill("Read it.")
    page.get_by_label("Add files").set_input_files(chosen)
    press(page, "Remove b.txt")
    press(page, "Submit")
    expect(page.locator(".heading .badge")).to_have_text("succeeded")
    with page.expect_download() as download:
        page.locator("section", has_text="Files given").get_by_role("button").click()
    assert download.value.suggested_filename == "é.html"
    assert download.value.path().read_bytes() == content

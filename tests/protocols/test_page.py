"""The example page in Chromium, from an origin of its own."""

import pytest
from playwright.sync_api import expect

from chordal import InvalidInput, Settings
from chordal_workers.testing.cluster import WAIT_SECONDS
from chordal_workers.testing.model import call
from support.browser import PROGRAM, chromium


@pytest.mark.needs(PROGRAM)
def test_the_page_asks_for_an_answer_and_an_approval_across_a_reload(served, site, unique):
    question, answer = call("ask_user", question="Which order?"), "It is <b>cancelled</b>."
    served.model.script(unique, question, call("cancel_order", order="A2"), answer)
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(WAIT_SECONDS * 1000)
        page.goto(f"{site}/#api={served.url}&token={served.token('ann')}")
        page.get_by_label("Message").fill(unique)
        page.get_by_role("button", name="Send").click()
        page.get_by_role("textbox", name="Answer").fill("The lamp")
        page.get_by_role("button", name="Answer").click()
        page.get_by_role("button", name="Approve").wait_for()
        page.reload()
        page.get_by_role("button", name="Approve").click()
        lines = [unique, "ask_user", "The lamp", "cancel_order", "Cancelled a lamp.", answer]
        shown = page.locator("#messages p:visible")
        expect(shown).to_contain_text(lines, timeout=WAIT_SECONDS * 1000)
        assert shown.count() == len(lines)


def test_only_the_named_origins_may_call(served, site):
    api, asks = served.api(None), {"Access-Control-Request-Method": "POST"}
    allowed = api.options("/v1/chat/completions", headers={"Origin": site, **asks})
    assert allowed.headers["access-control-allow-origin"] == site
    assert "access-control-allow-credentials" not in allowed.headers
    other = api.options("/tasks", headers={"Origin": "http://127.0.0.1:1", **asks})
    assert "access-control-allow-origin" not in other.headers
    stranger = api.get("/tasks", headers={"Origin": site})
    assert (stranger.status_code, stranger.headers["access-control-allow-origin"]) == (401, site)


def test_no_origin_may_call_by_default():
    assert not Settings.load(_env_file=None).cors_origins
    with pytest.raises(InvalidInput, match=r"CORS_ORIGINS.*no path"):
        Settings.load(_env_file=None, cors_origins="https://a.example, https://b.example/chat")

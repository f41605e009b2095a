"""What holds on every page: the account, small screens and accessibility."""

import re

import pytest
from playwright.sync_api import expect

from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import Refusal, call
from support.programs import npm_package

AXE = "axe-core@4.14.1"


def sign_in(page, token, stay=False):
    page.get_by_label("Token").fill(token)
    page.get_by_label("Stay signed in").set_checked(stay)
    page.get_by_role("button", name="Sign in").click()


def test_signing_in_takes_a_known_token_and_leaves_no_cookie(served, page):
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_focused()
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("doesn't know")
    sign_in(page, served.token("north"))
    expect(page.locator("#holder")).to_have_text("north · north")
    assert not page.get_by_role("link", name="Operations").count()
    assert not page.context.cookies()


def test_tabs_follow_each_others_account(served, page, unique):
    served.submit(unique, call("refund", order="A", cents=1), capabilities=["refund"])
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, served.token("ops"), stay=True)
    page.get_by_label("Note").fill("a draft by ops")
    second = page.context.new_page()
    second.goto("/")
    second.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    sign_in(second, served.token("finance"), stay=True)
    expect(page.locator("#holder")).to_have_text("finance")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".hold").get_by_role("status")).to_have_text("approved by finance")


def test_a_page_is_gone_as_soon_as_its_link_is_followed(page):
    follow = "link => { link.click(); return document.querySelector('main h1').textContent }"
    assert page.get_by_role("link", name="Statistics").evaluate(follow) == "Statistics"


def test_a_console_that_could_not_load_tries_again(page):
    page.route("**/me", lambda route: route.abort())
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    page.unroute("**/me")
    expect(page.get_by_role("heading", name="Approvals")).to_be_visible()


@pytest.fixture(scope="module")
def axe(request):
    return (npm_package(request, AXE) / "axe-core/axe.min.js").read_text()


def tour(served, page, unique):
    """Shows each page in turn, with its forms and rows open, and yields its address."""
    calls = [
        call("refund", order=unique * 9, cents=1),
        call("ask_user", question="Which?", choices=["Post", "Courier"]),
        call("write_file", path=unique, content="a new line\n"),
    ]
    names = ["refund", "ask_user", "write_file"]
    served.holds(served.submit(unique * 20, calls, capabilities=names, conversation=unique), 3)
    failed = served.submit(f"Add {unique}", call("add", a=1, b=2), Refusal(400), agent="clerk")
    until(lambda: served.client.stats(by="capability") and served.client.outcomes([failed]))
    pages = {
        "holds": [".hold [data-key=e]"],
        "tasks": [],
        f"tasks/{failed}": ["text=Fork…", ".step.failed summary", "text=What the model was sent"],
        "new?agent=biller": ["summary"],
        f"conversations/{unique}": [".hold h2"],
        "capabilities?q=book+a+room": [".capability summary"],
        "stats": [".sort"],
        "operations": ["[aria-label='Change north']"],
    }
    for address, clicks in pages.items():
        page.goto(f"/#/{address}")
        for selector in clicks:
            page.locator(selector).first.click()
        expect(page.locator("main .card").first).to_be_visible()
        expect(page.locator(".loading")).to_have_count(0)
        expect(page.locator("main")).not_to_contain_text(re.compile("NaN|undefined|can't be shown"))
        yield address
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    yield "sign-in"


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 320)])
def test_every_page_passes_axe_and_fits_the_screen(served, page, unique, axe, scheme, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.emulate_media(color_scheme=scheme)
    page.evaluate(axe)
    cramped = """() => [...document.querySelectorAll("nav a, .filters > *")]
        .filter((each) => each.scrollWidth > each.offsetWidth || each.offsetWidth < 30)
        .map((each) => each.outerHTML)"""
    faults = []
    for address in tour(served, page, unique):
        for found in page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]:
            faults.append((address, found["id"], [node["html"] for node in found["nodes"][:3]]))
        faults += [(address, "cramped", html) for html in page.evaluate(cramped)]
        assert page.evaluate("document.documentElement.scrollWidth") <= width, address
    assert not faults

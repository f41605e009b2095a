"""From the way that a request names a page or a database to the thing itself."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from chordal import NotFound, TaskFailed
from chordal_capabilities.notion import routes
from chordal_capabilities.notion.api import Api, Json

MAX_RESULTS = 1000
MAX_CHOICES = 10
_LINK = re.compile(rf"(?:https?://[^\s?#]*[/-])?({routes.ID})/?(?:[?#]\S*)?")
_PEEK = re.compile(rf"https?://\S*[?&]p=({routes.ID})(?:[&#]\S*)?")
"""A link to a page that is open over another."""
_SHARE = "Check it, and that the page is shared with the integration."


def resolve(api: Api, name: str, ask: Callable[[str, Sequence[str]], Any]) -> Json:
    """A page, a data source or a database. `ask` gets a person's choice among several."""
    if id := _linked(name):
        return _retrieve(api, id)
    matches = _matches(api, name)
    if not matches:
        raise TaskFailed(f"Notion has no page or database titled {name!r}. {_SHARE}")
    if len(matches) == 1:
        return matches[0]
    if len(matches) > MAX_CHOICES:
        question = f"{len(matches)} pages match {name!r}. Which one is meant? Give its link."
        choices = {}
    else:
        question = f"Several pages match {name!r}. Which one is meant?"
        choices = {_label(api, match): match for match in matches}
    # Sorted, because the question must be the same when the turn is taken again.
    for again in ("", "That is not a choice or a link. ", "Nor is that. "):
        answer = str(ask(again + question, sorted(choices)))
        if answer in choices:
            return choices[answer]
        if id := _linked(answer):
            return _retrieve(api, id)
    raise TaskFailed(f"The answer {answer[:200]!r} is neither one of the choices nor a link.")


def title_of(found: Json) -> str:
    parts = found.get("title")
    if parts is None:
        values = found.get("properties", {}).values()
        parts = next((value["title"] for value in values if value.get("type") == "title"), [])
    return "".join(part["plain_text"] for part in parts)


def _matches(api: Api, name: str) -> list[Json]:
    """Those with that very title, or else those whose title contains it."""
    body: Json = {"query": name, "page_size": 100}
    results: dict[str, Json] = {}
    for _ in range(MAX_RESULTS // 100):
        page = api.json("search", body)
        results |= {each["id"]: each for each in page["results"] if not each.get("in_trash")}
        if not page["has_more"]:
            break
        body["start_cursor"] = page["next_cursor"]
    else:  # The rest may hold another page with this title, so no match is known to be the one.
        raise TaskFailed(f"Over {MAX_RESULTS:,} pages match {name!r}. Name the page by its link.")
    wanted = _plain(name)
    titled = [(_plain(title_of(each)), each) for each in results.values()]
    exact = [each for title, each in titled if title == wanted]
    # Whole words, so that a missing "Plan" is not taken for "Planets".
    within = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9])")
    return exact or [each for title, each in titled if within.search(title)]


def _plain(title: str) -> str:
    text = unicodedata.normalize("NFKC", title).casefold()
    return " ".join(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())


def _label(api: Api, match: Json) -> str:
    place = ""
    if (parent := routes.parent_of(match)) and parent[0] != "blocks":
        with suppress(NotFound):  # The parent need not be shared.
            place = f"in {title_of(api.json('/'.join(parent)))}, "
    return f"{title_of(match)} ({place}{match['id']})"


def _linked(text: str) -> str | None:
    """The id that a text is, or that a link leads to."""
    found = _PEEK.fullmatch(text.strip()) or _LINK.fullmatch(text.strip())
    return routes.id_of(found[1]) if found else None


def _retrieve(api: Api, id: str) -> Json:
    with suppress(NotFound):  # A link doesn't say which of the two it leads to; its block does.
        block = api.json(f"blocks/{id}")
        return api.json(f"{'databases' if block['type'] == 'child_database' else 'pages'}/{id}")
    raise TaskFailed(f"Notion has no page or database with the id {id}. {_SHARE}")

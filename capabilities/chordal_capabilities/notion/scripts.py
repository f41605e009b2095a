"""`notion_read` and `notion_write`: sandboxed scripts, whose requests are checked and recorded."""

import ast
import json
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from secrets import token_hex
from typing import Annotated, Any, Self

from pydantic import Field

from chordal import (
    Call,
    CallError,
    Event,
    EventLike,
    Interrupted,
    InvalidInput,
    Result,
    Setup,
    capability,
)
from chordal_capabilities.notion import api as notion_api
from chordal_capabilities.notion.api import HOST, TURNED_AWAY, Api, Cache, Json, error, get, parsed
from chordal_capabilities.sandbox import Finished, Sandbox
from chordal_capabilities.sandbox.proxy import Forward, Proxy, Request, Response
from chordal_capabilities.sandbox.sandbox import backend
from chordal_capabilities.workspace.names import listed

WAS_READ = "notion_read"  # ids: those that the call had not read before.
SENDING = "notion_sending"  # key, request, ids. Written first, so a crash can't hide a change.
CHANGED = "notion_changed"  # key, request, ids.
REJECTED = "notion_rejected"  # key, request, reason: the request changed nothing.
INCOMPLETE = "notion_incomplete"  # request: Notion left some of its results out.
MAX_IDS = 50
"""How many the model is shown. The task's result has all."""


@dataclass
class Activity:
    read: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    uncertain: list[str] = field(default_factory=list)
    """Of changes that were sent and got no clear answer."""
    made: list[str] = field(default_factory=list)
    """The requests that changed something."""
    rejected: list[str] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)
    """The requests whose results Notion cut off."""

    @classmethod
    def of(cls, events: Iterable[EventLike]) -> Self:
        activity, pending = cls(), {}
        for event in events:
            data = event.data
            if event.type == WAS_READ:
                activity.read += data["ids"]
            elif event.type == INCOMPLETE:
                activity.incomplete.append(data["request"])
            elif event.type == SENDING:
                pending[data["key"]] = data
            elif event.type == CHANGED:
                pending.pop(data["key"], None)
                activity.changed += data["ids"]
                activity.made.append(data["request"])
            elif event.type == REJECTED:
                pending.pop(data["key"], None)
                activity.rejected.append(f"{data['request']}: {data['reason']}")
        activity.read = [*dict.fromkeys(activity.read)]
        activity.changed = [*dict.fromkeys(activity.changed)]
        activity.uncertain = [*{id: None for data in pending.values() for id in data["ids"]}]
        activity.unanswered = [data["request"] for data in pending.values()]
        return activity

    def __str__(self) -> str:
        made = f"Changed so far: {listed(self.changed, MAX_IDS)}, by {listed(self.made, MAX_IDS)}."
        unknown = f"It is not known whether this took effect: {listed(self.unanswered, MAX_IDS)}."
        parts = ([made] if self.made else []) + ([unknown] if self.unanswered else [])
        return " ".join(parts) or "Nothing in Notion was changed."


MAX_DEPTH = 50
_LISTED = ("page", "database", "data_source")


def is_incomplete(page: Json) -> bool:
    """Notion ends a query at 10,000 results with `has_more` false, and says so only here."""
    return bool((page.get("request_status") or {}).get("type") == "incomplete")


class Interceptor:
    """Checks, sends and records each request of one script."""

    def __init__(
        self, api: Api, cache: Cache, call: Call, writes: bool, seconds: float, pages: Iterable[str]
    ) -> None:
        self._api, self._cache, self._call, self._writes = api, cache, call, writes
        self._deadline = time.monotonic() + seconds
        self._parents = {id: ("pages", id) for id in pages}
        """Of the blocks seen so far. A page can be addressed as a block, and stands for itself."""
        self._read: set[str] = set()
        self._events: list[Event] = []
        self._in_doubt = False

    @property
    def activity(self) -> Activity:
        return Activity.of(self._events)

    def __call__(self, request: Request, _: Forward) -> Response:
        # No other header of the script's has a use, and some change what a request means.
        kept = {name: text for name, text in request.headers.items() if name == "content-type"}
        request = replace(request, headers=kept)
        if notion_api.is_read(request):
            return self._reading(request)
        facts = {"key": token_hex(8), "request": f"{request.method} {request.path[:200]}"}
        if reason := self._objection(request):
            self._note(REJECTED, facts | {"reason": reason})
            return error(403, "restricted_resource", reason)
        return self._changing(request, facts)

    def _objection(self, request: Request) -> str | None:
        if not self._writes:
            return "notion_read allows only known reads. To change Notion, use notion_write."
        if not notion_api.is_content(request):
            return "Scripts may not use this part of the API."
        if self._in_doubt:
            return "An earlier change got no clear answer, so this script may make no more."
        return None

    def _reading(self, request: Request) -> Response:
        response = self._fetch(request)
        if response.status == 200:
            line = f"{request.method} {request.path.partition('?')[0][:200]}"
            if is_incomplete(parsed(response.body)) and line not in self.activity.incomplete:
                self._note(INCOMPLETE, {"request": line})
            found = self._learn(response)
            rows = [each["id"] for each in found if each.get("object") in _LISTED]
            ids = dict.fromkeys([*self._pages(notion_api.subject(request)), *rows])
            if new := [id for id in ids if id not in self._read]:
                self._read.update(new)
                self._note(WAS_READ, {"ids": new})
        return response

    def _changing(self, request: Request, facts: Json) -> Response:
        ids = self._pages(notion_api.subject(request) or notion_api.parent_of(parsed(request.body)))
        self._note(SENDING, facts | {"ids": ids})
        response = self._send(request)
        body = parsed(response.body)
        if response.status in TURNED_AWAY or 400 <= response.status < 500:
            reason = f"{response.status} {body.get('message', '')}"[:500]
            self._note(REJECTED, facts | {"reason": reason})
            return response
        if response.status in (200, 201) and "object" in body:
            self._learn(response)
            if body["object"] in _LISTED:
                ids = [body["id"]]
            elif body["object"] == "comment":
                ids = self._pages(notion_api.parent_of(body)) or ids
            self._note(CHANGED, facts | {"ids": ids or [body.get("id", "")]})
        else:
            self._in_doubt = True
        self._cache.clear(self._call.task_id)
        return response

    def _pages(self, subject: tuple[str, str] | None) -> list[str]:
        """The page that a block is in. A page, a database or a data source stands for itself."""
        for _ in range(MAX_DEPTH):
            if not subject or subject[0] != "blocks":
                break
            if (id := subject[1]) not in self._parents:
                self._learn(self._fetch(get(f"blocks/{id}")))
            # The block's own id is better than none.
            subject = self._parents.get(id, ("pages", id))
        return [subject[1]] if subject and subject[0].removesuffix("s") in _LISTED else []

    def _learn(self, response: Response) -> list[Json]:
        """The objects in a response. Their parents are noted, which saves asking for them."""
        body = parsed(response.body)
        found = [each for each in body.get("results", [body]) if notion_api.id_of(each.get("id"))]
        for each in found:
            whole = each.get("type") in ("child_page", "child_database")
            if whole or each.get("object") in _LISTED:
                self._parents[each["id"]] = ("pages", each["id"])
            elif each.get("object") == "block" and (parent := notion_api.parent_of(each)):
                self._parents[each["id"]] = parent
                if parent[0] == "pages":
                    self._parents[parent[1]] = parent
        return found

    def _fetch(self, request: Request) -> Response:
        if request.method != "GET" or request.path.startswith("/v1/file_uploads"):
            return self._send(request)  # An upload's status is meant to be polled.
        return self._cache.fetch(self._call.task_id, request, lambda: self._send(request))

    def _send(self, request: Request) -> Response:
        return self._api.send(request, self._deadline, self._call.stopped)

    def _note(self, type: str, data: dict[str, Any]) -> None:
        self._events.append(Event(type, "", data))
        self._call.note(type, data)


READ, WRITE = "notion_read", "notion_write"
PAGES = "notion pages"
"""The key under which a task keeps the id, kind and title of each page that it names."""
FAILED = "The script failed:\n"
Code = Annotated[str, Field(min_length=1, max_length=100_000)]


def capabilities(setup: Setup) -> list[object]:
    sandbox, fetched = Sandbox.of(setup), Cache(setup)
    runner = Path(__file__).with_name("runner.py").read_text()

    @cache
    def connected() -> Api:
        try:
            return Api(setup.project)
        except InvalidInput as error:
            raise CallError(str(error)) from None

    def ready(call: Call, code: str) -> None:
        """Raise if the script can't run, so that nobody is asked to approve it."""
        connected()
        backend(sandbox.settings.backend)
        try:
            ast.parse(code, "script.py")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise CallError(f"The script was not run. {type(error).__name__}: {error}") from None

    def preview(call: Call, code: str) -> str:
        """The hold shows the code itself, as the call's argument."""
        return "\n".join(described(call.kept.get(PAGES, {})))

    def run(code: str, call: Call, writes: bool) -> Result:
        api = connected()
        pages = {name: page["id"] for name, page in call.kept.get(PAGES, {}).items()}
        if call.approved_by:  # While it was held, people may have edited what it will overwrite.
            fetched.clear(call.task_id)
        interceptor = Interceptor(
            api, fetched, call, writes, sandbox.settings.seconds, pages.values()
        )
        finished = sandbox.run(
            [sys.executable, "-c", runner],
            call,
            input=json.dumps({"code": code, "pages": pages, "url": f"http://{HOST}"}).encode(),
            workspace=False,
            proxy=Proxy(api.hosts, interceptor),
        )
        return _result(finished, interceptor.activity, call)

    @capability(effect="read", timeout=sandbox.timeout, searchable=False, ask=ready)
    def notion_read(code: Code, call: Call) -> Result:
        """Run a Python script that reads or searches Notion, and return what it prints.

        Args:
            code: A whole script. It has `notion`, a notion_client.Client, and `pages`, the ids
                of the pages that the request names, by title.
        """
        return run(code, call, writes=False)

    @capability(timeout=sandbox.timeout, searchable=False, ask=ready, preview=preview)
    def notion_write(code: Code, call: Call) -> Result:
        """Run a Python script that changes Notion, and return what it prints and what it changed.

        Args:
            code: A whole script, with `notion` and `pages` as for notion_read. It may also read.
        """
        return run(code, call, writes=True)

    return [notion_read, notion_write]


def described(pages: dict[str, dict[str, str]]) -> list[str]:
    """With the real titles, since a request may give only part of one."""
    return [
        f"pages[{name!r}] is {page['id']}, the {page['kind']} titled {page['title'][:200]!r}."
        for name, page in pages.items()
    ]


def _result(finished: Finished, did: Activity, call: Call) -> Result:
    if did.unanswered:
        raise Interrupted(f"Notion gave no clear answer to a change. {did}")
    rejected = f"These requests changed nothing: {listed(did.rejected, 5)}"
    # A script can catch the error and print that all went well.
    if not finished.ok or (did.rejected and not did.made):
        problem = finished.result().content if not finished.ok else f"{finished.output}{rejected}"
        before = Activity.of(call.journal())
        advice = " Don't make those changes again." if before.made else ""
        return Result(f"{before}{advice} {FAILED}{problem}", error=True, certain=True)
    facts = {"read": did.read[:MAX_IDS], "changed": did.changed[:MAX_IDS]}
    warnings = [rejected] if did.rejected else []
    if did.incomplete:
        warnings.append(
            f"Notion's results for {listed(did.incomplete, 5)} were incomplete: a query stops at "
            "10,000 rows. Counts and lists miss rows, unless narrower queries fetched the rest."
        )
    warning = {"warning": "\n".join(warnings)} if warnings else {}
    return Result(json.dumps(facts | warning | {"output": finished.output}, ensure_ascii=False))

"""The proxy's say on each request of one script: what may pass, and the record of what did."""

import time
from collections.abc import Iterable
from dataclasses import replace
from secrets import token_hex
from typing import Any

from chordal import Call, Event
from chordal_capabilities.notion import activity, routes
from chordal_capabilities.notion.activity import Activity
from chordal_capabilities.notion.api import TURNED_AWAY, Api, Json, error, get, parsed
from chordal_capabilities.notion.cache import Cache
from chordal_capabilities.sandbox.proxy import Forward, Request, Response

MAX_DEPTH = 50
_LISTED = ("page", "database", "data_source")


class Gate:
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
        if routes.is_read(request):
            return self._reading(request)
        facts = {"key": token_hex(8), "request": f"{request.method} {request.path[:200]}"}
        if reason := self._objection(request):
            self._note(activity.REJECTED, facts | {"reason": reason})
            return error(403, "restricted_resource", reason)
        return self._changing(request, facts)

    def _objection(self, request: Request) -> str | None:
        if not self._writes:
            return "notion_read allows only known reads. To change Notion, use notion_write."
        if not routes.is_content(request):
            return "Scripts may not use this part of the API."
        if self._in_doubt:
            return "An earlier change got no clear answer, so this script may make no more."
        return None

    def _reading(self, request: Request) -> Response:
        response = self._fetch(request)
        if response.status == 200:
            found = self._learn(response)
            rows = [each["id"] for each in found if each.get("object") in _LISTED]
            ids = dict.fromkeys([*self._pages(routes.subject(request)), *rows])
            if new := [id for id in ids if id not in self._read]:
                self._read.update(new)
                self._note(activity.READ, {"ids": new})
        return response

    def _changing(self, request: Request, facts: Json) -> Response:
        ids = self._pages(routes.subject(request) or routes.parent_of(parsed(request.body)))
        self._note(activity.SENDING, facts | {"ids": ids})
        response = self._send(request)
        body = parsed(response.body)
        if response.status in TURNED_AWAY or 400 <= response.status < 500:
            reason = f"{response.status} {body.get('message', '')}"[:500]
            self._note(activity.REJECTED, facts | {"reason": reason})
            return response
        if response.status in (200, 201) and "object" in body:
            self._learn(response)
            if body["object"] in _LISTED:
                ids = [body["id"]]
            elif body["object"] == "comment":
                ids = self._pages(routes.parent_of(body)) or ids
            self._note(activity.CHANGED, facts | {"ids": ids or [body.get("id", "")]})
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
        found = [each for each in body.get("results", [body]) if routes.id_of(each.get("id"))]
        for each in found:
            whole = each.get("type") in ("child_page", "child_database")
            if whole or each.get("object") in _LISTED:
                self._parents[each["id"]] = ("pages", each["id"])
            elif each.get("object") == "block" and (parent := routes.parent_of(each)):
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

"""Requests to Notion: what each one does, its rate limits, and a task's cache of responses.

The task's key is a hash from an address to its response, or to the mark of whoever is
fetching it. `size` counts the bytes.
"""

import json
import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from secrets import token_hex
from typing import Any
from urllib.parse import parse_qsl, urlencode
from uuid import UUID

import httpx2

from chordal import InvalidInput, NotFound, Project, Setup, TaskFailed, Unavailable
from chordal_capabilities.sandbox import Host
from chordal_capabilities.sandbox.proxy import Proxy, Request, Response

ID = "-?".join(f"[0-9a-fA-F]{{{size}}}" for size in (8, 4, 4, 4, 12))
_WORD = r"[\w-]+"
"""Matches an id in a path. A wrong one goes through, to get Notion's own error."""
_READS = {
    "GET": (
        rf"pages/{_WORD}(/markdown|/properties/[^/]+)?",
        rf"blocks/{_WORD}(/children)?",
        rf"databases/{_WORD}",
        rf"data_sources/{_WORD}(/templates)?",
        rf"(users|comments|file_uploads|views)(/{_WORD})?",
        rf"views/{_WORD}/queries/{_WORD}",
        "custom_emojis",
    ),
    "POST": (
        "search",
        rf"data_sources/{_WORD}/query",
        rf"views/{_WORD}/queries",
        "blocks/meeting_notes/query",
    ),
}
_CONTENT = "pages|blocks|databases|data_sources|comments|file_uploads|views"


def is_read(request: Request) -> bool:
    """Whatever is not known to be a read counts as a change."""
    path = request.path.partition("?")[0]
    return any(re.fullmatch(f"/v1/{each}", path) for each in _READS.get(request.method, ()))


def is_content(request: Request) -> bool:
    """Whether it is about the workspace's content, and not, say, about the token."""
    return bool(re.fullmatch(rf"/v1/({_CONTENT})(/{_WORD})*", request.path.partition("?")[0]))


def id_of(value: Any) -> str | None:
    """Return the value with dashes, as Notion writes an id, or None if it is no id."""
    return str(UUID(value)) if isinstance(value, str) and re.fullmatch(ID, value) else None


def subject(request: Request) -> tuple[str, str] | None:
    """The kind and id of what the address names, such as `("blocks", id)`."""
    path, _, query = request.path.partition("?")
    kind, _, rest = path.removeprefix("/v1/").partition("/")
    if block := id_of(dict(parse_qsl(query)).get("block_id")):
        return "blocks", block
    id = id_of(rest.partition("/")[0])
    return (kind, id) if id else None


def parent_of(value: dict[str, Any]) -> tuple[str, str] | None:
    """The kind and id of the parent that an object, or a request's body, names."""
    if isinstance(parent := value.get("parent"), dict):
        for kind in ("block", "page", "data_source", "database"):
            if id := id_of(parent.get(f"{kind}_id")):
                return f"{kind}s", id
    return None


def canonical(request: Request) -> str:
    """The same for addresses that differ only in how they are spelled."""
    path, _, query = request.path.partition("?")
    pairs = sorted(pair for pair in parse_qsl(query) if pair != ("page_size", "100"))
    path = "/".join(id_of(part) or part for part in path.split("/"))
    return f"{path}?{urlencode(pairs)}"


HOST = "api.notion.com"
VERSION = "2026-03-11"
ATTEMPTS = 5
TURNED_AWAY = (429, 529)
"""Notion did nothing, and says when to come back."""
Json = dict[str, Any]


class Api:
    """Any thread may use it."""

    def __init__(self, project: Project) -> None:
        token = project.expand("${NOTION_TOKEN:-}").strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise InvalidInput("Set NOTION_TOKEN to the token of a Notion integration.")
        url = project.expand("${NOTION_BASE_URL:-}").strip() or None
        headers = {"Authorization": f"Bearer {token}", "Notion-Version": VERSION}
        try:
            self.hosts = {HOST: Host(url=url, headers=headers)}
        except ValueError:
            raise InvalidInput(f"NOTION_BASE_URL must be a URL such as https://{HOST}.") from None
        self._forward = Proxy(self.hosts).forward
        self._resume_at = 0.0

    def send(self, request: Request, deadline: float, stopped: threading.Event) -> Response:
        """Only a read is repeated after a server's error, since a change may have been made."""
        repeatable = is_read(request)
        for attempt in range(ATTEMPTS):
            # The limit is the token's, so one refusal makes all of this worker's requests wait.
            pause = max(0, self._resume_at - time.monotonic())
            if (pause and time.monotonic() + pause > deadline) or stopped.wait(pause):
                return error(429, "rate_limited", f"Notion asks to wait {pause:.0f} seconds.")
            response = self._attempt(request)
            backoff = 0.25 * 2**attempt * random.uniform(0.5, 1)
            if response.status in TURNED_AWAY:
                asked = {name.lower(): text for name, text in response.headers}.get("retry-after")
                seconds = int(asked) if asked and asked.isdecimal() else backoff
                self._resume_at = max(self._resume_at, time.monotonic() + seconds)
            elif (
                not (response.status >= 500 and repeatable and attempt + 1 < ATTEMPTS)
                or time.monotonic() + backoff > deadline
                or stopped.wait(backoff)
            ):
                break
        return response

    def _attempt(self, request: Request) -> Response:
        try:
            return self._forward(request)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout):
            # Nothing was sent, so it may be tried again like a request that was turned away.
            return error(529, "service_unavailable", "Notion can't be reached.")
        except httpx2.HTTPError as failure:
            return error(504, "gateway_timeout", f"No answer came: {type(failure).__name__}.")

    def json(self, path: str, body: Json | None = None) -> Json:
        """A read for a hook. It waits only briefly, since a turn can wait without a thread."""
        request = get(path)
        if body is not None:
            headers = {"content-type": "application/json"}
            request = Request("POST", HOST, request.path, headers, json.dumps(body).encode())
        response = self.send(request, time.monotonic() + 3, threading.Event())
        found = parsed(response.body)
        if response.status == 200 and "object" in found:
            return found
        problem = (
            f"A request to Notion failed: {found.get('message', f'status {response.status}.')}"
        )
        if response.status in TURNED_AWAY or response.status >= 500:
            outage = Unavailable(problem)
            outage.retry_after = max(0, self._resume_at - time.monotonic())
            raise outage
        if response.status == 404:
            raise NotFound(problem)
        raise TaskFailed(problem + (" Check NOTION_TOKEN." if response.status == 401 else ""))


def get(path: str) -> Request:
    return Request("GET", HOST, f"/v1/{path}")


def parsed(body: bytes) -> Json:
    """Parse a JSON object. Anything else gives an empty one."""
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def error(status: int, code: str, message: str) -> Response:
    """Make an error in Notion's form, so that notion-client raises it with this message."""
    body = {"object": "error", "status": status, "code": code, "message": message}
    return Response(status, json.dumps(body).encode(), (("content-type", "application/json"),))


SECONDS = 600
MAX_BYTES = 4_000_000
WAIT_SECONDS = 10
_CLAIM = """
if redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2]) == 1 and redis.call('TTL', KEYS[1]) < 0 then
  redis.call('EXPIRE', KEYS[1], ARGV[3])
end
return redis.call('HGET', KEYS[1], ARGV[1])
"""
# A change takes the mark away, so a response that may be from before it is not stored.
_STORE = """
if redis.call('HGET', KEYS[1], ARGV[1]) ~= ARGV[2] then return end
if #ARGV[3] > 0 and redis.call('HINCRBY', KEYS[1], 'size', #ARGV[3]) <= tonumber(ARGV[4]) then
  return redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
end
redis.call('HDEL', KEYS[1], ARGV[1])
"""
_MARK = b"fetching "


class Cache:
    def __init__(self, setup: Setup) -> None:
        self._state = setup.state("notion")

    def fetch(self, task_id: str, request: Request, send: Callable[[], Response]) -> Response:
        """Of those who want one address at the same time, one fetches and the others wait."""
        keys, address = [self._state.task_key(task_id)], canonical(request)
        mark = _MARK + token_hex(8).encode()
        deadline = time.monotonic() + WAIT_SECONDS
        with suppress(Unavailable):
            while (found := self._state.script(_CLAIM, keys, address, mark, SECONDS)) != mark:
                if not found.startswith(_MARK):
                    return Response(200, found, (("content-type", "application/json"),))
                if time.monotonic() > deadline:
                    break
                time.sleep(0.02)
        body = b""
        try:
            if (response := send()).status == 200:
                body = response.body
            return response
        finally:
            with suppress(Unavailable):
                kept = body if len(body) <= MAX_BYTES else b""
                self._state.script(_STORE, keys, address, mark, kept, MAX_BYTES)

    def clear(self, task_id: str) -> None:
        """Drop a task's whole cache: a change shows in parents, relations and synced blocks."""
        self._state.command("DEL", self._state.task_key(task_id))

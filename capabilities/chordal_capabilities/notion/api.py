"""Requests to Notion, with the token, the API version, and patience for its rate limits."""

import json
import random
import re
import time
from threading import Event as Flag
from typing import Any

import httpx2

from chordal import InvalidInput, NotFound, Project, TaskFailed, Unavailable
from chordal_capabilities.notion import routes
from chordal_capabilities.sandbox import Host
from chordal_capabilities.sandbox.proxy import Proxy, Request, Response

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

    def send(self, request: Request, deadline: float, stopped: Flag) -> Response:
        """Only a read is repeated after a server's error, since a change may have been made."""
        repeatable = routes.is_read(request)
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
        response = self.send(request, time.monotonic() + 3, Flag())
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
        raise TaskFailed(problem + " Check NOTION_TOKEN." * (response.status == 401))


def get(path: str) -> Request:
    return Request("GET", HOST, f"/v1/{path}")


def parsed(body: bytes) -> Json:
    """Empty unless it is a JSON object."""
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def error(status: int, code: str, message: str) -> Response:
    """In Notion's form, so that notion-client raises it with this message."""
    body = {"object": "error", "status": status, "code": code, "message": message}
    return Response(status, json.dumps(body).encode(), (("content-type", "application/json"),))

"""A command's only way to the network. It runs in the worker, outside the sandbox."""

import socket
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache

import httpx2

from chordal import CallError
from chordal_capabilities.sandbox.settings import Host

MAX_BODY = 64_000_000
SECONDS = 60
OWN_HEADERS = {
    *("host", "connection", "keep-alive", "upgrade", "te", "trailer", "expect"),
    *("proxy-connection", "proxy-authorization", "transfer-encoding", "content-length"),
}


@dataclass(frozen=True)
class Request:
    method: str
    host: str
    path: str
    """With its query, and with `.` and `..` resolved as they will be upstream."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """As the command sent them, with names in lower case."""
    body: bytes = b""


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes = b""
    headers: tuple[tuple[str, str], ...] = ()


Forward = Callable[[Request], Response]


class Proxy:
    """Commands speak plain HTTP to it and it speaks HTTPS upstream, so it can add credentials
    without a certificate of its own. It may serve many commands at once."""

    def __init__(
        self,
        hosts: Mapping[str, Host],
        intercept: Callable[[Request, Forward], Response] | None = None,
    ) -> None:
        """`intercept` answers each request to a named host: by itself, through `forward`, or by
        raising `CallError`, which refuses it."""
        self._hosts = hosts
        self._intercept = intercept

    def forward(self, request: Request) -> Response:
        """Send a request on, with the host's headers. Redirects are left to the command."""
        host = self._host(request.host)
        added = {name.lower(): value for name, value in host.headers.items()}
        dropped = OWN_HEADERS | {"accept-encoding"}
        headers = {name: text for name, text in request.headers.items() if name not in dropped}
        url = (host.url or f"https://{request.host}").rstrip("/") + request.path
        # Built apart from the client, which would add one command's cookies to another's request.
        sent = httpx2.Request(request.method, url, headers=headers | added, content=request.body)
        with closing(_client().send(sent, stream=True)) as got:
            body = bytearray()
            for piece in got.iter_bytes():
                body += piece
                if len(body) > MAX_BODY:
                    raise CallError(f"The response has more than {MAX_BODY:,} bytes.")
        kept = [pair for pair in got.headers.multi_items() if pair[0] != "content-encoding"]
        # Servers quote a request's headers, in errors most of all.
        for secret in [word for text in added.values() for word in text.split()[-1:]]:
            if len(secret) >= 12:
                body = body.replace(secret.encode(), b"[redacted]")
                kept = [(name, text.replace(secret, "[redacted]")) for name, text in kept]
        return Response(got.status_code, bytes(body), tuple(kept))

    def answer(self, request: Request) -> Response:
        self._host(request.host)
        return self._intercept(request, self.forward) if self._intercept else self.forward(request)

    def tunnel(self, address: str) -> socket.socket:
        """For HTTPS from the command itself, which the proxy can neither read nor add to."""
        name = address.lower().removesuffix(":443")
        host = self._host(name)
        if self._intercept or host.headers or host.url:
            raise CallError(f"Use http://{name}: the proxy adds TLS and credentials.")
        name, _, port = name.partition(":")
        return socket.create_connection((name, int(port or 443)), SECONDS)

    def _host(self, name: str) -> Host:
        for pattern, host in self._hosts.items():
            if name == pattern or (pattern[0] == "*" and _is_subdomain(name, pattern[1:])):
                return host
        raise CallError(f"The sandbox can't reach {name}. It may reach: {', '.join(self._hosts)}.")


def _is_subdomain(name: str, ending: str) -> bool:
    labels = name.removesuffix(ending)
    return name.endswith(ending) and labels.replace("-", "").replace(".", "").isalnum()


@cache
def _client() -> httpx2.Client:
    return httpx2.Client(timeout=SECONDS)

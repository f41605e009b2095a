"""A command's only way to the network. It runs in the worker, outside the sandbox."""

import select
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from http.server import BaseHTTPRequestHandler
from ssl import SSLContext
from threading import Thread
from urllib.parse import urlsplit

import httpx2

from chordal import Call, CallError
from chordal_capabilities.sandbox.settings import Host

MAX_BODY = 64_000_000
MAX_CONNECTIONS = 64
SECONDS = 60
_OWN_HEADERS = {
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
        dropped = _OWN_HEADERS | {"accept-encoding"}
        headers = {name: text for name, text in request.headers.items() if name not in dropped}
        url = (host.url or f"https://{request.host}").rstrip("/") + request.path
        with (
            httpx2.Client(verify=_certificates(), timeout=SECONDS) as client,
            client.stream(
                request.method, url, headers=headers | added, content=request.body
            ) as got,
        ):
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

    @contextmanager
    def serving(self, call: Call) -> Iterator[socket.socket]:
        """Gives a channel. The sockets that are sent through it are served until this ends."""
        ours, theirs = socket.socketpair()
        thread = Thread(target=self._accept, args=(ours, call), daemon=True)
        thread.start()
        try:
            with theirs:
                yield theirs
        finally:
            thread.join()

    def _accept(self, channel: socket.socket, call: Call) -> None:
        listeners = {channel.fileno(): channel}
        handlers: list[Thread] = []
        events = select.poll()
        events.register(channel, select.POLLIN)
        while (ready := listeners[events.poll()[0][0]]) is not channel or (
            sent := socket.recv_fds(channel, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]
        ):
            found = socket.socket(fileno=sent[0]) if ready is channel else ready.accept()[0]
            handlers = [handler for handler in handlers if handler.is_alive()]
            if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                listeners[found.fileno()] = found
                events.register(found, select.POLLIN)
            elif len(handlers) >= MAX_CONNECTIONS:
                found.close()
            else:
                handlers.append(Thread(target=_serve, args=(found, self, call), daemon=True))
                handlers[-1].start()
        for listener in listeners.values():
            listener.close()
        for handler in handlers:  # So that a request still on its way is on record.
            while handler.is_alive() and not call.stopped.is_set():
                handler.join(0.1)


def _is_subdomain(name: str, ending: str) -> bool:
    labels = name.removesuffix(ending)
    return name.endswith(ending) and labels.replace("-", "").replace(".", "").isalnum()


@cache
def _certificates() -> SSLContext:
    return httpx2.create_ssl_context()


def _serve(connection: socket.socket, proxy: Proxy, call: Call) -> None:
    with connection, suppress(OSError):
        _Handler(connection, proxy, call)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def __init__(self, connection: socket.socket, proxy: Proxy, call: Call) -> None:
        self._proxy, self._call = proxy, call
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def log_message(self, format: str, *args: object) -> None:
        """The journal has it."""

    def handle_expect_100(self) -> bool:
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def _respond(self) -> None:
        facts: dict[str, object] = {"method": self.command, "host": self.path[:200]}
        upstream = None
        try:
            if self.command == "CONNECT":
                upstream, response = self._proxy.tunnel(self.path), Response(200)
            else:
                url = httpx2.URL(self.path)
                name = urlsplit(self.path).netloc.lower().removesuffix(":80")
                facts |= {"host": name[:200], "path": url.raw_path.decode()[:1000]}
                headers = {key.lower(): text for key, text in self.headers.items()}
                request = Request(self.command, name, url.raw_path.decode(), headers)
                response = self._proxy.answer(replace(request, body=self._body()))
        except (CallError, ValueError, OSError, httpx2.HTTPError, httpx2.InvalidURL) as error:
            refused = isinstance(error, CallError)
            # Only the kind of any other error, whose words might quote a header.
            reason = str(error) if refused else f"The request failed: {type(error).__name__}."
            facts["refused" if refused else "failed"] = reason
            response = Response(403 if refused else 502, f"{reason}\n".encode())
            self.close_connection = True
        self._call.note("requested", facts | {"status": response.status})
        if upstream:
            with upstream:
                self._relay(upstream)
        else:
            self._send(response, facts.get("refused"))

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_CONNECT = _respond

    def _body(self) -> bytes:
        if "chunked" not in self.headers.get("transfer-encoding", "").lower():
            return self._read(int(self.headers.get("content-length", 0)), 0)
        body = bytearray()
        while size := int(self.rfile.readline(100).partition(b";")[0], 16):
            body += self._read(size, len(body))
            self.rfile.readline(2)
        self.rfile.readline(2)
        return bytes(body)

    def _read(self, size: int, before: int) -> bytes:
        if not 0 <= size <= MAX_BODY - before:
            raise CallError(f"A request has at most {MAX_BODY:,} bytes.")
        if len(data := self.rfile.read(size)) < size:
            raise ConnectionError
        return data

    def _send(self, response: Response, refusal: object) -> None:
        # Of a refused tunnel, clients show only the status line.
        line = ascii(refusal)[1:-1][:200] if refusal else None
        self.send_response_only(response.status, line)
        headers = {"content-length": str(len(response.body))}
        for name, text in response.headers:
            if name.lower() not in _OWN_HEADERS:
                self.send_header(name, text.encode().decode("latin-1"))
            elif name.lower() == "content-length" and self.command == "HEAD":
                headers["content-length"] = text
        self.send_header("content-length", headers["content-length"])
        if self.close_connection:
            self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(response.body * (self.command != "HEAD"))

    def _relay(self, upstream: socket.socket) -> None:
        self.close_connection = True
        self.connection.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
        ends = {self.connection.fileno(): (self.connection, upstream)}
        ends[upstream.fileno()] = (upstream, self.connection)
        events = select.poll()
        for descriptor in ends:
            events.register(descriptor, select.POLLIN)
        while True:
            for descriptor, _ in events.poll():
                source, sink = ends[descriptor]
                if not (data := source.recv(1 << 16)):
                    return
                sink.sendall(data)

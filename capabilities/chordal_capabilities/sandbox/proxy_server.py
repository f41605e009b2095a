"""The proxy's side of a command's connections: HTTP/1.1, and an event for each request."""

import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from itertools import count
from threading import Thread
from urllib.parse import urlsplit

import httpx2

from chordal import Call, CallError
from chordal_capabilities.sandbox.proxy import MAX_BODY, OWN_HEADERS, Proxy, Request, Response

MAX_CONNECTIONS = 128
MAX_REQUESTS = 5000


@contextmanager
def serving(proxy: Proxy, call: Call) -> Iterator[socket.socket]:
    """Gives a channel. The sockets that are sent through it are served until this ends."""
    ours, theirs = socket.socketpair()
    thread = Thread(target=_accept, args=(proxy, ours, call), daemon=True)
    thread.start()
    try:
        with theirs:
            yield theirs
    finally:
        thread.join()


def _accept(proxy: Proxy, channel: socket.socket, call: Call) -> None:
    listeners = {channel.fileno(): channel}
    handlers: list[Thread] = []
    counter = count(1)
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
            handlers.append(Thread(target=_serve, args=(found, proxy, call, counter), daemon=True))
            handlers[-1].start()
    for listener in listeners.values():
        listener.close()
    for handler in handlers:  # So that a request still on its way is on record.
        while handler.is_alive() and not call.stopped.is_set():
            handler.join(0.1)


def _serve(connection: socket.socket, proxy: Proxy, call: Call, counter: Iterator[int]) -> None:
    with connection, suppress(OSError):
        _Handler(connection, proxy, call, counter)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def __init__(
        self, connection: socket.socket, proxy: Proxy, call: Call, counter: Iterator[int]
    ) -> None:
        self._proxy, self._call, self._counter = proxy, call, counter
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def log_message(self, format: str, *args: object) -> None:
        """The journal has it."""

    def handle_expect_100(self) -> bool:
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def _respond(self) -> None:
        if next(self._counter) > MAX_REQUESTS:  # Each one is an event in the journal.
            self.close_connection = True
            reason = f"A command may make {MAX_REQUESTS:,} requests."
            self._send(Response(403, reason.encode()), reason)
            return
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
            if name.lower() not in OWN_HEADERS:
                self.send_header(name, text.encode().decode("latin-1"))
            elif name.lower() == "content-length" and self.command == "HEAD":
                headers["content-length"] = text
        self.send_header("content-length", headers["content-length"])
        if self.close_connection:
            self.send_header("connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body)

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

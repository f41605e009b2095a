"""Requests to one OpenAI-compatible server, through the openai SDK."""

import ssl
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache
from time import monotonic
from typing import Any
from urllib.parse import parse_qsl

import httpx2
import openai

from chordal.core.errors import TaskFailed, Unavailable, Unreachable
from chordal.llm import response
from chordal.llm.address import Address
from chordal.llm.failures import Failure, from_status
from chordal.llm.reply import Completion

CONNECT_SECONDS = 10
MAX_REPLY_BYTES = 256 * 2**20
"""Of the body. A stream takes some 300 bytes for each token."""
IDLE_SECONDS = 60
_ESSENTIAL_HEADERS = ("host", "accept", "accept-encoding", "content-type", "user-agent")

_ssl_context = cache(httpx2.create_ssl_context)


class _Client(openai.OpenAI):
    """Works out the URL and the headers once. The SDK does so for every request, which takes a
    third of its time."""

    address: Address
    _first: httpx2.Request | None = None

    def _build_request(self, options: Any, *, retries_taken: int = 0) -> httpx2.Request:
        if (first := self._first) is None:
            first = self._first = super()._build_request(options)
            first.headers = httpx2.Headers(self._wanted(first.headers))
        return httpx2.Request(
            "POST",
            first.url,
            headers=[*first.headers.raw, (b"Content-Length", b"%d" % len(options.content))],
            stream=httpx2.ByteStream(options.content),
            extensions=first.extensions,
        )

    def _wanted(self, headers: httpx2.Headers) -> dict[str, str]:
        """The SDK adds headers from OPENAI_* variables, which are not for other servers."""
        wanted = {
            name: value
            for name, value in headers.items()
            if name in _ESSENTIAL_HEADERS
            or (self.address.default and not name.startswith(("x-stainless", "content-length")))
        }
        if self.address.key:
            wanted["authorization"] = f"Bearer {self.address.key}"
        return wanted


class Endpoint:
    """Each request in flight has a client to itself: a shared one scans all its connections,
    under a lock, for every request. The last one used goes first, as its connection is open."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._idle: deque[tuple[float, _Client]] = deque()
        self._options: Any = {} if address.key else {"headers": {"Authorization": openai.omit}}
        secure = address.url.lower().startswith("https:")
        self._tls = _ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def post(self, body: bytes, on_text: Callable[[str], None]) -> Completion:
        """One attempt. Raises `Failure`, or what `on_text` raised."""
        deadline = monotonic() + self._timeout
        client = self._take()
        try:
            with closing(self._send(client, body)) as reply:
                return response.read(self._chunks(reply, deadline), on_text)
        finally:
            self._idle.append((monotonic(), client))

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[1].close()

    def _take(self) -> _Client:
        with suppress(IndexError):
            while self._idle[0][0] < monotonic() - IDLE_SECONDS:  # Left over from a burst.
                self._idle.popleft()[1].close()
            return self._idle.pop()[1]
        url, _, query = self._address.url.partition("?")
        client = _Client(
            base_url=url,
            default_query=dict(parse_qsl(query)),
            api_key=self._address.key or "none",  # Or the SDK would take OPENAI_API_KEY.
            max_retries=0,
            timeout=httpx2.Timeout(self._timeout, connect=min(self._timeout, CONNECT_SECONDS)),
            http_client=httpx2.Client(verify=self._tls, trust_env=not self._address.loopback),
        )
        client.address = self._address
        return client

    def _send(self, client: _Client, body: bytes) -> httpx2.Response:
        try:
            return client.post(
                "chat/completions",
                cast_to=httpx2.Response,
                content=body,
                options=self._options,
                stream=True,
            )
        except openai.APIStatusError as error:
            raise from_status(
                error.status_code, error.response.content, error.response.headers
            ) from None
        except (openai.APIConnectionError, httpx2.RequestError) as error:
            raise self._failure(error) from None

    def _chunks(self, reply: httpx2.Response, deadline: float) -> Iterator[bytes]:
        size = 0
        try:
            for chunk in reply.iter_bytes():
                if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                    raise Failure(TaskFailed, f"the reply is over {MAX_REPLY_BYTES >> 20} MB")
                if monotonic() > deadline:  # A server that trickles never trips the socket's.
                    raise httpx2.ReadTimeout("")
                yield chunk
        except httpx2.RequestError as error:
            raise self._failure(error) from None

    def _failure(self, error: BaseException) -> Failure:
        causes = [error]
        while cause := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(cause)

        def due_to(*kinds: type[BaseException]) -> BaseException | None:
            return next((cause for cause in causes if isinstance(cause, kinds)), None)

        if cause := due_to(httpx2.ConnectError, httpx2.ProxyError):
            tls = due_to(ssl.SSLError)
            if tls and not isinstance(tls, ssl.SSLEOFError):
                return Failure(TaskFailed, f"no secure connection: {tls}")
            if not tls and not due_to(ConnectionResetError):
                return Failure(Unreachable, f"can't connect: {cause}")
        if due_to(httpx2.ConnectTimeout):
            return Failure(Unreachable, "can't connect: timed out")
        if due_to(httpx2.TimeoutException):
            return Failure(Unavailable, f"timed out after {self._timeout:g} s")
        return Failure(Unavailable, f"the connection was lost: {causes[-1]}")

"""Requests to one OpenAI-compatible server, through the openai SDK."""

import ssl
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from time import monotonic
from typing import Any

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

_ssl_context = cache(httpx2.create_ssl_context)


class Endpoint:
    """Each request in flight has a client to itself: a shared one scans all its connections,
    under a lock, for every request. The last one used goes first, as its connection is open."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._idle: deque[openai.OpenAI] = deque()

    def post(self, body: bytes, on_text: Callable[[str], None]) -> Completion:
        """One attempt. Raises `Failure`, or what `on_text` raised."""
        deadline = monotonic() + self._timeout
        try:
            client = self._idle.pop()
        except IndexError:
            client = self._client()
        try:
            reply = self._send(client, body)
            try:
                return response.read(self._chunks(reply, deadline), on_text)
            finally:
                reply.close()
        finally:
            self._idle.append(client)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _client(self) -> openai.OpenAI:
        return openai.OpenAI(
            base_url=self._address.url,
            api_key=self._address.key or "none",  # Or the SDK would take OPENAI_API_KEY.
            max_retries=0,
            timeout=httpx2.Timeout(self._timeout, connect=min(self._timeout, CONNECT_SECONDS)),
            http_client=httpx2.Client(verify=_ssl_context(), trust_env=not self._address.loopback),
        )

    def _send(self, client: openai.OpenAI, body: bytes) -> httpx2.Response:
        options: Any = {} if self._address.key else {"headers": {"Authorization": openai.omit}}
        try:
            return client.post(  # type: ignore[no-any-return,call-overload]
                "chat/completions",
                cast_to=httpx2.Response,
                content=body,
                options=options,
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

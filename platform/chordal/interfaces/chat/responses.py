"""The HTTP responses that carry a reply. A caller who leaves stops the response, not the task."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from chordal.core.errors import ChordalError
from chordal.interfaces.chat.reply import End, Interrupt, Reply
from chordal.interfaces.http.access import Access, access_of
from chordal.interfaces.http.streams import until_disconnect

Handler = Callable[[Access, Request], Awaitable[Response]]


class Endpoint:
    """A route that counts among its token's open streams. FastAPI's would cost more CPU."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        caller = await access_of(request)
        with request.app.state.streams.open(caller.holder), suppress(ClientDisconnect):
            response = await self._handler(caller, request)
            await response(scope, receive, send)


Ending = End | Interrupt | None
"""None if the server could not follow the task that far."""


Ender = Callable[[Ending], Awaitable[Response | None]]
"""Writes the last events of a stream, or returns the response that is not one."""


class ReplyResponse(Response):
    """`after` learns the ending that was sent, or None if the caller didn't get one."""

    def __init__(
        self,
        reply: Reply,
        end: Ender,
        after: Callable[[Ending], Awaitable[None]] | None = None,
        headers: Mapping[str, str] = {},
        stream: bool = True,
    ) -> None:
        self._reply, self._end, self._after, self._stream = reply, end, after, stream
        self.status_code, self.background = 200, None
        usual = {"content-type": "text/event-stream", "x-accel-buffering": "no"}
        self.init_headers({**usual, "x-request-id": reply.task_id, **headers})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent: Ending = None

        async def flush() -> None:
            if (body := self._reply.writer.take()) and self._stream:
                await send({"type": "http.response.body", "body": body, "more_body": True})

        async def respond() -> None:
            nonlocal sent
            if self._stream:
                start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                await send(start)
            try:
                ending: Ending = await self._reply.follow(scope["app"].state.streams, flush)
                whole = await self._end(ending)
            except ChordalError:
                ending, whole = None, await self._end(None)
            if whole:
                await whole(scope, receive, send)
            else:
                await send({"type": "http.response.body", "body": self._reply.writer.take()})
            sent = ending

        try:
            await until_disconnect(receive, respond())
        finally:
            if self._after:
                with suppress(ChordalError):  # The response is over, so nobody is left to tell.
                    await self._after(sent)

"""One script or query for many callers. Its fixed costs are then paid once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from chordal.concurrency import Loop, spawn

Item = TypeVar("Item")
Reply = TypeVar("Reply")


class Batcher(Generic[Item, Reply]):
    """Sends together the items that are added in one pass of an event loop."""

    def __init__(
        self, send: Callable[[list[Item]], Awaitable[Sequence[Reply]]], serial: bool = False
    ) -> None:
        """`send` returns a reply for each item, in order. With `serial`, the items that are added
        while a batch is out wait for its reply, and form the next batch."""
        self._send, self._serial = send, serial
        self._waiting: dict[Loop, list[tuple[Item, asyncio.Future[Reply]]]] = {}

    def add(self, item: Item) -> asyncio.Future[Reply]:
        loop = asyncio.get_running_loop()
        if loop not in self._waiting:
            self._waiting[loop] = []
            spawn(self._flush_serially(loop) if self._serial else self._flush(loop))
        future: asyncio.Future[Reply] = loop.create_future()
        self._waiting[loop].append((item, future))
        return future

    async def _flush_serially(self, loop: Loop) -> None:
        try:
            while waiting := self._waiting[loop]:
                self._waiting[loop] = []
                await self._answer(waiting)
        finally:
            del self._waiting[loop]

    async def _flush(self, loop: Loop) -> None:
        await self._answer(self._waiting.pop(loop))

    async def _answer(self, waiting: list[tuple[Item, asyncio.Future[Reply]]]) -> None:
        try:
            replies = await self._send([item for item, _ in waiting])
        except Exception as error:
            for _, future in waiting:
                if not future.done():
                    future.set_exception(error)
        else:
            for (_, future), reply in zip(waiting, replies, strict=True):
                if not future.done():
                    future.set_result(reply)

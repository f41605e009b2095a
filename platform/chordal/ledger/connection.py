"""Connections to Redis, on the caller's event loop.

One connection carries all commands, and those that are queued in one pass of the loop share one
write, and so one flush to disk. Whatever is sent must be safe to repeat, because it is repeated
until Redis answers.
"""

import asyncio
import logging
import os
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import hiredis

from chordal.concurrency import Loop, spawn
from chordal.core.errors import InvalidInput, Unavailable
from chordal.core.urls import Address, RedisUrl
from chordal.ledger import scripts
from chordal.ledger.keys import Keys
from chordal.ledger.scripts import Command, Part
from chordal.ledger.topology import NEEDS_HASH_TAG, Moving, Topology, WrongPassword, topology_of

CONNECT_SECONDS = 3
READ_SECONDS = 15
_PASSING = ("LOADING", "READONLY", "MASTERDOWN", "BUSY", "MISCONF", "NOREPLICAS", "UNBLOCKED")
_REFUSALS = ("NOPERM", "ERR unknown command")
_OF_A_CLUSTER = ("MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN", "CROSSSLOT")
logger = logging.getLogger(__name__)


class Full(Unavailable):
    """Redis has reached `maxmemory`."""


def parse_time(reply: Sequence[bytes]) -> float:
    """Return the reply to TIME in seconds."""
    return int(reply[0]) + int(reply[1]) / 1e6


def _tls(url: RedisUrl) -> ssl.SSLContext:
    """From the options that redis-py and Celery read in a URL."""
    option, context = url.options.get, ssl.create_default_context()
    if option("ssl_ca_certs") or option("ssl_ca_path"):
        context.load_verify_locations(option("ssl_ca_certs"), option("ssl_ca_path"))
    if certificate := option("ssl_certfile"):
        context.load_cert_chain(certificate, option("ssl_keyfile"), option("ssl_password"))
    verified = not option("ssl_cert_reqs", "").lower().endswith("none")
    named = option("ssl_check_hostname", "").lower() not in ("0", "f", "false", "n", "no")
    context.check_hostname = verified and named
    context.verify_mode = ssl.CERT_REQUIRED if verified else ssl.CERT_NONE
    return context


class Connection(asyncio.Protocol):
    """One socket. Replies come in the order of their commands."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.on_push: Callable[[Any], None] | None = None
        """Set on a subscriber's connection, where what comes is no reply to a command."""
        self._loop = asyncio.get_running_loop()
        self._reader = hiredis.Reader(notEnoughData=self)
        self._outgoing: list[bytes] = []
        self._waiting: deque[tuple[asyncio.Future[list[Any]] | None, int]] = deque()
        self._replies: list[Any] = []
        self._silent_seconds = 0

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        spawn(self._watch())

    def exchange(self, commands: Sequence[Command]) -> asyncio.Future[list[Any]]:
        future: asyncio.Future[list[Any]] = self._loop.create_future()
        if self.closed.done():
            future.set_exception(ConnectionError("it closed the connection"))
        else:
            self.send(commands, future)
        return future

    def send(
        self, commands: Sequence[Command], future: asyncio.Future[list[Any]] | None = None
    ) -> None:
        packed = [*map(hiredis.pack_command, commands)]  # type: ignore[arg-type]
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing += packed
        if not self.on_push:
            self._waiting.append((future, len(commands)))

    def _flush(self) -> None:
        data, self._outgoing = b"".join(self._outgoing), []
        if not self._transport.is_closing():
            self._transport.write(data)

    def data_received(self, data: bytes) -> None:
        self._silent_seconds = 0
        self._reader.feed(data)
        while (reply := self._reader.gets()) is not self:
            if self.on_push:
                self.on_push(reply)
                continue
            self._replies.append(reply)
            if len(self._replies) == self._waiting[0][1]:
                future, _ = self._waiting.popleft()
                if future and not future.done():
                    future.set_result(self._replies)
                self._replies = []

    def connection_lost(self, error: Exception | None) -> None:
        self.close(str(error or "it closed the connection"))

    def close(self, why: str = "the connection was closed") -> None:
        if self.closed.done():
            return
        self.closed.set_result(None)
        self._transport.abort()
        while self._waiting:
            if (future := self._waiting.popleft()[0]) and not future.done():
                future.set_exception(ConnectionError(why))

    async def _watch(self) -> None:
        """Close the socket if Redis stops answering, or when the loop ends and cancels this.

        It counts its own waits, so that a process that was stalled doesn't blame Redis.
        """
        try:
            while self._silent_seconds <= READ_SECONDS and not self.closed.done():
                await asyncio.wait([self.closed], timeout=1)
                self._silent_seconds = self._silent_seconds + 1 if self._waiting else 0
        finally:
            self.close("it does not answer")


class Listener:
    """One reader's messages from a channel."""

    def __init__(self) -> None:
        self._messages: deque[bytes | None] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, message: bytes | None) -> None:
        if message or not self._messages or self._messages[-1]:
            self._messages.append(message)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def next(self, seconds: float) -> bytes | None:
        """The next message. None says to look at the state again: the subscription has begun or
        broken, or the time has passed."""
        if not self._messages:
            loop = asyncio.get_running_loop()
            self._waiter, timer = loop.create_future(), loop.call_later(seconds, self.put, None)
            try:
                await self._waiter
            finally:
                timer.cancel()
        return self._messages.popleft()


class _Subscriber:
    """All of a loop's listeners, on one connection."""

    def __init__(self, link: "Link") -> None:
        self._link = link
        self._listeners: dict[bytes, set[Listener]] = {}
        self._connection: Connection | None = None
        self._task: asyncio.Task[None] | None = None

    def add(self, channel: bytes, listener: Listener) -> None:
        if listeners := self._listeners.setdefault(channel, set()):
            listener.put(None)  # If the subscription is still on its way, it is told again.
        elif self._connection:
            self._connection.send([("SUBSCRIBE", channel)])
        listeners.add(listener)
        if not self._task or self._task.done():
            self._task = spawn(self._keep())

    def remove(self, channel: bytes, listener: Listener) -> None:
        self._listeners[channel].discard(listener)
        if not self._listeners[channel]:
            del self._listeners[channel]
            if self._connection:
                self._connection.send([("UNSUBSCRIBE", channel)])

    async def _keep(self) -> None:
        while self._listeners:
            with suppress(OSError):
                connection = await self._link.connect()
                connection.on_push = self._hear
                connection.send([("SUBSCRIBE", channel) for channel in self._listeners])
                self._connection = connection
                try:
                    await asyncio.wait([connection.closed])
                finally:
                    self._connection = None
            for listeners in self._listeners.values():
                for listener in listeners:
                    listener.put(None)
            await asyncio.sleep(0.2)

    def _hear(self, push: Any) -> None:
        if not isinstance(push, list):  # Refused, as by a full Redis. Listeners poll meanwhile.
            assert self._connection
            self._connection.close()
        elif push[0] != b"unsubscribe":
            for listener in self._listeners.get(push[1], ()):
                listener.put(push[2] if push[0] == b"message" else None)


@dataclass
class _LoopState:
    """What a link holds on one event loop."""

    subscriber: _Subscriber
    topology: Topology
    pid: int = field(default_factory=os.getpid)
    shared: Connection | None = None
    connecting: asyncio.Task[Connection] | None = None
    spare: list[Connection] = field(default_factory=list)
    """Idle connections for commands that block."""
    open: set[Connection] = field(default_factory=set)


class Link:
    def __init__(self, url: str, patience: float = 0.0, prefix: str = "") -> None:
        """`patience` is how many seconds of outage to sit out before raising `Unavailable`.
        An address that has never answered gets none."""
        self.url = url
        self.keys = Keys(prefix)
        self.patience = patience
        self.breaks = 0
        """How often a connection has failed. After each, a reply or more may have been lost."""
        self._has_answered = False
        try:
            self._url = RedisUrl(url)
        except ValueError as error:
            raise InvalidInput(f"CHORDAL_REDIS_URL: {error}") from None
        self.address, self.database = self._url.hosts, self._url.database
        self._topology = topology_of(self._url, self.keys)
        self._tls: ssl.SSLContext | None = None
        self._states: dict[Loop, _LoopState] = {}

    async def __call__(self, *command: Part) -> Any:
        return (await self.pipeline(command))[0]

    def script(self, script: str, /, **arguments: Any) -> Command:
        """The command that runs a script of lua/, whose header names its arguments."""
        return scripts.script(script, self.keys.prefix).command(arguments)

    def forced(self, *command: Part) -> Command:
        """A write that a full Redis must take too."""
        return self.script("force", command=command)

    async def run(self, script: str, /, **arguments: Any) -> Any:
        command = scripts.script(script, self.keys.prefix).command(arguments)
        return (await self.pipeline(command))[0]

    async def force(self, *command: Part) -> Any:
        return (await self.pipeline(self.forced(*command)))[0]

    async def pipeline(self, *commands: Command, blocks: bool = False) -> list[Any]:
        """The replies to several commands. If one `blocks`, they get a connection of their own."""
        since, pause = None, 0.0
        while True:
            try:
                return await self.attempt(commands, blocks)
            except OSError as error:
                patience = self.patience if self._has_answered or isinstance(error, Moving) else 0
                # A password that has worked is waited for like the rest, as during its rotation.
                if isinstance(error, WrongPassword) and not patience:
                    raise InvalidInput(f"Redis at {self.address} refused the password.") from None
                cause = str(error).rstrip(".") or "it does not answer"
                problem = f"Can't reach Redis at {self.address}: {cause}."
                if since is None:
                    since = time.monotonic()
                elif time.monotonic() - since >= patience:
                    raise Unavailable(self._advised(problem, cause)) from None
                logger.debug(problem)
                await asyncio.sleep(pause)
                pause = min(0.5, pause * 2 + 0.02)

    def _advised(self, problem: str, cause: str) -> str:
        if cause.startswith("MISCONF"):
            return f"Redis at {self.address} can't write to its disk, which may be full: {cause}."
        if self._has_answered:  # With `appendfsync always`, Redis exits when a write fails.
            return f"{problem} It answered earlier, so see its log, and whether its disk is full."
        return f"{problem} Check CHORDAL_REDIS_URL, and that Redis runs and its disk has room."

    async def attempt(self, commands: Sequence[Command], blocks: bool = False) -> list[Any]:
        """Send commands once. After an `OSError`, Redis may or may not have run them."""
        if not commands:
            return []
        state, connection = self._state(), None
        try:
            if blocks:
                connection = state.spare.pop() if state.spare else await self.connect()
            elif not (connection := state.shared) or connection.closed.done():
                connection = await self._reconnect(state)
            replies = await connection.exchange(commands)
            for position, reply in enumerate(replies):
                if isinstance(reply, hiredis.ReplyError):
                    command = commands[position]
                    replies[position] = await self._handle_error(connection, command, str(reply))
        except BaseException as error:
            if broken := isinstance(error, OSError):
                self.breaks += 1
                while state.spare:  # These have most likely gone the same way.
                    state.spare.pop().close()
            if connection and (broken or blocks):
                connection.close()
            raise
        if blocks:
            state.spare.append(connection)
        return replies

    async def now(self) -> float:
        """Redis's time, which is the only one that decides when anything is due or has expired."""
        return parse_time(await self("TIME"))

    async def refusals(self, commands: Sequence[Command]) -> list[tuple[Command, str]]:
        """Those of the commands that the server lacks, or that this user may not run."""
        try:
            connection = await self.connect()
            with closing(connection):
                replies = await connection.exchange(commands)
        except OSError as error:
            raise Unavailable(f"Can't reach Redis at {self.address}: {error}") from None
        return [
            (command, str(reply))
            for command, reply in zip(commands, replies, strict=True)
            if isinstance(reply, hiredis.ReplyError) and str(reply).startswith(_REFUSALS)
        ]

    def tell(self, *command: Part) -> None:
        """Send a command without waiting for its reply. It is dropped while Redis is away."""
        if (connection := self._state().shared) and not connection.closed.done():
            connection.send([command])

    async def pages(
        self, *scan: Part, match: str = "*", options: Command = ()
    ) -> AsyncIterator[list[bytes]]:
        """Each page of a SCAN or ZSCAN that is not empty."""
        cursor = None
        while cursor != b"0":
            breaks, command = self.breaks, (*scan, cursor or 0, "MATCH", match, "COUNT", 1000)
            # SCAN has no key, so by itself it would run on a node that the slot has left.
            (after, page), _ = await self.pipeline((*command, *options), ("EXISTS", self.keys.slot))
            # A cursor means nothing to another server.
            cursor = None if cursor and breaks != self.breaks else after
            if page:
                yield page

    @contextmanager
    def listen(self, channel: str) -> Iterator[Listener]:
        subscriber, listener = self._state().subscriber, Listener()
        subscriber.add(channel.encode(), listener)
        try:
            yield listener
        finally:
            subscriber.remove(channel.encode(), listener)

    @property
    def topology(self) -> Topology:
        return self._state().topology

    async def connect(self) -> Connection:
        connection = await self.topology.connect()
        self._has_answered = True
        return connection

    async def primary(self) -> Connection:
        """The shared connection, once the primary has answered on it."""
        await self("EXISTS", self.keys.slot)
        return self._state().shared or await self.primary()

    async def _dial(self, address: Address) -> Connection:
        state = self._state()
        if self._url.secure and not self._tls:
            self._tls = _tls(self._url)
        async with asyncio.timeout(CONNECT_SECONDS):
            _, connection = await asyncio.get_running_loop().create_connection(
                partial(Connection, address), *address, ssl=self._tls
            )
        state.open.add(connection)
        connection.closed.add_done_callback(lambda _: state.open.discard(connection))
        return connection

    async def _reconnect(self, state: _LoopState) -> Connection:
        if state.shared:  # It broke while idle, so Redis may have restarted.
            self.breaks, state.shared = self.breaks + 1, None
        if not state.connecting or state.connecting.done():
            state.connecting = spawn(self.connect())
        state.shared = await asyncio.shield(state.connecting)
        return state.shared

    def _state(self) -> _LoopState:
        loop = asyncio.get_running_loop()
        if loop not in self._states:
            for other in [other for other in [*self._states] if other.is_closed()]:
                self._states.pop(other, None)
            topology = self._topology(self._url, self.keys, self._dial)
            self._states[loop] = _LoopState(_Subscriber(self), topology)
        return self._states[loop]

    async def _handle_error(self, connection: Connection, command: Command, error: str) -> Any:
        """Load a script that Redis lacks and return its reply, or raise what the error means."""
        if error.startswith("NOSCRIPT"):
            text = scripts.sources[command[1]]
            (reply,) = await connection.exchange([("EVAL", text, *command[2:])])
            if not isinstance(reply, hiredis.ReplyError):
                return reply
            error = str(reply)
        if error.startswith(_PASSING) or "with replica instances" in error:  # WAIT's READONLY.
            raise ConnectionError(error)
        if error.startswith(_OF_A_CLUSTER):
            if not self.keys.has_hash_tag:
                raise InvalidInput(f"Redis at {self.address} is a Redis Cluster. {NEEDS_HASH_TAG}")
            if not error.startswith("CROSSSLOT"):
                # Commands without a key, such as INFO, would go on to the old node.
                if shared := self._state().shared:
                    shared.close(error)
                raise Moving(error)
        if error.startswith("OOM"):
            if command[0] == "BLMOVE":  # The script behind it has run, and its reply must arrive.
                await asyncio.sleep(0.1)
                return None
            raise Full(f"Redis at {self.address} is full and takes no new work. Raise maxmemory.")
        raise RuntimeError(f"Redis refused {command[0]!r}: {error}")

    def close(self) -> None:
        """Close every connection. Any thread may call this, and the next command reconnects."""
        for loop, state in [*self._states.items()]:
            for connection in [*state.open] if state.pid == os.getpid() else ():
                with suppress(RuntimeError):  # That loop has ended, and closed them.
                    loop.call_soon_threadsafe(connection.close)

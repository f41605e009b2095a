"""What a protocol is: a module that turns parts into a request, and a reply's bytes into parts.

A protocol does no I/O and mends nothing. The gateway takes out other models' reasoning before
`encode`, and afterwards mends ids, names, arguments and text, and prices the tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Protocol

from msgspec import Raw, Struct

from chordal.core.errors import Unavailable
from chordal.core.messages import ModelRequest, Reasoning, Text, Tool
from chordal.core.model import Finish
from chordal.llm import wire
from chordal.llm.failures import Failure, from_body, not_a_completion

ONCE = "once:"
"""Begins the name of a quirk that is about one request, so that the gateway doesn't keep it."""
LLAMA_CPP = "llama.cpp"
"""That server's `Server` header, and the quirk that the gateway adds once it has seen it."""
_STREAM_OPENINGS = (b"data:", b"event:", b"id:", b"retry:", b":")


class Target(Struct, frozen=True):
    """The model that a request is for."""

    model: str
    """The provider's name for it."""
    host: str = ""
    options: Mapping[str, Any] = {}
    """The entry's further fields for the body. One that is None is left out, even if the
    protocol would send it."""
    quirks: frozenset[str] = frozenset()
    """What `Api.quirk` has found out about this server."""

    @property
    def is_openai(self) -> bool:
        return self.host == "api.openai.com" or self.host.endswith(".api.openai.com")

    @property
    def is_azure(self) -> bool:
        return self.host.endswith((".azure.com", ".azure.us", ".azure.cn", ".azure-api.net"))


class Tokens(Struct, frozen=True):
    """What the server counted. Zero where it didn't say."""

    prompt: int = 0
    """The whole prompt, `cached` and `written` included."""
    completion: int = 0
    """The whole reply, `reasoning` included."""
    cached: int = 0
    """Read from the provider's cache."""
    written: int = 0
    """Written to the provider's cache."""
    reasoning: int = 0
    written_for_hour: int = 0
    """The written tokens that Anthropic keeps for an hour, at a higher price."""


class RawCall(Struct, frozen=True):
    """A call as the provider sent it. The arguments may be JSON text or an object."""

    id: Any
    name: Any
    arguments: Any


class Completion(Struct):
    """What the provider said, streamed or not, before it is mended."""

    parts: list[Text | RawCall | Reasoning]
    """In the order written. A refusal's wording is text."""
    finish: Finish = "complete"
    tokens: Tokens = Tokens()
    model: str = ""
    """The model that answered, as the server names it."""
    server: str = ""
    """The reply's `Server` header. The transport sets it."""


class Reader(ABC):
    """Reads one reply as its bytes arrive. Every method may raise `Failure`.

    The body decides whether it is a stream, since servers ignore `stream` and mislabel replies.
    """

    def __init__(self) -> None:
        self.done = False
        """Set by `read_event` at the stream's last event. Later events are ignored."""
        self._body = bytearray()
        self._events: EventStream | None = None
        self._pieces_read = self._characters = 0

    @property
    def streamed(self) -> int:
        """About how many tokens have arrived: one for each event, or for four characters."""
        return max(self._pieces_read, self._characters // 4)

    @abstractmethod
    def read_body(self, body: dict[str, Any]) -> Completion | None:
        """Read a reply that was not streamed. None if it is no reply of this protocol."""

    @abstractmethod
    def read_event(self, data: bytes) -> str:
        """Take in one event's data, and return the text that it adds to the answer."""

    @abstractmethod
    def end_stream(self) -> Completion:
        """Return the streamed reply, or raise `Failure` if the stream ended early."""

    def feed(self, data: bytes) -> str:
        """Take in the next bytes, and return the text that they add to a streamed answer."""
        if self._events is None:
            self._body += data if self._body else data.lstrip()
            if not self._body.startswith(_STREAM_OPENINGS):
                return ""
            self._events, data = EventStream(), bytes(self._body)
        pieces = []
        try:
            for event in self._events.feed(data):
                if not self.done:
                    pieces.append(self.read_event(event))
        finally:  # An error may follow text in the same read.
            text = "".join(pieces)
            self._pieces_read += len(pieces)
            self._characters += len(text)
        return text

    def finish(self) -> Completion:
        if self._events is not None:
            if not self.done:
                self.feed(b"\n\n")  # The last event may lack its blank line.
            return self.end_stream()
        if not (body := bytes(self._body)):
            raise Failure(Unavailable, "the reply was empty")
        try:
            parsed = wire.loads(body)
        except ValueError:
            if body.startswith(b"{") and not body.rstrip().endswith(b"}"):
                raise Failure(Unavailable, "the reply ended early") from None
            raise not_a_completion(body) from None
        if not isinstance(parsed, dict) or (completion := self.read_body(parsed)) is None:
            raise not_a_completion(body)
        return completion


class Api(Protocol):
    """What each module in this package has."""

    PATH: str
    """Added to the base URL, as in `/chat/completions`."""

    def headers(self, key: str | None, target: Target) -> dict[str, str]:
        """The headers that carry a fixed key, and any that the protocol needs. Names are in
        lower case."""

    def encode(self, request: ModelRequest, target: Target) -> bytes:
        """The request's body."""

    def reader(self) -> Reader: ...

    def quirk(self, failure: Failure, request: ModelRequest, target: Target) -> str | None:
        """Name what the server refused, if `encode` can do without it. The gateway asks again
        with that name in `target.quirks`, and keeps the name if the server then answers."""


class EventStream:
    """Splits server-sent events."""

    def __init__(self) -> None:
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._failed = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield the data of each event that these bytes complete. An `error` event raises."""
        *lines, rest = data.split(b"\n")
        if lines and self._line:
            lines[0] = b"".join([*self._line, lines[0]])
            self._line.clear()
        if rest:
            self._line.append(rest)
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif not line or line == b"\r":
                event, self._data = b"\n".join(self._data), []
                if self._failed:
                    raise from_body(_error(event))
                if event:
                    yield event
            elif line.startswith(b"event:"):
                self._failed = line[6:].strip() == b"error"


def _error(event: bytes) -> Any:
    try:
        error = wire.loads(event)
    except ValueError:
        return event.decode(errors="replace")
    return error.get("error") or error if isinstance(error, dict) else error


def parse_event(data: bytes) -> dict[str, Any]:
    """An event's JSON object, for events that a protocol's typed decoder refuses."""
    try:
        event = wire.loads(data)
    except ValueError:
        raise Failure(Unavailable, f"the stream broke at {data[:100]!r}") from None
    return event if isinstance(event, dict) else {}


def encoded_once(form: Callable[[Tool], dict[str, Any]]) -> Callable[[Tool], Raw]:
    """Decorate the function that gives a tool's form in a protocol, to keep its JSON."""
    return lru_cache(maxsize=4096)(lambda tool: Raw(wire.dumps(form(tool))))


def encode_body(fields: Mapping[str, Any]) -> bytes:
    """The JSON of the fields that are not None. They may hold `Raw` values and structs."""
    return wire.encode({name: value for name, value in fields.items() if value is not None})


def count(usage: Any, *path: str) -> int:
    """The number of tokens at this path in a usage report, or 0 if there is no such number."""
    for name in path:
        usage = usage.get(name) if isinstance(usage, dict) else None
    return int(usage) if usage and isinstance(usage, (int, float)) and 0 < usage < 1e10 else 0

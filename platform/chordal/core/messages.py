"""Messages to and from a model, as typed parts that belong to no provider."""

from base64 import b64encode
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct, convert, to_builtins
from msgspec.structs import replace

from chordal.core.limits import Allowance


class _Part(Struct, frozen=True, omit_defaults=True):
    """Stored as a JSON object whose `type` is the class's tag."""


class Text(_Part, frozen=True, tag="text"):
    text: str


class FilePart(_Part, frozen=True, tag="file"):
    """A file. In a request that is sent, it is an image or a PDF, and has its `data`."""

    name: str
    media_type: str
    data: bytes = b""
    id: str = ""
    """Where the file store keeps the data."""
    size: int = 0
    """In bytes. Of a part that is sent as text, the most characters to send."""
    tokens: int = 0
    """About how many it takes, which has little to do with its bytes."""

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{b64encode(self.data).decode()}"

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")


class ToolCall(_Part, frozen=True, tag="call"):
    id: str
    """Distinct within its message. The provider that wrote it may be another one."""
    name: str
    arguments: dict[str, Any]


class ToolResult(_Part, frozen=True, tag="result"):
    call_id: str
    text: str
    """An error's text says that it is one, since not every protocol has a flag for that."""
    error: bool = False
    files: tuple[FilePart, ...] = ()


class Reasoning(_Part, frozen=True, tag="reasoning"):
    """What only its author can read: thinking, a signature, or a provider's own fields."""

    data: dict[str, Any]
    """In the form that the author's protocol chose."""
    model: str = ""
    """The author. The gateway sets it, and sends the part to no other model."""


Part = Text | FilePart | ToolCall | ToolResult | Reasoning
_Parts = tuple[Part, ...]
Role = Literal["system", "user", "assistant", "tool"]


class Message(Struct, frozen=True):
    """`system` has text, and comes first. `user` has text and files. `assistant` has reasoning,
    text and calls, in the order written. `tool` has the results of all the calls before it."""

    role: Role
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, role: Role, text: str) -> "Message":
        return cls(role, (Text(text),))

    @classmethod
    def load(cls, stored: list[dict[str, Any]]) -> "Message":
        """A reply, from the `parts` of its event."""
        return cls("assistant", convert(stored, _Parts))

    def dump(self) -> list[dict[str, Any]]:
        return [to_builtins(part) for part in self.parts]

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


class Tool(Struct, frozen=True, eq=False):
    """Compared by identity, so that a protocol can keep each tool's encoded form."""

    name: str
    description: str
    parameters: dict[str, Any]


class ModelRequest(Struct, frozen=True):
    model: str
    """The name that tasks use, which may be an entry's."""
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    stream: bool = False
    output: dict[str, Any] | None = None
    """The JSON Schema that the reply's text must fit."""
    may_call: bool = True
    """False forbids calls, and still shows the tools, so that the provider's cache holds."""
    max_tokens: int | None = None
    """A cap on the reply. It wins over a cap in the entry's `options`."""
    cache_key: str | None = None
    """The same for requests that begin alike, for providers that route by it."""
    allowances: Sequence[Allowance] = ()
    """The prompt and the reply must fit what is left of each."""
    has_files: bool = False
    """Spares a request with none the search for them."""


def files_in(value: Any) -> Iterator[FilePart]:
    """The files in a part, a message, or lists of these."""
    match value:
        case FilePart():
            yield value
        case ToolResult():
            yield from value.files
        case Message():
            yield from files_in(value.parts)
        case list() | tuple():
            for each in value:
                yield from files_in(each)


def without_data(messages: Iterable[Message]) -> list[Message]:
    """Return the messages without their files' bytes, which don't count toward tokens."""

    def emptied(part: Any) -> Any:
        if isinstance(part, ToolResult):
            return replace(part, files=tuple(map(emptied, part.files)))
        return replace(part, data=b"") if isinstance(part, FilePart) else part

    return [Message(each.role, tuple(map(emptied, each.parts))) for each in messages]


def readable(request: ModelRequest, authors: Container[str]) -> ModelRequest:
    """The request with only these authors' reasoning. Models refuse that of other models."""
    if Reasoning not in {type(part) for each in request.messages for part in each.parts}:
        return request

    def is_foreign(part: Part) -> bool:
        return isinstance(part, Reasoning) and part.model not in authors

    messages = [
        Message("assistant", tuple(part for part in message.parts if not is_foreign(part)))
        if message.role == "assistant" and any(map(is_foreign, message.parts))
        else message
        for message in request.messages
    ]
    return replace(request, messages=messages)

"""The kinds of step that an agent's code can ask for."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from chordal.core.call import Arguments
from chordal.core.capability import Capability
from chordal.core.limits import Usage
from chordal.core.messages import Message


@dataclass(frozen=True)
class Once:
    """Run a function in the turn, and record its value or its exception."""

    function: Callable[[], Any]
    hint: Any = None
    """The type that the value is read back as."""


@dataclass(frozen=True)
class Consult:
    """Send one request to a model, through Chordal's gateway."""

    messages: Sequence[Message]
    model: str | None
    tools: Sequence[str]
    output: dict[str, Any] | None


class SdkReply(NamedTuple):
    value: Any
    """The reply as JSON, in the SDK's own form."""
    message: Message
    usage: Usage
    """Its tokens. The engine works out the cost."""
    model: str | None = None
    """The model that answered, if the SDK may have chosen another than it asked for."""
    truncated: bool = False
    """Whether the reply was cut off at its maximum length."""
    error: Exception | None = None
    """What the SDK raised in place of a reply that it can't use. The reply is still paid for."""


@dataclass(frozen=True)
class SdkRequest:
    """Let an SDK send one request to a model, with its own client."""

    model: str
    send: Callable[[Callable[[str], None], int | None], Awaitable[SdkReply]]
    """Takes a function to call with each streamed piece of text, and a cap on the reply."""
    prompt: Callable[[], tuple[bytes, int]]
    """Returns what the model will read, as JSON without the files, and how many files it has."""
    max_tokens: int | None
    """The agent's own cap on the reply."""


@dataclass(frozen=True)
class Invoke:
    """Call a capability."""

    name: str
    arguments: Arguments
    inline: Capability | None = None
    """An SDK's tool. It is in no catalog, so a capability worker gets it by a replay."""


@dataclass(frozen=True)
class Ask:
    """Ask a person."""

    question: str
    choices: Sequence[str]


@dataclass(frozen=True)
class Pause:
    """Wait for a signal, for a time, or for whichever comes first."""

    signal: str | None
    seconds: float | None


@dataclass(frozen=True)
class ReadConversation:
    """Read the prompts and outputs of the conversation's earlier tasks."""

"""What the engine asks of a model, and what it gets, with every provider's quirks ironed out."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

from pydantic import Field, field_validator, model_validator

from chordal.core import chat_format
from chordal.core.limits import Reached, Usage
from chordal.core.messages import Message, ModelRequest
from chordal.core.record import Record, is_reference

ApiName = Literal["chat", "responses", "messages"]
FileKind = Literal["images", "pdf"]
Finish = Literal["complete", "truncated", "refused"]

LOCAL_NOTICE = (
    "The local model is for trying things out: it is small and often wrong. Its first use downloads"
    " it. For real work, set OPENAI_API_KEY or OPENAI_BASE_URL and name a model."
)


class Price(Record):
    """US dollars for a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cached_input: float | None = Field(None, ge=0)
    """For prompt tokens that the provider had cached. By default, the same as `input`."""
    cache_write: float | None = Field(None, ge=0)
    """For prompt tokens that the provider wrote to its cache. By default, the same as `input`."""


class ModelSettings(Record):
    """An entry under `models:` in the project file."""

    model: str | None = None
    """The provider's name for it, where that differs from the entry's."""
    api: ApiName | None = None
    """The protocol. By default it follows from the server."""
    base_url: str | None = None
    api_key_env: str | None = None
    """The environment variable that holds this endpoint's key."""
    token_provider: str | None = None
    """A `module:function` that returns a token, in place of a key."""
    headers: dict[str, str] = {}
    """Added to every request. `${NAME}` stands for a variable."""
    timeout: float = Field(300, gt=0)
    context: int | None = Field(None, gt=0)
    """The context window in tokens."""
    price: Price | None = None
    files: tuple[FileKind, ...] = ("images", "pdf")
    """What it takes besides text. A task also finds that out from the server's refusal."""
    calls_in_text: bool = False
    """For servers that write tool calls into the reply's text."""
    defer_tools: bool = True
    """Late capabilities are described in a message, so that the list of tools stays cached."""
    summaries: bool = True
    """The model summarises what a compaction leaves out."""
    options: dict[str, Any] = {}
    """Further fields for every request, such as `temperature`."""
    fallback: tuple[str, ...] | None = None
    """The models to ask while this one is down. For `fast` and `heavy`, by default, the other
    tiers."""
    rpm: int | None = Field(None, gt=0)
    tpm: int | None = Field(None, gt=0)
    concurrency: int | None = Field(None, gt=0)

    @field_validator("headers", mode="before")
    @classmethod
    def _named_as_headers(cls, headers: Any) -> Any:
        if not isinstance(headers, dict):
            return headers or {}
        for name in headers:
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", str(name), re.ASCII):
                raise ValueError("a header's name can't hold a space or a colon")
        return headers

    @model_validator(mode="after")
    def _one_credential(self) -> Self:
        if self.token_provider and not is_reference(self.token_provider):
            raise ValueError("token_provider must be `module:function`, such as `auth:token`")
        if self.token_provider and self.api_key_env:
            raise ValueError("give either api_key_env or token_provider, not both")
        return self


@dataclass(frozen=True)
class RequestedCall:
    name: str
    arguments: dict[str, Any]
    problem: str | None = None
    """Why the arguments could not be read. Such a call never runs."""


@dataclass(frozen=True)
class ModelReply:
    message: Message
    """Safe to store and send back: its calls have distinct ids, valid names and JSON arguments."""
    calls: Sequence[RequestedCall] = ()
    """One for each of the message's calls, in order."""
    usage: Usage = field(default_factory=Usage)
    finish: Finish = "complete"
    capped: bool = False
    """It was truncated where the request's allowance ran out."""
    model: str = ""
    """The provider's name for the model that answered."""
    limit: Reached | None = None
    """The limit that a `capped` reply reached."""

    @property
    def text(self) -> str:
        return self.message.text


@dataclass(frozen=True)
class Reply:
    """A model's reply as hooks get it. Its message is in the format of chat completions."""

    message: dict[str, Any]
    """The assistant's message, as it is stored and sent back to the model."""
    calls: Sequence[RequestedCall] = ()
    """The calls to make, one for each call in the message."""
    usage: Usage = field(default_factory=Usage)
    """The tokens and the cost of the request."""
    finish: Finish = "complete"
    """Whether the reply is `complete`, `truncated` or `refused`."""
    capped: bool = False
    """Whether a limit on tokens or cost cut the reply off."""

    @classmethod
    def of(cls, reply: ModelReply) -> "Reply":
        message = chat_format.assistant(reply.message.parts)
        return cls(message, reply.calls, reply.usage, reply.finish, reply.capped)

    @property
    def text(self) -> str:
        return self.message.get("content") or ""

    def applied_to(self, reply: ModelReply) -> ModelReply:
        """The model's reply with a hook's changes."""
        message = chat_format.edited(reply.message, self.message)
        return ModelReply(message, self.calls, self.usage, self.finish, self.capped, reply.model)


OnText = Callable[[str], None] | None
"""Is given each piece of a streamed reply."""


class Models(Protocol):
    def resolve(self, name: str | None) -> str:
        """The model to use, given what a task named. Raises `InvalidInput` if there is none."""

    def settings(self, name: str) -> ModelSettings:
        """The project's entry, with the context window filled in where it is known."""

    def has_price(self, name: str) -> bool: ...

    def estimate(self, request: ModelRequest) -> tuple[Usage, Usage]:
        """What the request would use with the shortest reply, and with a long one."""

    def server(self, name: str) -> str:
        """The base URL of the model's server, without credentials. `local` for a local model."""

    async def complete(self, request: ModelRequest, on_text: OnText = None) -> ModelReply:
        """One attempt. Raises `Unavailable` where waiting may help, else `TaskFailed`.

        An exception from `on_text` closes the stream and passes through.
        """

"""The messages that a front end sends, as a task's request."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from mimetypes import guess_extension
from typing import Any, Literal, TypeVar
from uuid import UUID

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from chordal.core.errors import InvalidInput
from chordal.core.record import explain
from chordal.core.task import Request
from chordal.interfaces.http.access import Access

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    text: str
    files: Sequence[Json] = ()
    """Each has the fields of an `Attachment`."""
    id: str = ""


def parse(model: type[Body], body: bytes) -> Body:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        raise InvalidInput(explain(error, lambda _: "The request")) from None


def inline_file(data: str, name: str | None = None, media_type: str | None = None) -> Json:
    """A file that came as a data URL or in base64."""
    head, comma, _ = data[:300].partition(",")
    if comma and head.startswith("data:") and head.endswith(";base64"):
        media_type = media_type or head.removeprefix("data:").partition(";")[0]
    elif ":" in head:
        raise InvalidInput("Send each file as a data URL in base64. This server fetches no URL.")
    name = name or f"file{guess_extension(media_type or '') or ''}"
    return {"name": name, "media_type": media_type, "data": data}


def note_of_call(name: str, arguments: str) -> str:
    """Describe an earlier call for the model, since a task's history is only text."""
    return f"[Called {name} with {arguments}]"


def note_of_result(content: str) -> str:
    return f"[The call returned: {content}]"


def joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def last_prompt(messages: Sequence[Message]) -> int:
    """The position of the last user message."""
    for position in reversed(range(len(messages))):
        if messages[position].role == "user":
            return position
    raise InvalidInput("The request has no user message.")


def request_of(
    caller: Access, agent: str, messages: Sequence[Message], seeded: bool = True, **fields: Any
) -> Request:
    """Build the task for the last user message.

    With `seeded`, the earlier messages become its history. Otherwise its conversation has them.
    """
    last = last_prompt(messages)
    earlier = [each for each in messages[:last] if seeded and each.role != "system"]
    fields |= caller.trusted(None, {}, fields.get("user"))
    fields |= {
        "agent": agent,
        "prompt": messages[last].text,
        "system": joined(*(each.text for each in messages if each.role == "system")) or None,
        "files": [file for each in (*earlier, messages[last]) for file in each.files],
    }
    if earlier:
        fields["history"] = [{"role": each.role, "content": each.text} for each in earlier]
    return Request.parse(fields, "The request")


def digest(caller: Access, *values: object) -> str:
    """Hash these values with the caller's identity. The result can be a task's id."""
    holder = caller.holder
    named = to_json([holder.name, holder.tenant, holder.user, *values])
    return str(UUID(bytes=sha256(named).digest()[:16], version=4))

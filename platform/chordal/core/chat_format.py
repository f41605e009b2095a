"""Messages in the form of chat completions. The `chat` protocol sends this form, and events,
hooks and `Client.request` show it, whichever protocol a model speaks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from chordal.core.messages import (
    FilePart,
    Message,
    ModelRequest,
    Part,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)

ChatMessage = dict[str, Any]

FILES_OF_CALL = "The files that call"
"""Begins the user message that follows results with files."""
MESSAGE_FIELDS = "chat_message"
"""In a `Reasoning` part: the fields that a provider added to its message."""
CALL_FIELDS = "chat_call"
"""In a `Reasoning` part: the fields that a provider added to the call that follows."""


@dataclass(frozen=True)
class ChatRequest:
    model: str
    """The model's name, as tasks give it."""
    messages: list[ChatMessage]
    """The messages, in the format of chat completions."""
    tools: list[dict[str, Any]]
    """The tools that the model was offered."""
    stream: bool
    """Whether the reply was to be streamed."""
    options: dict[str, Any]
    """Further fields of the request, such as `response_format`."""

    @classmethod
    def of(cls, request: ModelRequest) -> "ChatRequest":
        tools = [tool(each) for each in request.tools]
        return cls(
            request.model, messages(request.messages), tools, request.stream, options(request)
        )


def options(request: ModelRequest) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if request.output:
        schema = {"name": "output", "schema": request.output}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    if request.tools and not request.may_call:
        fields["tool_choice"] = "none"
    return fields


def tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def messages(history: Iterable[Message]) -> list[ChatMessage]:
    converted = []
    for message in history:
        if message.role == "assistant":
            converted.append(assistant(message.parts))
        elif message.role == "tool":
            converted += _results(message.parts)
        else:
            converted.append({"role": message.role, "content": _content(message.parts)})
    return converted


def assistant(parts: Iterable[Part]) -> ChatMessage:
    message: ChatMessage = {"role": "assistant"}
    text, calls = "", []
    call_fields: dict[str, Any] = {}
    for part in parts:
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": to_json(part.arguments).decode()}
            call = {"id": part.id, "type": "function", "function": function}
            if call_fields:
                function |= call_fields.get("function", {})
                call, call_fields = call_fields | call, {}
            calls.append(call)
        elif isinstance(part, Text):
            text += part.text
        elif isinstance(part, Reasoning):
            message |= part.data.get(MESSAGE_FIELDS, ())
            call_fields = part.data.get(CALL_FIELDS, {})
    message["content"] = text or (None if calls else "")
    if calls:
        message["tool_calls"] = calls
    return message


def parts_of(message: ChatMessage, author: str) -> tuple[Part, ...]:
    """The inverse of `assistant`, for a message that has been mended."""
    parts: list[Part] = [*message_fields(message, author)]
    if text := message.get("content"):
        parts.append(Text(text))
    for call in message.get("tool_calls") or ():
        function = call["function"]
        parts += call_fields(call, author)
        parts.append(ToolCall(call["id"], function["name"], from_json(function["arguments"])))
    return tuple(parts)


def edited(original: Message, message: ChatMessage) -> Message:
    """A reply after edits to its chat form. Reasoning that this form doesn't show is kept."""
    if message == assistant(original.parts):
        return original
    reasoning = [part for part in original.parts if isinstance(part, Reasoning)]
    hidden = [part for part in reasoning if not part.data.keys() & {MESSAGE_FIELDS, CALL_FIELDS}]
    author = reasoning[0].model if reasoning else ""
    return Message("assistant", (*hidden, *parts_of(message, author)))


def message_fields(message: ChatMessage, author: str = "") -> list[Reasoning]:
    """The provider's own fields of a message, as a part, if it has any."""
    fields = _others(message, "role", "content", "tool_calls", "function_call")
    return [Reasoning({MESSAGE_FIELDS: fields}, author)] if fields else []


def call_fields(call: dict[str, Any], author: str = "") -> list[Reasoning]:
    """The provider's own fields of a call, as a part, if it has any."""
    fields = _others(call, "id", "type", "index", "function")
    if function := _others(call["function"], "name", "arguments"):
        fields["function"] = function
    return [Reasoning({CALL_FIELDS: fields}, author)] if fields else []


def _others(fields: dict[str, Any], *known: str) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if name not in known and value is not None and value != []
    }


def _results(parts: Iterable[Part]) -> list[ChatMessage]:
    """A tool message holds only text, so the results' files follow in a user message."""
    converted: list[ChatMessage] = []
    attached: list[Part] = []
    for part in parts:
        if isinstance(part, ToolResult):
            converted.append({"role": "tool", "tool_call_id": part.call_id, "content": part.text})
            if part.files:
                attached += [Text(f"{FILES_OF_CALL} {part.call_id} returned:"), *part.files]
    if attached:
        converted.append({"role": "user", "content": _content(tuple(attached))})
    return converted


def _content(parts: tuple[Part, ...]) -> str | list[dict[str, Any]]:
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(texts) == len(parts):  # Some servers take no list.
        return "\n\n".join(texts)
    return [_content_part(part) for part in parts if isinstance(part, Text | FilePart)]


def _content_part(part: Text | FilePart) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.id and not part.data:  # In a request that is only shown.
        return {"type": "file", "file": {"filename": part.name, "file_id": part.id}}
    if part.is_image:
        return {"type": "image_url", "image_url": {"url": part.data_url}}
    return {"type": "file", "file": {"filename": part.name, "file_data": part.data_url}}

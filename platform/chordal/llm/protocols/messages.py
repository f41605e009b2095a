"""Anthropic's Messages API."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from chordal.core.errors import Unavailable
from chordal.core.messages import (
    FilePart,
    Message,
    ModelRequest,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from chordal.core.model import Finish
from chordal.llm import cost, wire
from chordal.llm.failures import Failure, from_body
from chordal.llm.protocols import (
    ONCE,
    Completion,
    RawCall,
    Reader,
    Target,
    anthropic_schemas,
    encode_body,
    encoded_once,
    parse_event,
)

Block = dict[str, Any]

PATH = "/messages"
HOST = "api.anthropic.com"
MIN_THINKING_TOKENS = 1024

# What a server has refused.
_LOW_MAXIMUM = "low_maximum"
_NO_CACHE = "no_cache_control"
_NO_FORMAT = "no_output_format"
_BOUND_THINKING = "bound_thinking"
_BAD_SCHEMA = ONCE + "bad_schema"
_BAD_THINKING = ONCE + "bad_thinking"

_OWN_OPTIONS = ("cache_control", "max_completion_tokens", "response_format", "stream_options")
"""Options that are read here, or that belong to chat completions. They are not passed on."""
_THINKING = ("thinking", "redacted_thinking")
_NOT_IN_IDS = re.compile(r"[^A-Za-z0-9_-]")
_TRUNCATED = ("max_tokens", "model_context_window_exceeded", "pause_turn")


def headers(key: str | None, target: Target) -> dict[str, str]:
    # Our requests are the same in both versions, and other servers may know only the first.
    sent = {"anthropic-version": "2026-10-21" if target.host == HOST else "2023-06-01"}
    if key:
        sent["x-api-key"] = key
        if target.host != HOST and not target.is_azure:  # vLLM and OpenRouter read this one.
            sent["authorization"] = f"Bearer {key}"
    if _BOUND_THINKING in target.quirks:
        sent["anthropic-beta"] = "thinking-binding-controls-2026-08-01"
    return sent


def encode(request: ModelRequest, target: Target) -> bytes:
    options = target.options
    system = _texts(*[message.text for message in request.messages if message.role == "system"])
    messages = _messages(request.messages, keep_thinking=_BAD_THINKING not in target.quirks)
    tools: list[Any] = [*map(_encoded_tool, request.tools)]
    marker = options.get("cache_control", {"type": "ephemeral"})
    if marker and _NO_CACHE not in target.quirks:
        if tools:
            tools[-1] = _tool(request.tools[-1]) | {"cache_control": marker}
        for blocks in (system, *_ends_of_requests(messages)):
            if blocks:
                blocks[-1] = blocks[-1] | {"cache_control": marker}

    max_tokens = _max_tokens(request, target)
    fields = {name: value for name, value in options.items() if name not in _OWN_OPTIONS}
    if not tools or not request.may_call:
        fields["tool_choice"] = {"type": "none"} if tools else None
    fields.update(
        model=target.model,
        max_tokens=max_tokens,
        tools=tools or None,
        system=system or None,
        messages=messages,
        thinking=_thinking(target, max_tokens),
        output_config=_output_config(request, target),
        stream=request.stream or None,
    )
    return encode_body(fields)


def quirk(failure: Failure, request: ModelRequest, target: Target) -> str | None:
    said = str(failure).lower()
    if failure.kind is Unavailable:
        return None
    found = []
    if "bound to a different conversation" in said:
        found.append(_BOUND_THINKING)
    if "thinking" in said and re.search("signature|be modified|invalid `data`|binding", said):
        found.append(_BAD_THINKING)
    if "cache_control" in said:
        found.append(_NO_CACHE)
    if request.output and re.search("output_config|output format|schema|grammar", said):
        found.append(_BAD_SCHEMA if re.search("schema|grammar", said) else _NO_FORMAT)
    if re.search(r"max_(completion_)?tokens\W*(\d+ >|is too large|\d+ cannot be)", said):
        found.append(_LOW_MAXIMUM)
    return next((name for name in found if name not in target.quirks), None)


def reader() -> Reader:
    return _Reader()


def _tool(tool: Tool) -> Block:
    form = {"name": tool.name, "input_schema": anthropic_schemas.for_input(tool.parameters)}
    return form | {"description": tool.description} if tool.description else form


_encoded_tool = encoded_once(_tool)


def _messages(history: Sequence[Message], keep_thinking: bool) -> list[Block]:
    messages = []
    sent_ids: dict[str, str] = {}
    taken: set[str] = set()
    for position, message in enumerate(history):
        if message.role == "system":
            continue
        blocks: list[Block] = []
        for part in message.parts:
            if isinstance(part, Text):
                blocks += _texts(part.text)
            elif isinstance(part, ToolCall):
                # Other providers use other characters in ids, and repeat ids from turn to turn.
                id = _NOT_IN_IDS.sub("_", part.id)
                while id in taken:
                    id += f"_{position}"
                taken.add(id)
                sent_ids[part.id] = id
                call = {"id": id, "name": part.name, "input": part.arguments}
                blocks.append({"type": "tool_use", **call})
            elif isinstance(part, ToolResult):
                blocks.append(_result(part, sent_ids.get(part.call_id, part.call_id)))
            elif isinstance(part, FilePart):
                blocks.append(_file(part))
            elif "type" in part.data and (keep_thinking or part.data["type"] not in _THINKING):
                blocks.append(part.data)
        if not blocks or blocks[-1]["type"] in _THINKING:  # The API refuses both.
            blocks += _texts("[No text.]")
        role = "assistant" if message.role == "assistant" else "user"
        messages.append({"role": role, "content": blocks})
    return messages


def _texts(*texts: str) -> list[Block]:
    """The API refuses a text block that is empty or only white space."""
    return [{"type": "text", "text": text} for text in texts if text and not text.isspace()]


def _result(result: ToolResult, id: str) -> Block:
    block: Block = {"type": "tool_result", "tool_use_id": id, "content": result.text}
    if result.files:
        block["content"] = [*_texts(result.text), *map(_file, result.files)]
    if result.error:
        block["is_error"] = True
    return block


def _file(file: FilePart) -> Block:
    source = {"type": "base64", "media_type": file.media_type, "data": file.data}
    if file.is_image:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "title": file.name[:500] or "document"}


def _ends_of_requests(messages: list[Block]) -> list[list[Block]]:
    """The content of this request's last message, and of the previous request's.

    The API looks for a cached prefix only 20 blocks back from a breakpoint, and one turn with
    many calls adds more blocks than that.
    """
    for position in range(len(messages) - 2, 0, -1):
        if messages[position]["role"] == "assistant":
            return [messages[position - 1]["content"], messages[-1]["content"]]
    return [message["content"] for message in messages[-1:]]


def _max_tokens(request: ModelRequest, target: Target) -> int:
    """Return the cap on the reply, which the API requires."""
    options = target.options
    own = options.get("max_tokens") or options.get("max_completion_tokens")
    thinking = _thinking_budget(target)
    # A limit allows for a reply of cost.LONG_REPLY, and may be passed by a twentieth.
    tight = any(each.unit == "cost" or each.left < 20 * thinking for each in request.allowances)
    usual = cost.LONG_REPLY if tight else cost.LONG_REPLY + thinking
    wanted: int = request.max_tokens or own or usual
    return min(wanted, own or cost.SHORT_REPLY) if _LOW_MAXIMUM in target.quirks else wanted


def _thinking_budget(target: Target) -> int:
    thinking = target.options.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    return budget if isinstance(budget, int) else 0


def _thinking(target: Target, max_tokens: int) -> Any:
    thinking: Any = target.options.get("thinking")
    if _thinking_budget(target) >= max_tokens:  # The API requires room for an answer.
        budget = max_tokens // 2
        thinking = thinking | {"budget_tokens": budget} if budget >= MIN_THINKING_TOKENS else None
    if _BOUND_THINKING in target.quirks and _BAD_THINKING not in target.quirks:
        # Newer models refuse thinking once anything before it has changed, as it does when a
        # history is compacted or a tool is added. They think adaptively by default.
        thinking = thinking or {"type": "adaptive"}
        if thinking.get("type") in ("adaptive", "enabled"):
            return thinking | {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    return thinking


def _output_config(request: ModelRequest, target: Target) -> Any:
    config = target.options.get("output_config", {})
    if not request.output or not isinstance(config, dict):
        return config or None
    refused = target.quirks & {_NO_FORMAT, _BAD_SCHEMA}
    if "format" not in config and not refused and target.options.get("response_format", True):
        schema = anthropic_schemas.for_output(request.output)
        config = config | {"format": schema and {"type": "json_schema", "schema": schema}}
    return {name: value for name, value in config.items() if value is not None} or None


class _Delta(msgspec.Struct, gc=False):
    text: str | None = None
    partial_json: str | None = None
    thinking: str | None = None
    signature: str | None = None


class _Event(msgspec.Struct, gc=False):
    """The fields of `content_block_delta`, which nearly every event is."""

    type: str = ""
    index: int = 0
    delta: _Delta = msgspec.field(default_factory=_Delta)


_decode_event = msgspec.json.Decoder(_Event).decode


class _Reader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._message: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._blocks: dict[int, Block] = {}
        self._pieces: defaultdict[int, list[str]] = defaultdict(list)
        """Of each block's text, thinking or input."""

    def read_body(self, body: dict[str, Any]) -> Completion | None:
        _raise_error(body)
        return _completion(body) if isinstance(body.get("content"), list) else None

    def read_event(self, data: bytes) -> str:
        try:
            event = _decode_event(data)
        except (msgspec.DecodeError, UnicodeError):
            return self._read_other(parse_event(data))
        if event.type == "content_block_delta":
            return self._add(event.index, event.delta)
        if event.type in ("ping", "content_block_stop"):
            return ""
        return self._read_other(parse_event(data))

    def end_stream(self) -> Completion:
        if not self._message.get("stop_reason") and not (self.done and self._blocks):
            raise Failure(Unavailable, "the stream ended early")
        content = [
            _filled(block, "".join(self._pieces[index])) for index, block in self._blocks.items()
        ]
        return _completion(self._message | {"content": content, "usage": self._usage})

    def _add(self, index: int, delta: _Delta) -> str:
        if index not in self._blocks:
            if delta.partial_json is not None:
                raise Failure(Unavailable, "the stream has a call's arguments, but not its name")
            self._blocks[index] = {"type": "thinking" if delta.text is None else "text"}
        if delta.text:
            self._pieces[index].append(delta.text)
            return delta.text
        if piece := delta.partial_json or delta.thinking:
            self._pieces[index].append(piece)
        elif delta.signature:
            self._blocks[index]["signature"] = delta.signature
        return ""

    def _read_other(self, event: dict[str, Any]) -> str:
        _raise_error(event)
        index = event["index"] if isinstance(event.get("index"), int) else 0
        match event:
            case {"type": "content_block_start", "content_block": dict(block)}:
                self._blocks[index] = block
                return _string(block.get("text"))
            case {"type": "content_block_delta", "delta": dict(delta)}:
                # The typed decoder refuses half a surrogate pair.
                pieces = {name: _string(delta.get(name)) or None for name in _Delta.__match_args__}
                return self._add(index, _Delta(**pieces))
            case {"type": "message_start", "message": dict(message)}:
                self._message = message
                self._count(message.get("usage"))
            case {"type": "message_delta", "delta": dict(delta)}:
                self._message |= {name: value for name, value in delta.items() if value}
                self._count(event.get("usage"))
            case {"type": "message_stop"}:
                self.done = True
        return ""

    def _count(self, usage: Any) -> None:
        """Counts are totals so far. A later event may leave one out."""
        if isinstance(usage, dict):
            self._usage |= {name: value for name, value in usage.items() if value}


def _raise_error(data: dict[str, Any]) -> None:
    if data.get("error") or data.get("type") == "error":
        raise from_body(data.get("error") or data)


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _filled(block: Block, streamed: str) -> Block:
    """A streamed block, as a whole reply would have it. A call's input stays JSON text."""
    type = block.get("type")
    if type in ("text", "thinking"):
        return block | {type: _string(block.get(type)) + streamed}
    if not streamed or type == "tool_use":
        return block | {"input": streamed} if streamed else block
    try:
        return block | {"input": wire.loads(streamed)}
    except ValueError:
        return block


def _completion(message: dict[str, Any]) -> Completion:
    reason = message.get("stop_reason")
    blocks = [block for block in message["content"] if isinstance(block, dict)]
    finish: Finish = "complete"
    if reason == "schema_enforcement_failed":  # The API says to discard such a reply.
        blocks = []
    elif reason == "refusal":
        finish, blocks = "refused", _refusal(message, blocks)
    elif reason in _TRUNCATED:
        finish, blocks = "truncated", _cut_off(blocks)

    parts: list[Text | RawCall | Reasoning] = []
    for block in blocks:
        if block.get("type") == "tool_use":
            parts.append(RawCall(block.get("id"), block.get("name"), block.get("input")))
        elif block.get("type") != "text":  # Thinking, or the work of the provider's own tools.
            parts.append(Reasoning(block))
        elif text := _string(block.get("text")):
            parts.append(Text(text))
    tokens = cost.tokens(message.get("usage"))
    return Completion(parts, finish, tokens, _string(message.get("model")))


def _refusal(message: dict[str, Any], blocks: list[Block]) -> list[Block]:
    """The text before a refusal, or else its explanation. A refused reply's calls never run."""
    if texts := [block for block in blocks if block.get("type") == "text" and block.get("text")]:
        return texts
    details = message.get("stop_details")
    return _texts(_string(details.get("explanation"))) if isinstance(details, dict) else []


def _cut_off(blocks: list[Block]) -> list[Block]:
    match blocks:
        case [*whole, {"type": "tool_use"} as call]:
            # The input of a call that was cut off can be a valid object that lacks its end.
            return [*whole, call | {"input": None}]
        case [*whole, {"type": "thinking"} as thinking] if not thinking.get("signature"):
            return whole
    return blocks

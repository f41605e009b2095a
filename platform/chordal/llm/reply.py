"""From whatever a provider sent to a reply that is safe to store and to send back."""

import json
import re
from dataclasses import dataclass
from math import isfinite
from secrets import token_hex
from typing import Any, Literal

from chordal.core.model import Message, RequestedCall
from chordal.llm import wire

MAX_DEPTH = 64
"""Of arguments. The parsers that read a stored call back give up at 200 levels."""

TRUNCATED = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
REFUSED = ("content_filter", "refusal", "safety", "recitation", "prohibited_content")
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")


@dataclass
class Completion:
    """What the provider said, streamed or not, before it is normalised."""

    message: Message
    finish_reason: Any = None
    usage: Any = None

    @property
    def finish(self) -> Literal["complete", "truncated", "refused"]:
        reason = str(self.finish_reason).lower()
        if reason in REFUSED or _refusal(self.message):
            return "refused"
        return "truncated" if reason in TRUNCATED else "complete"


def normalise(completion: Completion) -> tuple[Message, list[RequestedCall]]:
    """The message to store, and the calls that it asks for."""
    sent = completion.message
    message = {key: value for key, value in sent.items() if value is not None and value != []}
    entries = as_list(message.pop("tool_calls", None))
    if (legacy := message.pop("function_call", None)) and not entries:
        entries = [{"function": legacy}]

    stored, calls = [], []
    taken: set[str] = set()
    # A reply that was cut off just after a call's name looks like a call with no arguments.
    cut_at = len(entries) if completion.finish != "complete" else None
    for position, entry in enumerate(entries, 1):
        clean, call = _call(entry if isinstance(entry, dict) else {}, taken, position == cut_at)
        stored.append(clean)
        calls.append(call)

    text = text_of(sent.get("content")) or _refusal(sent)
    message.update(role="assistant", content=text or (None if stored else ""))
    if stored:
        message["tool_calls"] = stored
    return wire.loads(wire.dumps(message)), calls


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def text_of(content: Any, kind: str = "text") -> str:
    """The text of a message's content, which may be a list of parts."""
    if isinstance(content, list):
        return "".join(text_of(part, kind) for part in content)
    if isinstance(content, dict):
        wanted = content.get("type", "text") in (kind, f"output_{kind}")
        return text_of(content.get(kind)) if wanted else ""
    return "" if content is None or kind != "text" else str(content)


def _refusal(message: Message) -> str:
    return text_of(message.get("refusal")) or text_of(message.get("content"), "refusal")


def _call(
    entry: dict[str, Any], taken: set[str], cut_off: bool
) -> tuple[dict[str, Any], RequestedCall]:
    function = entry.get("function")
    if not isinstance(function, dict):
        function = {key: entry.pop(key, None) for key in ("name", "arguments")}

    id = wire.mended(entry["id"]) if isinstance(entry.get("id"), str) else ""
    while not id.strip() or id in taken:
        id = f"c{token_hex(4)}"  # Nine letters and digits: Mistral's templates take nothing else.
    taken.add(id)

    name = wire.mended(text_of(function.get("name"))).strip()[:200]
    try:
        arguments, problem = _arguments(function.get("arguments"), cut_off), None
    except ValueError as error:
        arguments, problem = {}, str(error)

    clean = {key: value for key, value in entry.items() if value is not None and key != "index"}
    clean.update(id=id, type="function")
    clean["function"] = {
        **{key: value for key, value in function.items() if value is not None},
        # Providers refuse a history that holds a name which they would refuse for a tool.
        "name": _NOT_IN_NAMES.sub("_", name)[:64] or "unnamed",
        "arguments": wire.dumps(arguments).decode(),
    }
    return clean, RequestedCall(name, arguments, problem)


def _arguments(value: Any, cut_off: bool) -> dict[str, Any]:
    if cut_off and value in (None, ""):
        raise ValueError("The reply was cut off before the arguments.")
    for _ in range(2):  # Once as the API has it, and once more for JSON inside a JSON string.
        if isinstance(value, str):
            try:
                value = wire.loads(value) if value.strip() else None
            except ValueError as error:
                shown = json.dumps(value[:200] + "..." * (len(value) > 200))
                raise ValueError(f"The arguments are not valid JSON ({error}): {shown}") from None
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ValueError("The arguments must be a JSON object.")
    checked: dict[str, Any] = _storable(value, MAX_DEPTH)
    return checked


def _storable(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return wire.mended(value)
    if isinstance(value, float) and not isfinite(value):
        raise ValueError("The arguments hold NaN or an infinite number, which JSON can't.")
    if isinstance(value, dict | list) and not depth:
        raise ValueError(f"The arguments are nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, dict):
        return {wire.mended(key): _storable(item, depth - 1) for key, item in value.items()}
    return [_storable(item, depth - 1) for item in value] if isinstance(value, list) else value

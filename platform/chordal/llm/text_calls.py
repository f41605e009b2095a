"""Calls that a server left in the reply's text, and keeping them out of the streamed answer."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from chordal.core.messages import Text, Tool
from chordal.llm import wire
from chordal.llm.protocols import Completion, RawCall

Schemas = dict[str, dict[str, Any]]
"""The parameters of each offered tool, by its name."""

_MARKERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<function=")
_MARKER = re.compile("|".join(map(re.escape, _MARKERS)))
_STRING_OR_MARKER = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|' + _MARKER.pattern)
_CLOSERS = re.compile(r"(\s*(</function>|</tool_call>|<\|eom_id\|>|<\|eot_id\|>))*")
_BARE = ("{", "[", "```json", "```\n")
_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)
_NAME_FIRST = re.compile(r"\s*([\w.-]{1,64})(?:>|\[CALL_ID\]\w+\[ARGS\]|\[ARGS\]|(?=\{))\s*")
_NAME_FIELD = re.compile(r"""["']name["']\s*:\s*["']([\w.-]{1,64})["']""")
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_SEPARATOR = re.compile(r"[\s;,]*")
_decode = json.JSONDecoder().raw_decode


def extract(completion: Completion, tools: Sequence[Tool]) -> None:
    """Turn calls of these tools in the text into calls. Anything else stays text."""
    parts = completion.parts
    if any(isinstance(part, RawCall) for part in parts):
        return
    written = "".join(part.text for part in parts if isinstance(part, Text))
    text, calls = _split(written, {tool.name: tool.parameters for tool in tools})
    if calls:
        completion.parts = [
            *(part for part in parts if not isinstance(part, Text)),
            Text(text.rstrip()),
            *(RawCall(None, call["name"], call["arguments"]) for call in calls),
        ]


def _split(text: str, offered: Schemas) -> tuple[str, list[dict[str, Any]]]:
    bare = fenced[1] if (fenced := _FENCED.fullmatch(text.strip())) else text
    calls, end = _json_calls(bare, offered)
    if calls and not bare[end:].strip():
        return "", calls
    kept, calls, position = [], [], 0
    while marker := _MARKER.search(text, position):
        kept.append(text[position : marker.start()])
        start = marker.end()
        following = _next_marker(text, start)
        if following and not text[start : following.start()].strip():  # One wraps the other.
            start = following.end()
            following = _next_marker(text, start)
        section = text[start : following.start() if following else None]
        found, end = _marked_calls(section, offered)
        if found and (closers := _CLOSERS.match(section, end)):
            calls += found
            position = start + closers.end()
        else:
            position = start + len(section)
            kept.append(text[marker.start() : position])
    return "".join(kept) + text[position:], calls


def _next_marker(text: str, start: int) -> re.Match[str] | None:
    """One inside a JSON string is part of an argument."""
    return next((m for m in _STRING_OR_MARKER.finditer(text, start) if m[0] in _MARKERS), None)


def _marked_calls(section: str, offered: Schemas) -> tuple[list[dict[str, Any]], int]:
    """The calls after a marker, and where they end. A broken one is left for `normalise`."""
    if not (named := _NAME_FIRST.match(section)):
        calls, end = _json_calls(section, offered)
        if not calls and (name := _NAME_FIELD.search(section)) and name[1] in offered:
            broken = section.partition("</tool_call>")[0]
            if broken.lstrip().startswith(("{", "[")) and not any(_values(broken)):
                return [{"name": name[1], "arguments": broken}], len(broken)
        return calls, end
    if named[1] not in offered:
        return [], 0
    end = named.end()
    arguments: Any = {}
    while parameter := _PARAMETER.match(section, end):
        schema = offered[named[1]].get("properties", {}).get(parameter[1])
        arguments[parameter[1]], end = _typed(parameter[2], schema), parameter.end()
    if not section.startswith("</function>", end):
        rest = section[end:]
        value, length = next(_values(rest), (rest or "{", len(rest)))
        arguments, end = value, end + length
    return [{"name": named[1], "arguments": arguments}], end


def _json_calls(text: str, offered: Schemas) -> tuple[list[dict[str, Any]], int]:
    calls, end = [], 0
    for value, after in _values(text):
        for entry in value if isinstance(value, list) else [value]:
            call = entry.get("function", entry) if isinstance(entry, dict) else None
            if not isinstance(call, dict) or str(call.get("name")) not in offered:
                return [], 0
            if call.keys() - {"name", "arguments", "parameters", "id", "type"}:
                return [], 0
            arguments = call.get("arguments", call.get("parameters"))
            calls.append({"name": call["name"], "arguments": arguments})
        end = after
    return calls, end


def _values(text: str) -> Iterator[tuple[Any, int]]:
    """The JSON objects and arrays that a text starts with, each with its end."""
    end = 0
    while (gap := _SEPARATOR.match(text, end)) and text.startswith(("{", "["), gap.end()):
        try:
            value, end = _decode(text, gap.end())
        except (ValueError, RecursionError):
            return
        yield value, end


def _typed(text: str, schema: Any) -> Any:
    """Qwen's XML doesn't quote strings, so only the schema tells 5 from "5"."""
    if isinstance(schema, dict) and any(
        "string" in option.get("type", "") for option in schema.get("anyOf", [schema])
    ):
        return text
    try:
        return wire.loads(text)
    except ValueError:
        return text


class AnswerStream:
    """Passes a reply's text on as it comes, but only what is sure to be part of the answer."""

    def __init__(self, on_text: Callable[[str], None], calls_in_text: bool) -> None:
        self._on_text = on_text
        self._watching = calls_in_text
        self._silent = False
        self._held = ""
        self._sent = 0

    def feed(self, text: str) -> None:
        if self._silent:
            return
        text = self._held + text
        end = self._before_calls(text) if self._watching else len(text)
        if end and "\ud800" <= text[end - 1] <= "\udbff":  # Its other half may follow.
            end -= 1
        self._held = text[end:]
        self._send(wire.mended(text[:end]))

    def finish(self, answer: str) -> None:
        """Send what was held back and turned out to be part of the answer."""
        self._send(answer[self._sent :])

    def _send(self, text: str) -> None:
        if text:
            self._sent += len(text)
            self._on_text(text)

    def _before_calls(self, text: str) -> int:
        if not self._sent:
            opening = text.lstrip()
            self._silent = opening.startswith(_BARE)
            if self._silent or any(bare.startswith(opening) for bare in _BARE):
                return 0
        end = len(text)
        if marker := _MARKER.search(text):
            self._silent, end = True, marker.start()
        else:
            for start in range(max(end - max(map(len, _MARKERS)), 0), end):
                if any(marker.startswith(text[start:]) for marker in _MARKERS):
                    end = start
                    break
        return len(text[:end].rstrip())

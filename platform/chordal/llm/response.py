"""Reading a response's body, whole or as a stream of events, into the same `Completion`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from io import StringIO
from itertools import chain
from typing import Any

from chordal.core.errors import Unavailable
from chordal.llm import wire
from chordal.llm.failures import Failure, from_body, not_a_completion
from chordal.llm.reply import Completion, as_list, text_of

_ABORTED = ("error", "abort", "insufficient_system_resource")
_LABELS = ("role", "id", "type", "format")
"""Fields that some servers repeat in every delta. Other strings come in pieces."""


def read(chunks: Iterator[bytes], on_text: Callable[[str], None]) -> Completion:
    """Go by the body, since servers ignore `stream` and mislabel what they send."""
    first = b""
    while len(first) < len(b"event:") and (chunk := next(chunks, None)) is not None:
        first = (first + chunk).lstrip()
    if not first:
        raise Failure(Unavailable, "the reply was empty")
    if first.startswith((b"data:", b"event:", b"id:", b"retry:", b":")):
        return _streamed(chain([first], chunks), on_text)
    completion = _whole(first + b"".join(chunks))
    on_text(text_of(completion.message.get("content")))
    return completion


def _whole(body: bytes) -> Completion:
    try:
        data = wire.loads(body)
    except ValueError:
        if body.startswith(b"{") and not body.rstrip().endswith(b"}"):
            raise Failure(Unavailable, "the reply ended early") from None
        raise not_a_completion(body) from None
    choice = _choice(data)
    if not isinstance(choice.get("message"), dict):
        raise not_a_completion(body)
    return Completion(choice["message"], choice.get("finish_reason"), data.get("usage"))


def _choice(data: Any) -> dict[str, Any]:
    """The first choice of a body or a chunk, unless it reports an error."""
    if not isinstance(data, dict):
        return {}
    choices = (choice for choice in as_list(data.get("choices")) if isinstance(choice, dict))
    choice = next((choice for choice in choices if not choice.get("index")), {})
    if error := data.get("error") or choice.get("error"):
        raise from_body(error)
    if data.get("object") == "error":
        raise from_body(data)
    if choice.get("finish_reason") in _ABORTED:
        raise Failure(Unavailable, f"the server gave up on the reply ({choice['finish_reason']})")
    return choice


def _streamed(chunks: Iterable[bytes], on_text: Callable[[str], None]) -> Completion:
    completion, draft = Completion({}), _Draft()
    for event in _events(chunks):
        if event == b"[DONE]" and draft.started:
            break
        try:
            data = wire.loads(event)
        except ValueError:
            raise Failure(Unavailable, f"the stream broke at {event[:100]!r}") from None
        choice = _choice(data)
        completion.finish_reason = choice.get("finish_reason") or completion.finish_reason
        if isinstance(data, dict):
            completion.usage = data.get("usage") or choice.get("usage") or completion.usage
        if isinstance(delta := choice.get("delta", choice.get("message")), dict):
            on_text(draft.add(delta))
    else:
        if not completion.finish_reason:
            raise Failure(Unavailable, "the stream ended early")
    completion.message = draft.message()
    return completion


def _events(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The data of each server-sent event."""
    data: list[bytes] = []
    failed = False
    for line in chain(_lines(chunks), [b""]):
        name, _, value = line.partition(b":")
        if name == b"data":
            data.append(value.strip())
        elif name == b"event":
            failed = value.strip() == b"error"
        elif not line:
            event, data = b"\n".join(data), []
            if failed:
                raise from_body(event.decode(errors="replace"))
            if event:
                yield event


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    started: list[bytes] = []
    for chunk in chunks:
        *ended, rest = chunk.split(b"\n")
        for piece in ended:
            yield b"".join([*started, piece]).removesuffix(b"\r")
            started.clear()
        started.append(rest)
    yield b"".join(started)


@dataclass
class _Draft:
    """A message that is arriving in deltas."""

    started: bool = False
    fields: dict[str, Any] = field(default_factory=dict)
    calls: list[dict[str, Any]] = field(default_factory=list)
    by_index: dict[int, dict[str, Any]] = field(default_factory=dict)
    by_id: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, delta: dict[str, Any]) -> str:
        """Take a delta in, and return its text."""
        self.started = True
        for entry in as_list(delta.pop("tool_calls", None)):
            if isinstance(entry, dict):
                self._add_call(entry)
        content = delta.get("content")
        delta["content"] = text = text_of(content)
        if refusal := text_of(content, "refusal"):
            delta["refusal"] = refusal
        _merge(self.fields, delta)
        return text

    def message(self) -> dict[str, Any]:
        return {**_joined(self.fields), "tool_calls": [_joined(call) for call in self.calls]}

    def _add_call(self, entry: dict[str, Any]) -> None:
        index, id = entry.get("index"), text_of(entry.get("id"))
        if not isinstance(entry.get("function"), dict):
            entry["function"] = {key: entry.pop(key, None) for key in ("name", "arguments")}
        if isinstance(index, int):
            call = self.by_index.get(index)
            if id and call and call.get("id") != id and not entry["function"].get("name"):
                call = self.by_id.get(id, call)
        else:
            call = self.by_id.get(id) or (self.calls[-1] if self.calls else None)

        if call is None or _starts_another(call, id, entry["function"]):
            self.calls.append(call := {"function": {}})
        if isinstance(index, int):
            self.by_index[index] = call
        if id:
            self.by_id[id] = call
        if entry["function"].get("name") == _joined(call["function"].get("name")):
            entry["function"].pop("name", None)
        _merge(call, entry)


def _starts_another(call: dict[str, Any], id: str, function: dict[str, Any]) -> bool:
    """Whether a delta opens a new call although its index is missing or was used before."""
    name, known = function.get("name"), _joined(call["function"].get("name"))
    if not name or not known:
        return False
    so_far = call["function"].get("arguments")
    other_id = bool(id and call.get("id") and id != call["id"])
    if not so_far or (isinstance(so_far, StringIO) and not so_far.tell()):
        return other_id
    if name != known:
        return True
    # The same name again: a repeated header, unless it opens arguments after finished ones.
    piece = function.get("arguments")
    if not (other_id or isinstance(piece, dict) or text_of(piece).lstrip().startswith("{")):
        return False
    try:
        return isinstance(so_far, dict) or wire.loads(_joined(so_far)) is not None
    except ValueError:
        return other_id and (not piece or text_of(piece).startswith('{"'))


def _merge(into: dict[str, Any], delta: dict[str, Any]) -> None:
    for key, value in delta.items():
        known = into.get(key)
        if key in _LABELS:
            into[key] = known or value
        elif isinstance(value, str):
            if isinstance(known, StringIO):
                known.write(value)
            elif value or known is None:
                into[key] = StringIO(newline="")
                into[key].write(value)
        elif isinstance(value, dict):
            if not isinstance(known, dict):
                known = into[key] = {}
            _merge(known, value)
        elif isinstance(value, list) and isinstance(known, list):
            known += value
        elif value is not None:
            into[key] = value


def _joined(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _joined(item) for key, item in value.items()}
    return value.getvalue() if isinstance(value, StringIO) else value

"""Anthropic's protocol, against the types and the stream reader of Anthropic's SDK."""

import json
from base64 import b64decode
from typing import Literal

import anthropic
import httpx2
import jsonschema_rs
import pytest
from anthropic.types.beta import BetaThinkingConfigParam
from pydantic import BaseModel, Field, TypeAdapter

from chordal.core.errors import ContextOverflow, TaskFailed, Unavailable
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
from chordal.llm.failures import Failure
from chordal.llm.protocols import RawCall, Target, Tokens, anthropic_schemas, messages
from support.sdk_types import assert_valid

MODEL = "claude-sonnet-5-5"
THINKING = {"type": "thinking", "thinking": "Add thém.", "signature": "c2ln+/=="}
HIDDEN = {"type": "redacted_thinking", "data": "aGlkZGVu"}
ADD = Tool("add", "Add numbers.", {"type": "object", "properties": {"a": {"type": "integer"}}})
PNG, PDF = FilePart("a.png", "image/png", b"\x89PNG"), FilePart("a.pdf", "application/pdf", b"%PDF")
HISTORY = [
    Message.of("system", "Be brief."),
    Message("user", (PNG, PDF, Text("a.csv:\n1,2"), Text("Add them."))),
    Message(
        "assistant",
        (Reasoning(THINKING), Reasoning(HIDDEN), Text("\n"), ToolCall("toolu_1", "add", {"a": 1})),
    ),
    Message("tool", (ToolResult("toolu_1", "Error: see this", error=True, files=(PNG,)),)),
]
USAGE = {"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 7}


def sent(history=HISTORY, options=None, **fields):
    target = Target(MODEL, messages.HOST, options or {})
    body = json.loads(messages.encode(ModelRequest("m", history, **fields), target))
    assert_valid("messages", body)
    return body


def unmarked(value):
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [*map(unmarked, value)] if isinstance(value, list) else value


def reply(*content, stop="end_turn", **fields):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL}
    usage = USAGE | {"output_tokens": 30, "output_tokens_details": {"thinking_tokens": 20}}
    return message | {"content": [*content], "stop_reason": stop, "usage": usage, **fields}


def events(message):
    """A whole reply as the events of its stream."""
    opening = {"content": [], "stop_reason": None, "usage": USAGE | {"output_tokens": 1}}
    yield {"type": "message_start", "message": message | opening}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        start, deltas = block, []
        if (kind := block["type"]) in ("text", "thinking"):
            start = block | {name: "" for name in (kind, "signature") if name in block}
            deltas = [{"type": f"{kind}_delta", kind: piece} for piece in block[kind]]
            if block.get("signature"):
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
        elif "input" in block:
            start, pieces = block | {"input": {}}, json.dumps(block["input"]).removeprefix("{}")
            deltas = [{"type": "input_json_delta", "partial_json": each} for each in ["", *pieces]]
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {name: message.get(name) for name in ("stop_reason", "stop_details")}
    usage = {name: count for name, count in message["usage"].items() if "output" in name}
    yield {"type": "message_delta", "delta": ending, "usage": usage | {"input_tokens": None}}
    yield {"type": "message_stop"}


def stream(sequence):
    return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in sequence).encode()


def read(body, size=7):
    reader = messages.reader()
    heard = "".join(reader.feed(body[i : i + size]) for i in range(0, len(body), size))
    return reader.finish(), heard


@pytest.fixture(params=["whole", "streamed"])
def completion(request):
    def of(message):
        whole = request.param == "whole"
        return read(json.dumps(message).encode() if whole else stream(events(message)))[0]

    return of


def use(name="add", **input):
    return {"type": "tool_use", "id": f"toolu_{name}", "name": name, "input": input}


def text(text):
    return {"type": "text", "text": text}


def test_a_request_has_every_part_in_the_form_of_the_sdk():
    body = unmarked(sent(tools=[ADD], stream=True))
    asked, replied, (result,) = [message["content"] for message in body.pop("messages")]
    assert body == {
        "model": MODEL,
        "max_tokens": 16_000,
        "system": [text("Be brief.")],
        "tools": [{"name": "add", "description": "Add numbers.", "input_schema": ADD.parameters}],
        "stream": True,
    }
    assert [block["type"] for block in asked] == ["image", "document", "text", "text"]
    assert [b64decode(block["source"]["data"]) for block in asked[:2]] == [PNG.data, PDF.data]
    assert replied == [THINKING, HIDDEN, use(a=1) | {"id": "toolu_1"}]
    assert (result["tool_use_id"], result["is_error"]) == ("toolu_1", True)
    assert result["content"] == [text("Error: see this"), asked[0]]


def test_a_request_begins_with_the_one_before_it_and_marks_where_that_one_ended():
    before, after = sent(HISTORY[:2], tools=[ADD]), sent(tools=[ADD], may_call=False)
    assert after["messages"][:1] == before["messages"]
    assert (after["tools"], after["system"]) == (before["tools"], before["system"])
    assert after["tool_choice"] == {"type": "none"}
    ends = [after["tools"], after["system"], *[after["messages"][i]["content"] for i in (0, 2)]]
    assert [blocks[-1]["cache_control"] for blocks in ends] == [{"type": "ephemeral"}] * 4
    longer = sent([*HISTORY, *HISTORY[2:] * 5], tools=[ADD])
    assert json.dumps(longer).count("cache_control") == 4
    assert unmarked(longer["messages"][:3]) == unmarked(after["messages"])


def test_an_entry_can_lengthen_the_cache_or_go_without():
    hour = {"type": "ephemeral", "ttl": "1h"}
    assert sent(options={"cache_control": hour})["system"][0]["cache_control"] == hour
    assert sent(options={"cache_control": None}, tools=[ADD]) == unmarked(sent(tools=[ADD]))


def test_another_providers_history_is_made_acceptable():
    calls = (ToolCall("fn.add:0", "add", {}), ToolCall("fn:add.0", "add", {}))
    results = Message("tool", tuple(ToolResult(call.id, "") for call in calls))
    turn = [Message("assistant", calls), results]
    silent = [Message("assistant", (Reasoning(THINKING), Text(""))), Message.of("user", " ")]
    history = sent([HISTORY[1], *turn, *turn, *silent])["messages"]
    blocks = [block for message in history for block in message["content"]]
    ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
    assert len({id for id in ids if id.isidentifier()}) == 4
    assert [block["tool_use_id"] for block in blocks if "tool_use_id" in block] == ids
    assert all(message["content"][-1]["text"].strip() for message in history[-2:])


@pytest.mark.parametrize(
    ("options", "cap", "max_tokens", "budget"),
    [
        ({"max_tokens": None}, None, 16_000, None),
        ({"max_completion_tokens": 50}, None, 50, None),
        ({"max_tokens": 50}, 20, 20, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 20_000}}, None, 36_000, 20_000),
        ({"thinking": {"type": "enabled", "budget_tokens": 20_000}}, 5000, 5000, 2500),
        ({"thinking": {"type": "enabled", "budget_tokens": 20_000}}, 900, 900, None),
    ],
)
def test_there_is_always_a_cap_and_thinking_fits_under_it(options, cap, max_tokens, budget):
    body = sent(options=options, max_tokens=cap)
    assert body["max_tokens"] == max_tokens
    assert body.get("thinking", {}).get("budget_tokens") == budget


class Line(BaseModel):
    cents: int = Field(ge=0, description="The price.")
    kind: Literal["goods", "tax"]


class Invoice(BaseModel):
    lines: list[Line] = Field(min_length=1, max_length=9)
    title: str | None = Field(None, pattern=r"\bINV")


class Tree(BaseModel):
    children: list["Tree"]


def test_typed_output_is_asked_for_in_the_subset_that_anthropic_takes():
    options = {"output_config": {"effort": "low"}}
    config = sent(output=Invoice.model_json_schema(), options=options)["output_config"]
    schema = config["format"]["schema"]
    assert config["effort"] == "low"
    line = {"cents": 1, "kind": "tax"}
    assert jsonschema_rs.is_valid(schema, {"lines": [line], "title": None})
    assert not jsonschema_rs.is_valid(schema, {"lines": [line | {"more": 1}]})
    cents = schema["$defs"]["Line"]["properties"]["cents"]
    assert cents == {"type": "integer", "description": cents["description"]}
    assert '"minimum": 0' in cents["description"]
    # The SDK's own conversion finds nothing to take out.
    assert anthropic.transform_schema(schema)["properties"] == schema["properties"]


@pytest.mark.parametrize(
    "field",
    [{}, {"type": "object"}, {"type": "object", "additionalProperties": {"type": "integer"}}],
)
def test_a_schema_that_the_subset_would_narrow_is_not_sent(field):
    assert "output_config" not in sent(output={"type": "object", "properties": {"x": field}})
    assert "output_config" not in sent(output=Tree.model_json_schema())


def test_a_tool_has_no_union_at_its_top_level():
    branches = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in "ab"]
    schema = anthropic_schemas.for_input({"oneOf": branches})
    assert (schema.keys(), [*schema["properties"]]) == (
        {"type", "properties", "description"},
        ["a", "b"],
    )


def test_a_reply_keeps_its_parts_in_order_with_its_tokens(completion):
    search = use("web_search", query="x") | {"type": "server_tool_use"}
    read = completion(reply(THINKING, HIDDEN, search, text("Sö 😀"), use(a=1), use("now")))
    *said, first, second = read.parts
    assert said == [Reasoning(THINKING), Reasoning(HIDDEN), Reasoning(search), Text("Sö 😀")]
    assert first.arguments in ({"a": 1}, '{"a": 1}')
    assert second == RawCall("toolu_now", "now", {})
    assert (read.finish, read.model) == ("complete", MODEL)
    assert read.tokens == Tokens(prompt=102, completion=30, cached=90, written=7, reasoning=20)


def test_the_sdk_reads_the_streams_of_these_tests_as_we_do():
    body = stream(events(reply(THINKING, text("Three."), use(a=1), stop="tool_use")))
    server = httpx2.MockTransport(lambda _: httpx2.Response(200, content=body))
    with (
        anthropic.Anthropic(api_key="key", http_client=httpx2.Client(transport=server)) as sdk,
        sdk.messages.stream(model=MODEL, max_tokens=9, messages=[]) as theirs,
    ):
        thinking, said, call = theirs.get_final_message().content
    ours, heard = read(body)
    assert ours.parts[:2] == [Reasoning(thinking.to_dict()), Text(said.text)]
    assert (json.loads(ours.parts[2].arguments), heard) == (call.input, said.text)


@pytest.mark.parametrize(
    ("message", "finish", "parts"),
    [
        (reply(use(a=1), stop="max_tokens"), "truncated", [RawCall("toolu_add", "add", None)]),
        (reply(THINKING | {"signature": ""}, stop="max_tokens"), "truncated", []),
        (reply(text("a"), stop="model_context_window_exceeded"), "truncated", [Text("a")]),
        (reply(use(), stop="refusal", stop_details={"explanation": "No"}), "refused", [Text("No")]),
        (reply(text("{"), use(), stop="schema_enforcement_failed"), "complete", []),
        (reply(), "complete", []),
    ],
)
def test_a_reply_that_did_not_end_well_has_no_call_that_can_run(completion, message, finish, parts):
    read = completion(message)
    assert (read.finish, read.parts) == (finish, parts)
    assert read.tokens.completion == 30


def test_a_surrogate_pair_may_be_split_between_events():
    read_, _ = read(stream(events(reply(text("\ud83d\ude00")))))
    assert read_.parts == [Text("\ud83d\ude00")]


@pytest.mark.parametrize(
    ("type", "message", "kind"),
    [
        ("overloaded_error", "Overloaded", Unavailable),
        ("invalid_request_error", "prompt is too long: 9 tokens > 8 maximum", ContextOverflow),
        ("permission_error", "Not yours", TaskFailed),
    ],
)
def test_an_error_after_200_is_raised_as_its_kind(type, message, kind):
    error = {"type": "error", "error": {"type": type, "message": message}}
    for body in (json.dumps(error).encode(), stream([*[*events(reply(text("a")))][:4], error])):
        with pytest.raises(Failure, match=message) as raised:
            read(body)
        assert raised.value.kind is kind


def test_a_stream_that_ends_early_is_no_reply():
    whole = [*events(reply(text("ab"), use(a=1)))]
    for count in range(1, len(whole) - 1):
        with pytest.raises(Failure, match="ended early") as raised:
            read(stream(whole[:count]))
        assert raised.value.kind is Unavailable


def refusal(message, type="invalid_request_error", status=400, **fields):
    body = {"type": "error", "error": {"type": type, "message": message, **fields}}
    return status, {}, [json.dumps(body).encode()]


def answer(*content):
    return 200, {}, [json.dumps(reply(*content)).encode()]


@pytest.fixture
def claude(provider):
    """A gateway whose only settings are Anthropic's two variables."""
    provider.received.clear()
    provider.script = lambda _: answer(THINKING, use(a=1))
    url = provider.url.removesuffix("/v1")
    entries = {"elsewhere": {"model": MODEL, "base_url": provider.url, "api": "messages"}}
    settings = {"anthropic_base_url": url, "anthropic_api_key": "sk-ant-4711-key"}
    return provider.gateway(entries, openai_base_url=None, openai_api_key="openai-key", **settings)


def second_turn(gateway, model=MODEL, **fields):
    first = gateway.complete(ModelRequest(MODEL, [Message.of("user", "Go.")], [ADD]))
    results = Message("tool", (ToolResult(first.message.calls[0].id, "1"),))
    history = [Message.of("user", "Go."), first.message, results]
    return gateway.complete(ModelRequest(model, history, [ADD], **fields))


def has_thinking(body):
    return THINKING in body["messages"][1]["content"] if body["messages"][1:] else False


@pytest.mark.parametrize("model", [MODEL, "claude-haiku-5-5"])
def test_thinking_goes_back_only_to_the_model_that_wrote_it(claude, provider, model):
    usage = second_turn(claude, model).usage
    assert has_thinking(provider.received[-1].body) == (model == MODEL)
    assert (usage.prompt_tokens, usage.cached_tokens, usage.cache_write_tokens) == (102, 90, 7)
    assert usage.cost


def test_anthropics_key_goes_only_to_anthropics_server(claude, provider):
    second_turn(claude, "elsewhere")
    own, other = provider.received
    assert (own.path, own.headers["x-api-key"]) == ("/v1/messages", "sk-ant-4711-key")
    assert "anthropic-version" in own.headers and "openai-key" not in str(own.headers)
    assert "key" not in str(other.headers)
    provider.script = lambda _: refusal("invalid sk-ant-4711-key", "authentication_error", 401)
    with pytest.raises(TaskFailed, match=r"Check the key\): invalid \*\*\*"):
        second_turn(claude)


def test_a_proxy_at_openai_base_url_keeps_its_claude_models(provider):
    provider.says({"content": "Hi"})
    provider.gateway(anthropic_api_key="sk-ant-4711-key").complete(ModelRequest(MODEL, HISTORY[:1]))
    assert provider.received[-1].path == "/v1/chat/completions"
    assert "4711" not in str(provider.received[-1].headers)


def test_thinking_that_is_bound_to_a_changed_history_is_dropped_by_the_api(claude, provider):
    def script(body):
        beta = provider.received[-1].headers.get("anthropic-beta", "")
        if has_thinking(body) and not ("thinking" in body and "thinking-binding" in beta):
            return refusal(
                "messages.1.content.0: Invalid `signature` in `thinking` block. "
                "The block is bound to a different conversation."
            )
        return answer(THINKING, use(a=1))

    provider.script = script
    second_turn(claude)
    second_turn(claude)
    assert len(provider.received) == 5  # Only the first time is a request refused.
    body = provider.received[-1].body
    thinking = TypeAdapter(BetaThinkingConfigParam).validate_python(body["thinking"])
    assert thinking["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}
    assert has_thinking(body)


def test_a_signature_that_is_refused_costs_only_that_request_its_thinking(claude, provider):
    bad = refusal("messages.1.content.0: Invalid `signature` in `thinking` block")
    provider.script = lambda body: bad if has_thinking(body) else answer(THINKING, use(a=1))
    second_turn(claude)
    provider.script = lambda _: answer(THINKING, use(a=1))
    second_turn(claude)
    with_thinking = [has_thinking(each.body) for each in provider.received]
    assert with_thinking == [False, True, False, False, True]


@pytest.mark.parametrize(
    ("sign", "message", "refusals"),
    [
        ("16000", "max_tokens: 16000 > 8192, which is the maximum allowed", 1),
        ("cache_control", "system.0.cache_control: Extra inputs are not permitted", 1),
        ("output_config", "output_config: Extra inputs are not permitted", 1),
        ("output_config", "Schema is too complex for compilation.", 2),
    ],
)
def test_a_request_goes_again_without_what_was_refused(claude, provider, sign, message, refusals):
    provider.script = lambda body: refusal(message) if sign in str(body) else answer(text("{}"))
    request = ModelRequest(MODEL, HISTORY[:2], output=Invoice.model_json_schema())
    assert [claude.complete(request).message.text for _ in range(2)] == ["{}", "{}"]
    assert len(provider.received) == 2 + refusals


SPENT = {"details": {"error_code": "enforced_spend_limit_reached"}}


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (refusal("prompt is too long: 1000400 tokens > 1000000 maximum"), ContextOverflow),
        (refusal("Request exceeds the maximum size", "request_too_large", 413), ContextOverflow),
        (refusal("Overloaded", "overloaded_error", 529), Unavailable),
        (refusal("This would exceed your rate limit", "rate_limit_error", 429), Unavailable),
        (refusal("You have reached your limits", "rate_limit_error", 429, **SPENT), TaskFailed),
        (refusal("Check your payment details", "billing_error", 402), TaskFailed),
    ],
)
def test_anthropics_errors_are_raised_as_their_kind(claude, provider, error, kind):
    provider.script = lambda _: error
    with pytest.raises(kind) as raised:
        second_turn(claude)
    assert (type(raised.value), len(provider.received)) == (kind, 1)

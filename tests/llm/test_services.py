"""The manual's entry for each service, as printed, with only its host changed on the way out."""

import json
import re
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from chordal import Project, Settings
from chordal.core.messages import Message, ModelRequest, Tool
from chordal.llm.gateway import Gateway
from chordal.llm.transport import Transport
from chordal_workers.commands import doctor
from support.blocking import Blocking
from support.manual import ROOT, blocks
from support.sdk_types import assert_valid

(ENTRIES,) = [
    block.text
    for block in blocks("yaml", pages=[ROOT / "docs/how-to/models.md"])
    if "openrouter:" in block.text
]
KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", *re.findall(r"api_key_env: (\w+)", ENTRIES))
TOOL = Tool("ping", "Ping.", {"type": "object", "properties": {"text": {"type": "string"}}})
SERVICES = {
    "openai": ("https://api.openai.com/v1/responses", {"authorization": "Bearer OPENAI_API_KEY"}),
    "azure": (
        "https://my-resource.openai.azure.com/openai/v1/responses",
        {"api-key": "AZURE_OPENAI_API_KEY"},
    ),
    "anthropic": ("https://api.anthropic.com/v1/messages", {"x-api-key": "ANTHROPIC_API_KEY"}),
    "gemini": (
        "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions",
        {"authorization": "Bearer GEMINI_API_KEY"},
    ),
    "openrouter": (
        "https://openrouter.ai/api/v1/chat/completions",
        {"authorization": "Bearer OPENROUTER_API_KEY"},
    ),
    "ollama": ("http://localhost:11434/v1/chat/completions", {}),
    "vllm": ("http://localhost:8000/v1/chat/completions", {"authorization": "Bearer VLLM_API_KEY"}),
}
CALL = {"name": "ping", "arguments": "{}"}
REPLIES = {
    "responses": {
        "status": "completed",
        "output": [{"type": "function_call", "call_id": "a"} | CALL],
    },
    "messages": {
        "type": "message",
        "stop_reason": "tool_use",
        "content": [{"type": "tool_use", "id": "a", "name": "ping", "input": {}}],
    },
    "chat": {
        "choices": [
            {
                "finish_reason": "tool_calls",
                "message": {"tool_calls": [{"id": "a", "function": CALL}]},
            }
        ]
    },
}


def api_of(url):
    return url.rpartition("/")[2].replace("completions", "chat")


@pytest.fixture
def hosts(provider, monkeypatch, tmp_path):
    """Sends every request to the stand-in, and lists the hosts that they were meant for."""
    meant, post = [], Transport.post

    def to_stand_in(self, url, *rest, **options):
        parts = urlsplit(url)
        meant.append(f"{parts.scheme}://{parts.netloc}")
        local = parts._replace(scheme="http", netloc=urlsplit(provider.url).netloc)
        return post(self, local.geturl(), *rest, **options)

    monkeypatch.setattr(Transport, "post", to_stand_in)
    monkeypatch.chdir(tmp_path)
    for name in KEYS:  # All at once, to see that each goes only to its own service.
        monkeypatch.setenv(name, name)
    provider.script = lambda _: (
        200,
        {},
        [json.dumps(REPLIES[api_of(provider.received[-1].path)]).encode()],
    )
    return meant


def assert_reaches(service, model, provider, hosts):
    settings = Settings.load()
    with closing(Blocking(Gateway(settings, Project.load(settings).config.models))) as gateway:
        reply = gateway.complete(ModelRequest(model, [Message.of("user", "Ping.")], [TOOL]))
    (url, credentials), sent = SERVICES[service], provider.received[-1]
    assert hosts[-1] + sent.path == url
    assert {name: value for name, value in sent.headers.items() if "_KEY" in value} == credentials
    assert sent.headers["content-type"] == "application/json"
    assert ("anthropic-version" in sent.headers) == (service == "anthropic")
    assert_valid(api_of(url), sent.body)
    assert [call.name for call in reply.calls] == ["ping"]
    return sent.body


@pytest.mark.parametrize("service", SERVICES)
def test_an_entry_sends_the_services_path_and_only_its_key(service, provider, hosts, tmp_path):
    (tmp_path / "chordal.yaml").write_text(ENTRIES)
    body = assert_reaches(service, service, provider, hosts)
    assert f"  {service}:\n    model: {body['model']}" in ENTRIES


@pytest.mark.parametrize("service", ["openai", "anthropic"])
def test_the_readmes_commands_need_only_a_key(service, provider, hosts):
    command = rf"{service.upper()}_API_KEY=\.\.\. uv run chordal run --model (\S+)"
    (model,) = re.findall(command, (ROOT / "README.md").read_text())
    assert assert_reaches(service, model, provider, hosts)["model"] == model


def test_the_doctor_sees_whether_tools_work(provider):
    settings = Settings(_env_file=None, model="m", openai_base_url=provider.url)

    def diagnosis():
        return doctor.model(settings, Project.load(settings))

    provider.sends(REPLIES["chat"])
    assert diagnosis() == "m answers, and calls tools."
    assert [tool["function"]["name"] for tool in provider.received[-1].body["tools"]] == ["ping"]
    provider.says({"content": '<tool_call>{"name": "ping", "arguments": {}}</tool_call>'})
    assert isinstance(line := diagnosis(), doctor.Caution) and "calls_in_text" in line
    provider.sends({"error": {"message": "m does not support tools"}}, status=400)
    with pytest.raises(Exception, match="does not support tools"):
        diagnosis()

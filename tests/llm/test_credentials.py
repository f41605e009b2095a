"""Which server gets a request, in which protocol, and with which credentials."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from chordal.config.settings import Settings
from chordal.core.errors import InvalidInput, TaskFailed, Unavailable
from chordal.core.messages import Message, ModelRequest
from chordal.core.model import ModelSettings
from chordal.llm import token_provider
from chordal.llm.address import locate
from chordal.llm.protocols import Target, chat
from chordal.user_modules import import_user_module

GO = ModelRequest("m", [Message.of("user", "Go.")])
HI = json.dumps({"choices": [{"message": {"content": "Hi"}}]}).encode()
OPENAI, ANTHROPIC = "https://api.openai.com/v1", "https://api.anthropic.com/v1"
AZURE, PROXY = "https://acme.openai.azure.com/openai", "http://proxy.invalid/v1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("auth", None)


@pytest.mark.parametrize(
    ("entry", "settings", "found"),
    [
        ({}, {}, (OPENAI, "responses", "o")),
        ({"api": "chat"}, {}, (OPENAI, "chat", "o")),
        ({}, {"openai_base_url": PROXY}, (PROXY, "chat", "o")),
        ({"model": "claude-x"}, {}, (ANTHROPIC, "messages", "a")),
        ({"model": "claude-x"}, {"openai_base_url": PROXY}, (PROXY, "chat", "o")),
        ({"model": "claude-x"}, {"anthropic_base_url": PROXY[:-3]}, (PROXY, "messages", "a")),
        ({"api": "messages"}, {"openai_base_url": PROXY}, (ANTHROPIC, "messages", "a")),
        ({"api": "messages", "base_url": PROXY}, {}, (PROXY, "messages", None)),
        ({"base_url": ANTHROPIC}, {}, (ANTHROPIC, "messages", None)),
        ({"base_url": f"{AZURE}/v1/"}, {}, (f"{AZURE}/v1/", "responses", None)),
        ({"base_url": f"{AZURE}/deployments/d"}, {}, (f"{AZURE}/deployments/d", "chat", None)),
        ({"token_provider": "auth:token"}, {}, (OPENAI, "responses", None)),
    ],
)
def test_the_server_decides_the_protocol_and_gets_only_its_own_key(entry, settings, found):
    settings = Settings(_env_file=None, openai_api_key="o", anthropic_api_key="a", **settings)
    address = locate("m", ModelSettings(**entry), settings)
    assert (address.url, address.api, address.key) == found


def test_openais_key_never_stands_in_for_anthropics():
    with pytest.raises(InvalidInput, match="Set ANTHROPIC_API_KEY"):
        locate("claude-x", ModelSettings(), Settings(_env_file=None, openai_api_key="o"))


@pytest.mark.parametrize("name", ["OPENAI_API_BASE", "OPENAI_API_URL", "openai_baseurl"])
def test_another_tools_name_for_the_url_is_not_passed_over(folder, name):
    def located(text):
        (folder / ".env").write_text(f"OPENAI_API_KEY=for-the-proxy\n{text}\n")
        return locate("m", ModelSettings(), Settings.load()).url

    with pytest.raises(InvalidInput, match=f"{name} is set, but Chordal reads OPENAI_BASE_URL"):
        located(f"{name}={PROXY}")
    assert located(f"{name}={PROXY}\nOPENAI_BASE_URL={PROXY}") == PROXY
    assert located(f"{name}={OPENAI}") == OPENAI


def test_azure_gets_a_key_as_api_key():
    azure = Target("m", "acme.openai.azure.com")
    assert chat.headers("key", azure)["api-key"] == "key"
    assert "api-key" not in chat.headers("eyJ.entra.token", azure)
    assert "api-key" not in chat.headers("key", Target("m", "azure.com.invalid"))


def test_an_entrys_headers_are_sent_and_kept_out_of_errors(provider, monkeypatch):
    monkeypatch.setenv("GATE", "gate-secret")
    provider.sends(b"gate-secret is wrong", status=401)
    with pytest.raises(TaskFailed, match=r": \*\*\* is wrong"):
        provider.ask(headers={"Api-Key": "${GATE}", "X-Version": "2", "User-Agent": "mine"})
    sent = provider.received[-1].headers
    assert (sent["api-key"], sent["x-version"], sent["user-agent"]) == ("gate-secret", "2", "mine")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"headers": {"X": "${NO_SUCH}"}}, "models.m.headers.X: the variable NO_SUCH is not set"),
        ({"headers": {"X": "a\nY: b"}}, "holds a line break"),
        ({"headers": {"X: a": None}}, "can't hold a space or a colon"),
        ({"token_provider": "auth.token"}, "must be `module:function`"),
        ({"token_provider": "auth:token", "api_key_env": "KEY"}, "not both"),
        ({"api": "completions"}, "'chat', 'responses' or 'messages'"),
    ],
)
def test_a_wrong_entry_names_the_cause(entry, message):
    with pytest.raises(InvalidInput, match=message):
        locate("m", ModelSettings.parse({"base_url": PROXY, **entry}, "The entry"), Settings())


def test_a_redirect_is_not_followed_and_no_cookie_goes_back(provider):
    provider.sends(status=307, headers={"Location": f"{provider.url}/x", "Set-Cookie": "a=b"})
    gateway, before = provider.gateway(), len(provider.received)
    for _ in range(2):
        with pytest.raises(TaskFailed, match="HTTP 307"):
            gateway.complete(GO)
    assert ["cookie" in each.headers for each in provider.received[before:]] == [False, False]


def test_the_environments_proxy_is_used_except_on_loopback(provider, monkeypatch):
    monkeypatch.setenv("http_proxy", provider.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    provider.sends(HI)
    provider.ask(base_url="http://models.invalid/v1")
    provider.ask(base_url=f"{provider.url}/direct")
    paths = [each.path for each in provider.received[-2:]]
    assert paths == ["http://models.invalid/v1/chat/completions", "/v1/direct/chat/completions"]


def with_tokens(provider, folder, code):
    (folder / "auth.py").write_text(code)
    return provider.gateway({"m": {"token_provider": "auth:token"}}, openai_api_key="not-this")


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_token_is_kept_until_it_is_old_or_refused(provider, folder, monkeypatch, kind):
    code = f"numbers = iter(range(1, 9))\n{kind} token(): return f'token-{{next(numbers)}}'"
    gateway, valid = with_tokens(provider, folder, code), ["Bearer token-1"]

    def script(_):
        sent = provider.received[-1].headers["authorization"]
        return (200, {}, [HI]) if sent in valid else (401, {}, [f"{sent} expired".encode()])

    provider.script, before = script, len(provider.received)
    gateway.complete(GO)
    gateway.complete(GO)
    valid[:] = ["Bearer token-2", "Bearer token-3"]
    monkeypatch.setattr(token_provider, "KEEP_SECONDS", 0)
    gateway.complete(GO)
    gateway.complete(GO)
    with pytest.raises(TaskFailed, match=r"Bearer \*\*\* expired"):
        gateway.complete(GO)
    sent = [each.headers["authorization"][-1] for each in provider.received[before:]]
    assert "".join(sent) == "1112345"


def test_a_provider_that_blocks_is_called_once_and_stalls_no_other_model(provider, folder):
    code = """
from threading import Event
calls, called, go = [], Event(), Event()
async def token():
    calls.append(1)
    called.set()
    go.wait(30)
    return "late"
"""
    gateway = with_tokens(provider, folder, code)
    auth = import_user_module(folder, "auth", "")
    provider.sends(HI)
    with ThreadPoolExecutor(5) as pool:
        waiting = [pool.submit(gateway.complete, GO) for _ in range(5)]
        assert auth.called.wait(30)
        assert gateway.complete(ModelRequest("other", GO.messages)).text == "Hi"
        assert not any(each.done() for each in waiting)
        auth.go.set()
    assert ([each.result().text for each in waiting], auth.calls) == (["Hi"] * 5, [1])


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("def token(): raise OSError('No route')", Unavailable, "no token: OSError: No route"),
        ("def token(): raise SystemExit(1)", Unavailable, "no token: SystemExit"),
        ("import asyncio\nasync def token(): await asyncio.sleep(99)", Unavailable, "no token in"),
        ("def token(): return {'access_token': 'x'}", InvalidInput, "must return the token"),
        ("other = 1", InvalidInput, "models.m.token_provider: auth has no function token"),
    ],
)
def test_a_provider_that_gives_no_token_says_why(
    provider, folder, monkeypatch, code, kind, message
):
    if "sleep" in code:
        monkeypatch.setattr(token_provider, "WAIT_SECONDS", 0.05)
    with pytest.raises(kind, match=message):
        with_tokens(provider, folder, code).complete(GO)

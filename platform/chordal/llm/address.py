"""Where a model is served, in which protocol, and which credentials may go there."""

import os
import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from urllib.parse import parse_qsl, unquote, urlsplit

from chordal.config.project import expand
from chordal.config.settings import Settings, variable, variables
from chordal.core.errors import InvalidInput
from chordal.core.model import ApiName, ModelSettings
from chordal.llm.protocols import Target

OPENAI = "https://api.openai.com/v1"
ANTHROPIC = "https://api.anthropic.com/v1"
_ONLY_IN_CHAT = ("stop", "logit_bias", "audio", "web_search_options", "data_sources")
"""Options that change the answer, and that Responses has no field for."""
_OTHER_URL_NAMES = r"(?!_BASE_URL$)_(API_?)?(BASE(_?(URL|PATH))?|URL|HOST|ENDPOINT)"


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    key: str | None = field(default=None, repr=False)
    api: ApiName = "chat"
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Named in lower case. They win over the protocol's own."""

    @cached_property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    def url_of(self, path: str) -> str:
        """The URL of an endpoint. A login in the base URL is among the headers."""
        shown, query = self._shown_and_query
        return shown.rstrip("/") + path + (f"?{query}" if query else "")

    def __str__(self) -> str:
        return self._shown_and_query[0]

    @cached_property
    def _shown_and_query(self) -> tuple[str, str]:
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}", parts.query

    def redact(self, text: str) -> str:
        """Take the credentials out of a server's text. A short one is a placeholder, and stays."""
        parts = urlsplit(self.url)
        in_headers = [value.rpartition(" ")[2] for value in self.headers.values()]
        in_query = [value for name, value in parse_qsl(parts.query) if "version" not in name]
        for secret in (self.key, parts.password, *in_headers, *in_query):
            if secret and len(secret) >= 8:
                text = text.replace(secret, "***")
        return text


def locate(name: str, entry: ModelSettings, settings: Settings) -> Address:
    """Find a model's server, protocol and credentials.

    OPENAI_API_KEY belongs to OPENAI_BASE_URL, and ANTHROPIC_API_KEY to ANTHROPIC_BASE_URL. So an
    entry with its own URL gets neither.
    """
    headers: dict[str, str] = {}
    if entry.base_url:
        url, key = _url(entry.base_url, f"models.{name}.base_url"), _own_key(name, entry)
        api = _default_api(url, entry)
    elif _is_for_anthropic(name, entry, settings):
        url, key = _vendor("ANTHROPIC", name, entry, settings)
        url = url if url.rstrip("/").endswith("/v1") or "?" in url else f"{url.rstrip('/')}/v1"
        api = "messages"
    else:
        url, key = _vendor("OPENAI", name, entry, settings)
        api, headers = _default_api(url, entry), _openai_headers()

    if (parts := urlsplit(url)).username or parts.password:
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        headers["authorization"] = f"Basic {b64encode(login.encode()).decode()}"
    for header, text in entry.headers.items():
        where = f"models.{name}.headers.{header}"
        if not (value := expand(text, partial(str, where)).strip()).isprintable():
            raise InvalidInput(f"{where} holds a line break, or another character that it can't.")
        headers[header.lower()] = value
    return Address(url, key, entry.api or api, headers)


def _default_api(url: str, entry: ModelSettings) -> ApiName:
    parts = urlsplit(url)
    server, path = Target("", parts.hostname or ""), parts.path.rstrip("/")
    if server.host == "api.anthropic.com" or (server.is_azure and path.endswith("/anthropic/v1")):
        return "messages"
    if any(entry.options.get(name) for name in _ONLY_IN_CHAT):
        return "chat"
    # Azure's older URLs, which name a deployment, have no Responses.
    if server.is_openai or (server.is_azure and path.endswith(("/openai", "/openai/v1"))):
        return "responses"
    return "chat"


def _is_for_anthropic(name: str, entry: ModelSettings, settings: Settings) -> bool:
    """A server at OPENAI_BASE_URL may be a proxy for Claude, which must not be bypassed."""
    if entry.api == "messages":
        has_account = settings.anthropic_base_url or settings.anthropic_api_key
        return bool(has_account) or not settings.openai_base_url
    if not (entry.model or name).startswith("claude-"):
        return False
    if not settings.openai_base_url:
        return True
    keyed_for_proxy = entry.api_key_env not in (None, "ANTHROPIC_API_KEY")
    return bool(settings.anthropic_base_url) and not (entry.api or keyed_for_proxy)


def _vendor(
    prefix: str, name: str, entry: ModelSettings, settings: Settings
) -> tuple[str, str | None]:
    """The URL and the key that the variables with this prefix give."""
    openai = prefix == "OPENAI"
    url = (settings.openai_base_url if openai else settings.anthropic_base_url) or ""
    secret = settings.openai_api_key if openai else settings.anthropic_api_key
    default = OPENAI if openai else ANTHROPIC
    if not url.strip():
        _refuse_other_url_names(prefix, default)
    key = _own_key(name, entry)
    if secret and not (key or entry.token_provider):
        key = _key(secret.get_secret_value(), f"{prefix}_API_KEY")
    if not (url.strip() or key or entry.token_provider or entry.headers):
        raise InvalidInput(
            f"Nothing serves model {name!r}. Set {prefix}_API_KEY for"
            f" {'OpenAI' if openai else 'Anthropic'}, or OPENAI_BASE_URL for any compatible server,"
            " or give it a base_url under `models:` in chordal.yaml."
        )
    return _url(url.strip() or default, f"{prefix}_BASE_URL"), key


def _refuse_other_url_names(prefix: str, default: str) -> None:
    """Refuse another tool's variable for the URL. Ignoring it would send the key elsewhere."""
    for name, value in variables().items():
        elsewhere = not re.match(rf"(https://)?{urlsplit(default).hostname}(/|$)", value.strip())
        if elsewhere and re.fullmatch(prefix + _OTHER_URL_NAMES, name, re.IGNORECASE):
            raise InvalidInput(
                f"{name} is set, but Chordal reads {prefix}_BASE_URL. Set that to the server that"
                f" you mean, which may be {default}."
            )


def _openai_headers() -> dict[str, str]:
    """The headers that OpenAI's own SDK takes from the environment."""
    names = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
    headers = {header: variable(name) or "" for header, name in names.items()}
    for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
        header, _, value = line.partition(":")
        headers[header.strip().lower()] = value
    return {header: value.strip() for header, value in headers.items() if value.strip()}


def _own_key(name: str, entry: ModelSettings) -> str | None:
    if not entry.api_key_env:
        return None
    if not (key := variable(entry.api_key_env)):
        # Someone may have pasted the key itself, which an error must not repeat.
        shown = entry.api_key_env if entry.api_key_env.isupper() else "a variable"
        raise InvalidInput(f"models.{name}.api_key_env names {shown}, which is not set.")
    return _key(key, entry.api_key_env)


def _key(text: str, source: str) -> str:
    if not ((key := text.strip()).isascii() and key.isprintable()):
        raise InvalidInput(f"{source} holds characters that no key has. Paste it again.")
    return key


def _url(text: str, source: str) -> str:
    if not _is_http(url := text.strip()):
        raise InvalidInput(f"{source} must be a URL such as http://localhost:8000/v1.")
    return url


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        plain = url.isprintable() and " " not in url
        return plain and parts.scheme in ("http", "https") and bool(host) and parts.port != 0
    except ValueError:
        return False

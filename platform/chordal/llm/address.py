"""Where a model is served, and which key may go there."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from chordal.core.errors import InvalidInput
from chordal.core.model import ModelSettings
from chordal.settings import Settings, variable

OPENAI = "https://api.openai.com/v1"


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    key: str | None = field(default=None, repr=False)
    default: bool = False
    """Whether this is the server that the OPENAI_* variables describe."""

    @property
    def loopback(self) -> bool:
        return urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")

    def __str__(self) -> str:
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def redact(self, text: str) -> str:
        """Servers quote the key that they refuse. A short one is a placeholder, such as `none`."""
        for secret in (self.key, urlsplit(self.url).password):
            if secret and len(secret) >= 8:
                text = text.replace(secret, "***")
        return text


def locate(name: str, entry: ModelSettings, settings: Settings) -> Address:
    """OPENAI_API_KEY belongs to OPENAI_BASE_URL, so an entry with its own URL never gets it."""
    key, key_source = None, entry.api_key_env or "OPENAI_API_KEY"
    if entry.api_key_env:
        if not (key := variable(entry.api_key_env)):
            # Someone may have pasted the key itself, which an error must not repeat.
            shown = entry.api_key_env if entry.api_key_env.isupper() else "a variable"
            raise InvalidInput(f"models.{name}.api_key_env names {shown}, which is not set.")
    elif settings.openai_api_key and not entry.base_url:
        key = settings.openai_api_key.get_secret_value()
    key = key and key.strip()
    if key and not (key.isascii() and key.isprintable()):
        raise InvalidInput(f"{key_source} holds characters that no key has. Paste it again.")

    url = (entry.base_url or settings.openai_base_url or "").strip()
    if not url and not key:
        raise InvalidInput(
            f"Nothing serves model {name!r}. Set OPENAI_API_KEY for OpenAI, or OPENAI_BASE_URL for"
            " any compatible server, or give it a base_url under `models:` in chordal.yaml."
        )
    if url and not _is_http(url):
        source = f"models.{name}.base_url" if entry.base_url else "OPENAI_BASE_URL"
        raise InvalidInput(f"{source} must be a URL such as http://localhost:8000/v1.")
    return Address(url or OPENAI, key, default=not entry.base_url)


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        plain = url.isprintable() and " " not in url
        return plain and parts.scheme in ("http", "https") and bool(host) and parts.port != 0
    except ValueError:
        return False

"""A server's entry in the project file."""

import os
import shlex
import shutil
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from chordal import Effect, InvalidInput, Record, Setup
from chordal_capabilities.headers import without_secrets

_AUTHORITIES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
"""Without them, `uvx` and `npx` can't download a server on a network with its own authority."""


class OAuth(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    scopes: tuple[str, ...] = ()
    issuer: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    private_key: str | None = None
    algorithm: str = "RS256"
    redirect_uri: str | None = None
    client_metadata_url: str | None = None

    @field_validator("scopes", mode="before")
    @classmethod
    def _split(cls, scopes: Any) -> Any:
        return scopes.split() if isinstance(scopes, str) else scopes

    @model_validator(mode="after")
    def _is_complete(self) -> "OAuth":
        if self.client_id and not self.issuer:
            raise ValueError("`client_id` needs `issuer`, the server that it is registered with")
        if (self.client_secret or self.private_key) and not self.client_id:
            raise ValueError("`client_secret` and `private_key` go with `client_id`")
        if self.grant == "client_credentials" and not (self.client_secret or self.private_key):
            raise ValueError("client credentials need `client_secret` or `private_key`")
        return self


class Entry(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}
    list_headers: dict[str, str] = {}
    """For listing the tools, which no task's secrets can serve."""
    oauth: OAuth | None = None
    type: Literal["stdio", "http", "streamable-http"] | None = None
    """Ignored. Entries that are copied from other clients have it."""
    effects: dict[str, Effect] = {}
    idempotent: tuple[str, ...] = ()
    trust_annotations: bool = False
    timeout: float = Field(300, gt=0)
    instructions: bool = True
    """Whether the model is shown the server's instructions."""

    @field_validator("env", mode="before")
    @classmethod
    def _as_written(cls, env: Any) -> Any:
        if not isinstance(env, dict):
            return env
        return {k: str(v).lower() if isinstance(v, bool) else v for k, v in env.items()}

    @model_validator(mode="after")
    def _has_one_transport(self) -> "Entry":
        if bool(self.command and shlex.split(self.command)) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        if (self.url and (self.args or self.env)) or (self.command and self.headers):
            raise ValueError("`args` and `env` go with `command`, and `headers` with `url`")
        if (self.oauth or self.list_headers) and not self.url:
            raise ValueError("`oauth` and `list_headers` go with `url`")
        if self.oauth and not self.may_log_in:
            raise ValueError("give either `oauth` or an Authorization header")
        return self

    @property
    def listing_headers(self) -> dict[str, str]:
        return without_secrets(self.headers) | self.list_headers

    @property
    def uses_secrets(self) -> bool:
        return without_secrets(self.headers) != self.headers

    @property
    def may_log_in(self) -> bool:
        return bool(self.url) and "authorization" not in map(str.lower, self.listing_headers)

    def effect_of(self, tool: str, hints: dict[str, Any]) -> tuple[Effect, bool]:
        """A tool's effect, and whether it is idempotent."""
        hints = hints if self.trust_annotations else {}
        effect: Effect = "external"
        if named := [given for glob, given in self.effects.items() if fnmatchcase(tool, glob)]:
            effect = named[0]
        elif hints.get("readOnlyHint") is True:
            effect = "read"
        elif hints.get("destructiveHint") is False and hints.get("openWorldHint") is False:
            effect = "write"
        listed = any(fnmatchcase(tool, glob) for glob in self.idempotent)
        return effect, effect == "read" or listed or hints.get("idempotentHint") is True


def resolve(setup: Setup, name: str, entry: Entry) -> Entry:
    """The entry with its variables filled in and its program found."""
    project = setup.project

    def fill(text: str, *keys: str) -> str:
        return project.expand(text, "mcp", name, *keys)

    if entry.url:
        url = fill(entry.url, "url")
        if not url.startswith(("http://", "https://")):
            raise InvalidInput(f"{project.where('mcp', name, 'url')}: expected an http(s):// URL.")

        def filled(texts: dict[str, Any], key: str) -> dict[str, str]:
            return {k: fill(v, key, k).strip() for k, v in texts.items() if isinstance(v, str)}

        return entry.replace(
            url=url,
            headers=filled(entry.headers, "headers"),
            list_headers=filled(entry.list_headers, "list_headers"),
            oauth=entry.oauth and entry.oauth.replace(**filled(dict(entry.oauth), "oauth")),
        )

    line = entry.command or ""
    words = [line] if entry.args or _is_file(project.folder / line) else shlex.split(line)
    program, *args = [fill(w, "command") for w in words] + [fill(a, "args") for a in entry.args]
    env = {key: os.environ[key] for key in _AUTHORITIES if key in os.environ}
    env |= {key: fill(text, "env", key) for key, text in entry.env.items()}
    # The server runs outside the sandbox, so a model must not rewrite it or slip it a module.
    setup.protected += filter(_is_file, (project.folder / word for word in (program, *args)))
    if "-m" in args[:-1]:
        top = args[args.index("-m") + 1].partition(".")[0]
        if own := [*filter(Path.exists, (project.folder / top, project.folder / f"{top}.py"))]:
            setup.protected += own
        else:
            env = {"PYTHONSAFEPATH": "1"} | env
    # A server that was installed beside Chordal is found without activating its environment.
    path = f"{env.get('PATH') or os.environ.get('PATH', os.defpath)}:{Path(sys.executable).parent}"
    program = program if "/" in program else shutil.which(program, path=path) or program
    return entry.replace(command=program, args=tuple(args), env=env)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's raises for a long argument)

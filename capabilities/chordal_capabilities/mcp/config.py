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

_AUTHORITIES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
"""Without them, `uvx` and `npx` can't download a server on a network with its own authority."""


class Entry(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}
    type: Literal["stdio", "http", "streamable-http"] | None = None
    """Says nothing new, but entries copied from other clients have it."""
    effects: dict[str, Effect] = {}
    idempotent: tuple[str, ...] = ()
    trust_annotations: bool = False
    timeout: float = Field(300, gt=0)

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
        return self

    def conduct(self, tool: str, hints: dict[str, Any]) -> tuple[Effect, bool]:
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
        headers = {key: fill(text, "headers", key).strip() for key, text in entry.headers.items()}
        return entry.replace(url=url, headers=headers)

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

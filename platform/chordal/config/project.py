"""The project file, `chordal.yaml`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field

from chordal.config.settings import Settings, export, variable
from chordal.core.agent import Agent, HookSpec
from chordal.core.document import Document
from chordal.core.errors import InvalidInput, unknown
from chordal.core.memory import RetrievalSettings
from chordal.core.model import ModelSettings
from chordal.core.notice import Receiver, SlackSettings
from chordal.core.policy import Policy
from chordal.core.quotas import CallLimit, TenantSettings
from chordal.core.record import Record
from chordal.core.schedule import Label, Schedule
from chordal.core.task import Key

T = TypeVar("T")
PLUGINS = "chordal.plugins"
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


class Serve(Record):
    """What `chordal serve` offers besides the REST API."""

    mcp: tuple[str, ...] = ()
    """Globs of the capabilities and agents that are tools of the MCP server."""
    mcp_search: bool = False
    """Whether those tools are found by a search, in place of being listed."""


class Config(Record):
    """The platform's own sections. Each plug-in may add one under its name."""

    capabilities: tuple[str, ...] = ()
    agents: dict[str, Agent] = {}
    hooks: tuple[HookSpec, ...] = ()
    """For every task, after its agent's own."""
    wrapper: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")] | None = None
    """`module:function` of a context manager that surrounds all of the user's code."""
    models: dict[str, ModelSettings] = {}
    notifications: dict[Label, Receiver] = {}
    policy: Policy = Policy()
    retrieval: RetrievalSettings = RetrievalSettings()
    schedules: dict[Label, Schedule] = {}
    serve: Serve = Serve()
    slack: SlackSettings = SlackSettings()
    tenants: dict[Key, TenantSettings] = {}
    """By name or glob."""
    limits: dict[str, tuple[CallLimit, ...]] = {}
    """By the name or glob of capabilities."""
    secrets: tuple[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], ...] = ()
    """Names of variables whose values are redacted."""


@dataclass(frozen=True)
class Project:
    """The loaded project file."""

    file: Path
    """The path of the project file, which may not exist."""
    config: Config
    """Chordal's own sections of the file, validated."""
    _document: Document
    _asked: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def load(cls, settings: Settings) -> Self:
        file = settings.project_file
        if not file.exists() and (stray := file.with_suffix(".yml")).exists():
            raise InvalidInput(f"{stray} would be ignored, policy and all. Rename it {file.name}.")
        document = read_document(file) if settings.config or file.exists() else Document(str(file))
        if not isinstance(document.data, dict | None):
            raise InvalidInput(f"{file}, line 1: expected sections such as `capabilities:`")
        sections = _without_blanks(document.data or {})
        own = {name: sections.pop(name) for name in Config.model_fields if name in sections}
        if sections:
            plugins = entry_points(group=PLUGINS).names
            for name in sections.keys() - plugins:
                problem = unknown("section", str(name), {*Config.model_fields, *plugins})
                raise InvalidInput(f"{document.where((name,))}: {problem}")
        config = document.validate(Config, own)
        for name, schedule in config.schedules.items():
            level = schedule.autonomy or config.policy.autonomy
            if schedule.preapproved and level != "scheduled":
                where = document.where(("schedules", name, "preapproved"))
                raise InvalidInput(f"{where}: `preapproved` needs `autonomy: scheduled` beside it.")
        return cls(file, config, document)

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def agents(self) -> list[Agent]:
        return [agent.replace(name=name) for name, agent in self.config.agents.items()]

    @property
    def schedules(self) -> list[Schedule]:
        return [each.replace(name=name) for name, each in self.config.schedules.items()]

    def section(self, name: str, type: type[T]) -> T | None:
        """Return a plug-in's section, validated against its type, or None if the file has none."""
        self._asked.add(name)
        data = _without_blanks(self._document.data or {}).get(name)
        return None if data is None else self._document.validate(type, data, (name,))

    def refuse_unread(self) -> None:
        """Refuse a section that no plug-in has read. Call this after the plug-ins have loaded.

        Otherwise `git: false` would seem to turn something off.
        """
        sections = _without_blanks(self._document.data or {})
        for name in sorted(sections.keys() - Config.model_fields.keys() - self._asked):
            raise InvalidInput(
                f"{self.where(name)}: the plug-in {name} has no settings, so this section would be "
                "ignored. To turn a capability off, list it under `deny:` in `policy:`."
            )

    def expand(self, text: str, *keys: str | int) -> str:
        """Fill in each `${NAME}` or `${NAME:-default}`. `keys` locate the text, for errors."""
        return expand(text, lambda: self.where(*keys))

    def export_secrets(self) -> None:
        """Copy the variables under `secrets:` from `.env` to `os.environ`, for the user's code."""
        for name in self.config.secrets:
            export(name)

    def variables(self) -> set[str]:
        """The names used in `${NAME}`, or given by a key such as `api_key_env`."""
        text = repr(self._document.data)
        keys = re.findall(r"_env': '(\w+)'", text)
        return {*keys, *(name for name, _ in _VARIABLE.findall(text))}

    def where(self, *keys: str | int) -> str:
        """Return the file and line of an entry, for an error message."""
        return self._document.where(keys)


def expand(text: str, where: Callable[[], str]) -> str:
    """Fill in each `${NAME}` or `${NAME:-default}`. `where` names the text in an error."""

    def fill(match: re.Match[str]) -> str:
        if (value := variable(match[1]) or match[2]) is None:
            raise InvalidInput(f"{where()}: the variable {match[1]} is not set.")
        return value

    return _VARIABLE.sub(fill, text)


def read_document(path: Path) -> Document:
    try:
        return Document.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None


def _without_blanks(sections: dict[Any, Any]) -> dict[Any, Any]:
    """A key with nothing after it, as when its entries are commented out, counts as absent."""
    kept = {key: value for key, value in sections.items() if value is not None}
    if isinstance(kept.get("policy"), dict):
        kept["policy"] = _without_blanks(kept["policy"])
    return kept

"""Settings from the environment, over `.env.sandbox`, over `.env`.

An agent's command could create a `.env` or a project file. The sandbox can't guard a path that
doesn't exist, and sets a new file aside only when the command ends. Until then, or for good if its
worker is killed, a marker keeps every process from loading that file.
Markers are not in CHORDAL_HOME, which such a file could move.
"""

import json
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from difflib import get_close_matches
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from typing import Any, Literal, Self

from dotenv import dotenv_values
from dotenv.parser import parse_stream
from platformdirs import user_state_path
from pydantic import (
    AliasChoices,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from chordal.core.errors import InvalidInput, unknown
from chordal.core.record import Location, explain
from chordal.core.urls import RedisUrl

MARKER_SECONDS = 2 * 3600
"""How long a marker counts, which is longer than any command runs."""


def _marker_folder() -> Path:
    return user_state_path("chordal") / "commands"


@contextmanager
def _marked_absent(absent: Collection[Path]) -> Iterator[None]:
    """Keep a marker, while a command runs, that lists the files that didn't exist before it."""
    marker = _marker_folder() / token_hex(8)
    if absent:
        with suppress(OSError):  # A container's home may be read-only, and so is its project then.
            marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            marker.write_text(json.dumps([time.time() + MARKER_SECONDS, [*map(str, absent)]]))
    try:
        yield
    finally:
        with suppress(OSError):
            marker.unlink()


def _refuse_if_marked(files: Collection[Path]) -> None:
    """Raise `InvalidInput` if one of these files appeared while an agent's command ran."""
    for marker in _marker_folder().glob("*"):
        with suppress(OSError, ValueError):  # It comes and goes with its command.
            until, paths = json.loads(marker.read_text())
            made = [p for p in map(Path, paths) if p.exists() and p.lstat().st_ctime < until]
            for file in set(made).intersection(files):
                raise InvalidInput(
                    f"{file} appeared while an agent's command ran, which may have made it. "
                    f"Delete it, or if it is yours, delete {marker}."
                )
            if not made and time.time() > until:
                marker.unlink()


ENV_FILES = (".env", ".env.sandbox")
PROJECT_FILE = "chordal.yaml"
TEST_DATABASES = "_CHORDAL_TEST_DATABASES"
"""The variable in which the pytest fixture tells its worker which databases Django may use."""
_withheld: dict[str, str] = {}


def _project_home(values: dict[str, Any]) -> Path:
    config = values.get("config")
    folder = config.parent if config else Path.cwd().resolve()
    # Each prefix is a deployment, and needs an archive of its own.
    deployment = os.fsencode(folder) + values.get("redis_prefix", "").encode()
    name = f"{folder.name}-{sha256(deployment).hexdigest()[:8]}"
    return user_state_path("chordal") / name


class Settings(BaseSettings):
    """The settings from the environment and from `.env`. Each field is a variable."""

    model_config = SettingsConfigDict(
        env_prefix="CHORDAL_",
        env_file=ENV_FILES,
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
        frozen=True,
        hide_input_in_errors=True,
    )

    redis_password: SecretStr | None = Field(
        None, description="The password for a Redis URL that has none."
    )
    redis_sentinel_password: SecretStr | None = Field(
        None, description="Sentinel's password, if it is not Redis's."
    )
    redis_url: str | None = Field(
        None, repr=False, description="The URL of Redis. Embedded when unset."
    )
    redis_prefix: str = Field("", description="The text in front of every key in Redis.")
    database_url: str | None = Field(
        None, repr=False, description="The archive's URL. SQLite in the home if unset."
    )
    index: str | None = Field(None, description="The index's store. Qdrant when unset.")
    oceanbase_url: str | None = Field(
        None, repr=False, description="The URL of OceanBase. Embedded when unset."
    )
    files_url: str | None = Field(
        None, description="The file store, as s3://BUCKET/PREFIX. The database if unset."
    )
    qdrant_url: str | None = Field(
        None, repr=False, description="The URL of Qdrant. Embedded when unset."
    )
    qdrant_api_key: SecretStr | None = Field(None, description="The Qdrant server's key.")
    model: str | None = Field(None, description="The model for tasks and agents that name none.")
    openai_base_url: str | None = Field(
        None,
        validation_alias=AliasChoices("openai_base_url"),
        description="The URL of any OpenAI-compatible server.",
    )
    openai_api_key: SecretStr | None = Field(
        None,
        validation_alias=AliasChoices("openai_api_key"),
        description="The key for OpenAI, or for that server.",
    )
    anthropic_base_url: str | None = Field(
        None,
        validation_alias=AliasChoices("anthropic_base_url"),
        description="A server in Anthropic's place, without /v1.",
    )
    anthropic_api_key: SecretStr | None = Field(
        None,
        validation_alias=AliasChoices("anthropic_api_key"),
        description="The key for Claude models.",
    )
    config: Path | None = Field(None, description="The project file, if not ./chordal.yaml.")
    home: Path = Field(
        default_factory=_project_home, description="The folder of the embedded stack and its data."
    )
    workspace: Path = Field(
        default_factory=Path.cwd, description="The folder that built-in capabilities may touch."
    )
    tenant_workspaces: Path | None = Field(
        None, description="The folder of tenants' workspaces. `tenants` in the home if unset."
    )
    probes: Path | None = Field(None, description="A folder for a worker's health files.")
    api_tokens: SecretStr | None = Field(None, description="JSON, from name to bearer token.")
    oauth_key: SecretStr | None = Field(
        None, min_length=32, description="Encrypts MCP logins. Made in the home if unset."
    )
    jwt: str | None = Field(None, description="JSON: how the host's JWTs are checked and read.")
    jwt_secret: SecretStr | None = Field(None, description="The key of JWTs signed with HS256.")
    cors_origins: str | None = Field(None, description="Sites whose pages may call the server.")
    inbox: Path | None = Field(None, description="A folder whose files become tasks.")
    result_seconds: int = Field(
        86400, ge=60, le=365 * 86400, description="How long Redis keeps a result."
    )
    archive_days: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="Erase older tasks. Never, when unset."
    )
    outage_seconds: float = Field(
        3600, ge=0, le=365 * 86400, description="How long a turn waits for a model that is down."
    )
    django_connections: int = Field(
        16,
        ge=1,
        description="How many of a worker's hooks and agents may hold Django connections at once.",
    )
    log_format: Literal["text", "json"] = Field(
        "text", description="The format of the workers' logs."
    )

    @field_validator("config", "home", "workspace", "tenant_workspaces", "probes", "inbox")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().resolve()

    @field_validator("redis_url")
    @classmethod
    def _redis_scheme(cls, url: str | None, info: ValidationInfo) -> str | None:
        given = (info.data.get(name) for name in ("redis_password", "redis_sentinel_password"))
        return url and RedisUrl(url).completed(*(p and p.get_secret_value() for p in given))

    @field_validator("cors_origins")
    @classmethod
    def _origins(cls, given: str | None) -> str | None:
        origins = (given or "").lower().replace(",", " ").split()
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#*]+", each) for each in origins):
            raise ValueError("expected origins with no path, such as https://app.example.com")
        return ",".join(origins) or None

    @field_validator("files_url")
    @classmethod
    def _bucket(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"s3://[\w.-]+(/[^?#\s]*)?", url):
            raise ValueError("expected s3://BUCKET/PREFIX. A server's address is AWS_ENDPOINT_URL")
        return url

    @field_validator("redis_prefix")
    @classmethod
    def _plain_prefix(cls, prefix: str) -> str:
        if not re.fullmatch(r"[\w{}:.-]*", prefix, re.ASCII):
            raise ValueError("may have only letters, digits and these marks: { } : . _ -")
        return prefix

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Read the settings. Keyword arguments override variables. Raises `InvalidInput`."""
        for name in overrides:
            if name not in cls.model_fields and not name.startswith("_"):
                raise InvalidInput(unknown("setting", name, cls.model_fields))
        try:
            for file in ENV_FILES if "_env_file" not in overrides else ():
                _check(Path(file))
            settings = cls(**overrides)
        except ValidationError as error:
            # The variable's name stands for the field's.
            problem = re.sub(r"(?m)^(\w+: )[a-z_]+: ", r"\1", explain(error, _variable))
            raise InvalidInput(problem) from None
        except UnicodeDecodeError:
            raise InvalidInput(f"{' or '.join(ENV_FILES)} is not UTF-8. Save it so.") from None
        _refuse_if_marked(settings._rule_files())
        return settings

    def _rule_files(self) -> list[Path]:
        return [*(Path.cwd() / name for name in (*ENV_FILES, PROJECT_FILE)), self.project_file]

    def distrusting(self, folders: Collection[Path]) -> AbstractContextManager[None]:
        """Surround a command that can write to these folders.

        No process loads settings from a file that the command creates.
        """
        reached = {path for path in self._rule_files() if any(map(path.is_relative_to, folders))}
        return _marked_absent([path for path in reached if not path.exists()])

    def as_variables(self) -> dict[str, Any]:
        """Return the settings that are set, by their variables' names, with secrets in the
        clear."""
        return {
            _variable((name,)): value.get_secret_value() if isinstance(value, SecretStr) else value
            for name, value in self
            if value is not None
        }

    @property
    def project_file(self) -> Path:
        return self.config or Path(PROJECT_FILE).resolve()

    def private_home(self) -> Path:
        """Return the home folder. It is created if necessary, and closed to other users."""
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            problem = f"can't make the folder {self.home}: {error.strerror}"
            raise InvalidInput(f"CHORDAL_HOME: {problem}.") from None
        if self.home.stat().st_uid == os.getuid():
            self.home.chmod(0o700)
        return self.home

    @property
    def archive_url(self) -> str:
        return self.database_url or f"sqlite:///{self.private_home() / 'archive.db'}"


def variable(name: str) -> str | None:
    """A variable that the project file names, from the same places as the settings."""
    return os.environ.get(name) or variables().get(name)


def variables() -> dict[str, str]:
    files = [dotenv_values(file, encoding="utf-8-sig") for file in ENV_FILES]
    sources: list[Mapping[str, str | None]] = [*files, _withheld, os.environ]
    return {name: value for source in sources for name, value in source.items() if value}


def export(name: str) -> None:
    """Put a variable from `.env` where the user's code looks for it."""
    if value := variable(name):
        os.environ[name] = value


def withhold(name: str) -> None:
    """Hide a variable from libraries. The project file can still name it."""
    if name in os.environ:
        _withheld[name] = os.environ.pop(name)


def _check(file: Path) -> None:
    """Refuse a line of a `.env` file that is broken, or that misspells a setting.

    Ignoring the line would leave the default, such as a wider workspace.
    """
    if not file.is_file():
        return
    names = [_variable((name,)) for name in Settings.model_fields]
    with file.open(encoding="utf-8-sig") as stream:
        for entry in parse_stream(stream):
            text, name = entry.original.string.lstrip(), (entry.key or "").upper()
            # Other programs share the file, so only the lines that are meant for us are judged.
            if not re.match(r"(\w+ +)?(CHORDAL|OPENAI|ANTHROPIC)_", text, re.IGNORECASE):
                continue
            line = entry.original.line + entry.original.string.removesuffix(text).count("\n")
            if entry.error:
                raise InvalidInput(f"{file}, line {line}: expected NAME=value, with quotes closed.")
            if name not in names and name.startswith("CHORDAL_"):
                for meant in get_close_matches(name, names, n=1, cutoff=0.9):
                    raise InvalidInput(f"{file}, line {line}: {unknown('setting', name, [meant])}")


def _variable(location: Location) -> str:
    name = str(location[0]).upper() if location else ""
    return name if name.startswith(("OPENAI_", "ANTHROPIC_")) else f"CHORDAL_{name}"

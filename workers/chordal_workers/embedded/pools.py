"""A command's side of the embedded pools: what it tells them, and whether it can use them.

Edited files are read again. Other settings are refused, since the pools serve someone else too.
What the command leaves unset, it takes from the pools.

A command imports this before it starts the pools, so it must not import Celery or the engine.
"""

import os
import re
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from pydantic import SecretStr

from chordal.config.settings import ENV_FILES, Settings, variable
from chordal.core.errors import Conflict
from chordal_workers.embedded.membership import Membership, Report

_FREE = {"CHORDAL_MODEL", "CHORDAL_API_TOKENS", "CHORDAL_HOME", "CHORDAL_CONFIG"}
"""The variables that may differ between a command and the running pools.

A task carries its submitter's model, no worker checks tokens, and paths are compared in full.
"""
_FREE |= {"PATH", "PWD", "TERM", "COLUMNS"}  # Shells differ anyway.
_VARIABLE = re.compile(rb"\b[A-Z][A-Z0-9_]{2,}\b")


def orders(settings: Settings) -> Report:
    """Return what a new keeper of the pools is told."""
    return {"settings": _values(settings), "facts": {"digests": _digests(settings)}}


def settle(settings: Settings, pools: Membership) -> None:
    """Wait until the pools are ready. Raises `Conflict` if their settings differ from these."""
    from chordal.config.project import Project  # Not before the pools have been set going.

    Project.load(settings)  # So that a broken file is refused at once, and replaces no pools.
    if pools.started:
        pools.wait()
        return
    report = pools.look()
    _compare(_digests(settings), report.get("digests", {}))
    if "error" in report or any(_stamps(read["files"]) != read["files"] for read in _read(report)):
        pools.renew()
    for read in _read(pools.wait()):
        named = {name: _digest(variable(name)) for name in read["variables"]}
        _compare(named, read["variables"])


def renew(settings: Settings) -> str | None:
    """Replace the embedded pools' workers. Returns the error if the new ones can't start."""
    with Membership(settings.home, "pools") as pools:
        pools.enter(orders(settings))
        pools.look()
        pools.renew()
        return pools.look().get("error")


def reading(settings: Settings, modules: Iterable[str] = ()) -> Report:
    """What a pool reports of the project's files, and of the variables that they seem to name."""
    sources = [settings.project_file, *map(Path, modules)]
    texts = [file.read_bytes() for file in sources if file.is_file()]
    names = {name.decode() for text in texts for name in _VARIABLE.findall(text)}
    return {
        "files": _stamps(str(file.resolve()) for file in [*sources, *map(Path, ENV_FILES)]),
        "variables": {name: _digest(variable(name)) for name in names - _FREE},
    }


def _read(report: Report) -> list[Report]:
    return [each["read"] for each in report.get("services", {}).values() if "read" in each]


def _compare(mine: dict[str, str | None], theirs: dict[str, str | None]) -> None:
    if other := sorted(
        name for name, digest in mine.items() if digest not in (None, theirs.get(name))
    ):
        raise Conflict(
            f"This project's workers are running with another {' and '.join(other)}. Stop the "
            "commands that use them (such as `chordal up`), or give this one the same "
            "settings, or a CHORDAL_HOME of its own."
        )


def _stamps(files: Iterable[str]) -> dict[str, int | None]:
    return {
        file: path.stat().st_ctime_ns if (path := Path(file)).exists() else None for file in files
    }


def _values(settings: Settings) -> Report:
    plain = settings.model_dump(mode="json", exclude_none=True)
    return plain | {
        name: value.get_secret_value() for name, value in settings if isinstance(value, SecretStr)
    }


def _digests(settings: Settings) -> dict[str, str | None]:
    values: Report = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("CHORDAL_", "OPENAI_"))
    }
    values |= settings.as_variables()
    values["project file"] = settings.project_file
    values["CHORDAL_DATABASE_URL"] = settings.archive_url  # Even unset: this command reads it too.
    return {name: _digest(value) for name, value in values.items() if name not in _FREE}


def _digest(value: object) -> str | None:
    return sha256(os.fsencode(str(value))).hexdigest() if value else None

"""What happens when a command meets pools that were started with other settings or files.

Edited files are read again. Other settings are refused, since the pools serve someone else too.
"""

import os
import re
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from pydantic import SecretStr

from chordal.core.errors import Conflict
from chordal.settings import ENV_FILES, Settings, variable
from chordal_workers.embedded.membership import Membership, Report

FREE = ("CHORDAL_MODEL", "CHORDAL_HOME", "CHORDAL_CONFIG")
"""A task carries its submitter's model. The other two are compared as the paths they lead to."""


def orders(settings: Settings) -> Report:
    """What a new keeper of the pools is told."""
    return {"settings": _values(settings), "facts": {"digests": _digests(settings)}}


def settle(settings: Settings, pools: Membership) -> None:
    """Returns once the pools are ready and would do what this command's own would."""
    from chordal.project import Project  # Not before the pools have been set going.

    Project.load(settings)  # So that a broken file is refused at once, and replaces no pools.
    if not pools.started:
        report = pools.look()
        theirs = report.get("digests", {})
        if other := [name for name, mine in _digests(settings).items() if theirs.get(name) != mine]:
            raise Conflict(
                f"This project's workers are running with another {' and '.join(other)}. Stop the "
                "commands that use them (such as `chordal up`), or give this one the same "
                "settings, or a CHORDAL_HOME of its own."
            )
        if "error" in report or stamps(report["files"]) != report["files"]:
            pools.renew()
    pools.wait()


def rule_files(settings: Settings) -> list[str]:
    return [str(Path(file).resolve()) for file in (settings.project_file, *ENV_FILES)]


def stamps(files: Iterable[str]) -> dict[str, int | None]:
    return {
        file: path.stat().st_ctime_ns if (path := Path(file)).exists() else None for file in files
    }


def _values(settings: Settings) -> Report:
    plain = settings.model_dump(mode="json", exclude_none=True)
    return plain | {
        name: value.get_secret_value() for name, value in settings if isinstance(value, SecretStr)
    }


def _digests(settings: Settings) -> dict[str, str]:
    """Of what this command has set. What it leaves unset, it takes from the pools."""
    file = settings.project_file
    named = re.findall(rb"\b[A-Z][A-Z0-9_]{2,}\b", file.read_bytes()) if file.is_file() else []
    names = {*map(bytes.decode, named), *filter(re.compile("CHORDAL_|OPENAI_").match, os.environ)}
    values: Report = {name: variable(name) for name in sorted(names)} | {"project file": file}
    for name, value in _values(settings).items():
        values[name.upper() if name.startswith("openai_") else f"CHORDAL_{name.upper()}"] = value
    return {
        name: sha256(os.fsencode(str(value))).hexdigest()
        for name, value in values.items()
        if value and name not in FREE
    }

"""The state of repositories, all read at once."""

import json
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from chordal import Call, CallError, Record
from chordal_capabilities.fleet import manifests
from chordal_capabilities.fleet.registry import Entry
from chordal_capabilities.git import Repository
from chordal_capabilities.sandbox import Sandbox

IDLE_DAYS = 30
MAX_BYTES = 50_000_000
BATCH = 200
"""Each repository is a mount or two, and bubblewrap slows with the square of their number."""
_PROBE = Path(__file__).with_name("probe.py")


class Tip(Record):
    commit: str
    time: int
    upstream: str | None
    ahead: int
    behind: int
    unpushed: int
    checkout: str | None
    """The folder in which the branch is checked out."""


class Status(Record):
    name: str
    path: str
    error: str | None = None
    branch: str | None = None
    dirty: bool = False
    changed: int = 0
    ahead: int = 0
    behind: int = 0
    last_commit: dict[str, str] | None = None
    tags: tuple[str, ...] = ()
    """Newest first."""
    branches: dict[str, Tip] = {}
    idle: tuple[str, ...] = ()
    test: str | None = None
    main: str = "main"
    work: str = "main"
    """The branch that changes go to between releases."""
    url: str | None = Field(None, exclude=True, repr=False)
    """Of its remote. It may hold a password."""

    def tip(self, branch: str) -> str:
        if branch not in self.branches:
            known = ", ".join([*self.branches][:20]) or "none"
            raise CallError(f"{self.name} has no branch {branch!r}. It has: {known}.")
        return self.branches[branch].commit

    def remote(self) -> str:
        """For people to read."""
        if not self.url:
            raise CallError(f"{self.name} has no remote to push to. Add one, or set its `remote`.")
        return re.sub(r"(?<=://)[^/]*@", "", self.url)

    def summary(self) -> dict[str, Any]:
        """Short enough to show a model a whole fleet."""
        facts = self.model_dump(mode="json", exclude_none=True)
        return facts | {"branches": [*self.branches][:50], "tags": self.tags[:5]}


def survey(sandbox: Sandbox, repos: Mapping[str, tuple[Path, Entry]], call: Call) -> list[Status]:
    """A repository that can't be read has an `error`, and doesn't stop the others."""
    found: dict[str, dict[str, Any]] = {}
    folders = {}
    for name, (path, _) in repos.items():
        try:
            if not (path / ".git").exists():
                problem = "is not a Git repository's top folder" if path.exists() else "is missing"
                raise CallError(f"{path} {problem}.")
            data = Repository(sandbox, path, call).data
            folders[name] = [path, *(each for each in data if path not in each.parents)]
        except (CallError, OSError) as error:
            found[name] = {"error": str(error)}
    names = [*folders]
    for batch in (names[at : at + BATCH] for at in range(0, len(names), BATCH)):
        finished = sandbox.run(
            [sys.executable, "-I", "-S", "-c", _PROBE.read_text()],
            call,
            input=json.dumps([[str(repos[n][0]), repos[n][1].remote] for n in batch]).encode(),
            environment={"GIT_OPTIONAL_LOCKS": "0", "GIT_ALLOW_PROTOCOL": "none"},
            read=sorted({folder for name in batch for folder in folders[name]}),
            workspace=False,
            survey=False,  # Git would take a hidden file, such as .env.example, for a changed one.
            errors_apart=True,
            output_bytes=MAX_BYTES,
        )
        if not finished.ok or finished.cut:
            reason = finished.stopped or finished.errors[-500:] or "they have too many refs"
            raise CallError(f"The repositories can't be read: {reason}")
        found.update(zip(batch, json.loads(finished.output), strict=True))
    return [_status(name, *repos[name], found[name]) for name in repos]


def _status(name: str, path: Path, entry: Entry, facts: dict[str, Any]) -> Status:
    status = Status(name=name, path=str(path), **facts)
    if status.error:
        return status
    tips = status.branches
    main = entry.main or next((b for b in ("main", "master", "trunk") if b in tips), "main")
    since = time.time() - IDLE_DAYS * 86400
    here = tips.get(status.branch or "")
    return status.replace(
        dirty=bool(status.changed),
        ahead=here.ahead if here else 0,
        behind=here.behind if here else 0,
        idle=tuple(b for b in tips if tips[b].time < since and b not in (main, entry.develop)),
        test=entry.test or manifests.test_command(path),
        main=main,
        work=main if entry.branch_model == "trunk" else entry.develop,
    )

"""Git, run in the sandbox, since a repository's config can make it run anything."""

import os
import subprocess
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from chordal import Call, CallError
from chordal_capabilities.sandbox import Sandbox

MAX_LISTING = 20_000_000
_CONFIG = {
    "core.hooksPath": "/dev/null",
    "core.fsmonitor": "false",
    "core.quotePath": "false",
    "color.ui": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "safe.directory": "*",
    "submodule.recurse": "false",
}
_NOBODY = {"user.name": "Chordal", "user.email": "chordal@localhost"}


class Repository:
    """Its methods raise `CallError`, in Git's words where Git failed."""

    def __init__(self, sandbox: Sandbox, top: Path, call: Call) -> None:
        self.top = top
        self._sandbox = sandbox
        self._call = call
        self.data = _data_folders(top, sandbox.root)
        """Git's own folders. The first holds the objects and the branches."""

    def read(self, *words: str, limit: int | None = None) -> str:
        """Run Git where it can change nothing."""
        return self._run(words, [], (), "", limit)

    def change(self, *words: str, unlocked: Collection[Path] = (), input: str = "") -> str:
        """Run Git where it can change its data, though not its config, and the working tree."""
        return self._run(words, [self.top], [*self.data, *unlocked], input, None)

    def names(self, verb: str, *words: str) -> list[str]:
        """The whole of a list that Git can separate by NULs."""
        return self.read(verb, "-z", *words, limit=MAX_LISTING).split("\0")[:-1]

    def commit_of(self, revision: str) -> str:
        """Resolve a revision to a commit's id, so that an option or a file can't pass for one."""
        if not revision.startswith("-"):
            found = self.read("rev-parse", "--revs-only", f"{revision}^{{commit}}").strip()
            if found.isalnum():
                return found
        raise CallError(f"{revision!r} is not a branch, tag or commit.")

    def identity(self) -> list[str]:
        """Options that name the author, where the repository itself doesn't."""
        own = {line.partition("\n")[0] for line in self.names("config", "--list")}
        wanted = author(self._global_config)
        missing = {key: value for key, value in wanted.items() if key not in own}
        return [word for key, value in missing.items() for word in ("-c", f"{key}={value}")]

    @cached_property
    def _global_config(self) -> dict[str, str]:
        return global_config()

    def _run(
        self,
        words: Collection[str],
        write: list[Path],
        unlocked: Collection[Path],
        input: str,
        limit: int | None,
    ) -> str:
        outside = [self.top, *self.data]
        outside = [path for path in outside if not path.is_relative_to(self._sandbox.root)]
        excludes = self._global_config.get("core.excludesfile") or "~/.config/git/ignore"
        ignored = Path(excludes).expanduser()
        config = _CONFIG | {"core.excludesFile": str(ignored)} if ignored.is_file() else _CONFIG
        options = [word for key, value in config.items() for word in ("-c", f"{key}={value}")]
        finished = self._sandbox.run(
            ["git", *options, *words],
            self._call,
            folder=self.top,
            input=input.encode(),
            environment={"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"},
            read=[*([] if write else outside), *([ignored] if ignored.is_file() else [])],
            write=write and {*write, *(p for p in self.data if self.top not in p.parents)},
            unlocked=unlocked,
            errors_apart=not write,
            output_bytes=limit or self._sandbox.settings.output_bytes,
        )
        if not finished.ok:
            raise CallError(finished.result().content)
        if limit and finished.cut:
            raise CallError(f"Git listed more than {limit:,} bytes. Give a narrower path.")
        return finished.output


def _data_folders(top: Path, workspace: Path) -> list[Path]:
    """`.git`, or for a submodule or linked worktree the folders that it points to."""
    pointer = top / ".git"
    if pointer.is_dir() and not pointer.is_symlink():
        return [pointer]
    with suppress(OSError, ValueError):
        to = pointer.readlink() if pointer.is_symlink() else pointer.read_text()[len("gitdir:") :]
        own = (top / str(to).strip()).resolve()
        if own.is_relative_to(workspace) and not (own / "commondir").exists():
            return [own]
        # Anyone can write a pointer, so the other end must point back.
        if (own / (own / "gitdir").read_text().strip()).resolve() == pointer:
            return [own.parent.parent, own]
    raise CallError(f"{pointer} leads to Git data that is missing or outside the workspace.")


def author(config: dict[str, str]) -> dict[str, str]:
    """Return the config's `user.name` and `user.email`, or else ours."""
    return {key: config.get(key) or value for key, value in _NOBODY.items()}


def global_config() -> dict[str, str]:
    """Read the user's global Git config, which the sandbox doesn't show. Keys are in lower case."""
    command = ["git", "config", "--global", "--includes", "--list", "-z"]
    try:
        listing = subprocess.run(command, cwd="/", capture_output=True).stdout
    except FileNotFoundError:
        raise CallError("Git is not installed where the capability worker runs.") from None
    return dict(entry.partition("\n")[::2] for entry in os.fsdecode(listing).split("\0")[:-1])

"""What an agent can do with a repository. Hidden files are left out of all of it."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from chordal import Call, CallError
from chordal_capabilities.git.repository import MAX_LISTING, Repository
from chordal_capabilities.sandbox import Sandbox
from chordal_capabilities.workspace.names import quoted
from chordal_capabilities.workspace.rules import PRIVATE_KEY

MAX_LINES = 1000
MAX_CHARS = 100_000
_DIFF = ("--no-renames", "--no-ext-diff", "--no-textconv", "--submodule=short")
_FROM_INPUT = ("--pathspec-from-file=-", "--pathspec-file-nul")


class Git:
    def __init__(self, sandbox: Sandbox, call: Call, path: str) -> None:
        """Open the repository that holds a path."""
        workspace = sandbox.workspace
        self._workspace, self._sandbox, self._call = workspace, sandbox, call
        self._path = workspace.resolve(path)
        way = [p for p in (self._path, *self._path.parents) if p.is_relative_to(workspace.root)]
        with sandbox.settled(call):
            if not (top := next((each for each in way if os.path.lexists(each / ".git")), None)):
                raise CallError(f"{path} is in no Git repository that lies within the workspace.")
            self._repository = Repository(sandbox, top, call)
        self._top = top

    def status(self) -> str:
        branch, changes = self._changes([self._path])
        lines = [f"{code} {quoted(name)}" for name, code in changes.items()]
        if len(lines) > MAX_LINES:
            lines[MAX_LINES:] = [f"[{len(lines) - MAX_LINES:,} more. Give a narrower path.]"]
        return "\n".join([branch, *(lines or ["[Nothing has changed.]"])])

    def diff(self, staged: bool, base: str | None, target: str | None) -> str:
        if target and (staged or not base):
            raise CallError("Give `target` together with `base`, and without `staged`.")
        sides = [self._repository.commit_of(side) for side in (base, target) if side]
        words = [*_DIFF, *(["--cached"] if staged else []), *sides, "--", self._spec(self._path)]
        names = self._repository.names("diff", "--raw", *words)[1::2]
        words += [f":(exclude,literal){name}" for name in set(names) - {*self._visible(names)}]
        patch = self._repository.read("diff", *words, limit=MAX_LISTING)
        files = re.split(r"^(?=diff --)", patch, flags=re.MULTILINE)
        # A key that has been deleted can't be known by looking at the workspace.
        text = "".join(file for file in files if not _shows_key(file))
        if len(text) > MAX_CHARS:
            return f"{text[:MAX_CHARS]}\n[The diff goes on. Give a narrower path.]"
        return text or "[No differences.]"

    def log(self, revision: str, count: int) -> str:
        start, dots, end = revision.rpartition("..")
        span = [self._repository.commit_of(end or "HEAD")]
        span += [f"^{self._repository.commit_of(start or 'HEAD')}"] if dots else []
        form = ("--format=%h %as %an%d %s", "--no-show-signature", f"--max-count={count}")
        only = [self._spec(self._path)] if self._path != self._top else []
        return self._repository.read("log", *form, *span, "--", *only) or "[No commits.]"

    def pending(self, paths: Sequence[str]) -> dict[str, str]:
        """What a commit of these paths would hold, with each file's status code."""
        _, changes = self._changes([*map(self._workspace.resolve, paths)] or [self._path])
        # A name with a slash at its end is another repository.
        changes = {name: code for name, code in changes.items() if not name.endswith("/")}
        if not changes:
            raise CallError("There is nothing to commit.")
        return changes

    def commit(self, message: str, paths: Sequence[str]) -> str:
        changes, change = self.pending(paths), self._repository.change
        if new := [name for name, code in changes.items() if code == "??"]:
            change("add", "--intent-to-add", *_FROM_INPUT, input=_literally(new))
        # Only these, so that what else the user has staged stays staged.
        words = ("commit", "--only", f"--message={message}", *_FROM_INPUT)
        try:
            return change(*self._repository.identity(), *words, input=_literally(changes))
        except CallError:
            if new:
                change("rm", "--cached", "--quiet", "--force", *_FROM_INPUT, input=_literally(new))
            raise

    def at_stake(self, revision: str) -> list[Path]:
        """The protected files that a checkout would change."""
        sides = [self._repository.commit_of(side) for side in ("HEAD", revision)]
        names = self._repository.names("diff", "--name-only", *_DIFF, *sides, "--")
        if hidden := set(names) - {*self._visible(names)}:
            raise CallError(f"The checkout would change {min(hidden)}, which is hidden.")
        return self._sandbox.guard.locked([self._top / name for name in names])

    def checkout(self, revision: str, new_branch: str | None) -> str:
        if (protected := self.at_stake(revision)) and not self._call.approved_by:
            raise CallError(f"Nothing was changed: {self.objection(protected)}, unapproved.")
        # Recording an upstream would write to the config.
        branch = ["--no-track", "-b", new_branch] if new_branch else []
        words = ["-c", "advice.detachedHead=false", "checkout", "--no-overwrite-ignore", *branch]
        text = self._repository.change(*words, revision, "--", unlocked=protected)
        return "\n".join(line for line in text.splitlines() if line[1:2] != "\t")

    def objection(self, protected: list[Path]) -> str:
        names = ", ".join(map(self._workspace.name, protected[:10]))
        return f"the checkout would change protected files ({names})"

    def _changes(self, paths: list[Path]) -> tuple[str, dict[str, str]]:
        options = ("--porcelain", "--branch", "--no-renames", "--untracked-files=all")
        branch, *entries = self._repository.names("status", *options, "--", *map(self._spec, paths))
        codes = {entry[3:]: entry[:2] for entry in reversed(entries)}
        return branch, {name: codes[name] for name in self._visible(sorted(codes))}

    def _visible(self, names: Iterable[str]) -> list[str]:
        paths = {self._top / name: name for name in names}
        return [paths[path] for path in self._workspace.visible(paths)]

    def _spec(self, path: Path) -> str:
        if not path.is_relative_to(self._top):
            raise CallError(f"{self._workspace.name(path)} is not in this repository.")
        return f":(literal){path.relative_to(self._top)}"


def _literally(names: Iterable[str]) -> str:
    return "".join(f":(literal){name}\0" for name in names)


def _shows_key(patch: str) -> bool:
    return bool(PRIVATE_KEY.search(re.sub(r"\n[-+ ]", "\n", patch).encode()))

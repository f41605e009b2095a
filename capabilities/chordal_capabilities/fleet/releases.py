"""Releasing and pushing. Every commit is made and tested before any branch moves.

A push runs from an empty repository that borrows the real one's objects. So the real one's hooks
and config have no say, beyond giving the remote's address.

The steps hand their commits on through the task's journal, which no model can write to.
"""

import os
import re
import subprocess
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

from chordal import CallError, Interrupted
from chordal_capabilities.fleet import branches
from chordal_capabilities.fleet.branches import Move, land, run_tests
from chordal_capabilities.fleet.repositories import Fleet, Status

_NETWORK = re.compile(r"(https?|ssh)://\w|\w[\w.@-]*:(?!:|//)")


def push(fleet: Fleet, state: Status, refs: Mapping[str, str]) -> str:
    """Push all of the refs or none, never by force. `refs` has the object for each full name."""
    shown, url, git = state.remote(), state.url or "", fleet.git(state.name)
    with TemporaryDirectory(prefix="chordal-push-") as folder:
        empty = Path(folder)
        _lay_out(empty, git.data[0], sha256=64 in map(len, refs.values()))
        command = ["git", "-c", "core.hooksPath=/dev/null", f"--git-dir={empty}", "push"]
        command += ["--atomic", "--quiet", "--no-follow-tags", "--"]
        specs = [f"{id}:{ref}" for ref, id in refs.items()]
        if _NETWORK.match(url):
            problem = _over_network([*command, url, *specs], fleet.sandbox.settings.seconds)
        else:
            bare = _bare(state)
            # Pushing there runs that repository's hooks, so it happens in the sandbox.
            finished = fleet.sandbox.run(
                [*command, str(bare), *specs],
                fleet.call,
                read=[empty, git.data[0]],
                write=[bare],
                unlocked=[bare],
                workspace=False,
            )
            problem = None if finished.ok else finished.result().content
    if problem:
        raise CallError(f"The push of {state.name} failed: {problem.replace(url, shown)}")
    tracking = f"refs/remotes/{fleet.registry[state.name].remote}/"
    heads = {ref: id for ref, id in refs.items() if ref.startswith("refs/heads/")}
    lines = [f"update {ref.replace('refs/heads/', tracking, 1)} {heads[ref]}\n" for ref in heads]
    git.change(*git.identity(), "update-ref", "--stdin", input="".join(lines))
    return f"{state.name}: pushed {', '.join(ref.split('/', 2)[2] for ref in refs)} to {shown}"


def _lay_out(empty: Path, data: Path, sha256: bool) -> None:
    (empty / "refs").mkdir()
    (empty / "objects" / "info").mkdir(parents=True)
    (empty / "objects" / "info" / "alternates").write_text(f"{data / 'objects'}\n")
    (empty / "HEAD").write_text("ref: refs/heads/main\n")
    config = "[core]\nbare = true\nrepositoryFormatVersion = 1\n"
    if sha256:
        config += "[extensions]\nobjectFormat = sha256\n"
    (empty / "config").write_text(config)
    if (data / "shallow").is_file():
        (empty / "shallow").write_bytes((data / "shallow").read_bytes())


def _bare(state: Status) -> Path:
    url = state.url or ""
    path = (Path(state.path) / (unquote(url[7:]) if url[:7] == "file://" else url)).resolve()
    if path.name == ".git" or not ((path / "HEAD").is_file() and (path / "objects").is_dir()):
        raise CallError(
            f"{state.name} can't be pushed to {state.remote()}. A remote must be a bare "
            f"repository on this machine, or an HTTP, HTTPS or SSH address."
        )
    return path


def _over_network(command: list[str], seconds: float) -> str | None:
    """Push outside the sandbox, with the user's Git config and keys. Return the error, if any."""
    environment = os.environ | {"GIT_ALLOW_PROTOCOL": "http:https:ssh", "GIT_TERMINAL_PROMPT": "0"}
    try:
        done = subprocess.run(
            command,
            cwd="/",
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
            start_new_session=True,  # With no terminal, SSH fails where it would ask.
        )
    except subprocess.TimeoutExpired:
        raise Interrupted(f"The remote gave no answer in {seconds:g} s.") from None
    return (
        (done.stderr.decode(errors="replace").strip() or "Git failed.") if done.returncode else None
    )


class Release:
    def __init__(self, fleet: Fleet, name: str, version: str) -> None:
        self._fleet, self.name, self.version = fleet, name, version.removeprefix("v")
        self._entry = fleet.registry[name]
        self.tag = f"v{self.version}"
        self.dependents = fleet.registry.affected(name)
        self._key = f"fleet release {name} {self.version}"

    @cached_property
    def states(self) -> dict[str, Status]:
        return self._fleet.states([self.name, *self.dependents])

    @property
    def source(self) -> str:
        """The branch whose work is released."""
        own = self.states[self.name]
        named = [f"{kind}/{v}" for kind in ("release", "hotfix") for v in (self.version, self.tag)]
        gitflow = self._entry.branch_model == "gitflow"
        return next((branch for branch in named if gitflow and branch in own.branches), own.work)

    def targets(self) -> list[tuple[str, str]]:
        """The repositories and branches that may move, the tagged one first."""
        own = self.states[self.name]
        back = [(self.name, own.work)] if self._entry.branch_model == "gitflow" else []
        return [(self.name, own.main), *back, *((n, self.states[n].work) for n in self.dependents)]

    def check(self, pushing: bool = False) -> None:
        """Raises `CallError` for what can be seen to stand in the way."""
        if self.tag in self.states[self.name].tags:
            raise CallError(f"{self.name} already has the tag {self.tag}.")
        for name, branch in [(self.name, self.source), *self.targets()]:
            self.states[name].tip(branch)
            if pushing and (tip := self.states[name].branches[branch]).behind:
                raise CallError(f"{branch} of {name} is behind {tip.upstream}. Pull it first.")
        if pushing:
            self.states[self.name].remote()

    def try_own(self) -> str:
        self.check()
        name, own, git = self.name, self.states[self.name], self._fleet.git(self.name)
        old, message = own.tip(own.main), f"Merge {self.source} into {own.main} for {self.tag}"
        new = branches.merged(git, old, own.tip(self.source), message, forward=False)
        said = run_tests(self._fleet, name, {name: new})
        moves = [Move(name=name, branch=own.main, old=old, new=new)]
        if self._entry.branch_model == "gitflow":
            old = own.tip(own.work)
            back = branches.merged(git, old, new, f"Merge {self.tag} into {own.work}")
            if back not in (old, new):
                run_tests(self._fleet, name, {name: back})
            moves.append(Move(name=name, branch=own.work, old=old, new=back))
        # Where the dependents stood at approval, not when their turn comes.
        bases = {n: self.states[n].tip(self.states[n].work) for n in self.dependents}
        self._fleet.call.keep(f"{self._key} :bases", bases)
        self._fleet.call.keep(f"{self._key} {name}", [move.plain() for move in moves])
        return f"{name}: {self.tag} is ready at {new[:8]}, and {said}."

    def try_dependent(self, name: str) -> str:
        if name not in self.dependents:
            raise CallError(f"{name} doesn't depend on {self.name}.")
        released = {self.name, *self.dependents}
        tried = self._tried([n for n in self._fleet.registry.upstream(name) if n in released])
        old = self._fleet.call.kept[f"{self._key} :bases"][name]
        package = self._entry.package or self.name
        new = branches.repinned(self._fleet.git(name), old, package, self.version)
        beside = {each: moves[0].new for each, moves in tried.items()}
        said = run_tests(self._fleet, name, beside | {name: new})
        move = Move(name=name, branch=self._fleet.state(name).work, old=old, new=new)
        self._fleet.call.keep(f"{self._key} {name}", [move.plain()])
        pin = f"its pin of {package} can move" if new != old else f"no pin of {package} to move"
        return f"{name}: {pin}, and with {self.name} {self.tag} {said}."

    def finish(self) -> str:
        moves = [m for each in self._tried([self.name, *self.dependents]).values() for m in each]
        land(self._fleet, moves, self.tag)
        self._fleet.call.keep(f"{self._key} :finished", True)
        return f"Released {self.name} {self.tag} locally. {'; '.join(map(str, moves))}."

    def push(self) -> str:
        if not self._fleet.call.kept.get(f"{self._key} :finished"):
            raise CallError("This task has not made that release. Use fleet_release.")
        done = []
        for name, moves in self._tried([self.name, *self.dependents]).items():
            own, state = name == self.name, self.states[name]
            refs = {f"refs/heads/{m.branch}": m.new for m in moves if own or m.new != m.old}
            if own:
                tag = f"refs/tags/{self.tag}"
                refs[tag] = self._fleet.git(name).read("rev-parse", "--verify", tag).strip()
            try:
                if refs:
                    done.append(
                        push(self._fleet, state, refs) if state.url else f"{name}: no remote"
                    )
            except CallError as error:
                sofar = "; ".join(done) or "Nothing was pushed"
                error.args = (f"{self.name} {self.tag} is released locally. {sofar}. {error}",)
                raise
        return f"{'; '.join(done)}."

    def _tried(self, names: list[str]) -> Mapping[str, list[Move]]:
        kept = self._fleet.call.kept
        if missing := [name for name in names if f"{self._key} {name}" not in kept]:
            raise CallError(f"This task has not tested {missing[0]} for it. Use fleet_release.")
        return {name: [*map(Move.load, kept[f"{self._key} {name}"])] for name in names}

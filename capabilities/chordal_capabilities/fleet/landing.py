"""Moving branches to commits that were made and tested before: all of them, or none."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path, PurePath
from threading import Event, Lock

from chordal import CallError, Record
from chordal_capabilities.fleet.fleet import Fleet
from chordal_capabilities.fleet.status import Status
from chordal_capabilities.workspace import Workspace

_UNDER_WAY = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")
_alone = Lock()


class Move(Record):
    name: str
    branch: str
    old: str
    new: str

    def __str__(self) -> str:
        change = "stays at" if self.old == self.new else f"moved from {self.old[:8]} to"
        return f"{self.name}: {self.branch} {change} {self.new[:8]}"


def land(fleet: Fleet, moves: Sequence[Move], tag: str | None = None) -> None:
    """The tag goes on the first move's commit, last of all."""
    # Cancelling the task must not stop Git halfway, nor stop the way back.
    fleet = Fleet(fleet.setup, fleet.registry, replace(fleet.call, stopped=Event()))
    with _alone, ExitStack() as back:
        states = fleet.states(move.name for move in moves)
        for move in moves:
            _check(fleet, states[move.name], move)
        for move in moves:
            if move.old != move.new:
                here = states[move.name].branch == move.branch
                _move(fleet, move, here)
                back.callback(_move, fleet, move.replace(old=move.new, new=move.old), here)
        if tag:
            git = fleet.git(moves[0].name)
            words = ("tag", "--no-sign", "--annotate", "-m", f"Release {tag}", tag, moves[0].new)
            git.change(*git.identity(), *words)
        back.pop_all()


def _move(fleet: Fleet, move: Move, checked_out: bool) -> None:
    git, ref = fleet.git(move.name), f"refs/heads/{move.branch}"
    with ExitStack() as back:
        git.change(*git.identity(), "update-ref", "-m", "chordal fleet", ref, move.new, move.old)
        back.callback(git.change, *git.identity(), "update-ref", ref, move.old, move.new)
        if checked_out:
            with suppress(CallError):  # It fails for uncommitted changes, which may stay.
                git.change("update-index", "-q", "--refresh")
            git.change("read-tree", "-m", "-u", move.old, move.new)
        back.pop_all()


def require_calm(fleet: Fleet, name: str) -> None:
    """During a rebase, Git no longer says which branch is in use."""
    data = fleet.git(name).data[0]
    for folder in (data, *data.glob("worktrees/*")):
        if any((folder / mark).exists() for mark in _UNDER_WAY):
            raise CallError(f"{name} is in the middle of a merge or rebase. Finish it first.")


def _check(fleet: Fleet, state: Status, move: Move) -> None:
    what = f"Nothing was changed: {move.branch} of {move.name}"
    if state.tip(move.branch) != move.old:
        raise CallError(f"{what} has moved since it was tested. Try again.")
    if move.old == move.new:
        return
    require_calm(fleet, move.name)
    if state.branch != move.branch:
        if checkout := state.branches[move.branch].checkout:
            raise CallError(f"{what} is checked out in {checkout}. Switch to another branch there.")
        return
    git = fleet.git(move.name)
    files = git.names("diff-tree", "-r", "--name-only", move.old, move.new)
    if barred := _barred(fleet, [git.top / file for file in files]):
        raise CallError(
            f"{what} is checked out, and {barred[0]} would change, which is hidden or protected. "
            f"Switch to another branch there, and try again."
        )
    # Ignored files too, which Git would overwrite without a word.
    words = ("--porcelain", "--no-renames", "-uall", "--ignored=matching")
    mine = {PurePath(line[3:]) for line in git.names("status", *words)}
    above = {folder for path in mine for folder in path.parents}
    for path in map(PurePath, files):
        within = not mine.isdisjoint(path.parents) and _occupied(git.top, path)
        if path in mine or path in above or within:
            raise CallError(
                f"{what} is checked out, and uncommitted work in {path} is in the way. Commit or "
                f"stash it, and try again."
            )


def _occupied(top: Path, path: PurePath) -> bool:
    """Whether something is there, or where one of its folders would go."""
    ways = [top / folder for folder in path.parents]
    return (top / path).exists() or any(w.is_symlink() or w.is_file() for w in (top / path, *ways))


def _barred(fleet: Fleet, paths: list[Path]) -> list[Path]:
    workspace = Workspace(fleet.setup)
    inside = [path for path in paths if path.is_relative_to(workspace.root)]
    return [*{*inside} - {*workspace.visible(inside)}, *fleet.sandbox.guard.locked(paths)]

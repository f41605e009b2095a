"""Making commits, testing them, and only then moving branches to them."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path, PurePath
from shlex import quote
from threading import Event, Lock

from chordal import CallError, Record
from chordal_capabilities.fleet import repositories
from chordal_capabilities.fleet.repositories import Fleet, Status
from chordal_capabilities.git import Repository


def contains(git: Repository, commit: str, other: str) -> bool:
    return not git.read("rev-list", "-1", other, "--not", commit, "--").strip()


def merged(git: Repository, target: str, source: str, message: str, forward: bool = True) -> str:
    """Merge on no branch, and return the commit. `forward` allows a fast-forward."""
    if contains(git, target, source):
        return target
    if forward and contains(git, source, target):
        return source
    try:
        tree = _id(git.change("merge-tree", "--write-tree", "--name-only", target, source))
    except CallError as error:
        problems = re.findall(r"^CONFLICT.*", str(error), re.M)[:20] or [str(error)]
        raise CallError("\n".join([f"{message} failed. Nothing was changed.", *problems])) from None
    return _commit(git, tree, message, target, source)


def repinned(git: Repository, base: str, package: str, version: str) -> str:
    """A commit in which the manifests ask for this version, or `base` if none has a pin to move."""
    entries = git.names("ls-tree", base)
    changed = [*entries]
    for position, entry in enumerate(entries):
        facts, _, file = entry.partition("\t")
        mode, _, blob = facts.split()
        if mode.startswith("100") and repositories.PINNING.fullmatch(file):
            old = git.read("cat-file", "blob", blob, limit=repositories.MAX_MANIFEST_BYTES)
            if (new := repositories.repinned(file, old, package, version)) != old:
                if "\ufffd" in old + "".join(entries):
                    raise CallError(f"{file}, or the name of a file beside it, is not UTF-8.")
                blob = _id(git.change("hash-object", "-w", "--stdin", input=new))
                changed[position] = f"{mode} blob {blob}\t{file}"
    if changed == entries:
        return base
    tree = _id(git.change("mktree", "-z", input="".join(f"{entry}\0" for entry in changed)))
    return _commit(git, tree, f"Update {package} to {version}", base)


def _commit(git: Repository, tree: str, message: str, *parents: str) -> str:
    words = [word for parent in parents for word in ("-p", parent)]
    return _id(git.change(*git.identity(), "commit-tree", tree, *words, "-m", message))


def _id(output: str) -> str:
    """Pick the object id from Git's output, which may have warnings too."""
    return str(re.findall(r"^[0-9a-f]{40,64}$", output, re.M)[0])


_COPIES = Path("/tmp/chordal-fleet")
# The commit may be on no branch, so the copy borrows all of the repository's objects.
_COPY = """set -e
copy() {
  git -c safe.directory='*' clone --quiet --shared --no-checkout -- "$1" "$2" 2>/dev/null ||
    { echo "Can't copy $1." >&2; exit 1; }
  echo "$1/objects" > "$2/.git/objects/info/alternates"
  git -C "$2" checkout --quiet --detach "$3"
}
"""
SHOWN_CHARS = 3000


class TestsFailed(CallError):
    pass


def run_tests(fleet: Fleet, name: str, commits: Mapping[str, str]) -> str:
    """Run a repository's tests on a copy. Say that they passed or that there are none, or raise.

    What the repository depends on is copied beside it, at the given commit or its main branch.
    """
    states = fleet.states([name, *fleet.registry.upstream(name)])
    if not (command := states[name].test):
        return "it has no tests"
    paths = {each: fleet.registry.paths[each] for each in states}
    common = os.path.commonpath([path.parent for path in paths.values()])
    copies = {each: _COPIES / path.relative_to(common) for each, path in paths.items()}
    script, readable = [_COPY], []
    for each in sorted(states, key=paths.__getitem__):
        data, copy = fleet.git(each).data[0], quote(str(copies[each]))
        commit = commits.get(each) or states[each].tip(states[each].main)
        script.append(f"copy {quote(str(data))} {copy} {commit}")
        readable.append(data)
        if (modules := paths[each] / "node_modules").is_dir() and not modules.is_symlink():
            script.append(f"[ -e {copy}/node_modules ] || ln -s {quote(str(modules))} {copy}")
            readable.append(modules)
    script += [f"cd {quote(str(copies[name]))}", f"exec sh -c {quote(command)}"]
    environment = {_variable(each): str(copy) for each, copy in copies.items()}
    environment["PYTHONPATH"] = ":".join(f"{copy}:{copy}/src" for copy in copies.values())
    finished = fleet.sandbox.run(
        ["sh", "-c", "\n".join(script)],
        fleet.call,
        environment=environment,
        read=readable,
        workspace=False,
        survey=False,
        proxy=fleet.sandbox.proxy,
    )
    if fleet.call.stopped.is_set():
        raise CallError(f"The tests of {name} were cancelled.")
    if not finished.ok:
        output = finished.result().content.rstrip()
        # A failed plan quotes only the beginning of an error, and a test run ends with its verdict.
        verdict = "\n".join(output.splitlines()[-5:])[-350:]
        more = f"\n\nMore of the output:\n{output[-SHOWN_CHARS:]}" if verdict != output else ""
        raise TestsFailed(f"The tests of {name} failed at {commits[name][:8]}:\n{verdict}{more}")
    return "its tests passed"


def _variable(name: str) -> str:
    return "FLEET_" + re.sub(r"[^A-Z0-9]", "_", name.upper())


_UNDER_WAY = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")
_landing = Lock()


class Move(Record):
    name: str
    branch: str
    old: str
    new: str

    def __str__(self) -> str:
        change = "stays at" if self.old == self.new else f"moved from {self.old[:8]} to"
        return f"{self.name}: {self.branch} {change} {self.new[:8]}"


def land(fleet: Fleet, moves: Sequence[Move], tag: str | None = None) -> None:
    """Move all of the branches or none. Then put the tag on the first move's commit."""
    # Cancelling the task must not stop Git halfway, nor stop the way back.
    fleet = Fleet(fleet.setup, fleet.registry, replace(fleet.call, stopped=Event()))
    with _landing, ExitStack() as back:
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


def require_no_merge_or_rebase(fleet: Fleet, name: str) -> None:
    """Raise during a merge or rebase, when Git may not say which branch is in use."""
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
    require_no_merge_or_rebase(fleet, move.name)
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
    workspace = fleet.sandbox.workspace
    inside = [path for path in paths if path.is_relative_to(workspace.root)]
    return [*{*inside} - {*workspace.visible(inside)}, *fleet.sandbox.guard.locked(paths)]


def try_merge(fleet: Fleet, name: str, source: str, target: str) -> str:
    state = fleet.state(name)
    old, message = state.tip(target), f"Merge {source} into {target}"
    new = merged(fleet.git(name), old, state.tip(source), message)
    said = f"{target} already has all of {source}"
    if new != old:
        said = f"{source} merges into {target}, and {run_tests(fleet, name, {name: new})}"
    move = Move(name=name, branch=target, old=old, new=new)
    fleet.call.keep(f"fleet merge {name} {source} {target}", move.plain())
    return f"{name}: {said}."


def finish_merge(fleet: Fleet, name: str, source: str, target: str) -> str:
    if not (kept := fleet.call.kept.get(f"fleet merge {name} {source} {target}")):
        raise CallError("This task has not tested that merge. Use fleet_merge.")
    land(fleet, [move := Move.load(kept)])
    return f"{move}, which has all of {source}."


def spare(fleet: Fleet, state: Status) -> list[str]:
    """The branches that are neither long-lived nor checked out."""
    lasting = (state.main, fleet.registry[state.name].develop)
    return [b for b, tip in state.branches.items() if b not in lasting and not tip.checkout]


def merged_branches(fleet: Fleet, state: Status) -> list[str]:
    """The spare branches whose every commit is on the main or the develop branch."""
    candidates = spare(fleet, state)
    into = [f"--merged={state.tip(b)}" for b in {state.main, state.work} if b in state.branches]
    if not (candidates and into):
        return []
    words = ("for-each-ref", *into, "--format=%(objectname)", "refs/heads")
    found = {*fleet.git(state.name).read(*words, limit=20_000_000).split()}
    return [branch for branch in candidates if state.tip(branch) in found]


def remove_branches(fleet: Fleet, name: str, branches: Sequence[str], archive: bool) -> str:
    """Delete branches in one transaction, which fails if any has moved since it was read."""
    state = fleet.state(name)
    require_no_merge_or_rebase(fleet, name)
    free, merged = {*spare(fleet, state)}, {*merged_branches(fleet, state)}
    lines, told = [], []
    for branch in dict.fromkeys(branches):
        tip = state.tip(branch)
        if branch not in free:
            raise CallError(f"Nothing was removed: {branch} of {name} is long-lived or in use.")
        if branch in merged:
            told.append(f"{branch} (was {tip[:8]})")
        elif archive:
            lines.append(f"create refs/tags/archive/{branch}-{tip[:8]} {tip}\n")
            told.append(f"{branch} (kept as the tag archive/{branch}-{tip[:8]})")
        else:
            raise CallError(f"Nothing was removed: {branch} of {name} has unmerged commits.")
        lines.append(f"delete refs/heads/{branch} {tip}\n")
    fleet.git(name).change("update-ref", "--no-deref", "--stdin", input="".join(lines))
    return f"{name}: removed {', '.join(told)}."

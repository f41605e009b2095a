"""Merging one branch into another, and removing branches whose work is kept elsewhere."""

from collections.abc import Sequence

from chordal import CallError
from chordal_capabilities.fleet import commits
from chordal_capabilities.fleet.fleet import Fleet
from chordal_capabilities.fleet.landing import Move, land, require_calm
from chordal_capabilities.fleet.status import Status
from chordal_capabilities.fleet.testing import run_tests


def try_merge(fleet: Fleet, name: str, source: str, target: str) -> str:
    state = fleet.state(name)
    old, message = state.tip(target), f"Merge {source} into {target}"
    new = commits.merged(fleet.git(name), old, state.tip(source), message)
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
    """In one transaction, which fails if any has moved since it was looked at."""
    state = fleet.state(name)
    require_calm(fleet, name)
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

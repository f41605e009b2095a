"""What going back means for each file. No I/O of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from chordal_capabilities.checkpoints import Changed, Checkpoint
from chordal_capabilities.versions import Version, same
from chordal_capabilities.wording import quoted

CHANGED_SINCE = "someone else has changed it since"
NO_COPY = "no copy of its earlier content was kept"
MAY_BE_ALL = "it may hold all that is left of a file that can't be restored"
MAX_LISTED = 50


@dataclass(frozen=True)
class Move:
    path: str
    now: Version | None
    to: Version | None
    task: str
    """Whose checkpoints have the copy."""


@dataclass
class Reversal:
    moves: list[Move] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    """The paths that don't go all the way back, and why."""
    unknown: list[str] = field(default_factory=list)
    """Changes of which there is no record."""

    @property
    def whole(self) -> bool:
        return not (self.left or self.unknown)

    def report(self, done: bool) -> str:
        restore, remove = ("Restored", "Removed") if done else ("Restore", "Remove")
        lines = [f"{restore if move.to else remove} {_name(move)}" for move in self.moves]
        lacking = "Not undone" if done else "Can't undo"
        left = [f"{lacking}: {quoted(path)}: {why}." for path, why in sorted(self.left.items())]
        unknown = [f"{lacking}: {what}." for what in self.unknown]
        told = [*unknown, *_first(left), *_first(lines)]
        return "\n".join(told) or "Nothing to undo: the files are as they were before."


def standing(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Those that the task has not gone back behind."""
    kept: list[Checkpoint] = []
    for checkpoint in checkpoints:
        ids = [each.id for each in kept] if checkpoint.undoes else []
        if checkpoint.undoes in ids:
            at = ids.index(checkpoint.undoes)
            del kept[at + bool(kept[at].name) :]  # A named one can be gone back to again.
        elif not checkpoint.undoes:
            kept.append(checkpoint)
    return kept


def reverse(
    checkpoints: Sequence[Checkpoint],
    unknown: Sequence[str],
    look: Callable[[str], Version | None],
    has_copy: Callable[[str, str], bool],
) -> Reversal:
    """It depends on nothing but the files, so an undo that was cut short can simply be repeated."""
    reversal = Reversal(unknown=[*unknown])
    histories: dict[str, list[tuple[Changed, str]]] = {}
    for checkpoint in checkpoints:
        if checkpoint.open:
            what = f"what {checkpoint.capability} changed, as it still runs or lost its worker"
            reversal.unknown.append(what)
        for file in checkpoint.files:
            histories.setdefault(file.path, []).append((file, checkpoint.task))
    for path, history in sorted(histories.items()):
        now = look(path)
        to, task, problem = _earliest(now, history, has_copy)
        if problem:
            reversal.left[path] = problem
        if not same(now, to):
            reversal.moves.append(Move(path, now, to, task))
    if reversal.unknown or NO_COPY in reversal.left.values():
        # After `mv big.db new.db`, removing what the task made would destroy the data.
        made = {m.path for m in reversal.moves if m.now and m.now.kind == "file" and not m.to}
        reversal.left |= dict.fromkeys(made, MAY_BE_ALL)
        reversal.moves = [move for move in reversal.moves if move.path not in made]
    return reversal


def _earliest(
    now: Version | None,
    history: list[tuple[Changed, str]],
    has_copy: Callable[[str, str], bool],
) -> tuple[Version | None, str, str]:
    """How far a file can go back, which task has that copy, and what stops it there."""
    reached = (at for at, (file, _) in enumerate(history) if same(now, file.before))
    to, owner = now, ""
    for file, task in reversed(history[: next(reached, len(history))]):
        before = file.before
        if same(to, before):  # Two parallel commands both saw this change.
            continue
        if file.problem or not same(to, file.after):
            lost = before and before.digest and not has_copy(task, before.digest)
            return to, owner, file.problem or (NO_COPY if lost else CHANGED_SINCE)
        if before and before.kind != "folder" and not has_copy(task, before.digest):
            return to, owner, NO_COPY
        if before and to and file.after and file.after.mode is None:
            before = before._replace(mode=to.mode)
        to, owner = before, task
    return to, owner, ""


def _name(move: Move) -> str:
    version = move.to or move.now
    return quoted(move.path) + "/" * bool(version and version.kind == "folder")


def _first(lines: list[str]) -> list[str]:
    more = len(lines) - MAX_LISTED
    return lines[:MAX_LISTED] + [f"[And {more:,} more.]"] * (more > 0)

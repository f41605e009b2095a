"""Taking the workspace's files back to a checkpoint."""

import errno
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from chordal import Call, CallError
from chordal_capabilities.workspace import Workspace
from chordal_capabilities.workspace.checkpoints import MAX_CHANGE_BYTES, Changed, Checkpoint, Lease
from chordal_capabilities.workspace.names import quoted
from chordal_capabilities.workspace.versions import Version, look, replace, same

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
    """Return the checkpoints whose changes the task has not undone."""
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
    """Plan an undo from the files as they are now, so one that was cut short can be repeated."""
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
    return quoted(move.path) + ("/" if version and version.kind == "folder" else "")


def _first(lines: list[str]) -> list[str]:
    more = len(lines) - MAX_LISTED
    return lines[:MAX_LISTED] + ([f"[And {more:,} more.]"] if more > 0 else [])


class Restorer:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._store = workspace.checkpoints

    def plan(
        self,
        checkpoints: Sequence[Checkpoint],
        unknown: Sequence[str] = (),
        tick: Callable[[], None] = lambda: None,
    ) -> Reversal:
        root = str(self._workspace.root)
        for other in {checkpoint.workspace for checkpoint in checkpoints} - {root}:
            raise CallError(f"The changes were made in {other}, but the workspace is now {root}.")

        def version(path: str) -> Version | None:
            tick()
            return self._look(path)[0]

        return reverse(checkpoints, unknown, version, self._store.has_copy)

    def protection(self, reversal: Reversal) -> str | None:
        """Return why an undo needs approval, if it does."""
        for move in reversal.moves:
            # A link is put back or removed, and not followed.
            linked = move.now and move.now.kind == "link"
            try:
                if reason := self._workspace.protection(move.path):
                    return reason
            except CallError as error:
                if not linked:
                    return str(error)
        return None

    def restore(
        self,
        call: Call,
        checkpoints: Sequence[Checkpoint],
        unknown: Sequence[str] = (),
        undoes: str | None = None,
    ) -> Reversal:
        """Undo the changes. The undo gets a checkpoint too, so it can be undone in turn."""
        with self._store.lock(call) as lease:
            tick = _each_second(lease.renew)
            reversal = self.plan(checkpoints, unknown, tick)
            if not call.approved_by and (reason := self.protection(reversal)):
                raise CallError(f"Nothing was undone: {reason}, and nobody approved this call.")
            if not (reversal.moves or (undoes and reversal.whole)):
                return reversal
            self._record(lease, call, reversal.moves, undoes, tick)
            failed = self._apply(reversal.moves, tick)
        reversal.left |= failed
        reversal.moves = [move for move in reversal.moves if move.path not in failed]
        return reversal

    def _apply(self, moves: list[Move], tick: Callable[[], None]) -> dict[str, str]:
        """Remove paths deepest first, then restore from the top down. Return why any failed."""
        steps = [(self._clear, move) for move in reversed(moves) if _in_the_way(move)]
        steps += [(self._put, move) for move in moves if move.to]
        failed: dict[str, str] = {}
        for step, move in steps:
            tick()
            if move.path not in failed and (problem := self._attempt(step, move)):
                failed[move.path] = problem
        return failed

    def _record(
        self,
        lease: Lease,
        call: Call,
        moves: list[Move],
        undoes: str | None,
        tick: Callable[[], None],
    ) -> None:
        copies, room = {}, 4 * MAX_CHANGE_BYTES
        for move in moves:
            tick()
            version, content = self._look(move.path)
            if version and content is not None and len(content) <= room:
                copies[version.digest] = content
                room -= len(content)
        files = [Changed(move.path, move.now, move.to) for move in moves]
        # Making no room, which could drop the very copies that are about to be put back.
        checkpoint = self._store.new(call, files=files, undoes=undoes)
        self._store.record_write(lease, checkpoint, copies, make_room=False)

    def _look(self, path: str) -> tuple[Version | None, bytes | None]:
        target = self._workspace.root / path
        try:
            with self._workspace.folder(target.parent) as folder:
                return look(folder, target.name)
        except PermissionError:
            return Version("other"), None
        except OSError:  # Its folder is gone, or is no folder any more.
            return None, None

    def _attempt(self, step: Callable[[int, str, Move], str | None], move: Move) -> str | None:
        target = self._workspace.root / move.path
        try:
            with self._workspace.folder(target.parent, make=bool(move.to)) as folder:
                return step(folder, target.name, move)
        except OSError as error:
            return "it holds other files" if error.errno == errno.ENOTEMPTY else error.strerror

    def _clear(self, folder: int, name: str, move: Move) -> str | None:
        if not same(look(folder, name)[0], move.now):  # People and commands take no lock.
            return CHANGED_SINCE
        remove = os.rmdir if move.now and move.now.kind == "folder" else os.unlink
        remove(name, dir_fd=folder)
        return None

    def _put(self, folder: int, name: str, move: Move) -> str | None:
        assert move.to
        if not same(look(folder, name)[0], None if _in_the_way(move) else move.now):
            return CHANGED_SINCE
        if move.to.kind == "folder":
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=folder)
            if move.to.mode is not None:
                with self._workspace.folder(self._workspace.root / move.path) as made:
                    os.fchmod(made, move.to.mode)
        elif (content := self._store.copy(move.task, move.to.digest)) is None:
            return NO_COPY
        elif move.to.kind == "link":
            os.symlink(content, name, dir_fd=folder)
        else:
            replace(folder, name, content, move.to.mode)
        return None


def _in_the_way(move: Move) -> bool:
    """Whether what is there must be removed, as it can't be replaced or changed in place."""
    return bool(move.now and not (move.to and move.to.kind == move.now.kind != "link"))


def _each_second(action: Callable[[], object]) -> Callable[[], None]:
    last = time.monotonic()

    def tick() -> None:
        nonlocal last
        if time.monotonic() - last > 1:
            action()
            last = time.monotonic()

    return tick

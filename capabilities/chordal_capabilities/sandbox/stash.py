"""Guarding hidden and protected paths under Landlock, which can't leave out part of a folder.

For the time of a command they are moved to a folder outside the workspace, and links stand in
their places. The command may read the protected ones there, and can change none. A manifest is
written first, so if the worker is killed, the next command puts everything back.
"""

import errno
import fcntl
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

from chordal import Call, CallError, Settings
from chordal_capabilities.sandbox.guard import Fence, set_aside
from chordal_capabilities.workspace import Workspace, tenants
from chordal_capabilities.workspace.versions import digest_of, replace_file

WAIT_SECONDS = 60
_DRAFT = ".chordal-stash.tmp"
Survey = Callable[[], AbstractContextManager[Fence]]


class Busy(CallError):
    """Another command has the workspace to itself."""


class Stash:
    def __init__(self, settings: Settings, workspace: Workspace) -> None:
        self._settings = settings
        self._root = workspace.root
        self._folder = workspace.root.with_name("stash")
        if not workspace.tenant:
            name = digest_of(os.fsencode(workspace.root))
            self._folder = tenants.tenants_folder(settings) / "stash" / name
        self._manifest = self._folder / "manifest.json"

    @property
    def in_use(self) -> bool:
        return self._manifest.exists()

    @contextmanager
    def lock(
        self,
        call: Call,
        survey: Survey = lambda: nullcontext(Fence()),
        seconds: float = WAIT_SECONDS,
    ) -> Iterator[bool]:
        """Wait until nothing is stashed, on any worker. If the survey finds something to stash,
        also keep all other commands out, and yield True."""
        try:
            tenants.make_folder(self._settings, self._folder)
            file = (self._folder / "lock").open("a+b")
        except OSError:  # On a read-only disk. Commands that need no stash can still run.
            file = None
        if not file:
            yield False
            return
        with file:
            _acquire(file, fcntl.LOCK_SH, call, seconds)
            if not (alone := self.in_use):
                with survey() as fence:
                    self.check(fence)
                    alone = bool(fence.guarded)
            if alone:
                fcntl.flock(file, fcntl.LOCK_UN)
                _acquire(file, fcntl.LOCK_EX, call, seconds)
                self._restore()
            yield alone

    def check(self, fence: Fence) -> None:
        """Refuse what can't be moved, since something outside the sandbox is using it."""
        outside = [path for path in fence.guarded if self._root not in path.parents]
        if fixed := [*outside, *fence.links, *fence.in_use]:
            raise CallError(
                f"No command can run: the sandbox here is Landlock, which can't guard the "
                f"project's own files or a protected link, such as {fixed[0]}. Set "
                f"CHORDAL_WORKSPACE to a folder apart from the project. Or install bubblewrap and, "
                f"in a container, allow user namespaces."
            )

    @contextmanager
    def holding(self, fence: Fence, alone: bool) -> Iterator[list[Path]]:
        """Stash the fence's paths, and yield where the command may read the protected ones."""
        self.check(fence)
        if not fence.guarded:
            yield []
            return
        if not alone:
            raise CallError(
                f"Nothing ran: {fence.guarded[0]} must be kept from commands. It has only just "
                f"appeared, or the worker can't write to {self._folder}."
            )
        # The deepest first, since a protected folder may hold a hidden file.
        paths = sorted(set(fence.guarded), key=lambda path: -len(path.parts))
        modes: dict[str, int] = {}
        try:
            self._stash(paths)
            for number in range(len(paths)):
                modes.update(_modes(str(self._slot(number))))
            hidden = set(fence.hidden)
            yield [
                self._slot(number)
                for number, path in enumerate(paths)
                if hidden.isdisjoint((path, *path.parents))
            ]
        finally:
            for name, mode in modes.items():  # Landlock doesn't keep a command from changing these.
                with suppress(OSError):
                    if os.lstat(name).st_mode != mode:
                        Path(name).chmod(mode)
            fence.refused += self._restore()

    def _stash(self, paths: list[Path]) -> None:
        names = [str(path.relative_to(self._root)) for path in paths]
        replace_file(self._manifest, json.dumps(names).encode())
        for number, path in enumerate(paths):
            try:
                self._move(path, self._slot(number), may_copy=self._may_copy(path))
                path.symlink_to(self._slot(number))
            except (OSError, subprocess.CalledProcessError) as error:
                raise CallError(
                    f"No command can run: Landlock needs {path} moved to {self._folder} meanwhile, "
                    f"which failed ({error}). Set CHORDAL_TENANT_WORKSPACES to a lasting folder, "
                    f"best on the workspace's file system."
                ) from None

    def _may_copy(self, path: Path) -> bool:
        """Whether a path may be stashed on another disk.

        The default folder may be gone after a crash, and a copy would break a hard link.
        """
        is_hard_link = path.is_file() and path.stat().st_nlink > 1
        return bool(self._settings.tenant_workspaces) and not is_hard_link

    def _restore(self) -> list[str]:
        """Put everything back. Returns the names of what a command had put in the way."""
        if not self.in_use:
            return []
        names, refused = json.loads(self._manifest.read_text()), []
        for number, name in reversed([*enumerate(names)]):
            path, slot = self._root / name, self._slot(number)
            if os.path.lexists(slot):
                refused += self._clear(path, slot)
                try:
                    self._move(slot, path)
                except (PermissionError, subprocess.CalledProcessError):
                    # The command closed a folder, and its worker was killed.
                    subprocess.run(["chmod", "-R", "u+rwX", slot], check=False)
                    self._move(slot, path)
        self._manifest.unlink()
        return refused

    def _clear(self, path: Path, slot: Path) -> list[str]:
        """Make the way to a path ordinary folders again, with nothing at its end."""
        obstacles = []
        for folder in reversed([each for each in path.parents if each.is_relative_to(self._root)]):
            if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
                set_aside(folder)
                obstacles.append(folder)
            folder.mkdir(exist_ok=True)
            if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                folder.chmod(folder.stat().st_mode | 0o700)
        if path.is_symlink() and path.readlink() == slot:
            path.unlink()
        elif os.path.lexists(path):
            set_aside(path)
            obstacles.append(path)
        return [str(each.relative_to(self._root)) for each in obstacles]

    def _slot(self, number: int) -> Path:
        return self._folder / str(number)

    @staticmethod
    def _move(source: Path, target: Path, may_copy: bool = True) -> None:
        """Move a path, also between disks. The source or the target is whole at every moment."""
        try:
            source.rename(target)
            return
        except OSError as error:
            if error.errno != errno.EXDEV or not may_copy:
                raise
        # In a folder and under its own name, so that a hidden file stays hidden on its way.
        arriving, leaving = target.with_name(_DRAFT), source.with_name(_DRAFT)
        try:
            for draft in (arriving, leaving):
                tenants.remove_tree(draft)
                draft.mkdir()
            subprocess.run(["cp", "-a", source, arriving / target.name], check=True)
            (arriving / target.name).rename(target)
            try:
                subprocess.run(["sync", "--file-system", target.parent], check=True)
                source.rename(leaving / source.name)
            except (OSError, subprocess.CalledProcessError):
                target.rename(arriving / target.name)
                raise
        finally:
            for draft in (arriving, leaving):
                with suppress(OSError, subprocess.CalledProcessError):
                    tenants.remove_tree(draft)


def _modes(top: str) -> Iterator[tuple[str, int]]:
    """The mode of a path and of all below it, each folder before its contents."""
    yield top, os.lstat(top).st_mode
    for folder, folders, files in os.walk(top):
        for path in (f"{folder}/{name}" for name in (*folders, *files)):
            yield path, os.lstat(path).st_mode


def _acquire(file: IO[bytes], kind: int, call: Call, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(file, kind | fcntl.LOCK_NB)
        if time.monotonic() >= deadline or call.stopped.wait(0.01):
            raise Busy("Nothing ran: another command is still using the workspace. Try again.")

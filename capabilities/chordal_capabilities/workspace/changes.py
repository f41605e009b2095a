"""What has changed in a folder, at a cost that follows the change and not the folder's size."""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import psutil

# From inotify(7): modify, attrib, close_write, moved_from, moved_to, create and delete; only
# on a folder, and through no link.
_EVENTS = 0x3CE | 0x01000000 | 0x02000000
_OVERFLOW = 0x4000
_HEADER = struct.Struct("iIII")
# The kernel hears nothing of what another machine writes to a shared volume.
_LOCAL = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


class Entry(NamedTuple):
    mode: int
    inode: int
    size: int
    changed: int
    """The inode's change time, which no program can set back. Like the size, 0 for a folder."""


class Change(NamedTuple):
    before: Entry | None
    after: Entry | None


class Changes:
    """Walks the folder on first use, and from then on looks only where the kernel says that
    something happened. Where the kernel can't say, each look is a walk. Paths are absolute."""

    def __init__(self, root: Path, skip: Callable[[str], bool] = lambda _: False) -> None:
        """`skip` picks folders whose contents are of no interest."""
        self._root = str(root)
        self._skip = skip
        self._folders: dict[str, dict[str, Entry]] = {}
        self._watched: dict[int, str] = {}
        self._followers: dict[object, dict[str, Entry | None]] = {}
        self._lock = Lock()
        self._libc = ctypes.CDLL(None)
        self._kernel = -1
        if sys.platform == "linux" and _is_local(root):
            self._kernel = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    @contextmanager
    def follow(self, everything: bool = False) -> Iterator[Callable[[], dict[str, Change]]]:
        """Gives a function that returns the changes since its last call, or since now. With
        `everything`, its first answer has all that exists as new."""
        key = object()

        def take() -> dict[str, Change]:
            with self._lock:
                self._catch_up()
                earlier, self._followers[key] = self._followers[key], {}
                found = {path: Change(old, self._entry(path)) for path, old in earlier.items()}
            return {path: change for path, change in found.items() if change[0] != change[1]}

        with self._lock:
            self._catch_up()
            folders = self._folders.items() if everything else ()
            self._followers[key] = {f"{at}/{name}": None for at, names in folders for name in names}
        try:
            yield take
        finally:
            with self._lock:
                del self._followers[key]

    def close(self) -> None:
        if self._kernel >= 0:
            kernel, self._kernel = self._kernel, -1
            os.close(kernel)

    def _entry(self, path: str) -> Entry | None:
        folder, _, name = path.rpartition("/")
        return self._folders.get(folder, {}).get(name)

    def _catch_up(self) -> None:
        touched = self._touched()
        pending = [self._root] if touched is None else []
        for path in sorted(touched or ()):
            if self._look(path):
                pending.append(path)
        while pending:
            pending += self._list(pending.pop())

    def _touched(self) -> set[str] | None:
        """Return the paths that inotify has reported, or None if anything may have changed."""
        if self._kernel < 0 or not self._folders:
            return None
        paths, overflowed = set(), False
        with suppress(BlockingIOError):
            while events := os.read(self._kernel, 1 << 16):
                at = 0
                while at < len(events):
                    watch, mask, _, length = _HEADER.unpack_from(events, at)
                    at += _HEADER.size + length
                    overflowed |= bool(mask & _OVERFLOW)
                    if length and watch in self._watched:
                        name = os.fsdecode(events[at - length : at].rstrip(b"\0"))
                        paths.add(f"{self._watched[watch]}/{name}")
        return None if overflowed else paths

    def _list(self, folder: str) -> list[str]:
        """Look at all that is in a folder, and return its subfolders."""
        if self._kernel >= 0:  # First, so that nothing falls between listing and watching.
            watch = self._libc.inotify_add_watch(self._kernel, os.fsencode(folder), _EVENTS)
            if watch >= 0:
                self._watched[watch] = folder
            elif os.access(folder, os.R_OK):  # The user's watches have run out.
                self.close()
        names = set(self._folders.setdefault(folder, {}))
        with suppress(OSError):
            names.update(os.listdir(folder))  # noqa: PTH208
        return [path for name in names if self._look(path := f"{folder}/{name}")]

    def _look(self, path: str) -> bool:
        """Bring one entry up to date. Returns whether it is a folder to go into."""
        if path.rpartition("/")[0] not in self._folders:
            return False
        try:
            status = os.lstat(path)
        except OSError:
            self._set(path, None)
            return False
        if not stat.S_ISDIR(status.st_mode):
            self._set(
                path, Entry(status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns)
            )
            return False
        self._set(path, Entry(status.st_mode, status.st_ino, 0, 0))
        return not self._skip(path)

    def _set(self, path: str, entry: Entry | None) -> None:
        pending = [(path, entry)]
        emptied = []
        while pending:
            path, entry = pending.pop()
            folder, _, name = path.rpartition("/")
            if (old := self._folders[folder].pop(name, None)) != entry:
                for earlier in self._followers.values():
                    earlier.setdefault(path, old)
            if entry:
                self._folders[folder][name] = entry
            if path in self._folders and not (entry and stat.S_ISDIR(entry.mode)):
                pending += [(f"{path}/{name}", None) for name in self._folders[path]]
                emptied.append(path)
        for folder in emptied:
            del self._folders[folder]


def _is_local(root: Path) -> bool:
    """Whether the folder's disk is, and every disk that is mounted inside it."""
    kinds = {Path(disk.mountpoint): disk.fstype for disk in psutil.disk_partitions(all=True)}
    own = next((place for place in (root, *root.parents) if place in kinds), None)
    return all(kind in _LOCAL for at, kind in kinds.items() if at == own or root in at.parents)

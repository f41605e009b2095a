"""What stands at a path at one moment: enough to know it again, and to put it back."""

import os
import stat
from hashlib import sha256
from typing import Literal, NamedTuple

MAX_KEPT_BYTES = 5_000_000
"""Of one file. A larger one is known by its size and time, and no copy of it is kept."""
Kind = Literal["file", "link", "folder", "other"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFDIR: "folder"}


class Version(NamedTuple):
    kind: Kind
    mode: int | None = None
    """None after a write, which has no say in it."""
    digest: str = ""
    """Of a file's content or a link's target."""


def kind_of(mode: int) -> Kind:
    return _KINDS.get(stat.S_IFMT(mode), "other")


def digest_of(content: bytes) -> str:
    return sha256(content).hexdigest()[:32]


def same(one: Version | None, other: Version | None) -> bool:
    if not (one and other):
        return one is other
    modes_agree = one.mode == other.mode or None in (one.mode, other.mode)
    return one.kind == other.kind and one.digest == other.digest and modes_agree


def look(folder: int, name: str) -> tuple[Version | None, bytes | None]:
    """The version, if anything is there, and its content, if that can be kept."""
    try:
        status = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None, None
    kind, mode = kind_of(status.st_mode), status.st_mode & 0o777
    if kind in ("folder", "other"):
        return Version(kind, mode), None
    if (content := content_of(name, status, folder)) is None:
        return Version(kind, mode, f"{status.st_size}@{status.st_mtime_ns}"), None
    return Version(kind, mode, digest_of(content)), content


def content_of(path: str, status: os.stat_result, folder: int | None = None) -> bytes | None:
    """None if it is too large or unreadable, or is no longer as `status` says."""
    try:
        if stat.S_ISLNK(status.st_mode):
            return os.fsencode(os.readlink(path, dir_fd=folder))
        if status.st_size > MAX_KEPT_BYTES:
            return None
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            content, since = os.read(file, status.st_size + 1), os.fstat(file)
        finally:
            os.close(file)
    except OSError:
        return None
    steady = (since.st_ino, since.st_ctime_ns) == (status.st_ino, status.st_ctime_ns)
    return content if steady and len(content) == status.st_size else None

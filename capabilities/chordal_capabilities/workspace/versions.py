"""The version of a file, by which a change is noticed, and atomic replacement."""

import os
import re
import stat
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from typing import Literal, NamedTuple

from chordal_capabilities.workspace.rules import READ

DRAFT = re.compile(r"\.chordal-[0-9a-f]{16}\.tmp")
"""The name of a file that is being written."""


def replace(folder: int, name: str, content: bytes, mode: int | None = None) -> None:
    """Replace a file atomically, without checking the workspace's rules.

    The file keeps its owner. It keeps its mode unless one is given.
    """
    draft = f".chordal-{token_hex(8)}.tmp"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            with suppress(FileNotFoundError):
                old = os.stat(name, dir_fd=folder)
                with suppress(OSError):  # Only root can give a file away.
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, old.st_mode & 0o777)
            if mode is not None:
                os.fchmod(descriptor, mode)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
        raise
    os.fsync(folder)


def replace_file(path: Path, content: bytes) -> None:
    """Like `replace`, for a path whose folder no command can swap for a link."""
    folder = os.open(path.parent, os.O_DIRECTORY)
    try:
        replace(folder, path.name, content)
    finally:
        os.close(folder)


MAX_KEPT_BYTES = 5_000_000
"""The largest file that is copied. A larger one is compared by its size and time."""
Kind = Literal["file", "link", "folder", "other"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFDIR: "folder"}


class Version(NamedTuple):
    kind: Kind
    mode: int | None = None
    """None after a write, which leaves the mode as it was."""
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
    """Read a file or a link. None if it is too large, unreadable, or changed since `status`."""
    try:
        if stat.S_ISLNK(status.st_mode):
            return os.fsencode(os.readlink(path, dir_fd=folder))
        if status.st_size > MAX_KEPT_BYTES:
            return None
        file = os.open(path, READ, dir_fd=folder)
        try:
            content, since = os.read(file, status.st_size + 1), os.fstat(file)
        finally:
            os.close(file)
    except OSError:
        return None
    steady = (since.st_ino, since.st_ctime_ns) == (status.st_ino, status.st_ctime_ns)
    return content if steady and len(content) == status.st_size else None

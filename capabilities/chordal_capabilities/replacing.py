"""Writing a file whole or not at all."""

import os
import re
from contextlib import suppress
from secrets import token_hex

DRAFT = re.compile(r"\.chordal-[0-9a-f]{16}\.tmp")
"""The name of a file that is being written."""


def replace(folder: int, name: str, content: bytes, mode: int | None = None) -> None:
    """Atomically, and by no rule. The file keeps its owner, and its mode unless one is given."""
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
        os.fsync(folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)

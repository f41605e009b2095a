"""Whether some program still has a file open for writing."""

import fcntl
import os
import signal
from contextlib import suppress
from pathlib import Path


def is_being_written(file: Path) -> bool | None:
    """None where that can't be known. Linux refuses a read lease while any writer has the file
    open, in whichever container, but grants leases only to the file's owner and to root."""
    if file.is_symlink() or not file.is_file():
        return False
    if hasattr(fcntl, "F_SETLEASE"):
        with suppress(OSError), file.open("rb") as opened:
            # A writer who comes meanwhile has us signalled, and SIGIO would end the process.
            fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                if not _is_remote(file):
                    return True
            else:
                fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                return False
    return None


def has_visible_writer(file: Path) -> bool:
    """The slow way, which sees only the processes that this user may inspect."""
    import psutil

    return any(
        opened.path == str(file) and getattr(opened, "mode", "w") != "r"
        for process in psutil.process_iter(["open_files"])
        for opened in process.info["open_files"] or ()
    )


def _is_remote(file: Path) -> bool:
    """NFS and SMB refuse a lease in the same words when their server has not handed one out."""
    import psutil

    for mount in psutil.disk_partitions(all=True):
        if mount.fstype.startswith(("nfs", "cifs", "smb")) and file.is_relative_to(
            os.path.realpath(mount.mountpoint)
        ):
            return True
    return False

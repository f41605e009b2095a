"""A command in namespaces of its own, where only what it needs is mounted."""

import json
import os
import select
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from chordal import CallError
from chordal_capabilities.sandbox.launcher import pidfd_kill, pidfd_open
from chordal_capabilities.sandbox.settings import LAUNCHER, Confinement

MAX_MOUNTS = 2000
"""Bubblewrap takes at most 9,000 arguments, and a mount needs about three."""
_APART = "--unshare-all --unshare-user --disable-userns --cap-drop ALL --new-session"
_BASE = (*_APART.split(), "--die-with-parent", "--proc", "/proc", "--dev", "/dev")


class Bubblewrap:
    name = "bubblewrap"

    @staticmethod
    def problem() -> str | None:
        if not (program := shutil.which("bwrap")):
            return "it is not installed"
        trial = [program, "--ro-bind", "/", "/", *_BASE, "/bin/sh", "-c", ":"]
        done = subprocess.run(trial, capture_output=True, text=True, check=False)
        return (done.stderr.strip() or "it failed") if done.returncode else None

    def __init__(self, confinement: Confinement) -> None:
        command, passed = confinement.command, []
        if confinement.proxy:
            passed = [confinement.proxy.fileno()]
            command = [*LAUNCHER, "listen", str(passed[0]), *command]
        arguments = [*_BASE, *map(str, _mounts(confinement)), "--chdir", str(confinement.folder)]
        reader, writer = os.pipe()
        with os.fdopen(reader, "rb") as info:
            with os.fdopen(writer, "wb"):
                self.process = subprocess.Popen(
                    [str(shutil.which("bwrap")), "--info-fd", str(writer), *arguments, *command],
                    env={"HOME": "/tmp", "TMPDIR": "/tmp"} | confinement.environment,
                    stdin=confinement.streams[0],
                    stdout=confinement.streams[1],
                    stderr=confinement.streams[2],
                    pass_fds=[writer, *passed],
                    start_new_session=True,
                )
            self._init: int | None = None
            with suppress(ValueError, ProcessLookupError):  # It has failed, or finished.
                self._init = pidfd_open(json.load(info)["child-pid"])

    def end(self) -> None:
        if self._init is not None:
            # The namespace's first process takes all the others with it, and is the last to go.
            with suppress(ProcessLookupError):
                pidfd_kill(self._init)
            gone = select.poll()
            gone.register(self._init, select.POLLIN)
            gone.poll()
            os.close(self._init)
        self.process.wait()


def _mounts(confinement: Confinement) -> Iterator[object]:
    for scratch in ("/tmp", "/dev/shm"):
        yield from ("--size", confinement.memory, "--tmpfs", scratch)
    launcher = [Path(LAUNCHER[-1])] if confinement.proxy else []
    for path in (*confinement.readable, *launcher):
        if path.is_symlink() and path.parent == Path("/"):
            yield from ("--symlink", path.readlink(), path)
        else:
            yield from ("--ro-bind", path, path)
    guarded = {*confinement.hidden, *confinement.protected, *confinement.links}
    for top in confinement.writable:
        above = {folder for path in guarded for folder in path.parents if top in folder.parents}
        if len(guarded) + len(above) > MAX_MOUNTS:
            raise CallError(
                f"The workspace has too many hidden and protected paths for the sandbox: "
                f"{len(guarded) + len(above):,} with their folders, and the limit is "
                f"{MAX_MOUNTS:,}. Set CHORDAL_WORKSPACE to a smaller folder."
            )
        if above:
            # Renaming a folder would carry what it holds away from the rules. A mount point can't
            # be renamed, even when a later mount covers it.
            yield from ("--bind", top, top)
            for folder in sorted(above, reverse=True):
                yield from ("--tmpfs", folder)
        yield from ("--bind", top, top)
    for path in confinement.protected:
        yield from ("--ro-bind", path, path)
    for path in confinement.hidden:
        if path.is_dir():
            yield from ("--perms", "0", "--tmpfs", path, "--remount-ro", path)
        else:
            yield from ("--ro-bind", "/dev/null", path)  # A device, which the mount won't open.
    yield from ("--remount-ro", "/dev", "--remount-ro", "/")

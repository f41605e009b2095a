"""A command under Landlock and seccomp, for where user namespaces are forbidden."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from landlockpy import AccessFS, AccessNet, Ruleset, Scope, abi_version, supported
from landlockpy.flags import fs_for_abi

from chordal import CallError
from chordal_capabilities.sandbox.cell import LAUNCHER, Cell
from chordal_capabilities.sandbox.launcher import MACHINES

MIN_ABI = 6
"""The first that keeps a command from signalling the worker."""
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_FACTS = ("/proc/cpuinfo", "/proc/meminfo")
_RUN = AccessFS.READ_FILE | AccessFS.EXECUTE


class Landlock:
    name = "landlock"

    @staticmethod
    def problem() -> str | None:
        if not supported() or abi_version() < MIN_ABI:
            return "it needs Linux 6.12 or later, with Landlock turned on"
        if (machine := os.uname().machine) not in MACHINES:
            return f"Chordal can't use it on {machine}"
        return None

    @staticmethod
    def check(guarded: list[Path]) -> None:
        if guarded:
            raise CallError(
                f"No command can run: the sandbox here is Landlock, which can't leave out part of "
                f"a folder, and {', '.join(map(str, guarded[:3]))} must be kept from commands. Set "
                f"CHORDAL_WORKSPACE to a folder without such files, such as a repository's `src`. "
                f"Or install bubblewrap and, in a container, allow user namespaces."
            )

    def __init__(self, cell: Cell) -> None:
        self.check([*cell.hidden, *cell.protected, *cell.links])
        with ExitStack() as cleanup:
            scratch = tempfile.mkdtemp(prefix="chordal-sandbox-")
            cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            self._leash, theirs = socket.socketpair()
            cleanup.enter_context(self._leash)
            with theirs, _rules(cell, Path(scratch)) as rules:
                passed = [theirs.fileno(), rules.fileno()]
                passed += [cell.proxy.fileno()] if cell.proxy else []
                self.process = subprocess.Popen(
                    [*LAUNCHER, "confine", ",".join(map(str, passed)), *cell.command],
                    cwd=cell.folder,
                    env={"HOME": scratch, "TMPDIR": scratch} | cell.environment,
                    stdin=cell.streams[0],
                    stdout=cell.streams[1],
                    stderr=cell.streams[2],
                    pass_fds=passed,
                    start_new_session=True,
                )
            self._cleanup = cleanup.pop_all()

    def end(self) -> None:
        with self._cleanup:
            self._leash.close()
            self.process.wait()


def _rules(cell: Cell, scratch: Path) -> Ruleset:
    everything = fs_for_abi(abi_version())
    rules = Ruleset(
        handled_fs=everything,
        handled_net=AccessNet.BIND_TCP | AccessNet.CONNECT_TCP,
        scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET,
        best_effort=False,
    )
    for path in (*cell.readable, *map(Path, _FACTS)):
        rules.allow_path(path, _RUN | AccessFS.READ_DIR if path.is_dir() else _RUN)
    for device in _DEVICES:
        rules.allow_path(device, AccessFS.READ_FILE | AccessFS.WRITE_FILE)
    for path in (*cell.writable, scratch):
        rules.allow_path(path, everything & ~(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK))
    return rules

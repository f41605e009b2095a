"""A command under Landlock and seccomp, for where user namespaces are forbidden."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from landlockpy import AccessFS, AccessNet, Ruleset, Scope, abi_version, supported
from landlockpy.flags import fs_for_abi

from chordal_capabilities.sandbox.launcher import MACHINES
from chordal_capabilities.sandbox.settings import LAUNCHER, Confinement

MIN_KERNEL = (5, 14)
"""The first in which seccomp can hand a command its socket to the proxy."""
NET_ABI, SCOPE_ABI = 4, 6
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_FACTS = ("/proc/cpuinfo", "/proc/meminfo")
_RUN = AccessFS.READ_FILE | AccessFS.EXECUTE


class Landlock:
    name = "landlock"

    @staticmethod
    def problem() -> str | None:
        release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        if not supported() or release < MIN_KERNEL:
            return "it needs Linux 5.14 or later, with `landlock` among the kernel's `lsm=`"
        if (machine := os.uname().machine) not in MACHINES:
            return f"Chordal can't use it on {machine}"
        return None

    def __init__(self, confinement: Confinement) -> None:
        """The confinement's hidden and protected paths must be in the stash by now."""
        mode = "confine" if abi_version() >= SCOPE_ABI else "confine-old"
        with ExitStack() as cleanup:
            scratch = tempfile.mkdtemp(prefix="chordal-sandbox-")
            cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            self._control, theirs = socket.socketpair()
            cleanup.enter_context(self._control)
            with theirs, _rules(confinement, Path(scratch)) as rules:
                passed = [theirs.fileno(), rules.fileno()]
                passed += [confinement.proxy.fileno()] if confinement.proxy else []
                self.process = subprocess.Popen(
                    [*LAUNCHER, mode, ",".join(map(str, passed)), *confinement.command],
                    cwd=confinement.folder,
                    env={"HOME": scratch, "TMPDIR": scratch} | confinement.environment,
                    stdin=confinement.streams[0],
                    stdout=confinement.streams[1],
                    stderr=confinement.streams[2],
                    pass_fds=passed,
                    start_new_session=True,
                )
            self._cleanup = cleanup.pop_all()

    def end(self) -> None:
        with self._cleanup:
            self._control.close()
            self.process.wait()


def _rules(confinement: Confinement, scratch: Path) -> Ruleset:
    abi = abi_version()
    everything = fs_for_abi(abi)
    rules = Ruleset(
        handled_fs=everything,
        handled_net=AccessNet.BIND_TCP | AccessNet.CONNECT_TCP if abi >= NET_ABI else AccessNet(0),
        scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET if abi >= SCOPE_ABI else Scope.NONE,
        best_effort=False,
    )
    for path in (*confinement.readable, *map(Path, _FACTS)):
        rules.allow_path(path, _RUN | AccessFS.READ_DIR if path.is_dir() else _RUN)
    for device in _DEVICES:
        rules.allow_path(device, AccessFS.READ_FILE | AccessFS.WRITE_FILE)
    for path in (*confinement.writable, scratch):
        rules.allow_path(path, everything & ~(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK))
    return rules

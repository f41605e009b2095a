"""Ends a test's processes when the test run ends, even if that is killed.

They have sessions of their own, so no signal that ends the run reaches them. A watcher reads their
ids from a pipe, which the kernel closes however the run ends.
"""

import atexit
import subprocess
import sys
from contextlib import suppress
from functools import cache

import psutil


def leash(pid: int) -> None:
    pipe = _watcher().stdin
    assert pipe
    pipe.write(b"%d\n" % pid)


@cache
def _watcher() -> subprocess.Popen[bytes]:
    watcher = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        cwd="/",
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    atexit.register(watcher.communicate)
    return watcher


def main() -> None:
    processes = []
    for line in sys.stdin:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(line)))
    for process in processes:
        with suppress(psutil.Error):
            process.kill()  # psutil spares a newer process that has been given the same id.


if __name__ == "__main__":
    main()

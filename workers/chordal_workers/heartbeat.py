"""Renews a worker's lease from a child process.

A thread could not: it starves when a capability holds the GIL, and a healthy call would then be
taken for lost. The child stops renewing when its parent is stopped, and ends when its parent does.
"""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

from chordal import concurrency
from chordal.core.errors import Unavailable
from chordal.ledger.lease import Lease

if TYPE_CHECKING:
    from chordal.config.settings import Settings

INTERVAL = 1.0


class Heartbeat:
    def __init__(self, settings: "Settings", worker: str, queues: Sequence[str]) -> None:
        orders = [settings.redis_url, settings.redis_prefix, worker, queues, os.getpid()]
        self._orders = json.dumps(orders).encode() + b"\n"
        self._child: subprocess.Popen[bytes] | None = None

    def keep_alive(self) -> None:
        if self._child and self._child.poll() is None:
            return
        self.stop()
        command = [sys.executable, "-P", "-m", __name__]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, process_group=0)
        assert self._child.stdin
        self._child.stdin.write(self._orders)

    def stop(self) -> None:
        if self._child:
            with self._child:
                self._child.kill()


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # A draining worker still needs its lease.
        signal.signal(number, signal.SIG_IGN)
    url, prefix, worker, queues, pid = json.loads(sys.stdin.readline())
    lease = Lease.connect(url, prefix, worker)
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while os.getppid() == pid:
            if parent.status() != psutil.STATUS_STOPPED:
                with suppress(Unavailable):
                    concurrency.run(lease.renew(queues))
            if select.select([sys.stdin], [], [], INTERVAL)[0]:
                return


if __name__ == "__main__":
    main()

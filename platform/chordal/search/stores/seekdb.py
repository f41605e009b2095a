"""Running seekdb, OceanBase's embedded edition, for all the processes that share a folder.

The program comes with pylibseekdb. That library would start it with an empty environment, and so
with its telemetry on, since only a variable turns that off. So it is started here, under the same
two file locks. It listens on no port, and it ends once no process holds the lock for clients.
"""

import fcntl
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

import pymysql  # type: ignore[import-untyped]

from chordal.core.errors import Unavailable
from chordal.process import file_lock

START_SECONDS = 120
_OPTIONS = "--embedded --nodaemon --log-level=WARN"
_SIZES = "--parameter memory_budget=1G --parameter log_disk_size=2G"
_READY = "SELECT 1 FROM oceanbase.V$OB_SERVER_STAT WHERE START_SERVICE_TIME > 0"


class Seekdb:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._program = str(files("pylibseekdb") / "seekdb")
        (folder / "run").mkdir(parents=True, exist_ok=True)
        with ExitStack() as opened:
            clients = opened.enter_context((folder / "run" / "seekdb.clients").open("ab"))
            fcntl.flock(clients, fcntl.LOCK_SH)
            # A socket's path may have only about 100 bytes.
            link = Path(opened.enter_context(TemporaryDirectory(prefix="chordal-")), "run")
            link.symlink_to(folder / "run")
            self._socket = str(link / "sql.sock")
            self._opened = opened.pop_all()

    def connect(self, **options: Any) -> Any:
        """Return a PyMySQL connection. Start seekdb first if it has not started, or has died."""
        with file_lock(self.folder / "run" / "seekdb.startup"):
            if not self._is_ready():
                self._start()
        # seekdb starts with an empty database named `test`.
        return pymysql.connect(unix_socket=self._socket, user="root", database="test", **options)

    def _is_ready(self) -> bool:
        # On a socket of our own, since PyMySQL leaves its own open when it can't connect.
        with suppress(OSError, pymysql.Error), socket.socket(socket.AF_UNIX) as probe:
            probe.connect(self._socket)
            connection = pymysql.connect(user="root", read_timeout=30, defer_connect=True)
            connection.connect(probe)
            with connection:
                return bool(connection.cursor().execute(_READY))
        return False

    def _start(self) -> None:
        process = subprocess.Popen(
            [self._program, f"--base-dir={self.folder}", *_OPTIONS.split(), *_SIZES.split()],
            env={"TELEMETRY_ENABLED": "false"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Other processes may still need it after a Ctrl-C here.
        )
        Thread(target=process.wait, name="seekdb", daemon=True).start()
        deadline = time.monotonic() + START_SECONDS
        while not self._is_ready():
            if process.returncode is not None or time.monotonic() > deadline:
                raise Unavailable(f"seekdb did not start. See {self.folder / 'log'}.")
            time.sleep(0.05)

    def close(self) -> None:
        self._opened.close()

"""The embedded Redis. It keeps its program and password, and its port while that is free."""

import json
import signal
from pathlib import Path
from typing import Any

from chordal.core.errors import Unavailable
from chordal_workers.embedded.membership import log_file, write_privately
from chordal_workers.embedded.supervisor import Ready, Service
from chordal_workers.redis_server import RedisServer, bundled, free_port, installed, is_free


def service(home: Path) -> Service:
    file = home / "stack" / "address.json"
    kept: dict[str, Any] = (
        json.loads(file.read_text()) if file.exists() else {"program": installed()}
    )
    server = RedisServer(home / "redis", kept.get("port"), kept.get("password"))
    server.log = log_file(home, "redis")
    # Not what PATH has today: Valkey and older versions can't read a newer Redis's files.
    server.program = kept.get("program") or bundled()
    if not Path(server.program).exists():
        raise Unavailable(
            f"This project's Redis files were written by {server.program}, which is gone. "
            f"Install it again, or name one that is at least as new in {file}."
        )
    server.stop_stray()
    if not is_free(server.port):
        server.port = free_port()
    write_privately(file, kept | {"port": server.port, "password": server.password})

    def run(ready: Ready) -> None:
        server.start(detached=False)
        signal.signal(signal.SIGTERM, lambda *_: server.shut_down())
        ready({"url": server.url})
        server.process.wait()

    return Service("Redis", run, server.log, grace=60)

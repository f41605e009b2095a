"""The embedded Redis. It keeps its password, and its port while that is free."""

import json
import signal
from pathlib import Path

from chordal_workers.embedded.membership import log_file, write_privately
from chordal_workers.embedded.supervisor import Ready, Service
from chordal_workers.redis_server import RedisServer, bundled, free_port, is_free


def service(home: Path) -> Service:
    file = home / "stack" / "address.json"
    server = RedisServer(home / "redis", **(json.loads(file.read_text()) if file.exists() else {}))
    server.log = log_file(home, "redis")
    # Never what PATH has today: Valkey and older versions can't read a newer Redis's files.
    server.program = bundled()
    server.stop_stray()
    if not is_free(server.port):
        server.port = free_port()
    write_privately(file, {"port": server.port, "password": server.password})

    def run(ready: Ready) -> None:
        server.start(detached=False)
        signal.signal(signal.SIGTERM, lambda *_: server.shut_down())
        ready({"url": server.url})
        server.process.wait()

    return Service("Redis", run, server.log, grace=60)

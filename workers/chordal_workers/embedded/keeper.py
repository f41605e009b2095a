"""The background process that keeps the embedded Redis, or the pools, while they are in use."""

import gc
import json
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from chordal.core.errors import ChordalError, Unavailable
from chordal_workers.embedded.membership import Place, Report, log_file, try_lock, write_privately
from chordal_workers.embedded.supervisor import Ready, Service, Supervisor
from chordal_workers.redis_server import RedisServer, bundled, free_port, installed, is_free


def redis_service(home: Path) -> tuple[Service, str]:
    """Return the service that runs the project's Redis, and its URL."""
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
        ready({})
        server.process.wait()

    return Service("Redis", run, server.log, grace=60), server.url


KEEPER_LOCK = 3
"""The descriptor that the starting member passed on."""


def listen() -> list[int]:
    """Catch SIGTERM and SIGHUP from now on, and return the list that collects them."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    return signals


def keep(place: Place, services: list[Service], facts: Report, signals: list[int]) -> None:
    members = place.open("members")
    supervisor = Supervisor(private=[KEEPER_LOCK, members.fileno()])
    supervisor.add(services)
    told: Report | None = None
    gc.freeze()
    gc.enable()
    try:
        while signal.SIGTERM not in signals and not try_lock(members):
            if signal.SIGHUP in signals:
                signals.remove(signal.SIGHUP)
                supervisor.replace()
                told = None
            supervisor.tend(0.02)
            if (supervisor.ready or supervisor.error) and supervisor.reports != told:
                told = dict(supervisor.reports)
                error = {"error": supervisor.error} if supervisor.error else {}
                write_privately(place.report, facts | error | {"services": told})
    finally:
        supervisor.stop()
    os.dup(members.fileno())  # Newcomers must wait until this process has gone.


def main(name: str, home: Path) -> None:
    # Ctrl-C and a closing terminal must not reach it. Conda's `posix_spawn` can't start a session.
    os.setsid()
    os.closerange(KEEPER_LOCK + 1, 1024)  # Someone may be waiting for a pipe among them to close.
    os.set_inheritable(KEEPER_LOCK, False)
    gc.disable()  # Imports make no garbage, and looking for it takes a tenth of their time.
    place, orders = Place(home, name), json.load(sys.stdin)
    with ExitStack() as cleanup:
        try:
            if name == "redis":
                service, url = redis_service(home)
                keep(place, [service], {"url": url}, listen())
            else:
                from chordal_workers.embedded import pool_services

                signals = listen()  # Before it starts a Redis, which its death would leave running.
                services = cleanup.enter_context(pool_services.embedded(orders))
                keep(place, services, orders["facts"], signals)
        except ChordalError as error:
            write_privately(place.report, {"error": str(error)})
    os._exit(0)  # Tearing down so many modules would keep the last command waiting.


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

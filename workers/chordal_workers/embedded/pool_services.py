"""The three pools as supervised services."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from celery import signals

from chordal.config.settings import Settings
from chordal.interfaces import pid_file
from chordal_workers.celery.app import CONCURRENCY, serve
from chordal_workers.embedded.membership import Membership, Report, log_file
from chordal_workers.embedded.pools import reading
from chordal_workers.embedded.supervisor import Ready, Service

GRACE = {"tasks": 2, "capabilities": 10, "approvals": 2}
"""Seconds that each pool gets to stop. A call that is cut off may need a person."""
_OURS = ("__main__", "chordal", "chordal_workers", "chordal_capabilities")


def services(settings: Settings) -> list[Service]:
    """For `chordal up` with a Redis of the user's own."""
    return [Service(kind, partial(_run, settings, kind), grace=30) for kind in CONCURRENCY]


@contextmanager
def embedded(orders: Report) -> Iterator[list[Service]]:
    settings = Settings.load(_env_file=None, **orders["settings"])
    with Membership(settings.home, "redis") as redis:
        redis.enter()
        settings = settings.model_copy(update={"redis_url": redis.wait()["url"]})
        yield [
            Service(kind, partial(_run, settings, kind), log_file(settings.home, kind), GRACE[kind])
            for kind in CONCURRENCY
        ]


def _run(settings: Settings, kind: str, ready: Ready) -> None:
    gc.disable()  # As in the keeper, until the imports are done.
    before = reading(settings)

    def report(**_: object) -> None:
        gc.freeze()
        gc.enable()
        modules = _project_modules(settings.project_file.parent) if kind == "capabilities" else []
        read = reading(settings, modules)
        read["files"] |= before["files"]  # An edit during the start counts as unread.
        ready({"read": read})

    signals.worker_ready.connect(report, weak=False)
    serve(settings, kind, events=pid_file.find(settings) is not None)


def _project_modules(folder: Path) -> list[str]:
    files = [
        getattr(module, "__file__", None)
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in (*_OURS, *sys.stdlib_module_names)
    ]
    own = [file for file in files if isinstance(file, str) and file.startswith(f"{folder}/")]
    return [file for file in own if "site-packages" not in file]

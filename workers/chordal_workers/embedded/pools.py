"""The three pools as supervised services."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from celery import signals

from chordal.interfaces import standing
from chordal.settings import Settings
from chordal_workers.celery_app import CONCURRENCY, serve
from chordal_workers.embedded import agreement, join
from chordal_workers.embedded.membership import Report, log_file
from chordal_workers.embedded.supervisor import Ready, Service

GRACE = {"tasks": 2, "capabilities": 10, "approvals": 2}
"""A turn that is cut off is simply taken again, but a call may then need a person."""


def services(settings: Settings) -> list[Service]:
    """For `chordal up` with a Redis of the user's own."""
    return [Service(kind, partial(_run, settings, kind), grace=30) for kind in CONCURRENCY]


@contextmanager
def embedded(orders: Report) -> Iterator[list[Service]]:
    settings = Settings.load(_env_file=None, **orders["settings"])
    with join(settings, workers=False) as url:
        settings = settings.model_copy(update={"redis_url": url})
        yield [
            Service(kind, partial(_run, settings, kind), log_file(settings.home, kind), GRACE[kind])
            for kind in CONCURRENCY
        ]


def _run(settings: Settings, kind: str, ready: Ready) -> None:
    gc.disable()  # As in the keeper, until the imports are done.
    files = agreement.stamps(agreement.rule_files(settings))

    def report(**_: object) -> None:
        gc.freeze()
        gc.enable()
        code = agreement.stamps(_project_modules(settings.project_file.parent))
        ready({"files": files | code} if kind == "capabilities" else {})

    signals.worker_ready.connect(report, weak=False)
    serve(settings, kind, events=standing.find(settings) is not None)


def _project_modules(folder: Path) -> list[str]:
    files = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
    return [
        file
        for file in files
        if isinstance(file, str) and file.startswith(f"{folder}/") and "site-packages" not in file
    ]

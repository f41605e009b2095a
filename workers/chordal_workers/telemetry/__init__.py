"""OpenTelemetry. It watches a worker's parts from outside, and loads only if it is configured."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from dotenv import dotenv_values

from chordal.config.settings import ENV_FILES
from chordal.core.catalog import Search
from chordal.core.errors import InvalidInput
from chordal.core.model import Models
from chordal.engine.stores import Stores
from chordal.ledger.ledger import Ledger
from chordal.ledger.timers import Outbox
from chordal_workers.background import DueHandler


class Telemetry:
    """The places where a worker can be watched. This one hands each part back as it is."""

    tracing = False
    ledger: type[Ledger] = Ledger
    outbox: type[Outbox] = Outbox

    def message(
        self, headers: Mapping[str, Any], properties: Mapping[str, Any]
    ) -> AbstractContextManager[object]:
        """Around the handling of one message."""
        return nullcontext()

    def models(self, models: Models) -> Models:
        return models

    def search(self, search: Search) -> Search:
        return search

    def watch(self, stores: Stores, queues: Sequence[str], due: dict[str, DueHandler]) -> None:
        pass


def start(cleanup: ExitStack) -> Telemetry:
    """Call it in the process that does the work: exporters have threads, which a fork loses."""
    if not _configured():
        return Telemetry()
    try:
        from chordal_workers.telemetry import exporting
    except ImportError:
        raise InvalidInput(
            "The OTEL_* variables name an exporter, which needs an extra: "
            "install Chordal as `chordal[otel]`. To go without, set OTEL_SDK_DISABLED=true."
        ) from None
    return exporting.start(cleanup)


def _configured() -> bool:
    """Also leaves the environment, which is all that the SDK reads, with the usual defaults."""
    environ = os.environ
    for file in reversed(ENV_FILES):
        for name, value in dotenv_values(file, encoding="utf-8-sig").items():
            if name.startswith("OTEL_") and value and not environ.get(name):
                environ[name] = value
    if environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    exporters = []
    for signal in ("TRACES", "METRICS"):
        name, own = f"OTEL_{signal}_EXPORTER", f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"
        if not environ.get(name) and any(map(environ.get, (own, "OTEL_EXPORTER_OTLP_ENDPOINT"))):
            environ[name] = "otlp"
        exporters.append(environ.get(name, "").strip().lower())
    return not set(exporters) <= {"", "none"}

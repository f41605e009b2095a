"""Setting the SDK up from the standard variables, and putting the watchers in place."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from threading import Thread
from time import time
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk._configuration import _OTelSDKConfigurator
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider

from chordal import concurrency
from chordal.core.catalog import Search
from chordal.core.errors import InvalidInput
from chordal.core.model import Models
from chordal.engine.stores import Stores
from chordal.ledger import celery_messages
from chordal_workers.background import DueHandler
from chordal_workers.telemetry import Telemetry, instruments, spans
from chordal_workers.telemetry.spans import WatchedModels, WatchedOutbox, WatchedSearch

FLUSH_SECONDS = 1.5


class Exporting(Telemetry):
    tracing = True
    message = staticmethod(spans.message_span)
    ledger = spans.WatchedLedger
    outbox = WatchedOutbox

    def models(self, models: Models) -> Models:
        return WatchedModels(models)

    def search(self, search: Search) -> Search:
        return WatchedSearch(search)

    def watch(self, stores: Stores, queues: Sequence[str], due: dict[str, DueHandler]) -> None:
        instruments.secrets = stores.ledger.secrets
        for cause in ("lost", "deadline"):
            due[cause] = partial(_recover, stores, cause, due[cause])
        if celery_messages.APPROVALS in queues:  # The one pool that never scales to zero.
            for name, unit, read in _GAUGES:
                instruments.meter.create_observable_gauge(name, [partial(read, stores)], unit)


def start(cleanup: ExitStack) -> Telemetry:
    # `opentelemetry-instrument` may have set the SDK up already.
    if not isinstance(trace.get_tracer_provider(), TracerProvider):
        _configure()
    traces, meters = trace.get_tracer_provider(), metrics.get_meter_provider()
    assert isinstance(traces, TracerProvider)
    cleanup.callback(_flush, [traces, *([meters] if isinstance(meters, MeterProvider) else [])])
    spans.install_ids(traces)
    spans.instrument_celery()
    return Exporting()


def _flush(providers: Sequence[Any]) -> None:
    """Export what is left, within a time limit. A forked worker ends without `atexit`."""
    threads = [Thread(target=provider.force_flush, daemon=True) for provider in providers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(FLUSH_SECONDS)


def _configure() -> None:
    environ = os.environ
    environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = (
        environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    )
    attributes = environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    if not environ.get("OTEL_SERVICE_NAME") and "service.name" not in attributes:
        environ["OTEL_SERVICE_NAME"] = "chordal"
    try:
        _OTelSDKConfigurator().configure()  # type: ignore[no-untyped-call]
    except (RuntimeError, ValueError) as error:
        hint = " gRPC needs opentelemetry-exporter-otlp-proto-grpc." if "grpc" in str(error) else ""
        raise InvalidInput(f"The OTEL_* variables can't be used: {error}.{hint}") from None


async def _recover(stores: Stores, cause: str, handler: DueHandler, subject: str) -> None:
    task_id = subject.split("|", 2)[2]
    progress = await stores.queries.task(task_id)
    with trace.use_span(
        spans.task_span(progress) if progress else trace.INVALID_SPAN, False, False, False
    ):
        await handler(subject)
    instruments.recoveries.add(1, {"chordal.cause": cause})


def _open_holds(stores: Stores, _: CallbackOptions) -> Iterator[Observation]:
    yield Observation(concurrency.run(stores.queries.counts())["holds"])


def _oldest_hold(stores: Stores, _: CallbackOptions) -> Iterator[Observation]:
    oldest = concurrency.run(stores.queries.open_holds(None, 0, 1))
    yield Observation(max(0.0, time() - oldest[0].created_at.timestamp()) if oldest else 0.0)


def _queued(stores: Stores, _: CallbackOptions) -> Iterator[Observation]:
    for queue in concurrency.run(stores.queue_names()):
        length = concurrency.run(stores.ledger.queues.load(queue))["queued"]
        yield Observation(length, {"chordal.queue": queue})


_GAUGES = (
    ("chordal.holds.open", "{hold}", _open_holds),
    ("chordal.holds.oldest_age", "s", _oldest_hold),
    ("chordal.queue.length", "{message}", _queued),
)

"""The trace that a submitter is in. Workers export theirs from `chordal_workers.telemetry`."""

import sys


def current_trace() -> dict[str, str]:
    """W3C headers for the current span. A process that doesn't trace imports nothing for this."""
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return headers

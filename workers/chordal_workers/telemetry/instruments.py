"""The tracer and the metrics, and the one way in which content reaches a span."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from pydantic_core import to_jsonable_python

from chordal.core.limits import Usage
from chordal.core.record import as_text
from chordal.core.secrets import Secrets

MAX_CONTENT_CHARS = 32_000
_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
capturing = os.environ.get(_CAPTURE, "").strip().lower() in ("true", "span_only", "span_and_event")
secrets = Secrets()
"""The worker's, once it knows them."""

tracer = trace.get_tracer("chordal")
meter = metrics.get_meter("chordal")


def _seconds(name: str, least: float, factor: int = 2) -> metrics.Histogram:
    bounds = [least * factor**power for power in range(14)]
    return meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=bounds)


tasks = meter.create_counter("chordal.tasks", "{task}")
task_time = _seconds("chordal.task.duration", 0.05, 4)
queue_wait = _seconds("chordal.queue.wait", 0.001, 3)
search_time = _seconds("chordal.search.duration", 0.001)
search_hits = meter.create_histogram(
    "chordal.search.hits", "{capability}", explicit_bucket_boundaries_advisory=[0, 1, 2, 5, 10, 20]
)
call_time = _seconds("chordal.call.duration", 0.001, 3)
model_time = _seconds("gen_ai.client.operation.duration", 0.01)
tokens = meter.create_histogram(
    "gen_ai.client.token.usage",
    "{token}",
    explicit_bucket_boundaries_advisory=[4**power for power in range(14)],
)
cost = meter.create_counter("chordal.cost", "{USD}")
recoveries = meter.create_counter("chordal.lease.recoveries", "{step}")


def usage_attributes(usage: Usage) -> dict[str, int | float]:
    attributes: dict[str, int | float] = {
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }
    return attributes if usage.cost is None else attributes | {"chordal.cost": usage.cost}


def capture(span: Span, name: str, content: Any) -> None:
    if capturing and span.is_recording():
        span.set_attribute(name, _text(content))


def _text(content: Any) -> str:
    clean = secrets.redact(to_jsonable_python(content, fallback=str))
    return as_text(clean)[:MAX_CONTENT_CHARS]


def fail(span: Span, type: str, message: str) -> None:
    """An error's message often quotes a prompt or an argument, so it counts as content."""
    span.set_attribute("error.type", type)
    span.set_status(StatusCode.ERROR, _text(message) if capturing else None)


@contextmanager
def span(
    name: str,
    attributes: dict[str, Any],
    kind: SpanKind = SpanKind.INTERNAL,
    parent: Context | None = None,
) -> Iterator[Span]:
    with tracer.start_as_current_span(
        name,
        parent,
        kind=kind,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        try:
            yield current
        except Exception as error:
            fail(current, type(error).__name__, str(error))
            raise

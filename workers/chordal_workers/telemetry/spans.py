"""The spans and metrics of a task, its steps, its requests and its holds.

No process lives as long as a task may, so none holds a task's span open. Its ids follow from
the task's id and the submitter's context. Each step names it as its parent, and the worker that
archives the task exports it.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from typing import Any

from celery import signals
from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic_core import to_json

from chordal.core import journal
from chordal.core.call import CallSpec
from chordal.core.catalog import Catalog, Match, Search
from chordal.core.events import JournalEvent, Retried, Returned, Submitted
from chordal.core.limits import Usage
from chordal.core.messages import Message, ModelRequest, Text, ToolCall, ToolResult
from chordal.core.model import ModelReply, Models, ModelSettings
from chordal.core.task import State
from chordal.core.task_state import TaskState
from chordal.ledger import celery_messages
from chordal.ledger.ledger import Ledger
from chordal.ledger.records import Claim, Grant
from chordal.ledger.timers import Outbox
from chordal.process import TRACE_HEADERS
from chordal_workers.telemetry import instruments
from chordal_workers.telemetry.instruments import tracer

logger = logging.getLogger(__name__)

_w3c = TraceContextTextMapPropagator()
_starting: ContextVar[str | None] = ContextVar("starting", default=None)
_provider: TracerProvider


def _ids(task_id: str) -> tuple[int, int]:
    digest = sha256(task_id.encode()).digest()
    return int.from_bytes(digest[:16]), int.from_bytes(digest[16:24])


class _Ids(IdGenerator):
    def __init__(self, usual: IdGenerator) -> None:
        self._usual = usual

    def generate_trace_id(self) -> int:
        task_id = _starting.get()
        return _ids(task_id)[0] if task_id else self._usual.generate_trace_id()

    def generate_span_id(self) -> int:
        task_id = _starting.get()
        return _ids(task_id)[1] if task_id else self._usual.generate_span_id()


def install_ids(provider: TracerProvider) -> None:
    global _provider
    _provider = provider
    provider.id_generator = _Ids(provider.id_generator)  # type: ignore[assignment]


def stand_in(task_id: str, submitter: Mapping[str, str]) -> Span:
    """Has the ids of the task's span, and the same sampling decision in every worker."""
    return _stand_in(task_id, tuple(submitter.items()))


@lru_cache(maxsize=4096)
def _stand_in(task_id: str, submitter: tuple[tuple[str, str], ...]) -> Span:
    context = _w3c.extract(dict(submitter), Context())
    parent = trace.get_current_span(context).get_span_context()
    trace_id, span_id = _ids(task_id)
    trace_id = parent.trace_id or trace_id
    decision = _provider.sampler.should_sample(context, trace_id, "invoke_agent").decision
    sampled = decision is Decision.RECORD_AND_SAMPLE
    flags = TraceFlags(TraceFlags.SAMPLED if sampled else TraceFlags.DEFAULT)
    return NonRecordingSpan(SpanContext(trace_id, span_id, True, flags, parent.trace_state))


def task_span(progress: TaskState) -> Span:
    return stand_in(progress.task.id, _submitter(progress))


def start_task_span(progress: TaskState, name: str, attributes: dict[str, Any]) -> Span:
    context = _w3c.extract(_submitter(progress), Context())
    token = _starting.set(progress.task.id)
    try:
        return tracer.start_span(
            name, context, attributes=attributes, start_time=nanoseconds(progress.created)
        )
    finally:
        _starting.reset(token)


def _submitter(progress: TaskState) -> Mapping[str, str]:
    first = progress.events[0]
    return first.trace if isinstance(first, Submitted) else {}


def nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)


@dataclass
class _Message:
    queue: str
    spans: ExitStack = field(default_factory=ExitStack)
    call: tuple[trace.Span, CallSpec] | None = None


_handling: ContextVar[_Message | None] = ContextVar("handling", default=None)


@contextmanager
def message_span(headers: Mapping[str, Any], properties: Mapping[str, Any]) -> Iterator[None]:
    """The span that Celery's instrumentation would make, under the span of the message's task."""
    name, queue = headers.get("task"), properties.get("delivery_info", {}).get("routing_key", "")
    submitter = {key: value for key in TRACE_HEADERS if isinstance(value := headers.get(key), str)}
    facts = {
        "celery.action": "run",
        "celery.task_name": str(name),
        "messaging.destination": queue,
        "messaging.message.id": str(headers.get("id")),
    }
    is_step = name in celery_messages.STEPS
    if is_step or name in (*celery_messages.SUBMISSIONS, celery_messages.DELIVER):
        task_id = facts["chordal.task.id"] = str(headers.get("parent_id" if is_step else "id"))
        parent = trace.set_span_in_context(stand_in(task_id, submitter))
    else:
        parent = propagate.extract(submitter)
    message = _Message(queue)
    _handling.set(message)
    with instruments.span(f"run/{name}", facts, trace.SpanKind.CONSUMER, parent), message.spans:
        yield


def _on_failure(exception: BaseException, **_: Any) -> None:
    """Celery catches an admin task's error before its span can see it."""
    instruments.fail(trace.get_current_span(), type(exception).__name__, str(exception))


def instrument_celery() -> None:
    """Trace the Celery tasks that a worker sends. Those that it runs have `message_span`."""
    stock = CeleryInstrumentor()  # type: ignore[no-untyped-call]
    if not stock.is_instrumented_by_opentelemetry:
        stock.instrument()
    for name in ("prerun", "postrun", "failure", "retry"):
        getattr(signals, f"task_{name}").disconnect(getattr(stock, f"_trace_{name}"))
    signals.task_failure.connect(_on_failure)


class WatchedLedger(Ledger):
    async def claim_turn(
        self, task_id: str, step: str, grant: Grant | None = None
    ) -> tuple[Claim, TaskState] | None:
        if claimed := await super().claim_turn(task_id, step, grant):
            trace.get_current_span().set_attribute("chordal.step", step)
            # The transition that wrote the last event also queued this turn.
            last = claimed[1].events[-1]
            backoff = last.seconds if isinstance(last, Retried) else 0
            _waited(celery_messages.TASKS, last.at + backoff)
        return claimed

    async def claim_call(
        self, task_id: str, step: str, grant: Grant | None = None
    ) -> tuple[Claim, CallSpec] | None:
        claimed, message = await super().claim_call(task_id, step, grant), _handling.get()
        if claimed and message:
            spec = claimed[1]
            # Other calls have waited for other things.
            fresh = spec.state is None and not spec.approval.granted
            if fresh and (sent := await self.queries.calls_sent_at(task_id)):
                _waited(message.queue, sent)
            facts = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": spec.capability,
                "gen_ai.tool.type": "function",
                "gen_ai.tool.call.id": journal.step_id(task_id, step),
                "chordal.task.id": task_id,
                "chordal.step": step,
            }
            name = f"execute_tool {spec.capability}"
            span = message.spans.enter_context(instruments.span(name, facts))
            instruments.capture(span, "gen_ai.tool.call.arguments", spec.arguments)
            message.call = span, spec
        return claimed

    async def finish_call(
        self, task_id: str, result: JournalEvent, *rest: Any, **options: Any
    ) -> bool:
        if not await super().finish_call(task_id, result, *rest, **options):
            return False
        message = _handling.get()
        if message and message.call and isinstance(result, Returned) and result.seconds is not None:
            span, spec = message.call
            labels = {"gen_ai.tool.name": spec.capability}
            instruments.capture(span, "gen_ai.tool.call.result", result.content)
            if result.error:
                instruments.fail(span, "CallError", result.content)
                labels["error.type"] = "CallError"
            instruments.call_time.record(result.seconds, labels)
        return True


def _waited(queue: str, since: float) -> None:
    instruments.queue_wait.record(max(0.0, time.time() - since), {"chordal.queue": queue})


_FINISH = {"complete": "stop", "truncated": "length", "refused": "content_filter"}


class WatchedModels:
    def __init__(self, models: Models) -> None:
        self._models = models

    def resolve(self, name: str | None) -> str:
        return self._models.resolve(name)

    def settings(self, name: str) -> ModelSettings:
        return self._models.settings(name)

    def has_price(self, name: str) -> bool:
        return self._models.has_price(name)

    def estimate(self, request: ModelRequest) -> tuple[Usage, Usage]:
        return self._models.estimate(request)

    def server(self, name: str) -> str:
        return self._models.server(name)

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None] | None = None
    ) -> ModelReply:
        entry = self._models.settings(request.model)
        model = entry.model or request.model
        labels = {
            "gen_ai.operation.name": "chat",
            # The protocol's maker, whoever serves it.
            "gen_ai.provider.name": "anthropic" if entry.api == "messages" else "openai",
            "gen_ai.request.model": model,
            "chordal.model": request.model,
        }
        start = time.monotonic()
        with instruments.span(f"chat {model}", labels, SpanKind.CLIENT) as span:
            if instruments.capturing:
                instruments.capture(span, "gen_ai.input.messages", [*map(_parts, request.messages)])
            try:
                reply = await self._models.complete(request, on_text)
                _describe(span, labels, reply)
            except Exception as error:
                labels = labels | {"error.type": type(error).__name__}
                raise
            finally:
                instruments.model_time.record(time.monotonic() - start, labels)
        return reply


def _describe(span: Span, labels: dict[str, str], reply: ModelReply) -> None:
    usage = reply.usage
    finish = "tool_call" if reply.calls and reply.finish == "complete" else _FINISH[reply.finish]
    span.set_attribute("gen_ai.response.finish_reasons", [finish])
    span.set_attribute("gen_ai.response.model", reply.model)
    span.set_attributes(instruments.usage_attributes(usage))
    for type, count in (("input", usage.prompt_tokens), ("output", usage.completion_tokens)):
        instruments.tokens.record(count, labels | {"gen_ai.token.type": type})
    if usage.cost is not None:
        instruments.cost.add(usage.cost, labels)
    if instruments.capturing:
        message = _parts(reply.message) | {"finish_reason": finish}
        instruments.capture(span, "gen_ai.output.messages", [message])


def _parts(message: Message) -> dict[str, Any]:
    """A message in the conventions' form."""
    parts = []
    for part in message.parts:
        match part:
            case Text(text):
                parts.append({"type": "text", "content": text})
            case ToolCall(id, name, arguments):
                sent = to_json(arguments).decode()
                parts.append({"type": "tool_call", "id": id, "name": name, "arguments": sent})
            case ToolResult(id, text):
                parts.append({"type": "tool_call_response", "id": id, "response": text})
    return {"role": message.role, "parts": parts}


class WatchedSearch:
    def __init__(self, search: Search) -> None:
        self._search = search

    def __getattr__(self, name: str) -> Any:
        return getattr(self._search, name)

    def search(self, catalog: Catalog, query: str, *rest: Any, **options: Any) -> list[Match]:
        facts = {"gen_ai.operation.name": "retrieval", "gen_ai.data_source.id": "capabilities"}
        start = time.monotonic()
        with instruments.span("retrieval capabilities", facts) as span:
            instruments.capture(span, "gen_ai.retrieval.query.text", query)
            matches = self._search.search(catalog, query, *rest, **options)
            span.set_attribute("chordal.search.matches", [match.name for match in matches])
            instruments.search_time.record(time.monotonic() - start)
            instruments.search_hits.record(len(matches))
        return matches


class WatchedOutbox(Outbox):
    async def purge(self, tasks: Sequence[TaskState]) -> list[TaskState]:
        """Only one worker purges a task, so it is reported once, however it ended."""
        purged = await super().purge(tasks)
        for progress in purged:
            _report(progress)
        return purged


def _report(progress: TaskState) -> None:
    task, outcome, end = progress.task, progress.outcome, progress.events[-1].at
    assert outcome
    labels = {"gen_ai.agent.name": task.agent.name, "chordal.outcome": outcome.state.value}
    instruments.tasks.add(1, labels)
    instruments.task_time.record(end - progress.created, labels)
    facts = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": "chordal",
        "gen_ai.conversation.id": task.request.conversation,
        "chordal.task.id": task.id,
        "chordal.task.origin": task.origin and task.origin.id,
        "chordal.tenant": task.request.tenant,
        "chordal.turns": progress.turns,
        **instruments.usage_attributes(progress.usage),
    }
    known = {name: value for name, value in facts.items() if value is not None}
    span = start_task_span(progress, f"invoke_agent {task.agent.name}", labels | known)
    if outcome.state is State.FAILED:
        instruments.fail(span, "TaskFailed", outcome.error or "")
    for event in progress.find(Retried):
        if not event.inherited:
            cause = {"chordal.step": event.step, "chordal.cause": event.cause}
            span.add_event("retried", cause, nanoseconds(event.at))
    with trace.use_span(span):
        _holds(progress)
        logger.info("Task %s %s.", task.id, outcome.state, extra={"task_id": task.id})
    span.end(nanoseconds(end))


def _holds(progress: TaskState) -> None:
    for hold in progress.holds.values():
        if hold.task_id != progress.task.id or not (decision := progress.decisions.get(hold.id)):
            continue
        facts = {
            "chordal.task.id": hold.task_id,
            "chordal.step": hold.step,
            "chordal.hold.id": hold.id,
            "chordal.hold.kind": hold.kind,
            "chordal.hold.verdict": decision.verdict,
            **({"gen_ai.tool.name": hold.capability} if hold.capability else {}),
        }
        start = nanoseconds(hold.created_at.timestamp())
        span = instruments.tracer.start_span(
            f"hold {hold.kind}", attributes=facts, start_time=start
        )
        instruments.capture(span, "chordal.hold.decision", decision)
        span.end(max(start, nanoseconds(decision.at.timestamp())))

"""`chordal.run` as a stock Celery client sends it, its ending, and the submitter's own chords.

Celery lets a chord's keys expire after a day, and then never fires its body. A hold may last
much longer. Persisting the keys once is not enough: each member that ends sets the expiry again.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.exceptions import Ignore, TaskRevokedError
from kombu.utils.json import dumps
from pydantic_core import from_json, to_json

from chordal import concurrency
from chordal.core.errors import IdInUse, InvalidInput, TaskCancelled, TaskFailed
from chordal.core.plan import Plan
from chordal.core.task import Request
from chordal.engine import files, lifecycle
from chordal.engine.stores import Stores
from chordal.ledger import celery_messages
from chordal.ledger.records import Grant
from chordal.process import TRACE_HEADERS

if TYPE_CHECKING:
    from chordal_workers.worker import Worker

CHORDS = "chords"
KEEP_SECONDS = 7 * 24 * 3600


async def watch_chords(stores: Stores, headers: Mapping[str, Any]) -> None:
    own = [headers["group"]] if headers.get("chord") and headers.get("group") else []
    outer = _group_ids([headers.get(name) for name in celery_messages.NO_CANVAS])
    if groups := sorted({*own, *outer}):
        await stores.due.add(CHORDS, to_json([headers["id"], groups]).decode(), 0)


async def renew_chords(stores: Stores, subject: str) -> None:
    task_id, groups = from_json(subject)
    if (admitted := await stores.queries.admitted_at(task_id)) is None:
        return await stores.due.remove(CHORDS, subject)
    results = stores.ledger.results
    # A chord with a group among its members reads their results back one by one.
    saved = [from_json(group)["result"] for group in await results.groups(groups)]
    await results.keep(groups, _strings(saved), KEEP_SECONDS)
    now = await stores.ledger.now()
    return await stores.due.add(CHORDS, subject, now + min(300, max(1, (now - admitted) / 10)))


def _group_ids(value: Any) -> Iterator[str]:
    """The groups that later steps of a workflow are members of."""
    if isinstance(value, list):
        for signature in value:
            yield from _group_ids(signature)
    elif isinstance(value, dict):
        options = value.get("options") or {}
        if group := options.get("group_id"):
            yield group
        yield from _group_ids([options.get("chord"), options.get("chain")])
        if value.get("subtask_type"):
            yield from _group_ids([value["kwargs"].get(part) for part in ("body", "tasks")])


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


_KEPT_HEADERS = ("id", "root_id", "parent_id", "group", "group_index", "stamped_headers", "stamps")


async def arrive(
    worker: "Worker",
    headers: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    grant: Grant | None = None,
) -> None:
    """Admit a submitted task, and run its first turn.

    `headers` includes the message's `properties`, callbacks, errbacks, chain and chord.
    """
    task_id, stores = headers["id"], worker.stores
    awaited = worker.task_events.watching or any(map(headers.get, celery_messages.NO_CANVAS))
    deliver = _delivery(headers) if awaited else b""
    if headers.get("admitted"):
        if deliver:
            await stores.ledger.attach(task_id, deliver)
        return await worker.turns.take(task_id, "1", grant)
    read = plan_from if headers["task"] == celery_messages.RUN_PLAN else request_from
    message_id = str(headers["properties"]["delivery_tag"])
    try:
        task = lifecycle.bind(await stores.catalog.as_delivered(), task_id, read(args, kwargs))
        task = await files.attach_patiently(stores, task)
    except InvalidInput:
        if not (await stores.queries.knows(task_id) or await stores.is_archived(task_id)):
            raise
        request = None  # It may have been redelivered after the catalog changed.
    else:
        request = task.request
        if not await stores.is_archived(task_id):
            trace = {name: headers[name] for name in TRACE_HEADERS if headers.get(name)}
            scope = lifecycle.scope_of(task, headers.get("root_id"), trace)
            with suppress(IdInUse):
                await worker.turns.start(task.replace(message_id=message_id), scope, deliver)
                return await watch_chords(stores, headers) if deliver else None
    await lifecycle.settle_repeat(stores, task_id, message_id, request, deliver)
    return await worker.turns.take(task_id, "1")


def request_from(args: Sequence[Any], kwargs: dict[str, Any]) -> Request:
    """A chain or chord puts the previous result before the task's own prompt, if it has one."""
    parts = [kwargs.get("prompt"), *map(_as_text, reversed(args))]
    if all(isinstance(part, str | None) for part in parts):
        kwargs = kwargs | {"prompt": "\n\n".join(filter(None, parts)) or None}
    return Request.parse(kwargs, celery_messages.RUN)


def plan_from(args: Sequence[Any], kwargs: dict[str, Any]) -> Request:
    """The plan is the last positional argument, or `plan`, or its fields stand among the rest."""
    rest = dict(kwargs)
    own = {name: rest.pop(name) for name in Plan.model_fields if name in rest}
    given = rest.pop("plan", _output(args[-1]) if args and "calls" not in own else {})
    whole = isinstance(given, dict) and "capability" not in given
    fields = given if whole else {"calls": [given] if isinstance(given, dict) else given}
    return Request.parse(rest | {"plan": fields | own}, celery_messages.RUN_PLAN)


def _as_text(value: Any) -> str | None:
    value = [*map(_output, value)] if isinstance(value, list) else _output(value)
    return value if isinstance(value, str | None) else to_json(value, fallback=str).decode()


def _output(value: Any) -> Any:
    keys = value.keys() - {"files"} if isinstance(value, dict) else None
    is_result = keys == {"id", "output", "turns", "usage"}
    return value["output"] if is_result else value


def _delivery(headers: Mapping[str, Any]) -> bytes:
    kept = {name: headers.get(name) for name in (*_KEPT_HEADERS, *TRACE_HEADERS)}
    canvas = {name: headers.get(name) for name in celery_messages.NO_CANVAS}
    kept = {name: value for name, value in kept.items() if value is not None}
    kept |= {
        "task": celery_messages.DELIVER,
        "shadow": headers["task"],
        "attached": any(canvas.values()),
    }
    return celery_messages.envelope(
        celery_messages.TASKS, kept, dumps(((time.time(),), {}, canvas)).encode()
    )


async def announce(worker: "Worker", task_id: str, started: float) -> dict[str, Any] | None:
    """Tell Flower how a task ended. Returns its result, or raises as it did."""
    tell = partial(worker.task_events.send, uuid=task_id)
    try:
        result = await worker.stores.result(task_id)
    except TaskCancelled:
        tell("task-revoked", terminated=True, signum=None, expired=False)
        raise
    except TaskFailed as error:
        tell("task-failed", exception=repr(error), traceback=None)
        raise
    tell("task-succeeded", result=repr(result)[:1024], runtime=time.time() - started)
    return result


def deliver(worker: "Worker", task: Any, started: float) -> dict[str, Any] | None:
    """Return or raise under the task's own id, so that Celery fires what was attached to it."""
    request = task.request
    try:
        return concurrency.run(announce(worker, request.id, started))
    except TaskCancelled as error:
        # Unlike `mark_as_revoked`, this also ends the rest of a chain, which would wait for ever.
        task.backend.mark_as_failure(
            request.id,
            TaskRevokedError(*error.args),
            None,
            request,
            call_errbacks=False,
            state="REVOKED",
        )
        raise Ignore from None

"""Celery's messages and results as they lie in Redis (message protocol 2, JSON).

The ledger pushes these from Lua, in the same script as the transition that causes them, so they
are encoded here and not by Celery. Tests hold them against what Celery itself would write.
"""

from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from secrets import token_hex
from typing import Any

from msgspec.json import Encoder
from pydantic_core import from_json, to_json

from chordal.core.call import CallSpec
from chordal.core.capability import DEFAULT_POOL, Definition
from chordal.core.errors import IdInUse, TaskCancelled, TaskFailed, failure_class
from chordal.core.hold import Hold
from chordal.core.journal import step_id
from chordal.core.task import Outcome, Request, Scope, State
from chordal.ledger.records import Route, Status
from chordal.migration import code_of

TASKS, CAPABILITIES, APPROVALS = "chordal.tasks", "chordal.capabilities", "chordal.approvals"
QUEUES = (TASKS, CAPABILITIES, APPROVALS)
RUN, TURN, CALL, HOLD, DELIVER = (
    f"chordal.{name}" for name in ("run", "turn", "call", "hold", "deliver")
)
RUN_PLAN = "chordal.run_plan"
SUBMISSIONS = (RUN, RUN_PLAN)
STEPS = (TURN, CALL, HOLD)
NO_CANVAS = {"callbacks": None, "errbacks": None, "chain": None, "chord": None}

_SENDER, _sent = token_hex(6), count()
_encode = Encoder().encode


@dataclass(frozen=True)
class Submission:
    """What a waiting `chordal.run` or `chordal.run_plan` message says of its task."""

    task_id: str
    workflow: str
    """The id of the first task of its Celery workflow, which may be its own."""
    tenant: str | None
    admitted: bool
    """Whether the ledger sent it, for a task that it has already."""
    user: str | None = None


def read_submission(message: bytes) -> Submission | None:
    """Return None if the message is not a submission."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # Anyone may have sent it.
        envelope = from_json(message)
        if (headers := envelope["headers"])["task"] in SUBMISSIONS:
            fields = from_json(b64decode(envelope["body"]))[1]
            # Either may be given as a number.
            tenant, user = (
                None if fields.get(n) is None else str(fields[n]) for n in ("tenant", "user")
            )
            workflow = headers.get("root_id") or headers["id"]
            return Submission(
                str(headers["id"]), str(workflow), tenant, "admitted" in headers, user
            )
    return None


def placement(message: bytes) -> dict[str, Any]:
    """Return what decides the lane of a message that is not a turn or a call.

    That is a submission's `tenant` and `priority`, or the `task` of a hold or a delivery.
    """
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # Anyone may have sent it.
        envelope = from_json(message)
        if (name := envelope["headers"]["task"]) in (HOLD, DELIVER):
            return {"task": str(envelope["headers"]["parent_id" if name == HOLD else "id"])}
        if name in SUBMISSIONS:
            fields = from_json(b64decode(envelope["body"]))[1]
            tenant, priority = fields.get("tenant"), fields.get("priority")
            return {
                "tenant": str(tenant)[:255] if isinstance(tenant, str | int) else None,
                "priority": max(-100, min(100, priority)) if type(priority) is int else None,
            }
    return {}


def queue_of(pool: str) -> str:
    return CAPABILITIES if pool == DEFAULT_POOL else f"{CAPABILITIES}.{pool}"


def pool_of(queue: str) -> str:
    return queue.removeprefix(CAPABILITIES).lstrip(".") or DEFAULT_POOL


def envelope(queue: str, headers: dict[str, Any], body: bytes, **marks: str) -> bytes:
    """`body` is a JSON array: the positional arguments, the keyword arguments and the canvas.
    `marks` are properties that lead the message, where a script can read them."""
    properties = {
        **marks,
        "correlation_id": headers["id"],
        "delivery_info": {"exchange": "", "routing_key": queue},
        "body_encoding": "base64",
        "delivery_tag": f"{_SENDER}-{next(_sent)}",
    }
    return _encode(
        {
            "properties": properties,
            "body": body,  # msgspec writes bytes in base64.
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": headers,
        }
    )


def run(scope: Scope, request: Request) -> bytes:
    """The first message of a task that is in the ledger already, and so needs no arguments."""
    headers = {
        "task": RUN_PLAN if request.plan else RUN,
        "id": scope.id,
        "root_id": scope.root_id or scope.id,
        "argsrepr": repr((request.text[:100],)),
        "kwargsrepr": repr(request.model_dump(include={"agent", "model"}, exclude_none=True)),
        "admitted": True,
    }
    body = to_json(((), {}, NO_CANVAS))
    return envelope(TASKS, headers | scope.trace, body, step=f"1|{scope.id}")


def turn(scope: Scope, step: str) -> Route:
    return Route(step, TASKS, TASKS, _step(TURN, TASKS, scope, step, None))


def call(scope: Scope, step: str, spec: CallSpec, definition: Definition) -> Route:
    queue = queue_of(definition.pool)
    message = _step(CALL, queue, scope, step, spec)
    return Route(step, queue, queue, message, spec, definition.timeout)


def held(scope: Scope, route: Route, hold: Hold) -> Route:
    """The same step, sent to be parked first."""
    message = _step(HOLD, APPROVALS, scope, route.step, route.call)
    resume = b"" if route.call or hold.is_for_budget else route.message
    return Route(
        route.step, route.queue, APPROVALS, message, route.call, route.timeout, hold, resume=resume
    )


def _step(name: str, queue: str, scope: Scope, step: str, spec: CallSpec | None) -> bytes:
    """A turn or a call is named at the head of its message, so that taking it claims the step."""
    headers: dict[str, Any] = {
        "task": name,
        "id": step_id(scope.id, step + ("-hold" if name == HOLD else "")),
        "root_id": scope.root_id or scope.id,
        "parent_id": scope.id,
        "argsrepr": repr((scope.id, step)),
        "kwargsrepr": "{}",
        **scope.trace,
    }
    canvas: dict[str, Any] = NO_CANVAS
    if spec:
        # A call is a member of its turn's chord, whose body is the next turn.
        number, _, position = step.partition(".")
        body = {"task": TURN, "args": (scope.id, str(int(number) + 1)), "immutable": True}
        canvas = NO_CANVAS | {"chord": body}
        headers["group"], headers["group_index"] = step_id(scope.id, number), int(position)
        # Flower shows this, so it has the arguments' names but not their values.
        headers["kwargsrepr"] = repr({"capability": spec.capability, "with": [*spec.arguments]})
    marks = {"step": f"{step}|{scope.id}"} if name != HOLD else {}
    return envelope(queue, headers, _encode(((scope.id, step), {}, canvas)), **marks)


def started(task_id: str) -> Status:
    return _status(task_id, "STARTED", None, None)


def finished(task_id: str, outcome: Outcome) -> Status:
    done = datetime.now(UTC).isoformat()
    if outcome.state is State.SUCCEEDED:
        return _status(task_id, "SUCCESS", outcome.result(task_id), done)
    status, module, kind = (
        ("REVOKED", "celery.exceptions", "TaskRevokedError")
        if outcome.state is State.CANCELLED
        else ("FAILURE", failure_class(outcome.code).__module__, TaskFailed.__name__)
    )
    error = {"exc_type": kind, "exc_module": module, "exc_message": [outcome.error]}
    return _status(task_id, status, error, done, outcome.code)


def _status(
    task_id: str, status: str, result: Any, done: str | None, code: str | None = None
) -> Status:
    meta = {"status": status, "result": result, "traceback": None, "children": []}
    if code:  # For a client without Chordal.
        meta["code"] = code
    return Status(task_id, to_json(meta | {"date_done": done, "task_id": task_id}))


def is_refusal(stored: bytes) -> bool:
    """Whether a result is that of a later message which reused the task's id."""
    if IdInUse.__name__.encode() not in stored:
        return False
    meta = from_json(stored)
    return bool(meta["status"] == "FAILURE" and meta["result"]["exc_type"] == IdInUse.__name__)


def read_result(stored: bytes) -> dict[str, Any] | None:
    """A task's result, or None while it has none. Raises if it failed or was cancelled."""
    meta = from_json(stored)
    if meta["status"] == "REVOKED":
        raise TaskCancelled(*meta["result"]["exc_message"])
    if meta["status"] == "FAILURE":
        message = meta["result"]["exc_message"]
        code = meta.get("code") or code_of("failed", " ".join(map(str, message)))
        raise failure_class(code)(*message, code=code)
    return meta["result"] if meta["status"] == "SUCCESS" else None

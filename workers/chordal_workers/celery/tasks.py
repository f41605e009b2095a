"""The Celery tasks and remote commands. Each is a few lines that call the engine."""

import logging
from collections.abc import Callable, Coroutine
from typing import Any

from celery import Celery, Task
from celery.exceptions import Ignore
from celery.utils.functional import maybe_list
from celery.worker import control, state
from celery.worker.request import Request

from chordal import concurrency
from chordal.core.errors import ChordalError, IdInUse, InvalidInput
from chordal.core.hold import HoldFilter, Verdict
from chordal.engine import approvals, lifecycle, signals, steering
from chordal.ledger import celery_messages
from chordal_workers.celery import hidden, submission, transport
from chordal_workers.worker import Worker

logger = logging.getLogger(__name__)

ADMIN = ("list_holds", "approve", "deny", "answer", "cancel", "signal", "say")
ROUTES = dict.fromkeys(celery_messages.SUBMISSIONS, celery_messages.TASKS)
ROUTES |= {f"chordal.{name}": celery_messages.APPROVALS for name in ADMIN}


class LedgerRequest(Request):
    def maybe_expire(self) -> bool:
        """Judge `expires` by Redis's clock. Celery would use this worker's."""
        expired = (
            self.expires
            and concurrency.run(self.task.worker.stores.ledger.now()) > self.expires.timestamp()
        )
        if expired:
            state.revoked.add(self.id)
        return bool(expired)

    def revoked(self) -> bool:
        """The ledger knows of cancellations. Celery's `expires` holds only until admission."""
        doubtful = self.type in celery_messages.SUBMISSIONS and (
            self.expires or self.stamped_headers
        )
        return bool(
            doubtful
            and not concurrency.run(self.task.worker.stores.queries.knows(self.id))
            and super().revoked()
        )


def register(app: Celery, worker: Worker) -> None:
    def task(name: str, **options: Any) -> Any:
        common = {"worker": worker, "throws": (ChordalError,)}
        return app.task(name=name, shared=False, lazy=False, **common, **options)

    def run(self: Task, /, *args: Any, **kwargs: Any) -> None:
        headers, kwargs = vars(self.request) | {"task": self.name}, hidden.restored(kwargs)
        try:
            concurrency.run(submission.arrive(worker, headers, args, kwargs))
        except IdInUse as error:
            logger.error("%s", error, extra={"task_id": self.request.id})
            raise
        except InvalidInput as error:
            sent = {"prompt": next(reversed(args), None)} | kwargs
            private = concurrency.run(worker.masks.would_rewrite(kwargs.get("agent")))
            concurrency.run(
                lifecycle.record_refusal(worker.stores, self.request.id, sent, error, private)
            )
            raise
        raise Ignore  # The task is not over: whichever turn ends it stores its result.

    for name in celery_messages.SUBMISSIONS:
        task(name, bind=True, Request=LedgerRequest)(run)

    @task(celery_messages.DELIVER, bind=True, Request=LedgerRequest, send_events=False)
    def deliver(self: Task, started: float) -> dict[str, Any] | None:
        return submission.deliver(worker, self, started)

    def step(task_id: str, step: str) -> None:
        """Registered so that Celery's signals and Flower know the name. The handler runs it."""

    for name in celery_messages.STEPS:
        task(name, ignore_result=True)(step)

    @task("chordal.list_holds")
    def list_holds(task_id: str | None = None, **filter: Any) -> list[dict[str, Any]]:
        parsed = HoldFilter.parse({"task_id": task_id, **filter}, "chordal.list_holds")
        return [
            hold.plain() for hold in concurrency.run(approvals.open_holds(worker.stores, parsed))
        ]

    def decision(name: str, verdict: Verdict) -> None:
        @task(name)
        def decide(*args: Any, **fields: Any) -> dict[str, Any]:
            named = dict(zip(("hold_id", "by", "value"), args, strict=False))
            return concurrency.run(approvals.decide(worker.stores, verdict, named | fields)).plain()

    decision("chordal.approve", "approved")
    decision("chordal.deny", "denied")
    decision("chordal.answer", "answered")

    def message(name: str, send: Callable[..., Coroutine[Any, Any, Any]], *positional: str) -> None:
        @task(name, bind=True, max_retries=None)
        def send_to_task(self: Task, /, *args: Any, **fields: Any) -> None:
            named = dict(zip(positional, args, strict=False))
            try:  # The Celery task's id keeps a redelivery from counting twice.
                concurrency.run(send(worker.stores, named | fields, self.request.id, 1))
            except signals.NotAdmitted:
                raise self.retry(countdown=2) from None

    message("chordal.signal", signals.send, "task_id", "name", "value", "by")
    message("chordal.say", steering.say, "task_id", "text", "by")

    @task("chordal.cancel")
    def cancel(task_id: Any = None, by: Any = None, **others: Any) -> str:
        if others:
            raise InvalidInput(f"chordal.cancel: unknown field {min(others)!r}")
        if not (task_id and by and isinstance(task_id, str) and isinstance(by, str)):
            raise InvalidInput("chordal.cancel needs `task_id` and `by`, both as text.")
        return concurrency.run(lifecycle.cancel(worker.stores, task_id, by)).value


_stock_revoke = control.revoke


def register_commands(worker: Worker) -> None:
    @control.control_command(variadic="task_id", signature="[id1 [id2 [... [idN]]]]")
    def revoke(state: Any, task_id: Any, **_: Any) -> Any:
        """Cancel tasks in the ledger. Stock Celery would say REVOKED while the agent went on."""
        for id in maybe_list(task_id) or []:
            owner = id.rpartition("@")[0]  # In Flower, any step of a task stands for the task.
            target = owner if owner and concurrency.run(worker.stores.queries.knows(owner)) else id
            if not concurrency.run(lifecycle.revoke(worker.stores, target, "a Celery revoke")):
                _stock_revoke(state, id)
        return control.ok(f"revoked {task_id}")

    @control.control_command(variadic="task_id", args=[("signal", str)])
    def terminate(state: Any, signal: str, task_id: Any, **_: Any) -> Any:
        return revoke(state, task_id)

    @control.inspect_command(alias="dump_active")
    def active(state: Any, **_: Any) -> list[dict[str, Any]]:
        """What runs now, including the steps that skip Celery's own bookkeeping."""
        found = []
        for job in list(worker.jobs.values()):
            message = transport.read(job.message)
            headers = message["headers"]
            found.append(
                {
                    "id": headers.get("id"),
                    "name": headers.get("task"),
                    "type": headers.get("task"),
                    "args": headers.get("argsrepr"),
                    "kwargs": hidden.masked(headers.get("kwargsrepr")),
                    "hostname": state.hostname,
                    "time_start": job.since,
                    "acknowledged": False,
                    "delivery_info": message["properties"]["delivery_info"],
                }
            )
        return found

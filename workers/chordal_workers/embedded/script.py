"""A worker inside a script or a notebook, for code that no other process could import."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from pydantic_core import from_json

from chordal import concurrency
from chordal.client import Client
from chordal.config.settings import Settings
from chordal.core.agent import Agent
from chordal.core.decorator import capability_of
from chordal.core.errors import Conflict, InvalidInput
from chordal.ledger import celery_messages
from chordal.ledger.records import Grant
from chordal.process import allow_many_files
from chordal_workers.worker import Worker

CONCURRENCY = 64
LEASE_SECONDS = 7
"""A script that was killed counts as a worker for this long."""
logger = logging.getLogger(__name__)

_running: dict[str | None, ExitStack] = {}
"""By Redis. A notebook's cell that is run again replaces the worker that it started before."""


@contextmanager
def serve(settings: Settings, given: Sequence[object]) -> Iterator[None]:
    """Serve every queue of `settings.redis_url`. Raises `Conflict` if others do."""
    for value in given:
        if not (isinstance(value, Agent) or capability_of(value)):
            raise InvalidInput(
                f"{value!r:.80} is neither a capability nor an agent. Mark it with @capability "
                "or @agent, or pass it through `wrap`."
            )
    if earlier := _running.pop(settings.redis_url, None):
        earlier.close()
    pools = {found.definition.pool for found in map(capability_of, given) if found}
    queues = [*dict.fromkeys([*celery_messages.QUEUES, *map(celery_messages.queue_of, pools)])]
    _refuse_other_workers(settings)
    with ExitStack() as stack:
        stack.enter_context(hosted(settings, queues, given))
        _running[settings.redis_url] = stack
        yield


@contextmanager
def hosted(
    settings: Settings, queues: Sequence[str], given: Sequence[object] = ()
) -> Iterator[None]:
    """Consume these queues in this process, without Celery."""
    allow_many_files()
    worker = Worker(settings, given)
    with ExitStack() as stack:
        stack.callback(worker.cleanup.close)
        worker.start(queues, CONCURRENCY)
        stack.callback(worker.close)
        stack.callback(worker.drain)
        for intake in worker.intakes.values():
            concurrency.run(intake.open(partial(_handle, worker)))
        yield


def _refuse_other_workers(settings: Settings) -> None:
    """Raise `Conflict` if other workers serve this Redis.

    They would take the script's tasks without having its code, and the script would take theirs.
    """
    deadline = time.monotonic() + LEASE_SECONDS
    with Client(settings, workers=False) as client:
        while any(queue["workers"] for queue in client.status()["queues"].values()):
            if time.monotonic() > deadline:
                raise Conflict(
                    "Other workers serve this Redis, and may lack this script's code. List its "
                    "module under `capabilities:` in their project file, or use another Redis."
                )
            time.sleep(0.5)


async def _handle(worker: Worker, stored: bytes, grant: Grant | None) -> None:
    """Run a message that Chordal sent. Celery's own clients need a worker that Celery hosts."""
    await worker.rollback_guard.check()
    if grant:
        task_id, step = grant.task_id, grant.step
    else:
        headers = from_json(stored)["headers"]
        task_id, _, step = headers["id"].rpartition("@")
        if "admitted" in headers:
            task_id, step = headers["id"], "1"
        elif headers["task"] == celery_messages.HOLD:
            return await worker.holds.open(task_id, step.removesuffix("-hold"))
        elif headers["task"] not in (celery_messages.TURN, celery_messages.CALL):
            return logger.error("Dropped %s: a script serves only `Client`.", headers["task"])
    return await worker.take_step(task_id, step, grant)

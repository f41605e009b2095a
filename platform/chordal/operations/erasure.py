"""Erasing tasks: old ones by retention, or a tenant's or user's. Both are safe to repeat."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from functools import partial

from chordal.concurrency import in_thread
from chordal.core.conversations import ConversationKey
from chordal.core.errors import Code, InvalidInput
from chordal.core.memory import ErasedMemory
from chordal.core.record import Record
from chordal.core.task import Key, Outcome, State
from chordal.core.tenants import Erasure, tenant_id
from chordal.engine import lifecycle
from chordal.engine.stores import Stores
from chordal.ledger import celery_messages
from chordal.ledger.erasure import Eraser
from chordal.operations.conversations import tasks_of

BATCH = 500
WORKER_SECONDS = 30
"""How long `forget` waits for the capability workers."""
_ERASED = "The task was cancelled and erased."
_HOLD_IDS = re.compile(rb"\b[0-9a-f]{12}\b")
"""Finds what may be a hold's id in the result or the error of an admin task."""


class Forgotten(Record):
    tenant: Key | None
    user: Key | None = None
    tasks: int = 0
    cancelled: int = 0
    """Those of the tasks that had not ended."""
    notes: int = 0
    documents: int = 0
    redis_rewritten: bool = False
    """Whether Redis has written its append-only file anew."""
    files_erased: bool = False
    """Whether capability workers were running, and all of them erased what they keep of the
    tenant, such as its workspace. Any other does so when it next starts."""


async def expire(stores: Stores, days: float) -> None:
    """Erase some of the tasks that ended more than this long ago."""
    if ids := await in_thread(
        stores.archive.finished_before, await stores.ledger.now() - days * 86400, BATCH
    ):
        await _erase(stores, ids)


async def forget(
    stores: Stores,
    tenant: str | None,
    user: str | None,
    erase_memory: Callable[[str | None, str | None], ErasedMemory],
) -> Forgotten:
    """`erase_memory` sees to the notes, the documents and the indexes. With a `user`, what
    the tenant's users share stays: its workspace and its documents."""
    report = Forgotten.parse({"tenant": tenant, "user": user}, "Forgetting")
    tenant, user = report.tenant, report.user
    if not (tenant or user):
        raise InvalidInput("Name a tenant or a user to forget.")
    eraser, archive = stores.ledger.eraser, stores.archive
    cancelled = await _refuse_unadmitted(stores, eraser, tenant, user)
    # Again until none is left, since a task may start another before it is stopped.
    while live := await eraser.tasks_of(tenant, user):
        for start in range(0, len(live), BATCH):
            cancelled |= await _retire(stores, live[start : start + BATCH])
    if holds := {hold.encode() for hold in await in_thread(archive.hold_ids, tenant, user)}:
        await eraser.delete_results(lambda v: not holds.isdisjoint(_HOLD_IDS.findall(v)))
    erased = set(cancelled)
    while ids := await in_thread(archive.owned_by, tenant, BATCH, user):
        await _erase(stores, ids)
        erased.update(ids)
    await eraser.withdraw(partial(_is_of, erased))  # They quote the prompt.
    notes, documents = await in_thread(erase_memory, tenant, user)
    report = report.replace(notes=notes, documents=documents)
    if tenant and not user:
        report = report.replace(files_erased=await _erase_on_workers(stores, tenant))
        await in_thread(stores.files.erase_tenant, tenant)
        await in_thread(archive.erase_spending, tenant)
        await stores.ledger.tenants.erase(tenant)
    if user:
        await in_thread(stores.files.erase_user, tenant, user)
    # A vector's key is a hash of its text, which says nothing of whose it is. They are a cache.
    await eraser.delete_vectors()
    await in_thread(archive.scrub)
    rewritten = await eraser.rewrite_log()
    return report.replace(tasks=len(erased), cancelled=len(cancelled), redis_rewritten=rewritten)


async def delete_conversation(stores: Stores, key: ConversationKey) -> int:
    """Cancel and erase its tasks and their subtasks. Returns how many there were."""
    # The last first, so that none starts because the one before it has ended.
    ids = [task.task.id async for task in tasks_of(stores, key)]
    if not ids:
        raise key.not_found()
    return await _erase_families(stores, ids)


async def _erase_families(stores: Stores, task_ids: Sequence[str]) -> int:
    count = 0
    for start in range(0, len(task_ids), BATCH):
        await _retire(stores, batch := task_ids[start : start + BATCH])
        children: list[str] = []
        for task_id in batch:
            if task := await in_thread(stores.archive.task, task_id):
                children += task.subtasks.values()
                count += 1
        # Subtasks first: after a crash, only their parents say which they were.
        count += await _erase_families(stores, children)
        await _erase(stores, batch)
    return count


async def _erase_on_workers(stores: Stores, tenant: str) -> bool:
    states = stores.ledger.plugins
    erasure, deadline = await states.announce(tenant_id(tenant)), time.monotonic() + WORKER_SECONDS
    while time.monotonic() < deadline:
        serving = {
            worker
            for worker, queues in (await stores.ledger.queues.workers()).items()
            if any(queue.startswith(celery_messages.CAPABILITIES) for queue in queues)
        }
        if serving <= await states.confirmed_by(erasure):
            return bool(serving)
        await asyncio.sleep(0.05)
    return False


class ErasureFollower:
    """A capability worker's part in `forget`. It starts at the beginning of the log, so that a
    machine that was off catches up."""

    def __init__(
        self, stores: Stores, states: Sequence[str], erasers: Sequence[Callable[[Erasure], object]]
    ) -> None:
        self._plugins = stores.ledger.plugins
        self._worker = stores.ledger.worker
        self._states = states
        self._erasers = erasers
        self._position = 0.0

    async def catch_up(self) -> None:
        # Each time, since Redis may have come back empty.
        await self._plugins.register(self._states)
        for erasure in await self._plugins.erasures(self._position):
            for erase in self._erasers:
                await in_thread(erase, erasure)
            await self._plugins.confirm(erasure, self._worker)
            self._position = erasure.at


async def _refuse_unadmitted(
    stores: Stores, eraser: Eraser, tenant: str | None, user: str | None
) -> set[str]:
    """Cancel the owner's tasks that are still Celery messages, and return their ids."""
    refused = set()
    ending = Outcome(state=State.CANCELLED, error=_ERASED, code=Code.CANCELLED)

    async def cancel_if_owned(message: bytes) -> bool:
        submission = celery_messages.read_submission(message)
        if not submission or submission.tenant != tenant or user not in (None, submission.user):
            return False
        if await eraser.mark_done(task_id := submission.task_id):
            await stores.ledger.set_status(celery_messages.finished(task_id, ending))
            refused.add(task_id)
        return True

    await eraser.withdraw(cancel_if_owned)
    return refused


async def _is_of(task_ids: set[str], message: bytes) -> bool:
    submission = celery_messages.read_submission(message)
    return bool(submission and submission.task_id in task_ids)


async def _retire(stores: Stores, task_ids: Sequence[str]) -> set[str]:
    """Cancel tasks and move them to the archive, so that erasing them there reaches its followers
    and outlasts any worker that is archiving them too. Returns those that had not ended."""
    unfinished = {
        task.task.id for task in await stores.queries.several(task_ids) if not task.outcome
    }
    for task_id in filter(unfinished.__contains__, task_ids):
        await lifecycle.stop(stores, task_id, State.CANCELLED, _ERASED)
    finished = await stores.queries.several(task_ids)
    await in_thread(stores.archive.store, finished)
    await stores.ledger.outbox.purge(finished)
    return unfinished


async def _erase(stores: Stores, task_ids: Sequence[str]) -> None:
    # Results first: after a crash, only the archive says which they were.
    await stores.ledger.results.delete(task_ids)
    await stores.ledger.plugins.erase_tasks(task_ids)
    await in_thread(stores.files.release, task_ids)
    await in_thread(partial(stores.archive.erase, task_ids, keep_spending=True))

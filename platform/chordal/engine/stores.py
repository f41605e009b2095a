"""The ledger, the catalog, the archive and the file store, as the engine uses them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from chordal.concurrency import in_thread
from chordal.core.call import CallSpec
from chordal.core.errors import NotFound, no_such
from chordal.core.files import Files
from chordal.core.hold import Decision, Hold
from chordal.core.reports import CorrelationKey, History
from chordal.core.task import Scope, Summary, Task, TaskFilter
from chordal.core.task_state import TaskState
from chordal.ledger import celery_messages
from chordal.ledger.batcher import Batcher
from chordal.ledger.ledger import Ledger
from chordal.ledger.records import Route

MAX_RETRIES_SHOWN = 100


async def _as_it_is(task: TaskState) -> TaskState:
    return task


class Stores:
    """Each look-up tries the ledger first, since a task leaves it only after it is archived."""

    def __init__(self, ledger: Ledger, archive: History, files: Files) -> None:
        self.ledger = ledger
        self.queries = ledger.queries
        self.catalog = ledger.catalog
        self.due = ledger.timers
        self.replicas = ledger.replicas
        self.rollbacks = ledger.rollbacks
        self.archive = archive
        """Its methods block, so coroutines call them through `in_thread`."""
        self.files = files
        """Its methods block too."""
        self.withhold: Callable[[TaskState], Awaitable[TaskState]] = _as_it_is
        """Takes text that no mask has seen out of an ended task. A worker sets it."""
        self._archived_ids = Batcher[str, bool](
            lambda ids: in_thread(archive.has, ids), serial=True
        )

    def is_archived(self, task_id: str) -> Awaitable[bool]:
        """Say whether the archive has this id. Each new task asks, so callers share a query."""
        return self._archived_ids.add(task_id)

    async def task(self, task_id: str, often: bool = False) -> TaskState:
        """Return a task's state, or raise `NotFound`.

        With `often`, this process caches a long journal, and later reads only its new events.
        """
        found = await self.queries.task(task_id, often)
        if found := found or await in_thread(self.archive.task, task_id):
            return found
        raise no_such("task", task_id)

    async def find(self, task_id: str) -> TaskState | None:
        """Like `task`, but returns None if the task is unknown or has been erased."""
        with suppress(NotFound):
            return await self.task(task_id)
        return None

    async def route_of(self, scope: Scope, step: str, spec: CallSpec | None) -> Route:
        """Return the route that sends a stored step to its queue again. A turn has no `spec`."""
        if not spec:
            return celery_messages.turn(scope, step)
        definition = await self.catalog.definition(spec.definition)
        return celery_messages.call(scope, step, spec, definition)

    async def family(self, top: TaskState) -> dict[str, TaskState]:
        """A task and its subtasks at any depth, by id. Those that were erased are left out."""
        found = {top.task.id: top}
        for child in top.subtasks.values():
            with suppress(NotFound):
                found |= await self.family(await self.task(child))
        return found

    async def queue_names(self) -> set[str]:
        """Return the three standard queues, and those of the capabilities' pools."""
        pools = {each.pool for each in (await self.catalog.current()).capabilities.values()}
        return {*celery_messages.QUEUES, *map(celery_messages.queue_of, pools)}

    async def is_on_its_way(self, task_id: str) -> bool:
        """Say whether the task is still a queued Celery message, which no worker has admitted."""
        return await self.ledger.queues.mentions(celery_messages.TASKS, f'"{task_id}"'.encode())

    async def tasks(self, filter: TaskFilter) -> list[Summary]:
        found: dict[str, Summary] = {}
        async for progress in self.queries.tasks(filter.before, filter.tenant):
            if filter.after is not None and progress.created < filter.after:
                break
            if filter.admits(summary := progress.summary):
                found[summary.id] = summary
                if len(found) == filter.limit:
                    break
        found |= {task.id: task for task in await in_thread(self.archive.tasks, filter)}
        return sorted(found.values(), key=lambda task: -task.created)[: filter.limit]

    async def retries(self, task: Task) -> list[TaskState]:
        """The last tasks that go on from this one, oldest first."""
        ids = await self.queries.correlated(task.request.tenant, "origin", task.id)
        live = await self.queries.several(ids[-MAX_RETRIES_SHOWN:])
        await self.queries.note_claims(live)
        archived = await in_thread(self.archive.retries, task.id, MAX_RETRIES_SHOWN)
        found = {each.task.id: each for each in (*live, *archived)}
        return sorted(found.values(), key=lambda each: each.created)[-MAX_RETRIES_SHOWN:]

    async def hold(self, hold_id: str) -> tuple[Hold, Decision | None]:
        if found := await self.queries.hold(hold_id) or await in_thread(self.archive.hold, hold_id):
            return found
        raise no_such("hold", hold_id)

    async def result(self, task_id: str) -> dict[str, Any] | None:
        """What the submitter gets, or None so far. Raises if it failed or was cancelled."""
        (stored,) = await self.ledger.results.read([task_id])
        if stored and not celery_messages.is_refusal(stored):
            return celery_messages.read_result(stored)
        outcome = (await self.task(task_id)).outcome  # Celery's copy has expired.
        return outcome.result(task_id) if outcome else None

    async def earlier(
        self,
        progress: TaskState,
        correlation_key: CorrelationKey,
        limit: int,
        telling: Callable[[TaskState], bool] = bool,
    ) -> list[TaskState]:
        """The last tasks before this one that share its value, oldest first: more than `limit`
        if it takes more to find one that is `telling`. A retry takes the place of its origin,
        and of the tasks that only repeated its outcome."""
        request = progress.task.request
        if not (value := getattr(request, correlation_key)):
            return []
        ahead = (await self.queries.ahead(progress.task, correlation_key, limit)).ids
        live = await self.queries.several(ahead)
        archived = await in_thread(
            self.archive.earlier,
            request.tenant,
            correlation_key,
            value,
            progress.created,
            limit,
            request.user,
        )
        live = [task for task in live if task.task.request.user == request.user]
        live = [await self.withhold(task) if task.outcome else task for task in live]
        by_id = {
            task.task.id: task for task in (*live, *archived) if task.created < progress.created
        }
        replaced = {task.task.origin.id for task in (progress, *by_id.values()) if task.task.origin}
        kept = [
            task
            for task in by_id.values()
            if replaced.isdisjoint((task.task.id, task.outcome and task.outcome.original))
        ]
        kept = sorted(kept, key=lambda task: task.created)[-limit:]
        if limit <= len(live) + len(archived) and not any(map(telling, kept)):
            return await self.earlier(progress, correlation_key, limit * 4, telling)
        return kept

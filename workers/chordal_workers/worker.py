"""One worker process: everything that it needs, wired in one place."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import uvloop

from chordal import concurrency, plugin, wrapping
from chordal.archive.files import FileStore
from chordal.archive.store import Archive
from chordal.concurrency import in_thread
from chordal.config.project import Project
from chordal.config.redaction import find_secrets, screen_logs
from chordal.config.settings import Settings
from chordal.core import journal
from chordal.core.catalog import Search
from chordal.core.errors import InvalidInput
from chordal.core.model import Models
from chordal.core.task_state import TaskState
from chordal.engine import (
    approvals,
    files,
    lifecycle,
    project_wrapper,
    recovery,
    rollback,
    signals,
    subtasks,
    task_start,
)
from chordal.engine.agent_loop import AgentLoop
from chordal.engine.approvals import CallRouter
from chordal.engine.approvers import HoldOpener
from chordal.engine.calls import Calls
from chordal.engine.code_agents import CodeAgents
from chordal.engine.evaluators import Evaluators
from chordal.engine.handoffs import Router
from chordal.engine.hooks import Hooks, UserCode
from chordal.engine.masks import Masks
from chordal.engine.model_request import ModelChoice, ModelRequests, SideRequests
from chordal.engine.plans import Plans
from chordal.engine.recovery import RunningSteps, Strays
from chordal.engine.replays import Replays
from chordal.engine.rollback import LocalWatermark, RollbackGuard
from chordal.engine.spending import Budgets, LimitedModels
from chordal.engine.stores import Stores
from chordal.engine.task_start import TaskStart
from chordal.engine.unserved_pools import UnservedPools
from chordal.ledger import celery_messages
from chordal.ledger.queues import Delivery
from chordal.ledger.rate_limiter import gates_of
from chordal.ledger.records import Grant
from chordal.operations import erasure, pauses, schedules
from chordal.operations.erasure import ErasureFollower
from chordal.plugin import Setup
from chordal.search.memory import Memory
from chordal.user_modules import prepare_imports
from chordal_workers import logs, senders, telemetry
from chordal_workers.background import (
    ARCHIVE_SECONDS,
    Background,
    DueHandler,
    archive_finished,
    attempt,
)
from chordal_workers.catalog_publisher import Publisher
from chordal_workers.celery import submission
from chordal_workers.celery.events import FLUSH_SECONDS, TaskEvents
from chordal_workers.heartbeat import Heartbeat
from chordal_workers.intake import Intake, Jobs
from chordal_workers.probes import Probes

logger = logging.getLogger(__name__)

TURN_SECONDS = 900


class Worker:
    stores: Stores
    turns: AgentLoop
    calls: Calls
    consumer: Any
    """Celery's consumer, once it runs."""

    def __init__(self, settings: Settings, given: Sequence[object] = ()) -> None:
        """`given` has the capabilities and agents of a script that the worker runs in."""
        self.settings = settings
        self.given = given
        self.jobs = Jobs()
        self.task_events = TaskEvents()
        self.intakes: dict[str, Intake] = {}
        self.cleanup = ExitStack()

    def prepare(self, queues: Sequence[str]) -> None:
        """Connects, migrates the archive, loads the code and publishes it. Takes no work yet."""
        if foreign := [name for name in queues if not name.startswith("chordal.")]:
            raise InvalidInput(f"{foreign[0]!r} is not one of Chordal's queues.")
        concurrency.engine.factory = uvloop.new_event_loop
        self.project = Project.load(self.settings)
        secrets = find_secrets(self.settings, self.project)
        screen_logs(secrets)
        self.project.export_secrets()
        prepare_imports(self.project.folder)
        wrapping.wrapper = project_wrapper.load(self.project)
        self.telemetry = telemetry.start(self.cleanup)
        self._connect()
        ledger = self.stores.ledger
        ledger.secrets = secrets
        self.running = RunningSteps(ledger, self.jobs.release)
        if self.settings.log_format == "json":
            logs.use_json()
        self.background = Background(self.stores.due)

        concurrency.run(self.rollback_guard.check())
        concurrency.run(self.publisher.project(self.project))
        self.code = code = UserCode(self.settings, self.project)
        self.replays = Replays(self.stores, code)
        self.masks = Masks(self.stores, code)
        self.stores.withhold = self.masks.withhold
        self.holds = HoldOpener(self.stores, self.project.config.policy, code)
        if celery_messages.APPROVALS in queues:
            concurrency.run(self.holds.check())
        if celery_messages.TASKS in queues:
            self._serve_turns()
        if pools := [
            celery_messages.pool_of(name)
            for name in queues
            if name.startswith(celery_messages.CAPABILITIES)
        ]:
            self._serve_calls(pools)

    def start(self, queues: Sequence[str], concurrency_limit: int) -> None:
        """Raises `ChordalError` if the worker must not run."""
        self.prepare(queues)
        concurrency.run(self._start(queues, concurrency_limit))

    async def _start(self, queues: Sequence[str], limit: int) -> None:
        ledger, background = self.stores.ledger, self.background
        delivery = ledger.delivery()
        delivery.on_catalog = self.stores.catalog.note_version
        heartbeat = Heartbeat(self.settings, ledger.worker, queues)
        self._at_exit(ledger.lease.end)
        self.cleanup.callback(heartbeat.stop)
        await ledger.lease.renew(queues)
        heartbeat.keep_alive()
        background.every(1, lambda: in_thread(heartbeat.keep_alive))
        self._at_exit(await _start_background_jobs(self, delivery, queues))
        ledger.set_patience(math.inf)
        self.intakes = {
            name: Intake(name, limit, delivery, self.jobs, background) for name in queues
        }
        if folder := self.settings.probes:
            background.every(1, Probes(folder, self.settings, self.intakes.values()).report)

    def _at_exit(self, job: Callable[[], Awaitable[object]]) -> None:
        self.cleanup.callback(lambda: concurrency.run(attempt(job())))

    def _connect(self) -> None:
        longest = max((model.timeout for model in self.project.config.models.values()), default=0)
        turn_seconds = max(TURN_SECONDS, 3 * longest)
        ledger = self.telemetry.ledger.connect(self.settings, turn_seconds=turn_seconds)
        for worry in concurrency.run(ledger.health.check_server()):
            logger.warning(worry)
        archive = Archive(self.settings.archive_url)
        self.cleanup.callback(archive.close)
        archive.migrate()
        identity = archive.identity()
        concurrency.run(ledger.health.check_archive(identity))
        store = FileStore(archive.database, self.settings.files_url)
        self.stores = Stores(ledger, archive, store)
        self.rollback_guard = RollbackGuard(
            self.stores, LocalWatermark(self.settings.home, identity)
        )
        self.publisher = Publisher(self.stores, identity)
        retrieval = self.project.config.retrieval
        self.memory = Memory(self.settings, retrieval, ledger, archive)
        self.cleanup.callback(self.memory.close)

    def _serve_turns(self) -> None:
        from chordal.llm.gateway import Gateway

        config = self.project.config
        gateway = Gateway(self.settings, config.models)
        gateway.warm()
        self._at_exit(gateway.close)
        search = cache(lambda: self.telemetry.search(self.memory.index()))
        self.turns = _agent_loop(self, self.telemetry.models(gateway), search)

    def _serve_calls(self, pools: Sequence[str]) -> None:
        setup = Setup(self.settings, self.project)
        setup.pools, setup.memory = pools, self.memory
        self.cleanup.push(setup.cleanup)
        setup.load(self.given)
        plugin.check(self.project, setup.names)
        erasers = [*setup.erasers, self.memory.erase_passages]
        erasures = ErasureFollower(self.stores, setup.state_names, erasers)
        concurrency.run(attempt(erasures.catch_up()))
        self.background.every(1, erasures.catch_up, idle=4)
        concurrency.run(self.publisher.capabilities(setup, pools))
        self.calls = Calls(self.stores, self.running, setup, self.rollback_guard, self.replays)

    def take_step(self, task_id: str, step: str, grant: Grant | None) -> Awaitable[None]:
        """Run a turn or a call. Without a `grant` it is claimed first."""
        return (self.calls if journal.is_call(step) else self.turns).take(task_id, step, grant)

    def stop_taking(self) -> None:
        for intake in self.intakes.values():
            concurrency.engine.loop.call_soon_threadsafe(intake.close)

    def drain(self) -> None:
        """Returns when the steps that were running have ended."""
        self.stop_taking()
        for intake in self.intakes.values():
            concurrency.run(intake.join())
        concurrency.run(self.task_events.flush())

    def close(self) -> None:
        self.stores.ledger.set_patience(0)
        self.cleanup.close()


def _agent_loop(worker: Worker, models: Models, search: Callable[[], Search]) -> AgentLoop:
    stores, config = worker.stores, worker.project.config
    code = worker.code
    model_choice = ModelChoice(
        models, config.models, worker.settings, stores.ledger.outages, stores.ledger.secrets
    )
    budgets = Budgets(config.policy, worker.memory.stats)
    limited = LimitedModels(models, stores, gates_of(config.models), budgets)
    model_requests = ModelRequests(stores, config.policy, models, limited, model_choice)
    call_router = CallRouter(stores, config.policy)
    plans = Plans(stores, config.policy, call_router)
    code_agents = CodeAgents(
        stores,
        config.policy,
        config.models,
        worker.replays,
        call_router,
        model_choice,
        model_requests,
    )
    return AgentLoop(
        stores,
        worker.running,
        config.policy,
        TaskStart(stores, config.policy, search, worker.memory),
        Hooks(code),
        Evaluators(stores, model_requests, call_router, plans, code, code_agents),
        plans,
        Router(stores, partial(task_start.best_successor, worker.memory)),
        SideRequests(stores, model_choice, model_requests),
        worker.masks,
        config.hooks,
    )


async def _start_background_jobs(
    worker: Worker, delivery: Delivery, queues: Sequence[str]
) -> Callable[[], Awaitable[None]]:
    """Returns what is left to do once the worker has stopped taking work."""
    stores, background, policy = worker.stores, worker.background, worker.project.config.policy
    due: dict[str, DueHandler] = {
        "lost": partial(recovery.recover, stores, policy, "lost"),
        "deadline": partial(recovery.recover, stores, policy, "deadline"),
        "limit": partial(recovery.enforce_time_limit, stores),
        "oversize": partial(recovery.enforce_size_limit, stores),
        "orphan": partial(subtasks.cancel_orphan, stores),
        "hold": partial(approvals.expire, stores),
        "timer": partial(signals.expire, stores),
        "resume": partial(pauses.release, stores),
        schedules.KIND: partial(schedules.tend, stores, policy),
        submission.CHORDS: partial(submission.renew_chords, stores),
    }
    notifier = senders.start(
        stores, worker.settings, worker.project, background, due, worker.cleanup
    )
    worker.telemetry.watch(stores, queues, due)
    due["unseen"] = partial(recovery.recover, stores, policy, "unseen")
    strays = Strays(
        stores.ledger, worker.running, delivery, queues, lambda cause, step: due[cause](step)
    )
    outbox = stores.ledger.outbox_as(worker.telemetry.outbox)

    async def final(task: TaskState) -> TaskState:
        return await lifecycle.recounted(stores, await worker.masks.withhold(task))

    archiving: set[asyncio.Task[None]] = set()

    async def archive() -> None:
        if not await outbox.is_empty():
            batches = asyncio.create_task(
                archive_finished(outbox, stores.replicas, stores.archive, final, notifier.ended)
            )
            archiving.add(batches)
            batches.add_done_callback(archiving.discard)
            await asyncio.shield(batches)  # No other worker can take the tasks that it has.

    async def finish() -> None:
        background.stop()
        if archiving:
            await asyncio.wait(archiving, timeout=ARCHIVE_SECONDS)
        await attempt(strays.look(now=True))
        await attempt(archive())

    background.sweep(due, worker.rollback_guard.check)
    background.every(rollback.LOOK_SECONDS, worker.rollback_guard.advance_watermark, idle=10)
    background.every(0.2, worker.running.watch)
    background.every(FLUSH_SECONDS, worker.task_events.flush)
    background.every(0.5, archive, idle=2)
    background.every(1, strays.look)
    background.every(1, worker.publisher.restore)
    if celery_messages.TASKS in queues:
        background.every(0.5, stores.ledger.outages.wake, idle=2)
    if any(name.startswith(celery_messages.CAPABILITIES) for name in queues):
        background.every(2, stores.replicas.look, idle=5)
    if celery_messages.APPROVALS in queues:
        background.every(60, partial(files.sweep, stores))
        background.every(1, UnservedPools(stores, policy).look, idle=5)
    if (days := worker.settings.archive_days) and celery_messages.APPROVALS in queues:
        background.every(2, partial(erasure.expire, stores, days))
    return finish

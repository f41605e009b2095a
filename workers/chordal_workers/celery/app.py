"""The Celery app, and the boot steps that start a Chordal worker inside a Celery worker."""

import atexit
import gc
import logging
import os
import socket
import sys
import warnings
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from celery import Celery, bootsteps, signals
from celery.exceptions import SecurityWarning
from celery.worker import heartbeat
from kombu import Exchange, Queue

from chordal.config.celery_app import celery_settings
from chordal.config.settings import Settings
from chordal.core.errors import ChordalError
from chordal.ledger import celery_messages
from chordal.process import allow_many_files
from chordal_workers.celery import isolation, primary, tasks, transport
from chordal_workers.celery.transport import Pool
from chordal_workers.embedded import connected
from chordal_workers.worker import Worker

CONCURRENCY = {"tasks": 500, "capabilities": 32, "approvals": 8}
"""How many messages a worker of each pool handles at once."""
BACKEND = "chordal_workers.celery.transport:Backend"
logger = logging.getLogger(__name__)


def create_app(settings: Settings) -> Celery:
    transport.install()
    redis = celery_settings(settings)
    # `python -m` and `celery -A` put the working folder on the path. A file that a model wrote
    # there could then replace a library.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]
    app = isolation.IsolatedApp("chordal", fixups=[])
    app.conf.update(
        {name: value for name, value in redis.items() if name.startswith("redis_")},
        broker_url=redis["broker_url"],
        broker_transport_options=redis["broker_transport_options"] | {transport.OURS: True},
        result_backend_transport_options=redis["result_backend_transport_options"],
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        result_backend_always_retry=True,
        result_backend_thread_safe=True,
        result_expires=settings.result_seconds,
        task_acks_late=True,
        task_publish_retry_policy={"max_retries": None, "interval_max": 1},
        task_queues=[Queue(name, Exchange(name), name) for name in celery_messages.QUEUES],
        task_routes={name: {"queue": queue} for name, queue in tasks.ROUTES.items()},
        worker_concurrency=64,
        worker_consumer=transport.Consumer,
        worker_disable_rate_limits=True,
        worker_enable_prefetch_count_reduction=False,
        worker_pool=Pool,
        worker_redirect_stdouts=False,
        result_backend=redis["broker_url"],
    )
    app.loader.override_backends = dict.fromkeys(("redis", "rediss"), BACKEND)
    worker = Worker(settings)
    tasks.register(app, worker)
    _add_boot_steps(app, worker)
    return app


def _add_boot_steps(app: Celery, worker: Worker) -> None:
    class StartWorker(bootsteps.Step):
        def __init__(self, parent: Any, **options: Any) -> None:
            super().__init__(parent, **options)
            parent.pool_cls = Pool  # Whatever --pool says: the others can't abandon a step.
            for name in ("chordal", "chordal_workers"):
                logging.getLogger(name).setLevel(min(logging.INFO, parent.loglevel or logging.INFO))
            allow_many_files()
            isolation.follow_users_app()
            try:
                worker.start(list(app.amqp.queues.consume_from), parent.concurrency)
            except ChordalError as error:
                worker.cleanup.close()
                raise SystemExit(f"Error: {error}") from error
            assert isinstance(parent._conninfo.transport, transport.Transport)
            transport.Channel.worker = worker
            primary.share(worker.stores.ledger.primary, app.conf.broker_transport_options)
            Pool.drain = staticmethod(worker.drain)
            heartbeat.active_requests = worker.jobs  # It reports how many there are.
            tasks.register_commands(worker)
            signals.worker_shutting_down.connect(lambda **_: worker.stop_taking(), weak=False)
            signals.worker_shutdown.connect(lambda **_: worker.close(), weak=False)
            signals.worker_ready.connect(_announce, weak=False)

    class AttachConsumer(bootsteps.StartStopStep):
        def __init__(self, parent: Any, **options: Any) -> None:
            super().__init__(parent, **options)
            worker.consumer = worker.task_events.consumer = parent
            self._wakeup, write_end = os.pipe()
            signals.worker_shutting_down.connect(lambda **_: os.write(write_end, b"."), weak=False)

        def register_with_event_loop(self, _consumer: Any, hub: Any) -> None:
            """Celery would otherwise notice SIGTERM only when its poll times out."""
            hub.add_reader(self._wakeup, os.read, self._wakeup, 1)

    def _announce(**_: Any) -> None:
        gc.freeze()  # Or each full collection would stop every step to walk the imported modules.
        gc.set_threshold(10_000)  # A step's objects are freed by their counts well before this.
        logger.info("The worker for %s is ready.", ", ".join(worker.intakes))

    app.steps["worker"].add(StartWorker)
    app.steps["consumer"].add(AttachConsumer)


def serve(
    settings: Settings,
    kind: str,
    concurrency: int | None = None,
    pool: str = "default",
    events: bool = False,
) -> int:
    """Run a worker of one kind (tasks, capabilities or approvals) until it is told to stop."""
    queue = celery_messages.queue_of(pool) if kind == "capabilities" else f"chordal.{kind}"
    warnings.filterwarnings("ignore", category=SecurityWarning)  # About pickle, which is off.
    celery_worker = create_app(settings).Worker(
        queues=[queue],
        concurrency=concurrency or CONCURRENCY[kind],
        hostname=f"{queue.removeprefix('chordal.')}-{os.getpid()}@{socket.gethostname()}",
        task_events=events,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
    )
    celery_worker.start()
    return int(celery_worker.exitcode or 0)


@cache
def default_app() -> Celery:
    """For Celery's own commands. Without CHORDAL_REDIS_URL it joins the embedded Redis."""
    stack = ExitStack()
    atexit.register(stack.close)
    try:
        settings = stack.enter_context(connected(Settings.load()))
    except ChordalError as error:
        sys.exit(f"Error: {error}")
    if "flower.app" in sys.modules:
        from chordal_workers import flower_defaults

        flower_defaults.apply(settings)
    app = create_app(settings)
    if "flower.app" in sys.modules:
        isolation.lend_to_flower(app)
    return app

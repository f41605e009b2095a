"""Celery's Redis transport, result backend and pool, changed so that accepted work is never lost.

The stock one pops a message and only then records it as unacknowledged, so a kill in between
loses it; and it redelivers by a timeout, to healthy workers too. Chordal's queues go through an
`Intake` instead, which moves each message atomically and outlives a broken connection.
"""

import json
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakSet

from celery.concurrency.base import BasePool, apply_target
from celery.worker import consumer
from kombu.transport import TRANSPORT_ALIASES, redis, virtual
from kombu.utils.json import dumps
from pydantic_core import from_json
from redis.exceptions import OutOfMemoryError

from chordal import concurrency
from chordal.core.errors import ChordalError, IdInUse
from chordal_workers.celery import primary
from chordal_workers.celery.handler import Handler
from chordal_workers.intake import Intake

if TYPE_CHECKING:
    from chordal_workers.worker import Worker

OURS = "chordal_app"
"""A transport option that tells Chordal's channels from those of the user's app."""
_pools: WeakSet[Any] = WeakSet()
"""redis-py's pools, of Chordal's channels and backends."""
_SET_WHEN_FULL = "#!lua flags=allow-oom\nredis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])"


class Backend(primary.Backend):
    def _get_pool(self, **params: Any) -> Any:
        _pools.add(pool := super()._get_pool(**params))
        return pool

    def store_result(self, task_id: str, result: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(result, IdInUse) and self.get(self.get_key_for_task(task_id)):
            return result
        return super().store_result(task_id, result, *args, **kwargs)

    def encode(self, data: Any) -> Any:
        """A failure keeps its code when Celery stores it, as it does for a chain or a link."""
        if isinstance(data, dict) and data.get("status") == "FAILURE" and "code" in data["result"]:
            data = data | {"code": data["result"].pop("code")}
        return super().encode(data)

    def prepare_exception(self, exc: BaseException, serializer: str | None = None) -> Any:
        prepared = super().prepare_exception(exc, serializer)
        return prepared | {"code": exc.code} if isinstance(exc, ChordalError) else prepared

    def _set(self, key: bytes, value: str, expires: int | None = None) -> None:
        try:
            super()._set(key, value, expires)
        except OutOfMemoryError:
            self.client.eval(_SET_WHEN_FULL, 1, key, value, expires or self.expires)
            self.client.publish(key, value)


class Pool(BasePool):
    """Runs a task in the calling thread, since the handler calls Celery in a thread already."""

    body_can_be_buffer = True
    signal_safe = False
    drain: Callable[[], None] = staticmethod(lambda: None)

    def on_apply(self, target: Any, args: Any = None, kwargs: Any = None, **options: Any) -> None:
        apply_target(target, args, kwargs, options["callback"], options["accept_callback"])

    def on_stop(self) -> None:
        self.drain()

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        """Steps are stopped through the ledger."""


class Message(virtual.Message):
    """The intake acknowledges it, once it has been handled."""

    def ack(self, multiple: bool = False) -> None:
        pass

    def reject(self, requeue: bool = False) -> None:
        pass


class QoS(redis.QoS):
    def restore_visible(self, *args: Any, **kwargs: Any) -> None:
        """Any messages that kombu has noted as unacknowledged are another app's, whose timeout
        we don't know. And looking for them takes a lock, which a full Redis refuses."""
        if not Channel.worker:
            super().restore_visible(*args, **kwargs)


class Channel(primary.Channel):
    QoS = QoS
    worker: ClassVar["Worker | None"] = None
    """Set in a process that runs a Chordal worker."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._intakes: dict[str, Intake] = {}
        self._refused_at = 0.0
        super().__init__(*args, **kwargs)

    @property
    def _owner(self) -> "Worker | None":
        ours = self.connection and self.connection.client.transport_options.get(OURS)
        return Channel.worker if ours else None

    # Stock Celery would keep six connections for each idle worker. These leave it one.

    def _get_pool(self, asynchronous: bool = False) -> Any:
        pool = super()._get_pool(asynchronous)
        if self._owner:
            _pools.add(pool)
        return pool

    def _put_fanout(self, exchange: str, message: Any, routing_key: str, **kwargs: Any) -> None:
        if (worker := self._owner) and exchange == "celeryev":
            topic = self._get_publish_topic(exchange, routing_key)
            worker.stores.ledger.primary.publish(topic, dumps(message))
        else:
            super()._put_fanout(exchange, message, routing_key, **kwargs)

    def basic_consume(
        self,
        queue: str,
        no_ack: bool,
        callback: Callable[[Any], None],
        consumer_tag: str,
        **kw: Any,
    ) -> None:
        if not (Channel.worker and (intake := Channel.worker.intakes.get(queue))):
            return super().basic_consume(queue, no_ack, callback, consumer_tag, **kw)  # type: ignore[no-any-return]
        self._intakes[consumer_tag] = intake

        handler = Handler(Channel.worker, lambda stored: Message(read(stored), self), callback)
        return concurrency.run(intake.open(handler))

    def basic_cancel(self, consumer_tag: str) -> Any:
        if intake := self._intakes.pop(consumer_tag, None):
            return concurrency.run(intake.open(None))
        return super().basic_cancel(consumer_tag)

    # A worker must run in a full Redis, to empty it. The rest of this class sees to that.

    def _size(self, queue: str) -> int:
        """The stock one counts in a transaction, which would be refused."""
        with self.conn_or_acquire() as client:
            return sum(client.llen(self._q_for_pri(queue, step)) for step in self.priority_steps)

    def _queue_bind(self, *binding: Any) -> None:
        with suppress(OutOfMemoryError):  # Our messages need no binding.
            super()._queue_bind(*binding)

    def maybe_refresh_binding_expiry(self) -> None:
        with suppress(OutOfMemoryError):
            super().maybe_refresh_binding_expiry()
        # Celery's loop calls this every second, and must be the one that closes its sockets.
        if (worker := self._owner) and not worker.background.active:
            for pool in [*_pools]:
                pool.disconnect(inuse_connections=False)

    def _receive(self) -> Any:
        try:
            return super()._receive()
        except OutOfMemoryError:  # The subscription to remote commands, which can wait.
            self._in_listen, self._refused_at = None, time.monotonic()
            return None

    def _subscribe(self) -> None:
        if time.monotonic() - self._refused_at > 1:
            super()._subscribe()


class Transport(redis.Transport):
    Channel = Channel


class Consumer(consumer.Consumer):
    def ensure_connected(self, conn: Any) -> Any:
        """Stock Celery's pauses grow to 30 s, and work would wait that long after an outage."""
        pauses = {"interval_start": 0.2, "interval_step": 0.2, "interval_max": 2}
        conn.ensure_connection = partial(conn.ensure_connection, **pauses)
        # At each lost connection Celery warns that running tasks will be redelivered. Ours won't.
        warnings.filterwarnings("ignore", r"\s*In Celery 5.1 we introduced an optional breaking")
        return super().ensure_connected(conn)


def read(stored: bytes) -> Any:
    try:
        return from_json(stored)
    except ValueError:  # Python writes lone surrogates that only Python reads.
        return json.loads(stored)


def install() -> None:
    """By alias, because with `broker_transport=` Flower's broker page breaks."""
    TRANSPORT_ALIASES["redis"] = TRANSPORT_ALIASES["rediss"] = f"{__name__}:Transport"

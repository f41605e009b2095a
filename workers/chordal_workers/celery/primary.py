"""Celery's Redis transport and backend, connected to wherever the ledger finds the primary.

kombu knows no cluster. It knows Sentinel, but stays with an old primary for as long as that takes
writes. `celery_settings` selects these classes; without its option they are the stock ones.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from celery import states
from celery.backends.redis import RedisBackend
from kombu.transport import redis as stock
from kombu.utils.json import dumps
from redis import Connection, exceptions

from chordal.config.celery_app import followed
from chordal.core.errors import ChordalError
from chordal.ledger.primary import Primary

T = TypeVar("T")
REREAD_SECONDS = 3
_primaries: dict[int, Primary] = {}
_ELSEWHERE = (
    exceptions.AskError,
    exceptions.ClusterDownError,
    exceptions.ReadOnlyError,
    exceptions.TryAgainError,
)


class _Following(Connection):
    """Whatever says that the primary has moved becomes a broken connection, which Celery mends."""

    number: int

    def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_connected:
            self.host, self.port = _asking(_primary(self.number).find)
        super().connect_check_health(*args, **kwargs)

    def leave_old_primary(self) -> None:
        """Disconnect after a failover. A primary that hangs would never close the connection."""
        if self.is_connected and not _asking(_primary(self.number).is_at, (self.host, self.port)):
            self.disconnect()  # type: ignore[no-untyped-call]
            raise exceptions.ConnectionError("Redis has a new primary.")

    def send_packed_command(self, *args: Any, **kwargs: Any) -> None:
        self.leave_old_primary()
        super().send_packed_command(*args, **kwargs)  # type: ignore[no-untyped-call]

    def can_read(self, *args: Any, **kwargs: Any) -> bool:
        self.leave_old_primary()
        return super().can_read(*args, **kwargs)

    def read_response(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().read_response(*args, **kwargs)
        except exceptions.ResponseError as error:
            if not isinstance(error, _ELSEWHERE) and not str(error).startswith("UNBLOCKED"):
                raise
            self.disconnect()  # type: ignore[no-untyped-call]
            raise exceptions.ConnectionError(f"Redis has a new primary: {error}") from None


def _asking(question: Callable[..., T], *arguments: Any) -> T:
    try:
        return question(*arguments)
    except ChordalError as error:
        raise exceptions.ConnectionError(str(error)) from None


def _primary(number: int) -> Primary:
    if number not in _primaries:
        _primaries[number] = Primary.connect(*followed[number])
    return _primaries[number]


def share(primary: Primary, options: Mapping[str, Any]) -> None:
    """Have the apps with these transport options go by a connection that is open already."""
    if number := options.get("chordal_primary"):
        _primaries[number] = primary


def _following(base: type, options: Mapping[str, Any]) -> type:
    if not (number := options.get("chordal_primary")):
        return base
    return type("Connection", (_Following, base), {"number": number})


class Channel(stock.Channel):
    def __init__(self, connection: Any, **kwargs: Any) -> None:
        options = connection.client.transport_options
        self.connection_class = _following(stock.Channel.connection_class, options)
        self.connection_class_ssl = _following(stock.Channel.connection_class_ssl, options)
        self._number = options.get("chordal_primary")
        super().__init__(connection, **kwargs)

    def _put(self, queue: str, message: Any, **kwargs: Any) -> None:
        # Only Chordal's own tasks are safe to send twice.
        if not (self._number and queue.startswith("chordal.")):
            return super()._put(queue, message, **kwargs)  # type: ignore[no-any-return]
        band = self._q_for_pri(queue, self._get_message_priority(message, reverse=False))
        return _asking(_primary(self._number).push, band, dumps(message))

    def maybe_refresh_binding_expiry(self) -> None:
        """kombu calls this every second or so while it listens, and then listens anew."""
        if self._number and self.active_fanout_queues and self.subclient.connection:
            self.subclient.connection.leave_old_primary()
        super().maybe_refresh_binding_expiry()


class Transport(stock.Transport):
    Channel = Channel


class _Rereading(RedisBackend.ResultConsumer):
    """Celery reads the awaited results before it subscribes on a new primary, and would wait for
    ever for one that is published in between."""

    _read_at = 0.0

    def drain_events(self, timeout: float | None = None) -> None:
        super().drain_events(timeout)
        if time.monotonic() - self._read_at < REREAD_SECONDS or not (keys := [*self.subscribed_to]):
            return
        self._read_at = time.monotonic()
        with self.reconnect_on_error():
            for meta in map(self.backend.decode_result, filter(None, self.backend.mget(keys))):
                if meta["status"] in states.READY_STATES:
                    self.on_state_change(meta, None)


class Backend(RedisBackend):
    ResultConsumer = _Rereading

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        base = self.connparams.get("connection_class", Connection)
        options = self.app.conf.result_backend_transport_options
        self.connparams["connection_class"] = _following(base, options)

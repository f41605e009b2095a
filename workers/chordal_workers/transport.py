"""kombu's Redis transport, with delivery that loses nothing.

The stock one pops a message and only then records it as unacknowledged, so a kill in between
loses it; and it redelivers by a timeout, to healthy workers too. Chordal's queues go through an
`Intake` instead, which moves each message atomically and outlives a broken connection.
"""

import json
from collections.abc import Callable
from typing import Any, ClassVar

from kombu.transport import TRANSPORT_ALIASES, redis, virtual
from pydantic_core import from_json

from chordal_workers.intake import Intake


class Message(virtual.Message):
    """The intake acknowledges it, once it has been handled."""

    def ack(self, multiple: bool = False) -> None:
        pass

    def reject(self, requeue: bool = False) -> None:
        pass


class Channel(redis.Channel):
    intake_for: ClassVar[Callable[[str], Intake | None]] = staticmethod(lambda _queue: None)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._intakes: dict[str, Intake] = {}
        super().__init__(*args, **kwargs)

    def basic_consume(
        self,
        queue: str,
        no_ack: bool,
        callback: Callable[[Any], None],
        consumer_tag: str,
        **kw: Any,
    ) -> None:
        if not (intake := Channel.intake_for(queue)):
            return super().basic_consume(queue, no_ack, callback, consumer_tag, **kw)  # type: ignore[no-any-return]
        self._intakes[consumer_tag] = intake
        return intake.open(lambda stored: callback(Message(read(stored), channel=self)))

    def basic_cancel(self, consumer_tag: str) -> Any:
        if intake := self._intakes.pop(consumer_tag, None):
            return intake.pause()
        return super().basic_cancel(consumer_tag)


class Transport(redis.Transport):
    Channel = Channel


def read(stored: bytes) -> Any:
    try:
        return from_json(stored)
    except ValueError:  # Python writes lone surrogates that only Python reads.
        return json.loads(stored)


def install() -> None:
    """By alias, because with `broker_transport=` Flower's broker page breaks."""
    TRANSPORT_ALIASES["redis"] = TRANSPORT_ALIASES["rediss"] = f"{__name__}:Transport"

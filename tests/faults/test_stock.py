"""The faults of stock Celery that Chordal works around. When one of these tests fails, upstream
has been mended, and the workaround may be able to go."""

import pytest
import redis
from celery import Celery
from kombu import Connection
from kombu.transport.redis import QoS, Transport

from chordal.ledger.connection import Link
from chordal.ledger.lease import Lease
from chordal.ledger.queues import Delivery
from chordal.ledger.timers import Timers
from support.blocking import Blocking


class Killed(BaseException):
    """Stands for kill -9 at a chosen line: nothing catches it."""


def die(*_arguments, **_options):
    raise Killed


@pytest.fixture
def raw(redis_server):
    with redis.Redis.from_url(redis_server.url) as raw:
        yield raw


def test_kombu_loses_a_message_that_the_intake_keeps(redis_server, raw, monkeypatch):
    with Connection(redis_server.url, transport=Transport) as connection:
        queue = connection.SimpleQueue("work")
        queue.put("precious")
        (message,) = raw.lrange("work", 0, -1)
        monkeypatch.setattr(QoS, "append", die)  # It has been popped, and is about to be noted.
        with pytest.raises(Killed):
            queue.get(timeout=30)
        assert [key for key in raw.scan_iter() if not key.startswith(b"_kombu.")] == []

    raw.lpush("work", message)
    link = Blocking(Link)(redis_server.url)
    assert Blocking(Delivery)(link, "killed").take("work", 1).messages == [(message, None)]
    raw.zadd("chordal:due", {"taken|work|killed": 0}, xx=True)  # Its lease runs out.
    Blocking(Lease)(link, "survivor").renew([])
    assert not [*Blocking(Timers)(link).sweep()]
    link.close()
    assert raw.lrange("work", 0, -1) == [message]


def test_celery_sends_a_chords_body_twice_after_a_kill(redis_server, raw, monkeypatch):
    """The ledger joins in one script, which the state machine holds to exactly one body."""
    with Celery(broker=redis_server.url, backend=redis_server.url, set_as_current=False) as app:
        body = app.signature("next_turn", queue="bodies")
        body.freeze()
        request = type("Request", (), {"id": "call", "group": "turn", "group_index": 0})
        request.chord = body
        app.backend.set_chord_size("turn", 1)
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(app.backend, "_chord_cleanup_script", die)  # Just after the sending.
            app.backend.on_chord_part_return(request, "SUCCESS", 1)
        raw.delete(app.backend.get_key_for_group("turn", ".c"))  # The dead worker's claim expires.
        app.backend.on_chord_part_return(request, "SUCCESS", 1)  # The member is redelivered.
        assert raw.llen("bodies") == 2

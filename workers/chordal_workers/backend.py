"""Celery's Redis result backend, changed so that accepted work can report in a full Redis."""

from celery.backends.redis import RedisBackend
from redis.exceptions import OutOfMemoryError

from chordal.ledger.link import source


class Backend(RedisBackend):
    def _set(self, key: bytes, value: str, expires: int | None = None) -> None:
        try:
            super()._set(key, value, expires)
        except OutOfMemoryError:
            self.client.eval(source("force"), 0, "SET", key, value, "EX", expires or self.expires)
            self.client.publish(key, value)

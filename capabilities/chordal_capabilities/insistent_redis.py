"""A Redis client for work that was accepted, and so must go on while Redis restarts or is full."""

from typing import Any

from redis import OutOfMemoryError, Redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

_FORCE = "#!lua flags=allow-oom\nreturn redis.call(unpack(ARGV))"


class _Insistent(Redis):
    def execute_command(self, *command: Any, **options: Any) -> Any:
        send: Any = super().execute_command
        try:
            return send(*command, **options)
        except OutOfMemoryError:
            return send("EVAL", _FORCE, 0, *command)


def connect(url: str) -> Redis:
    """A script can't be forced, so each needs the flag `allow-oom` itself."""
    return _Insistent.from_url(url, retry=Retry(ConstantBackoff(0.25), 240))

"""What a task has fetched from Notion. It is in Redis, since any worker may take the next step.

`chordal:notion:TASK` is a hash from an address to its response, or to the mark of whoever is
fetching it. `size` counts the bytes.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from secrets import token_hex

from redis import Redis, RedisError

from chordal import Settings
from chordal_capabilities.notion import routes
from chordal_capabilities.sandbox.proxy import Request, Response

SECONDS = 600
MAX_BYTES = 4_000_000
WAIT_SECONDS = 10
_CLAIM = """
if redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2]) == 1 and redis.call('TTL', KEYS[1]) < 0 then
  redis.call('EXPIRE', KEYS[1], ARGV[3])
end
return redis.call('HGET', KEYS[1], ARGV[1])
"""
# A change takes the mark away, so a response that may be from before it is not stored.
_STORE = """
if redis.call('HGET', KEYS[1], ARGV[1]) ~= ARGV[2] then return end
if #ARGV[3] > 0 and redis.call('HINCRBY', KEYS[1], 'size', #ARGV[3]) <= tonumber(ARGV[4]) then
  return redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
end
redis.call('HDEL', KEYS[1], ARGV[1])
"""
_MARK = b"fetching "


class Cache:
    def __init__(self, settings: Settings) -> None:
        assert settings.redis_url, "a worker always has one"
        self._redis = Redis.from_url(settings.redis_url, socket_timeout=10)
        self._claim = self._redis.register_script(_CLAIM)
        self._store = self._redis.register_script(_STORE)

    def fetch(self, task_id: str, request: Request, send: Callable[[], Response]) -> Response:
        """Of those who want one address at the same time, one fetches and the others wait."""
        keys, address = [_key(task_id)], routes.canonical(request)
        mark = _MARK + token_hex(8).encode()
        deadline = time.monotonic() + WAIT_SECONDS
        with suppress(RedisError):
            while (found := self._claim(keys, [address, mark, SECONDS])) != mark:
                if not found.startswith(_MARK):
                    return Response(200, found, (("content-type", "application/json"),))
                if time.monotonic() > deadline:
                    break
                time.sleep(0.02)
        body = b""
        try:
            if (response := send()).status == 200:
                body = response.body
            return response
        finally:
            with suppress(RedisError):
                self._store(keys, [address, mark, body * (len(body) <= MAX_BYTES), MAX_BYTES])

    def clear(self, task_id: str) -> None:
        """All of it: a change to one page shows in its parent, its relations and synced blocks."""
        self._redis.delete(_key(task_id))

    def close(self) -> None:
        self._redis.close()


def _key(task_id: str) -> str:
    return f"chordal:notion:{task_id}"

"""Embeddings in Redis, so that each text is embedded once for the whole cluster.

chordal:vector:<model hash>:<text hash>    the vector; empty while a worker is embedding the text
"""

import time
from collections.abc import Callable, Sequence
from hashlib import sha256

import redis
from redis.exceptions import OutOfMemoryError

from chordal.core.errors import Unavailable

BATCH = 64
READ_BATCH = 1024
CLAIM_SECONDS = 15
"""How long a dead worker's claim keeps the others waiting."""
POLL_SECONDS = 0.02

Embed = Callable[[list[str]], list[bytes]]


class Vectors:
    def __init__(self, client: redis.Redis) -> None:
        """`client` must return bytes."""
        self._client = client

    def fetch(
        self, model: str, texts: Sequence[str], embed: Embed, keep_seconds: int
    ) -> list[bytes]:
        prefix = f"chordal:vector:{_digest(model)[:12]}:"
        keys = [prefix + _digest(text) for text in texts]
        wanted = dict(zip(keys, texts, strict=True))
        found: dict[str, bytes] = {}
        try:
            while missing := [key for key in wanted if key not in found]:
                free = self._read(missing, found)
                for start in range(0, len(free), BATCH):
                    batch = {key: wanted[key] for key in free[start : start + BATCH]}
                    found |= self._make(batch, embed, keep_seconds)
                if not free and len(found) < len(wanted):
                    time.sleep(POLL_SECONDS)
        except OutOfMemoryError:  # Nothing can be shared, but accepted tasks must go on.
            rest = [key for key in wanted if key not in found]
            found |= dict(zip(rest, embed([wanted[key] for key in rest]), strict=True))
        except redis.RedisError as error:
            raise Unavailable(f"Redis failed while sharing embeddings: {error}") from None
        return [found[key] for key in keys]

    def _read(self, keys: list[str], found: dict[str, bytes]) -> list[str]:
        """Add the finished vectors to `found`, and return the keys that nobody has claimed."""
        free = []
        for start in range(0, len(keys), READ_BATCH):
            batch = keys[start : start + READ_BATCH]
            for key, value in zip(batch, self._client.mget(batch), strict=True):
                if value is None:
                    free.append(key)
                elif value and isinstance(value, bytes):
                    found[key] = value
        return free

    def _make(self, texts: dict[str, str], embed: Embed, keep_seconds: int) -> dict[str, bytes]:
        """Embed those that this worker is first to claim. Others take other batches meanwhile."""
        with self._client.pipeline() as pipe:
            for key in texts:
                pipe.set(key, b"", nx=True, ex=CLAIM_SECONDS)
            mine = [key for key, won in zip(texts, pipe.execute(), strict=True) if won]
            if not mine:
                return {}
            try:
                made = dict(zip(mine, embed([texts[key] for key in mine]), strict=True))
            except BaseException:
                self._client.delete(*mine)
                raise
            for key, vector in made.items():
                pipe.set(key, vector, ex=keep_seconds)
            pipe.execute()
        return made


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]

"""Keeping collections up with the archive, by a cursor that each holds itself."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Event as Flag
from threading import Lock, Thread

import redis

from chordal.archive.memories import Change, Memories
from chordal.core.errors import ChordalError, Unavailable
from chordal.index.collection import Collection

BATCH = 128
POLL_SECONDS = 1.0
REST = 4
"""How many times as long as a batch took a worker rests after it, so that tasks get the CPU."""
LONGEST_REST = 30
LEASE_SECONDS = 60
logger = logging.getLogger(__name__)


class Follower:
    def __init__(
        self,
        collection: Collection,
        archive: Memories,
        changes: Callable[[int, int, int], list[Change]],
        apply: Callable[[Sequence[Change]], None],
        clear: Callable[[], None],
        lease: Callable[[], redis.lock.Lock],
    ) -> None:
        """`lease` keeps other processes off a collection that they share."""
        self._collection = collection
        self._archive = archive
        self._changes = changes
        self._apply = apply
        self._clear = clear
        self._lease = lease
        self._lock = Lock()

    def behind(self) -> int:
        """At most how many changes it has yet to hear of."""
        identity, head = self._archive.head()
        return head - (self._position(identity, head) or 0)

    def step(self, wait: float = 0) -> bool:
        """Take in a batch, unless another is at it for longer than `wait`. Returns whether it
        took in a full one, so that there may be more."""
        with self._alone(wait) as alone:
            if not alone:
                return False
            identity, head = self._archive.head()
            if (position := self._position(identity, head)) is None:
                self._clear()
                self._collection.save_cursor(f"{identity} 0")
                position = 0
            if position == head:
                return False
            if changes := self._changes(position, head, BATCH):
                self._apply([*{change.id: change for change in changes}.values()])
            more = len(changes) == BATCH
            self._collection.save_cursor(f"{identity} {changes[-1].sequence if more else head}")
            return more

    def _position(self, identity: str, head: int) -> int | None:
        """None if it holds nothing of this archive, or more than one restored from a backup."""
        followed, _, sequence = (self._collection.cursor() or "").partition(" ")
        return int(sequence) if followed == identity and int(sequence) <= head else None

    @contextmanager
    def _alone(self, wait: float) -> Iterator[bool]:
        if not self._collection.store.shared:
            taken, release = self._lock.acquire(timeout=wait), self._lock.release
        else:
            lease = self._lease()
            try:
                taken, release = lease.acquire(blocking_timeout=wait), lease.release
            except redis.RedisError as error:
                raise Unavailable(f"Can't reach Redis: {error}") from None
        try:
            yield taken
        finally:
            if taken:
                with suppress(redis.RedisError):  # Then it expires.
                    release()


class Background:
    """One thread that steps followers, for a fifth of the time at most."""

    def __init__(self) -> None:
        self._followers: list[Follower] = []
        self._stopping = Flag()
        self._thread = Thread(target=self._run, name="following", daemon=True)

    def add(self, follower: Follower) -> None:
        self._followers.append(follower)
        if len(self._followers) == 1:
            self._thread.start()

    def stop(self) -> bool:
        """Returns whether it has ended. It may be in the middle of building a large graph."""
        self._stopping.set()
        if self._followers:
            self._thread.join(timeout=5)
        return not self._thread.is_alive()

    def _run(self) -> None:
        rest = 0.0
        while not self._stopping.wait(min(rest, LONGEST_REST)):
            start = time.monotonic()
            try:
                least = 0 if sum(each.step() for each in self._followers) else POLL_SECONDS
            except Exception as error:
                expected = isinstance(error, ChordalError)
                logger.warning("The index can't follow: %s", error, exc_info=not expected)
                least = 10 * POLL_SECONDS
            rest = max(least, REST * (time.monotonic() - start))

"""The collections of one process, and keeping them in step with the archive."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from threading import Lock, RLock, Thread
from typing import Any, Generic, TypeVar

from chordal.archive.documents import DocumentTable, Version
from chordal.archive.memories import Change, Memories
from chordal.config.settings import Settings
from chordal.core.errors import ChordalError, Unavailable
from chordal.core.memory import Experience, Note, Owner, RetrievalSettings, Solved
from chordal.core.tenants import tenant_id
from chordal.ledger.vectors import Vectors
from chordal.search.capabilities import open_index
from chordal.search.collection import Collection, Entry
from chordal.search.document_index import DOCUMENTS, DocumentIndex
from chordal.search.embeddings import HOUR
from chordal.search.history import (
    PROFILES,
    TASKS,
    PastTasks,
    owned_by,
    private_to,
    scope,
    user_scope,
)
from chordal.search.passages import PASSAGES, Passages, passages_of
from chordal.search.stores import EVERYWHERE, Layout, Where, connect, point_id
from chordal.search.stores.qdrant_embedded import EmbeddedQdrant

logger = logging.getLogger(__name__)

BATCH = 128
POLL_SECONDS = 1.0
REST = 4
"""How many times as long as a batch took a worker rests after it, so that tasks get the CPU."""
LONGEST_REST = 30
LEASE_SECONDS = 60
DOCUMENT_SECONDS = 50
"""How long a search of documents waits for the index to catch up."""
C = TypeVar("C", bound=Change | Version)


class Follower(Generic[C]):
    def __init__(
        self,
        collection: Collection,
        archive: Memories,
        changes: Callable[[int, int, int], list[C]],
        apply: Callable[[Sequence[C]], None],
        clear: Callable[[], None],
        lease: Callable[[float], AbstractContextManager[bool]],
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
        """Return an upper bound on the changes that the collection has yet to apply."""
        identity, head = self._archive.head()
        return head - (self._position(identity, head) or 0)

    def step(self, wait: float = 0) -> bool:
        """Apply the next batch of changes, and return whether more may be waiting.

        Does nothing if another thread or process keeps the collection for longer than `wait`.
        """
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
            more = sum(change.weight for change in changes) >= BATCH
            self._collection.save_cursor(f"{identity} {changes[-1].sequence if more else head}")
            if changes and not more:
                self._collection.store.flush()
            return more

    def reach(self, sequence: int, seconds: float) -> bool:
        """Follow up to this change, and return whether it got there in time."""
        deadline = time.monotonic() + seconds
        while True:
            identity, head = self._archive.head()
            if (self._position(identity, head) or 0) >= sequence:
                return True
            if time.monotonic() > deadline:
                return False
            self.step(wait=0.1)

    def _position(self, identity: str, head: int) -> int | None:
        """Return how far the collection has followed the archive, or None if it must be rebuilt.

        That is so if it followed another archive, or is ahead of one that was restored from a
        backup.
        """
        followed, _, sequence = (self._collection.cursor() or "").partition(" ")
        return int(sequence) if followed == identity and int(sequence) <= head else None

    @contextmanager
    def _alone(self, wait: float) -> Iterator[bool]:
        if self._collection.store.shared:
            with self._lease(wait) as taken:
                yield taken
            return
        taken = self._lock.acquire(timeout=wait)
        try:
            yield taken
        finally:
            if taken:
                self._lock.release()


class FollowerThread:
    """One thread that steps followers, for a fifth of the time at most."""

    def __init__(self) -> None:
        self._followers: list[Follower[Any]] = []
        self._stopping = threading.Event()
        self._thread = Thread(target=self._run, name="following", daemon=True)

    def add(self, follower: Follower[Any]) -> None:
        self._followers.append(follower)
        if len(self._followers) == 1:
            self._thread.start()

    def stop(self) -> bool:
        """Stop the thread, and return whether it has ended. A large graph may keep it busy."""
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


NOTES = Layout("notes", keywords=("tenant", "user"))


def solved(text: str, task: Experience) -> Solved:
    """Describe a task for the index. Its answer is left out, and is read from the archive."""
    details = {
        "agents": list(task.agents),
        "worked": task.worked,
        "seconds": task.seconds,
        "approach": list(task.approach),
    }
    return Solved(
        text, task.capabilities if task.worked else (), task.tenant, task.id, details, task.user
    )


def learn_tasks(past: PastTasks, changes: Sequence[Change]) -> None:
    if gone := [change.id for change in changes if not change.memory]:
        past.forget(gone)
    if new := [solved(c.text, c.memory) for c in changes if isinstance(c.memory, Experience)]:
        past.learn(new)


def learn_notes(notes: Collection, changes: Sequence[Change]) -> None:
    if gone := [point_id(change.id) for change in changes if not change.memory]:
        notes.store.delete(Where(ids=gone))
    entries = [
        Entry(
            point_id(note.id),
            note.text,
            {"tenant": scope(note.tenant), "user": user_scope(note.user), "id": note.id},
        )
        for change in changes
        if isinstance(note := change.memory, Note)
    ]
    notes.put(entries, keep_seconds=HOUR)
    notes.store.optimize()


class Collections:
    def __init__(
        self, settings: Settings, retrieval: RetrievalSettings, vectors: Vectors, archive: Memories
    ) -> None:
        self.index = open_index(settings, retrieval, vectors)
        self._archive = archive
        self._lease = vectors.lease
        self._background = FollowerThread()
        self._lock = RLock()
        self._waited = False
        self._tasks: Follower[Change] | None = None
        self._notes: Follower[Change] | None = None
        self._documents: Follower[Version] | None = None
        self._passages: dict[tuple[str, str], Passages] = {}

    def past(self, patience: float = 0) -> PastTasks:
        """Return the past tasks, after catching up with the archive for `patience` seconds at most.

        A large backlog is waited for only once, or it would slow every search of a server.
        """
        follower = self._task_follower()
        if patience and self._waited and follower.behind() > BATCH:
            return self.index.past
        self._waited, deadline = True, time.monotonic() + patience
        while (left := deadline - time.monotonic()) > 0 and follower.step(left):
            pass
        return self.index.past

    def behind(self) -> int:
        return self._task_follower().behind()

    def _task_follower(self) -> Follower[Change]:
        with self._lock:
            if not self._tasks:
                past, archive = self.index.past, self._archive
                self._tasks = Follower(
                    past.tasks,
                    archive,
                    archive.task_changes,
                    partial(learn_tasks, past),
                    past.clear,
                    partial(self._lease, "tasks", LEASE_SECONDS),
                )
                self._background.add(self._tasks)
                # A stack that lives for one command would otherwise never use what it learns.
                with suppress(Unavailable):
                    if self._tasks.behind() <= BATCH:
                        self._tasks.step(wait=2)
            return self._tasks

    def notes(self) -> Collection:
        """Return the notes' collection, brought up to date so that a new note is found at once."""
        notes = self.index.backend.collection(NOTES)
        with self._lock:
            if not self._notes:
                self._notes = Follower(
                    notes,
                    self._archive,
                    self._archive.note_changes,
                    partial(learn_notes, notes),
                    partial(notes.store.delete, EVERYWHERE),
                    partial(self._lease, "notes", LEASE_SECONDS),
                )
                self._background.add(self._notes)
        self._notes.step(wait=2)
        return notes

    def documents(self, table: DocumentTable) -> DocumentIndex:
        return DocumentIndex(self.index.backend, table, partial(self._follow_documents, table))

    def _follow_documents(self, table: DocumentTable, sequence: int) -> None:
        with self._lock:
            if not self._documents:
                index = self.documents(table)
                self._documents = Follower(
                    index.collection,
                    self._archive,
                    table.changes,
                    index.learn,
                    partial(index.collection.store.delete, EVERYWHERE),
                    partial(self._lease, "documents", LEASE_SECONDS),
                )
                self._background.add(self._documents)
        if not self._documents.reach(sequence, DOCUMENT_SECONDS):
            raise Unavailable("The index is still taking in documents. Try again in a minute.")

    def passages(self, name: str, tenant_id: str) -> Passages:
        with self._lock:
            if (key := (name, tenant_id)) not in self._passages:
                self._passages[key] = Passages(self.index.backend, name, tenant_id)
            return self._passages[key]

    def erase_passages(self, tenant_id: str) -> None:
        with self._lock:
            if self._passages:
                self.index.backend.collection(PASSAGES).store.delete(passages_of(tenant_id))
            self._passages = {k: v for k, v in self._passages.items() if k[1] != tenant_id}

    def close(self) -> None:
        if self._background.stop():  # Else the shards are in use, and recover as after a crash.
            self.index.close()


def erase(settings: Settings, retrieval: RetrievalSettings, owner: Owner) -> None:
    """Erase one user from the indexes, or with no user the whole tenant."""
    prefix = retrieval.collection_prefix
    with closing(connect(settings, prefix)) as configured:
        # Shards may be left from before another store was chosen.
        for database in (EmbeddedQdrant(settings, prefix), configured):
            if owner.user:
                database.erase([TASKS, PROFILES, NOTES], private_to(owner))
            elif owner.tenant:
                database.erase([TASKS, PROFILES, NOTES, DOCUMENTS], owned_by(owner.tenant))
                database.erase([PASSAGES], passages_of(tenant_id(owner.tenant)))

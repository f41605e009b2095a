"""Workers, plug-ins and the client reach the index and memory only through `Memory`."""

import uuid
from collections.abc import Callable, Sequence
from functools import cached_property
from threading import Lock
from typing import TYPE_CHECKING, Any

from pydantic import Field

from chordal import concurrency
from chordal.config.settings import Settings
from chordal.core.agent import MAX_OFFERED, Agent
from chordal.core.call import Call
from chordal.core.capability import Definition
from chordal.core.catalog import Catalog, Match, Search
from chordal.core.errors import CallError, InvalidInput, NotFound
from chordal.core.events import Offered
from chordal.core.memory import (
    ErasedMemory,
    Feedback,
    Note,
    Owner,
    Recollection,
    RetrievalSettings,
    Route,
    briefing,
)
from chordal.core.record import Record
from chordal.core.reports import Stats, StatsFilter
from chordal.core.task import Key
from chordal.core.task_state import TaskState
from chordal.core.tenants import Erasure, tenant_id
from chordal.ledger.ledger import Ledger

if TYPE_CHECKING:  # These are slow to import, and most processes need none of them.
    from chordal.archive.documents import DocumentTable
    from chordal.archive.memories import Memories
    from chordal.archive.store import Archive
    from chordal.search.capabilities import Duplicate
    from chordal.search.collections import Collections
    from chordal.search.documents import Documents
    from chordal.search.passages import Passages


class _Query(Record):
    query: str = Field("any", pattern=r"\S")
    tenant: Key | None = None
    user: Key | None = None
    limit: int = Field(1, gt=0, le=1000)
    days: float = Field(0, ge=0, allow_inf_nan=False)
    threshold: float = Field(1, ge=0.5, le=1)


def _check(**fields: Any) -> Owner:
    """Raise `InvalidInput` for a wrong field, and return the tenant and user among them."""
    if isinstance(query := fields.get("query"), str) and not query.strip():
        raise InvalidInput("There is nothing to search for: the text is empty.")
    checked = _Query.parse(fields, "The request")
    return Owner(checked.tenant, checked.user)


class Memory:
    """Safe for threads. It loads the embedding model and follows the archive only from the first
    search on. Throughout, no `tenant` means the tasks that have none, and so does no `user`."""

    def __init__(
        self,
        settings: Settings,
        retrieval: RetrievalSettings,
        ledger: Ledger,
        archive: "Archive",
        patience: float = 0,
    ) -> None:
        """`patience` is how many seconds a search may wait for the index to catch up."""
        self._settings = settings
        self._retrieval = retrieval
        self._ledger = ledger
        self._archive = archive
        self._patience = patience
        self._lock = Lock()
        self._opened: Collections | None = None

    @cached_property
    def _memories(self) -> "Memories":
        from chordal.archive.memories import Memories

        return Memories(self._archive.database)

    @cached_property
    def _document_table(self) -> "DocumentTable":
        from chordal.archive.documents import DocumentTable

        return DocumentTable(self._archive.database)

    @cached_property
    def documents(self) -> "Documents":
        from chordal.search.documents import Documents

        table = self._document_table
        return Documents(table, lambda: self._collections.documents(table))

    @property
    def _collections(self) -> "Collections":
        with self._lock:
            if not self._opened:
                from chordal.search.collections import Collections

                self._opened = Collections(
                    self._settings, self._retrieval, self._ledger.vectors, self._memories
                )
            return self._opened

    def close(self) -> None:
        with self._lock:
            opened, self._opened = self._opened, None
        if opened:
            opened.close()

    def behind(self) -> int:
        """At most how many of the archive's changes this process's index has yet to take in."""
        return self._collections.behind()

    def index(self) -> Search:
        """The search over capabilities, which learns from the archive from now on."""
        self._collections.past(self._patience)
        return self._collections.index

    def capabilities(
        self,
        catalog: Catalog,
        query: str,
        limit: int,
        allowed: Callable[[str], bool],
        tenant: str | None = None,
    ) -> list[Match]:
        """The best searchable capabilities whose names are allowed, best first."""
        _check(query=query, limit=limit, tenant=tenant)
        return self.index().search(catalog, query, limit, allowed, tenant)

    def offer(self, call: Call, query: str, limit: int) -> list[Definition]:
        """Add the best capabilities that the call's task may use to those it is offered."""
        offered = TaskState.of(call.journal()).offered
        catalog = concurrency.run(self._ledger.catalog.current())
        if (room := MAX_OFFERED - 1 - len(offered)) < 1:  # The last place is for `read_result`.
            raise CallError("No more capabilities can be added to this task. Use those it has.")
        matches = self.capabilities(
            catalog,
            query,
            min(limit, room),
            lambda name: name not in offered and call.may_call(name),
            call.tenant,
        )
        found = [catalog.capabilities[match.name] for match in matches]
        call.note(Offered.type, {"capabilities": {each.name: each.hash for each in found}})
        offered = TaskState.of(call.journal()).offered  # A call beside this one may have filled it.
        return [each for each in found if each.name in offered]

    def duplicates(self, catalog: Catalog, threshold: float = 0.9) -> "list[Duplicate]":
        _check(threshold=threshold)
        return self._collections.index.duplicates(catalog, threshold)

    def passages(self, name: str, tenant: str | None = None) -> "Passages":
        """An index of its own for a plug-in's texts. `forget` erases a tenant's."""
        return self._collections.passages(name, tenant_id(tenant) if tenant else "")

    def erase_passages(self, erasure: Erasure) -> None:
        """Erase a tenant's passages from this process's index and this machine's idle shards."""
        if self._opened:
            self._opened.erase_passages(erasure.tenant_id)
        if (folder := self._settings.home / "index" / "passages").exists():
            from chordal.search.stores.qdrant_embedded import drop_idle

            drop_idle(folder, made_before=erasure.at)

    def route(self, prompt: str, owner: Owner, agents: Sequence[Agent]) -> Route:
        from chordal.search import recall

        collections = self._collections
        past, embedder = collections.past(self._patience), collections.index.backend.embedder
        return recall.route(past, embedder, prompt, owner, agents)

    def briefing(
        self, prompt: str, owner: Owner, agent: str, may_call: Callable[[str], bool]
    ) -> str:
        """Return what an agent with memory starts with. It is empty if nothing is similar."""
        from chordal.search import recall

        past, notes = self._collections.past(self._patience), self._collections.notes()
        reader = recall.Reader(agent, may_call)
        return briefing(recall.at_start(past, notes, self._memories, prompt, owner, reader))

    def recall(self, call: Call, query: str, limit: int) -> str:
        """Return a briefing on what a model asks about in the middle of a task."""
        from chordal.search.recall import Reader

        reader = Reader(TaskState.of(call.journal()).agent.name, call.may_call)
        found = self.search(query, call.tenant, limit, call.user)
        return briefing([each for each in found if isinstance(each, Note) or reader.sees(each)])

    def search(
        self, query: str, tenant: str | None = None, limit: int = 10, user: str | None = None
    ) -> list[Recollection]:
        """Up to `limit` notes and then as many tasks, each nearest first."""
        from chordal.search import recall

        owner = _check(query=query, limit=limit, tenant=tenant, user=user)
        past, notes = self._collections.past(self._patience), self._collections.notes()
        return recall.on_request(past, notes, self._memories, query, owner, limit)

    def recent(
        self, tenant: str | None = None, limit: int = 20, user: str | None = None
    ) -> list[Recollection]:
        owner = _check(limit=limit, tenant=tenant, user=user)
        found: list[Recollection] = [*self._memories.notes(owner, limit)]
        found += self._memories.experiences(owner, limit)
        return sorted(found, key=lambda each: -each.created)[:limit]

    def remember(
        self,
        text: str,
        tenant: str | None = None,
        task_id: str | None = None,
        user: str | None = None,
    ) -> Note:
        """Keep a note for one user, or without a `user` for all of the tenant's."""
        fields = {
            "text": text,
            **_check(tenant=tenant, user=user)._asdict(),
            "task_id": task_id,
            "created": concurrency.run(self._ledger.now()),
        }
        id = f"note-{uuid.uuid4().hex[:12]}"
        return self._memories.add(Note.parse(fields | {"id": id}, "The note"))

    def feedback(self, task: TaskState, **fields: Any) -> Feedback:
        """Takes the fields of `Feedback`. It replaces any that was given before."""
        feedback = Feedback.parse(fields, "The feedback")
        if not task.outcome:
            raise InvalidInput(f"Task {task.task.id} has not finished, so it has no outcome yet.")
        self._archive.store([task])  # It may have ended a moment ago.
        if not self._memories.judge(task.outcome.original or task.task.id, feedback):
            raise NotFound(f"Task {task.task.id} has been erased.")
        return feedback

    def forget(self, id: str) -> None:
        """Delete a note, or take a task out of memory. The task stays in the archive."""
        if not self._memories.forget(id):
            raise NotFound(f"No note or archived task has the id {id!r}.")

    def prune(
        self,
        days: float,
        tenant: str | None = None,
        failed: bool = False,
        all_tenants: bool = False,
    ) -> dict[str, int]:
        """Forget what is older than this. `failed`: only failed tasks."""
        tenant = _check(days=days, tenant=tenant).tenant
        if tenant and all_tenants:
            raise InvalidInput("Name one tenant or ask for all, not both.")
        before = concurrency.run(self._ledger.now()) - days * 86400
        tasks, notes = self._memories.prune(before, tenant, failed, all_tenants)
        return {"tasks": tasks, "notes": notes}

    def erase(self, tenant: str | None, user: str | None = None) -> ErasedMemory:
        """Delete a user's notes, or without a `user` a tenant's notes and documents. Also take it
        out of the indexes that no other process is following. Erase its tasks first."""
        from chordal.search.collections import erase

        if (owner := _check(tenant=tenant, user=user)) == Owner():
            raise InvalidInput("Name a tenant or a user to erase.")
        notes = self._memories.erase_notes(owner)
        tenant, user = owner
        documents = self._document_table.erase(tenant) if tenant and not user else 0
        self.close()
        erase(self._settings, self._retrieval, owner)
        return ErasedMemory(notes, documents)

    def stats(self, filter: StatsFilter) -> list[Stats]:
        from chordal.archive.stats import stats

        return stats(self._archive.database, filter)

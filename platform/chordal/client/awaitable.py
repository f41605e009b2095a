"""`AsyncClient`, which has the logic of both clients."""

import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from chordal.client.connection import Connection
from chordal.client.documents import AsyncDocuments
from chordal.client.fields import (
    ApprovalFields,
    DecisionFields,
    FileData,
    HoldFilterFields,
    LimitsFields,
    PlanData,
    PlanFields,
    SettingsFields,
    StatsFilterFields,
    TaskFields,
    TaskFilterFields,
    TaskResult,
    TaskSelection,
    TenantFields,
)
from chordal.concurrency import in_thread
from chordal.config.settings import Settings
from chordal.core.agent import AUTO, Agent
from chordal.core.blast_radius import Radius
from chordal.core.catalog import Catalog, Match, Offer
from chordal.core.chat_format import ChatRequest
from chordal.core.conversations import (
    Conversation,
    ConversationFilter,
    ConversationKey,
    TranscriptMessage,
    TranscriptPage,
)
from chordal.core.errors import InvalidInput, Unavailable
from chordal.core.files import Attachment, File
from chordal.core.hold import Decision, Hold, HoldFilter, Verdict
from chordal.core.journal import Event
from chordal.core.permissions import UNRESTRICTED
from chordal.core.quotas import Tenant
from chordal.core.reports import Attempts, Stats, StatsFilter, Tree
from chordal.core.schedule import ScheduleStatus
from chordal.core.task import Outcome, Request, State, Summary, Task, TaskFilter
from chordal.core.task_state import TaskState
from chordal.engine import (
    approvals,
    context,
    files,
    lifecycle,
    plans,
    results,
    retry,
    signals,
    steering,
)
from chordal.engine.results import outcomes, status
from chordal.engine.stores import Stores
from chordal.ledger.pauses import Kind, Pause
from chordal.operations import conversations, erasure, pauses, schedules
from chordal.operations.notifications import Mailbox
from chordal.operations.tenants import Tenants
from chordal.process import current_trace

if TYPE_CHECKING:
    from chordal.core.memory import Feedback, Note, Recollection, Route
    from chordal.search.memory import Memory


class AsyncClient:
    """The async form of `Client`. Any number of asyncio tasks and event loops may share it.

    It runs on the caller's event loop, where all waits share one Redis connection.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        workers: bool = True,
        capabilities: Sequence[object] = (),
        agents: Sequence[Agent] = (),
        **overrides: Unpack[SettingsFields],
    ) -> None:
        given = [*capabilities, *agents]
        self.connection = Connection(settings or Settings.load(**overrides), workers, given)
        self.settings = self.connection.settings
        self.memory = AsyncMemory(self.connection)
        self.documents = AsyncDocuments(self.connection)

    @property
    def stores(self) -> Stores:
        return self.connection.stores

    async def __aenter__(self) -> Self:
        try:
            await (await in_thread(lambda: self.stores)).queries.ping()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections, and leave the embedded stack."""
        await in_thread(self.connection.close)

    async def catalog(self) -> Catalog:
        """Return the capabilities, agents and schedules that workers have published."""
        return await self.stores.catalog.current()

    async def published_catalog(self) -> Catalog:
        """Return the catalog, or raise `Unavailable` if no worker has published one yet."""
        if not (catalog := await self.catalog()).published:
            raise Unavailable("There is no catalog yet. Start a capability worker, which makes it.")
        return catalog

    async def submit(self, prompt: str | None = None, **fields: Unpack[TaskFields]) -> str:
        """Check and submit a task, and return its id. It takes the fields of `chordal.run`."""
        return await self.submit_request(Request.parse({"prompt": prompt, **fields}, "The task"))

    async def submit_request(
        self, request: Request, task_id: str | None = None, *, is_new: bool = False
    ) -> str:
        """Submit a parsed request, and return the task's id.

        If you give a `task_id`, submitting it again changes nothing. `is_new` says that you have
        only just made that id, which spares a look in the archive.
        """
        if task_id and not is_new and await self.stores.is_archived(task_id):
            return task_id
        task = await lifecycle.prepare(self.stores, task_id or str(uuid.uuid4()), request)
        if self.settings.model and not (request.model or task.agent.model):
            # The workers' CHORDAL_MODEL may be another than the one that the submitter set.
            if request.agent == AUTO:  # For the chosen agent, unless that has its own.
                task = task.replace(agent=task.agent.replace(model=self.settings.model))
            else:
                task = task.replace(request=task.request.replace(model=self.settings.model))
        return await self._submit(task)

    async def upload(
        self, file: FileData, tenant: str | None = None, user: str | None = None
    ) -> Attachment:
        """Store a file that this tenant's tasks can name in their `files`.

        The file is erased after a day unless a task uses it. With a `user`, no other user can reach
        it.
        """
        request = Request.parse({"files": [file], "tenant": tenant, "user": user}, "The upload")
        if request.files[0].id:
            raise InvalidInput("The upload: give a file's content, not its id.")
        content = request.files[0].content
        return await in_thread(self.stores.files.put, content, request.tenant, user=request.user)

    async def file(self, id: str, tenant: str | None = None, user: str | None = None) -> File:
        """Return a stored file. Reading its content blocks.

        If you give a tenant or a user, the file must be theirs.
        """
        return await in_thread(
            files.find, self.stores.files, id, tenant, not (tenant or user), user
        )

    async def _submit(self, task: Task) -> str:
        task = await files.attach(self.stores, task)
        scope = lifecycle.scope_of(task, trace=current_trace())
        await self.stores.replicas.lasting(lambda: lifecycle.submit(self.stores, task, scope))
        return task.id

    async def retry(
        self,
        task_id: str,
        from_turn: int | None = None,
        limits: LimitsFields | None = None,
        model: str | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> str:
        """Submit a new task that continues a failed or cancelled task, and return its id.

        With `from_turn`, the new task is a fork that runs that turn and the later ones again.
        Secrets are not copied, so pass `secrets` again.
        """
        task = await retry.prepare(self.stores, task_id, from_turn, dict(limits or {}), model)
        if secrets:
            request = Request.parse(dict(task.request) | {"secrets": secrets}, "The task")
            task = task.replace(request=request)
        return await self._submit(task)

    async def failed(
        self, seconds: float = 86400, error: str = "", **filter: Unpack[TaskSelection]
    ) -> list[Summary]:
        """List the tasks that failed in the last `seconds` and have not been retried, oldest first.

        `error` is a text that their error must contain.
        """
        return await retry.failed(
            self.stores, TaskFilter.parse(filter, "The filter"), seconds, error
        )

    async def last_attempt(self, task_id: str) -> str:
        """Return the id of the task's latest retry, or its own id if it has none."""
        return (await retry.latest(self.stores, await self.stores.task(task_id))).task.id

    async def attempts(self, task_id: str) -> Attempts:
        """Return the task's origin, if it is a retry or a fork, and its own retries and forks."""
        return await retry.attempts(self.stores, await self.stores.task(task_id))

    async def outcomes(self, task_ids: Sequence[str]) -> dict[str, Outcome]:
        """Return the outcomes of those tasks that have ended, by id. It doesn't wait."""
        return await outcomes(self.stores, task_ids)

    async def submit_plan(
        self, plan: PlanData, *, dry_run: bool = False, **fields: Unpack[PlanFields]
    ) -> str:
        """Submit a `Plan` or its data, and return the task's id.

        If a plan with the same `key` is unfinished, this returns that plan's id instead.
        """
        request = Request.parse({"plan": plan, "dry_run": dry_run, **fields}, "The plan")
        return await plans.open_twin(self.stores, request) or await self.submit_request(request)

    async def scope(
        self, plan: PlanData, timeout: float | None = 300, **fields: Unpack[PlanFields]
    ) -> Radius:
        """Return what a plan would touch, and whether it needs approval. No call runs."""
        task_id = await self.submit_plan(plan, dry_run=True, **fields)
        return Radius.load((await self.result(task_id, timeout))["output"])

    async def run(self, prompt: str | None = None, **fields: Unpack[TaskFields]) -> TaskResult:
        """Submit a task and wait for its result."""
        return await self.result(await self.submit(prompt, **fields))

    async def result(self, task_id: str, timeout: float | None = None) -> TaskResult:
        """Wait for a task to end, and return `{"id", "output", "turns", "usage"}`.

        Raises `TaskFailed`, `TaskCancelled` or `TimeoutError`.
        """
        return cast(TaskResult, await results.result(self.stores, task_id, timeout))

    async def events(
        self, task_id: str, after: int = 0, timeout: float | None = None
    ) -> AsyncGenerator[Event, None]:
        """Yield a task's past events, and then each new event until the task ends.

        `after` is how many events to skip. Streamed `text` events come in between. They are not
        stored, and `after` doesn't count them.
        """
        async with aclosing(results.events(self.stores, task_id, after, timeout)) as events:
            async for event in events:
                yield event.shown()

    async def task(self, task_id: str) -> TaskState:
        """Return a task's current state, events, usage, holds and decisions."""
        task = await self.stores.task(task_id)
        await self.stores.queries.note_claims([task])
        return task

    async def tree(self, task_id: str) -> Tree:
        """Return a task and its subtasks, with the chain of their hashes checked."""
        top = await self.stores.task(task_id)
        return Tree.of(top, await self.stores.family(top))

    async def tasks(self, **filter: Unpack[TaskFilterFields]) -> list[Summary]:
        """List the tasks that match the filters, newest first."""
        return await self.stores.tasks(TaskFilter.parse(filter, "The filter"))

    async def conversations(
        self,
        tenant: str | None = None,
        user: str | int | None = None,
        before: float | date | str | None = None,
        limit: int = 50,
    ) -> list[Conversation]:
        """List conversations, latest first, of any tenant and user unless one is named.

        For the next page, `before` is the last conversation's `updated`.
        """
        fields = {"tenant": tenant, "user": user, "before": before, "limit": limit}
        return await conversations.listed(
            self.stores, ConversationFilter.parse(fields, "The filter")
        )

    async def transcript(
        self,
        conversation: str,
        tenant: str | None = None,
        user: str | int | None = None,
        before: float | date | str | None = None,
        limit: int = 1000,
    ) -> list[TranscriptMessage]:
        """Return the messages of the conversation's last `limit` tasks, oldest first.

        For earlier ones, `before` is the first message's `at`. Raises `NotFound` if the
        conversation has no task.
        """
        key = ConversationKey.given(conversation, tenant, user)
        page = TranscriptPage.parse({"before": before, "limit": limit}, "The transcript")
        return await conversations.transcript(self.stores, key, page)

    async def delete_conversation(
        self, conversation: str, tenant: str | None = None, user: str | int | None = None
    ) -> int:
        """Cancel and erase a conversation's tasks, with their subtasks and files.

        This can't be undone. Returns how many tasks there were. Raises `NotFound` if there were
        none.
        """
        key = ConversationKey.given(conversation, tenant, user)
        return await erasure.delete_conversation(self.stores, key)

    async def request(self, task_id: str, turn: int) -> ChatRequest:
        """Return what the model was sent in a turn, in the format of chat completions."""
        return ChatRequest.of(
            await context.request_of(self.stores, await self.stores.task(task_id), turn)
        )

    async def cancel(self, task_id: str, by: str | None = None) -> State:
        """Cancel a task, and return its state afterwards."""
        return await lifecycle.cancel(self.stores, task_id, by or self.connection.user)

    async def say(self, task_id: str, text: str, by: str | None = None, *, key: str = "") -> None:
        """Add a message that the task's next turn sees. Its open approvals and questions close
        as overtaken. Saying it again with the same `key` changes nothing.

        Raises `Conflict` if the task has ended, or can't read one. Then submit a new task."""
        fields = {"task_id": task_id, "text": text, "by": by or self.connection.user}
        await steering.say(self.stores, fields, key)

    async def signal(
        self, task_id: str, name: str, value: Any = None, by: str | None = None, *, key: str = ""
    ) -> None:
        """Send a value to a task's current or next wait for this name.

        Sending again with the same `key` changes nothing. Raises `Conflict` if the task has ended.
        """
        fields = {"task_id": task_id, "name": name, "value": value}
        await signals.send(self.stores, fields | {"by": by or self.connection.user}, key)

    async def holds(self, **filter: Unpack[HoldFilterFields]) -> list[Hold]:
        """List the open holds that match the filters, oldest first."""
        return await approvals.open_holds(self.stores, HoldFilter.parse(filter, "The filter"))

    async def hold(self, hold_id: str) -> tuple[Hold, Decision | None]:
        """Return a hold and its decision. The decision is None while the hold is open."""
        return await self.stores.hold(hold_id)

    async def decide(
        self,
        hold_id: str,
        verdict: Verdict,
        by: str | None = None,
        **details: Unpack[DecisionFields],
    ) -> Decision:
        """Decide a hold. `verdict` is `approved`, `denied` or `answered`.

        `by` defaults to your login name. Raises `Conflict` if the hold was decided differently.
        """
        return await approvals.decide(
            self.stores, verdict, {"hold_id": hold_id, "by": by or self.connection.user, **details}
        )

    async def approve(
        self, hold_id: str, by: str | None = None, **details: Unpack[ApprovalFields]
    ) -> Decision:
        """Let a held call, task or plan run. `arguments` replace the call's own."""
        return await self.decide(hold_id, "approved", by, **details)

    async def deny(self, hold_id: str, by: str | None = None, note: str | None = None) -> Decision:
        """Refuse a held call, task, plan or question. For a call, the model sees the note."""
        return await self.decide(hold_id, "denied", by, note=note)

    async def answer(self, hold_id: str, value: Any, by: str | None = None) -> Decision:
        """Answer a question, or give the result of an interrupted call."""
        return await self.decide(hold_id, "answered", by, value=value)

    async def pause(self, name: str, kind: Kind | None = None, by: str | None = None) -> Pause:
        """Stop starting the steps of a capability or an agent.

        If a capability and an agent have this name, `kind` defaults to the agent.
        """
        return await pauses.pause(self.stores, name, kind, by or self.connection.user)

    async def resume(self, name: str, kind: Kind | None = None) -> Pause:
        """End the pause of a capability or an agent."""
        return await pauses.resume(self.stores, name, kind)

    async def tenant(self, name: str | int) -> Tenant:
        """Return a tenant's settings, and its spending in its budget's period or this month."""
        return await self._tenants.read(name)

    async def tenants(self) -> list[Tenant]:
        """List the tenants that have their own settings, or a finished task in this month."""
        return await self._tenants.read_all()

    async def set_tenant(self, name: str | int, **settings: Unpack[TenantFields]) -> Tenant:
        """Override the project file's settings for one tenant. None removes a limit."""
        return await self._tenants.change(name, settings)

    async def reset_tenant(self, name: str | int) -> Tenant:
        """Remove a tenant's overrides, so that the project file's settings apply again."""
        return await self._tenants.reset(name)

    async def _memory(self) -> "Memory":
        """Open the memory in a thread, since that blocks."""
        return await in_thread(lambda: self.connection.memory)

    @property
    def _tenants(self) -> Tenants:
        return Tenants(self.stores, lambda filter: self.connection.memory.stats(filter))

    async def forget(self, tenant: str | None = None, user: str | None = None) -> erasure.Forgotten:
        """Cancel and erase all the tasks and data of a tenant, or of one of its users.

        This can't be undone. A `user` without a `tenant` means that user's tasks that have no
        tenant.
        """
        memory = await self._memory()
        return await erasure.forget(self.stores, tenant, user, memory.erase)

    async def feedback(
        self, task_id: str, verdict: str, note: str | None = None, by: str | None = None
    ) -> "Feedback":
        """Mark a finished task as `good` or `bad`.

        Everything that learns from past tasks then uses this verdict in place of the outcome.
        """
        fields = {"verdict": verdict, "note": note, "by": by or self.connection.user}
        memory = await self._memory()
        return await in_thread(memory.feedback, await self.stores.task(task_id), **fields)

    async def route(
        self, prompt: str, tenant: str | None = None, user: str | None = None
    ) -> "Route":
        """Return the agent that `agent="auto"` would choose, and the reasons."""
        from chordal.engine import task_start

        request = Request.parse({"prompt": prompt, "tenant": tenant, "user": user}, "The task")
        memory = await self._memory()
        return await in_thread(
            task_start.choose_agent, memory, await self.published_catalog(), request
        )

    async def search_capabilities(
        self,
        query: str,
        limit: int = 10,
        tenant: str | None = None,
        agent: str | None = None,
        only: Sequence[str] | None = None,
    ) -> list[Match]:
        """Return the best matches among the capabilities that this agent may call.

        Each match has the parts of its score. With `only`, a name must also match one of those
        globs.
        """
        catalog = await self.published_catalog()
        permissions = UNRESTRICTED.within(catalog.agent(agent))
        if only is not None:
            permissions = permissions.within(Agent(only=tuple(only)))
        allowed = partial(permissions.admits, (await in_thread(self.connection.config)).policy)
        memory = await self._memory()
        return await in_thread(memory.capabilities, catalog, query, limit, allowed, tenant)

    async def offer(
        self, prompt: str, agent: str | None = None, tenant: str | None = None
    ) -> list[Offer]:
        """Say for each capability whether such a task would be offered it now, or why not."""
        from chordal.operations import offers

        request = Request.parse({"prompt": prompt, "agent": agent, "tenant": tenant}, "The task")
        catalog, config = await self.published_catalog(), await in_thread(self.connection.config)
        search = await in_thread(lambda: self.connection.memory.index())
        return await offers.explain(catalog, config.policy, search, request)

    async def stats(self, **filter: Unpack[StatsFilterFields]) -> list[Stats]:
        """Return counts, success, duration, tokens and cost, grouped as `by` says."""
        memory = await self._memory()
        return await in_thread(memory.stats, StatsFilter.parse(filter, "The filter"))

    async def schedules(self) -> list[ScheduleStatus]:
        """List the schedules, soonest first, each with its next time and its last task."""
        return await schedules.statuses(self.stores, self.settings)

    def mailbox(self, name: str) -> Mailbox:
        """Return a durable queue of notifications, for an interface such as the Slack bot."""
        return Mailbox(self.stores, name)

    async def status(self) -> dict[str, Any]:
        """Return counts of tasks and holds, the pauses, and each queue's load and workers."""
        return await status(self.stores)


class AsyncMemory:
    """Notes and past tasks. `Client.memory` has the same methods, without `await`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def search(
        self, query: str, tenant: str | None = None, limit: int = 10, user: str | None = None
    ) -> "list[Recollection]":
        """Return the notes and past tasks that best match the query."""
        return await in_thread(lambda: self._connection.memory.search(query, tenant, limit, user))

    async def recent(
        self, tenant: str | None = None, limit: int = 20, user: str | None = None
    ) -> "list[Recollection]":
        """Return the latest notes and past tasks."""
        return await in_thread(lambda: self._connection.memory.recent(tenant, limit, user))

    async def remember(
        self, text: str, tenant: str | None = None, *, user: str | None = None
    ) -> "Note":
        """Save a note for later tasks."""
        return await in_thread(lambda: self._connection.memory.remember(text, tenant, user=user))

    async def forget(self, id: str) -> None:
        """Remove a note or a past task from memory."""
        await in_thread(lambda: self._connection.memory.forget(id))

    async def prune(
        self,
        days: float,
        tenant: str | None = None,
        failed: bool = False,
        all_tenants: bool = False,
    ) -> dict[str, int]:
        """Forget what is older than `days`, and return the counts.

        With `failed`, only failed tasks are forgotten.
        """
        return await in_thread(
            lambda: self._connection.memory.prune(days, tenant, failed, all_tenants)
        )

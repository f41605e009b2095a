"""What is read from finished tasks: statistics, trees of subtasks, and the archive's interface."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, Protocol, Self

from pydantic import Field

from chordal.core.conversations import ConversationFilter, ConversationKey
from chordal.core.events import Spawned
from chordal.core.hold import Decision, Hold
from chordal.core.record import Record
from chordal.core.task import Selection, State, Summary, TaskFilter
from chordal.core.task_state import TaskState

Grouping = Literal["agent", "capability", "tenant", "user", "hour", "day", "week", "month"]


class StatsFilter(Selection):
    by: Grouping = "agent"
    """What to group the tasks by."""
    days: float | None = Field(None, gt=0, allow_inf_nan=False)
    """Only the tasks that were submitted within this many days."""


class SpendingFilter(StatsFilter):
    """Tenants' totals since the start of a recent day. Erased tasks count too, so that a user who
    deletes a conversation doesn't lower the tenant's bill."""

    by: Grouping = "tenant"


class Stats(Record):
    """Of one agent, capability, tenant or period. For a capability, `count`, `success_rate` and
    `seconds` are about its calls, and the rest about the tasks that called it."""

    name: str
    """The agent, capability, tenant, user or period."""
    count: int
    """How many tasks there were or, for a capability, how many calls."""
    tasks: int
    """How many tasks there were."""
    judged: int
    """How many the success rate is of."""
    success_rate: float | None
    """As corrected by feedback. Cancelled tasks don't count."""
    seconds: float
    """The mean."""
    tokens: int
    """Like `cost`, what the tasks themselves used. A subtask counts as a task of its own."""
    cached_tokens: int
    """The prompt tokens that providers read from their caches."""
    cache_write_tokens: int
    """The prompt tokens that providers wrote to their caches."""
    reasoning_tokens: int
    """The completion tokens that models spent on reasoning."""
    cost: float | None
    """In US dollars. None if no model had a known price."""


class Attempt(Record):
    id: str
    """The task's id."""
    state: State
    """Where that task stands."""
    fork: bool
    """Whether the later of the two tasks takes turns anew, or goes on where the earlier stopped."""


class Attempts(Record):
    """The tasks before and after one, in a line of retries and forks."""

    origin: Attempt | None
    """The task that this one goes on from, if it is a retry or a fork."""
    retries: list[Attempt]
    """Oldest first."""


class Tree(Record):
    task: Summary
    hash: str
    broken: bool = False
    """Its request, or its parent's, is not the one that was there when it was admitted."""
    subtasks: tuple["Tree", ...] = ()
    missing: tuple[str, ...] = ()
    """Subtasks that have left the archive."""

    @classmethod
    def of(cls, progress: TaskState, family: Mapping[str, TaskState]) -> Self:
        own, subtasks, missing = progress.task.hash, [], []
        for event in progress.find(Spawned):
            if not (child := family.get(event.task_id)):
                missing.append(event.task_id)
                continue
            tree, parent = cls.of(child, family), child.task.parent
            # A retry shows its origin's subtasks, which hang from the origin's hash.
            linked = event.inherited or (parent and parent.hash == own)
            subtasks.append(tree.replace(broken=not linked or tree.hash != event.hash))
        return cls(task=progress.summary, hash=own, subtasks=(*subtasks,), missing=(*missing,))

    @property
    def intact(self) -> bool:
        return not self.broken and all(each.intact for each in self.subtasks)


CorrelationKey = Literal["conversation", "idempotency_key"]
"""A field of the request that ties a tenant's tasks together."""


class History(Protocol):
    """Each method raises `Unavailable` while the database can't be reached."""

    def identity(self) -> str:
        """A random id that this archive got when it was made."""

    def watermark(self) -> float:
        """The latest of the ledger's watermarks that it was given, or 0."""

    def raise_watermark(self, time: float) -> None: ...

    def has(self, task_ids: Sequence[str]) -> list[bool]:
        """Say for each id whether a stored task has it. During an outage the answer is no."""

    def ended(self, task_ids: Collection[str]) -> list[tuple[str, float]]:
        """The id and the time of creation of each stored or erased task with one of these ids."""

    def store(self, tasks: Sequence[TaskState]) -> None:
        """Commit finished tasks. Storing one again, even at the same moment, changes nothing."""

    def task(self, task_id: str) -> TaskState | None: ...

    def tasks(self, filter: TaskFilter) -> list[Summary]: ...

    def retries(self, task_id: str, limit: int) -> list[TaskState]:
        """The last tasks that go on from this one, oldest first."""

    def earlier(
        self,
        tenant: str | None,
        correlation_key: CorrelationKey,
        value: str,
        before: float,
        limit: int,
        user: str | None = None,
    ) -> list[TaskState]:
        """The last `limit` tasks with this value that were created before a time, oldest first.
        They are fewer if they would weigh more than `HISTORY_BYTES`."""

    def conversation_ends(
        self,
        filter: ConversationFilter,
        also: Collection[ConversationKey],
        but: Collection[ConversationKey],
    ) -> list[Summary]:
        """The first and last task of each conversation on the filter's page and of those in
        `also`, leaving out those in `but`."""

    def hold(self, hold_id: str) -> tuple[Hold, Decision] | None: ...

    def owned_by(self, tenant: str | None, limit: int, user: str | None = None) -> list[str]:
        """The ids of some of a tenant's tasks, or of one user's in it."""

    def finished_before(self, time: float, limit: int) -> list[str]:
        """The ids of some tasks that ended before this time."""

    def hold_ids(self, tenant: str | None, user: str | None = None) -> set[str]: ...

    def erase(self, task_ids: Sequence[str], keep_spending: bool = False) -> None:
        """Delete tasks for good: storing one again doesn't bring it back. With `keep_spending`,
        their usage still counts for a `SpendingFilter`."""

    def erase_spending(self, tenant: str) -> None: ...

    def scrub(self) -> None:
        """Clear what was erased out of the database's files, as far as it allows."""

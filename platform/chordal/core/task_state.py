"""Where a task stands, worked out from its journal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from itertools import takewhile
from typing import Any, Self, TypeVar, overload

from chordal.core import journal
from chordal.core.agent import MAX_OFFERED, Agent, HookSpec
from chordal.core.call import CallLog, Result
from chordal.core.errors import Code
from chordal.core.events import (
    Answered,
    Called,
    Carried,
    Cause,
    Decided,
    Finished,
    Handed,
    Held,
    JournalEvent,
    Kept,
    Offered,
    Proposed,
    Reopened,
    Replied,
    Retried,
    Returned,
    Routed,
    Said,
    Shown,
    Spawned,
    Spent,
    Steered,
    Submitted,
    typed,
)
from chordal.core.files import Attachment
from chordal.core.hold import Decision, Hold
from chordal.core.journal import EventLike
from chordal.core.limits import DEFAULT_LIMITS, Allowance, Limits, Reached, Unit, Usage
from chordal.core.permissions import Permissions
from chordal.core.task import Outcome, State, Summary, Task

E = TypeVar("E", bound=JournalEvent)


@dataclass
class TaskState:
    task: Task
    events: list[JournalEvent]
    offered: dict[str, str] = field(default_factory=dict)
    """Definition hashes by name, in the order in which they were offered."""
    carried: dict[str, str] = field(default_factory=dict)
    """The hashes of the capabilities that the model knows from earlier tasks, and may still
    call."""
    context: dict[str, str] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)
    """By step."""
    files: dict[str, Attachment] = field(default_factory=dict)
    """The files that its calls returned, by id."""
    holds: dict[str, Hold] = field(default_factory=dict)
    decisions: dict[str, Decision] = field(default_factory=dict)
    """By hold id."""
    begun: bool = False
    """Whether the task's opening is over, so that it has gone or may go to the model."""
    claimed: bool = field(default=False, compare=False)
    """Whether a worker has the first turn, which is not in the journal until it ends."""
    equipped: bool = False
    """Whether the current agent has been initialized and offered its capabilities."""
    answered: Answered | None = None
    """An answer that has been neither sent back nor handed on."""
    handed: Handed | None = None
    """The last hand-off."""
    reopened: Reopened | None = None
    """The last time that the current agent's code began again, on a message."""
    messages: list[Steered] = field(default_factory=list)
    """The messages that were said to the task."""
    routed: Routed | None = None
    """How a task that was submitted to `auto` got its agent."""
    turns: int = 0
    usage: Usage = field(default_factory=Usage)
    outcome: Outcome | None = None
    successors: list[Agent] = field(default_factory=list)
    """The agents that the task was handed to, in order."""
    subtasks: dict[str, str] = field(default_factory=dict)
    """Task ids by the step of their call."""
    kept: dict[str, Any] = field(default_factory=dict)
    """The hooks' state."""
    call_log: CallLog = field(default_factory=CallLog, compare=False, repr=False)
    """Shared by the copies of a stored journal. Whoever reads it has it `updated` first."""
    project_hooks: tuple[HookSpec, ...] = field(default=(), compare=False)
    """Like the policy, they come from the worker's project file and not from the journal."""

    @classmethod
    def of(cls, events: Sequence[EventLike]) -> Self:
        first = typed(events[0])
        assert isinstance(first, Submitted)
        progress = cls(first.task, [first])
        progress.extend(events[1:])
        return progress

    def copy(self) -> Self:
        """A copy that can be extended, and whose `kept` can be changed, without changing this."""
        twin = object.__new__(type(self))
        own = vars(twin)
        own.update(vars(self))
        for name in _COLLECTIONS:
            own[name] = own[name].copy()
        if self.kept:
            twin.kept = deepcopy(self.kept)
        return twin

    def extend(self, events: Iterable[EventLike]) -> None:
        used = [self.usage]
        for given in events:
            event = given if isinstance(given, JournalEvent) else typed(given)
            self.events.append(event)
            if type(event) is not Called:  # The most frequent event changes nothing.
                self._apply(event, used)
        if len(used) > 1:
            self.usage = Usage.total(used)

    def _apply(self, event: JournalEvent, used: list[Usage]) -> None:
        """The event's usage goes into `used`, since one sum costs less than many."""
        match event:
            case Returned():
                self.results[event.step] = event.result
                for file in event.files:
                    self.files[file.id] = file
                # A plan's output names the file of each long result.
                if event.whole and not event.error and self.task.request.plan:
                    self.files[event.whole.id] = event.whole
                if event.usage:
                    used.append(event.usage)
            case Replied():
                self.turns += 1
                used.append(event.usage)
            case Offered():
                self.begun = self.equipped = True
                self._offer(event.capabilities, journal.is_call(event.step))
            case Finished():
                self.outcome = event.outcome
            case Carried():
                self.carried = event.capabilities
            case Shown() if event.text:
                self.context[event.key] = event.text
            case Shown():
                self.context.pop(event.key, None)
            case Held():
                self.holds[event.hold.id] = event.hold
            case Decided():
                self.decisions[event.decision.hold_id] = event.decision
            case Spent():
                used.append(event.usage)
            case Kept():
                self.kept[event.key] = event.value
            case Spawned():
                self.subtasks[event.step] = event.task_id
            case Handed():
                self.successors.append(event.agent)
                self.offered, self.carried, self.context = {}, {}, {}
                self.handed, self.answered, self.equipped = event, None, False
                self.reopened = None
            case Routed():
                self.task = self.task.replace(agent=event.agent, team=tuple(event.team))
                self.routed = event
            case Answered():
                self.answered = event
            case Steered():
                self.messages.append(event)
                if self.agent.uses_model:
                    self.answered = None
            case Reopened():
                self.reopened, self.answered = event, None
            case Said():
                self.answered = None

    def _offer(self, offers: dict[str, str], by_call: bool) -> None:
        if (permissions := self.permissions).only:
            offers = {name: offers[name] for name in filter(permissions.lists, offers)}
        if by_call:  # Calls run side by side, so only here is it known how much room is left.
            room = max(0, MAX_OFFERED - 1 - len(self.offered))  # The last place is the pager's.
            new = {*[name for name in offers if name not in self.offered][:room]}
            offers = {name: offers[name] for name in offers if name in new or name in self.offered}
        self.offered |= offers

    def since(self, marker: type[JournalEvent], kind: type[E]) -> list[E]:
        """The events of a class after the last of another, or else after the last hand-off."""
        found = []
        markers = (marker, Handed)
        for event in reversed(self.events):
            if isinstance(event, markers):
                break
            if isinstance(event, kind):
                found.append(event)
        return found[::-1]

    @overload
    def find(self, kind: type[E]) -> list[E]: ...
    @overload
    def find(self, kind: str) -> list[JournalEvent]: ...
    def find(self, kind: type[E] | str) -> list[E] | list[JournalEvent]:
        """The events of a class, or of a type such as a capability's own."""
        if isinstance(kind, str):
            return [event for event in self.events if event.type == kind]
        return [event for event in self.events if isinstance(event, kind)]

    def retries(self, step: str, cause: Cause) -> int:
        return sum(event.step == step and event.cause == cause for event in self.find(Retried))

    def ending(
        self, state: State, output: Any = None, error: str | None = None, code: str | None = None
    ) -> Outcome:
        code = code or {State.FAILED: Code.FAILED, State.CANCELLED: Code.CANCELLED}.get(state)
        return Outcome(
            state=state,
            output=output,
            error=error,
            code=code,
            turns=self.turns,
            usage=self.usage,
            files=(*self.files.values(),),
        )

    @property
    def all_files(self) -> list[Attachment]:
        """The files that the task was given, and then those that its calls returned."""
        return [*self.task.request.files, *self.files.values()]

    @property
    def agent(self) -> Agent:
        """The agent that has the task now."""
        return self.successors[-1] if self.successors else self.task.agent

    @property
    def callable(self) -> dict[str, str]:
        """The hashes, by name, of the definitions that a reply may call."""
        return self.carried | self.offered

    @property
    def prompt(self) -> str:
        """The current agent's first user message, or the one that its code began again on."""
        return (self.reopened or self.handed or self.task.request).text

    @property
    def added(self) -> list[Steered]:
        """The messages that were said to the task after that prompt."""
        return self.since(Reopened, Steered) if self.messages else []

    @property
    def unread(self) -> list[Steered]:
        """The added messages that an agent in code can't read until it has ended."""
        return self.added if self.messages and not self.agent.uses_model else []

    @property
    def asked(self) -> str:
        """All that the agent is asked, for guards and judges: the request's history, the prompt,
        and the messages since."""
        history = () if self.handed else self.task.request.history
        earlier = (f"{each.role}: {each.content}" for each in history)
        return "\n\n".join([*earlier, self.prompt, *(each.text for each in self.added)])

    @property
    def input(self) -> dict[str, Any]:
        given = self.handed or self.routed
        return dict((given.input if given else self.task.request.input) or {})

    @property
    def shared(self) -> dict[str, Any]:
        """The prompt, and the fields of every input and output so far. Later ones win."""
        if self.handed:
            shared = dict(self.handed.shared)
        else:
            shared = {"prompt": self.task.request.prompt} | self.input
        if self.messages and (said := [each.text for each in self.since(Handed, Steered)]):
            shared["prompt"] = "\n\n".join([str(shared.get("prompt") or ""), *said]).lstrip()
        return shared

    @property
    def exhausted(self) -> Reached | None:
        """The limit that forbids another turn, if one does. An agent's `turns` counts its own."""
        task = self.task
        if not self.handed:
            return task.limits.reached(self.turns, self.usage)
        whole = task.limits.replace(turns=task.request.limits.turns)
        own = self.agent.limits.over(Limits(turns=whole.turns or DEFAULT_LIMITS.turns))
        since = self._since_handed()
        return whole.reached(self.turns, self.usage) or own.reached(since.turns, since.usage)

    @property
    def allowance(self) -> Allowance | None:
        """The cost limit and what has been spent of it, if the task has one."""
        return self._allowance("cost")

    def _allowance(self, unit: Unit) -> Allowance | None:
        """Return the task's limit or a successor's own, whichever has less left."""
        task = self.task
        limit = (
            task.request.limits.of(unit) or task.agent.limits.of(unit) or DEFAULT_LIMITS.of(unit)
        )
        whole = Allowance(limit, self.usage.amount(unit), unit) if limit else None
        if not (self.handed and (own_limit := self.agent.limits.of(unit))):
            return whole
        own = Allowance(own_limit, self._since_handed().usage.amount(unit), unit)
        return whole if whole and whole.left <= own.left else own

    @property
    def allowances(self) -> list[Allowance]:
        """The limits that a request is checked against before it is sent."""
        return [each for each in (self.allowance, self._allowance("tokens")) if each]

    def _since_handed(self) -> "TaskState":
        since = TaskState(self.task, [])
        since.extend(takewhile(lambda event: event is not self.handed, reversed(self.events)))
        return since

    @property
    def agents(self) -> tuple[Agent, ...]:
        """Every agent that has had the task, in order."""
        return (self.task.agent, *self.successors)

    @property
    def plan_steps(self) -> dict[str, str]:
        """The steps of the latest plan's calls, by their ids in the plan."""
        return {event.id: event.step for event in self.since(Proposed, Called) if event.id}

    @property
    def model(self) -> str | None:
        """A request's model overrides that of the agent it names, and not a successor's."""
        asked, own = self.task.request.model, self.agent.model
        return own or asked if self.successors else asked or own

    @property
    def permissions(self) -> Permissions:
        permissions = self.task.inherited.within(self.task.agent)
        for agent in self.successors:
            permissions = permissions.within(agent)
        return permissions.replace(hooks=self.hooks) if self.project_hooks else permissions

    @property
    def hooks(self) -> tuple[HookSpec, ...]:
        """The current agent's hooks, and then the project's that the agent doesn't list."""
        own = self.agent.hooks
        if not self.project_hooks:
            return own
        return (*own, *(spec for spec in self.project_hooks if spec not in own))

    def family(self, find: Callable[[str], Self]) -> Iterator[Self]:
        """The task and its subtasks, to any depth."""
        yield self
        for child in self.subtasks.values():
            yield from find(child).family(find)

    @property
    def open_subtasks(self) -> list[str]:
        """The subtasks whose results have not come back. A retry doesn't wait for its origin's."""
        waiting = [id for step, id in self.subtasks.items() if step not in self.results]
        if not (waiting and self.task.origin):
            return waiting
        theirs = {e.task_id for e in self.find(Spawned) if e.inherited}
        return [id for id in waiting if id not in theirs]

    @property
    def created(self) -> float:
        return self.events[0].at

    @property
    def open_holds(self) -> list[Hold]:
        return [hold for hold in self.holds.values() if hold.id not in self.decisions]

    @property
    def denied(self) -> set[str]:
        """The steps that needed an approval and did not get it."""
        unapproved = (self.holds[id] for id, d in self.decisions.items() if d.verdict != "approved")
        return {hold.step for hold in unapproved if hold.kind == "approval"}

    @property
    def state(self) -> State:
        if self.outcome:
            return self.outcome.state
        if self.open_holds:
            return State.HELD
        return State.RUNNING if self.claimed or len(self.events) > 1 else State.QUEUED

    @property
    def summary(self) -> Summary:
        request = self.task.request
        return Summary(
            id=self.task.id,
            state=self.state,
            agent=self.task.agent.name,
            prompt=request.text[:200],
            tenant=request.tenant,
            conversation=request.conversation,
            created=self.created,
            finished=self.events[-1].at if self.outcome else None,
            turns=self.turns,
            usage=self.usage,
            error=self.outcome.error if self.outcome else None,
            code=self.outcome.code if self.outcome else None,
            user=request.user,
            metadata=request.metadata,
        )


_COLLECTIONS = (
    "events",
    *(each.name for each in fields(TaskState) if each.default_factory in (list, dict, set)),
)

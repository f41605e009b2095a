"""What comes before a task's first request: its agent, its place in line, approval and offers."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from chordal.concurrency import in_thread, user_code
from chordal.core.agent import MAX_OFFERED, Agent
from chordal.core.capability import FINDER
from chordal.core.catalog import Catalog, Search, checked, team_of
from chordal.core.errors import Code, InvalidInput, Unavailable
from chordal.core.events import Kept, Offered, Retried, Routed, Shown, Spent
from chordal.core.hold import Hold
from chordal.core.hook import Hook, Suspend, Turn
from chordal.core.memory import RECALL, REMEMBER, Owner, Route
from chordal.core.policy import Policy
from chordal.core.reports import CorrelationKey
from chordal.core.task import Request, State, Task
from chordal.core.task_state import TaskState
from chordal.engine import marks, retry
from chordal.engine.moves import Move, Wait, claim_of
from chordal.engine.stores import Stores
from chordal.ledger import queues

if TYPE_CHECKING:
    from chordal.search.memory import Memory

logger = logging.getLogger(__name__)


def choose_agent(memory: "Memory", catalog: Catalog, request: Request, text: str = "") -> Route:
    """Choose among the agents that can take the request. With none defined, use the default.

    If `text` is given, the choice goes by it and not by the request's own text.
    """
    able = []
    for agent in catalog.agents.values() or [Agent()]:
        with suppress(InvalidInput):
            checked(request, agent)
            able.append(agent)
    if not able:
        raise InvalidInput(
            "No agent can take this task: each needs another input, or lacks a capability that "
            "it names. Name an agent to learn which."
        )
    return memory.route(text or request.text, Owner(request.tenant, request.user), able)


async def bind_agent(memory: "Memory", catalog: Catalog, turn: Turn, text: str) -> None:
    """Give the task to its agent, as if it had been submitted to that one."""
    task = turn.progress.task
    chosen = await in_thread(choose_agent, memory, catalog, task.request, text)
    agent = catalog.agent(chosen.agent)
    agent = agent.replace(model=agent.model or task.agent.model)
    limit = task.replace(agent=agent).limits.seconds
    given, deadline = checked(task.request, agent).input, limit and turn.progress.created + limit
    route = chosen.replace(candidates=chosen.candidates[:5]).plain()
    turn.add(Routed(agent, [*team_of(agent, catalog)], given, deadline, route))


def best_successor(memory: "Memory", turn: Turn, agents: Sequence[Agent]) -> Agent | None:
    """Return the agent with the best record, or None if no similar task is on record."""
    request = turn.progress.task.request
    chosen = memory.route(request.text, Owner(request.tenant, request.user), agents)
    if chosen.basis == "description":
        return None
    return next(agent for agent in agents if agent.name == chosen.agent)


NEIGHBOURS = 20
"""How far back to look among the tasks that share a key or a conversation."""
RECHECK_SECONDS = 600
"""A task that is not woken looks again after this, as when an older worker ended the one ahead."""
LASTING = (Retried, Spent, Kept)
"""The events that are kept when a task's start is broken off, to be done again."""


def patiently(progress: TaskState) -> Wait:
    """A wait that grows with the time waited, so that long waits cost little."""
    return Wait(min(10, max(0.05, (time.time() - progress.created) / 10)))


def _until_end_of(task_id: str) -> Wait:
    return Wait(RECHECK_SECONDS, lines=[queues.behind(task_id)])


def _got_going(task: TaskState) -> bool:
    """Return False for a task that ended while it waited for others.

    The end of such a task doesn't show that the tasks ahead of it have ended.
    """
    return not task.outcome or task.begun or bool(task.holds)


def _speaks_for_its_key(task: TaskState) -> bool:
    """Say whether later tasks with the same idempotency key may take this task's outcome."""
    return _got_going(task) or bool(task.task.origin or (task.outcome and task.outcome.original))


def _wants(progress: TaskState) -> tuple[tuple[str, ...], int]:
    """The capabilities that the current agent is offered by name, and how many by a search."""
    task, agent = progress.task, progress.agent
    if not agent.uses_model or agent.only == ():
        return (), 0
    if progress.handed:  # What the request named was for the first agent.
        request = task.request.replace(capabilities=None, search=None)
        task = task.replace(agent=agent, request=request)
    return task.named, task.search


class TaskStart:
    def __init__(
        self, stores: Stores, policy: Policy, search: Callable[[], Search], memory: "Memory"
    ) -> None:
        self._stores = stores
        self._policy = policy
        self._search = search
        self._memory = memory

    async def route(self, turn: Turn, text: str) -> Wait:
        """Choose the agent of an `auto` task. The turn is then taken again, under that agent."""
        if not (catalog := await self._stores.catalog.current()).published:
            return patiently(turn.progress)  # Agents may be defined in capability modules.
        await bind_agent(self._memory, catalog, turn, text)
        return Wait()

    async def begin(self, turn: Turn, hooks: Sequence[Hook]) -> Move | None:
        """Prepare the agent's first request. Returns a move if the task must wait, or has ended."""
        task = turn.progress.task
        if not turn.progress.begun:  # Or else the task has been handed to another agent.
            if move := await self._behind_others(turn) or self._approval(turn):
                return move
            if task.origin and not task.parent:  # A subtask has the marks of its retried parent.
                await self._inherit_marks(turn)
            if task.origin and task.origin.turns:
                return await retry.inherit(self._stores, self._policy, turn, task.origin)
            if task.origin:
                await retry.inherit_signals(self._stores, turn, task.origin)
        catalog = await self._stores.catalog.as_delivered()
        if not catalog.published and (task.request.plan or _wants(turn.progress) != ((), 0)):
            logger.info("Task %s waits for the first capability worker to start.", task.id)
            return patiently(turn.progress)
        if task.request.plan:
            turn.add(Offered({}))
            return None
        try:
            for hook in hooks:
                await user_code(hook.initialize, turn)
            names = await choose_capabilities(turn.progress, catalog, self._policy, self._search)
            names += requested(turn, catalog, self._policy, names)
            if turn.progress.agent.memory:
                await self._recall(turn)
        except (Suspend, Unavailable):  # All of this will be done again.
            turn.recorded[:] = [event for event in turn.recorded if isinstance(event, LASTING)]
            raise
        offered = {name: catalog.capability(name).hash for name in names}
        turn.add(Offered(offered))
        return None

    async def _inherit_marks(self, turn: Turn) -> None:
        if found := await marks.of_origins(self._stores, turn.progress):
            await self._stores.ledger.mark(turn.scope.id, found)
            turn.marks = found

    async def _recall(self, turn: Turn) -> None:
        progress = turn.progress
        may_call = partial(progress.permissions.admits, self._policy)
        owner, agent = Owner(turn.scope.tenant, turn.scope.user), progress.agent.name
        if text := await in_thread(self._memory.briefing, progress.prompt, owner, agent, may_call):
            turn.add(Shown("memory", text))

    async def _behind_others(self, turn: Turn) -> Move | None:
        """Wait for the task ahead, under the idempotency key and then in the conversation."""
        progress = turn.progress
        try:
            if ahead := await self._just_ahead(progress.task, "idempotency_key"):
                return _until_end_of(ahead)
            if twin := await self._twin(progress):
                if outcome := twin.outcome:
                    return outcome.replace(original=outcome.original or twin.task.id)
                return _until_end_of(twin.task.id)
            if ahead := await self._just_ahead(progress.task, "conversation"):
                return _until_end_of(ahead)
            earlier = await self._stores.earlier(progress, "conversation", NEIGHBOURS, _got_going)
        except Unavailable as error:
            logger.warning("Task %s waits for the archive. %s", progress.task.id, error)
            return patiently(progress)
        if unfinished := [task.task.id for task in earlier if not task.outcome]:
            return _until_end_of(unfinished[-1])
        # A task that was cancelled while we looked must not go to the model beside the next one.
        claim = claim_of(turn)
        return Wait() if earlier and await self._stores.ledger.disowned([claim]) else None

    async def _just_ahead(self, task: Task, correlation_key: CorrelationKey) -> str | None:
        """The task directly before this one, if it has yet to end. This reads no journal, and
        each task of a long queue waits for another, so each ending wakes only one."""
        # A fork doesn't wait for its origin.
        if not getattr(task.request, correlation_key) or task.origin:
            return None
        return (await self._stores.queries.ahead(task, correlation_key, 1)).unfinished

    async def _twin(self, progress: TaskState) -> TaskState | None:
        """The task whose outcome stands for this one's idempotency key."""
        twins = await self._stores.earlier(
            progress, "idempotency_key", NEIGHBOURS, _speaks_for_its_key
        )
        # If none does, the first was stopped before it began. Only its retry goes on from there.
        first = twins[0] if twins and not progress.task.origin else None
        return next(filter(_speaks_for_its_key, twins), first)

    def _approval(self, turn: Turn) -> Move | None:
        progress, request = turn.progress, turn.progress.task.request
        if not request.require_approval or request.plan:  # A plan has its own hold.
            return None
        decisions = (each for each in progress.decisions.values() if each.verdict != "overtaken")
        if decision := next(decisions, None):
            if decision.verdict == "approved":
                return None
            return progress.ending(
                State.FAILED, error=f"The task was {decision}.", code=Code.DENIED
            )
        shown = request.model_dump(mode="json", exclude_defaults=True, exclude={"context"})
        if progress.messages:
            shown["messages"] = [each.text for each in progress.messages]
        return Hold.open(
            turn.scope,
            str(turn.number),
            progress.permissions.hold_seconds(self._policy),
            kind="approval",
            arguments=shown,
            reason="it was submitted with require_approval",
            **self._policy.approver_rule(None).of_hold(request.user),
        )


def requested(turn: Turn, catalog: Catalog, policy: Policy, offered: Collection[str]) -> list[str]:
    """Take the names that hooks have given to `Turn.offer`. Returns the new and allowed ones."""
    if turn.offers and not catalog.published:
        raise Suspend(patiently(turn.progress))
    wanted, turn.offers = dict.fromkeys(turn.offers), []
    names = [
        name
        for name in wanted
        if catalog.capability(name)
        and name not in offered
        and turn.progress.permissions.admits(policy, name)
    ]
    if names and (count := len(offered) + len(names)) > MAX_OFFERED:
        raise InvalidInput(f"Hooks bring the capabilities to {count}; the limit is {MAX_OFFERED}.")
    return names


async def offer_requested(stores: Stores, policy: Policy, turn: Turn) -> None:
    """Offer what hooks have asked for since the agent was initialized."""
    if turn.offers and turn.progress.equipped:
        catalog = await stores.catalog.current()
        if names := requested(turn, catalog, policy, turn.progress.offered):
            turn.add(Offered({name: catalog.capability(name).hash for name in names}))


async def choose_capabilities(
    progress: TaskState, catalog: Catalog, policy: Policy, index: Callable[[], Search]
) -> list[str]:
    """Return the names of the capabilities that the current agent starts with."""
    (named, search), permissions = _wants(progress), progress.permissions
    if not named and search and (only := progress.agent.only):
        named = tuple(name for name in only if name in catalog.capabilities)[:MAX_OFFERED]
        if len(named) == len(only):  # It has no glob, so a search could add nothing.
            search = 0
    if permissions.only:
        named = tuple(filter(permissions.lists, named))
    if len(named) > MAX_OFFERED:
        raise InvalidInput(f"The task names {len(named)} capabilities; the limit is {MAX_OFFERED}.")

    def allowed(name: str) -> bool:
        return name not in named and permissions.admits(policy, name)

    def available(*names: str) -> list[str]:
        return [name for name in names if name in catalog.capabilities and allowed(name)]

    if progress.agent.memory:
        named = (*named, *available(REMEMBER, RECALL))[:MAX_OFFERED]
    if not (count := min(search, MAX_OFFERED - len(named))):
        return list(named)
    tenant = progress.task.request.tenant
    matches = await in_thread(
        (await in_thread(index)).search, catalog, progress.prompt, count, allowed, tenant
    )
    names = [*named, *(match.name for match in matches)]
    findable = (
        each.searchable and name not in names and allowed(name)
        for name, each in catalog.capabilities.items()
    )
    if len(names) + 2 < MAX_OFFERED and any(findable):  # The finder, a match, the pager.
        names += available(FINDER)
    return names

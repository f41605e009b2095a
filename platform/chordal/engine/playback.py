"""Replaying an ended task for an evaluation, in the caller's process.

The real evaluators take the turns. Their moves are applied to a state in memory and never reach the
ledger, so no call can run, and nothing is held, announced or stored. Only the model is asked.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar, cast

from chordal.concurrency import in_thread
from chordal.config.project import Project
from chordal.core import journal, planning, tiers
from chordal.core.agent import Agent
from chordal.core.call import Arguments
from chordal.core.capability import Definition
from chordal.core.catalog import Catalog
from chordal.core.comparison import (
    FATES,
    ComparedCall,
    Comparison,
    Fate,
    Opinion,
    Run,
    fate_of,
)
from chordal.core.errors import ChordalError, Code, InvalidInput, TaskFailed, Unavailable
from chordal.core.events import (
    Called,
    Cleared,
    Decided,
    Handed,
    Held,
    JournalEvent,
    Offered,
    Replied,
    Returned,
    Shown,
    Spent,
    Steered,
    Submitted,
)
from chordal.core.hold import Decision, Hold
from chordal.core.hook import Suspend, Turn
from chordal.core.limits import Usage
from chordal.core.messages import ModelRequest
from chordal.core.model import ModelReply, Models, OnText
from chordal.core.policy import Policy, is_policys_reason
from chordal.core.task import State
from chordal.core.task_state import TaskState
from chordal.engine import file_parts, lifecycle
from chordal.engine.approvals import CallRouter
from chordal.engine.evaluators import Evaluators
from chordal.engine.handoffs import Router
from chordal.engine.hooks import ContextFiles
from chordal.engine.model_request import ModelChoice, ModelRequests, SideRequests
from chordal.engine.moves import Answer, Chord, requested_pause
from chordal.engine.plans import Plans
from chordal.engine.spending import LimitedModels
from chordal.engine.stores import Stores
from chordal.ledger.records import Route

T = TypeVar("T")
ATTEMPTS = 4
UNRECORDED = "This call has no recorded result, so it was not run."
_ANY_OPINION: tuple[Opinion, ...] = (None, True, False)

_NOT_REPLAYED = (
    *(Code.SECRET_FOUND, Code.GUARD_REFUSED, Code.CHECK_FAILED),
    *(Code.BUDGET, Code.TIME_LIMIT, Code.WORKER_LOST),
)
"""Failures that can't happen in a replay, which has no hooks, budgets, time limit or workers."""


@dataclass(frozen=True)
class Changes:
    """What a replay does differently from the project as it stands."""

    system: str | None = None
    model: str | None = None
    policy: Policy | None = None

    @property
    def only_policy(self) -> bool:
        return bool(self.policy) and self.system is None and not self.model


@dataclass(frozen=True)
class _Taped:
    """A call of the recording."""

    call: ComparedCall
    state: TaskState
    """Has the task's agents up to this call, for their permissions."""
    definition: Definition | None
    opinions: tuple[Opinion, ...]
    events: list[JournalEvent]
    """What it offered and showed, and its result. Empty if it has none to give again."""


class _Skipped(Exception):
    """The task can't be replayed. The message says why."""


class Playback:
    def __init__(
        self, stores: Stores, project: Project, catalog: Catalog, models: Models, changes: Changes
    ) -> None:
        self._stores = stores
        self._project = project
        self._catalog = catalog
        self._changes = changes
        self._policy = policy = changes.policy or project.config.policy
        self._agents = {**catalog.agents, **{agent.name: agent for agent in project.agents}}
        direct = _DirectModels(stores, project, models)
        choice = cast(ModelChoice, direct)
        model_requests = ModelRequests(stores, policy, models, cast(LimitedModels, direct), choice)
        router, no_code = CallRouter(stores, policy), cast(Any, None)
        plans = Plans(stores, policy, router)
        self._evaluators = Evaluators(stores, model_requests, router, plans, no_code, no_code)
        self._side_requests = SideRequests(stores, choice, model_requests)

    async def compare(self, task_id: str, may_ask: bool = True) -> Comparison:
        """Without `may_ask`, a task that needs the model is skipped."""
        recorded = await self._stores.task(task_id)
        tape = await self._tape(recorded)
        before, summary = _run(recorded, [each.call for each in tape]), recorded.summary
        same = Comparison(
            id=task_id, agent=summary.agent, prompt=summary.prompt, before=before, after=before
        )
        if why := _why_not(recorded):
            return same.replace(skipped=why)
        ruled = [self._ruled(each.call, each.state, each) for each in tape]
        agents = recorded.agents
        is_code = recorded.task.request.plan or not all(self._now(a).uses_model for a in agents)
        newly_refused = any(
            call.fate == "refused" and each.call.fate != "refused"
            for call, each in zip(ruled, tape, strict=True)
        )
        if is_code or (self._changes.only_policy and not newly_refused):
            return same.replace(after=before.replace(calls=tuple(ruled)))
        if before.code in _NOT_REPLAYED:
            return same.replace(skipped=f"it failed with {before.code}, which no replay repeats")
        if not may_ask:
            return same.replace(skipped="the replay reached its cost limit")
        progress, calls = self._start(recorded), list[ComparedCall]()
        try:
            progress.outcome = progress.ending(
                State.SUCCEEDED, await self._play(progress, recorded, tape, calls)
            )
        except (_Skipped, ChordalError) as error:
            code = error.code if isinstance(error, TaskFailed) else Code.MODEL_ERROR
            if code == Code.MODEL_ERROR:  # It says nothing of the change.
                return same.replace(skipped=str(error), spent=progress.usage)
            progress.outcome = progress.ending(State.FAILED, error=str(error), code=code)
        return same.replace(after=_run(progress, calls), asked_model=True, spent=progress.usage)

    def _now(self, agent: Agent) -> Agent:
        """The agent as it is defined today, if it still is."""
        agent = self._agents.get(agent.name, agent)
        return agent.replace(model=self._changes.model or agent.model)

    def _start(self, recorded: TaskState) -> TaskState:
        task, changes = recorded.task, self._changes
        agent = self._now(task.agent)
        if changes.system is not None:
            agent = agent.replace(system=changes.system)
        used = next((reply.model for reply in recorded.find(Replied)), None)
        model = changes.model or task.request.model or agent.model or used
        request = task.request.replace(model=model, stream=False)
        team = tuple(map(self._now, (*task.team, *self._agents.values())))
        team = tuple(each for each in team if each.name != agent.name)
        task = task.replace(request=request, agent=agent, team=team)
        progress = TaskState.of([Submitted(task, at=recorded.created)])
        progress.routed = recorded.routed
        return progress

    async def _play(
        self,
        progress: TaskState,
        recorded: TaskState,
        tape: list[_Taped],
        calls: list[ComparedCall],
    ) -> Any:
        """Return the output. Each call is added to `calls`, which a failure leaves as it is."""
        unused: dict[bytes, list[_Taped]] = {}
        for each in tape:
            unused.setdefault(each.call.key, []).append(each)
        went_to = {agent.name for agent in recorded.successors}
        router = Router(
            self._stores, lambda _, agents: next((a for a in agents if a.name in went_to), None)
        )
        scope, number = lifecycle.scope_of(progress.task), 1
        said = _messages(recorded)
        while True:
            turn = Turn(scope, number, progress, ask_model=self._side_requests.from_thread)
            if not progress.equipped:
                await self._equip(turn, recorded)
            while said and said[0][0] <= progress.turns:
                turn.add(said.pop(0)[1])
            with suppress(Suspend):  # A compaction, after which the turn is taken again.
                try:
                    move = await self._evaluators.evaluate(turn, ())
                    if isinstance(move, Answer) and said:  # It has answered sooner this time.
                        turn.add(said.pop(0)[1])
                    elif isinstance(move, Answer) and not await router.hand_over(turn, move.output):
                        return move.output
                except TaskFailed:
                    calls += self._answer(turn, [], unused)
                    raise
                calls += self._answer(
                    turn, [*move.members] if isinstance(move, Chord) else [], unused
                )
                if isinstance(move, Hold):
                    _approve(turn, move)
                if isinstance(move, Chord | Answer):
                    number += 1

    async def _equip(self, turn: Turn, recorded: TaskState) -> None:
        """Give the agent what it began with in the recording, and what it names today."""
        progress, agent = turn.progress, turn.progress.agent
        if not agent.uses_model:
            raise _Skipped(f"it would go to {agent.name}, whose code a replay doesn't run")
        offers: dict[str, str] = {}
        for event in _opening(recorded, agent.name):
            if isinstance(event, Offered):
                offers |= event.capabilities
            elif event.key != planning.CONTEXT_KEY and not event.key.startswith(
                ContextFiles.PREFIX
            ):
                turn.show(event.key, event.text)
        await in_thread(ContextFiles(self._project.folder).initialize, turn)
        was = next((a for a in recorded.agents if a.name == agent.name), agent)
        dropped = {*was.capabilities} - {*agent.capabilities}
        offers = {name: hash for name, hash in offers.items() if name not in dropped}
        offers = dict.fromkeys(agent.capabilities, "") | offers
        turn.add(self._offered(progress, offers))

    def _offered(self, progress: TaskState, offers: Mapping[str, str]) -> Offered:
        admitted = (name for name in offers if progress.permissions.admits(self._policy, name))
        found = {name: self._definition(name, offers[name]) for name in admitted}
        return Offered({name: each.hash for name, each in found.items() if each})

    def _definition(self, name: str, hash: str | None = None) -> Definition | None:
        """Today's, or else the recorded one."""
        known = self._stores.catalog.known([hash] if hash else [])
        return self._catalog.capabilities.get(name) or next(iter(known), None)

    def _answer(
        self, turn: Turn, members: list[Route], unused: dict[bytes, list[_Taped]]
    ) -> Iterator[ComparedCall]:
        """Give each of the turn's calls its recorded result, or an error if it has none."""
        progress = turn.progress
        routed = {member.step for member in members}
        for event in [each for each in turn.recorded if isinstance(each, Called)]:
            name, step = event.capability, event.step
            definition = self._definition(name, progress.callable.get(name))
            call = ComparedCall(
                capability=name, arguments=_whole(event, definition), fate="refused"
            )
            if step not in routed:
                result = progress.results.get(step)
                yield call.replace(reason=result.content if result else "")
                continue
            # Repeats get their results in the recorded order, and then the last one again.
            same = unused.get(call.key, [])
            taped = same.pop(0) if len(same) > 1 else next(iter(same), None)
            events = taped.events if taped else []
            for each in events or [Returned(UNRECORDED, error=True)]:
                given = (
                    self._offered(progress, each.capabilities)
                    if isinstance(each, Offered)
                    else each
                )
                turn.add(given.replace(step=step))
            unknown = _Taped(call, progress, definition, _ANY_OPINION, [])
            yield self._ruled(call, progress, taped or unknown).replace(recorded=bool(events))

    def _ruled(self, call: ComparedCall, state: TaskState, taped: _Taped) -> ComparedCall:
        """The call with the fate that the new policy gives it."""
        if not (definition := taped.definition) or definition.problem_with(call.arguments):
            return taped.call
        today = TaskState(state.task.replace(agent=self._now(state.task.agent)), [])
        today.successors = [*map(self._now, state.successors)]
        fate, reason = fate_of(today.permissions, self._policy, definition, taped.opinions)
        return call.replace(fate=fate, reason=reason)

    async def _tape(self, recorded: TaskState) -> list[_Taped]:
        hashes = {n: h for each in recorded.find(Offered) for n, h in each.capabilities.items()}
        hashes |= {c.capability: c.definition for c in recorded.find(Called) if c.definition}
        await self._stores.catalog.definitions([*hashes.values()])
        holds = {h.step: h for h in reversed(recorded.holds.values()) if h.kind == "approval"}
        by_step: dict[str, list[JournalEvent]] = {}
        for event in recorded.events:
            if isinstance(event, Offered | Shown | Returned):
                by_step.setdefault(event.step, []).append(event)
        state, planned, tape = TaskState(recorded.task, []), {}, []
        for event in recorded.events:
            if isinstance(event, Handed):
                state = state.copy()
                state.extend([event])
            elif isinstance(event, Cleared):
                planned = {call.id: call for call in event.radius.calls}
            elif isinstance(event, Called):
                events = by_step.get(event.step, [])
                result = next((each for each in events if isinstance(each, Returned)), None)
                fate: Fate = "run"
                reason = ""
                if hold := holds.get(event.step):
                    fate, reason = "held", hold.reason
                elif radius := planned.get(event.id or ""):
                    fate, reason = FATES[radius.action], radius.reason
                elif result and _was_refused(recorded, result):
                    fate, reason = "refused", result.content
                if not result or fate == "refused":
                    events = []
                # A subtask's usage is its own, and must not count toward the replay's limits.
                events = [e.replace(usage=None) if e is result else e for e in events]
                definition = self._definition(event.capability, hashes.get(event.capability))
                arguments = _whole(event, definition)
                call = ComparedCall(
                    capability=event.capability, arguments=arguments, fate=fate, reason=reason
                )
                tape.append(_Taped(call, state, definition, _opinions(call, definition), events))
        return tape


def _was_refused(recorded: TaskState, result: Returned) -> bool:
    """No worker gave this error, and no person did."""
    is_decided = any(hold.step == result.step for hold in recorded.holds.values())
    return result.error and result.seconds is None and not is_decided


def _opinions(call: ComparedCall, definition: Definition | None) -> tuple[Opinion, ...]:
    """What the capability's `ask` may have said of a recorded call, going by its fate."""
    if call.fate == "run":
        return (None, False)
    if call.fate == "held" and not is_policys_reason(call.reason):
        return (call.reason,)
    # The level of autonomy is looked at last, once `ask` has said nothing.
    levels = (Policy(autonomy=level) for level in ("cautious", "proactive", "scheduled"))
    by_level = definition and any(each.rule(definition).reason == call.reason for each in levels)
    return (None,) if by_level else _ANY_OPINION


def _whole(event: Called, definition: Definition | None) -> Arguments:
    return definition.with_defaults(event.arguments) if definition else event.arguments


def _opening(recorded: TaskState, agent: str) -> Iterator[Offered | Shown]:
    """What the agent was offered and shown before its first reply."""
    is_its = recorded.task.agent.name == agent
    for event in recorded.events:
        if isinstance(event, Handed):
            is_its = event.agent.name == agent
        elif is_its and isinstance(event, Replied):
            return
        elif is_its and isinstance(event, Offered | Shown) and not journal.is_call(event.step):
            yield event


def _messages(recorded: TaskState) -> list[tuple[int, Steered]]:
    """What was said to the task, each with the number of replies before it."""
    replies, found = 0, []
    for event in recorded.events:
        replies += isinstance(event, Replied)
        if isinstance(event, Steered):
            found.append((replies, event))
    return found


def _approve(turn: Turn, hold: Hold) -> None:
    """Let a plan go on, so that its calls come up. Each is then ruled on by itself."""
    turn.add(Held(hold))
    now = datetime.now(UTC)
    turn.add(Decided(Decision(hold_id=hold.id, verdict="approved", by="the replay", at=now)))


def _why_not(recorded: TaskState) -> str | None:
    if not recorded.outcome:
        return "it has not ended"
    if recorded.outcome.state is State.CANCELLED:
        return "it was cancelled"
    if not (recorded.turns or recorded.find(Called)):
        return "it had no reply of a model and no call"
    return None


def _run(progress: TaskState, calls: list[ComparedCall]) -> Run:
    outcome = progress.outcome or progress.ending(progress.state)
    answered = progress.answered if outcome.state is State.SUCCEEDED else None
    return Run(
        output=answered.output if answered else outcome.output,
        error=outcome.error,
        code=outcome.code,
        calls=tuple(calls),
        turns=progress.turns,
        usage=Usage.total(reply.usage for reply in progress.find(Replied)),
    )


class _DirectModels:
    """Takes the place of `ModelChoice` and `LimitedModels`, which keep their state in the ledger.
    It uses no fallback, since a comparison is about the model that was named."""

    def __init__(self, stores: Stores, project: Project, models: Models) -> None:
        self._files = stores.files
        self._entries = project.config.models
        self._models = models

    async def attempt(self, turn: Turn, name: str | None, ask: Callable[[str], Awaitable[T]]) -> T:
        name = name or self._models.resolve(None)
        model = self._models.resolve(tiers.candidates(name, self._entries, turn.progress)[0])
        if turn.progress.allowance and not self._models.has_price(model):
            raise InvalidInput(f"It has a cost limit, and {model!r} has no known price.")
        for attempt in range(ATTEMPTS - 1):
            try:
                return await ask(model)
            except Unavailable as error:
                await asyncio.sleep(max(requested_pause(error), 0.25 * 2**attempt))
        return await ask(model)

    async def complete(self, turn: Turn, request: ModelRequest, _: OnText) -> ModelReply:
        if request.has_files:
            given = turn.progress.task.request
            request = await in_thread(file_parts.loaded, self._files, request, given)
        try:
            return await self._models.complete(request)
        except ChordalError as error:
            if error.usage:
                turn.add(Spent(error.usage, request.model))
            raise

"""Running a call. The policy is applied again here, where the code is.

`take` runs on the event loop. `_attempt` and all below it run in one thread, with the user's code.
"""

import logging
import random
import re
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pydantic_core import to_json

from chordal import concurrency, wrapping
from chordal.concurrency import call_user_code, in_thread, settled, user_code
from chordal.core import marks
from chordal.core.approval import Moved, Stage, joined
from chordal.core.blast_radius import Review
from chordal.core.call import MAX_RESULT_CHARS, Call, CallSpec, Later, Question, Result, Signal
from chordal.core.capability import Capability, Definition
from chordal.core.errors import CallError, Interrupted, InvalidArguments, Unavailable
from chordal.core.events import (
    CLASSES,
    Awaiting,
    Called,
    JournalEvent,
    Raised,
    Retried,
    Returned,
    Reviewed,
    Waiting,
    typed,
)
from chordal.core.hook import returned
from chordal.core.journal import Event
from chordal.core.plan import Plan
from chordal.core.record import storable, without_surrogates
from chordal.core.task import State, Subtask
from chordal.core.transcript import PAGE_CHARS
from chordal.engine import lifecycle, rollback, signals, subtasks
from chordal.engine.approvals import CallReviewer, HeldCall, hold_route, permissions_of
from chordal.engine.call_files import START_CHARS, CallFiles
from chordal.engine.call_limits import CallLimits, OverTotal, Pass
from chordal.engine.marks import of_stopped_subtask
from chordal.engine.moves import Wait
from chordal.engine.recovery import Onward, RunningSteps, interrupt, interrupted
from chordal.engine.replays import Replays
from chordal.engine.stores import Stores
from chordal.ledger import celery_messages
from chordal.ledger.records import Claim, Grant
from chordal.plugin import Setup
from chordal.process import exit_if_forked

MAX_TRACEBACK_CHARS = 20_000
_INTERRUPTIONS = re.compile("Timeout|TimeLimit|Connection|Disconnect|Network|Transport")
logger = logging.getLogger(__name__)


@dataclass
class Attempt:
    """One worker's try at a call, and what it gathers for the ledger besides the result."""

    claim: Claim
    spec: CallSpec
    call: Call
    files: CallFiles
    started: bool
    """Whether the capability's work has begun, in this attempt or in an earlier `Later`."""
    has_effects: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    """For the result's event, whatever the hooks make of the result."""
    marks: dict[str, str] = field(default_factory=dict)
    raised: list[BaseException] = field(default_factory=list)
    """The exceptions of the user's code, for operators."""
    passed: Pass | None = None
    """What it holds of the limits that it shares with other tasks."""
    took_effect: bool = False
    """Whether the call may have had its effect, and so adds to the limits' totals."""

    @property
    def repeatable(self) -> bool:
        """Say whether a result that can't be delivered is reported as an error.

        That is so for a call without effects, which can safely be made again. It is also so in a
        plan, where a later call must not take the message for the value.
        """
        return not self.has_effects or self.spec.purpose == "plan"


class Calls:
    def __init__(
        self,
        stores: Stores,
        running: RunningSteps,
        setup: Setup,
        guard: rollback.RollbackGuard,
        replays: Replays,
    ) -> None:
        self._stores = stores
        self._running = running
        self._setup = setup
        self._guard = guard
        self._limits = CallLimits(stores.ledger, setup.project.config.limits)
        self._replays = replays
        self._reviewer = CallReviewer(setup)
        self._policy = setup.project.config.policy

    async def take(self, task_id: str, step: str, grant: Grant | None = None) -> None:
        ledger = self._stores.ledger
        if not (claimed := await ledger.claim_call(task_id, step, grant)):
            await self._cancel_elsewhere(task_id, step)
            return
        claim, spec = claimed
        stopped = self._running.add(claim)
        wrapping.scope.set(claim.scope)
        files = CallFiles(self._stores, claim, stopped)
        call = self._call(claim, spec, stopped, files)
        attempt = Attempt(claim, spec, call, files, started=spec.state is not None)
        start = time.monotonic()
        try:
            ending = await in_thread(self._attempt_in_session, attempt)
        finally:
            self._running.remove(claim)
        if attempt.passed:
            await self._limits.leave(attempt.passed, attempt.took_effect)
        if attempt.raised and not call.stopped.is_set():
            await self._report(attempt)
        if isinstance(ending, Onward):
            route, seconds, events, lines = ending
            if not await ledger.requeue(claim, route, events, seconds, lines):
                await self._cancel_elsewhere(task_id, step, ending.events)
            if ending.seconds:
                self._stores.due.expect(ending.seconds)
        elif ending and not (ending.error and call.stopped.is_set()):
            # The error of a call that was told to stop says nothing of what the call did.
            if ending.in_doubt:
                attempt.marks |= marks.in_doubt(spec.capability, task_id, step)
            facts = {"seconds": round(time.monotonic() - start, 3)} | attempt.facts
            result = Returned.of(ending, step).replace(**facts)
            is_long = len(ending.content) > START_CHARS
            shorter = partial(_with_start_only, attempt, ending, facts) if is_long else None
            if not await ledger.finish_call(task_id, result, claim.token, attempt.marks, shorter):
                await self._finish_late(attempt, result, shorter)

    async def _report(self, attempt: Attempt) -> None:
        task_id, step, name = attempt.claim.scope.id, attempt.claim.step, attempt.spec.capability
        for error in attempt.raised:
            ids = {"task_id": task_id, "step": step}
            message = "Call %s of task %s, to %s, raised an exception."
            logger.error(message, step, task_id, name, exc_info=error, extra=ids)
            text = "".join(traceback.format_exception(error))
            # Redact first, or the cut could leave half of a secret.
            text = self._stores.ledger.secrets.redact(without_surrogates(text))
            raised = Raised(type(error).__name__, _shortened(text), step=step)
            await self._stores.ledger.note(task_id, raised)

    async def _finish_late(
        self,
        attempt: Attempt,
        result: JournalEvent,
        shorter: Callable[[], Awaitable[Returned]] | None,
    ) -> None:
        """Store a result after another attempt has taken over the step.

        The result counts only if the step is still the same call, which an edit or a failover can
        change.
        """
        task_id, spec = attempt.claim.scope.id, attempt.spec
        _, now = await self._stores.queries.step(task_id, result.step) or (None, None)
        if now and (now.capability, now.arguments) == (spec.capability, spec.arguments):
            await self._stores.ledger.finish_call(task_id, result, "", attempt.marks, shorter)

    async def _cancel_elsewhere(
        self, task_id: str, step: str, unsaved: Sequence[JournalEvent] = ()
    ) -> None:
        """Call the capability's `cancel` if the task has ended while its work goes on elsewhere.

        The message of a `Later` still arrives after the task's end, and that is when this runs.
        """
        capabilities = self._setup.capabilities
        if not any(each.cancel for each in capabilities.values()):
            return
        try:
            progress = await self._stores.task(task_id)
            if not progress.outcome or step in progress.results:
                return
            own = [event for event in (*progress.events, *unsaved) if event.step == step]
            name = next((event.capability for event in own if isinstance(event, Called)), "")
            states = [event.state for event in own if isinstance(event, Waiting)]
            if states and (found := capabilities.get(name)) and found.cancel:
                wrapping.scope.set(scope := lifecycle.scope_of(progress.task))
                call = lifecycle.call_in(scope, step, name, state=states[-1])
                await user_code(found.cancel, call)
        except Exception as error:
            logger.warning("Can't cancel the work of call %s of task %s: %s", step, task_id, error)

    def _call(
        self, claim: Claim, spec: CallSpec, stopped: threading.Event, files: CallFiles
    ) -> Call:
        scope, stores = claim.scope, self._stores
        return lifecycle.call_in(
            scope,
            claim.step,
            spec.capability,
            secrets=scope.secrets,
            approved_by=spec.approval.by,
            state=spec.state,
            answer=spec.answer,
            used=spec.used,
            stopped=stopped,
            file=files.find,
            journal=lambda: concurrency.run(stores.task(scope.id, often=True)).events,
            family=lambda: concurrency.run(subtasks.family(stores, scope.id)),
            note=partial(self._note, claim),
            now=lambda: concurrency.run(stores.ledger.now()),
            may_call=partial(permissions_of(spec).admits, self._policy),
        )

    def _note(self, claim: Claim, type: str, data: dict[str, Any]) -> None:
        if type in CLASSES and CLASSES[type].reserved:
            raise ValueError(f"only Chordal writes {type!r} events; choose another type")
        storable(lambda: to_json(data))
        event = typed(Event(type, claim.step, data))
        concurrency.run(self._stores.ledger.note(claim.scope.id, event))

    def _attempt_in_session(self, attempt: Attempt) -> Result | Onward | None:
        """Run the call and its hooks in one database session.

        The worker's concurrency is what limits the number of such sessions.
        """
        with wrapping.wrapped(users=False, limited=False):
            return self._attempt(attempt)

    def _wrapped(self, attempt: Attempt, capability: Capability) -> AbstractContextManager[object]:
        return wrapping.wrapped(attempt.spec.inline or self._setup.is_users(capability))

    def _attempt(self, attempt: Attempt) -> Result | Onward | None:
        """The call's result, or where it goes next; None if the ledger has been told already."""
        claim, spec = attempt.claim, attempt.spec
        capability = None if spec.inline else self._setup.capabilities.get(spec.capability)
        if capability and capability.definition.hash == spec.definition:
            definition = capability.definition
        else:
            definition = concurrency.run(self._stores.catalog.definition(spec.definition))
        attempt.has_effects = definition.has_effects and spec.purpose != "review"
        ending: Result | Onward | None
        try:
            if spec.subtask:
                ending = self._collect(attempt, definition, spec.subtask)
            elif spec.interrupted:
                ending = self._reconcile(attempt, definition)
            elif spec.awaits_signal:
                ending = self._await_signal(attempt, definition)
            elif not (capability := capability or self._capability(attempt)):
                ending = self._unserved(attempt, definition)
            elif capability.definition.hash != definition.hash:
                ending = self._redefined(claim, spec, capability.definition)
            else:
                ending = self._run(attempt, capability)
        except Interrupted as error:
            ending = concurrency.run(interrupt(self._stores, self._policy, claim, spec, str(error)))
        except BaseException as error:  # Even sys.exit() is only this call's failure.
            ending = _failure(attempt, error)
        if not isinstance(ending, Result):
            return ending
        if spec.purpose == "plan" and ending.is_json:
            attempt.facts["json"] = True
        result = self._after_hooks(attempt, _judged(attempt, ending))
        if len(result.content) > MAX_RESULT_CHARS:
            return attempt.files.shortened(result, PAGE_CHARS, attempt.repeatable)
        return result

    def _capability(self, attempt: Attempt) -> Capability | None:
        if attempt.spec.inline:
            return concurrency.run(self._replays.tool(attempt.claim.scope.id, attempt.claim.step))
        return self._setup.capabilities.get(attempt.spec.capability)

    def _reconcile(self, attempt: Attempt, definition: Definition) -> Result | Onward:
        """Ask the capability what became of a call that was cut off, or else hold the call."""
        claim, spec, call = attempt.claim, attempt.spec, attempt.call
        try:
            if (capability := self._capability(attempt)) and capability.reconcile:
                with self._wrapped(attempt, capability), exit_if_forked():
                    value = settled(capability.reconcile(call, spec.arguments), call.stopped)
                    if not (value is None or isinstance(value, Result)):
                        value = Result.of(value, repeatable=False)
                if isinstance(value, Result):
                    attempt.facts["reconciled"] = True
                    return value
        except BaseException as error:
            attempt.raised.append(error)
        return Onward(interrupted(claim, spec, definition, self._policy, ""))

    def _await_signal(self, attempt: Attempt, definition: Definition) -> Result | Onward:
        scope, step = attempt.claim.scope, attempt.claim.step
        found = concurrency.run(signals.of_call(self._stores, scope.id, step))
        if isinstance(found, Result):
            return found
        route = celery_messages.call(scope, step, attempt.spec, definition)
        return Onward(route, found.seconds, lines=found.lines)

    def _run(self, attempt: Attempt, capability: Capability) -> Result | Onward | None:
        claim, call, definition = attempt.claim, attempt.call, capability.definition
        scope, step = claim.scope, claim.step
        mark = claim.marks.get(definition.name)
        files = attempt.files
        spec = self._reviewer.vet(
            capability, files.expanded(attempt.spec, definition), call, mark, attempt.raised
        )
        if isinstance(spec, Review):
            concurrency.run(self._stores.ledger.finish_call(scope.id, Reviewed.of(spec, step)))
            return None
        if isinstance(spec, CallSpec) and self._limits.of(definition.name):
            match self._enter_limits(attempt, definition, spec):
                case Wait(seconds, lines):
                    route = celery_messages.call(scope, step, attempt.spec, definition)
                    return Onward(route, seconds, lines=lines)
                case OverTotal(reason):
                    why_not = joined(mark, reason)
                    spec = self._reviewer.vet(capability, spec, call, why_not, attempt.raised)
                    assert isinstance(spec, HeldCall), "only an approved call passes a mark"
        if isinstance(spec, HeldCall):
            why = {"kind": "approval", "reason": spec.reason, "preview": spec.preview}
            return Onward(
                hold_route(scope, step, files.collapsed(spec.spec), definition, self._policy, **why)
            )

        if not definition.idempotent and not spec.is_poll:
            concurrency.run(self._ensure_first_run(claim, call))
        if call.stopped.is_set():
            return None
        attempt.took_effect = True
        value, spec = self._execute(attempt, capability, spec), files.collapsed(spec)
        if isinstance(value, Moved) or (
            isinstance(value, Result) and value.error and value.certain
        ):
            attempt.took_effect = False
        match value:
            case Moved():
                spec = spec.replace(approval=spec.approval.after_move())
                return Onward(celery_messages.call(scope, step, spec, definition))
            case Question(text, choices, state):
                spec = spec.replace(state=state, answer=None)
                asks = {"kind": "question", "reason": text, "choices": choices}
                return Onward(hold_route(scope, step, spec, definition, self._policy, **asks))
            case Later(seconds, state):
                later = spec.replace(state=state, answer=None, unserved_since=None)
                new = capability.cancel and state != spec.state
                events = [Waiting(state, step=step)] if new else []
                return Onward(celery_messages.call(scope, step, later, definition), seconds, events)
            case Signal(name, limit):
                waiting = spec.replace(state=True, answer=None, awaits_signal=True)
                route = celery_messages.call(scope, step, waiting, definition)
                return Onward(route, events=[Awaiting(name, limit, step=step)])
            case Plan() | Subtask():
                attempt.started = self._may_have_acted(spec)  # The subtask may yet be refused.
                if isinstance(value, Subtask):
                    value = replace(value, files=[*map(files.keep, value.files)])
                concurrency.run(
                    subtasks.spawn(self._stores, claim, spec, definition, value, self._guard.since)
                )
                return None
        return value

    def _enter_limits(
        self, attempt: Attempt, definition: Definition, spec: CallSpec
    ) -> Pass | Wait | OverTotal:
        arguments = definition.with_defaults(spec.arguments)
        approved, resumed = spec.approval.stage is Stage.APPROVED, spec.state is not None
        outcome = concurrency.run(
            self._limits.enter(attempt.claim, definition.name, arguments, approved, resumed)
        )
        attempt.passed = outcome if isinstance(outcome, Pass) else None
        return outcome

    def _execute(
        self, attempt: Attempt, capability: Capability, spec: CallSpec
    ) -> Result | Question | Later | Signal | Plan | Subtask | Moved:
        """Run the capability's own function. Raises `Interrupted` if it was cut off."""
        call = attempt.call
        if spec.approval.shown and spec.state is None:
            call = replace(call, recheck=partial(self._reviewer.recheck, capability, spec, call))
        encode = partial(Result.of, repeatable=attempt.repeatable, keep=attempt.files.keep)
        try:
            with self._wrapped(attempt, capability), exit_if_forked():
                attempt.started = True
                value = settled(capability.run(call, spec.arguments), call.stopped)
                if isinstance(value, Question | Later | Signal | Plan | Subtask):
                    return value
                if isinstance(value, Result):
                    result = encode(value, value.error)
                    return replace(result, certain=value.certain)
                return encode(value)
        except Moved as moved:
            return moved
        except CallError as error:
            return replace(_failure(attempt, error), certain=True)
        except Interrupted:
            raise
        except BaseException as error:
            if attempt.started and attempt.has_effects and (cause := _interruption(error)):
                attempt.raised.append(error)
                raise Interrupted(f"it raised {type(cause).__name__}") from error
            return _failure(attempt, error)

    def _after_hooks(self, attempt: Attempt, result: Result) -> Result:
        """Let the hooks change a result. They can't make it look as if the call had not run."""
        changed = result
        try:
            with exit_if_forked():
                for hook in self._reviewer.hooks(attempt.spec):
                    after = call_user_code(hook.after_call, attempt.call, changed)
                    changed = returned(hook.after_call, after, Result)
                    if len(changed.stored) < len(changed.files):
                        changed = replace(changed, files=[*map(attempt.files.keep, changed.files)])
        except BaseException as error:
            changed = _failure(attempt, error)
        if attempt.has_effects and changed.error and not result.error:
            text = f"The call ran, but a hook withheld its result: {changed.content}"
            return Result(text, error=attempt.spec.purpose == "plan", in_doubt=True)
        return changed if changed is result else replace(changed, in_doubt=result.in_doubt)

    async def _ensure_first_run(self, claim: Claim, call: Call) -> None:
        if not (primary := await self._stores.replicas.confirm(claim)):
            call.stopped.set()
            raise CallError("The call is no longer this worker's to run.")
        if await self._guard.may_have_run(claim, primary):
            raise Interrupted(rollback.REASON)

    def _collect(self, attempt: Attempt, definition: Definition, child: str) -> Result | Onward:
        claim = attempt.claim
        try:
            outcome, facts = concurrency.run(subtasks.collect(self._stores, child))
            attempt.facts.update(facts)
            if outcome.state is State.SUCCEEDED:
                result = attempt.files.of_subtask(outcome)
            else:
                result = Result.of(f"The subtask {outcome.state}: {outcome.error}", error=True)
                attempt.marks = concurrency.run(
                    of_stopped_subtask(self._stores, concurrency.run(self._stores.task(child)))
                )
        except Unavailable:  # The archive has it, and is down.
            return Onward(
                celery_messages.call(claim.scope, claim.step, attempt.spec, definition), 1
            )
        # The subtask's own calls have set any marks.
        return replace(result, certain=not self._may_have_acted(attempt.spec))

    def _may_have_acted(self, spec: CallSpec) -> bool:
        """Whether a function that returned a subtask or a plan may have done something first."""
        capability = self._setup.capabilities.get(spec.capability)
        return not capability or self._setup.is_users(capability)

    def _unserved(self, attempt: Attempt, definition: Definition) -> Onward:
        """Pass on a call whose capability this worker lacks, until the call's timeout."""
        claim, spec, name = attempt.claim, attempt.spec, attempt.spec.capability
        if not (current := concurrency.run(self._stores.catalog.current()).capabilities.get(name)):
            raise CallError(f"The capability {name!r} no longer exists.")
        now, events = concurrency.run(self._stores.ledger.now()), []
        if (since := spec.unserved_since) is None:
            spec = spec.replace(unserved_since=(since := now))
            reason = f"the worker that took it lacks {name}, so it waits for one that has it"
            events = [Retried("unserved", reason, step=claim.step)]
        if (left := since + definition.timeout - now) > 0:
            return Onward(
                celery_messages.call(claim.scope, claim.step, spec, current), min(1, left), events
            )
        cause = f"for {definition.timeout:g} seconds, no running worker had {name}"
        logger.warning("Call %s of task %s has failed: %s.", claim.step, claim.scope.id, cause)
        if attempt.started and attempt.has_effects and not definition.idempotent:
            raise Interrupted(cause)
        raise CallError(f"The call did not {'finish' if attempt.started else 'run'}: {cause}.")

    def _redefined(self, claim: Claim, spec: CallSpec, mine: Definition) -> Onward:
        """Requeue the call under this worker's definition, as a rolling upgrade requires."""
        if not spec.deferred and (problem := mine.problem_with(spec.arguments)):
            raise InvalidArguments(f"The capability has changed. Invalid arguments: {problem}")
        if spec.inline:
            concurrency.engine.loop.call_soon_threadsafe(self._stores.catalog.keep, mine)
        spec = spec.replace(definition=mine.hash, unserved_since=None)
        # Redis serves waiting workers in turn, so without a pause an old and a new one could pass
        # the call back and forth for ever, each making it over to its own definition.
        return Onward(
            celery_messages.call(claim.scope, claim.step, spec, mine), random.uniform(0.01, 0.3)
        )


async def _with_start_only(attempt: Attempt, result: Result, facts: dict[str, Any]) -> Returned:
    """Return the result's event with only the start of its text, for a journal that is full."""
    result = await in_thread(attempt.files.shortened, result, START_CHARS, attempt.repeatable)
    return Returned.of(result, attempt.claim.step).replace(**facts)


def _failure(attempt: Attempt, error: BaseException) -> Result:
    if isinstance(error, CallError):
        attempt.facts["invalid"] = isinstance(error, InvalidArguments)
        return Result.of(str(error), error=True)
    attempt.raised.append(error)
    return Result.of(f"{type(error).__name__}: {error}", error=True)


def _interruption(error: BaseException) -> BaseException | None:
    """Find a timeout or a lost connection in an exception, its direct cause or its group.

    This goes by the names of the classes, since HTTP and database libraries each have their own.
    """
    for each in (error.__cause__, error):
        if any(_INTERRUPTIONS.search(kind.__name__) for kind in type(each).__mro__):
            return each
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return next((found for each in members if (found := _interruption(each))), None)


def _judged(attempt: Attempt, result: Result) -> Result:
    """Put a failure in doubt if the call may have had its effect all the same."""
    if not (result.error and attempt.started and attempt.has_effects) or result.certain:
        return result
    warning = "The call ran and failed, but it may have taken effect. Another call needs approval."
    return Result(f"{warning}\n{result.content}", error=True, in_doubt=True)


def _shortened(text: str) -> str:
    if len(text) <= MAX_TRACEBACK_CHARS:
        return text
    half = MAX_TRACEBACK_CHARS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"

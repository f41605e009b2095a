"""The steps that a worker runs, and what becomes of one that is lost or misses its deadline."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from chordal.core import journal
from chordal.core.call import CallSpec, Result
from chordal.core.capability import Definition
from chordal.core.errors import Code
from chordal.core.events import JournalEvent, Retried, Returned
from chordal.core.policy import Policy
from chordal.core.task import State
from chordal.engine import lifecycle
from chordal.engine.approvals import hold_route
from chordal.engine.stores import Stores
from chordal.ledger import celery_messages
from chordal.ledger.ledger import Ledger
from chordal.ledger.queues import Delivery
from chordal.ledger.records import Claim, Route

logger = logging.getLogger(__name__)

YOUNG_SECONDS = 0.1
CHECKS_A_SECOND = 2500
"""With thousands of steps running, each is checked less often, so that Redis's load is bounded."""

logged_claim: ContextVar[Claim | None] = ContextVar("logged_claim", default=None)
"""The step that a log line belongs to."""


@dataclass(frozen=True, slots=True)
class _Step:
    claim: Claim
    since: float
    task: asyncio.Task[Any]
    stopped: threading.Event


class RunningSteps:
    def __init__(
        self, ledger: Ledger, release: Callable[[asyncio.Task[Any]], None] = lambda _: None
    ) -> None:
        """`release` is given a task whose place in the pool can go to other work."""
        self._ledger = ledger
        self._release = release
        self._steps: dict[str, _Step] = {}

    def add(self, claim: Claim) -> threading.Event:
        """Returns a flag that is set when the claim no longer stands."""
        task = asyncio.current_task()
        assert task
        step = self._steps[claim.token] = _Step(claim, time.monotonic(), task, threading.Event())
        logged_claim.set(claim)
        return step.stopped

    def __contains__(self, token: str) -> bool:
        return token in self._steps

    def remove(self, claim: Claim) -> None:
        self._steps.pop(claim.token, None)

    async def watch(self) -> None:
        """Stop the steps that are no longer wanted. A turn is cancelled. A call's thread can't be
        killed, so it is told and left behind, and a result that it still gives may count."""
        old = time.monotonic() - YOUNG_SECONDS
        claims = [step.claim for step in self._steps.values() if step.since < old]
        for token in await self._ledger.disowned(claims) if claims else ():
            if step := self._steps.pop(token, None):
                step.stopped.set()
                if journal.is_call(step.claim.step):
                    self._release(step.task)
                else:
                    step.task.cancel()
        await asyncio.sleep(len(claims) / CHECKS_A_SECOND)


QUIET_SECONDS = 30
"""How often to look while no connection breaks. A look reads every running step of the queues."""


class Strays:
    """Finds the steps that a worker has claimed and is not running.

    A failover can undo a step's ending, and an error can prevent it. The worker's lease goes on,
    so nobody else would look at such a step before its deadline.
    """

    def __init__(
        self,
        ledger: Ledger,
        running: RunningSteps,
        delivery: Delivery,
        queues: Sequence[str],
        recover: Callable[[str, str], Awaitable[object]],
    ) -> None:
        """`recover` takes the cause and the step."""
        self._ledger = ledger
        self._running = running
        self._delivery = delivery
        self._queues = queues
        self._recover = recover
        self._suspects: set[str] = set()
        self._breaks, self._looked = ledger.breaks, time.monotonic()

    async def look(self, now: bool = False) -> None:
        """Recover such steps.

        A step must be found twice, since it is also not running just before and after it runs.
        """
        breaks, start = self._ledger.breaks, time.monotonic()
        quiet = breaks == self._breaks and start - self._looked < QUIET_SECONDS
        if quiet and not (now or self._suspects):
            return
        found = set()
        for token, subject in (await self._ledger.claimed(self._queues)).items():
            if self._delivery.unseen(token):
                await self._recover("unseen", subject)
            elif token not in self._running:
                found.add(subject)
        for subject in found & self._suspects:
            await self._recover("lost", subject)
        self._suspects, self._breaks, self._looked = found, breaks, start


MAX_ATTEMPTS = 5


class Onward(NamedTuple):
    """Where a call that has no result yet goes next."""

    route: Route
    seconds: float = 0
    events: Sequence[JournalEvent] = ()
    lines: Sequence[str] = ()


Lapse = Literal["lost", "deadline", "unseen"]


async def recover(stores: Stores, policy: Policy, cause: Lapse, subject: str) -> None:
    """Requeue, hold or fail a step whose attempt has lapsed.

    `cause` is `lost`, `deadline`, or `unseen` for a claim that its worker never heard of.
    """
    token, step, task_id = subject.split("|", 2)
    found, progress = await stores.queries.step(task_id, step), await stores.queries.task(task_id)
    if not found or not progress or (journal.is_call(step) and not found[1]):
        return
    scope, spec = found
    claim = Claim(scope, step, token)
    if cause == "unseen":  # Nothing began, so it costs no attempt.
        await stores.ledger.requeue(claim, await stores.route_of(scope, step, spec))
        return
    reason = "its worker was lost" if cause == "lost" else "it passed its deadline"
    ids = {"task_id": task_id, "step": step}
    logger.warning("Step %s of task %s: %s.", step, task_id, reason, extra=ids)
    events = [Retried(cause, reason, step=step)]

    if spec:
        definition = await stores.catalog.definition(spec.definition)
        review = spec.purpose == "review"
        if cause == "deadline":
            reason = f"it timed out after {definition.timeout:g} seconds"
            if definition.effect == "read" or review:
                failed = Returned(f"The call failed: {reason}.", error=True, step=step)
                await stores.ledger.finish_call(task_id, failed, token)
                return
        if cause == "deadline" or not (definition.idempotent or review or spec.is_poll):
            route = interrupted(claim, spec, definition, policy, reason)
            await stores.ledger.requeue(claim, route, events)
            return
        route = celery_messages.call(scope, step, spec, definition)
    else:
        route = celery_messages.turn(scope, step)

    earlier = progress.retries(step, cause)
    if earlier + 1 >= MAX_ATTEMPTS:
        what = f"The call of {spec.capability}" if spec else f"Turn {step}"
        error = f"{what} was tried {MAX_ATTEMPTS} times, and each time {reason}."
        ending = progress.ending(State.FAILED, error=error, code=Code.WORKER_LOST)
        afterwards = await lifecycle.for_hooks(stores, progress)
        # It is refused if a message has overtaken the turn, which then gets another attempt.
        if await lifecycle.finish(stores, task_id, ending, [], claim, afterwards=afterwards):
            return
    await stores.ledger.requeue(claim, replace(route, losses=earlier + 1), events)


async def interrupt(
    stores: Stores, policy: Policy, claim: Claim, spec: CallSpec, reason: str
) -> Result | Onward:
    """What follows when a capability says that its outcome is unknown. A rerun starts afresh."""
    scope, step, spec = claim.scope, claim.step, spec.replace(state=None, answer=None)
    definition = await stores.catalog.definition(spec.definition)
    events = [Retried("lost", reason, step=step)]
    if not definition.idempotent:
        return Onward(interrupted(claim, spec, definition, policy, reason), 0, events)
    progress = await stores.queries.task(scope.id)
    earlier = progress.retries(step, "lost") if progress else 0
    if earlier + 1 >= MAX_ATTEMPTS:
        return Result.of(f"The call was tried {MAX_ATTEMPTS} times and failed: {reason}.", True)
    return Onward(celery_messages.call(scope, step, spec, definition), earlier / 2, events)


def interrupted(
    claim: Claim, spec: CallSpec, definition: Definition, policy: Policy, reason: str
) -> Route:
    """Route a call that was cut off: to its capability's `reconcile`, or else to a person."""
    if definition.reconciles and not spec.interrupted:
        spec = spec.replace(interrupted=reason)
        return celery_messages.call(claim.scope, claim.step, spec, definition)
    reason, spec = spec.interrupted or reason, spec.replace(interrupted=None)
    fields = {"kind": "interrupted", "reason": f"{reason}, so it may or may not have run"}
    return hold_route(claim.scope, claim.step, spec, definition, policy, **fields)


async def enforce_time_limit(stores: Stores, task_id: str) -> None:
    if progress := await stores.queries.task(task_id):
        error = f"The task reached its limit of {progress.task.limits.seconds:g} seconds."
        await lifecycle.stop(stores, task_id, State.FAILED, error, Code.TIME_LIMIT)


async def enforce_size_limit(stores: Stores, task_id: str) -> None:
    error = "The task's journal reached its limit of 32 MB. Split the work, or return less."
    await lifecycle.stop(stores, task_id, State.FAILED, error, Code.SIZE_LIMIT)
    await stores.due.remove("oversize", task_id)

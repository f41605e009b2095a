"""The agent loop. Each pass is a turn, and any task worker may take the next."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from traceback import format_exception
from typing import Any

from pydantic_core import to_jsonable_python

from chordal import wrapping
from chordal.concurrency import user_code
from chordal.core.agent import AUTO, SECRET_SCAN, HookSpec
from chordal.core.call import Question
from chordal.core.errors import ChordalError, Code, NotFound, TaskCancelled, TaskFailed, Unavailable
from chordal.core.events import Answered, Handed, Raised, Replied, Said, Spent
from chordal.core.hold import Hold
from chordal.core.hook import Hook, Suspend, Turn, returned
from chordal.core.limits import Reached
from chordal.core.policy import Policy
from chordal.core.task import Outcome, Scope, State, Task
from chordal.core.task_state import TaskState
from chordal.engine import files, lifecycle, moves, steering
from chordal.engine.evaluators import Evaluators
from chordal.engine.handoffs import Router
from chordal.engine.hooks import Hooks, refuse_secrets
from chordal.engine.masks import Masks
from chordal.engine.model_request import SideRequests
from chordal.engine.moves import Answer, Chord, Move, Wait
from chordal.engine.plans import Plans
from chordal.engine.recovery import RunningSteps
from chordal.engine.stores import Stores
from chordal.engine.task_start import TaskStart, offer_requested
from chordal.ledger import celery_messages
from chordal.ledger.records import Claim, Grant, Revoked

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentLoop:
    stores: Stores
    running: RunningSteps
    policy: Policy
    task_start: TaskStart
    hooks: Hooks
    evaluators: Evaluators
    plans: Plans
    handoffs: Router
    side_requests: SideRequests
    masks: Masks
    project_hooks: tuple[HookSpec, ...] = ()

    async def start(self, task: Task, scope: Scope, deliver: bytes = b"") -> None:
        """Admit a task and take its first turn. `deliver` is a message to send when it ends."""
        admitted = await self.stores.ledger.admit(
            task, scope, celery_messages.started(task.id), deliver
        )
        if isinstance(admitted, Revoked):
            await lifecycle.revoke(self.stores, task.id, admitted.by)
        elif admitted:
            await self._run(*admitted)

    async def take(self, task_id: str, step: str, grant: Grant | None = None) -> None:
        if step == lifecycle.AFTER_END:
            await self._show_ending(task_id)
        elif claimed := await self.stores.ledger.claim_turn(task_id, step, grant):
            await self._run(*claimed)

    async def _show_ending(self, task_id: str) -> None:
        """Tell the hooks that the task was ended from outside. They can't change the outcome."""
        try:
            progress = await self.masks.withhold(await self.stores.task(task_id))
            progress.project_hooks = self.project_hooks
            async with asyncio.timeout(AFTER_END_SECONDS):
                await tell_of_ending(progress, await self.hooks.of(progress), self.side_requests)
        except NotFound:  # It has been erased.
            pass
        except Exception:
            logger.exception("The hooks of task %s did not all see its ending", task_id)

    async def _run(self, claim: Claim, progress: TaskState) -> None:
        stopped = self.running.add(claim)
        wrapping.scope.set(claim.scope)
        progress.project_hooks = self.project_hooks
        turn = Turn(
            claim.scope,
            int(claim.step),
            progress,
            claim.token,
            stopped,
            self.side_requests.from_thread,
        )
        turn.marks, turn.budget = claim.marks, claim.budget
        try:
            move = await self._guarded(turn)
            if progress.task.parent and isinstance(move, Outcome):
                move = await files.with_output_stored(self.stores, progress.task, move)
        except Suspend as suspend:
            move = self._suspended(turn, suspend.until)
        except Unavailable as error:
            move = moves.back_off(turn, error)
        except (Exception, SystemExit) as error:
            move = failure(turn, error)
        except asyncio.CancelledError:
            if stopped.is_set():
                await self._count_unrecorded(claim, turn)
            raise
        finally:
            self.running.remove(claim)
        if await self._commit(claim, turn, move):
            return
        if not await steering.take_again(self.stores, claim, turn):
            await self._count_unrecorded(claim, turn)

    async def _count_unrecorded(self, claim: Claim, turn: Turn) -> None:
        """Record the usage of a turn that was not committed, since its requests were paid for."""
        own = (each for each in turn.recorded if not each.inherited)
        paid = [each for each in own if isinstance(each, Replied | Spent)]
        if spent := [Spent(each.usage, each.model, step=claim.step) for each in paid]:
            await self.stores.ledger.add_late_usage(claim, spent)

    async def _move(self, turn: Turn, hooks: Sequence[Hook]) -> Move:
        progress = turn.progress
        if not progress.equipped and (move := await self.task_start.begin(turn, hooks)):
            return move
        if plan := progress.task.request.plan:
            return await self.plans.evaluate(turn, plan)
        if progress.answered:  # A check or a router had to wait.
            evaluated: Move | Answer = Answer(progress.answered.output)
        elif progress.unread:
            evaluated = await steering.cut_short(turn, self.evaluators.evaluate(turn, hooks))
        else:
            evaluated = await self.evaluators.evaluate(turn, hooks)
        if not isinstance(evaluated, Answer):
            return evaluated
        if steering.reopens(turn, output := evaluated.output):
            return Chord()
        if (progress.hooks or progress.agent.next) and not progress.answered:
            turn.add(Answered(output))
        if await sent_back(turn, hooks, output) or await self.handoffs.hand_over(turn, output):
            return Chord()
        return progress.ending(State.SUCCEEDED, output=output)

    async def _guarded(self, turn: Turn) -> Move:
        """Return the turn's move. If it ends the task, the hooks see the outcome first."""
        progress = turn.progress
        if progress.task.agent.name == AUTO and not (progress.routed or progress.task.request.plan):
            return await self.task_start.route(turn, await self.masks.for_routing(turn))
        if not progress.task.request.plan and await self.masks.apply(turn):
            return Wait()
        hooks = () if progress.task.request.plan else await self.hooks.of(progress)
        try:
            self._scan(turn)
            move = await self._move(turn, hooks)
            await offer_requested(self.stores, self.policy, turn)
            self._scan(turn, move)
        except Unavailable as error:
            move = moves.back_off(turn, error)
        except Exception as error:
            return await run_ending_hooks(turn, hooks, error)
        if isinstance(move, Outcome):
            self._scan(turn, move := await run_ending_hooks(turn, hooks, move))
        return move

    def _scan(self, turn: Turn, move: Move | None = None) -> None:
        if SECRET_SCAN in turn.progress.hooks:
            ending = move.plain() if isinstance(move, Outcome) else None
            refuse_secrets(self.stores.ledger.secrets, turn, ending)

    def _suspended(self, turn: Turn, until: Wait | Hold | Question) -> Move:
        if isinstance(until, Wait | Hold):
            return until
        seconds = turn.progress.permissions.hold_seconds(self.policy)
        fields = {"kind": "question", "reason": until.text, "choices": until.choices}
        return Hold.open(turn.scope, str(turn.number), seconds, **fields)

    async def _commit(self, claim: Claim, turn: Turn, move: Move) -> bool:
        """Store the turn's events and make its move.

        Returns False if the claim no longer stands, or a message has overtaken the turn.
        """
        ledger, scope, events = self.stores.ledger, claim.scope, turn.recorded
        match move:
            case Chord(members):
                body = celery_messages.turn(scope, str(turn.number + 1))
                if unread := turn.progress.unread:
                    await ledger.overtake(claim, body, unread[-1].by)
                return await ledger.dispatch(claim, events, members, body)
            case Outcome():
                return await lifecycle.finish(
                    self.stores, scope.id, move, events, claim, turn.unanswered
                )
            case Wait(seconds, lines, last):
                route = celery_messages.turn(scope, claim.step)
                return await ledger.requeue(
                    claim, route, events, seconds, lines, last, unless_overtaken=True
                )
            case Hold():
                return await ledger.requeue(
                    claim,
                    celery_messages.held(scope, celery_messages.turn(scope, claim.step), move),
                    events,
                    unless_overtaken=True,
                )


MAX_FEEDBACK = 20
MAX_FRAMES = 50
AFTER_END_SECONDS = 60


async def sent_back(turn: Turn, hooks: Sequence[Hook], output: Any) -> bool:
    """Run the `check` hooks. Record the first feedback, and return whether there was any."""
    progress = turn.progress
    for hook in hooks:
        if feedback := await user_code(hook.check, turn, output):
            limit = progress.exhausted
            if len(progress.since(Handed, Answered)) > MAX_FEEDBACK:
                words = f"limit of {MAX_FEEDBACK} rounds of feedback"
                limit = Reached(Code.CHECK_FAILED, MAX_FEEDBACK, words)
            if limit:
                raise limit.failure(f". The last feedback: {feedback}")
            turn.add(Said(f"Your answer needs more work: {feedback}"))
            return True
    return False


def failure(turn: Turn, error: BaseException) -> Outcome:
    if isinstance(error, ChordalError):
        ending = turn.progress.ending(State.FAILED, error=str(error), code=error.code)
        return ending.replace(limit=error.limit)
    logger.error("Turn %s of task %s broke", turn.number, turn.scope.id, exc_info=error)
    turn.add(Raised(type(error).__name__, "".join(format_exception(error, limit=-MAX_FRAMES))))
    text = f"{type(error).__name__}: {error}"
    return turn.progress.ending(State.FAILED, error=text, code=Code.EXCEPTION)


async def tell_of_ending(
    progress: TaskState, hooks: Sequence[Hook], side_requests: SideRequests
) -> None:
    """Call `error` and `terminate` for a task that has ended. One that raises stops no other."""
    if not (outcome := progress.outcome):  # A failover has undone the ending.
        return
    turn = Turn(lifecycle.scope_of(progress.task), progress.turns + 1, progress)
    turn.ask_model = side_requests.from_thread
    turn.stopped.set()
    wrapping.scope.set(turn.scope)
    kind = TaskCancelled if outcome.state is State.CANCELLED else TaskFailed
    error = kind(outcome.error, code=outcome.code)
    calls = [partial(hook.error, turn, error) for hook in hooks]
    for call in [*calls, *(partial(hook.terminate, turn, outcome) for hook in hooks)]:
        try:
            await user_code(call)
        except (Exception, Suspend, SystemExit):
            logger.exception("A hook broke after task %s had ended", progress.task.id)


async def run_ending_hooks(
    turn: Turn, hooks: Sequence[Hook], ending: Outcome | Exception
) -> Outcome:
    """Run the `error` and `terminate` hooks, and return the outcome that they leave."""
    outcome = ending if isinstance(ending, Outcome) else failure(turn, ending)
    if not hooks or outcome.original:
        return outcome
    if outcome.state is State.FAILED:
        error = (
            ending
            if isinstance(ending, Exception)
            else TaskFailed(outcome.error, code=outcome.code)
        )
        for hook in hooks:
            if (output := await user_code(hook.error, turn, error)) is not None:
                outcome = turn.progress.ending(State.SUCCEEDED, output=output)
                break
    for hook in hooks:
        outcome = returned(hook.terminate, await user_code(hook.terminate, turn, outcome), Outcome)
    if outcome.state is State.SUCCEEDED:  # A `terminate` hook may have changed the state.
        outcome = outcome.replace(code=None, limit=None)
    elif not outcome.code:
        outcome = outcome.replace(code=turn.progress.ending(outcome.state).code)
    return outcome.replace(output=to_jsonable_python(outcome.output), usage=turn.progress.usage)

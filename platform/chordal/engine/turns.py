"""The agent loop. Each pass is a turn, and any task worker may take the next."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from threading import Event as Flag

from chordal import wire
from chordal.core import journal
from chordal.core.errors import ChordalError, Unavailable
from chordal.core.hold import Hold
from chordal.core.hook import Hook, Turn
from chordal.core.journal import Event
from chordal.core.progress import Progress
from chordal.core.task import Outcome, Scope, State, Task
from chordal.engine import lifecycle, retries
from chordal.engine.asking import Asking
from chordal.engine.dispatch import Dispatch
from chordal.engine.moves import Chord, Move, Wait
from chordal.engine.opening import Opening
from chordal.engine.plans import Plans
from chordal.engine.running import Running
from chordal.engine.stores import Stores
from chordal.ledger.transitions import Claim, Revoked

logger = logging.getLogger(__name__)


class Turns:
    def __init__(
        self,
        stores: Stores,
        running: Running,
        opening: Opening,
        asking: Asking,
        dispatch: Dispatch,
        plans: Plans,
        hooks: Sequence[Hook] = (),
    ) -> None:
        self._stores = stores
        self._running = running
        self._opening = opening
        self._asking = asking
        self._dispatch = dispatch
        self._plans = plans
        self._hooks = hooks

    def start(self, task: Task, scope: Scope, deliver: bytes = b"") -> None:
        """Admit a task and take its first turn. `deliver` is a message to send when it ends."""
        admitted = self._stores.ledger.admit(task, scope, wire.started(task.id), deliver)
        if isinstance(admitted, Revoked):
            lifecycle.revoke(self._stores, task.id, admitted.by)
        elif admitted:
            self._run(*admitted)

    def take(self, task_id: str, step: str) -> None:
        if claimed := self._stores.ledger.claim_turn(task_id, step):
            self._run(*claimed)

    def _run(self, claim: Claim, events: list[Event]) -> None:
        turn = Turn(claim.scope, int(claim.step), Progress.of(events))
        stopped = self._running.add(claim)
        try:
            move = self._move(turn, claim, stopped)
        except Unavailable as error:
            move = retries.after(turn, error)
        except ChordalError as error:
            move = turn.progress.ending(State.FAILED, error=str(error))
        except Exception as error:
            logger.exception("Turn %s of task %s broke", claim.step, claim.scope.id)
            move = turn.progress.ending(State.FAILED, error=f"{type(error).__name__}: {error}")
        finally:
            self._running.remove(claim)
        self._commit(claim, turn, move)

    def _move(self, turn: Turn, claim: Claim, stopped: Flag) -> Move:
        if not turn.progress.begun and (move := self._opening.begin(turn, self._hooks)):
            return move
        if plan := turn.progress.task.request.plan:
            return self._plans.evaluate(turn, plan)
        for hook in self._hooks:
            hook.before_evaluation(turn)
        move = self._evaluate(turn, claim, stopped)
        if isinstance(move, Outcome):
            for hook in self._hooks:
                move = hook.terminate(turn, move)
        return move

    def _evaluate(self, turn: Turn, claim: Claim, stopped: Flag) -> Move:
        progress = turn.progress
        reply = self._asking.ask(turn, claim, stopped, self._hooks)
        if isinstance(reply, Wait):
            return reply
        if reply.finish == "refused" or (reply.finish == "truncated" and not reply.calls):
            said = (reply.message.get("refusal") or reply.text)[:500]
            return progress.ending(State.FAILED, error=f"The reply was {reply.finish}: {said!r}")
        if not reply.calls:
            return progress.ending(State.SUCCEEDED, output=reply.text)
        # Checked before the calls run, since no turn would be left to use their results.
        if limit := progress.task.limits.reached(progress.turns, progress.usage):
            return progress.ending(State.FAILED, error=f"The task reached its {limit}.")
        return self._dispatch.chord(turn, reply)

    def _commit(self, claim: Claim, turn: Turn, move: Move) -> None:
        ledger, scope, events = self._stores.ledger, claim.scope, turn.recorded
        if not turn.progress.begun and not isinstance(move, Outcome):
            # The opening will be done again from its start.
            events = [event for event in events if event.type == journal.RETRIED]
        match move:
            case Chord(members):
                ledger.dispatch(claim, events, members, wire.turn(scope, str(turn.number + 1)))
            case Outcome():
                lifecycle.finish(self._stores, scope.id, move, events, claim)
            case Wait(seconds, waiting):
                route = wire.turn(scope, claim.step)
                ledger.requeue(claim, replace(route, to=waiting or route.to), events, seconds)
            case Hold():
                ledger.requeue(claim, wire.held(scope, wire.turn(scope, claim.step), move), events)

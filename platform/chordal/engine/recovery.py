"""What becomes of a step that lost its worker or missed its deadline, and of an overdue task."""

import logging
import random

from chordal import wire
from chordal.core import journal
from chordal.core.call import Result
from chordal.core.journal import Event
from chordal.core.policy import Policy
from chordal.core.task import State
from chordal.engine import lifecycle
from chordal.engine.dispatch import holding
from chordal.engine.stores import Stores
from chordal.ledger.transitions import Claim

MAX_ATTEMPTS = 5
logger = logging.getLogger(__name__)


def recover(stores: Stores, policy: Policy, cause: str, subject: str) -> None:
    """`cause` is `lost` or `deadline`."""
    token, step, task_id = subject.split("|", 2)
    found, progress = stores.queries.step(task_id, step), stores.queries.task(task_id)
    if not found or not progress or (journal.is_call(step) and not found[1]):
        return None
    scope, spec = found
    claim = Claim(scope, step, token)
    reason = "its worker was lost" if cause == "lost" else "it passed its deadline"
    logger.warning("Step %s of task %s: %s.", step, task_id, reason)
    events = [Event(journal.RETRIED, step, {"cause": cause, "reason": reason})]

    if spec:
        definition = stores.catalog.definition(spec.definition)
        if cause == "deadline":
            reason = f"it timed out after {definition.timeout:g} seconds"
            if definition.effect == "read":
                data = Result(f"The call failed: {reason}.", error=True).data()
                return stores.ledger.finish_call(task_id, Event(journal.RETURNED, step, data))
        if cause == "deadline" or not (definition.idempotent or spec.state is not None):
            fields = {"kind": "interrupted", "reason": f"{reason}, so it may or may not have run"}
            route = holding(scope, step, spec, definition, policy, **fields)
            return stores.ledger.requeue(claim, route, events)
        route = wire.call(scope, step, spec, definition)
    else:
        route = wire.turn(scope, step)

    earlier = progress.retries(step, cause)
    if earlier + 1 >= MAX_ATTEMPTS:
        what = f"The call of {spec.capability}" if spec else f"Turn {step}"
        error = f"{what} was tried {MAX_ATTEMPTS} times, and each time {reason}."
        return lifecycle.finish(
            stores, task_id, progress.ending(State.FAILED, error=error), [], claim
        )
    # Spread out, so that a step which kills its worker doesn't take the same others with it.
    return stores.ledger.requeue(claim, route, events, delay=random.uniform(0, 2 * earlier))


def enforce_time_limit(stores: Stores, task_id: str) -> None:
    if progress := stores.queries.task(task_id):
        error = f"The task reached its limit of {progress.task.limits.seconds:g} seconds."
        lifecycle.stop(stores, task_id, State.FAILED, error)

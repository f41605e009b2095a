"""Messages to a task under way: saying one, and what its turns do about it.

The ledger refuses whatever a turn decided before the message came. So every reply that follows a
message in the journal has seen it, and no task ends in an answer that has not.
"""

import asyncio
import time
from collections.abc import Awaitable
from secrets import token_hex
from typing import Any, Self

from pydantic import model_validator

from chordal.core.agent import AUTO
from chordal.core.call import MAX_RESULT_CHARS
from chordal.core.errors import ChordalError, Code, Conflict, NotFound
from chordal.core.events import Drafted, JournalEvent, Reopened, Replied, Retried, Spent, Steered
from chordal.core.hold import Hold
from chordal.core.hook import Turn
from chordal.core.record import Record, as_text
from chordal.core.task import Name
from chordal.core.task_state import TaskState
from chordal.engine.moves import Answer, Chord, Move
from chordal.engine.signals import ADMISSION_SECONDS, NotAdmitted
from chordal.engine.stores import Stores
from chordal.ledger import celery_messages
from chordal.ledger.records import Claim

_DISCARDED = "discarded"
"""The `request` of the `spent` event for a reply that a message has overtaken."""


class _Fields(Record):
    task_id: Name
    text: str
    by: Name

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if not self.text.strip():
            raise ValueError("the text is empty")
        self.check_size(MAX_RESULT_CHARS)
        return self


async def say(
    stores: Stores, fields: dict[str, Any], key: str = "", patience: float = ADMISSION_SECONDS
) -> None:
    """Add a message to a task. Saying it again with the same `key` changes nothing."""
    given, deadline = _Fields.parse(fields, "The message"), time.monotonic() + patience
    event = Steered(given.text, given.by, key or token_hex(8))
    while not await stores.replicas.lasting(lambda: _said(stores, given.task_id, event)):
        if time.monotonic() >= deadline:
            raise NotAdmitted(f"No worker has taken task {given.task_id} in yet. Try again.")
        await asyncio.sleep(0.05)


async def _said(stores: Stores, task_id: str, event: Steered) -> bool:
    """Record the message. Returns False if the task can't take it yet."""
    try:
        progress = await stores.queries.again(task_id) or await stores.task(task_id)
    except NotFound:
        # In this order, since a task may be admitted between the two looks.
        if await stores.is_on_its_way(task_id) or await stores.queries.admitted_at(task_id):
            return False
        raise
    if any(each.key == event.key for each in progress.messages):
        return True
    if problem := await _why_not(stores, progress):
        raise Conflict(f"Task {task_id} {problem}")
    origin = progress.task.origin
    if origin and origin.turns and not progress.begun:  # Its origin's turns come first.
        return False
    return await stores.ledger.say(task_id, event, progress.agent)


async def _why_not(stores: Stores, progress: TaskState) -> str | None:
    task, agent = progress.task, progress.agent
    if progress.outcome:
        return f"has ended ({progress.state}). Send the message as a new task."
    if task.parent:
        return f"is a subtask. Send the message to task {task.parent.id}."
    if task.request.plan:
        return "is a plan, so no model would read the message."
    if progress.input and (agent.name == AUTO or not agent.uses_model):
        return "has typed input for an agent's code, so no model would read the message."
    is_first = progress.begun or task.origin
    if not is_first and (twins := await stores.earlier(progress, "idempotency_key", 20)):
        return f"only repeats task {twins[0].task.id}, which has its idempotency key."
    return None


async def take_again(stores: Stores, claim: Claim, turn: Turn) -> bool:
    """Give up an overtaken turn. Only what it has paid for is kept."""
    kept: list[JournalEvent] = []
    for event in turn.recorded:
        if isinstance(event, Spent) and not event.inherited:
            kept.append(event)
        elif isinstance(event, Replied | Drafted) and not event.inherited:
            kept.append(_payment_for(event))
    kept.append(Retried("overtaken", "a message came", step=claim.step))
    return await stores.ledger.requeue(claim, celery_messages.turn(claim.scope, claim.step), kept)


def discards(turn: Turn, draft: Drafted) -> bool:
    """Whether a message has come since the reply that hooks were holding. It is paid for."""
    progress = turn.progress
    if not progress.since(Drafted, Steered):
        return False
    if not any(each.request == _DISCARDED for each in progress.since(Drafted, Spent)):
        turn.add(_payment_for(draft))
    return True


def _payment_for(reply: Replied | Drafted) -> Spent:
    facts = reply.facts if isinstance(reply, Drafted) else reply
    return Spent(facts.usage, facts.model, _DISCARDED, step=reply.step)


async def cut_short(turn: Turn, evaluation: Awaitable[Move | Answer]) -> Move | Answer:
    """Await an agent's code while a message is unread.

    A hold that the message has overtaken ends this run of the code, and not the task.
    """
    try:
        move = await evaluation
    except ChordalError as error:
        if error.code != Code.DENIED:
            raise
        note = f"[{error}]"
    else:
        if not (isinstance(move, Hold) and move.radius):
            return move
        note = "[The plan did not run.]"
    reopens(turn, note, cut_short=True)
    return Chord()


def reopens(turn: Turn, output: Any, cut_short: bool = False) -> bool:
    """Run an agent's code again on the messages that came meanwhile, if there are any.

    Code can't read a message midway, so it has run to its end first.
    """
    if unread := turn.progress.unread:
        text = "\n\n".join(each.text for each in unread)
        turn.add(Reopened(text, answer=as_text(output), cut_short=cut_short))
    return bool(unread)

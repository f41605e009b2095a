"""How a task comes in, and how it ends."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from chordal.concurrency import in_thread
from chordal.core import journal
from chordal.core.agent import DEFAULT_AGENT, Agent, own_hooks
from chordal.core.call import Call
from chordal.core.catalog import Catalog, checked, team_of
from chordal.core.errors import Code, IdInUse, InvalidInput, NotFound, Unavailable
from chordal.core.events import Finished, JournalEvent, Spent, Submitted, Unanswered
from chordal.core.limits import Usage
from chordal.core.masking import WITHHELD
from chordal.core.record import without_surrogates
from chordal.core.secrets import task_secrets, texts_of
from chordal.core.task import WORDS, Outcome, Request, Scope, State, Task
from chordal.core.task_state import TaskState
from chordal.engine.stores import Stores
from chordal.ledger import celery_messages
from chordal.ledger.records import Claim
from chordal.ledger.screening import screen

logger = logging.getLogger(__name__)

ORPHANED = "Cancelled, since its parent task ended."
MAX_REFUSAL_CHARS = 10_000
"""How much of a refused prompt, and of the reason, is archived."""
AFTER_END = "0"
"""The step in which hooks see an ending that no turn made."""


async def prepare(stores: Stores, task_id: str, request: Request) -> Task:
    """Bind a request to its agent's current definition. Raises if it names what isn't there."""
    return bind(await stores.catalog.current(), task_id, request)


def bind(catalog: Catalog, task_id: str, request: Request) -> Task:
    agent, request = catalog.agent(request.agent), _without_secrets(request)
    fields = {"id": task_id, "request": checked(request, agent), "agent": agent}
    if agent.next:
        fields["team"] = [*team_of(agent, catalog)]
    task = Task.parse(fields, "The task")
    if catalog.published:
        for name in task.named:
            catalog.capability(name)
        if request.plan:
            request.plan.check(catalog.capability)
    return task


def _without_secrets(request: Request) -> Request:
    """Redact the request's secrets from its other fields, such as the prompt."""
    if not request.secrets:
        return request
    secrets = task_secrets(request.secrets)
    names = ("prompt", "system", "input", "context", "metadata", "plan", "history")
    return request.replace(**{name: screen(secrets, getattr(request, name)) for name in names})


def scope_of(task: Task, root_id: str | None = None, trace: dict[str, str] | None = None) -> Scope:
    return Scope(
        id=task.id,
        root_id=None if root_id == task.id else root_id,
        tenant=task.request.tenant,
        context=task.request.context,
        trace=trace or {},
        user=task.request.user,
        conversation=task.request.conversation,
        metadata=task.request.metadata,
        priority=task.request.priority,
        secrets=task.request.secrets,
    )


def call_in(scope: Scope, step: str, capability: str, **fields: Any) -> Call:
    """Make the `Call` that tells the user's code about a step and its task."""
    return Call(
        id=journal.step_id(scope.id, step),
        task_id=scope.id,
        capability=capability,
        tenant=scope.tenant,
        context=scope.context,
        user=scope.user,
        metadata=scope.metadata,
        **fields,
    )


async def submit(stores: Stores, task: Task, scope: Scope) -> None:
    await stores.ledger.submit(
        task, scope, celery_messages.started(task.id), celery_messages.run(scope, task.request)
    )


async def record_refusal(
    stores: Stores, task_id: str, sent: Mapping[str, Any], error: Exception, private: bool = False
) -> None:
    """Archive a submission that a worker refuses as a failed task, so that it is in the lists.

    Only what it takes to find the task, and to erase it with its tenant or user, is kept. With
    `private`, the prompt is left out, and so is the error, which may quote the input.
    """
    if private:
        sent = {**sent, "prompt": WITHHELD}
        error = InvalidInput("the submitter has the reason, which may quote unmasked text.")
    secrets = stores.ledger.secrets.with_task(texts_of(sent.get("secrets")))

    def text(value: Any, length: int = 255) -> str:
        given = str(value) if isinstance(value, str | int | Exception) else ""
        clean = without_surrogates(given).replace("\0", "\ufffd")
        return str(secrets.redact(clean))[:length]

    prompt = text(sent.get("prompt"), MAX_REFUSAL_CHARS).strip() or "(no prompt)"
    tenant, user = (text(sent.get(name)) or None for name in ("tenant", "user"))
    request = Request(prompt=prompt, tenant=tenant, user=user)
    agent = Agent(name=text(sent.get("agent")) or DEFAULT_AGENT)
    reason = f"Refused: {text(error, MAX_REFUSAL_CHARS)}"
    outcome = Outcome(state=State.FAILED, error=reason, code=Code.INVALID_INPUT)
    try:
        fields = {"id": task_id, "request": request, "agent": agent, "refused": True}
        task, now = Task.parse(fields, "The task"), await stores.ledger.now()
        events = [Submitted(task, at=now), Finished(outcome, at=now)]
        await in_thread(stores.archive.store, [TaskState.of(events)])
    except (InvalidInput, Unavailable) as cause:
        logger.warning("The refusal of task %s can't be archived. %s", task_id, cause)


async def finish(
    stores: Stores,
    task_id: str,
    outcome: Outcome,
    events: Sequence[JournalEvent] = (),
    claim: Claim | None = None,
    unanswered: Unanswered | None = None,
    afterwards: bytes = b"",
) -> bool:
    """End a task. Returns False if it had ended already, or the claim no longer stood."""
    events = [*events, Finished(outcome, unanswered)]
    if secrets := stores.ledger.secrets.of_task:
        outcome = screen(secrets, outcome)
    return await stores.ledger.finish(
        task_id, events, celery_messages.finished(task_id, outcome), claim, afterwards
    )


async def for_hooks(stores: Stores, progress: TaskState) -> bytes:
    """Return the message that shows the task's hooks an ending from outside, if it has any."""
    if progress.task.request.plan or not (
        own_hooks(progress.agent.hooks) or (await stores.catalog.current()).has_hooks
    ):
        return b""
    scope = scope_of(progress.task, trace=progress.find(Submitted)[0].trace)
    return celery_messages.turn(scope, AFTER_END).message


async def stop(
    stores: Stores, task_id: str, state: State, why: str, code: Code | None = None
) -> None:
    """End a task from outside its turns, unless it has ended."""
    if progress := await stores.queries.task(task_id):
        children, events = progress.open_subtasks, []
        if children:
            progress.extend(events := [Spent(await _spent_below(stores, children))])
        outcome = progress.ending(state, error=why, code=code)
        afterwards = await for_hooks(stores, progress)
        await finish(stores, task_id, outcome, events, afterwards=afterwards)
        for child in children:  # The ledger sees to it if we die here, only later.
            await stop(stores, child, State.CANCELLED, ORPHANED)


async def _spent_below(stores: Stores, task_ids: Sequence[str]) -> Usage:
    usage = Usage()
    found = {each.task.id: each for each in await stores.queries.several(task_ids)}
    for task_id in task_ids:
        with suppress(NotFound, Unavailable):  # The task must end, even with the archive down.
            progress = found.get(task_id) or await stores.task(task_id)
            usage += (await recounted(stores, progress)).usage
    return usage


async def recounted(stores: Stores, progress: TaskState) -> TaskState:
    """Return the task with the present usage of the subtasks whose results it never got.

    They stop after it does, and the requests that they were making are counted only then.
    """
    if not (children := progress.open_subtasks):
        return progress
    usage, events = await _spent_below(stores, children), [*progress.events]
    counted = (n for n, e in enumerate(events) if isinstance(e, Spent) and not e.model)
    end = next((n for n, e in enumerate(events) if isinstance(e, Finished)), len(events))
    if (position := next((n for n in counted if not events[n].inherited), None)) is None:
        events.insert(end, Spent(usage, at=events[-1].at))
    else:
        events[position] = Spent(usage, at=events[position].at)
    total = TaskState.of(events).usage
    return TaskState.of(
        [
            e.replace(outcome=e.outcome.replace(usage=total)) if isinstance(e, Finished) else e
            for e in events
        ]
    )


async def revoke(stores: Stores, task_id: str, by: str) -> bool:
    """Cancel a task now, or as it arrives. Returns whether it had arrived."""
    if await stores.ledger.revoke(task_id, by):
        return False
    await stop(stores, task_id, State.CANCELLED, f"Cancelled by {by}.")
    return True


async def cancel(stores: Stores, task_id: str, by: str) -> State:
    """Cancel a task, and return its state afterwards. Raises `NotFound` if it is unknown."""
    return await stores.replicas.lasting(lambda: _cancel(stores, task_id, by))


async def _cancel(stores: Stores, task_id: str, by: str) -> State:
    if not await revoke(stores, task_id, by):
        if await stores.is_on_its_way(task_id):
            outcome = Outcome(
                state=State.CANCELLED, error=f"Cancelled by {by}.", code=Code.CANCELLED
            )
            await stores.ledger.set_status(celery_messages.finished(task_id, outcome))
            return State.CANCELLED
        await revoke(stores, task_id, by)  # It may have arrived while we looked.
    try:
        return (await stores.task(task_id)).state
    except NotFound:
        await stores.ledger.unrevoke(task_id)
        raise


DUPLICATE_SECONDS = 86400
"""For how long after a task's end the same request, sent again, is taken for a duplicate."""


async def settle_repeat(
    stores: Stores, task_id: str, message_id: str, request: Request | None, deliver: bytes
) -> None:
    """Raise `IdInUse`, unless the message repeats the submission that made the task. `request`
    is None if it is not valid. `deliver` is the message that fires what is attached to this one."""
    first = None
    with suppress(Unavailable):
        first = await stores.queries.task(task_id) or await in_thread(stores.archive.task, task_id)
    ids = {"task_id": task_id}
    if not first:  # It was erased, or the archive is down.
        logger.warning("Dropped a message for task %s, which has ended.", task_id, extra=ids)
        return
    if message_id != first.task.message_id:
        if not _is_duplicate(first, request):
            raise IdInUse(
                f"The task id {task_id!r} belongs to an earlier task, so this one was not run. "
                "Send it with a new id."
            )
        logger.warning("Dropped a duplicate of task %s: its id is in use.", task_id, extra=ids)
    if first.outcome and await stores.ledger.eraser.mark_done(task_id):
        # Redis has come back from a copy that lacks the task, and so its result.
        await stores.ledger.set_status(celery_messages.finished(task_id, first.outcome))
        if deliver:
            await stores.ledger.attach(task_id, deliver)


def _is_duplicate(first: TaskState, request: Request | None) -> bool:
    """Say whether a request repeats the first one, as a Celery client does after a reconnect."""
    recent = not first.outcome or time.time() - first.events[-1].at < DUPLICATE_SECONDS
    if request and first.task.wording != "original":  # What it first said is not kept.
        request = request.replace(**{name: getattr(first.task.request, name) for name in WORDS})
    return recent and request is not None and request.plain() == first.task.request.plain()

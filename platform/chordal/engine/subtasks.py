"""A call whose work is a task of its own. It holds no worker; the child's ending wakes it."""

import uuid
from typing import Any

from chordal.core import journal
from chordal.core.call import MAX_RESULT_CHARS, CallLog, CallSpec
from chordal.core.capability import Definition
from chordal.core.errors import CallError, InvalidInput
from chordal.core.events import Spawned
from chordal.core.files import File
from chordal.core.limits import Account, Limits, task_account
from chordal.core.plan import DryRun, Plan
from chordal.core.secrets import Secrets
from chordal.core.task import Outcome, Parent, Request, Scope, State, Subtask, Task
from chordal.core.task_state import TaskState
from chordal.engine import files, lifecycle, retry
from chordal.engine.stores import Stores
from chordal.ledger import celery_messages
from chordal.ledger.records import Claim
from chordal.process import current_trace

MAX_DEPTH = 5
_INHERITED = ("tenant", "context", "user", "metadata", "priority", "secrets")
_NAMESPACE = uuid.UUID("6f1d3c0e-52b7-4c59-9a55-0c1b8de2a7f4")


async def spawn(
    stores: Stores,
    claim: Claim,
    spec: CallSpec,
    definition: Definition,
    work: Plan | Subtask,
    rollback: float,
) -> None:
    """Admit the child and put the call to sleep, in one transition."""
    scope, step = claim.scope, claim.step
    parent = await stores.task(scope.id)
    depth = parent.task.parent.depth + 1 if parent.task.parent else 1
    if depth > MAX_DEPTH:
        raise CallError(f"Subtasks may be nested {MAX_DEPTH} deep. Do this one yourself.")
    # After a rollback, the archive may have a child that this step made for another call.
    child_id = str(uuid.uuid5(_NAMESPACE, f"{journal.step_id(scope.id, step)}{rollback or ''}"))
    try:
        accounts = _accounts(parent, step)
        request = await _request(stores, parent, scope, accounts, work)
        child = (await lifecycle.prepare(stores, child_id, request)).replace(
            parent=Parent(id=scope.id, step=step, hash=parent.task.hash, depth=depth),
            accounts=(*parent.task.accounts, *accounts),
            inherited=parent.permissions.replace(hooks=()),
        )
        child = await files.attach_patiently(stores, child)
    except InvalidInput as error:
        raise CallError(str(error)) from None
    child = child.replace(origin=await retry.origin_of_subtask(stores, parent, step, child))
    own = lifecycle.scope_of(child, scope.root_id or scope.id, current_trace() or scope.trace)
    own = own.replace(conversation=scope.conversation)
    wake = celery_messages.call(scope, step, spec.replace(state=True, subtask=child_id), definition)
    stored = Task.load(stores.ledger.secrets.redact(child.plain()))  # As the journal will have it.
    event = Spawned(child_id, stored.hash, step=step)
    await stores.ledger.spawn(
        claim,
        event,
        wake,
        child,
        own,
        celery_messages.started(child_id),
        celery_messages.run(own, child.request),
    )


async def _request(
    stores: Stores, parent: TaskState, scope: Scope, accounts: list[Account], work: Plan | Subtask
) -> Request:
    fields: dict[str, Any] = {name: getattr(scope, name) for name in _INHERITED}
    own = Limits()
    if isinstance(work, Plan):
        fields |= {"plan": work, "dry_run": isinstance(work, DryRun)}
        fields["files"] = files.mentioned(parent, work)
    else:
        agent = (await stores.catalog.current()).agent(work.agent)
        model = None if agent.model else parent.model
        named = files.mentioned(parent, [work.prompt, work.input])
        if agent.uses_model:
            work = _long_texts_as_files(stores.ledger.secrets, work)
        fields |= {"agent": work.agent, "prompt": work.prompt, "input": work.input, "model": model}
        fields["files"] = [*work.files, *named]
        own = agent.limits
    return Request.parse(fields | {"limits": _limits(accounts, own)}, "The subtask")


def _long_texts_as_files(secrets: Secrets, work: Subtask) -> Subtask:
    """A model can page and search a file, so a plan may give an agent a result of any size."""
    attached = [*work.files]

    def fitted(name: str, value: Any) -> Any:
        if not (isinstance(value, str) and len(value) > MAX_RESULT_CHARS):
            return value
        attached.append(file := File(secrets.redact(value), f"{name}.txt", "text/plain"))
        return f"[It is long, so it is in the attached file {file.name}.]"

    prompt = fitted("prompt", work.prompt)
    given = work.input and {name: fitted(name, value) for name, value in work.input.items()}
    return Subtask(work.agent, prompt, given, attached)


def _accounts(parent: TaskState, step: str) -> list[Account]:
    """The parent's limits, as they stood when the step's chord began. The parent asks no model
    while its chord runs, so only its descendants need to reserve."""
    turn = step.partition(".")[0] + "."
    before = TaskState.of([event for event in parent.events if not event.step.startswith(turn)])
    seconds = (parent.task.limits.seconds or 0) + 24 * 3600
    accounts = []
    for allowance in before.allowances:
        if allowance.left <= 0:
            raise CallError("The task has no budget left for a subtask.")
        unit, spent = allowance.unit, before.usage.amount(allowance.unit)
        name, limit = task_account(parent.task.id, unit), spent + allowance.left
        accounts.append(Account(name=name, unit=unit, limit=limit, spent=spent, seconds=seconds))
    return accounts


def _limits(accounts: list[Account], own: Limits) -> Limits:
    """A subtask may use all that its parent has left, unless its agent allows less."""
    left = {account.unit: account.limit - account.spent for account in accounts}
    return Limits(
        tokens=min(filter(None, (int(left["tokens"]), own.tokens))),
        cost=min(filter(None, (left.get("cost"), own.cost)), default=None),
    )


async def collect(stores: Stores, child_id: str) -> tuple[Outcome, dict[str, Any]]:
    """The child's outcome, and the child's usage and seconds for the result's event."""
    child = await lifecycle.recounted(stores, await stores.task(child_id))
    outcome, seconds = child.outcome, round(child.events[-1].at - child.created, 3)
    assert outcome, "only the child's ending wakes its call"
    facts = {"usage": outcome.usage, "seconds": seconds}
    return outcome, facts


async def family(stores: Stores, task_id: str) -> dict[str, CallLog]:
    top = await stores.task(task_id, often=True)
    while top.task.parent:
        top = await stores.task(top.task.parent.id, often=True)
    members = await stores.family(top)
    return {id: each.call_log.updated(each.events) for id, each in members.items()}


async def cancel_orphan(stores: Stores, task_id: str) -> None:
    """Cancel a subtask whose parent has ended.

    The transition that ends the parent also makes this due, so no crash can skip it.
    """
    await lifecycle.stop(stores, task_id, State.CANCELLED, lifecycle.ORPHANED)
    await stores.due.remove("orphan", task_id)

"""Routes that submit, list, show, steer, cancel and retry tasks."""

from typing import Annotated, Any

import fastapi
from fastapi import APIRouter, Query, Response
from pydantic import Field

from chordal.core.chat_format import ChatRequest
from chordal.core.files import Attachment
from chordal.core.hold import Hold
from chordal.core.limits import Limits
from chordal.core.plan import Plan
from chordal.core.record import Record
from chordal.core.reports import Attempts
from chordal.core.task import Key, Name, Request, State, Summary, TaskFilter
from chordal.interfaces.http.access import Caller
from chordal.interfaces.http.files import StoredFile

router = APIRouter(tags=["tasks"])


class Submitted(Record):
    id: str
    """The task's id."""


class Standing(Submitted):
    state: State
    """Where the task stands now."""


class Details(Summary):
    prompt: str
    """In full."""
    attachments: list[StoredFile]
    """The files that it was given."""
    messages: list[str]
    """What was said to it while it was under way."""
    output: Any
    """The task's answer, once it has succeeded."""
    files: list[StoredFile]
    """The files that its calls returned, once it has ended."""
    holds: list[Hold]
    """The open ones, those of its subtasks included."""
    parent: str | None
    """Of a subtask, the task that called it."""
    origin: str | None
    """Of a retry or a fork, the task that it goes on from."""


class Retry(Record):
    from_turn: int | None = None
    """For a fork: the first turn to take anew."""
    limits: Limits = Limits()
    """Limits that override the origin's."""
    model: Name | None = None
    """A model in place of the origin's."""
    secrets: dict[str, str] = Field({}, repr=False)
    """The origin's were deleted when it ended."""


class SignalRequest(Record):
    name: Name
    """The signal's name."""
    value: Any = None
    """What the wait gets."""
    key: Name | None = None
    """Sending again with the same key changes nothing."""


class MessageRequest(Record):
    text: str
    """The message."""
    key: Name | None = None
    """Sending again with the same key changes nothing."""


class PlanRequest(Plan):
    """A plan, with the fields of a task that apply to one."""

    agent: Name | None = None
    tenant: Name | None = None
    user: Key | None = None
    metadata: dict[str, Any] = {}
    secrets: dict[str, str] = Field({}, repr=False)
    priority: int = 0
    context: dict[str, Any] = {}
    files: tuple[Attachment, ...] = ()
    idempotency_key: Name | None = None
    limits: Limits = Limits()
    dry_run: bool = False


@router.post("/tasks")
async def submit_task(caller: Caller, request: Request) -> Submitted:
    """Submit a task, with the fields of `chordal.run`. It is stored before its id is returned."""
    request = request.replace(**caller.trusted(request.tenant, request.context, request.user))
    await caller.check_agent(request.agent)
    await caller.check_limits(request.agent, request.limits)
    await caller.check_model(request.agent, request.model)
    return Submitted(id=await caller.client.submit_request(request))


@router.post("/plans")
async def submit_plan(caller: Caller, request: PlanRequest) -> Submitted:
    """Submit a plan. If a plan with the same `key` is unfinished, this returns that plan's id."""
    fields = dict(request) | caller.trusted(request.tenant, request.context, request.user)
    await caller.check_agent(request.agent)
    await caller.check_limits(request.agent, request.limits)
    plan = {name: fields.pop(name) for name in Plan.model_fields}
    return Submitted(id=await caller.client.submit_plan(plan, **fields))


@router.get("/tasks")
async def list_tasks(
    caller: Caller,
    filter: Annotated[TaskFilter, Query()],
    request: fastapi.Request,
    response: Response,
) -> list[Summary]:
    """List tasks, newest first. After a full page, the `Link` header leads to the next."""
    if caller.holder.tenant:  # It may not read errors, so it may not guess at them either.
        filter = filter.replace(search_errors=False)
    found = await caller.client.tasks(**caller.narrowed(filter))
    if len(found) == filter.limit:
        link_next(request, response, before=found[-1].created)
    return [*map(caller.view.summary, found)]


@router.get("/tasks/{id}")
async def get_task(caller: Caller, id: str) -> Details:
    """Read a task. `output` is null until the task has succeeded."""
    progress = await caller.task(id)
    task, view = progress.task, caller.view
    below = progress.open_subtasks and not progress.outcome
    holds = await caller.client.holds(task_id=id) if below else progress.open_holds
    return Details(
        **dict(progress.summary) | {"prompt": task.request.text, "error": view.error(progress)},
        attachments=[*map(StoredFile.of, task.request.files)],
        messages=[each.text for each in progress.messages],
        output=view.output(progress),
        files=[*map(StoredFile.of, progress.outcome.files if progress.outcome else ())],
        holds=[*map(view.hold, holds)],
        parent=task.parent.id if task.parent else None,
        origin=task.origin.id if task.origin else None,
    )


@router.post("/tasks/{id}/cancel")
async def cancel_task(caller: Caller, id: str) -> Standing:
    """Cancel a task. A task that has already ended keeps its state."""
    return Standing(id=id, state=await caller.cancel(id))


@router.post("/tasks/{id}/retry")
async def retry_task(caller: Caller, id: str, body: Retry | None = None) -> Submitted:
    """Submit a new task that continues this failed or cancelled task, or that forks it."""
    body = body or Retry()
    return Submitted(
        id=await caller.retry(id, body.from_turn, body.limits, body.model, body.secrets)
    )


@router.get("/tasks/{id}/attempts")
async def list_attempts(caller: Caller, id: str) -> Attempts:
    """Read the task's origin, if it is a retry or a fork, and its own retries and forks."""
    await caller.task(id)
    return await caller.client.attempts(id)


@router.get("/tasks/{id}/requests/{turn}")
async def get_request(caller: Caller, id: str, turn: int) -> ChatRequest:
    """Read what the model was sent in a turn, even if the request failed."""
    caller.require_operator("A request has the agent's instructions")
    return await caller.client.request(id, turn)


@router.post("/tasks/{id}/signals")
async def signal_task(caller: Caller, id: str, request: SignalRequest) -> Submitted:
    """Send a signal to a task. A signal that arrives before the task waits for it is kept."""
    await caller.signal(id, request.name, request.value, request.key or "")
    return Submitted(id=id)


@router.post("/tasks/{id}/messages")
async def say_to_task(caller: Caller, id: str, request: MessageRequest) -> Submitted:
    """Add a message that the task's next turn sees. A 409 means that the task has ended, or can't
    read messages. Then send the message as a new task."""
    await caller.say(id, request.text, request.key or "")
    return Submitted(id=id)


def link_next(request: fastapi.Request, response: Response, **position: float | str) -> None:
    # Relative, so that it also holds behind a proxy.
    query = request.url.include_query_params(**position).query
    response.headers["Link"] = f'<?{query}>; rel="next"'

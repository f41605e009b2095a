"""Routes that list and decide holds."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic_core import to_json

from chordal.core import journal
from chordal.core.call import Arguments
from chordal.core.events import Called
from chordal.core.hold import Decision, Hold, HoldFilter
from chordal.core.record import Record
from chordal.core.task_state import TaskState
from chordal.interfaces.http.access import Caller
from chordal.interfaces.http.tasks import link_next

MAX_SIBLINGS = 8

router = APIRouter(tags=["holds"])


class Denial(Record):
    note: str | None = None
    """A comment for the record. For a denied call, the model sees it."""


class Approval(Denial):
    arguments: Arguments | None = None
    """In place of the model's."""


class Answer(Denial):
    value: Any
    """The answer to the question, or the result of the interrupted call."""


class HoldDetails(Hold):
    decision: Decision | None
    """Null while the hold is open."""


class Sibling(Record):
    capability: str
    """The name of the call's capability."""
    arguments: str
    """In brief, and as an approver has edited them."""
    state: Literal["held", "running", "succeeded", "failed"]
    """Where the call stands."""


class HoldCard(Hold):
    """A hold with what led to it."""

    agent: str
    """The name of the task's agent."""
    prompt: str
    """Its first 500 characters."""
    siblings: list[Sibling]
    """The other calls of its turn, and earlier calls of its capability, which a total counts."""
    more_siblings: int
    """How many more there are."""


class HoldQuery(HoldFilter):
    details: bool = False
    """Whether each hold has its task's agent and prompt, and the calls beside it."""


@router.get("/holds")
async def list_holds(
    caller: Caller, query: Annotated[HoldQuery, Query()], request: Request, response: Response
) -> list[HoldCard | Hold]:
    """List open holds, oldest first. After a full page, the `Link` header leads to the next."""
    filter = HoldFilter.load(query.model_dump())
    found = [*map(caller.view.hold, await caller.holds(filter))]
    if len(found) == query.limit:
        link_next(request, response, offset=query.offset + query.limit)
    if not query.details:
        return found
    # An approver may see a hold whose task is another user's.
    tasks = await asyncio.gather(*map(caller.client.task, {hold.task_id for hold in found}))
    known = {task.task.id: (task, _calls(task)) for task in tasks}
    return [_card(hold, *known[hold.task_id]) for hold in found]


def _calls(task: TaskState) -> dict[str, Sibling]:
    """By step."""
    decisions = [(task.holds[id].step, decision) for id, decision in task.decisions.items()]
    edits = {step: each.arguments for step, each in decisions if each.arguments is not None}
    held = {hold.step for hold in task.open_holds}

    def sibling(step: str, capability: str, arguments: Arguments) -> Sibling:
        pairs = edits.get(step, arguments).items()
        text = ", ".join(f"{name}: {to_json(value).decode()}" for name, value in pairs)
        state = "held" if step in held else "running"
        if result := task.results.get(step):
            state = "failed" if result.error else "succeeded"
        return Sibling(capability=capability, arguments=_clipped(text, 160), state=state)

    return {e.step: sibling(e.step, e.capability, e.arguments) for e in task.find(Called)}


def _card(hold: Hold, task: TaskState, calls: dict[str, Sibling]) -> HoldCard:
    turn = f"{journal.turn_of(hold.step)}."
    related = [
        call
        for step, call in calls.items()
        if step != hold.step and (step.startswith(turn) or call.capability == hold.capability)
    ]
    return HoldCard(
        **dict(hold),
        agent=task.agent.name,
        prompt=_clipped(task.task.request.text, 500),
        siblings=related[:MAX_SIBLINGS],
        more_siblings=len(related[MAX_SIBLINGS:]),
    )


def _clipped(text: str, length: int) -> str:
    return f"{text[:length]}…" if len(text) > length else text


@router.get("/holds/{id}")
async def get_hold(caller: Caller, id: str) -> HoldDetails:
    """Read a hold. `decision` is null while the hold is open."""
    hold, decision = await caller.hold(id)
    return HoldDetails(**dict(caller.view.hold(hold)), decision=decision)


@router.post("/holds/{id}/approve")
async def approve(caller: Caller, id: str, body: Approval | None = None) -> Decision:
    """Let a held call, task or plan run."""
    return await caller.decide(id, "approved", dict(body or ()))


@router.post("/holds/{id}/deny")
async def deny(caller: Caller, id: str, body: Denial | None = None) -> Decision:
    """Refuse a held call, task, plan or question. For a call, the model sees the note."""
    return await caller.decide(id, "denied", dict(body or ()))


@router.post("/holds/{id}/answer")
async def answer(caller: Caller, id: str, body: Answer) -> Decision:
    """Answer a question, or give an interrupted call's result."""
    return await caller.decide(id, "answered", dict(body))

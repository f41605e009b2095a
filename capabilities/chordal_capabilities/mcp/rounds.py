"""A call in rounds. A server of the 2026 protocol may answer with questions or with a task.

Each round ends in the result, or in a `Question` or `Later` whose state says how to go on. Over
HTTP that state is all there is, so any worker can take the next round.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio
from mcp import MCPError, types
from pydantic import TypeAdapter

from chordal import Answer, Call, Interrupted, Later, Question, Record, Result
from chordal_capabilities.mcp import elicitation, tasks
from chordal_capabilities.mcp.messages import result_of
from chordal_capabilities.mcp.relay import Ask, Outcome
from chordal_capabilities.mcp.session import ServerError, Session

MAX_ROUNDS = 100
"""How often a call is sent. Polls of a task don't count."""
MAX_FAILED_POLLS, FAILED_POLL_SECONDS = 120, 5
_REQUEST: TypeAdapter[types.ElicitRequestParams] = TypeAdapter(types.ElicitRequestParams)


class Round(Record):
    sent: int = 0
    request_state: str | None = None
    """The server's own, to be sent back unchanged."""
    task_id: str | None = None
    questions: dict[str, dict[str, Any]] = {}
    """Those without an answer, by the server's key. The first is being asked."""
    responses: dict[str, dict[str, Any]] = {}
    """The answers that are yet to be sent."""
    answered: tuple[str, ...] = ()
    """The keys of a task's answered questions, which a poll may still list."""
    failed_polls: int = 0


async def take_all(
    session: Session, tool: str, call: Call, arguments: dict[str, Any], ask: Ask
) -> Outcome:
    """Take one round if any worker can take the next, and else all of them."""
    outcome = await _take(session, tool, arguments, call.state, call.answer)
    while not (isinstance(outcome, Result) or session.is_stateless):
        try:
            if isinstance(outcome, Later):
                await anyio.sleep(outcome.seconds)
            answer = await ask(outcome) if isinstance(outcome, Question) else None
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(tasks.CANCEL_SECONDS, shield=True), suppress(MCPError):
                await cancel(session, outcome.state)
            raise
        outcome = await _take(session, tool, arguments, outcome.state, answer)
    return outcome


async def _take(
    session: Session, tool: str, arguments: dict[str, Any], state: Any, answer: Answer | None
) -> Outcome:
    """Take the next round. `state` is None for the first."""
    round = Round.load(state or {})
    if answer and round.questions:
        (key, asked), *rest = round.questions.items()
        try:
            response = elicitation.response(_REQUEST.validate_python(asked), answer)
        except elicitation.BadAnswer as problem:
            return _ask(session, round, str(problem))
        round = round.replace(
            questions=dict(rest), responses=round.responses | {key: _json(response)}
        )
    if round.questions:
        return _ask(session, round)
    if round.task_id:
        return await _poll(session, round.task_id, round)
    return await _send(session, tool, arguments, round)


async def _send(session: Session, tool: str, arguments: dict[str, Any], round: Round) -> Outcome:
    if round.sent == MAX_ROUNDS:
        raise ServerError(f"MCP server {session.name!r} asked for input {MAX_ROUNDS} times.")
    with session.request(accepted=round.sent > 0):
        reply = await session.client.session.call_tool(
            tool,
            arguments,
            input_responses=_responses(round) or None,
            request_state=round.request_state,
            allow_input_required=True,
            allow_claimed=True,
        )
    if isinstance(reply, tasks.CreatedTask):
        pause = tasks.poll_seconds(reply.poll_interval_ms)
        return Later(pause, Round(task_id=reply.task_id).sparse())
    if isinstance(reply, types.InputRequiredResult):
        questions = _questions(session, reply.input_requests or {})
        round = Round(sent=round.sent + 1, request_state=reply.request_state, questions=questions)
        if questions:
            return _ask(session, round)
        # Not by `Later`, whose attempts may be repeated: the next request may have the effect.
        await anyio.sleep(min(round.sent * tasks.MIN_POLL_SECONDS, 1))
        return await _send(session, tool, arguments, round)
    assert isinstance(reply, types.CallToolResult)
    return result_of(reply)


async def _poll(session: Session, task_id: str, round: Round) -> Outcome:
    with session.request(accepted=True):
        if responses := _responses(round):
            update = tasks.UpdateParams(task_id=task_id, input_responses=responses)
            await session.client.request(tasks.UPDATE, update)
            round = round.replace(responses={}, answered=(*round.answered, *responses))
        task = await session.client.request(tasks.GET, tasks.TaskParams(task_id=task_id))
        if task.status == "completed":
            return result_of(types.CallToolResult.model_validate(task.result))
    round = round.replace(failed_polls=0)
    if task.status in ("failed", "cancelled"):
        why = (task.error or {}).get("message") or task.status_message or "no reason was given"
        raise ServerError(f"The task on MCP server {session.name!r} ended as {task.status}: {why}")
    unanswered = {k: v for k, v in task.input_requests.items() if k not in round.answered}
    if questions := _questions(session, unanswered):
        return _ask(session, round.replace(questions=questions))
    return Later(tasks.poll_seconds(task.poll_interval_ms), round.sparse())


def is_task(state: Any) -> bool:
    return state is not None and Round.load(state).task_id is not None


def poll_again(state: Any, reason: str) -> Later:
    """A task outlives a server's restart, so a failed poll is only tried again."""
    round = Round.load(state)
    if round.failed_polls >= MAX_FAILED_POLLS:
        raise Interrupted(reason)
    return Later(FAILED_POLL_SECONDS, round.replace(failed_polls=round.failed_polls + 1).sparse())


async def cancel(session: Session, state: Any) -> None:
    """Stop the server's task, if the call has become one."""
    if task_id := Round.load(state or {}).task_id:
        await session.client.request(tasks.CANCEL, tasks.TaskParams(task_id=task_id))


def _ask(session: Session, round: Round, problem: str = "") -> Question:
    request = _REQUEST.validate_python(next(iter(round.questions.values())))
    return replace(elicitation.question(session.name, request, problem), state=round.sparse())


def _questions(session: Session, requests: types.InputRequests) -> dict[str, dict[str, Any]]:
    for request in requests.values():
        if not isinstance(request, types.ElicitRequest):
            raise ServerError(f"MCP server {session.name!r} needs {request.method}, not supported.")
    return {key: _json(request.params) for key, request in requests.items()}


def _responses(round: Round) -> types.InputResponses:
    return {key: types.ElicitResult.model_validate(each) for key, each in round.responses.items()}


def _json(model: Any) -> dict[str, Any]:
    return dict(model.model_dump(mode="json", by_alias=True, exclude_none=True))

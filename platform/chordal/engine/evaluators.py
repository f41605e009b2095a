"""How an agent gets its answer: the tool loop, plan then execute, or the user's function."""

import inspect
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from chordal.concurrency import call_user_code, in_thread, user_code
from chordal.core import planning, schemas, transcript
from chordal.core.errors import Code, InvalidInput, TaskFailed
from chordal.core.events import Answered, Called, Proposed, Reopened, Said
from chordal.core.hook import Hook, Suspend, Turn
from chordal.core.model import ModelReply
from chordal.core.plan import Plan
from chordal.engine.approvals import CallRouter
from chordal.engine.code_agents import CodeAgents
from chordal.engine.hooks import UserCode
from chordal.engine.model_request import ModelRequests
from chordal.engine.moves import Answer, Chord, Move, Wait
from chordal.engine.plans import Plans, Results, output_of, results_of
from chordal.engine.stores import Stores

MAX_CORRECTIONS = 2
"""How often a reply that was asked for through `response_format` is sent back."""


class Evaluators:
    def __init__(
        self,
        stores: Stores,
        model_requests: ModelRequests,
        call_router: CallRouter,
        plans: Plans,
        code: UserCode,
        code_agents: CodeAgents,
    ) -> None:
        self._stores = stores
        self._model_requests = model_requests
        self._call_router = call_router
        self._plans = plans
        self._code = code
        self._code_agents = code_agents

    async def evaluate(self, turn: Turn, hooks: Sequence[Hook]) -> Move | Answer:
        match turn.progress.agent.evaluator:
            case "tools":
                return await self._tool_loop(turn, hooks)
            case "plan":
                return await self._plan_then_execute(turn, hooks)
        return await self._function(turn, hooks)

    async def _tool_loop(self, turn: Turn, hooks: Sequence[Hook]) -> Move | Answer:
        reply, output = await self._reply(turn, hooks), turn.progress.agent.output
        if reply.calls:
            # Checked before the calls run, since no turn would be left to use their results.
            keep_to_limits(turn)
            return await self._call_router.chord(turn, reply)
        if not output:
            return Answer(reply.text) if reply.text.strip() else _ask_again(turn)
        try:
            return Answer(schemas.read(output, reply.text))
        except ValueError as error:
            return _correct(turn, "output", str(error))

    async def _plan_then_execute(self, turn: Turn, hooks: Sequence[Hook]) -> Move | Answer:
        progress = turn.progress
        if planning.is_due(progress):
            if plan := _under_way(turn):  # A message has overtaken it.
                _report(turn, results_of(progress, plan), "Not run, since the user wrote again.")
                return Chord()
            offered = await self._stores.catalog.definitions([*progress.offered.values()])
            if planning.CONTEXT_KEY not in progress.context:
                turn.show(planning.CONTEXT_KEY, planning.instruction(offered))
            try:
                plan = planning.read((await self._reply(turn, hooks)).text, offered)
            except ValueError as error:
                return _correct(turn, "plan", str(error))
            keep_to_limits(turn)
            turn.show(planning.CONTEXT_KEY, None)
            turn.add(Proposed(plan))
            if not plan:
                turn.add(Said(planning.report({}, {}, "")))
                return Chord()
        if plan := _under_way(turn):
            results = await self._plans.advance(turn, plan)
            if not isinstance(results, dict):
                return results
            _report(turn, results, "Not run, since a call that it needs failed.")
            return Chord()
        return await self._tool_loop(turn, hooks)

    async def _function(self, turn: Turn, hooks: Sequence[Hook]) -> Move | Answer:
        agent = turn.progress.agent
        if not (plan := _under_way(turn)):
            if not isinstance(answer := await self._run_function(turn, hooks), Answer):
                return answer
            if isinstance(value := answer.output, Plan):
                turn.add(Proposed(plan := value))
        if plan:
            results = await self._plans.advance(turn, plan)
            if not isinstance(results, dict):
                return results
            value = output_of(results)
        try:
            value = to_jsonable_python(value)
            to_json(value)
            return Answer(schemas.conform(agent.output, value) if agent.output else value)
        except ValueError as error:
            raise TaskFailed(
                f"{agent.evaluator} returned invalid output: {error}", code=Code.INVALID_OUTPUT
            ) from None

    async def _run_function(self, turn: Turn, hooks: Sequence[Hook]) -> Move | Answer:
        evaluator = turn.progress.agent.evaluator
        if code := await self._code_agents.replays.code_of(evaluator):
            return await self._code_agents.advance(turn, hooks, code)
        for hook in hooks:
            await user_code(hook.before_evaluation, turn)
        return Answer(await in_thread(_call, await in_thread(self._code.find, evaluator), turn))

    async def _reply(self, turn: Turn, hooks: Sequence[Hook]) -> ModelReply:
        if turn.progress.subtasks:  # They may have used up the budget since it was last checked.
            keep_to_limits(turn)
        if not turn.progress.turns:
            _refuse_a_prompt_past_the_limit(turn)
        reply = await self._model_requests.ask(turn, hooks)
        if isinstance(reply, Wait):
            raise Suspend(reply)
        if reply.finish == "refused" or (reply.finish == "truncated" and not reply.calls):
            said = reply.text[:500]
            code = Code.REPLY_REFUSED if reply.finish == "refused" else Code.REPLY_TRUNCATED
            raise TaskFailed(f"The reply was {reply.finish}: {said!r}", code=code)
        return reply


def keep_to_limits(turn: Turn) -> None:
    if limit := turn.progress.exhausted:
        raise limit.failure()


def _refuse_a_prompt_past_the_limit(turn: Turn) -> None:
    """Fail early if the prompt has more words than the task may use tokens."""
    prompt, most = turn.progress.prompt, turn.progress.task.limits.tokens
    if most and len(prompt) > most and (words := len(prompt.split())) > most:
        raise TaskFailed(
            f"The prompt's {words} words are past the task's limit of {most} tokens.",
            code=Code.TOKEN_LIMIT,
        )


def _ask_again(turn: Turn) -> Chord:
    """Ask once more after an empty reply, which most often follows the results of calls."""
    said = turn.progress.since(Called, Said)
    if said and said[-1].empty:
        raise TaskFailed(
            "The model's reply was empty, twice in a row: no text and no calls.",
            code=Code.INVALID_OUTPUT,
        )
    if limit := turn.progress.exhausted:
        raise limit.failure(" with an empty reply.")
    text = "Your reply was empty. Go on with the task, or give your final answer."
    turn.add(Said(text, empty=True))
    return Chord()


def _correct(turn: Turn, what: str, problem: str) -> Chord:
    """Send the reply back. The first time, the next request keeps its tools, and so the cache.
    After that it has the output's schema instead, since many servers refuse the two together."""
    progress = turn.progress
    said = progress.since(Answered, Said)
    earlier = sum(event.corrects == what for event in said)
    unprompted = what == "output" and transcript.has_tools(progress)
    if earlier - unprompted >= MAX_CORRECTIONS:
        raise TaskFailed(
            f"The model gave an invalid {what} {earlier + 1} times. Last: {problem}",
            code=Code.INVALID_OUTPUT,
        )
    if limit := progress.exhausted:
        raise limit.failure(f" with an invalid {what}: {problem}")
    text = f"That is not a valid {what}: {problem}. Reply with only the JSON object."
    turn.add(Said(text, corrects=what, keeps_tools=unprompted and not earlier))
    return Chord()


def _report(turn: Turn, results: Results, not_run: str) -> None:
    text = planning.report(results, turn.progress.plan_steps, not_run)
    turn.add(Said(text, cut=planning.is_cut(results)))


def _under_way(turn: Turn) -> Plan | None:
    proposed = turn.progress.since(Said, Proposed)
    is_current = proposed and turn.progress.since(Reopened, Proposed)
    return proposed[-1].plan if is_current else None


def _call(function: Any, turn: Turn) -> Any:
    """Call an evaluator, filling its parameters by name from the shared values and `turn`."""
    known = turn.progress.shared | {"prompt": turn.prompt, "turn": turn}
    given: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            given = turn.input | given
        elif name in known:
            given[name] = known[name]
        elif parameter.default is parameter.empty:
            evaluator = turn.progress.agent.evaluator
            raise InvalidInput(f"{evaluator} takes {name!r}, but the task has {', '.join(known)}.")
    return call_user_code(function, **given)

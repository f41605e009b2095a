"""A turn of an agent that is written as code.

The turn gives the code its new results and takes the steps that it asks for next. What is safe to
repeat runs in the turn. When only calls are left, they become the turn's chord.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from pydantic_core import from_json, to_json

from chordal import wrapping
from chordal.concurrency import in_thread, settled, user_code
from chordal.core import conversations, journal, recorded, steps
from chordal.core.capability import Definition
from chordal.core.code_agent import AgentCode
from chordal.core.errors import ChordalError, Code, InvalidInput, TaskFailed, Unavailable, unknown
from chordal.core.events import (
    Awaiting,
    Called,
    JournalEvent,
    Redacted,
    Replied,
    Retried,
    Returned,
    Spent,
    Stepped,
)
from chordal.core.file_support import IMAGE_TOKENS, PAGE_TOKENS
from chordal.core.hook import Hook, Suspend, Turn
from chordal.core.limits import Usage
from chordal.core.messages import ModelRequest
from chordal.core.model import ModelReply, ModelSettings
from chordal.core.policy import Policy
from chordal.core.replay import Step
from chordal.core.signals import Signals, timed_out
from chordal.core.transcript import CONVERSATION_TASKS
from chordal.engine import signals
from chordal.engine.approvals import MAX_CALLS, CallRouter, hold_route, problem_with_call, spec_of
from chordal.engine.model_request import ModelChoice, ModelRequests, refuse_if_capped
from chordal.engine.moves import Answer, Chord, Move, Wait
from chordal.engine.replays import Execution, Replays, log_of
from chordal.engine.spending import is_cost_limited, unpriced
from chordal.engine.stores import Stores
from chordal.engine.streams import ReplyWriter
from chordal.engine.task_start import patiently
from chordal.ledger.records import Route
from chordal.llm import cost, wire
from chordal.llm.protocols import Tokens
from chordal.llm.protocols.responses import MIN_OUTPUT_TOKENS
from chordal.process import exit_if_forked

MAX_RUNNING = 64
"""How many of a task's `once` functions and model requests run side by side."""
CHECKPOINT_SECONDS = 10
"""A turn that has run this long ends, so that a crash repeats little of its work."""
_QUESTION = Definition(name="ask_user", effect="read", idempotent=True)


class _LimitReached(Exception):
    """Carries a failure past the agent's code, which doesn't get to catch it."""

    def __init__(self, failure: ChordalError) -> None:
        self.failure = failure


@dataclass(frozen=True)
class CodeAgents:
    stores: Stores
    policy: Policy
    entries: Mapping[str, ModelSettings]
    replays: Replays
    router: CallRouter
    choice: ModelChoice
    requests: ModelRequests

    async def advance(self, turn: Turn, hooks: Sequence[Hook], code: AgentCode) -> Move | Answer:
        if len(log := log_of(turn.progress)) == 1:
            for hook in hooks:
                await user_code(hook.before_evaluation, turn)
        async with self.replays.caught_up(code, turn.progress, log) as execution:
            move = await _CodeTurn(self, turn, execution).run()
        if isinstance(move, BaseException):  # Raised only here, so that the execution is kept.
            raise move
        return move


class _CodeTurn:
    def __init__(self, agents: CodeAgents, turn: Turn, execution: Execution) -> None:
        self._agents = agents
        self._stores = agents.stores
        self._turn = turn
        self._execution = execution
        self._queued: deque[Step] = deque()
        self._running: dict[asyncio.Task[Stepped], Step] = {}
        self._calls: list[tuple[Step, Called, Route]] = []
        self._signals: Signals | None = None
        self._obstacle: Suspend | Unavailable | None = None
        self._end = time.monotonic() + CHECKPOINT_SECONDS
        # Side by side, each request could spend all that is left of a cost limit.
        self._model_room = asyncio.Semaphore(1 if turn.progress.allowance else MAX_RUNNING)
        # A turn that waited is taken again under its number, and may have refused calls before.
        own = f"{turn.number}."
        self._position = 0
        for event in reversed(execution.log):
            if not f"{event.step}.".startswith(own):
                break
            if isinstance(event, Called):
                self._position = max(self._position, int(event.step.removeprefix(own)) + 1)

    async def run(self) -> Move | Answer | Suspend | Unavailable:
        replay = self._execution.replay
        replay.asked[:] = replay.pending.values()
        try:
            while not replay.task.done():
                asked, replay.asked = replay.asked, []
                events = await self._sort(asked) or self._end_a_wait() or await self._next_results()
                if not events:
                    return self._obstacle or await self._move()
                await self._record(events)
        except Suspend as suspend:
            return suspend
        except _LimitReached as reached:
            raise reached.failure from None
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
        if replay.task.cancelled():
            raise TaskFailed("The agent's code raised CancelledError.")
        return Answer(replay.task.result())

    async def _record(self, events: list[JournalEvent]) -> None:
        for event in events:
            self._turn.add(event)
        await self._execution.feed(events, self._turn.progress)

    async def _sort(self, asked: Sequence[Step]) -> list[JournalEvent]:
        """Queue new steps. Returns the events of waits that begin and calls that are refused."""
        events: list[JournalEvent] = []
        for step in asked:
            if step.future.done() or step.key in self._execution.waits:
                continue
            if isinstance(work := step.work, steps.Pause):
                number = str(self._turn.number)
                events.append(
                    Awaiting(work.signal, work.seconds, step.key, step.label, step=number)
                )
            elif isinstance(work, steps.Invoke | steps.Ask):
                called, routed = await self._route(step.key, work)
                if isinstance(routed, Route):
                    self._calls.append((step, called, routed))
                else:
                    events += [called, Returned(routed, error=True, step=called.step)]
            else:
                self._queued.append(step)
        return events

    async def _route(self, key: str, work: steps.Invoke | steps.Ask) -> tuple[Called, Route | str]:
        turn, catalog = self._turn, await self._stores.catalog.as_delivered()
        step = journal.call_step(turn.number, self._position)
        self._position += 1
        if isinstance(work, steps.Ask):
            question, choices = self._stores.ledger.secrets.redact([work.question, work.choices])
            arguments = {"question": question, "choices": choices}
            spec = spec_of(turn.progress.permissions, _QUESTION, arguments, purpose="plan")
            asks = {"kind": "question", "reason": question, "choices": choices}
            self._stores.catalog.keep(_QUESTION)
            route = hold_route(turn.scope, step, spec, _QUESTION, self._agents.policy, **asks)
            return Called(_QUESTION.name, arguments, key, step=step), route
        if work.inline:
            self._stores.catalog.keep(definition := work.inline.definition)
        elif work.name in catalog.capabilities:
            definition = catalog.capabilities[work.name]
        elif catalog.published:
            problem = unknown("capability", work.name, catalog.capabilities)
            return Called(work.name, work.arguments, key, step=step), problem
        else:
            raise Suspend(patiently(turn.progress))
        arguments = definition.coerced(work.arguments)
        inline = definition.hash if work.inline else None
        fields = {"purpose": "plan", "inline": bool(inline)}
        routed = self._agents.router.route(turn, step, definition, arguments, **fields)
        return Called(work.name, arguments, key, definition=inline, step=step), routed

    def _waits(self) -> list[Awaiting]:
        pending = self._execution.replay.pending
        return [wait for key, wait in self._execution.waits.items() if key in pending]

    def _end_a_wait(self) -> list[JournalEvent]:
        """End the first wait that can end, and return its event.

        Waits end one at a time, since the code may then cancel the others and leave their signals.
        """
        if not (waits := self._waits()):
            return []
        self._signals = self._signals or Signals(self._turn.progress.events)
        arrivals = [(found, wait) for wait in waits if (found := self._signals.arrival(wait))]
        if not arrivals:
            return []
        (_, signal), wait = min(arrivals, key=lambda each: each[0][0])
        ended = Stepped(wait.key, wait.label, step=str(self._turn.number))
        if signal:
            return [ended.replace(value=self._signals.take(signal.name).value, signal=signal.name)]
        if wait.signal:
            return [ended.replace(error=recorded.dump_error(TimeoutError(timed_out(wait))))]
        return [ended]

    async def _next_results(self) -> list[JournalEvent]:
        """Run queued steps until some end. Empty once nothing runs or may start."""
        while True:
            for task, step in self._running.items():
                if step.future.cancelled():
                    task.cancel()
            may_start = not self._obstacle and time.monotonic() < self._end
            while may_start and self._queued and len(self._running) < MAX_RUNNING:
                if not (step := self._queued.popleft()).future.done():
                    self._running[asyncio.create_task(self._take(step))] = step
            if not self._running:
                return []
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            events: list[JournalEvent] = []
            for task in [task for task in self._running if task.done()]:
                del self._running[task]
                try:
                    events += [] if task.cancelled() else [task.result()]
                except (Suspend, Unavailable) as obstacle:
                    self._obstacle = obstacle
            if events:
                return events

    async def _move(self) -> Move:
        """How the turn ends while the code still waits for something."""
        turn, waits = self._turn, self._waits()
        await signals.start_timers(self._stores, turn.scope.id, waits)
        if any(not step.future.done() for step in self._queued):
            return Chord()
        if calls := [each for each in self._calls if not each[0].future.done()][:MAX_CALLS]:
            await self._record([called for _, called, _ in calls])
            return Chord([route for _, _, route in calls])
        if any(event.step == str(turn.number) for event in turn.progress.find(Retried)):
            return Chord()  # Attempts count by turn, so the wait gets a new one.
        return signals.until_signalled(
            turn.scope.id, self._signals or Signals(turn.progress.events)
        )

    async def _take(self, step: Step) -> Stepped:
        """Run a step that is safe to repeat."""
        found: set[str] = set()
        work, redact = step.work, partial(self._stores.ledger.secrets.redact, found=found)
        ended = Stepped(step.key, redact(step.label), step=str(self._turn.number))
        if isinstance(work, steps.Once):
            ended = ended.replace(number=step.number)
        try:
            if isinstance(work, steps.Once):
                dumped = await _run_in_thread(
                    step, work.function, partial(_dumped, step, work.hint)
                )
            elif isinstance(work, steps.ReadConversation):
                dumped = {"value": await self._conversation()}
            else:
                dumped = {"value": from_json(to_json(await self._ask_model(step)))}
        except (Unavailable, _LimitReached):
            raise
        except Exception as error:
            ended = ended.replace(error=redact(recorded.dump_error(error)))
        else:  # Redacted before the code sees it, since a replay would get it redacted.
            ended = ended.replace(value=redact(dumped["value"]), kind=dumped.get("type", ""))
        if found:
            self._turn.add(Redacted(sorted(found), ended.type))
        return ended

    async def _conversation(self) -> list[list[str]]:
        progress = self._turn.progress
        earlier = await self._stores.earlier(progress, "conversation", _HISTORY)
        return conversations.history_for_code(earlier, progress)

    async def _ask_model(self, step: Step) -> Any:
        try:
            async with self._model_room:
                if limit := self._turn.progress.exhausted:
                    raise limit.failure()
                if isinstance(step.work, steps.Consult):
                    return await self._consult(step.work)
                return await self._through_sdk(step, step.work)
        except (TaskFailed, InvalidInput) as error:
            if error.limit is not None or error.code in (Code.BUDGET, Code.NO_PRICE):
                raise _LimitReached(error) from None
            raise

    async def _consult(self, work: steps.Consult) -> dict[str, Any]:
        turn, progress, redact = self._turn, self._turn.progress, self._stores.ledger.secrets.redact
        catalog = await self._stores.catalog.as_delivered()
        offered = {
            (definition := catalog.capability(name)).wire_name: definition
            for name in work.tools
            if progress.permissions.admits(self._agents.policy, name)
        }
        tools = [definition.tool for definition in offered.values()]
        messages = [
            each.of(each.role, redact(each.text)) if each.role in ("system", "user") else each
            for each in work.messages
        ]

        async def ask(model: str) -> ModelReply:
            streams = progress.task.request.stream and not work.output
            request = ModelRequest(
                model, messages, tools, streams, work.output, allowances=progress.allowances
            )
            return await self._send(request, counts=bool(work.tools))

        reply = await self._agents.choice.attempt(turn, work.model or progress.model, ask)
        refuse_if_capped(reply)
        calls = []
        for call in reply.calls:
            problem = problem_with_call(call, reply, offered)
            calls.append({"problem": problem} if problem else {"name": offered[call.name].name})
        return {"parts": reply.message.dump(), "calls": calls, "finish": reply.finish}

    async def _through_sdk(self, step: Step, work: steps.SdkRequest) -> Any:
        progress = self._turn.progress
        body, files = await in_thread(work.prompt)
        pages = sum(file.pages for file in progress.task.request.files) if files else 0
        prompt = cost.Prompt(body, files * IMAGE_TOKENS + pages * PAGE_TOKENS)
        sdk = _SdkModel(step, work, self._agents.entries, prompt)
        if not await sdk.find_price() and is_cost_limited(self._turn):
            raise TaskFailed(unpriced(work.model), code=Code.NO_PRICE)
        stream = progress.task.request.stream
        request = ModelRequest(work.model, (), stream=stream, allowances=progress.allowances)
        refuse_if_capped(await self._send(request, counts=True, sender=sdk))
        if sdk.reply.error:
            raise sdk.reply.error
        return sdk.reply.value

    async def _send(
        self, request: ModelRequest, counts: bool, sender: "_SdkModel | None" = None
    ) -> ModelReply:
        """Send a request on the task's account. One that `counts` is one of its `turns`."""
        turn, ledger, start = self._turn, self._stores.ledger, time.monotonic()
        with ReplyWriter(ledger, turn.scope.id, turn.number) as writer:
            on_text = writer.write if request.stream else None
            reply = await self._agents.requests.complete(turn, request, on_text, sender)
            if isinstance(reply, Wait):
                raise Suspend(reply)
            writer.finish()
        if counts:
            seconds = round(time.monotonic() - start, 3)
            turn.add(Replied(reply.message.parts, reply.usage, request.model, seconds))
        else:
            turn.add(Spent(reply.usage, request.model))
        return reply


_HISTORY = CONVERSATION_TASKS // 4
"""How many earlier tasks `history` has. Nothing compacts them."""


async def _run_in_thread(
    step: Step, function: Callable[[], Any], then: Callable[[Any], Any] = lambda value: value
) -> Any:
    """Run the user's function away from the engine's loop, with its step's context variables."""
    stopped = threading.Event()

    def run() -> Any:
        try:
            # An SDK's request gets no wrapper, which might hold a connection all the while. It
            # stays on the shared loop, since its client's connections work on no other.
            is_once = isinstance(step.work, steps.Once)
            with wrapping.wrapped(is_once), exit_if_forked():
                return then(settled(function(), stopped, may_move=is_once))
        except (SystemExit, KeyboardInterrupt) as error:
            raise RuntimeError(f"{step.label} raised {error!r}") from None

    try:
        return await in_thread(step.context.copy().run, run)
    finally:
        stopped.set()


def _dumped(step: Step, hint: Any, value: Any) -> dict[str, Any]:
    try:
        dumped = recorded.dump_value(value, hint)
        recorded.load_value(dumped, hint)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"The value of {step.label} can't be recorded: {error}") from None
    return dumped


class _SdkModel:
    """Sends an SDK's request in the gateway's place, so that rate limits and accounts apply."""

    reply: steps.SdkReply
    """Set once it has come."""

    def __init__(
        self,
        step: Step,
        work: steps.SdkRequest,
        entries: Mapping[str, ModelSettings],
        prompt: cost.Prompt,
    ) -> None:
        self._prompt = prompt
        self._step = step
        self._work = work
        self._entries = entries
        self._tariff: cost.Tariff | None = None

    async def find_price(self, name: str | None = None) -> bool:
        name = name or self._work.model
        for key, entry in self._entries.items():
            if entry.price and name in (key, entry.model):
                self._tariff = cost.flat(entry.price)
                return True
        listed = _listed(name) if name in _looked_up else await in_thread(_listed, name)
        _looked_up.add(name)
        self._tariff = listed or self._tariff
        return bool(self._tariff)

    def estimate(self, request: ModelRequest) -> tuple[Usage, Usage]:
        prompt, tariff = self._prompt.tokens, self._tariff
        reply = request.max_tokens or self._work.max_tokens or cost.LONG_REPLY
        return cost.uncached(prompt, 1, tariff), cost.uncached(prompt, reply, tariff)

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None] | None = None
    ) -> ModelReply:
        loop = asyncio.get_running_loop()

        def relay(text: str) -> None:
            if on_text:
                loop.call_soon_threadsafe(on_text, text)

        longest = self._work.max_tokens or cost.LONGEST_REPLY
        cap = cost.cap(request.allowances, self._tariff, self._prompt, longest)
        send = partial(self._work.send, relay)
        try:
            sent = cap and max(cap, MIN_OUTPUT_TOKENS)
            reply: steps.SdkReply = await _run_in_thread(self._step, partial(send, sent))
        except Exception as error:
            if not (cap and cap > cost.SHORT_REPLY and _is_bad_request(error)):
                raise
            cap = None  # The model's own maximum is lower, and so it bounds the reply.
            reply = await _run_in_thread(self._step, partial(send, None))
        if reply.model and not reply.model.startswith(self._work.model):  # A fallback answered.
            await self.find_price(reply.model)
        self.reply, used = reply, reply.usage
        counted = Tokens(
            prompt=used.prompt_tokens,
            completion=used.completion_tokens,
            cached=used.cached_tokens,
            written=used.cache_write_tokens,
            reasoning=used.reasoning_tokens,
        )
        usage = cost.usage(
            counted, self._tariff, self._prompt.size, lambda: len(wire.encode(reply.message))
        )
        capped = cap is not None and (reply.truncated or used.completion_tokens >= cap)
        return ModelReply(reply.message, usage=usage, capped=capped)


def _is_bad_request(error: BaseException) -> bool:
    """Say whether a server refused what it was sent. Fallback models raise a group."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_bad_request, error.exceptions))
    return getattr(error, "status_code", None) in (400, 422)


_looked_up: set[str] = set()


@lru_cache(maxsize=1024)
def _listed(name: str) -> cost.Tariff | None:
    """The first look-up is slow. An SDK's name may begin with its provider."""
    return cost.look_up(name.rpartition("/")[2], "").tariff

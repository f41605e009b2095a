"""What goes into a turn's request, and how it is kept within the model's context."""

from collections.abc import Awaitable, Callable, Sequence
from hashlib import sha256
from typing import NamedTuple

from chordal.core import compaction, schemas, transcript
from chordal.core.capability import FINDER, PAGER
from chordal.core.errors import ContextOverflow, InvalidInput, TaskFailed, Unavailable
from chordal.core.events import (
    Carried,
    Compacted,
    Finished,
    Offered,
    Replied,
    Retried,
    Said,
    Spent,
    Unanswered,
)
from chordal.core.file_support import FileSupport
from chordal.core.hook import Turn
from chordal.core.limits import Allowance
from chordal.core.messages import ModelRequest, Reasoning, readable
from chordal.core.model import ModelReply, Models, ModelSettings
from chordal.core.policy import Policy
from chordal.core.task_state import TaskState
from chordal.core.transcript import CONVERSATION_TASKS, Transcript
from chordal.engine import file_parts
from chordal.engine.moves import Wait
from chordal.engine.stores import Stores
from chordal.engine.task_start import offer_requested, patiently

_INSTRUCTIONS = "capability instructions"
MAX_OVERFLOWS = 20
"""Each leaves 60% of the request, so this is enough for any history that can be compacted."""

Complete = Callable[[Turn, ModelRequest], Awaitable[ModelReply | Wait]]


class Prepared(NamedTuple):
    """A request, and what the reply's event must say for `request_of`."""

    request: ModelRequest
    budget: int | None
    defers: bool


class Context:
    def __init__(self, stores: Stores, policy: Policy, models: Models, complete: Complete) -> None:
        self._stores = stores
        self._policy = policy
        self._models = models
        self._complete = complete

    async def request(self, turn: Turn, model: str) -> Prepared | Wait:
        """The turn's request, once it fits the context."""
        progress, settings = turn.progress, self._settings(model)
        if progress.context:  # What this turn has added is not yet screened by the ledger.
            progress.context = self._stores.ledger.secrets.redact(progress.context)
        try:
            earlier = await self._stores.earlier(progress, "conversation", CONVERSATION_TASKS)
        except Unavailable:  # The archive, for the conversation. It is worth any wait.
            return patiently(progress)
        budget = _budget(progress, earlier, model, settings)
        support = file_parts.support_of(progress, model, settings, budget)
        if files := progress.task.request.files:
            support.require_images(files, model)
        history = Transcript(earlier, support)
        await offer_requested(self._stores, self._policy, turn)
        await self._offer_pager(turn, earlier, support)
        await self._carry_over(turn, history.known)
        await self._show_instructions(turn)
        history.add(progress, settings.defer_tools)
        request = await _compose(self._stores, history, progress, model)
        too_long = budget and compaction.size([request.messages, request.tools]) > budget
        if budget and too_long and (wait := await self._compact(turn, history, model, budget)):
            return wait
        return Prepared(request, budget or None, history.defers)

    def _settings(self, model: str) -> ModelSettings:
        settings = self._models.settings(model)
        if self._models.server(model) == "local":  # The local model is too small for these.
            return settings.replace(defer_tools=False, summaries=False, files=())
        return settings

    async def _show_instructions(self, turn: Turn) -> None:
        """Show the `instructions` of the capabilities that the model may call, and no others."""
        definitions = await self._stores.catalog.definitions([*turn.progress.callable.values()])
        texts = dict.fromkeys(each.instructions for each in definitions if each.instructions)
        if texts or _INSTRUCTIONS in turn.progress.context:
            text = self._stores.ledger.secrets.redact("\n\n".join(texts))
            turn.show(_INSTRUCTIONS, text or None)

    async def _offer_pager(
        self, turn: Turn, earlier: Sequence[TaskState], support: FileSupport
    ) -> None:
        progress = turn.progress
        is_needed = PAGER not in progress.offered and (
            any(map(transcript.is_paged, progress.results.values()))
            or (progress.agent.evaluator == "plan" and any(e.cut for e in progress.find(Said)))
            or any(transcript.has_paged_files(each, support) for each in (*earlier, progress))
        )
        if is_needed and (pager := (await self._stores.catalog.current()).capabilities.get(PAGER)):
            turn.add(Offered({PAGER: pager.hash}))

    async def _carry_over(self, turn: Turn, known: dict[str, str]) -> None:
        """Of the capabilities that the conversation knows, keep those that this task could find
        for itself. Any other is out of its reach, and leaves the list of tools."""
        progress = turn.progress
        if progress.turns or progress.carried or not (progress.offered and known):
            return
        catalog, permissions = (
            (await self._stores.catalog.current()).capabilities,
            progress.permissions,
        )

        def is_findable(name: str) -> bool:
            searched = FINDER in progress.offered and catalog[name].searchable
            return (searched or name == PAGER) and permissions.admits(self._policy, name)

        names = (name for name in known if name in catalog and name not in progress.offered)
        if carried := {name: catalog[name].hash for name in names if is_findable(name)}:
            turn.add(Carried(carried))

    async def _compact(
        self, turn: Turn, history: Transcript, model: str, budget: int
    ) -> Wait | None:
        """Record a compaction, and end the turn so that it is stored. None if nothing can go."""
        settings, had_notes = self._settings(model), history.has_notes
        history.renew(turn.progress, settings.defer_tools)
        await self._stores.catalog.definitions(history.hashes)
        head = [history.system(), history.tools(self._stores.catalog.known)]
        room, previous = budget - compaction.size(head), history.compaction
        messages, prompts = history.messages, history.prompts
        planned = None
        if settings.summaries:
            dropping = compaction.plan(messages, prompts, previous, room, summarising=True)
            summary = await self._summary(turn, history, dropping.start, model, budget, room)
            if isinstance(summary, Wait):
                return summary
            planned = dropping.replace(summary=summary) if summary else None
        planned = planned or compaction.plan(messages, prompts, previous, room, summarising=False)
        before, after = ([*compaction.kept(each, messages)] for each in (previous, planned))
        if not had_notes and before == after:
            return None
        turn.add(planned.replace(history=history.history))
        return Wait()

    async def _summary(
        self, turn: Turn, history: Transcript, start: int, model: str, budget: int, room: int
    ) -> str | Wait:
        """A summary of the messages before `start`, or no text if they must be cut instead."""
        length = compaction.summary_room(room)
        compacted = turn.progress.since(Replied, Compacted)
        overflows = turn.progress.retries(str(turn.number), "overflow")
        is_repeat = len(compacted) > overflows  # This budget has had its summary.
        if start == history.compaction.start or length < compaction.KEPT_CHARS or is_repeat:
            return ""
        messages = compaction.summary_request(
            history.messages, history.compaction, start, budget, length
        )
        if not messages:
            return ""
        # The turn itself needs some of what is left.
        halves = [Allowance(each.left / 2, 0, each.unit) for each in turn.progress.allowances]
        try:
            reply = await self._complete(turn, ModelRequest(model, messages, allowances=halves))
        except TaskFailed:  # It is too dear, or the server won't write it.
            return ""
        if isinstance(reply, Wait):
            return reply
        turn.add(Spent(reply.usage, model))
        text = reply.text.strip() if reply.finish == "complete" else ""
        return compaction.clipped(text, length)


def refuse_if_truncated(turn: Turn, request: ModelRequest, reply: ModelReply) -> None:
    """Raise `ContextOverflow` if the model saw only a part of the request. It is paid for."""
    if compaction.was_truncated(request, reply.usage):
        turn.add(Spent(reply.usage, request.model))
        error = ContextOverflow(
            f"Model {request.model!r} read only {reply.usage.prompt_tokens} tokens of a longer "
            "prompt. Raise its server's context length (for Ollama, OLLAMA_CONTEXT_LENGTH)."
        )
        error.window = reply.usage.prompt_tokens
        raise error


def overflowed(
    turn: Turn, request: ModelRequest, budget: int | None, error: ContextOverflow
) -> Wait:
    """Take the turn again with a smaller budget, unless what is left can't be compacted."""
    sent = compaction.size([request.messages, request.tools])
    tries = turn.progress.retries(str(turn.number), "overflow")
    if tries >= MAX_OVERFLOWS or (tries and budget and sent > budget):
        raise error
    smaller = sent * 6 // 10
    if error.window:
        smaller = min(smaller, compaction.budget_for(error.window))
    turn.add(Retried("overflow", str(error), budget=smaller, model=request.model))
    return Wait()


async def request_of(stores: Stores, progress: TaskState, turn: int) -> ModelRequest:
    """What the model was sent for its reply number `turn`, or in a last turn that got none."""
    sent = _requests(progress)
    if not 1 <= turn <= len(sent):
        raise InvalidInput(f"Task {progress.task.id} has {len(sent)} turns, so no turn {turn}.")
    position, reply = sent[turn - 1]
    before = TaskState.of(progress.events[:position])
    if not before.agent.uses_model:
        raise InvalidInput(f"Agent {before.agent.name} is code, whose requests are not kept.")
    earlier = await stores.earlier(before, "conversation", CONVERSATION_TASKS)
    support = file_parts.support_of(before, reply.model, ModelSettings(), reply.budget)
    history = Transcript(earlier, support)
    history.add(before, reply.defers)
    authors = {
        part.model
        for task in (*earlier, progress)
        for event in task.find(Replied)
        if event.model == reply.model
        for part in event.parts
        if isinstance(part, Reasoning) and part.model
    }
    return readable(await _compose(stores, history, before, reply.model), authors)


def _requests(progress: TaskState) -> list[tuple[int, Replied | Unanswered]]:
    """Each turn's request, with its position in the journal."""
    answered: list[tuple[int, Replied | Unanswered]] = []
    failed: list[tuple[int, Replied | Unanswered]] = []
    for position, event in enumerate(progress.events):
        if isinstance(event, Replied):
            answered.append((position, event))
            failed = []
        elif isinstance(event, Retried | Finished) and event.unanswered:
            failed = [(position, event.unanswered)]
    return answered + failed


async def _compose(
    stores: Stores, history: Transcript, progress: TaskState, model: str
) -> ModelRequest:
    await stores.catalog.definitions(history.hashes)
    shape, definitions = transcript.demanded(progress), stores.catalog.known
    request, cache_key = progress.task.request, None
    if request.conversation:  # A digest, since the provider has no need of the names.
        cache_key = sha256(repr((request.tenant, request.conversation)).encode()).hexdigest()[:32]
    return ModelRequest(
        model,
        history.system() + history.body(definitions),
        [] if shape else history.tools(definitions),
        request.stream,
        output=schemas.schema_for(shape) if shape else None,
        cache_key=cache_key,
        allowances=progress.allowances,
        has_files=history.has_files,
    )


def _budget(
    progress: TaskState, earlier: Sequence[TaskState], model: str, settings: ModelSettings
) -> int | None:
    """The bytes that a request may have: from the last overflow, else from the context window,
    else as the conversation has found out."""
    for event in reversed(progress.find(Retried)):
        if event.cause == "overflow" and event.model in (None, model):
            return event.budget
    if settings.context:
        return compaction.budget_for(settings.context)
    for task in reversed(earlier):
        for reply in reversed(task.find(Replied)):
            if reply.model == model:
                return reply.budget
    return None

"""OpenAI's chat completions, where a model is an agent.

OpenAI's clients send a request again when it fails or takes long, with no id. So Redis keeps a note
of each request's task, by a digest of the request, and a repeat joins that task.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from uuid import uuid4

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from chordal.core.agent import Agent
from chordal.core.errors import Code, Conflict, NotFound, unknown
from chordal.core.events import Called
from chordal.core.hold import Hold
from chordal.core.limits import Usage
from chordal.core.task import Request as TaskRequest
from chordal.core.task import State
from chordal.core.task_state import TaskState
from chordal.interfaces.chat import messages
from chordal.interfaces.chat.messages import Json, Message, digest
from chordal.interfaces.chat.openai_request import Completion
from chordal.interfaces.chat.reply import (
    BROKEN,
    End,
    Interrupt,
    Reply,
    Seen,
    Writer,
    as_text,
    message_id,
    text_is_final,
)
from chordal.interfaces.chat.responses import Ending, Endpoint, ReplyResponse
from chordal.interfaces.http.access import Access
from chordal.interfaces.http.middleware import openai_error

RETRY_SECONDS = 900
"""An SDK's retry joins a task that ended this recently. The SDK waits 600 s for an answer."""
NOTE_SECONDS = 86400
UNANSWERED_SECONDS = 30 * 86400
RESTARTED = (
    "The reply began again, so the text so far is wrong. The task goes on: "
    "send the same request again for its answer."
)
_FAILURES: dict[str | None, tuple[int, str | None]] = {
    Code.CONTEXT_OVERFLOW: (400, "context_length_exceeded"),
    Code.BUDGET: (429, "insufficient_quota"),
    Code.MODEL_UNAVAILABLE: (503, None),
    Code.UNAVAILABLE: (503, None),
    **dict.fromkeys((Code.INVALID_INPUT, Code.UNREADABLE_FILE), (400, None)),
    **dict.fromkeys((Code.GUARD_REFUSED, Code.REPLY_REFUSED), (400, None)),
    **dict.fromkeys((Code.DENIED, Code.CANCELLED), (403, None)),
}
"""The status for a task's code, and OpenAI's own code if it has one."""


async def _agent(caller: Access, name: str) -> Agent:
    if name not in (agents := await caller.agents()):
        problem = f"A model is an agent. {unknown('agent', name[:100], agents)}"
        raise NotFound(problem, code="model_not_found")
    return agents[name]


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "chordal"}


async def list_models(caller: Access, _: Request) -> Response:
    return JSONResponse({"object": "list", "data": [*map(_model, await caller.agents())]})


async def get_model(caller: Access, request: Request) -> Response:
    agent = await _agent(caller, request.path_params["name"])
    return JSONResponse(_model(agent.name))


async def complete(caller: Access, request: Request) -> Response:
    asked = messages.parse(Completion, await request.body())
    asked.check(agent := await _agent(caller, asked.model))
    given = asked.neutral()
    is_live = bool(asked.stream) and text_is_final(agent)
    is_live = is_live and not (await caller.client.catalog()).has_hooks
    fields: Json = {"user": asked.user, "metadata": asked.metadata, "stream": is_live}
    task = messages.request_of(caller, agent.name, given, **fields)
    notes = _Notes(caller, asked, given, request.headers.get("idempotency-key"))
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    position = await notes.start(task, is_retry)
    writer = _Writer(asked, position, is_live, asks=not agent.output)
    reply = Reply(caller, position.task_id, writer, Seen())

    async def end(ending: Ending) -> Response | None:
        if isinstance(ending, Interrupt):
            await notes.asked(ending.holds[0], _Position(position.task_id, reply.messages))
        return writer.end(ending)

    async def after(sent: Ending) -> None:
        await notes.ended(position, is_answered=bool(sent) and not writer.is_broken)

    return ReplyResponse(reply, end, after, stream=bool(asked.stream))


ROUTES = [
    Route("/v1/chat/completions", Endpoint(complete), methods=["POST"]),
    Route("/v1/models", Endpoint(list_models), methods=["GET"]),
    Route("/v1/models/{name:path}", Endpoint(get_model), methods=["GET"]),
]


@dataclass(frozen=True)
class _Position:
    """Where a completion begins."""

    task_id: str
    skipped: int = 0
    """How many of the reply's messages came before a question, and so have been sent."""

    @classmethod
    def of(cls, noted: str) -> "_Position":
        task_id, skipped = noted.split()
        return cls(task_id, int(skipped))

    def __str__(self) -> str:
        return f"{self.task_id} {self.skipped}"


class _Notes:
    """A request's note has its last `task`, one that is `unanswered`, and a question `asked`."""

    def __init__(
        self, caller: Access, asked: Completion, given: Sequence[Message], key: str | None
    ) -> None:
        self._caller, self._given = caller, given
        self._notes = caller.client.mailbox("completions")
        self._head = asked.model, asked.user, asked.metadata
        self._key = self._key_of(given)
        self._own_key = key and digest(caller, asked.user, key)
        """From the caller's Idempotency-Key."""
        self._was_unanswered = False

    def _key_of(self, given: Sequence[Message]) -> str:
        return digest(self._caller, self._head, given)

    async def start(self, request: TaskRequest, is_retry: bool) -> _Position:
        key = self._own_key or self._key
        note = await self._notes.recall(key)
        self._was_unanswered = bool(note.get("unanswered"))
        noted = note.get("unanswered") or ((is_retry or self._own_key) and note.get("task"))
        if noted and await self._joins(position := _Position.of(noted), request):
            return position
        if question := await self._question():
            hold_id, position = question
            await self._write(key, "task", position)
            with suppress(Conflict):  # It closed just now.
                await self._caller.decide(hold_id, "answered", {"value": request.text})
                return position
        # The note comes first, so that no task exists that a repeat can't find.
        position = _Position(self._own_key or str(uuid4()))
        await self._write(key, "task", position)
        await self._caller.client.submit_request(
            request, position.task_id, is_new=not self._own_key
        )
        return position

    async def _joins(self, position: _Position, request: TaskRequest) -> bool:
        try:
            task = await self._caller.task(position.task_id)
        except NotFound:  # The first attempt didn't get as far as that, or its task was erased.
            await self._caller.client.submit_request(request, position.task_id)
            with suppress(NotFound):
                return bool(await self._caller.task(position.task_id))
            return False
        if self._own_key or not task.outcome or time.time() - task.events[-1].at < RETRY_SECONDS:
            return True
        return self._was_unanswered and await self._has_acted(task)

    async def _has_acted(self, task: TaskState) -> bool:
        known = (await self._caller.client.catalog()).capabilities
        called = (known.get(each.capability) for each in task.find(Called))
        return bool(task.subtasks) or any(not each or each.has_effects for each in called)

    async def _question(self) -> tuple[str, _Position] | None:
        """The open hold that the last message answers, if the reply before it was a question."""
        prompts = [at for at, each in enumerate(self._given) if each.role == "user"]
        if len(prompts) < 2:
            return None
        note = await self._notes.recall(self._key_of(self._given[: prompts[-2] + 1]))
        if "asked" in note:
            hold_id, _, position = note["asked"].partition(" ")
            with suppress(NotFound):
                hold, decision = await self._caller.hold(hold_id)
                if not decision and hold.reason.strip() in self._given[prompts[-1] - 1].text:
                    return hold_id, _Position.of(position)
        return None

    async def asked(self, hold: Hold, position: _Position) -> None:
        await self._write(self._key, "asked", f"{hold.id} {position}", UNANSWERED_SECONDS)

    async def ended(self, position: _Position, is_answered: bool) -> None:
        key = self._own_key or self._key
        if not is_answered:
            await self._write(key, "unanswered", position, UNANSWERED_SECONDS)
        elif self._was_unanswered:
            await self._write(key, "unanswered", "", UNANSWERED_SECONDS)

    async def _write(
        self, key: str, field: str, value: object, seconds: int = NOTE_SECONDS
    ) -> None:
        await self._notes.remember(key, field, str(value), seconds, replace=True)


class _Writer(Writer):
    """Writes completions. They can't retract text, so only text that should stand is streamed."""

    def __init__(self, asked: Completion, position: _Position, is_live: bool, asks: bool) -> None:
        super().__init__()
        self._stream, self._is_live, self._asks = asked.stream, is_live, asks
        self._with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
        self._head = {"id": position.task_id, "created": int(time.time()), "model": asked.model}
        self._task_id = position.task_id
        self._skipped = {message_id(position.task_id, number) for number in range(position.skipped)}
        self._has_text = False
        self.is_broken = False
        """Whether text that was sent has turned out wrong. Only an error follows that."""
        self._chunk({"role": "assistant", "content": ""})

    def _chunk(self, delta: Json | None, finish: str | None = None, **more: object) -> None:
        if self._stream and not self.is_broken:
            choices = [] if delta is None else [_choice("delta", delta, finish)]
            self.send(self._head | {"object": "chat.completion.chunk", "choices": choices} | more)

    def text_start(self, id: str) -> None:
        if self._has_text:
            self.text(id, "\n\n")

    def text(self, id: str, piece: str) -> None:
        if self._is_live and id not in self._skipped:
            self._has_text = True
            self._chunk({"content": piece})

    def retract(self, id: str) -> None:
        self.is_broken = self._has_text

    def waiting(self, hold: Hold) -> None:
        self.comment(f"waiting for a person to decide hold {hold.id}")

    def can_ask(self, hold: Hold) -> bool:
        return self._asks and hold.kind == "question"

    def end(self, ending: Ending) -> Response | None:
        match ending:
            case None:
                return self._fail(503, BROKEN, Code.UNAVAILABLE, may_retry=True)
            case Interrupt(holds):  # The completion that ends the task has all of its usage.
                choices = "\n".join(f"- {each}" for each in holds[0].choices)
                question = messages.joined(holds[0].reason, choices)
                self.text_start("")
                self.text("", question)
                return self._answer(question, Usage(), [])
            case End(state=State.SUCCEEDED):
                return self._answer(as_text(ending.output), ending.usage, ending.files)
        status, code = _FAILURES.get(ending.code, (500, None))
        if ending.made_calls and status >= 429:  # Not all clients heed `x-should-retry`.
            status = 424
        return self._fail(status, ending.error or "", code or ending.code)

    def _answer(self, text: str, usage: Usage, files: list[Json]) -> Response | None:
        if self.is_broken:
            return self._fail(503, RESTARTED, "reply_restarted")
        more: Json = {"files": files} if files else {}
        if not self._stream:
            message = {"role": "assistant", "content": text, "refusal": None}
            body = {"object": "chat.completion", "choices": [_choice("message", message, "stop")]}
            return self._whole(200, self._head | body | {"usage": _usage(usage)} | more)
        if not self._is_live:
            self._chunk({"content": text})
        self._chunk({}, "stop", **more)
        if self._with_usage:
            self._chunk(None, usage=_usage(usage))
        self.send("[DONE]")
        return None

    def _fail(
        self, status: int, message: str, code: str | None, may_retry: bool = False
    ) -> Response | None:
        error = openai_error(status, message, code)
        if not self._stream:
            return self._whole(status, error, **{"x-should-retry": str(may_retry).lower()})
        self.send(error)
        return None

    def _whole(self, status: int, body: Json, **headers: str) -> Response:
        headers["x-request-id"] = self._task_id
        return Response(to_json(body), status, headers, "application/json")


def _choice(key: str, message: Json, finish: str | None) -> Json:
    return {"index": 0, key: message, "logprobs": None, "finish_reason": finish}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }

"""A task's events as the reply in a chat: text, calls, and holds that the caller can decide.

It always reads the journal from its start, and leaves out what the front end has already. So a
first request, a reconnection and a request that goes on after a hold are all the same to it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from chordal.core import journal
from chordal.core.agent import AUTO, Agent, parts
from chordal.core.call import Arguments
from chordal.core.errors import Unavailable
from chordal.core.events import (
    Awaiting,
    Called,
    Finished,
    Held,
    Replied,
    Returned,
    Spawned,
    Streamed,
    Waiting,
)
from chordal.core.hold import Hold
from chordal.core.journal import Event
from chordal.core.limits import Usage
from chordal.core.task import State
from chordal.core.task_state import TaskState
from chordal.interfaces.chat.messages import Json
from chordal.interfaces.http.access import Access
from chordal.interfaces.http.streams import Streams

Flush = Callable[[], Awaitable[None]]
KEEP_ALIVE_SECONDS = 15
SUBTASK_SECONDS = 5
"""How long a subtask's result waits for that subtask's last events."""
BROKEN = "The server can't follow the task now. The task goes on: send the same request again."
DENIED = "The call was denied."
UNFINISHED = "The task ended before this call did."


class Writer:
    """Puts a reply into one protocol's words. What a protocol can't show is left out."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def send(self, data: Json | str) -> None:
        encoded = data.encode() if isinstance(data, str) else to_json(data, inf_nan_mode="null")
        self._chunks.append(b"data: " + encoded + b"\n\n")

    def comment(self, text: str) -> None:
        self._chunks.append(f": {text}\n\n".encode())

    def take(self) -> bytes:
        """The server-sent events that have been written since the last time."""
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)

    def text_start(self, id: str) -> None:
        """The message's text begins, or goes on from what the front end has."""

    def text(self, id: str, piece: str) -> None: ...

    def text_end(self, id: str) -> None: ...

    def retract(self, id: str) -> None:
        """The message's text was wrong, as that of a request to the model that broke off."""

    def call(self, id: str, name: str, arguments: Arguments, message_id: str) -> None: ...

    def result(self, id: str, content: str, error: bool) -> None: ...

    def waiting(self, hold: Hold) -> None:
        """The task waits for somebody other than the caller, and the stream stays open."""

    def can_ask(self, hold: Hold) -> bool:
        """Whether the protocol has a way to put this hold to the caller."""
        return True


@dataclass
class Seen:
    """What the front end has of the reply, by id."""

    texts: dict[str, str] = field(default_factory=dict)
    calls: set[str] = field(default_factory=set)
    results: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Interrupt:
    """The task can go no further until the caller decides."""

    holds: Sequence[Hold]


@dataclass(frozen=True)
class End:
    """The task's outcome, as the caller may see it."""

    state: State
    output: Any
    error: str | None
    code: str | None
    usage: Usage
    files: list[Json]
    made_calls: bool


def call_id(hold: Hold) -> str | None:
    """The call that the hold is for, unless it holds a whole task or plan."""
    return journal.step_id(hold.task_id, hold.step) if journal.is_call(hold.step) else None


def as_text(output: Any) -> str:
    if output is None or isinstance(output, str):
        return output or ""
    return to_json(output, inf_nan_mode="null").decode()


def writes_prose(agent: Agent) -> bool:
    """Whether its model's text is for a person to read as it comes."""
    return agent.evaluator == "tools" and not agent.output


def text_is_final(agent: Agent) -> bool:
    """Whether its model's text is also the answer: no check, hook or other agent follows it."""
    hooks = {parts(each)[0] for each in agent.hooks} - {"scope_guard", "safety_guard"}
    return writes_prose(agent) and not (hooks or agent.next or agent.name == AUTO)


class _Text:
    """One message's text. It is sent once, however often the model's reply begins again."""

    def __init__(self, id: str, writer: Writer, shown: str) -> None:
        self.id, self._writer, self._shown = id, writer, shown
        self.value = ""
        self._is_open = False

    def set(self, value: str) -> None:
        """Write what is new in the text so far."""
        self.value = value
        if self._shown.startswith(value):
            return
        if not value.startswith(self._shown):
            self._retract()
        if not self._is_open:
            self._is_open = True
            self._writer.text_start(self.id)
        self._writer.text(self.id, value[len(self._shown) :])
        self._shown = value

    def close(self, value: str) -> None:
        """Write the rest of the whole text, and end it."""
        if not value.startswith(self._shown):
            self._retract()
        self.set(value)
        self.pause()

    def pause(self) -> None:
        if self._is_open:
            self._is_open = False
            self._writer.text_end(self.id)

    def _retract(self) -> None:
        self.pause()
        self._writer.retract(self.id)
        self._shown = ""


class Reply:
    def __init__(self, caller: Access, task_id: str, writer: Writer, seen: Seen) -> None:
        self._caller, self._view = caller, caller.view
        self.task_id, self.writer, self._seen = task_id, writer, seen
        self._tasks: dict[str, TaskState] = {}
        """The task and its subtasks, as far as their events have been read."""
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._events: asyncio.Queue[tuple[str, Event | None]] = asyncio.Queue()
        self._announced: set[str] = set()
        self._replied_turn = 0
        self._preface = ""
        """The text of the last reply, if that came with calls."""
        self._messages: dict[str, str] = {}
        """The ids of those that have calls, by turn."""
        self._text = self._next_text()

    async def follow(self, streams: Streams, flush: Flush) -> End | Interrupt:
        """Write the reply until the task ends or needs the caller. Raises `Unavailable` if the
        server stops or loses Redis first."""
        self._read(streams, self.task_id)
        self._keep_alive(is_due=False)
        try:
            while True:
                if self._events.empty():
                    if interrupt := await self._interrupt():
                        return interrupt
                    await flush()
                task_id, event = await self._events.get()
                if event:
                    self._apply(task_id, event)
                    if event.type == Finished.type and task_id == self.task_id:
                        return self._end()
                elif task_id == self.task_id:
                    raise Unavailable(BROKEN)
        finally:
            self._timer.cancel()
            self._text.pause()
            for reader in self._readers.values():
                reader.cancel()

    def _keep_alive(self, is_due: bool = True) -> None:
        if is_due:
            self.writer.comment("waiting")
            self._events.put_nowait(("", None))  # Wakes `follow`, which sends the comment.
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._keep_alive)

    def _read(self, streams: Streams, task_id: str) -> None:
        self._readers[task_id] = asyncio.create_task(self._queue_events(streams, task_id))

    async def _queue_events(self, streams: Streams, task_id: str) -> None:
        """Subtasks are read too, since their holds are not in their parent's journal."""
        subtasks: dict[str, str] = {}
        try:
            async for event in streams.follow(self._caller.client.events(task_id)):
                if event.type == Returned.type and event.step in subtasks:
                    reader = self._readers[subtasks[event.step]]
                    await asyncio.wait([reader], timeout=SUBTASK_SECONDS)
                self._events.put_nowait((task_id, event))
                if event.type == Spawned.type and not event.data.get("inherited"):
                    subtasks[event.step] = event.data["task_id"]
                    self._read(streams, event.data["task_id"])
        finally:
            self._events.put_nowait((task_id, None))

    def _apply(self, task_id: str, event: Event) -> None:
        is_root = task_id == self.task_id
        if event.type == Streamed.type:
            # The journal is read apart from the pieces, and may be ahead of them.
            if is_root and int(event.step) > self._replied_turn:
                so_far = "" if event.data.get("start") else self._text.value
                self._text.set(so_far + event.data["text"])
            return
        if task_id in self._tasks:
            self._tasks[task_id].extend([event])
        else:
            self._tasks[task_id] = TaskState.of([event])
        if event.type not in (Replied.type, Called.type, Held.type, Returned.type):
            return
        task, id = self._tasks[task_id], journal.step_id(task_id, event.step)
        data = self._view.event(event, task).data
        if event.type == Returned.type:
            content = DENIED if event.step in task.denied else data["content"]
            self._result(id, content, bool(data.get("error")))
        elif event.type == Replied.type and is_root:
            self._replied_turn, message = int(event.step), data["message"]
            self._preface = (message.get("tool_calls") and message["content"]) or ""
        elif event.type == Called.type and is_root:
            message_id = self._message_of(event.step.partition(".")[0])
            self._call(id, data["capability"], data["arguments"], message_id)
        elif event.type == Held.type and journal.is_call(event.step):
            # Of a subtask's calls, only those that are held are shown.
            hold = Hold.load(data["hold"])
            self._call(id, hold.capability or hold.kind, hold.arguments, id)

    def _message_of(self, turn: str) -> str:
        """The id of the message with this turn's calls. The first of them completes its text."""
        if turn not in self._messages:
            self._text.close(self._preface)
            self._messages[turn], self._preface = self._text.id, ""
            self._text = self._next_text()
        return self._messages[turn]

    @property
    def messages(self) -> int:
        """How many messages are complete."""
        return len(self._messages)

    def _next_text(self) -> _Text:
        id = message_id(self.task_id, self.messages)
        return _Text(id, self.writer, self._seen.texts.get(id, ""))

    def _call(self, id: str, name: str, arguments: Arguments, message_id: str) -> None:
        if id not in self._seen.calls:
            self._seen.calls.add(id)
            self.writer.call(id, name, arguments, message_id)

    def _result(self, id: str, content: str, error: bool) -> None:
        if id in self._seen.calls and id not in self._seen.results:
            self._seen.results.add(id)
            self.writer.result(id, content, error)

    def _end(self) -> End:
        task = self._tasks[self.task_id]
        outcome = task.outcome
        assert outcome
        for id in sorted(self._seen.calls - self._seen.results):
            self._result(id, UNFINISHED, True)
        output = self._view.output(task)
        self._text.close(as_text(output))
        files = [each.listed() for each in outcome.files]
        error, made_calls = self._view.error(task), bool(task.find(Called))
        return End(outcome.state, output, error, outcome.code, outcome.usage, files, made_calls)

    async def _interrupt(self) -> Interrupt | None:
        """Announces holds that are for others. The caller's own end the stream, but only once
        nothing else is running, so that it is asked about all of a turn's calls together."""
        known = {hold.id for task in self._tasks.values() for hold in task.open_holds}
        if known <= self._announced:
            return None
        holds = await self._caller.client.holds(task_id=self.task_id, limit=10_000)
        if known != {hold.id for hold in holds}:  # More events are on their way.
            return None
        own = [h for h in holds if self._caller.may_approve(h) and self.writer.can_ask(h)]
        for hold in holds:
            if hold not in own and hold.id not in self._announced:
                self._announced.add(hold.id)
                self.writer.waiting(self._view.hold(hold))
        if own and self._is_blocked(self.task_id):
            return Interrupt([*map(self._view.hold, own)])
        return None

    def _is_blocked(self, task_id: str) -> bool:
        """Whether all that the task has under way waits for a person, a signal or a time."""
        if not (task := self._tasks.get(task_id)):
            return False
        waits = {hold.step for hold in task.open_holds}
        waits.update(each.step for each in task.events if isinstance(each, Awaiting | Waiting))
        steps = {each.step for each in task.find(Called)} - task.results.keys()
        if not steps:
            return bool(task.open_holds)
        return all(step in waits or self._is_blocked(task.subtasks.get(step, "")) for step in steps)


def message_id(task_id: str, number: int) -> str:
    return f"{task_id}/{number}"

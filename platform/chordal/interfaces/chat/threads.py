"""A front end's thread of messages, as a conversation of tasks.

The front end sends all its messages each time. Redis keeps a note of the thread's last task and of
the user messages that led to it, which tells a repeated request from a new or an edited message.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from uuid import uuid4

from chordal.core.agent import Agent
from chordal.core.errors import Code, Conflict, NotFound
from chordal.core.hold import Verdict
from chordal.core.inheritance import turns_acted_on
from chordal.core.limits import Limits
from chordal.core.task import State
from chordal.core.task_state import TaskState
from chordal.core.transcript import was_taken_up
from chordal.interfaces.chat.messages import Json, Message, digest, last_prompt, request_of
from chordal.interfaces.chat.reply import writes_prose
from chordal.interfaces.http.access import Access

KEEP_SECONDS = 30 * 86400
"""A thread that is idle for longer starts again from the messages that its front end sends."""


@dataclass(frozen=True)
class Resolution:
    """The user's decision on a hold."""

    hold_id: str
    verdict: Verdict
    details: Json = field(default_factory=dict)


class Thread:
    def __init__(self, caller: Access, agent: str, id: str) -> None:
        self._caller, self._agent, self._id = caller, agent, id
        self._notes = caller.client.mailbox("threads")
        self._key = digest(caller, agent, id)

    async def task_for(
        self, messages: Sequence[Message], resolutions: Sequence[Resolution], regenerate: bool
    ) -> str:
        """The id of the task that answers the last user message. It is submitted if it is new."""
        last_prompt(messages)
        await self._caller.check_agent(self._agent)
        agent = (await self._caller.client.catalog()).agent(self._agent)
        prompts = [each for each in messages if each.role == "user"]
        asked = digest(self._caller, prompts)
        last_asked, _, last_id = (
            (await self._notes.recall(self._key)).get("last", "").partition(" ")
        )
        last = await self._find(last_id)
        if last and asked == last_asked:
            await self._resolve(resolutions)
            if not (regenerate and last.outcome):
                return last_id
            return await self._note(asked, await self._again(last))
        if any(each.verdict != "denied" for each in resolutions):
            raise Conflict(
                "These decisions are not for the reply to the thread's last user message. "
                "Send them before any new message."
            )
        # Requests that race, or follow a crash, agree on one id.
        task_id, step = str(uuid4()), digest(self._caller, asked, last_id)
        if not (is_new := await self._notes.remember(self._key, step, task_id, KEEP_SECONDS)):
            task_id = (await self._notes.recall(self._key))[step]
        if last and last_asked == digest(self._caller, prompts[:-1]) and _is_kept(last, agent):
            conversation, seeded = last.task.request.conversation, False
        elif last_id or len(prompts) > 1:  # The stored tasks don't match these messages.
            conversation, seeded = f"{self._id[:200]}/{task_id[:8]}", True
        else:
            conversation, seeded = self._id, True
        fields = {"conversation": conversation, "stream": writes_prose(agent)}
        request = request_of(self._caller, self._agent, messages, seeded, **fields)
        await self._caller.client.submit_request(request, task_id, is_new=is_new)
        if last and not last.outcome:  # Or else "No, don't" would wait behind the held call.
            await self._caller.cancel(last_id)
        return await self._note(asked, task_id)

    async def undelivered(self) -> str | None:
        """Return the last task's id, or None if the end of its reply has been sent."""
        note = await self._notes.recall(self._key)
        task_id = note.get("last", "").partition(" ")[2]
        is_due = task_id != note.get("delivered") and await self._find(task_id)
        return task_id if is_due else None

    async def delivered(self, task_id: str) -> None:
        await self._notes.remember(self._key, "delivered", task_id, KEEP_SECONDS, replace=True)

    async def _find(self, task_id: str) -> TaskState | None:
        with suppress(NotFound):  # It has been erased.
            return await self._caller.task(task_id) if task_id else None
        return None

    async def _note(self, asked: str, task_id: str) -> str:
        value = f"{asked} {task_id}"
        await self._notes.remember(self._key, "last", value, KEEP_SECONDS, replace=True)
        return task_id

    async def _resolve(self, resolutions: Sequence[Resolution]) -> None:
        for each in resolutions:
            # It has expired, or somebody else was first. The reply shows what came of it.
            with suppress(Conflict):
                await self._caller.decide(each.hold_id, each.verdict, each.details)

    async def _again(self, task: TaskState) -> str:
        """Submit a task that repeats only the last turn, so that no call is made twice."""
        turn = turns_acted_on(task) + 1 if task.state is State.SUCCEEDED else None
        return await self._caller.retry(task.task.id, turn, Limits(), None, {})


def _is_kept(last: TaskState, agent: Agent) -> bool:
    """Whether the conversation has what the next task should see of the last one's messages.

    It leaves out a task that ended before its first reply, as when the user stops the reply.
    """
    if last.outcome and last.outcome.code in (Code.GUARD_REFUSED, Code.DENIED):
        return not last.task.request.history  # Its prompt is best left out, but not its history.
    return was_taken_up(last) if agent.uses_model else last.state is State.SUCCEEDED

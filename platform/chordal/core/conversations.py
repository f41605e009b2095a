"""Conversations as people read them: what was said and answered, without calls."""

from collections.abc import Iterator, Sequence
from typing import Literal, Self

from msgspec import json
from pydantic import Field

from chordal.core.errors import NotFound
from chordal.core.events import Handed, Reopened, Replied, Said, Steered
from chordal.core.files import Attachment
from chordal.core.record import Record, as_text
from chordal.core.task import Key, Moment, State, Summary
from chordal.core.task_state import TaskState

HISTORY_BYTES = 8 * 2**20
"""How much of a conversation's earlier tasks a turn reads. No model's context holds more."""


class ConversationKey(Record):
    """Each tenant, and each user in it, has its own conversation of a name."""

    name: Key
    """The name that its tasks give as `conversation`."""
    tenant: Key | None = None
    """The tenant that it belongs to."""
    user: Key | None = None
    """The user whom it belongs to."""

    @classmethod
    def of(cls, task: Summary) -> Self:
        return cls(name=task.conversation, tenant=task.tenant, user=task.user)

    @classmethod
    def given(cls, name: object, tenant: object, user: object) -> Self:
        return cls.parse({"name": name, "tenant": tenant, "user": user}, "The conversation")

    def not_found(self) -> NotFound:
        tenant, user = (repr(each) if each else "none" for each in (self.tenant, self.user))
        return NotFound(f"There is no conversation {self.name!r} (tenant {tenant}, user {user}).")


class Conversation(ConversationKey):
    """A conversation in a list."""

    title: str
    """The first 200 characters of its first prompt."""
    created: float
    """When its first task was submitted, in seconds since the epoch."""
    updated: float
    """When its last task was submitted."""
    last_task: str
    """The id of its last task."""
    state: State
    """Of the last task."""

    @classmethod
    def between(cls, first: Summary, last: Summary) -> Self:
        return cls(
            **dict(ConversationKey.of(last)),
            title=first.prompt,
            created=first.created,
            updated=last.created,
            last_task=last.id,
            state=last.state,
        )


class ConversationFilter(Record):
    """Which conversations to list. The one with the latest task comes first."""

    tenant: Key | None = None
    """Only this tenant's conversations."""
    user: Key | None = None
    """Only this user's conversations."""
    before: Moment | None = None
    """For the next page: the last `updated`."""
    limit: int = Field(50, gt=0, le=1000)
    """The most conversations to return."""


class TranscriptPage(Record):
    before: Moment | None = None
    """For the page before this one: the first message's `at`."""
    limit: int = Field(1000, gt=0, le=10_000)
    """How many tasks to read, from the last one back."""


class TranscriptMessage(Record):
    role: Literal["user", "assistant"]
    """Who said it."""
    content: str
    """An output that is not text is JSON. It is empty if the task gave no answer."""
    task_id: str
    """The id of its task."""
    at: float
    """When it was said, in seconds since the epoch."""
    state: State
    """Of its task."""
    files: tuple[Attachment, ...] = ()
    """The files that came with a prompt, or that the calls before an answer returned."""
    error: str | None = None
    """In place of an answer: why the task failed or was cancelled."""
    by: str | None = None
    """Who said it, if it was said to a task under way."""


def messages_of(progress: TaskState) -> Iterator[TranscriptMessage]:
    """A task's part of its conversation. Until the task ends, it has no answer."""
    request, outcome = progress.task.request, progress.outcome
    prompt = TranscriptMessage(
        role="user",
        content=request.text,
        task_id=progress.task.id,
        at=progress.created,
        state=progress.state,
    )
    for each in request.history:
        yield prompt.replace(role=each.role, content=each.content)
    yield prompt.replace(files=request.files)
    for event in progress.events if progress.messages else ():
        at = event.at or progress.created
        if isinstance(event, Steered):
            yield prompt.replace(content=event.text, at=at, by=event.by)
        elif isinstance(event, Reopened) and not event.cut_short:
            yield prompt.replace(role="assistant", content=event.answer, at=at)
    if outcome:
        yield prompt.replace(
            role="assistant",
            content=as_text(outcome.output) if outcome.state is State.SUCCEEDED else "",
            at=progress.events[-1].at,
            files=outcome.files,
            error=outcome.error,
        )


def history_for_code(earlier: Sequence[TaskState], progress: TaskState) -> list[list[str]]:
    """The role and the text of each message before the prompt of an agent in code."""
    answered = (task for task in earlier if task.state is State.SUCCEEDED)
    said = [[each.role, each.content] for task in answered for each in messages_of(task)]
    said += [[each.role, each.content] for each in progress.task.request.history]
    prompt = (progress.handed or progress.task.request).text
    for event in progress.since(Handed, Reopened) if progress.reopened else ():
        said += [["user", prompt], ["assistant", event.answer]]
        prompt = event.text
    return said


def weight(progress: TaskState) -> int:
    """About how many bytes a task's messages have. It is the same in ledger and archive."""
    request = progress.task.request
    texts = [request.text, *(each.content for each in request.history)]
    texts += [result.content for result in progress.results.values()]
    texts += [event.text for event in progress.events if isinstance(event, Said | Steered)]
    return sum(map(len, texts)) + len(json.encode([e.parts for e in progress.find(Replied)]))

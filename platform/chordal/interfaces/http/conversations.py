"""Routes that list, read and delete conversations."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from chordal.core.conversations import (
    Conversation,
    ConversationFilter,
    TranscriptMessage,
    TranscriptPage,
)
from chordal.core.record import Record
from chordal.core.task import Key
from chordal.interfaces.http.access import Access, Caller
from chordal.interfaces.http.files import StoredFile
from chordal.interfaces.http.tasks import link_next

router = APIRouter(tags=["conversations"])


class Whose(Record):
    tenant: Key | None = None
    """The conversation's tenant, if the token names none."""
    user: Key | None = None
    """The conversation's user, if the token names none."""


class TranscriptQuery(Whose, TranscriptPage):
    pass


class Message(TranscriptMessage):
    files: tuple[StoredFile, ...] = ()  # type: ignore[assignment]


class Deleted(Record):
    tasks: int
    """How many tasks and subtasks were erased."""


@router.get("/conversations")
async def list_conversations(
    caller: Caller,
    filter: Annotated[ConversationFilter, Query()],
    request: Request,
    response: Response,
) -> list[Conversation]:
    """List conversations, latest first. After a full page, the `Link` header leads to the next."""
    found = await caller.client.conversations(**dict(filter) | _owner(caller, filter))
    if len(found) == filter.limit:
        link_next(request, response, before=found[-1].updated)
    return found


@router.get("/conversations/{name:path}")
async def get_transcript(
    caller: Caller,
    name: str,
    query: Annotated[TranscriptQuery, Query()],
    request: Request,
    response: Response,
) -> list[Message]:
    """Oldest first. If it has more than `limit` tasks, the `Link` header leads to earlier ones."""
    found = await caller.client.transcript(name, **dict(query) | _owner(caller, query))
    if len({message.task_id for message in found}) == query.limit:
        link_next(request, response, before=found[0].at)
    return [
        Message(**dict(caller.view.message(each)) | {"files": [*map(StoredFile.of, each.files)]})
        for each in found
    ]


@router.delete("/conversations/{name:path}")
async def delete_conversation(
    caller: Caller, name: str, whose: Annotated[Whose, Query()]
) -> Deleted:
    """Cancel its tasks and erase them."""
    return Deleted(tasks=await caller.client.delete_conversation(name, **_owner(caller, whose)))


def _owner(caller: Access, named: Whose | ConversationFilter) -> dict[str, Any]:
    return {"tenant": caller.tenant(named.tenant), "user": caller.user(named.user)}

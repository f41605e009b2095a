"""Routes that upload and download files."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse
from starlette.datastructures import UploadFile

from chordal.concurrency import in_thread
from chordal.core.errors import InvalidInput
from chordal.core.files import BINARY, CHUNK_BYTES, IMAGES, PDF, Attachment, File
from chordal.core.record import Record
from chordal.core.task import Name
from chordal.interfaces.http.access import Caller

router = APIRouter(tags=["files"])

_INERT = {*IMAGES, PDF, "text/plain", "text/csv"}
"""Any other type is served as plain bytes, since HTML, SVG or a script could run in a browser."""
_BYTES: dict[str, Any] = {"content": {"*/*": {"schema": {"type": "string", "format": "binary"}}}}


class StoredFile(Record):
    id: str
    """The id by which the file is downloaded, or given to a task."""
    name: str
    """The file's name."""
    media_type: str
    """Such as `image/png`."""
    size: int
    """Its size in bytes."""

    @classmethod
    def of(cls, attachment: Attachment) -> "StoredFile":
        return cls(**attachment.listed())


@router.post("/files", openapi_extra={"requestBody": _BYTES})
async def upload_file(
    caller: Caller,
    request: Request,
    name: Annotated[str, Query(description="The file's name.")] = "",
    tenant: Annotated[Name | None, Query(description="The tenant whose tasks may use it.")] = None,
    user: Annotated[Name | None, Query(description="The only user who may use it.")] = None,
) -> StoredFile:
    """Upload a file, as the body or in a form. Then give its `id` in a task's `files`."""
    tenant, user = caller.tenant(tenant), caller.user(user)
    async with _received(request, name) as file:
        return StoredFile.of(await caller.client.upload(file, tenant, user))


@router.get("/files/{id}", response_class=StreamingResponse, responses={200: _BYTES})
async def download_file(caller: Caller, id: str) -> StreamingResponse:
    """Download a file. It is never served as a page."""
    file = await caller.client.file(id, caller.holder.tenant, caller.holder.user)
    chunks = file.chunks()
    first = await in_thread(next, chunks, b"")  # So that a store that is down gets a status.
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
        "Content-Length": str(file.size),
        "Content-Security-Policy": "sandbox",
    }
    media_type = file.media_type if file.media_type in _INERT else BINARY
    return StreamingResponse(chain([first], chunks), headers=headers, media_type=media_type)


@asynccontextmanager
async def _received(request: Request, name: str) -> AsyncIterator[File]:
    media_type = request.headers.get("content-type", "")
    if media_type.startswith("multipart/form-data"):
        async with request.form(max_files=1) as form:
            sent = next((each for each in form.values() if isinstance(each, UploadFile)), None)
            if not sent or len(form) > 1:
                raise InvalidInput("Send a form with only a file. Other fields go in the URL.")
            yield File(sent.file, name or sent.filename, sent.content_type)
        return
    if media_type.startswith("application/x-www-form-urlencoded"):  # curl's default.
        media_type = ""
    with SpooledTemporaryFile(CHUNK_BYTES) as spool:
        async for chunk in request.stream():
            spool.write(chunk)
        yield File(spool, name or "file", media_type)

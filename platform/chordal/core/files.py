"""Files: as user code holds them, as journals name them, and the store that keeps their bytes."""

import codecs
import mimetypes
import os
import re
import unicodedata
from base64 import b64decode
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from shutil import copyfileobj
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any, Protocol, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator
from pydantic_core import core_schema

from chordal.core.errors import TooLarge
from chordal.core.record import Record

MAX_FILE_BYTES = 256 * 2**20
MAX_FILES = 100
"""In one request."""
CHUNK_BYTES = 2**20
PDF = "application/pdf"
BINARY = "application/octet-stream"

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    PDF: rb"(\xef\xbb\xbf)?\s*%PDF-",
}
IMAGES = _SIGNATURES.keys() - {PDF}
"""The types of image that models take."""
_MEDIA_TYPE = re.compile(r"[a-z0-9][a-z0-9.+_-]{0,100}/[a-z0-9][a-z0-9.+_-]{0,100}")
_TEXT = re.compile(r"text/.*|message/rfc822|.*[/+-](json|ndjson|jsonl|xml|yaml|toml|sql)")


class File:
    """A file to give to a task, or that a capability takes or returns.

    `data` is the content as bytes or text, a `Path`, or an open binary file. A path or an open
    file is read in pieces, so its size doesn't matter for memory.
    """

    def __init__(
        self,
        data: bytes | str | os.PathLike[str] | IO[bytes],
        name: str | None = None,
        media_type: str | None = None,
    ) -> None:
        if not (isinstance(data, bytes | bytearray | str | os.PathLike) or hasattr(data, "read")):
            kind = type(data).__name__
            raise TypeError(f"a File takes bytes, text, a Path or an open file, not {kind}")
        own = getattr(data, "name", None)
        self._path = name or (own if isinstance(own, str) else "")
        self.name = clean_name(self._path)
        self.media_type = media_type or ""
        """If empty, the store works it out from the content and the name."""
        self.stored: Attachment | None = None
        """Its entry in the file store, if it came from there."""
        self.chunks: Callable[[], Iterator[bytes]] = partial(_chunks, data)
        """Yields the content in pieces, from the start."""
        self.is_from_text = isinstance(data, str)
        self._source = data

    @classmethod
    def of(cls, stored: "Attachment", chunks: Callable[[], Iterator[bytes]]) -> Self:
        file = cls(b"", stored.name, stored.media_type)
        file.stored, file.chunks = stored, chunks
        return file

    def __repr__(self) -> str:
        return f"File(name={self.name!r})"

    @property
    def id(self) -> str | None:
        return self.stored.id if self.stored else None

    @property
    def size(self) -> int | None:
        """In bytes. None where only reading the file would tell."""
        if self.stored:
            return self.stored.size
        if isinstance(self._source, os.PathLike):
            return Path(self._source).stat().st_size
        return len(self._source) if isinstance(self._source, bytes | bytearray) else None

    @property
    def data(self) -> bytes:
        """The whole content, in memory."""
        return b"".join(self.chunks())

    @property
    def is_media(self) -> bool:
        """Whether it is an image or a PDF that models can be shown."""
        return media_type_of(next(self.chunks(), b""), self.name, self.media_type) in _SIGNATURES

    def open(self) -> IO[bytes]:
        """Return a temporary copy to read and seek in. A large one is on disk."""
        return spooled(self.chunks(), self.name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the content to a path. Nothing is written until all of it has been read."""
        with self.open() as stream, Path(path).open("wb") as target:
            copyfileobj(stream, target)

    def text_chunks(self) -> Iterator[str]:
        """Yield the text in pieces: of a PDF page by page, and of any other file as UTF-8."""
        if self.media_type != PDF:
            yield from codecs.iterdecode(self.chunks(), "utf-8", "replace")
            return
        from chordal.core import pdf

        with self.open() as stream:
            yield from pdf.pages_as_text(stream, self.name)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """As a parameter it is a reference, which the validation's context, a `Call`, looks up."""

        def look_up(value: Any, info: core_schema.ValidationInfo) -> File:
            if isinstance(value, File):
                return value
            if not isinstance(value, str):
                raise ValueError("give a file's name or id")
            return info.context.file(value) if info.context else cls(b"", value)

        return core_schema.with_info_plain_validator_function(look_up)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, str]:
        return {"type": "string", "description": "The name or id of one of the task's files."}


def _chunks(source: Any) -> Iterator[bytes]:
    if isinstance(source, str | bytes | bytearray):
        for start in range(0, len(source), CHUNK_BYTES):
            piece = source[start : start + CHUNK_BYTES]
            yield piece.encode(errors="replace") if isinstance(piece, str) else bytes(piece)
    elif isinstance(source, os.PathLike):
        with Path(source).open("rb") as stream:
            yield from _chunks(stream)
    else:
        with suppress(AttributeError, OSError):  # A buffer that was just written stands at its end.
            source.seek(0)
        while piece := source.read(CHUNK_BYTES):
            yield from _chunks(piece)


def spooled(chunks: Iterable[bytes], name: str) -> IO[bytes]:
    """Copy pieces to a temporary file. Raises `TooLarge` as soon as they pass the limit."""
    spool = SpooledTemporaryFile(CHUNK_BYTES)  # noqa: SIM115 (the caller closes it)
    try:
        for chunk in chunks:
            spool.write(chunk)
            check_size(name, spool.tell())
    except BaseException:
        spool.close()
        raise
    spool.seek(0)
    return spool


def check_size(name: str, size: int | None) -> None:
    if size and size > MAX_FILE_BYTES:
        raise TooLarge(f"The file {name!r} is past the limit of {MAX_FILE_BYTES // 2**20} MB.")


def clean_name(name: str) -> str:
    """The last part of a path, fit for a header, a terminal and a file system."""
    name = unicodedata.normalize("NFC", re.split(r"[/\\]", name)[-1])
    name = "".join(each if each.isprintable() else " " for each in name).strip()
    name = name.encode()[-240:].decode(errors="ignore")
    return name if name.strip(".") else "file"


def redacted_name(file: File, redact: Callable[[str], str]) -> str:
    """Redact the name as it was given, since cleaning it first could leave part of a secret."""
    is_as_given = file.name == clean_name(file._path)
    return clean_name(redact(file._path if is_as_given else file.name))


def media_type_of(head: bytes, name: str, declared: str) -> str:
    """Work a file's type out. Its first bytes win, since a JPEG named .png makes models refuse."""
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return media_type
    declared = declared.partition(";")[0].strip().lower()
    if declared == BINARY or not _MEDIA_TYPE.fullmatch(declared):
        guessed, compression = mimetypes.guess_type(f"file{Path(name).suffix}")
        declared = "" if compression or guessed in _SIGNATURES else guessed or ""
    if is_text(declared):
        return BINARY if b"\0" in head else declared
    if declared in _SIGNATURES:
        return declared
    try:  # Names mislead: .ts is registered for video, and Windows declares a CSV as Excel's.
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return declared or BINARY
    return (declared or BINARY) if b"\0" in head else "text/plain"


def as_file(data: bytes) -> File | bytes:
    """Bytes that a capability returns are a file, unless they are text."""
    media_type = media_type_of(data, "", "")
    if is_text(media_type):
        return data
    return File(data, f"result{mimetypes.guess_extension(media_type) or ''}")


def is_text(media_type: str) -> bool:
    return bool(_TEXT.fullmatch(media_type))


def _content(data: Any) -> File | None:
    if data is None or isinstance(data, File):
        return data
    if isinstance(data, bytes):
        return File(data)
    if not isinstance(data, str):
        raise ValueError("expected the file's content in base64")
    if data.startswith("data:"):  # As browsers give it.
        data = data.partition(";base64,")[2] or data
    try:
        return File(b64decode("".join(data.split()), altchars=b"-_", validate=True))
    except ValueError:
        raise ValueError("it is not base64") from None


_Content = Annotated[
    Any,
    PlainValidator(_content),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]


class Attachment(Record):
    """A file of a task. A new one has `data`, and a stored one has an `id`."""

    id: str = ""
    """The id of a stored file."""
    name: str = ""
    """The file's name."""
    media_type: str = ""
    """Such as `image/png`. By default it follows from the content and the name."""
    size: int = 0
    """Its size in bytes."""
    pages: int = 0
    """The number of pages, if it is a PDF."""
    data: _Content = Field(None, exclude=True, repr=False)
    """The content of a new file, in base64. It is never stored in Redis."""

    @model_validator(mode="before")
    @classmethod
    def _from_python(cls, value: Any) -> Any:
        if isinstance(value, str):  # Never a path: it may have come from a request.
            raise ValueError(
                'expected {"name", "data"} or {"id"}, or in Python a Path or a chordal.File'
            )
        if isinstance(value, os.PathLike) or hasattr(value, "read"):
            value = File(value)
        if isinstance(value, File):
            return {"name": value.name, "media_type": value.media_type, "data": value}
        if isinstance(value, dict):
            return {name: each for name, each in value.items() if each is not None}
        return value

    @model_validator(mode="after")
    def _new_or_stored(self) -> Self:
        if bool(self.id) == (self.data is not None):
            raise ValueError("give either `data` and a `name`, or the `id` of an upload")
        return self

    @property
    def content(self) -> File:
        """The content of a new file, under its cleaned name."""
        file: File = copy(self.data)
        file.name, file.media_type = clean_name(self.name), self.media_type
        return file

    def listed(self) -> dict[str, Any]:
        """Return the fields that results and models are shown."""
        return self.model_dump(include={"id", "name", "media_type", "size"})


class Files(Protocol):
    """The file store. Its methods block, and raise `Unavailable` while it can't be reached."""

    def put(
        self, file: File, tenant: str | None, task_id: str | None = None, user: str | None = None
    ) -> Attachment:
        """Store a file for as long as the task is kept. With no task, it is kept for a day."""

    def attach(
        self, ids: Sequence[str], tenant: str | None, task_id: str, user: str | None = None
    ) -> list[Attachment]:
        """Keep stored files for this task too. Raises `NotFound` unless all are the tenant's, and
        none is another user's."""

    def find(self, id: str, user: str | None = None) -> tuple[Attachment, str | None] | None:
        """A file and its tenant, unless it is another user's."""

    def chunks(self, id: str) -> Iterator[bytes]:
        """Raises `NotFound` if the file has been erased."""

    def release(self, task_ids: Collection[str]) -> None:
        """Erase the files that only these tasks have."""

    def erase_tenant(self, tenant: str) -> None: ...

    def erase_user(self, tenant: str | None, user: str) -> None: ...

    def sweep(self) -> list[str]:
        """Erase unused uploads and what crashes left. Returns the ids of tasks that have had
        files for a day and are not in the archive."""

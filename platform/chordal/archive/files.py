"""The file store. Its index is in the archive's database, and its bytes there too or in S3.

A file is a name and a type on a blob, and a tenant has each content as one blob. A blob is
written under a new random key and gets its digest only when it is whole. It loses the digest
before it is deleted. So a crash leaves only blobs with no digest, which `sweep` deletes.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from hashlib import file_digest, sha256
from itertools import islice
from secrets import token_hex
from typing import IO, TYPE_CHECKING, Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    delete,
    exists,
    insert,
    select,
    update,
)

from chordal.archive import tables
from chordal.archive.database import Database, storable
from chordal.core.errors import InvalidInput, NotFound
from chordal.core.files import (
    CHUNK_BYTES,
    PDF,
    Attachment,
    File,
    check_size,
    media_type_of,
    spooled,
)

if TYPE_CHECKING:
    from chordal.archive.s3 import S3

UPLOAD_SECONDS = 86400
"""How long a file that no task has is kept, and how long a write may take."""
BATCH = 500
_CHUNKS_PER_COMMIT = 8
"""SQLite has one writer at a time, so a large file must not be one transaction."""
_HEAD_BYTES = 8192
_BLOB, _CHUNK = tables.blobs.c, tables.blob_chunks.c
_FILE, _USE = tables.files.c, tables.file_uses.c
_ENTRIES = select(tables.files, _BLOB.tenant, _BLOB.size, _BLOB.url).join(tables.blobs)


class FileStore:
    """`Files` in SQL. With an `s3://bucket/prefix` URL, new files' bytes go there."""

    def __init__(self, database: Database, url: str | None = None) -> None:
        self._database = database
        self._url = url

    def put(
        self, file: File, tenant: str | None, task_id: str | None = None, user: str | None = None
    ) -> Attachment:
        owner, user = _owner(tenant), user and storable(user)
        with _copy_of(file) as stream:
            media_type = media_type_of(stream.read(_HEAD_BYTES), file.name, file.media_type)
            pages = _count_pages(stream) if media_type == PDF else 0
            stream.seek(0)
            digest = file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
            facts = (self._salt, owner, user, digest, file.name, media_type)
            id = sha256(repr(facts).encode()).hexdigest()[:32]
            entry = Attachment(
                id=id, name=file.name, media_type=media_type, size=stream.tell(), pages=pages
            )
            enter = partial(_enter, entry, owner, user, digest, task_id)
            with self._locked() as connection:
                if enter(connection):
                    return entry
            key = self._write(stream, owner, entry.size)
        with self._locked() as connection:
            if enter(connection):  # Another writer was quicker.
                connection.execute(update(tables.blobs).where(_BLOB.key == key).values(expires=0))
                return entry
            whole = update(tables.blobs).values(digest=digest, expires=None)
            connection.execute(whole.where(_BLOB.key == key, _BLOB.expires > 0))
            if not enter(connection):
                raise NotFound(f"The file {file.name!r} was erased while it was being stored.")
        return entry

    def attach(
        self, ids: Sequence[str], tenant: str | None, task_id: str, user: str | None = None
    ) -> list[Attachment]:
        query = _seen_by(user).where(
            _FILE.id.in_([*map(storable, ids)]), _BLOB.tenant == _owner(tenant)
        )
        with self._locked() as connection:
            found = {row.id: _entry(row) for row in connection.execute(query)}
            for id in dict.fromkeys(ids):
                if id not in found:
                    raise NotFound(
                        f"No file has the id {id[:100]!r}. An upload is for one tenant's tasks, "
                        "and is kept for a day unless a task has it."
                    )
                _use(connection, id, task_id)
        return [found[id] for id in ids]

    def find(self, id: str, user: str | None = None) -> tuple[Attachment, str | None] | None:
        rows = self._database.rows(_seen_by(user).where(_FILE.id == storable(id)))
        return (_entry(rows[0]), rows[0].tenant or None) if rows else None

    def chunks(self, id: str) -> Iterator[bytes]:
        erased = NotFound(f"The file {id} has been erased.")
        if not (rows := self._database.rows(_ENTRIES.where(_FILE.id == storable(id)))):
            raise erased
        if rows[0].url:
            yield from self._s3.chunks(rows[0].url)
            return
        # A query for each chunk, so that a slow reader holds no connection.
        for position in range(-(-rows[0].size // CHUNK_BYTES)):
            query = select(_CHUNK.data).where(
                _CHUNK.blob == rows[0].blob, _CHUNK.position == position
            )
            if not (found := self._database.rows(query)):
                raise erased
            yield found[0].data

    def release(self, task_ids: Collection[str]) -> None:
        theirs = _USE.task_id.in_([*map(storable, task_ids)])
        if not self._database.rows(select(_USE.file).where(theirs).limit(1)):
            return
        others = exists().where(_USE.file == _FILE.id, ~theirs)
        only_theirs = _FILE.id.in_(select(_USE.file).where(theirs)) & ~others
        with self._locked() as connection:
            _remove(connection, only_theirs & _FILE.expires.is_(None))
            connection.execute(delete(tables.file_uses).where(theirs))
        self._delete_blobs()

    def erase_tenant(self, tenant: str) -> None:
        theirs = _BLOB.tenant == _owner(tenant)
        with self._locked() as connection:
            keys = select(_BLOB.key).where(theirs)
            connection.execute(delete(tables.files).where(_FILE.blob.in_(keys)))
            connection.execute(update(tables.blobs).where(theirs).values(digest=None, expires=0))
        self._delete_blobs()

    def erase_user(self, tenant: str | None, user: str) -> None:
        keys = select(_BLOB.key).where(_BLOB.tenant == _owner(tenant))
        with self._locked() as connection:
            _remove(connection, (_FILE.end_user == storable(user)) & _FILE.blob.in_(keys))
        self._delete_blobs()

    def sweep(self) -> list[str]:
        now = time.time()
        expired, due = _FILE.expires < now, _USE.check_at < now
        absent: list[str] = []
        if self._database.rows(select(exists().where(expired) | exists().where(due)))[0][0]:
            archived = exists().where(tables.tasks.c.id == _USE.task_id)
            uses = update(tables.file_uses)
            with self._locked() as connection:
                _remove(connection, expired & ~exists().where(_USE.file == _FILE.id))
                connection.execute(update(tables.files).where(expired).values(expires=None))
                connection.execute(uses.where(due, archived).values(check_at=None))
                again = uses.where(due).values(check_at=now + UPLOAD_SECONDS)
                absent = [*{*connection.scalars(again.returning(_USE.task_id))}]
        self._delete_blobs()
        return absent

    def _write(self, stream: IO[bytes], owner: str, size: int) -> str:
        """Write a new blob, and return its key."""
        key = token_hex(16)
        url = self._url and f"{self._url.rstrip('/')}/{key}"
        row = {"key": key, "tenant": owner, "size": size, "url": url}
        with self._database.transaction() as connection:
            connection.execute(insert(tables.blobs), row | {"expires": _tomorrow()})
        stream.seek(0)
        if url:
            self._s3.write(url, stream)
            return key
        chunks = enumerate(iter(partial(stream.read, CHUNK_BYTES), b""))
        for _ in range(0, size, _CHUNKS_PER_COMMIT * CHUNK_BYTES):
            with self._database.transaction() as connection:
                for position, data in islice(chunks, _CHUNKS_PER_COMMIT):
                    chunk = {"blob": key, "position": position, "data": data}
                    connection.execute(insert(tables.blob_chunks), chunk)
        return key

    def _delete_blobs(self) -> None:
        due = select(_BLOB.key, _BLOB.url).where(_BLOB.expires < time.time()).limit(BATCH)
        while rows := self._database.rows(due):
            for row in rows:
                if row.url:
                    self._s3.delete(row.url)
                with self._database.transaction() as connection:
                    connection.execute(delete(tables.blobs).where(_BLOB.key == row.key))

    @contextmanager
    def _locked(self) -> Iterator[Connection]:
        """A transaction that takes turns with others, so a blob can't go as it gains a file."""
        with self._database.transaction() as connection:
            tables.reserve(connection, 0)
            yield connection

    @cached_property
    def _salt(self) -> str:
        """Without it, someone could work out the id of a file whose content they can guess."""
        return str(self._database.rows(select(tables.archive))[0].identity)

    @cached_property
    def _s3(self) -> "S3":
        try:
            from chordal.archive.s3 import S3
        except ImportError:
            raise InvalidInput(
                "Files in S3 need an extra: install Chordal as `chordal[s3]`."
            ) from None
        return S3()


def _copy_of(file: File) -> IO[bytes]:
    """A copy, since the original could change between being hashed and being written."""
    try:
        check_size(file.name, file.size)
        return spooled(file.chunks(), file.name)
    except OSError as error:
        raise InvalidInput(f"Can't read {file.name!r}: {error.strerror or error}.") from None


def _count_pages(stream: IO[bytes]) -> int:
    from chordal.core import pdf

    return pdf.count_pages(stream)


def _enter(
    entry: Attachment,
    owner: str,
    user: str | None,
    digest: str,
    task_id: str | None,
    connection: Connection,
) -> bool:
    """Record a file, if the tenant has a whole blob with its content."""
    same = select(_BLOB.key).where(_BLOB.tenant == owner, _BLOB.digest == digest)
    if not (key := connection.scalar(same)):
        return False
    if not connection.scalar(select(_FILE.id).where(_FILE.id == entry.id)):
        row = entry.model_dump(exclude={"size"})
        connection.execute(insert(tables.files), row | {"blob": key, "end_user": user})
    if task_id is None:
        upload = update(tables.files).where(_FILE.id == entry.id)
        connection.execute(upload.values(expires=_tomorrow()))
    else:
        _use(connection, entry.id, task_id)
    return True


def _use(connection: Connection, id: str, task_id: str) -> None:
    """Give a file to a task. From here on the file lasts as long as its tasks do."""
    task_id = storable(task_id)
    if not connection.scalar(select(_USE.file).where(_USE.file == id, _USE.task_id == task_id)):
        row = {"file": id, "task_id": task_id, "check_at": _tomorrow()}
        connection.execute(insert(tables.file_uses), row)
    connection.execute(update(tables.files).where(_FILE.id == id).values(expires=None))


def _remove(connection: Connection, condition: ColumnElement[bool]) -> None:
    """Delete files, and mark the blobs that are left with none."""
    removal = delete(tables.files).where(condition).returning(_FILE.blob)
    unused = update(tables.blobs).where(~exists().where(_FILE.blob == _BLOB.key))
    for key in {*connection.scalars(removal)}:
        connection.execute(unused.where(_BLOB.key == key).values(digest=None, expires=0))


def _seen_by(user: str | None) -> Select[Any]:
    if not user:
        return _ENTRIES
    return _ENTRIES.where(_FILE.end_user.is_(None) | (_FILE.end_user == storable(user)))


def _entry(row: Row[Any]) -> Attachment:
    return Attachment.load(dict(row._mapping))


def _owner(tenant: str | None) -> str:
    return storable(tenant or "")


def _tomorrow() -> float:
    return time.time() + UPLOAD_SECONDS

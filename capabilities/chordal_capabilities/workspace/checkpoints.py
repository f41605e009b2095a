"""What each task changed in the workspace, and what stood there before.

They are kept in Redis: every worker reaches it and no command does. A folder in the workspace
would be open to commands under Landlock, which can't leave one out.
The keys are mapped in the script.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from threading import Lock
from typing import Any, NamedTuple
from unicodedata import normalize
from weakref import WeakValueDictionary

from chordal import Call, CallError, Setup, Unavailable, tenant_id
from chordal_capabilities.workspace.versions import Version, digest_of

FORMAT = 1
KEPT_DAYS = 14
MAX_BYTES = 64_000_000
"""The most that all tasks' checkpoints take together, compressed."""
MAX_CHANGE_BYTES = 16_000_000
LOCK_SECONDS = 20
_WORK_SECONDS = 2 * 24 * 3600
"""Longer than any command."""
_WRITE_SECONDS = 300
_NAMED_WRITES = 100
_STORE = Path(__file__).with_suffix(".lua").read_text()
# A holder is "NAME TOKEN". Its name is a digest of a file's path, or * for the whole workspace.
# A * enters at once and then waits for the writes under way, so later writes can't starve it.
_ACQUIRE = """
local name, holder, now = ARGV[1]:match('^%S+'), ARGV[1], redis.call('TIME')[1]
local is_free = true
for _, other in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], now, '+inf')) do
  local theirs = other:match('^%S+')
  if other ~= holder then
    if theirs == name or theirs == '*' then
      redis.call('ZREM', KEYS[1], holder) -- If the script was sent again, it may have entered.
      return false
    end
    is_free = name ~= '*'
  end
end
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, '(' .. now)
redis.call('ZADD', KEYS[1], now + ARGV[2], holder)
redis.call('EXPIRE', KEYS[1], ARGV[2])
return is_free
"""
_RENEW = """
redis.call('ZADD', KEYS[1], 'XX', redis.call('TIME')[1] + ARGV[2], ARGV[1])
return redis.call('ZSCORE', KEYS[1], ARGV[1]) and redis.call('EXPIRE', KEYS[1], ARGV[2])
"""
# It also records when the holder's writes ended, which saves each write a flush of Redis.
_RELEASE = """
local clock = redis.call('TIME')
for at = 2, #ARGV do redis.call('ZADD', KEYS[2], 'XX', clock[1] + clock[2] / 1e6, ARGV[at]) end
redis.call('ZREM', KEYS[1], ARGV[1])
"""

_thread_locks: WeakValueDictionary[tuple[Path, str], Lock] = WeakValueDictionary()
"""By workspace and name, so that only one thread of each worker polls for its lock in Redis."""
_thread_locks_lock = Lock()


@dataclass(frozen=True)
class Lease:
    """A lock that is held."""

    renew: Callable[[], None] = lambda: None
    written: list[str] = field(default_factory=list)
    """The `Work` that was recorded under it, as JSON."""


class Changed(NamedTuple):
    path: str
    before: Version | None
    after: Version | None
    problem: str = ""
    """Why undo must leave it alone, if it must."""

    @property
    def mark(self) -> tuple[str, str]:
        """Digests of its path and new content, which may outlast an erased task."""
        return digest_of(os.fsencode(self.path)), self.after.digest if self.after else ""


class Work(NamedTuple):
    """Something that may have changed the workspace while a command ran."""

    task: str
    id: str
    wrote: dict[str, str] | None = None
    """The marks of its files. None if it may have changed anything."""


@dataclass(frozen=True)
class Checkpoint:
    task: str
    tenant: str | None
    workspace: str
    capability: str
    files: Sequence[Changed] = ()
    name: str | None = None
    """Given by `create_checkpoint`."""
    open: bool = False
    """A command has begun, and what it changed is not known."""
    undoes: str | None = None
    """The checkpoint that this change went back to."""
    id: str = field(default_factory=lambda: token_hex(8))

    def pack(self) -> bytes:
        return zlib.compress(json.dumps({"format": FORMAT, **vars(self)}).encode(), 1)

    @classmethod
    def unpack(cls, packed: bytes) -> "Checkpoint":
        fields = json.loads(zlib.decompress(packed))
        if (format := fields.pop("format")) != FORMAT:
            raise CallError(
                f"A checkpoint has format {format}, and this worker reads format {FORMAT}. "
                f"Undo it with the version of Chordal that made it."
            )
        files = [
            Changed(path, before and Version(*before), after and Version(*after), problem)
            for path, before, after, problem in fields.pop("files")
        ]
        return cls(files=files, **fields)


class Checkpoints:
    """The checkpoints of one workspace, and its locks."""

    def __init__(self, setup: Setup, root: Path, tenant: str | None) -> None:
        self._setup = setup
        self._state = setup.state("checkpoints")
        self._root = root
        self._owner = tenant_id(tenant) if tenant else "project"
        self._work = self._state.key(f"work:{self._owner}")

    def cover(self, call: Call) -> bool:
        """Whether the call gets checkpoints. One that is made outside a task does not."""
        return bool(call.task_id and self._setup.settings.redis_url)

    def new(self, call: Call, **fields: Any) -> Checkpoint:
        return Checkpoint(call.task_id, call.tenant, str(self._root), call.capability, **fields)

    @contextmanager
    def lock(self, call: Call, file: str | None = None) -> Iterator[Lease]:
        """Keep other writes out of one file, or else out of the whole workspace, on all workers."""
        name = "*"
        if file:  # Names that a disk may take for the same file share a lock.
            name = digest_of(os.fsencode(normalize("NFC", file).casefold()))
        with _thread_locks_lock:
            thread_lock = _thread_locks.setdefault((self._root, name), Lock())
        with thread_lock:
            if not self.cover(call):
                yield Lease()
                return
            locks, holder = self._state.key(f"locks:{self._owner}"), f"{name} {token_hex(8)}"

            def renew() -> None:
                if not self._state.script(_RENEW, [locks], holder, LOCK_SECONDS):
                    raise Unavailable("The workspace's lock ran out, and the call was cut short.")

            lease = Lease(renew)
            try:
                while not self._state.script(_ACQUIRE, [locks], holder, LOCK_SECONDS):
                    if call.stopped.wait(0.005):
                        raise CallError("The call was stopped before it wrote anything.")
                yield lease
            finally:
                with suppress(Unavailable):  # The lease ends by itself.
                    self._state.script(_RELEASE, [locks, self._work], holder, *lease.written)

    def save(self, checkpoint: Checkpoint) -> None:
        self._store(checkpoint, checkpoint.pack())

    def record_write(
        self,
        lease: Lease,
        checkpoint: Checkpoint,
        copies: Mapping[str, bytes],
        make_room: bool = True,
    ) -> None:
        """Store a write's checkpoint. `copies` are the earlier contents, by digest.

        Call it before the write, so that a command that runs meanwhile isn't charged with it.
        """
        wrote = dict(file.mark for file in checkpoint.files)
        work = Work(checkpoint.task, checkpoint.id, wrote if len(wrote) <= _NAMED_WRITES else None)
        lease.written.append(json.dumps(work))
        self._store(checkpoint, checkpoint.pack(), work, _WRITE_SECONDS, copies, make_room)

    def begin(self, checkpoint: Checkpoint, work: Work, seconds: float) -> float:
        """Record the start of a command that lasts at most `seconds`. Return Redis's time."""
        return self._store(checkpoint, checkpoint.pack(), work, seconds)

    def end(self, checkpoint: Checkpoint, work: Work, copies: Mapping[str, bytes]) -> None:
        """Record the end of a command. If it changed nothing, its checkpoint is deleted."""
        if checkpoint.files:
            self._store(checkpoint, checkpoint.pack(), work, 0, copies)
        else:
            self._store(checkpoint, b"", work, -_WORK_SECONDS)

    def _store(
        self,
        checkpoint: Checkpoint,
        packed: bytes,
        work: Work | None = None,
        seconds: float = 0,
        copies: Mapping[str, bytes] = {},
        make_room: bool = True,
    ) -> float:
        state, task = self._state, checkpoint.task
        shared = map(state.key, ("ages", "sizes", "owners", "shares"))
        keys = [state.task_key(task), self._work, *shared]
        facts = (task, self._owner, checkpoint.id, packed, json.dumps(work) if work else "")
        limits = (KEPT_DAYS * 24 * 3600, MAX_BYTES if make_room else 2**53, _WORK_SECONDS)
        return float(state.script(_STORE, keys, *facts, seconds, *limits, *_packed(copies)))

    def of(self, tasks: Sequence[str]) -> tuple[list[Checkpoint], bool]:
        """Return the tasks' checkpoints, oldest first, and whether any were dropped for room."""
        found, dropped = [], False
        for key in map(self._state.task_key, tasks):
            fields = self._state.command("HKEYS", key)
            dropped |= b"dropped" in fields
            for id in (name[3:] for name in fields if name.startswith(b"at:")):
                order, packed = self._state.command("HMGET", key, b"order:" + id, b"at:" + id)
                found += [(float(order), Checkpoint.unpack(packed))] if order and packed else []
        return [checkpoint for _, checkpoint in sorted(found, key=lambda pair: pair[0])], dropped

    def has_copy(self, task: str, digest: str) -> bool:
        return bool(self._state.command("HEXISTS", self._state.task_key(task), f"copy:{digest}"))

    def copy(self, task: str, digest: str) -> bytes | None:
        packed = self._state.command("HGET", self._state.task_key(task), f"copy:{digest}")
        return zlib.decompress(packed) if packed else None

    def work_since(self, moment: float) -> list[Work]:
        members = self._state.command("ZRANGEBYSCORE", self._work, moment, "+inf")
        return [Work(*json.loads(member)) for member in members]


def _packed(copies: Mapping[str, bytes]) -> Iterator[str | bytes]:
    """Digests and compressed contents in turn, the smallest first, for as long as they fit."""
    room = MAX_CHANGE_BYTES
    for digest, content in sorted(copies.items(), key=lambda copy: len(copy[1])):
        copy = zlib.compress(content, 1)
        if (room := room - len(copy) - 100) < 0:
            return
        yield from (digest, copy)

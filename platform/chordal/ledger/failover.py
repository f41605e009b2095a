"""Whether a Redis can be trusted with the ledger, and what a failover or restart may have lost."""

import asyncio
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from pydantic_core import from_json

from chordal.core.errors import InvalidInput
from chordal.core.hold import Hold
from chordal.core.journal import FORMAT
from chordal.core.task import Scope
from chordal.ledger import upgrade
from chordal.ledger.connection import Link, parse_time
from chordal.ledger.records import Claim, Route, closing
from chordal.ledger.scripts import ALLOW_OOM, Command
from chordal.ledger.topology import NEEDS_HASH_TAG

T = TypeVar("T")
logger = logging.getLogger(__name__)


async def server_info(link: Link, *section: str) -> dict[str, str]:
    return parse_info(await link("INFO", *section))


def parse_info(reply: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in reply.decode().splitlines() if ":" in line)


def primary_id(link: Link, info: dict[str, str]) -> str:
    """Changes when Redis restarts or a replica takes over. A hosted service may leave the
    replication id out, and then each broken connection counts as such a change."""
    return info.get("master_replid") or f"after {link.breaks} breaks"


def was_replica(info: dict[str, str]) -> bool:
    return bool(info.get("master_replid2", "").strip("0"))


def _is_primary(info: dict[str, str]) -> bool:
    """A server that hides its role counts as a primary. A replica would refuse our writes."""
    return info.get("role", "master") == "master"


async def _setting(link: Link, name: str) -> str | None:
    try:
        return str((await link("CONFIG", "GET", name))[1].decode())
    except (RuntimeError, IndexError):  # Managed services forbid CONFIG, or leave this out.
        return None


async def unflushed(link: Link, info: dict[str, str]) -> str | None:
    """The setting by which the server may acknowledge a write that is not on disk, if any."""
    if info.get("aof_enabled") == "0":
        return "appendonly off"
    if "aof_enabled" not in info:
        return "an unknown appendonly"
    if not (flush := await _setting(link, "appendfsync")):
        return "an unknown appendfsync, since CONFIG GET is blocked"
    return None if flush == "always" else f"appendfsync {flush}"


class Health:
    """Whether the server is fit for the ledger."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.address = link.address

    async def info(self, *section: str) -> dict[str, str]:
        return await server_info(self._link, *section)

    async def is_full(self) -> bool:
        memory = await server_info(self._link, "memory")
        used = int(memory.get("used_memory", 0)) - int(memory.get("mem_not_counted_for_evict", 0))
        return 0 < int(memory.get("maxmemory", 0)) <= used

    async def check_server(self) -> list[str]:
        """Raise if the server would lose or break the ledger, and return warnings about it."""
        name = f"Redis at {self.address}"
        try:
            info = await server_info(self._link)
        except RuntimeError as error:
            raise InvalidInput(f"{name} must let this user run INFO. {error}") from None
        if info.get("cluster_enabled") == "1" and not self._link.keys.has_hash_tag:
            raise InvalidInput(f"{name} is a Redis Cluster. {NEEDS_HASH_TAG}")
        if not _is_primary(info):
            raise InvalidInput(f"{name} is a replica. Point CHORDAL_REDIS_URL at its primary.")
        if int(info.get("redis_version", "7").split(".")[0]) < 7:
            raise InvalidInput(
                f"{name} is version {info['redis_version']}. Chordal needs 7 or later."
            )
        policy = info.get("maxmemory_policy") or await _setting(self._link, "maxmemory-policy")
        if policy not in (None, "noeviction"):
            raise InvalidInput(
                f"{name} has maxmemory-policy {policy}, so it may evict "
                "unfinished tasks or their results. Set maxmemory-policy to noeviction."
            )
        await self._check_rights(has_replicas="state=online" in str(info))
        if (found := int(await self._set_once(self._link.keys.format, str(FORMAT)))) > FORMAT:
            raise InvalidInput(
                f"{name} holds a ledger of format {found}. Upgrade Chordal to read it."
            )
        # Older workers can't read what this one writes, so they must not start.
        if found < FORMAT:
            await upgrade.from_format_1(self._link)
            await self._link.force("SET", self._link.keys.format, str(FORMAT))
        warnings = []
        if not policy:
            warnings.append(f"{name} hides its maxmemory-policy. Make sure that it is noeviction.")
        if setting := await unflushed(self._link, info):
            warnings.append(
                f"{name} has {setting}, so it can forget tasks when it or its machine stops. "
                "For real work, set appendonly yes and appendfsync always."
            )
        return warnings

    async def _check_rights(self, has_replicas: bool) -> None:
        """Try a command of each kind, where it changes nothing, and raise if one is refused.

        Without a right, a script would stop half-way, and Celery would reconnect for ever.
        """
        keys, link = self._link.keys, self._link
        missing, fanout = keys.slot, f"{keys.prefix}/{link.database}."
        lists = f"{keys.queue}chordal.missing", f"{keys.prefix}_kombu.missing"
        channels = keys.events, keys.result, keys.replicated, f"{fanout}celeryev/missing"
        tries: list[Command] = [
            *((removal, missing, "") for removal in ("HDEL", "SREM", "ZREM")),
            *(("LREM", key, 0, "") for key in lists),
            *(("GET", keys.result), ("PEXPIRE", missing, 1), ("TIME",), ("WAIT", 0, 1)),
            *(("EVAL", f"{ALLOW_OOM}return 0", 1, missing), ("MULTI",), ("DISCARD",)),
            *(("PUBLISH", channel, "") for channel in channels),
            *(("SUBSCRIBE", keys.events), ("PSUBSCRIBE", f"{fanout}celery.pidbox")),
        ]
        for command, refusal in await link.refusals(tries):
            if command[0] == "WAIT" and not (has_replicas or refusal.startswith("NOPERM")):
                continue
            on_channel = command[0] in ("PUBLISH", "SUBSCRIBE", "PSUBSCRIBE")
            what = f"{command[0]!s} on the channel {command[1]!s}" if on_channel else command[0]
            advice = "Give its ACL `allchannels` and `+@pubsub`, or see" if on_channel else "See"
            raise InvalidInput(
                f"Redis at {self.address} doesn't let this user run {what!s} ({refusal}). "
                f"{advice} `chordal docs show redis` for the least ACL."
            )

    async def has_archive(self) -> bool:
        return bool(await self._link("EXISTS", self._link.keys.archive))

    async def check_archive(self, identity: str) -> None:
        """Raise if the ledger belongs to another archive. Any worker may archive any task."""
        if await self._set_once(self._link.keys.archive, identity) != identity:
            raise InvalidInput(
                f"Redis at {self.address} belongs to another archive. Give every worker the "
                "same CHORDAL_DATABASE_URL (or, with SQLite, the same CHORDAL_HOME). To change the "
                f"archive on purpose, delete the Redis key {self._link.keys.archive}."
            )

    async def _set_once(self, key: str, value: str) -> str:
        """Set the key unless it has a value, and return the value that it has now."""
        stored = await self._link.force("SET", key, value, "NX", "GET")
        return stored.decode() if stored else value


REMEMBER_SECONDS = 60
"""A replica that has dropped off may be the next primary, so it is still waited for this long."""
LOOK_SECONDS = 1
WAIT_MS = 500
_INFO = ("INFO", "replication")
_TOUCH = ALLOW_OOM + "redis.call('SET', KEYS[1], '', 'EX', 60)"


class Replicas:
    def __init__(self, link: Link) -> None:
        self._link = link
        # WAIT covers only what its own connection has written, and all that came before that.
        # PUBLISH is replicated, but costs no flush and works in a full Redis.
        self._mark: Command = ("PUBLISH", link.keys.replicated, "")
        if link.keys.has_hash_tag:  # A cluster passes messages on by its own bus instead.
            self._mark = ("EVAL", _TOUCH, 1, link.keys.replicated)
        self._online = 0
        """How many replicas kept up with the primary at the last look."""
        self._seen = ("", -math.inf)
        """Which primary last had a replica, and when."""
        self._looked = ("", False, -math.inf)
        """Which primary it was at the last look, whether to wait for a replica, and when."""

    async def look(self) -> None:
        info = await server_info(self._link, "replication")
        self._looked = primary_id(self._link, info), self._expected(info), time.monotonic()

    def _expected(self, info: dict[str, str]) -> bool:
        now, primary = time.monotonic(), info.get("master_replid", "")
        if any("state=online" in value for value in info.values()):
            self._seen = primary, now
        self._online = sum(bool(re.search(r"state=online.*lag=[0-2]\b", v)) for v in info.values())
        return self._seen[0] == primary and now - self._seen[1] < REMEMBER_SECONDS

    async def lasting(self, write: Callable[[], Awaitable[T]]) -> T:
        """Returns when a failover could not undo the write, which must be safe to repeat."""
        if time.monotonic() - self._looked[2] > LOOK_SECONDS:
            await self.look()
        while True:
            primary, replicated, _ = self._looked
            outcome = await write()
            if await (self._copied(primary) if replicated else self._still_leads(primary, 0)):
                return outcome
            await self.look()

    async def _copied(self, primary: str) -> bool:
        """Wait for a replica to have the write. Returns False if another server has taken over."""
        while True:
            info, _, acknowledged = await self._link.pipeline(_INFO, *self._wait(), blocks=True)
            facts = parse_info(info)
            if primary_id(self._link, facts) != primary:
                return False
            if acknowledged or not self._expected(facts):
                return await self._still_leads(primary, acknowledged)

    def _wait(self) -> tuple[Command, Command]:
        wanted = max(1, self._online) if self._link.topology.may_be_deposed(1) else 1
        return self._mark, ("WAIT", wanted, WAIT_MS)

    async def _still_leads(self, primary: str, copies: int) -> bool:
        """Return whether this server is still the primary.

        A replica may lack a write because Sentinel has just promoted that replica.
        """
        if not self._link.topology.may_be_deposed(copies):
            return True
        await self._link.topology.verify()
        return primary_id(self._link, await server_info(self._link, "replication")) == primary

    async def confirm(self, claim: Claim) -> str | None:
        """Wait until a failover could not undo this claim. Returns the replication id of the
        primary that has it, or None if it no longer stands."""
        look = ("HGET", self._link.keys.task + claim.scope.id, f"step:{claim.step}"), _INFO
        stored, info = await self._link.pipeline(*look)
        acknowledged = warned = 0
        while _stands(claim, stored):
            facts = parse_info(info)
            if not _is_primary(facts):  # It was demoted, and its clients have yet to move.
                self._link.close()
                await asyncio.sleep(WAIT_MS / 1000)
                stored, info = await self._link.pipeline(*look)
            elif acknowledged or not self._expected(facts):
                if await self._still_leads(primary := primary_id(self._link, facts), acknowledged):
                    return primary
                (stored, info), acknowledged = await self._link.pipeline(*look), 0
            else:
                stored, info, _, acknowledged = await self._link.pipeline(
                    *look, *self._wait(), blocks=True
                )
                if not (acknowledged or warned):
                    warned = True
                    logger.warning("A call of task %s waits for a Redis replica.", claim.scope.id)
        return None


def _stands(claim: Claim, stored: bytes | None) -> bool:
    step = from_json(stored) if stored else {}
    return (step.get("state"), step.get("token")) == ("running", claim.token)


SUSPECT_SECONDS = 30 * 24 * 3600
PAGE = 500


@dataclass(frozen=True)
class Server:
    id: str
    """Every restart changes it. Empty if the server doesn't say."""
    now: float
    started: int
    promoted: bool
    """Whether it has been a replica, or is a cluster's node, to which the slot may have moved."""
    from_snapshot: bool
    """Whether it may have started from data that lacked the last writes before it."""


@dataclass(frozen=True)
class Marks:
    """Times are seconds since the epoch on Redis's clock, and 0 where there is none."""

    server: str
    """The id of the server that a worker last checked."""
    watermark: float
    """The archive is given each new value, so a ledger with a lower one is an older copy."""
    rollback: float
    """All that the latest older copy held dates from before this."""
    repaired: float
    """The latest `rollback` that a worker has dealt with."""


class Rollbacks:
    def __init__(self, link: Link) -> None:
        self._link, self._keys = link, link.keys

    async def server(self) -> Server:
        info = await server_info(self._link)
        now = await self._link.now()
        # A snapshot is restored by starting with no append-only file and then writing a new one.
        rewritten = info.get("aof_rewrites", "0") != "0" and bool((await self.marks()).server)
        return Server(
            id=info.get("run_id") or info.get("master_replid", ""),
            now=now,
            started=int(now) - int(info.get("uptime_in_seconds", 0)),
            promoted=was_replica(info) or info.get("cluster_enabled") == "1",
            from_snapshot=rewritten or bool(await unflushed(self._link, info)),
        )

    async def marks(self) -> Marks:
        fields = ("HMGET", self._keys.pulse, "server", "watermark", "rollback", "repaired")
        (server, *times), restored = await self._link.pipeline(fields, ("GET", self._keys.restored))
        watermark, rollback, repaired = (float(time or 0) for time in times)
        rollback = max(rollback, float(restored or 0))
        return Marks((server or b"").decode(), watermark, rollback, repaired)

    async def last_at_work(self) -> float:
        """When a worker that did not stop in good order last took from a queue, or else 0."""
        workers, times = set(await self._link("ZRANGE", self._keys.workers, 0, -1)), [0.0]
        async for page in self._link.pages("ZSCAN", self._keys.due, match="taken|*"):
            leases = zip(page[::2], page[1::2], strict=True)
            times += (float(at) / 1000 for name, at in leases if name.split(b"|")[-1] in workers)
        return max(times)

    async def begin_repair(self, rollback: float) -> None:
        """Record a rollback, so that a worker which starts after ours has died repairs it too."""
        await self._raise(rollback=rollback)

    async def end_check(self, server: Server, watermark: float, repaired: float) -> None:
        watermark = max(watermark, server.now)
        await self._raise(watermark=watermark, repaired=repaired)
        await self._link.force("HSET", self._keys.pulse, "server", server.id)

    async def _raise(self, **times: float) -> None:
        rows = [{"field": field, "time": time} for field, time in times.items()]
        await self._link.run("raise_marks", times=rows)

    async def watermark_is_due(self, seconds: float) -> bool:
        """Whether there are tasks, and no worker has advanced the watermark for this long."""
        looks = ("EXISTS", self._keys.live), ("HGET", self._keys.pulse, "watermark"), ("TIME",)
        tasks, watermark, now = await self._link.pipeline(*looks)
        return bool(tasks) and parse_time(now) - float(watermark or 0) >= seconds

    async def advance_watermark(self, archived: float) -> float | None:
        """Returns the new watermark, or None if the ledger's is behind the archive's."""
        advanced = await self._link.run("advance_watermark", archived=archived)
        return float(advanced) if advanced else None

    async def admissions(self) -> AsyncIterator[dict[str, float]]:
        """When each unarchived task was admitted, by id, a page at a time."""
        async for page in self._link.pages("ZSCAN", self._keys.live):
            yield {id.decode(): float(at) for id, at in zip(page[::2], page[1::2], strict=True)}

    async def workflows(self, task_ids: Collection[str]) -> set[str]:
        """The ids of the Celery workflows that these tasks are part of."""
        stored = await self._link.pipeline(
            *(("HGET", self._keys.task + id, "scope") for id in task_ids)
        )
        return {scope.root_id or scope.id for scope in map(Scope.load, filter(None, stored))}

    async def suspect(self, workflows: Collection[str]) -> None:
        """Note that tasks of these workflows may have run, though they have yet to be admitted."""
        ids = iter(workflows)
        while page := list(islice(ids, PAGE)):
            expiry = self._link.forced("EXPIRE", self._keys.suspects, SUSPECT_SECONDS)
            await self._link.pipeline(self._link.forced("SADD", self._keys.suspects, *page), expiry)

    async def is_suspect(self, scope: Scope) -> bool:
        return bool(await self._link("SISMEMBER", self._keys.suspects, scope.root_id or scope.id))

    async def has_suspects(self, rollback: float) -> bool:
        """Whether any task, present or to come, may have got further than the ledger says."""
        older = ("ZCOUNT", self._keys.live, "-inf", f"({rollback}")
        return any(await self._link.pipeline(("EXISTS", self._keys.suspects), older))

    async def replace_hold(self, old: Hold, new: Route, note: str) -> None:
        """Close a hold, unless it has been decided, and have another opened for its step."""
        await self._link.run(
            "replace_hold", id=old.task_id, old=old.id, closing=closing(note), **new.arguments()
        )

"""Every change to a task. Each is one script, safe to repeat, and passes the secret scan."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from math import ceil
from secrets import token_hex
from typing import Any, Self, get_args

from pydantic_core import from_json, to_json

from chordal.config.settings import Settings
from chordal.core import marks
from chordal.core.agent import Agent
from chordal.core.call import CallSpec
from chordal.core.errors import IdInUse, QueueFull
from chordal.core.events import (
    Finished,
    Handed,
    JournalEvent,
    Routed,
    Spent,
    Steered,
    Submitted,
)
from chordal.core.hold import Decision, Hold
from chordal.core.marks import Marks
from chordal.core.quotas import Budget
from chordal.core.secrets import Secrets, of_step, task_secrets
from chordal.core.task import Scope, Task
from chordal.core.task_state import TaskState
from chordal.ledger import celery_messages
from chordal.ledger.accounts import Accounts
from chordal.ledger.batcher import Batcher
from chordal.ledger.catalog import CatalogStore
from chordal.ledger.connection import Link
from chordal.ledger.erasure import Eraser
from chordal.ledger.failover import Health, Replicas, Rollbacks
from chordal.ledger.lease import Lease
from chordal.ledger.notices import Notices
from chordal.ledger.outages import Outages
from chordal.ledger.pauses import Pauses
from chordal.ledger.plugin_state import PluginStates
from chordal.ledger.primary import Primary
from chordal.ledger.queries import Queries
from chordal.ledger.queues import Delivery, Queues
from chordal.ledger.rate_limiter import RateLimiter
from chordal.ledger.recent_tasks import RecentTasks
from chordal.ledger.records import (
    REVOKED_SECONDS,
    Claim,
    Grant,
    LiveCorrelationKey,
    Revoked,
    Route,
    Status,
    closing,
    decode,
    encode,
    overtaking,
)
from chordal.ledger.results import Results
from chordal.ledger.screening import screen, screen_events, screen_hold, screen_json
from chordal.ledger.signals import SignalStore
from chordal.ledger.tenants import TenantStore
from chordal.ledger.timers import Outbox, Timers, Timetable
from chordal.ledger.vectors import Vectors
from chordal.migration import load_call

_CLAIMED_AGAIN, _NO_ROOM = -1, -2


class Ledger:
    """The one way into Redis. Its methods change tasks, and its attributes have the rest."""

    def __init__(self, link: Link, turn_seconds: float = 900, keep_seconds: int = 86400) -> None:
        self._link, self._keys = link, link.keys
        self.accounts = Accounts(link)
        self.catalog = CatalogStore(link)
        self.eraser = Eraser(link)
        self.health = Health(link)
        self.notices = Notices(link)
        self.outages = Outages(link)
        self.outbox = Outbox(link)
        self.pauses = Pauses(link)
        self.plugins = PluginStates(link)
        self.primary = Primary(link)
        self.queries = Queries(link)
        self.signals = SignalStore(link, lambda: self.secrets)
        self.queues = Queues(link)
        self.rate_limiter = RateLimiter(link)
        self.replicas = Replicas(link)
        self.results = Results(link)
        self.rollbacks = Rollbacks(link)
        self.tenants = TenantStore(link)
        self.timers = Timers(link)
        self.timetable = Timetable(link)
        self.vectors = Vectors(link)
        self.worker = token_hex(6)
        self.lease = Lease(link, self.worker)
        self._secrets = Secrets()
        self.notifies = False
        """Whether the project has receivers of notifications."""
        self.turn_ms = int(turn_seconds * 1000)
        self._keep_seconds = keep_seconds
        self._claims = count()
        self._recent = RecentTasks()
        self._call_results = Batcher(self._finish_calls)

    @classmethod
    def connect(cls, settings: Settings, patience: float = 0, turn_seconds: float = 900) -> Self:
        """Make a ledger that connects on first use, and waits out `patience` s of an outage."""
        link = Link(settings.redis_url or "redis://unset.invalid", patience, settings.redis_prefix)
        return cls(link, turn_seconds, settings.result_seconds)

    @property
    def secrets(self) -> Secrets:
        """The worker's secrets and, within a step, those of its task."""
        return of_step.get() or self._secrets

    @secrets.setter
    def secrets(self, secrets: Secrets) -> None:
        self._secrets = secrets

    def _claimed_scope(self, stored: bytes) -> Scope:
        """Load a claimed step's scope, and redact its task's secrets from here on."""
        scope = Scope.load(stored)
        of_step.set(self._secrets.with_task(scope.secrets) if scope.secrets else None)
        return scope

    def close(self) -> None:
        self._link.close()

    def set_patience(self, seconds: float) -> None:
        self._link.patience = seconds

    @property
    def breaks(self) -> int:
        """How often a connection has failed. After each, a reply or more may have been lost."""
        return self._link.breaks

    async def now(self) -> float:
        """Redis's time, which is the only one that decides when anything is due or has expired."""
        return await self._link.now()

    def delivery(self) -> Delivery:
        return Delivery(self._link, self.worker, self.turn_ms)

    def outbox_as(self, kind: type[Outbox]) -> Outbox:
        """Return the outbox as a subclass, such as one that reports to telemetry."""
        return kind(self._link)

    async def submit(self, task: Task, scope: Scope, started: Status, message: bytes) -> None:
        """Take a task in and queue its first turn. A full Redis refuses."""
        admission = self._admission(task, scope, started)
        if (limit := await self._link.run("submit", **admission, message=message)) is not None:
            raise _queue_full(scope, limit)

    async def admit(
        self, task: Task, scope: Scope, started: Status, deliver: bytes = b""
    ) -> tuple[Claim, TaskState] | Revoked | None:
        """Take in a task whose message has arrived, if it is new, and claim its first turn.
        Raises `IdInUse` if a task with its id has ended, or came from another message."""
        token = self._token()
        match await self._link.run(
            "admit",
            **self._admission(task, scope, started),
            deliver=deliver,
            message_id=task.message_id,
            worker=self.worker,
            token=token,
            timeout=self.turn_ms,
            turn=scope.tenant and celery_messages.turn(scope, "1").message,
        ):
            case [b"used"] if task.message_id:
                raise IdInUse(task.id)
            case [b"claimed", stored]:
                return await self.claim_turn(task.id, "1", Grant(token, task.id, "1", stored))
            case [b"full", limit]:
                raise _queue_full(scope, limit)
            case [b"revoked", by]:
                return Revoked(by.decode())
        return None

    def _admission(self, task: Task, scope: Scope, started: Status) -> dict[str, Any]:
        values = {bond: getattr(task.request, bond, None) for bond in get_args(LiveCorrelationKey)}
        values["origin"] = task.origin and task.origin.id
        bonds = [
            self._keys.bond(scope.tenant, bond, value, scope.user)
            for bond, value in values.items()
            if value
        ]
        return {
            "id": task.id,
            "scope": scope.dump(),
            "tenant": scope.tenant or "",
            "priority": scope.priority,
            "agent": task.agent.name,
            "bonds": to_json(bonds),
            "events": encode([Submitted(task, scope.trace)]),
            "seconds": task.limits.seconds or 0,
            "started": started.value,
        }

    async def spawn(
        self,
        claim: Claim,
        event: JournalEvent,
        wake: Route,
        child: Task,
        scope: Scope,
        started: Status,
        message: bytes,
    ) -> None:
        """Admit a running call's subtask, and give the call up until the subtask ends."""
        route = wake.arguments()
        await self._link.run(
            "spawn",
            parent=claim.scope.id,
            name=claim.step,
            token=claim.token,
            parent_events=encode([event]),
            step=route["step"],
            call=route["call"],
            queue=wake.to,
            wake=wake.message,
            **self._admission(child, scope, started),
            message=message,
        )

    async def attach(self, task_id: str, deliver: bytes) -> None:
        await self._link.run("attach", id=task_id, message=deliver)

    async def claim_turn(
        self, task_id: str, step: str, grant: Grant | None = None
    ) -> tuple[Claim, TaskState] | None:
        """Claim a turn, unless the claim came with its message."""
        grant = grant or await self._claim(task_id, step, self._token())
        while grant:
            scope, marked, entries, start, budget, now = grant.stored
            if progress := self._recent.extend(task_id, start, entries):
                scope = self._claimed_scope(scope)
                limit = (Budget.load(budget), now / 1000) if budget else None
                return Claim(scope, step, grant.token, _decoded(marked), limit), progress
            # A repeat gets the whole journal.
            grant = await self._claim(task_id, step, grant.token)
        return None

    async def claim_call(
        self, task_id: str, step: str, grant: Grant | None = None
    ) -> tuple[Claim, CallSpec] | None:
        if not (grant := grant or await self._claim(task_id, step, self._token())):
            return None
        scope, marked, call = grant.stored
        claim = Claim(self._claimed_scope(scope), step, grant.token, _decoded(marked))
        return claim, load_call(call)

    async def _claim(self, task_id: str, step: str, token: str) -> Grant | None:
        stored = await self._link.run(
            "claim", id=task_id, name=step, worker=self.worker, token=token, timeout=self.turn_ms
        )
        return Grant(token, task_id, step, stored) if stored else None

    def _token(self) -> str:
        return f"{self.worker}-{next(self._claims)}"

    async def dispatch(
        self, claim: Claim, events: Sequence[JournalEvent], members: Sequence[Route], body: Route
    ) -> bool:
        """End a turn with a chord. With no members, its body starts at once."""
        members = await self._with_holds_dated(members)
        await self._hand(claim, events)
        stood = await self._link.run(
            "dispatch",
            **claim.arguments(),
            events=screen_events(self.secrets, events),
            body_step=body.step,
            body=body.message,
            members=[member.arguments() for member in members],
        )
        return bool(stood)

    async def _with_holds_dated(self, routes: Sequence[Route]) -> Sequence[Route]:
        """Start each hold's time at Redis's now, whatever this worker's clock says."""
        if not any(route.hold for route in routes):
            return routes
        now = datetime.fromtimestamp(await self._link.now(), UTC)
        return [
            replace(route, hold=route.hold.opened_at(now)) if route.hold else route
            for route in routes
        ]

    async def _hand(self, claim: Claim, events: Sequence[JournalEvent]) -> None:
        """Name the task's new agent before its next turn exists, which a pause may stop."""
        for event in events:
            if isinstance(event, (Handed, Routed)):
                name = event.agent.name
                deadline = int(1000 * (event.deadline or 0)) if isinstance(event, Routed) else 0
                await self._link.run("hand", **claim.arguments(), agent=name, deadline=deadline)

    async def requeue(
        self,
        claim: Claim,
        route: Route,
        events: Sequence[JournalEvent] = (),
        delay: float = 0,
        lines: Sequence[str] = (),
        last: bool = False,
        unless_overtaken: bool = False,
    ) -> bool:
        """Give a step up, to run again after `delay` or when one of `lines` releases it. With
        `last`, steps that join those lines later go first. False if the claim no longer stands."""
        await self._hand(claim, events)
        (route,) = await self._with_holds_dated([route])
        if route.hold:
            hold, redacted = screen_hold(self.secrets, route.hold)
            route, events = replace(route, hold=hold), [*events, *redacted]
        stood = await self._link.run(
            "requeue",
            **{**route.arguments(), **claim.arguments()},
            events=screen_events(self.secrets, events),
            marks=_encoded(marks.of_hold(route.hold) if route.hold else None),
            delay=ceil(delay * 1000),
            last=last,
            unless_overtaken=unless_overtaken,
            lines=lines,
        )
        return bool(stood)

    async def say(self, task_id: str, event: Steered, agent: Agent) -> bool:
        """Record a message, once for each key. False unless this agent has the task under way."""
        found = await self.queries.step(task_id, "")
        secrets = task_secrets(found[0].secrets if found else {})  # It is kept as a prompt is.
        outcome = await self._link.run(
            "say",
            id=task_id,
            events=screen_events(secrets, [event]),
            ticket=event.key,
            agent=agent.name,
            overtaking=overtaking(event.by, agent.uses_model),
        )
        return bool(outcome == 1)

    async def overtake(self, claim: Claim, body: Route, by: str) -> None:
        """Have the holds of the chord that this turn is about to send close as they open."""
        closes = overtaking(by, is_read_next=False)
        await self._link.run(
            "overtake", **claim.arguments(), body_step=body.step, overtaking=closes
        )

    async def park(self, task_id: str, step: str, changed: Hold | None = None) -> None:
        """Open a step's hold. `changed` takes its place, if that is still the same hold."""
        other = {"changed": changed.dump(), "changed_id": changed.id} if changed else {}
        await self._link.run("park", id=task_id, name=step, notifies=self.notifies, **other)

    async def decide(
        self, hold: Hold, decision: Decision, then: JournalEvent | Route
    ) -> Decision | None:
        """End the held call with a result, or release the step. Returns the decision that
        stands, or None if the task has left the ledger."""
        if isinstance(then, JournalEvent):
            action = {"result": encode([then])}
        else:
            action = {"call": then.call.dump() if then.call else b"", "message": then.message}
        stands = await self._link.run(
            "decide",
            id=hold.task_id,
            name=hold.step,
            hold=hold.id,
            decision=decision.model_dump_json(exclude={"hold_id"}, exclude_defaults=True),
            marks=_encoded(marks.of_decision(hold, decision)),
            **action,
        )
        return Decision.load(stands) if stands else None

    async def finish_call(
        self,
        task_id: str,
        result: JournalEvent,
        token: str = "",
        new_marks: Marks | None = None,
        shorter: Callable[[], Awaitable[JournalEvent]] | None = None,
    ) -> bool:
        """Record a call's result. Returns False if `token` is not of the step's latest claim.

        `shorter` gives the event to record instead if the journal has no room for this one.
        """
        row = {"id": task_id, "name": result.step, "token": token, "marks": _encoded(new_marks)}

        def record(event: JournalEvent, can_cut: bool) -> Awaitable[int]:
            events = screen_events(self.secrets, [event])
            return self._call_results.add(row | {"events": events, "can_cut": can_cut})

        if (outcome := await record(result, bool(shorter))) == _NO_ROOM and shorter:
            outcome = await record(await shorter(), False)
        return outcome != _CLAIMED_AGAIN

    async def _finish_calls(self, rows: list[dict[str, Any]]) -> list[int]:
        closed = closing("the call's result came after all")
        outcomes: list[int] = await self._link.run("finish_call", closing=closed, results=rows)
        return outcomes

    async def mark(self, task_id: str, new_marks: Marks) -> None:
        """Add to the marks of a task's family."""
        await self._link.run("mark", id=task_id, marks=_encoded(new_marks))

    async def finish(
        self,
        task_id: str,
        events: Sequence[JournalEvent],
        status: Status,
        claim: Claim | None = None,
        afterwards: bytes = b"",
    ) -> bool:
        self._recent.forget(task_id)
        stood = await self._link.run(
            "finish",
            id=task_id,
            name=claim and claim.step,
            token=claim and claim.token,
            events=screen_events(self.secrets, events),
            closing=closing("the task ended"),
            result=screen_json(self._secrets, status.value),
            keep=self._keep_seconds,
            afterwards=afterwards,
        )
        return bool(stood)

    async def edit(
        self, claim: Claim, edits: Mapping[int, JournalEvent], events: Sequence[JournalEvent]
    ) -> None:
        """Replace the journal's events at these positions, and record more."""
        if secrets := self.secrets.of_task:
            edits = {position: screen(secrets, event) for position, event in edits.items()}
        stored = await self._link("LRANGE", self._keys.journal + claim.scope.id, 0, -1)
        positions, entries = count(), []
        for position, entry in enumerate(stored):
            old = {next(positions): event for event in decode([entry])}
            if not edits.keys().isdisjoint(old):
                new = encode(edits.get(at, event) for at, event in old.items())
                entries.append({"position": position, "events": new})
        more = screen_events(self.secrets, events)
        await self._link.run("edit", **claim.arguments(), events=more, entries=entries)

    async def add_late_usage(self, claim: Claim, spent: Sequence[Spent]) -> None:
        """Count what a turn had used when its task was ended from outside."""
        last = await self._link("LINDEX", self._keys.journal + claim.scope.id, -1)
        match decode([last] if last else []):
            case [*events, Finished(outcome) as ending]:
                usage = sum((each.usage for each in spent), outcome.usage)
                ending = ending.replace(outcome=outcome.replace(usage=usage))
                amended = encode([*events, *spent, ending])
                await self._link.run("amend", id=claim.scope.id, token=claim.token, events=amended)

    async def revoke(self, task_id: str, by: str) -> bool:
        """Mark a task that has yet to be admitted. False if it has been."""
        return bool(await self._link.run("revoke", id=task_id, by=by, keep=REVOKED_SECONDS))

    async def unrevoke(self, task_id: str) -> None:
        await self._link("DEL", self._keys.revoked + task_id)

    async def set_status(self, status: Status) -> None:
        key = self._keys.result + status.task_id
        store = self._link.forced("SET", key, status.value, "EX", self._keep_seconds)
        await self._link.pipeline(store, ("PUBLISH", key, status.value))

    async def note(self, task_id: str, event: JournalEvent) -> None:
        events = screen_events(self.secrets, [event])
        await self._link.run(
            "note", id=task_id, events=events, step=event.step, ticket=self._token()
        )

    def stream(self, task_id: str, piece: bytes) -> None:
        """Tell whoever listens now, and store nothing."""
        self._link.tell("PUBLISH", self._keys.events + task_id, piece)

    async def claimed(self, queues: Sequence[str]) -> dict[str, str]:
        """This worker's claims that stand: by token, `TOKEN|STEP|TASK`."""
        found = map(
            bytes.decode, await self._link.run("claimed", worker=self.worker, queues=queues)
        )
        return {subject.partition("|")[0]: subject for subject in found}

    async def disowned(self, claims: Sequence[Claim]) -> set[str]:
        """The tokens of the claims that were cancelled, timed out or given to another worker."""
        rows = [claim.arguments() for claim in claims]
        return {token.decode() for token in await self._link.run("disowned", claims=rows)}


def _queue_full(scope: Scope, limit: int) -> QueueFull:
    return QueueFull(
        f"The tenant {scope.tenant!r} has reached its limit of {limit} queued tasks, so this one "
        "was not accepted. Send it again later."
    )


def _encoded(new_marks: Marks | None) -> bytes:
    return to_json(new_marks) if new_marks else b""


def _decoded(stored: bytes) -> Marks:
    return from_json(stored) if stored else {}

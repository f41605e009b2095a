"""Approvals: the ruling on each call, the hold that may follow, and the decision that ends it."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

from chordal.concurrency import call_user_code
from chordal.core import journal
from chordal.core.agent import own_hooks
from chordal.core.approval import MOVED, Moved
from chordal.core.blast_radius import Review
from chordal.core.call import Answer, Arguments, Call, CallSpec, Result
from chordal.core.capability import Capability, Definition, Footprint
from chordal.core.errors import (
    CallError,
    Code,
    Conflict,
    InvalidInput,
    TaskFailed,
    unknown,
)
from chordal.core.events import Called, JournalEvent, Returned
from chordal.core.hold import EXPIRY, Decision, Hold, HoldFilter, Verdict
from chordal.core.hook import Hook, Turn, overrides, returned
from chordal.core.model import ModelReply, RequestedCall
from chordal.core.permissions import UNRESTRICTED, Permissions
from chordal.core.policy import Policy, Ruling
from chordal.core.secrets import has_mark, task_secrets
from chordal.core.task import Scope
from chordal.engine import approvers
from chordal.engine.moves import Chord
from chordal.engine.stores import Stores
from chordal.ledger import celery_messages
from chordal.ledger.records import Route
from chordal.ledger.screening import screen
from chordal.process import exit_if_forked

if TYPE_CHECKING:
    from chordal.plugin import Setup

MAX_CALLS = 2000
_ALL = 2**31


def spec_of(
    permissions: Permissions, definition: Definition, arguments: Arguments, **fields: Any
) -> CallSpec:
    if permissions is not UNRESTRICTED:
        fields["bounds"] = permissions.sparse()
    return CallSpec(
        capability=definition.name, arguments=arguments, definition=definition.hash, **fields
    )


def permissions_of(spec: CallSpec) -> Permissions:
    return Permissions.load(spec.bounds) if spec.bounds else UNRESTRICTED


def hold_route(
    scope: Scope,
    step: str,
    spec: CallSpec,
    definition: Definition,
    policy: Policy,
    **fields: object,
) -> Route:
    """The route of a call that must wait for a person."""
    call = {"capability": spec.capability, "arguments": definition.with_defaults(spec.arguments)}
    if fields["kind"] != "question":
        fields |= policy.approver_rule(spec.capability).of_hold(scope.user)
    seconds = permissions_of(spec).hold_seconds(policy)
    hold = Hold.open(scope, step, seconds, definition=definition.hash, **call | fields)
    return celery_messages.held(scope, celery_messages.call(scope, step, spec, definition), hold)


def refuse(turn: Turn, step: str, why: str, invalid: bool = False) -> None:
    """Record an error as the result of a call that can't run. It stays out of the chord."""
    turn.add(Returned.of(Result.of(why, error=True), step).replace(invalid=invalid))


def problem_with_call(
    call: RequestedCall, reply: ModelReply, offered: Collection[str]
) -> str | None:
    """Say why a model's call can't run, if the reply itself shows that."""
    if call.name not in offered:
        return unknown("capability", call.name, offered)
    if reply.finish == "truncated":
        return "Your reply was cut off, so this call did not run. Send less at once."
    return f"Invalid arguments: {call.problem}" if call.problem else None


class CallRouter:
    def __init__(self, stores: Stores, policy: Policy) -> None:
        self._stores = stores
        self._policy = policy

    async def chord(self, turn: Turn, reply: ModelReply) -> Chord:
        if len(reply.calls) > MAX_CALLS:
            raise TaskFailed(
                f"The model made {len(reply.calls)} calls; the limit is {MAX_CALLS}.",
                code=Code.SIZE_LIMIT,
            )
        definitions = await self._stores.catalog.definitions([*turn.progress.callable.values()])
        offered = {definition.wire_name: definition for definition in definitions}
        names = {event.capability for event in turn.progress.find(Called)}
        names.update(offered[call.name].name for call in reply.calls if call.name in offered)
        used = tuple(name for name in turn.progress.callable if name in names)
        members = []
        for position, call in enumerate(reply.calls):
            step = journal.call_step(turn.number, position)
            definition = offered.get(call.name)
            name = definition.name if definition else call.name
            arguments = definition.coerced(call.arguments) if definition else call.arguments
            turn.add(Called(name, arguments, step=step))
            routed = problem_with_call(call, reply, offered) or self.route(
                turn, step, offered[call.name], arguments, used=used
            )
            if isinstance(routed, Route):
                members.append(routed)
            else:
                invalid = definition and (call.problem or definition.problem_with(arguments))
                refuse(turn, step, routed, bool(invalid) and reply.finish != "truncated")
        return Chord(members)

    def route(
        self, turn: Turn, step: str, definition: Definition, arguments: Arguments, **fields: Any
    ) -> Route | str:
        """Return the call's route, or the reason why it can't run.

        `fields` are for its `CallSpec`.
        """
        scope, permissions = turn.scope, turn.progress.permissions
        # Deferred arguments are checked by the worker that fills them in.
        if not fields.get("deferred") and (problem := definition.problem_with(arguments)):
            return f"Invalid arguments: {problem}"
        ruling = permissions.rule(self._policy, definition)
        if ruling.action == "deny":
            return f"This call is not allowed: {ruling.reason}."
        spec = spec_of(permissions, definition, arguments, **fields)
        mark = turn.marks.get(definition.name)
        reason = spec.approval.reason_to_hold(definition.hash, ruling.asks, mark)
        if reason and not (definition.reviews or permissions.hooks):
            spec = spec.replace(approval=spec.approval.after_hold(None))
            why = {"kind": "approval", "reason": reason}
            return hold_route(scope, step, spec, definition, self._policy, **why)
        return celery_messages.call(scope, step, spec, definition)


async def open_holds(stores: Stores, filter: HoldFilter) -> list[Hold]:
    """List the open holds that match the filter, oldest first."""
    return [await approvers.with_progress(stores, hold) for hold in await _open(stores, filter)]


async def _open(stores: Stores, filter: HoldFilter) -> list[Hold]:
    if filter.task_id is None and filter.user is None:
        return await stores.queries.open_holds(filter.tenant, filter.offset, filter.limit)
    if filter.task_id is None:
        holds = await stores.queries.open_holds(filter.tenant, 0, _ALL)
    else:
        holds = await _holds_under(stores, filter.task_id)
    holds = [hold for hold in holds if filter.admits(hold)]
    return holds[filter.offset : filter.offset + filter.limit]


async def _holds_under(stores: Stores, task_id: str) -> list[Hold]:
    """List the open holds of a task and of all its subtasks."""
    if not (progress := await stores.queries.task(task_id)):
        return []
    holds = progress.open_holds
    for child in progress.open_subtasks:
        holds += await _holds_under(stores, child)
    return holds


async def decide(stores: Stores, verdict: Verdict, fields: dict[str, Any]) -> Decision:
    """Decide a hold. A repeat changes nothing, and a different decision raises `Conflict`."""
    if verdict == "approved":  # Its call waits for a replica, so a lost one is only asked again.
        return await _decide(stores, verdict, fields)
    return await stores.replicas.lasting(lambda: _decide(stores, verdict, fields))


async def _decide(stores: Stores, verdict: Verdict, fields: dict[str, Any]) -> Decision:
    if verdict not in ("approved", "denied", "answered"):
        raise InvalidInput(f"A verdict is approved, denied or answered, not {verdict!r}.")
    now = await _now(stores)
    decision = Decision.parse(fields | {"verdict": verdict, "at": now}, "The decision")
    if decision.also_by or decision.missing:
        raise InvalidInput("The decision: each person gives their own, so it takes no `also_by`.")
    hold, stands = await stores.hold(decision.hold_id)
    decision = await _without_secrets(stores, hold, decision)
    if decision.arguments == hold.arguments:
        decision = decision.replace(arguments=None)
    if decision.arguments is not None and hold.definition:
        definition = await stores.catalog.definition(hold.definition)
        decision = decision.replace(arguments=definition.coerced(decision.arguments))
    if not stands:
        stands = await _apply(
            stores, hold, decision if now < hold.expires_at else _expiry(hold, now)
        )
    if stands.verdict != "pending" and not stands.repeats(decision):
        edited = ", with other arguments or another value" if stands.verdict == verdict else ""
        raise Conflict(f"Hold {hold.id} was already {stands} ({stands.at:%F %T} UTC){edited}.")
    return stands


async def _without_secrets(stores: Stores, hold: Hold, decision: Decision) -> Decision:
    """Redact the task's secrets, which a person may have pasted into an answer or a note."""
    has_text = decision.note or decision.value
    found = await stores.queries.step(hold.task_id, hold.step) if has_text else None
    if not (found and found[0].secrets):
        return decision
    secrets = task_secrets(found[0].secrets)
    return decision.replace(
        note=screen(secrets, decision.note), value=screen(secrets, decision.value)
    )


async def expire(stores: Stores, hold_id: str) -> None:
    hold, decision = await stores.hold(hold_id)
    if not decision:
        await _apply(stores, hold, _expiry(hold, await _now(stores)))


async def _now(stores: Stores) -> datetime:
    return datetime.fromtimestamp(await stores.ledger.now(), UTC)


def _expiry(hold: Hold, now: datetime) -> Decision:
    return Decision(hold_id=hold.id, verdict="denied", by=EXPIRY, at=now)


async def _apply(stores: Stores, hold: Hold, decision: Decision) -> Decision:
    _check(hold, decision)
    if decision.verdict == "approved" and hold.people > 1:
        decision = await approvers.counted(stores, hold, decision)
        if decision.missing:  # Unless someone has denied it meanwhile.
            return (await stores.hold(hold.id))[1] or decision
    then = await _consequence(stores, hold, decision)
    stands = await stores.ledger.decide(hold, decision, then) if then else None
    if not stands:  # Another decision came first.
        _, stands = await stores.hold(hold.id)
    assert stands, "a hold whose step is gone has a decision"
    return stands


def _check(hold: Hold, decision: Decision) -> None:
    approvers.check(hold, decision)
    if decision.verdict == "approved" and hold.kind == "question":
        raise InvalidInput(f"Hold {hold.id} is a question. Answer it or deny it.")
    if decision.verdict == "answered" and hold.kind == "approval":
        raise InvalidInput(f"Hold {hold.id} is an approval. Approve it or deny it.")
    if decision.arguments is not None and not hold.definition:
        raise InvalidInput(f"Hold {hold.id} is for a whole task or plan, which can't be edited.")


async def _consequence(
    stores: Stores, hold: Hold, decision: Decision
) -> JournalEvent | Route | None:
    """The result that ends the held call, or the route that releases the step."""
    if not (found := await stores.queries.step(hold.task_id, hold.step)):
        return None
    scope, spec = found
    if not journal.is_call(hold.step):
        return celery_messages.turn(scope, hold.step)
    if hold.kind == "question" and spec and spec.state is not None:
        verdict = "expired" if decision.by == EXPIRY else decision.verdict
        answer = Answer.load({"verdict": verdict, "value": decision.value, "by": decision.by})
        definition = await stores.catalog.definition(spec.definition)
        spec = spec.replace(answer=answer, unserved_since=None)
        return celery_messages.call(scope, hold.step, spec, definition)
    if decision.verdict != "approved":
        planned = bool(spec and spec.purpose == "plan")
        return Returned.of(_result(hold, decision), hold.step, typed=planned)
    if not spec:
        return None
    definition = await stores.catalog.definition(spec.definition)
    arguments = spec.arguments if decision.arguments is None else decision.arguments
    if not spec.deferred and (problem := definition.problem_with(arguments)):
        raise InvalidInput(f"The edited arguments don't fit {definition.name}: {problem}")
    replaced = None if decision.arguments is None else spec.arguments
    approval = spec.approval.after_approval(decision.by, spec.definition, replaced)
    spec = spec.replace(arguments=arguments, approval=approval, unserved_since=None)
    return celery_messages.call(scope, hold.step, spec, definition)


def _result(hold: Hold, decision: Decision) -> Result:
    if decision.verdict == "answered":
        return Result.of(decision.value)
    if hold.kind == "interrupted":
        text = f"The call was interrupted and its outcome is unknown. A rerun was {decision}"
        return replace(Result.of(text, error=True), in_doubt=True)
    text = f"The {'question' if hold.kind == 'question' else 'call'} was {decision}"
    return Result.of(text, error=True)


class HeldCall(NamedTuple):
    """A call that must wait for a person, and what the person is shown."""

    spec: CallSpec
    reason: str
    preview: str | None


class CallReviewer:
    def __init__(self, setup: "Setup") -> None:
        # Clients import this module too, and should not load YAML and the plug-ins' API for it.
        from chordal.engine.hooks import UserCode

        self._setup = setup
        self._policy = setup.project.config.policy
        self._code = UserCode(setup.settings, setup.project)

    def hooks(self, spec: CallSpec) -> Sequence[Hook]:
        """Return the call's hooks: the task's first, so that the plug-ins' see their changes."""
        if not spec.bounds:
            return self._setup.hooks
        own = own_hooks(permissions_of(spec).hooks)  # The others only see turns.
        return [*map(self._code.hook, own), *self._setup.hooks]

    def vet(
        self,
        capability: Capability,
        spec: CallSpec,
        call: Call,
        mark: str | None,
        raised: list[BaseException],
    ) -> CallSpec | HeldCall | Review:
        """Return the call as it may run, or its hold, or the review that a plan asked for.

        Raises `CallError` if the call may never run. An exception that only makes the call wait
        for a person is added to `raised`.
        """
        # A call that is under way was ruled on already, but its approval was for one definition.
        if spec.state is not None and not spec.approval.is_outdated(spec.definition):
            return spec
        with exit_if_forked():
            if spec.state is None:
                spec = self._hooked(capability, spec, call)
            if spec.purpose == "review":
                return self._review(capability, spec, call, raised)
            ruling = self._rule(capability, spec, call, raised)
            if ruling.action == "deny":
                raise CallError(f"This call is not allowed: {ruling.reason}.")
            approval = spec.approval
            if approval.granted and self._has_moved(capability, spec, call):
                approval = approval.after_move()
            if not (reason := approval.reason_to_hold(spec.definition, ruling.asks, mark)):
                return spec
            arguments = capability.for_approval(spec.arguments)
            preview, digest = self._look(capability, arguments, call)
            spec = spec.replace(arguments=arguments, approval=approval.after_hold(digest))
            return HeldCall(spec, reason, preview)

    def recheck(self, capability: Capability, spec: CallSpec, call: Call) -> None:
        if self._has_moved(capability, spec, call):
            raise Moved(MOVED)

    def _hooked(self, capability: Capability, spec: CallSpec, call: Call) -> CallSpec:
        """Run the `before_call` hooks.

        They may always stop a call. They may change its arguments only until a person has been
        shown them.
        """
        hooks = [hook for hook in self.hooks(spec) if overrides(hook, "before_call")]
        if not hooks:
            return spec
        arguments = deepcopy(spec.arguments)  # A hook may change them in place.
        for hook in hooks:
            changed = call_user_code(hook.before_call, call, arguments)
            arguments = returned(hook.before_call, changed, dict)
        if spec.approval.arguments_final or arguments == spec.arguments:
            return spec.replace(approval=spec.approval.after_hooks(changed=False))
        if problem := capability.definition.problem_with(arguments):
            raise CallError(f"A hook made the arguments invalid: {problem}")
        return spec.replace(arguments=arguments, approval=spec.approval.after_hooks(changed=True))

    def _rule(
        self, capability: Capability, spec: CallSpec, call: Call, raised: list[BaseException]
    ) -> Ruling:
        arguments, covers = spec.arguments, capability.covers
        if capability.check:
            capability.check(arguments)
        try:
            with exit_if_forked():
                ask = capability.ask
                opinion = ask and ask(call, arguments)
        except CallError:
            raise
        except Exception as error:
            raised.append(error)
            opinion = f"its `ask` raised {type(error).__name__}: {error}"
        if not opinion and capability.definition.effect != "read" and has_mark(arguments):
            opinion = "its arguments hold the mark of a redacted secret, not the real value"
        return permissions_of(spec).rule(
            self._policy,
            capability.definition,
            opinion,
            lambda text: covers(text, arguments) if covers else False,
        )

    def _review(
        self, capability: Capability, spec: CallSpec, call: Call, raised: list[BaseException]
    ) -> Review:
        spec = spec.replace(arguments=capability.for_approval(spec.arguments))
        ruling = self._rule(capability, spec, call, raised)
        return Review(
            action=ruling.action,
            reason=ruling.reason,
            arguments=spec.arguments,
            footprint=_footprint(capability, spec.arguments, call),
            preview=self._preview(capability, spec.arguments, call),
        )

    def _has_moved(self, capability: Capability, spec: CallSpec, call: Call) -> bool:
        """Say whether the call's hold would now show something other than it did."""
        if not (shown := spec.approval.shown):
            return False
        if shown.arguments is None:
            return self._look(capability, spec.arguments, call)[1] != shown.hash
        try:  # An edit changes the preview by itself, so look again at what was previewed.
            return self._look(capability, shown.arguments, call)[1] != shown.hash
        except CallError:
            return True

    def _look(
        self, capability: Capability, arguments: Arguments, call: Call
    ) -> tuple[str | None, str | None]:
        """Return the call's preview, and a digest of all that an approval would rest on."""
        if not (capability.preview or capability.touches):
            return None, None
        preview = self._preview(capability, arguments, call)
        version = _footprint(capability, arguments, call).version
        return preview, sha256(ascii((preview, version)).encode()).hexdigest()[:32]

    def _preview(self, capability: Capability, arguments: Arguments, call: Call) -> str | None:
        return capability.preview(call, arguments) if capability.preview else None


def _footprint(capability: Capability, arguments: Arguments, call: Call) -> Footprint:
    touched = capability.touches(call, arguments) if capability.touches else ()
    if isinstance(touched, Footprint):
        return touched
    return Footprint(touches=(touched,) if isinstance(touched, str) else (*touched,))

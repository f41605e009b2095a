"""From the calls that a model asks for to the members of a chord."""

from chordal import wire
from chordal.core import journal
from chordal.core.call import Arguments, CallSpec, Result
from chordal.core.capability import Definition
from chordal.core.errors import TaskFailed, unknown
from chordal.core.hold import Hold
from chordal.core.hook import Turn
from chordal.core.model import Reply
from chordal.core.policy import Policy
from chordal.core.task import Scope
from chordal.engine.moves import Chord
from chordal.engine.stores import Stores
from chordal.ledger.transitions import Route

MAX_CALLS = 2000


def holding(
    scope: Scope,
    step: str,
    spec: CallSpec,
    definition: Definition,
    policy: Policy,
    **fields: object,
) -> Route:
    """The route of a call that must wait for a person."""
    call = {"capability": spec.capability, "arguments": spec.arguments}
    hold = Hold.open(scope, step, policy.hold_seconds, definition=definition.hash, **call | fields)
    return wire.held(scope, wire.call(scope, step, spec, definition), hold)


class Dispatch:
    def __init__(self, stores: Stores, policy: Policy) -> None:
        self._stores = stores
        self._policy = policy

    def chord(self, turn: Turn, reply: Reply) -> Chord:
        """A call that can't run gets its result here, and is no member."""
        if len(reply.calls) > MAX_CALLS:
            raise TaskFailed(f"The model made {len(reply.calls)} calls; the limit is {MAX_CALLS}.")
        definitions = self._stores.catalog.definitions([*turn.progress.offered.values()])
        offered = {definition.wire_name: definition for definition in definitions}
        members = []
        for position, call in enumerate(reply.calls):
            step = journal.call_step(turn.number, position)
            definition = offered.get(call.name)
            name = definition.name if definition else call.name
            turn.record(journal.CALLED, {"capability": name, "arguments": call.arguments}, step)
            routed: Route | str
            if not definition:
                routed = unknown("capability", call.name, offered)
            elif reply.finish == "truncated":
                routed = "Your reply was cut off, so this call did not run. Send less at once."
            elif call.problem:
                routed = f"Invalid arguments: {call.problem}"
            else:
                routed = self.route(turn.scope, step, definition, call.arguments)
            if isinstance(routed, Route):
                members.append(routed)
            else:
                turn.record(journal.RETURNED, Result.of(routed, error=True).data(), step)
        return Chord(members)

    def route(
        self, scope: Scope, step: str, definition: Definition, arguments: Arguments
    ) -> Route | str:
        """Where a call goes, or why it goes nowhere."""
        if problem := definition.problem_with(arguments):
            return f"Invalid arguments: {problem}"
        ruling = self._policy.rule(definition)
        if ruling.action == "deny":
            return f"This call is not allowed: {ruling.reason}."
        spec = CallSpec(capability=definition.name, arguments=arguments, definition=definition.hash)
        if ruling.action == "ask" and not definition.reviews:
            fields = {"kind": "approval", "reason": ruling.reason}
            return holding(scope, step, spec, definition, self._policy, **fields)
        return wire.call(scope, step, spec, definition)

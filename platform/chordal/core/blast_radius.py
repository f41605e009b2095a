"""A plan's blast radius, and whether it runs unasked. Preview and decision both come from here."""

from collections.abc import Mapping
from textwrap import indent

from pydantic_core import to_json

from chordal.core.approval import joined
from chordal.core.call import Arguments
from chordal.core.capability import Definition, Effect, Footprint
from chordal.core.permissions import Permissions
from chordal.core.plan import Plan, PlannedCall
from chordal.core.policy import Action, Policy, Ruling
from chordal.core.record import Record


class Review(Record):
    """What a capability's worker says of a call that it has not run."""

    action: Action
    reason: str = ""
    arguments: Arguments
    """As the hooks left them."""
    footprint: Footprint = Footprint()
    preview: str | None = None


class CallRadius(Record):
    id: str
    """The call's id in the plan."""
    capability: str
    """The name of its capability."""
    arguments: Arguments
    """Its arguments, with their defaults."""
    after: tuple[str, ...]
    """The ids of the calls that must succeed first."""
    definition: str
    """The hash of the capability's definition."""
    effect: Effect
    """The capability's effect."""
    action: Action
    """Whether the call would run without approval, be held, or be refused."""
    reason: str
    """Why the call would be held or refused."""
    touches: tuple[str, ...]
    """What the call would change, such as paths or branches."""
    reversible: bool
    """Whether the call can be undone."""
    remote: bool
    """Whether the call reaches beyond this machine."""
    version: str
    """The state that the call starts from, such as a commit."""
    preview: str | None
    """What the call would do, such as a diff."""
    reviewed: bool
    """Whether the capability's own code has seen these arguments."""

    def __str__(self) -> str:
        lines = [f"{self.id}: {self.capability} {to_json(self.arguments).decode()}"]
        if self.after:
            lines.append(f"after {', '.join(self.after)}")
        lines.append(f"{self.effect}; {_reach(self.touches, self.reversible, self.remote)}")
        if self.action != "allow":
            lines.append(f"{'needs approval' if self.action == 'ask' else 'denied'}: {self.reason}")
        if self.preview:
            lines.append(indent(self.preview.rstrip(), "  "))
        return "\n".join([lines[0], *(indent(line, "    ", lambda _: True) for line in lines[1:])])


class Radius(Record):
    """A plan's blast radius: what its calls would touch, and whether it needs approval."""

    title: str
    """The plan's title, or the names of its capabilities."""
    calls: tuple[CallRadius, ...]
    """The plan's calls, in the order of their layers."""
    action: Action
    """Whether the plan would run without approval, be held, or be refused."""
    reason: str
    """Why the plan would be held or refused."""
    touches: tuple[str, ...]
    """All that the calls would change."""
    reversible: bool
    """Whether every call can be undone."""
    remote: bool
    """Whether any call reaches beyond this machine."""

    def __str__(self) -> str:
        whole = f"Blast radius: {_reach(self.touches, self.reversible, self.remote)}"
        return "\n".join([*map(str, self.calls), whole])

    @property
    def unasked(self) -> bool:
        return self.action == "allow"

    @property
    def fate(self) -> str:
        if self.unasked:
            return "It would run unasked."
        return f"It would be {'held' if self.action == 'ask' else 'refused'}: {self.reason}."


def assess(
    plan: Plan,
    definitions: Mapping[str, Definition],
    reviews: Mapping[str, Review],
    policy: Policy,
    permissions: Permissions,
    marks: Mapping[str, str],
) -> Radius:
    """Work out a plan's blast radius.

    `reviews` is by call id. A call without a review is judged by its definition alone.
    """
    calls = [
        _assess(
            call, definitions[call.capability], reviews.get(call.id), policy, permissions, marks
        )
        for layer in plan.layers
        for call in layer
    ]
    action: Action = "ask" if plan.require_approval else "allow"
    reason = "the plan always asks" if plan.require_approval else ""
    for stricter in ("ask", "deny"):
        if first := next((call for call in calls if call.action == stricter), None):
            action, reason = first.action, f"{first.id} ({first.capability}): {first.reason}"
    return Radius(
        title=plan.text,
        calls=tuple(calls),
        action=action,
        reason=reason,
        touches=tuple(dict.fromkeys(name for call in calls for name in call.touches)),
        reversible=all(call.reversible for call in calls),
        remote=any(call.remote for call in calls),
    )


def _assess(
    call: PlannedCall,
    definition: Definition,
    review: Review | None,
    policy: Policy,
    permissions: Permissions,
    marks: Mapping[str, str],
) -> CallRadius:
    ruling = (
        Ruling(review.action, review.reason) if review else permissions.rule(policy, definition)
    )
    if ruling.action != "deny" and (reason := joined(marks.get(call.capability), ruling.asks)):
        ruling = Ruling("ask", reason)
    footprint = review.footprint if review else Footprint()
    external = definition.effect == "external"  # Remote or irreversible: assume both.
    arguments = review.arguments if review else definition.coerced(call.arguments)
    return CallRadius(
        id=call.id,
        capability=call.capability,
        arguments=definition.with_defaults(arguments),
        after=call.needs,
        definition=definition.hash,
        effect=definition.effect,
        action=ruling.action,
        reason=ruling.reason,
        touches=footprint.touches,
        reversible=not external if footprint.reversible is None else footprint.reversible,
        remote=external if footprint.remote is None else footprint.remote,
        version=footprint.version,
        preview=review.preview if review else None,
        reviewed=review is not None,
    )


def _reach(touches: tuple[str, ...], reversible: bool, remote: bool) -> str:
    facts = f"{'reversible' if reversible else 'not reversible'}, {'remote' if remote else 'local'}"
    return facts + (f"; touches {', '.join(touches)}" if touches else "")

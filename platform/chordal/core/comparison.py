"""A recorded task beside its replay: what each answered, called and cost."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any, Literal

from pydantic_core import to_json

from chordal.core.call import Arguments
from chordal.core.capability import Definition
from chordal.core.limits import Usage
from chordal.core.permissions import Permissions
from chordal.core.policy import Policy
from chordal.core.record import Record

Fate = Literal["run", "held", "refused", "perhaps held"]
"""`perhaps held`: it depends on the capability's own `ask` or `covers`, which no replay runs."""
Opinion = bool | str | None
FATES: dict[str, Fate] = {"allow": "run", "ask": "held", "deny": "refused"}


class ComparedCall(Record):
    capability: str
    arguments: Arguments
    """With their defaults filled in."""
    fate: Fate
    """What the policy did with the call or, in a replay, would do."""
    reason: str = ""
    recorded: bool = True
    """False if the replay had no result for it, and gave the model an error."""

    @property
    def key(self) -> bytes:
        return call_key(self.capability, self.arguments)


def call_key(capability: str, arguments: Arguments) -> bytes:
    """Equal for the same call, whatever the order of its keys, and for 1 and 1.0."""
    return to_json([capability, _canonical(arguments)])


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [*map(_canonical, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def fate_of(
    permissions: Permissions, policy: Policy, definition: Definition, opinions: Sequence[Opinion]
) -> tuple[Fate, str]:
    """Rule on a call without its capability's code. `opinions` are what its `ask` may have said."""
    cases = product(opinions, (False, True)) if definition.reviews else [(None, False)]
    rulings = [
        permissions.rule(policy, definition, opinion, lambda _, covered=covered: covered)  # type: ignore[misc]
        for opinion, covered in cases
    ]
    reason = next((ruling.reason for ruling in rulings if ruling.reason), "")
    is_certain = len({ruling.action for ruling in rulings}) == 1
    return FATES[rulings[0].action] if is_certain else "perhaps held", reason


class Run(Record):
    """One side of a comparison."""

    output: Any = None
    """The agent's own answer, before any `terminate` hook."""
    error: str | None = None
    code: str | None = None
    calls: tuple[ComparedCall, ...] = ()
    turns: int = 0
    usage: Usage = Usage()
    """Of the task's own turns, without its hooks' requests and its subtasks."""


class Comparison(Record):
    id: str
    agent: str
    prompt: str
    """Its first 200 characters."""
    before: Run
    after: Run
    """The same as `before`, if the task was skipped."""
    asked_model: bool = False
    """False if the recorded calls were only put to the policy."""
    skipped: str | None = None
    """Why it could not be replayed."""
    spent: Usage = Usage()
    """What the replay itself used."""

    @property
    def answer_changed(self) -> bool:
        before, after = ((run.output, run.code) for run in (self.before, self.after))
        return before != after

    @property
    def calls_added(self) -> list[ComparedCall]:
        return _without(self.after.calls, self.before.calls)

    @property
    def calls_dropped(self) -> list[ComparedCall]:
        return _without(self.before.calls, self.after.calls)

    @property
    def calls_changed(self) -> bool:
        """Whether the replay made other calls, or the same calls in another order."""
        before, after = ([call.key for call in run.calls] for run in (self.before, self.after))
        return before != after

    @property
    def rulings(self) -> list[tuple[ComparedCall, Fate | None]]:
        """Each call of the replay that would not simply run, or that didn't before, with its
        earlier fate. That is None for a new call."""
        earlier: dict[bytes, list[Fate]] = {}
        for call in self.before.calls:
            earlier.setdefault(call.key, []).append(call.fate)
        found = []
        for call in self.after.calls:
            was = earlier[call.key].pop(0) if earlier.get(call.key) else None
            if call.fate != "run" or was not in ("run", None):
                found.append((call, was))
        return found

    @property
    def holds_changed(self) -> bool:
        return any(call.fate not in (was, "perhaps held") for call, was in self.rulings)

    @property
    def changed(self) -> bool:
        return self.answer_changed or self.calls_changed or self.holds_changed


def _without(calls: Sequence[ComparedCall], others: Sequence[ComparedCall]) -> list[ComparedCall]:
    left, rest = Counter(call.key for call in others), []
    for call in calls:
        left[call.key] -= 1
        if left[call.key] < 0:
            rest.append(call)
    return rest

"""Which calls run unasked, which are held and which never run."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from chordal.core.capability import Capability, Coverage, Definition
from chordal.core.record import Record, Reference

Action = Literal["allow", "ask", "deny"]
_RULE = r"^([^()]+)(?:\((.+)\))?$"


def _well_formed(rule: str) -> str:
    if not re.match(_RULE, rule.strip()):
        raise ValueError("a rule is a name or glob, or `name(text)` in quotes")
    return rule.strip()


Rule = Annotated[str, AfterValidator(_well_formed)]
"""A name glob, with an optional text that the capability matches: `run_command(git status)`."""


class ApproverRule(Record):
    """Who may approve: the `names` and those that the `function` gives, or with neither, anyone."""

    names: tuple[str, ...] = ()
    function: Reference | None = None
    """Takes the call and its arguments, and returns names."""
    people: int = Field(1, ge=1, le=10)
    """How many different ones must approve."""
    requester: bool = False
    """Whether the task's own user may be one of them."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.names and not self.function and len(set(self.names)) < self.people:
            raise ValueError(f"{self.people} people must approve, but it has fewer `names`")
        return self

    def of_hold(self, user: str | None) -> dict[str, Any]:
        """The fields that a hold keeps of the rule."""
        barred = (user,) if user and not self.requester else ()
        rest = {"approvers_from": self.function, "people": self.people, "barred": barred}
        return {"approvers": self.names, **rest}

    def is_met_by(self, name: str | None, user: str | None) -> bool:
        """Whether one person's approval of a plan also stands for a call of it."""
        if self.function or self.people > 1 or (name == user and not self.requester):
            return False
        return not self.names or name in self.names


def _as_rule(given: Any) -> Any:
    if given in ([], ()):
        raise ValueError("name at least one approver")
    return {"names": given, "requester": True} if isinstance(given, list | tuple | str) else given


_ANYONE = ApproverRule(requester=True)
_UNASKED = {"cautious": ("read",), "proactive": ("read", "write"), "scheduled": ("read", "write")}


@dataclass(frozen=True)
class Ruling:
    action: Action
    reason: str = ""

    @property
    def asks(self) -> str | None:
        """The reason to ask a person, if that is the ruling."""
        return self.reason if self.action == "ask" else None


class Policy(Record):
    autonomy: Literal["cautious", "proactive", "scheduled"] = "cautious"
    """`scheduled` is `proactive`, and lets each schedule run what it has pre-approved."""
    allow: tuple[Rule, ...] = ()
    ask: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    hold_seconds: float = Field(7 * 24 * 3600, gt=0, le=10 * 365 * 24 * 3600)
    """How long a hold waits for a person before it is denied."""
    approvers: dict[
        Annotated[str, Field(pattern=r"^[^()]+$")],
        Annotated[ApproverRule, BeforeValidator(_as_rule)],
    ] = {}
    """By name glob: who may let such a call run. A list stands for a rule with those names."""
    tenants_share_files: bool = False
    """Whether every tenant works in the project's workspace, and not in one of its own."""

    def rule(
        self,
        definition: Definition,
        opinion: bool | str | None = None,
        covers: Callable[[str], Coverage] = lambda _: False,
    ) -> Ruling:
        """Rule on a call. `opinion` is what the capability's `ask` said.

        Deny beats ask, and ask beats allow.
        """
        name = definition.name
        if rule := _matching(self.deny, name, lambda text: covers(text) in (True, "partly")):
            return Ruling("deny", f"the policy denies {rule}")
        if rule := _matching(self.ask, name, covers):
            return Ruling("ask", f"the policy asks for {rule}")
        if rule := _matching(self.deny, name, covers):
            return Ruling("ask", f"the policy denies {rule}, which may apply")
        if opinion:
            plain = f"{name} needs approval with these arguments"
            reason = opinion if isinstance(opinion, str) else plain
            return Ruling("ask", reason)
        if (
            opinion is False
            or definition.effect in _UNASKED[self.autonomy]
            or _matching(self.allow, name, lambda text: covers(text) is True)
        ):
            return Ruling("allow")
        return Ruling("ask", f"its effect is {definition.effect} and autonomy is {self.autonomy}")

    def approvers_of(self, name: str | None) -> tuple[str, ...]:
        """Return who may approve a capability's calls, if its rule has only fixed names."""
        rule = self.approver_rule(name)
        return () if rule.function else rule.names

    def approver_rule(self, name: str | None) -> ApproverRule:
        """Return the rule for who may approve a capability's calls.

        The name itself beats a glob, and a longer glob beats a shorter one. Only `*` applies to a
        whole task, which has no name.
        """
        globs = [glob for glob in self.approvers if fnmatchcase(name or "", glob)]
        closest = max(globs, key=lambda glob: (glob == name, len(glob)), default=None)
        return self.approvers[closest] if closest else _ANYONE

    def approvers_of_plan(self, asking: Collection[str]) -> tuple[str, ...]:
        """Those who may approve all of these capabilities or, if nobody may, some of them."""
        lists = [*filter(None, map(self.approvers_of, asking or [""]))]
        some = tuple(dict.fromkeys(name for names in lists for name in names))
        return tuple(name for name in some if all(name in names for names in lists)) or some

    def idle_rules(self, capabilities: Collection[Capability]) -> Iterator[tuple[str, int]]:
        """The list and position of each rule with a text that its capabilities can't match."""
        for action in ("allow", "ask", "deny"):
            for position, rule in enumerate(getattr(self, action)):
                glob, has_text, _ = rule.partition("(")
                named = [c for c in capabilities if fnmatchcase(c.definition.name, glob.strip())]
                if has_text and named and not any(each.covers for each in named):
                    yield action, position

    def unmatched(self, names: Collection[str]) -> Iterator[tuple[str, str | int, str, str | None]]:
        """Each restriction that covers none of these names: its section, its key there, its glob,
        and the name that it is almost certainly a slip for, if any."""
        sections: dict[str, Mapping[Any, str]] = {
            "ask": dict(enumerate(self.ask)),
            "deny": dict(enumerate(self.deny)),
            "approvers": {glob: glob for glob in self.approvers},
        }
        for section, rules in sections.items():
            globs = {key: rule.partition("(")[0].strip() for key, rule in rules.items()}
            for key, glob in globs.items():
                if not any(fnmatchcase(name, glob) for name in names):
                    yield section, key, glob, slip_for(glob, set(names) - set(globs.values()))

    def denies(self, name: str) -> bool:
        """Whether no call of this capability can ever run."""
        return _matching(self.deny, name, lambda _: False) is not None


class AgentPolicy(Record):
    """An agent's own policy. The stricter of this and the project's policy wins."""

    autonomy: Literal["cautious", "proactive"] | None = None
    allow: tuple[Rule, ...] = ()
    """Exceptions to this policy's own `autonomy`."""
    ask: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    hold_seconds: float | None = Field(None, gt=0, allow_inf_nan=False)

    @property
    def alone(self) -> Policy:
        if self.autonomy:
            return Policy(autonomy=self.autonomy, allow=self.allow, ask=self.ask, deny=self.deny)
        return Policy(allow=("*",), ask=self.ask, deny=self.deny)


def is_policys_reason(reason: str) -> bool:
    """Say whether `Policy.rule` worded a hold's reason. If not, the capability's `ask` did."""
    return reason.startswith(("the policy ", "its effect is "))


def slip_for(glob: str, names: Collection[str]) -> str | None:
    """Return the name that a rule almost certainly misspells, if any.

    A glob is never a misspelling: it may be for capabilities to come. Nor is a name of an MCP
    server that is down.
    """
    if re.search(r"[*?[]", glob):
        return None
    server = "".join(glob.rpartition("__")[:2])
    rests = {name.removeprefix(server).lower(): name for name in names if name.startswith(server)}
    close = get_close_matches(glob.removeprefix(server).lower(), rests, n=1, cutoff=0.85)
    return rests[close[0]] if close else None


def _matching(rules: tuple[str, ...], name: str, covers: Callable[[str], Coverage]) -> str | None:
    for rule in rules:
        match = re.match(_RULE, rule)
        if match and fnmatchcase(name, match[1].strip()) and (not match[2] or covers(match[2])):
            return rule
    return None

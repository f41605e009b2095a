"""From what is asked for to a plan of steps."""

import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from chordal import CallError, Plan, Record
from chordal_capabilities.fleet.fleet import Fleet
from chordal_capabilities.fleet.merging import merged_branches
from chordal_capabilities.fleet.releasing import Release

HOLD_SECONDS = 30 * 60
PLANNER = "fleet_planner"


def _version(text: str) -> str:
    if not re.fullmatch(r"v?[0-9][A-Za-z0-9]*([-+.][A-Za-z0-9]+)*", text):
        raise ValueError(f"expected a version such as 1.2.0 or 2.0.0-rc1, not {text!r}")
    return text


Version = Annotated[str, Field(max_length=100), AfterValidator(_version)]
Step = dict[str, Any]


class Action(Record):
    action: Literal["merge", "test", "clean", "release"]
    name: str | None = Field(None, description="The repository. For test and clean, null is all.")
    source: str | None = Field(None, description="The branch to merge, or to test.")
    target: str | None = Field(None, description="The branch to merge into.")
    version: Version | None = Field(None, description="The version to release.")
    push: bool = Field(False, description="Whether to push the release.")

    def __str__(self) -> str:
        words = [
            self.action,
            self.name or "all",
            self.source,
            self.target and f"into {self.target}",
        ]
        return " ".join(filter(None, [*words, self.version, "and push" * self.push]))


class Intent(Record):
    """What a model makes of plain words."""

    actions: list[Action] = Field(max_length=20, description="In order. Empty if none will do.")
    problem: str | None = Field(None, description="If there are no actions, why not.")


def step(id: str, capability: str, after: Sequence[str] = (), /, **arguments: Any) -> Step:
    id = id.replace(".", "·")  # In a plan, a dot would start the path to a field.
    after = [each.replace(".", "·") for each in after]
    return {"id": id, "capability": capability, "arguments": arguments, "after": after}


def proposal(title: str, steps: Sequence[Step], ask: bool = False, key: str | None = None) -> Plan:
    key = key or sha256(repr(steps).encode()).hexdigest()[:16]
    fields = {"calls": steps, "title": title[:500], "require_approval": ask}
    return Plan.parse(fields | {"hold_seconds": HOLD_SECONDS, "key": f"fleet {key}"}, "The plan")


def plan_of(fleet: Fleet, actions: Sequence[Action]) -> Plan | None:
    """Each action waits for the one before. None if there is nothing to do."""
    steps: list[Step] = []
    before: list[str] = []
    for number, action in enumerate(actions, 1):
        prefix = f"{number} " * (len(actions) > 1)
        own = _STEPS[action.action](fleet, action)
        for each in own:
            each["id"] = prefix + each["id"]
            each["after"] = [prefix + id for id in each["after"]] or before
        steps += own
        before = [each["id"] for each in own] or before
    title = "Fleet: " + ", then ".join(map(str, actions))
    releases = any(action.action == "release" for action in actions)
    return proposal(title, steps, ask=releases) if steps else None


def _merge(fleet: Fleet, action: Action) -> list[Step]:
    name, source, target = action.name, action.source, action.target
    if not (name and source and target) or source == target:
        raise CallError("A merge needs a repository and two different branches.")
    state = fleet.state(name)
    state.tip(source), state.tip(target)
    which = {"name": name, "source": source, "target": target}
    return [
        step("test", "fleet_try_merge", **which),
        step("merge", "fleet_finish_merge", ["test"], **which),
    ]


def _test(fleet: Fleet, action: Action) -> list[Step]:
    if not action.name:
        # One that can't be read gets a step too, which says so and fails.
        names = [each.name for each in fleet.survey() if each.test or each.error]
        return [step(name, "fleet_run_tests", name=name, branch=action.source) for name in names]
    state = fleet.state(action.name)
    if not state.test:
        raise CallError(f"{state.name} has no test command. Give it a `test` in the project file.")
    if action.source:
        state.tip(action.source)
    return [step(state.name, "fleet_run_tests", name=state.name, branch=action.source)]


def _clean(fleet: Fleet, action: Action) -> list[Step]:
    return [
        step(name, "fleet_remove_branches", name=name, branches=branches)
        for name, state in fleet.states([action.name] if action.name else None).items()
        if (branches := merged_branches(fleet, state))
    ]


def _release(fleet: Fleet, action: Action) -> list[Step]:
    if not (action.name and action.version):
        raise CallError("A release needs a repository and a version.")
    release = Release(fleet, action.name, action.version)
    release.check(action.push)
    which = {"name": release.name, "version": release.version}
    steps = [step(f"test {release.name}", "fleet_try_release", **which)]
    for name in release.dependents:
        needed = [n for n in fleet.registry[name].depends_on if n in release.states]
        after = [f"test {each}" for each in needed]
        steps.append(step(f"test {name}", "fleet_try_dependent", after, **which, dependent=name))
    steps.append(step("release", "fleet_finish_release", [each["id"] for each in steps], **which))
    return steps + [step("push", "fleet_push_release", ["release"], **which)] * action.push


_STEPS = {"merge": _merge, "test": _test, "clean": _clean, "release": _release}

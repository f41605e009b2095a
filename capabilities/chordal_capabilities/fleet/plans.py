"""From a request, or a finding of a scan, to a plan of steps."""

import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from chordal import CallError, Plan, Record
from chordal_capabilities.fleet.branches import merged_branches, spare
from chordal_capabilities.fleet.releases import Release
from chordal_capabilities.fleet.repositories import IDLE_DAYS, Fleet, Status
from chordal_capabilities.workspace.names import listed

if TYPE_CHECKING:
    from chordal import Client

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
        return " ".join(filter(None, [*words, self.version, "and push" if self.push else ""]))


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
        prefix = f"{number} " if len(actions) > 1 else ""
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
    for branch in (source, target):
        state.tip(branch)  # Raises if there is no such branch.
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
    if action.push:
        return [*steps, step("push", "fleet_push_release", ["release"], **which)]
    return steps


_STEPS = {"merge": _merge, "test": _test, "clean": _clean, "release": _release}

Kind = Literal["failing_tests", "unpushed_commits", "no_tests", "stale_branch"]
SEVERITY = {
    "failing_tests": "high",
    "unpushed_commits": "medium",
    "no_tests": "medium",
    "stale_branch": "low",
}
ADVISER = "fleet_adviser"
NAMED = 5
"""How many branches a detection names."""
REMIND_SECONDS = 7 * 86400 - 3600
"""A little under a week, so that a weekly schedule is not taken for a repeat."""


class Detection(Record):
    name: str
    kind: Kind
    severity: str
    text: str
    proposal: str
    plan: Plan
    task_id: str | None = None
    """The task that holds the proposal, if it was raised."""
    new: bool = False
    """Whether this scan raised it."""


def detect(
    fleet: Fleet, statuses: Sequence[Status], kinds: Collection[str] = ()
) -> list[Detection]:
    """List what needs attention in the repositories, the most severe first."""
    found = [
        Detection(
            name=state.name,
            kind=kind,
            severity=SEVERITY[kind],
            text=text,
            proposal=advice,
            plan=proposal(
                f"Fleet ({SEVERITY[kind]}): {state.name}: {text}",
                steps,
                True,
                f"{kind} {state.name}",
            ),
        )
        for state in statuses
        if not state.error
        for kind, text, advice, steps in _findings(fleet, state)
        if kind in (kinds or SEVERITY)
    ]
    return sorted(found, key=lambda each: [*SEVERITY].index(each.kind))


def _findings(fleet: Fleet, state: Status) -> Iterator[tuple[Kind, str, str, list[Step]]]:
    name, tips = state.name, state.branches
    failed = {file.name for file in fleet.record(name, "failed").glob("*")}
    if failing := {tip.commit: branch for branch, tip in tips.items() if tip.commit in failed}:
        steps = [
            step(commit[:8], "fleet_run_tests", name=name, branch=branch)
            for commit, branch in failing.items()
        ]
        where = listed([branch for branch, tip in tips.items() if tip.commit in failing], NAMED)
        yield "failing_tests", f"tests fail on {where}", "run them again", steps
    if unpushed := [branch for branch, tip in tips.items() if tip.unpushed]:
        counts = listed([f"{branch} ({tips[branch].unpushed})" for branch in unpushed], NAMED)
        steps = [step("push", "fleet_push", name=name, branches=unpushed)]
        yield "unpushed_commits", f"unpushed commits on {counts}", "push them", steps
    if not state.test:
        prompt = f"The repository {name} at {state.path} has no tests. Suggest the first ones."
        steps = [step("advice", ADVISER, prompt=prompt)]
        yield "no_tests", "no test command was found", "have a model suggest tests", steps
    if stale := [branch for branch in spare(fleet, state) if branch in state.idle]:
        steps = [step("clean", "fleet_remove_branches", name=name, branches=stale, archive=True)]
        advice = "delete the merged, turn the others into tags"
        yield "stale_branch", f"idle for {IDLE_DAYS} days: {listed(stale, NAMED)}", advice, steps


def propose(fleet: Fleet, client: "Client", found: Detection, repeat: bool) -> Detection:
    """Submit a detection's remedy for approval, unless the same proposal is still open.

    Without `repeat`, a denied or expired proposal also waits until it changes or a week passes.
    """
    call = fleet.call
    if not all(call.may_call(each.capability) for each in found.plan.calls):
        return found
    tenant = sha256(repr(call.tenant).encode()).hexdigest()[:16]
    record = fleet.record(found.name, "raised", f"{found.kind}-{tenant}")
    last = None
    with suppress(OSError):
        last, _, digest = record.read_text().partition(" ")
        recent = time.time() - record.stat().st_mtime < REMIND_SECONDS
        if recent and digest == found.plan.digest() and not repeat:
            return found.replace(task_id=last)
    task_id = client.submit_plan(found.plan, tenant=call.tenant, context=call.context)
    if task_id != last:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{task_id} {found.plan.digest()}")
    return found.replace(task_id=task_id, new=task_id != last)

"""What a scan finds wrong, and the plan that it proposes for each finding."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING, Literal

from chordal import Plan, Record
from chordal_capabilities.fleet.fleet import Fleet
from chordal_capabilities.fleet.merging import spare
from chordal_capabilities.fleet.plans import Step, proposal, step
from chordal_capabilities.fleet.status import IDLE_DAYS, Status
from chordal_capabilities.wording import listed

if TYPE_CHECKING:
    from chordal import Client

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
    """The most severe first."""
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
    """The plan's key keeps an open one from being raised again. Without `repeat`, one that was
    denied or expired isn't either, until it changes or a week has passed."""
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

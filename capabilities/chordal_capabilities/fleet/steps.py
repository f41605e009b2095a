"""The capabilities that plans are made of: what each does, touches, and when it asks."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from threading import Semaphore
from typing import Annotated, Any

from pydantic import Field

from chordal import Call, CallError, Footprint, Later, capability
from chordal_capabilities.fleet.branches import (
    TestsFailed,
    finish_merge,
    remove_branches,
    run_tests,
    try_merge,
)
from chordal_capabilities.fleet.plans import Version
from chordal_capabilities.fleet.releases import Release, push
from chordal_capabilities.fleet.repositories import Fleet, Status
from chordal_capabilities.sandbox import Sandbox

Branches = Annotated[list[str], Field(min_length=1)]
Work = Callable[..., str | Later]
ALWAYS = "a release always needs approval"


def steps(
    fleet: Callable[[Call], Fleet], sandbox: Sandbox, remember: Callable[[Call, str], None]
) -> list[object]:
    slots = Semaphore(max(2, os.cpu_count() or 1))

    def step(**options: Any) -> Callable[[Work], Work]:
        return capability(searchable=False, timeout=2 * sandbox.timeout, **options)

    # Tests get a copy that is thrown away, so they can change nothing unless they have a network.
    trial = partial(step, effect="external" if sandbox.proxy else "read", idempotent=True)

    def told(call: Call, what: str, work: Callable[[], str], final: bool = True) -> str:
        try:
            said = work()
        except CallError as error:
            remember(call, f"Fleet: {what} failed. {error}")
            raise
        if final:
            remember(call, f"Fleet: {what}. {said}")
        return said

    def in_turn(work: Callable[[], str]) -> str | Later:
        """Run tests when a slot is free. A whole fleet's at once would hit their time limits."""
        if not slots.acquire(blocking=False):
            return Later(1)
        try:
            return work()
        finally:
            slots.release()

    def autonomy(call: Call, name: str, **_: Any) -> bool | str | None:
        level = fleet(call).registry[name].autonomy
        if level == "cautious":
            return f"the autonomy of {name} is cautious"
        return False if level else None

    def of_tests(call: Call, name: str, branch: str | None = None) -> Footprint:
        state = fleet(call).state(name)
        return Footprint(version=_commit(state, branch))

    @trial(touches=of_tests)
    def fleet_run_tests(call: Call, name: str, branch: str | None = None) -> str | Later:
        """A step of fleet_test: run one repository's tests."""
        return in_turn(lambda: _test(fleet(call), name, branch, remember))

    def of_merge(call: Call, name: str, source: str, target: str) -> Footprint:
        state = fleet(call).state(name)
        return _footprint({name: state}, [(name, target)], state.tip(source))

    def news(call: Call, name: str, source: str, target: str) -> str:
        return _news(fleet(call), fleet(call).state(name), source, target)

    @trial()
    def fleet_try_merge(call: Call, name: str, source: str, target: str) -> str | Later:
        """A step of fleet_merge: make the merge on no branch, and test it."""
        work = partial(try_merge, fleet(call), name, source, target)
        return in_turn(
            lambda: told(call, f"merge of {source} into {target} in {name}", work, False)
        )

    @step(effect="write", ask=autonomy, touches=of_merge, preview=news)
    def fleet_finish_merge(call: Call, name: str, source: str, target: str) -> str:
        """A step of fleet_merge: move the target branch to the tested merge."""
        work = partial(finish_merge, fleet(call), name, source, target)
        return told(call, f"merge of {source} into {target} in {name}", work)

    def of_branches(call: Call, name: str, branches: list[str], **_: Any) -> Footprint:
        return _footprint(fleet(call).states([name]), [(name, each) for each in branches])

    @step(effect="write", ask=autonomy, touches=of_branches)
    def fleet_remove_branches(
        call: Call, name: str, branches: Branches, archive: bool = False
    ) -> str:
        """A step of fleet_clean: delete merged branches. With `archive`, others become tags."""
        work = partial(remove_branches, fleet(call), name, branches, archive)
        return told(call, f"clean-up of {name}", work)

    def of_push(call: Call, name: str, branches: list[str]) -> Footprint:
        return _remote(of_branches(call, name, branches), [fleet(call).state(name)])

    @step(touches=of_push)
    def fleet_push(call: Call, name: str, branches: Branches) -> str:
        """Push branches of a repository of the fleet to its remote, never by force."""
        state = fleet(call).state(name)
        refs = {f"refs/heads/{branch}": state.tip(branch) for branch in branches}
        return told(call, f"push of {name}", lambda: f"{push(fleet(call), state, refs)}.")

    def of_release(call: Call, name: str, version: str) -> Footprint:
        release = Release(fleet(call), name, version)
        found = _footprint(
            release.states, release.targets(), release.states[name].tip(release.source)
        )
        return found.replace(touches=(f"{name}:{release.tag}", *found.touches))

    def of_release_push(call: Call, name: str, version: str) -> Footprint:
        states = Release(fleet(call), name, version).states
        return _remote(Footprint(), [state for state in states.values() if state.url])

    def release_news(call: Call, name: str, version: str) -> str:
        release = Release(fleet(call), name, version)
        own = release.states[name]
        lines = [f"{n} has no tests." for n, s in release.states.items() if not s.test]
        if own.dirty:
            lines.append(f"Uncommitted work in {name} is left out.")
        return "\n".join([_news(fleet(call), own, release.source, own.main), *lines])

    @trial()
    def fleet_try_release(call: Call, name: str, version: Version) -> str | Later:
        """A step of fleet_release: make the release's commit on no branch, and test it."""
        work = Release(fleet(call), name, version).try_own
        return in_turn(lambda: told(call, f"release of {name} {version}", work, False))

    @trial()
    def fleet_try_dependent(call: Call, name: str, version: Version, dependent: str) -> str | Later:
        """A step of fleet_release: update a dependent on no branch, and test it."""
        work = partial(Release(fleet(call), name, version).try_dependent, dependent)
        return in_turn(lambda: told(call, f"release of {name} {version}", work, False))

    @step(effect="write", ask=lambda *_, **__: ALWAYS, touches=of_release, preview=release_news)
    def fleet_finish_release(call: Call, name: str, version: Version) -> str:
        """A step of fleet_release: move the branches to the tested commits, and tag."""
        return told(
            call, f"release of {name} {version}", Release(fleet(call), name, version).finish
        )

    @step(ask=lambda *_, **__: ALWAYS, touches=of_release_push)
    def fleet_push_release(call: Call, name: str, version: Version) -> str:
        """A step of fleet_release: push the tag and the branches that the release moved."""
        return told(call, f"push of {name} {version}", Release(fleet(call), name, version).push)

    return [
        *(fleet_run_tests, fleet_try_merge, fleet_finish_merge, fleet_remove_branches, fleet_push),
        *(fleet_try_release, fleet_try_dependent, fleet_finish_release, fleet_push_release),
    ]


def _commit(state: Status, branch: str | None) -> str:
    return (
        state.last_commit["id"] if state.last_commit and not branch else state.tip(branch or "HEAD")
    )


def _test(
    fleet: Fleet, name: str, branch: str | None, remember: Callable[[Call, str], None]
) -> str:
    """Run the tests. Memory gets a note only if the outcome changes, not for each nightly pass."""
    state = fleet.state(name)
    commit = _commit(state, branch)
    record = fleet.record(name, "failed", commit)
    try:
        said = f"{name}: {run_tests(fleet, name, {name: commit})} at {commit[:8]}."
    except TestsFailed as error:
        if not record.exists():
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
            remember(fleet.call, f"Fleet: {error}")
        raise
    if record.exists():
        record.unlink(missing_ok=True)
        remember(fleet.call, f"Fleet: {said} They had failed there before.")
    return said + (" Uncommitted work was not tested." if state.dirty and not branch else "")


def _footprint(states: dict[str, Status], moved: list[tuple[str, str]], *more: str) -> Footprint:
    tips = [states[name].tip(branch) for name, branch in moved]
    return Footprint(touches=(*map(":".join, moved),), version=" ".join([*tips, *more]))


def _remote(local: Footprint, states: Iterable[Status]) -> Footprint:
    return local.replace(touches=(*local.touches, *(state.remote() for state in states)))


def _news(fleet: Fleet, state: Status, source: str, target: str) -> str:
    """The commits that the target would gain or, if they are one branch, its latest."""
    known = ["--not", state.tip(target)] if source != target else ["--not", "--tags=v*"]
    words = ("log", "-20", "--no-show-signature", "--format=%h %s", state.tip(source), *known, "--")
    return fleet.git(state.name).read(*words).strip() or "No new commits."

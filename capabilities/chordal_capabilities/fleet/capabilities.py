"""What a project with a fleet gets: capabilities, two agents and three schedules."""

import logging
from functools import cache, partial
from typing import Any

from chordal import Agent, Call, CallError, Client, DryRun, Plan, Schedule, Setup, capability
from chordal_capabilities.fleet import plans
from chordal_capabilities.fleet.discovery import discover
from chordal_capabilities.fleet.plans import PLANNER, Action, Intent, Version, plan_of
from chordal_capabilities.fleet.repositories import Fleet, Registry
from chordal_capabilities.fleet.steps import steps
from chordal_capabilities.sandbox import Sandbox

MAX_NOTE = 1000
_PLANNING = """Turn a request about a fleet of Git repositories into actions. You only plan: \
others run the actions. Use fleet_status for the names of branches and tags. Plan no more than is \
asked for, push only if asked, and never make up a version. A merge and a release run the tests \
themselves; clean deletes merged branches. The repositories: """
logger = logging.getLogger(__name__)


def offer(setup: Setup) -> None:
    registry, sandbox = Registry(setup.project), Sandbox.of(setup)
    fleet = partial(Fleet, setup, registry)
    client = cache(lambda: setup.cleanup.enter_context(Client(setup.settings, workers=False)))
    # These only look or propose. The policy rules on the steps of the plans that they return.
    harmless = capability(effect="read", timeout=sandbox.timeout)

    def remember(call: Call, text: str) -> None:
        try:
            client().memory.remember(text[:MAX_NOTE], call.tenant, call.task_id, call.user)
        except Exception as error:  # What was done must not be reported as a failure.
            logger.warning("An outcome of task %s is not in memory: %s", call.task_id, error)

    def planned(call: Call, **fields: Any) -> Plan | str:
        return plan_of(fleet(call), [Action(**fields)]) or "There is nothing to do."

    @harmless
    def fleet_status(call: Call, names: list[str] | None = None) -> list[dict[str, Any]]:
        """Show each Git repository of the fleet: branch, uncommitted changes, commits ahead and
        behind, last commit, tags, idle branches and test command.

        Args:
            names: The repositories. By default, all.
        """
        return [each.summary() for each in fleet(call).survey(names)]

    @harmless
    def fleet_scan(
        call: Call,
        names: list[str] | None = None,
        kinds: list[plans.Kind] | None = None,
        propose: bool = False,
        repeat: bool = False,
    ) -> dict[str, Any]:
        """Find failing tests, unpushed commits, missing tests and stale branches in the fleet.

        Args:
            names: The repositories. By default, all.
            kinds: What to look for. By default, everything.
            propose: Ask a person to approve the remedy for each finding.
            repeat: Also ask about one that was denied, or expired, in the last week.
        """
        statuses = fleet(call).survey(names)
        found = plans.detect(fleet(call), statuses, kinds or ())
        if propose:
            found = [plans.propose(fleet(call), client(), each, repeat) for each in found]
        return {
            "detections": [each.model_dump(mode="json", exclude={"plan"}) for each in found],
            "errors": {each.name: each.error for each in statuses if each.error},
        }

    @harmless
    def fleet_graph(name: str | None = None) -> dict[str, Any]:
        """Show how the fleet's repositories depend on each other: upstream, downstream, what a
        change affects, and the release order.

        Args:
            name: One repository. By default, all.
        """
        return registry.graph(name)

    @harmless
    def fleet_config() -> dict[str, Any]:
        """Show the fleet's registry: each repository's path, test command and branch model."""
        return {name: entry.plain() for name, entry in registry.entries.items()}

    @harmless
    def fleet_merge(call: Call, name: str, source: str, target: str) -> Plan | str:
        """Merge a branch into another in a repository of the fleet, if the result passes its tests.

        Args:
            name: The repository.
            source: The branch to merge.
            target: The branch to merge into.
        """
        return planned(call, action="merge", name=name, source=source, target=target)

    @harmless
    def fleet_test(call: Call, name: str | None = None, branch: str | None = None) -> Plan | str:
        """Run the tests of one repository of the fleet, or of all, on what is committed.

        Args:
            name: The repository. By default, all.
            branch: By default, what is checked out.
        """
        return planned(call, action="test", name=name, source=branch)

    @harmless
    def fleet_clean(call: Call, name: str | None = None) -> Plan | str:
        """Delete the merged local branches of one repository of the fleet, or of all."""
        return planned(call, action="clean", name=name)

    @harmless
    def fleet_release(call: Call, name: str, version: Version, push: bool = False) -> Plan | str:
        """Release a repository of the fleet: test, merge to main, tag, and update its dependents.
        A person is asked first.

        Args:
            name: The repository.
            version: Such as 1.2.0.
            push: Also push the tag and the branches.
        """
        return planned(call, action="release", name=name, version=version, push=push)

    @harmless
    def fleet_do(words: str) -> Plan:
        """Merge, test, clean or release in the fleet's repositories, as told in plain words."""
        intent = {"id": "intent", "capability": PLANNER, "arguments": {"prompt": words}}
        arguments = {"intent": {"$result": "intent"}, "run": True}
        work = {"id": "work", "capability": "fleet_plan", "arguments": arguments}
        return Plan.parse([intent, work], "The plan")

    @harmless
    def fleet_scope(call: Call, actions: list[Action]) -> DryRun | str:
        """Show what merges, tests, clean-ups or releases in the fleet would touch, and whether
        they would need approval. Nothing is run."""
        plan = fleet_plan(call, Intent(actions=actions, problem="no action was given."), run=True)
        return DryRun(**dict(plan)) if isinstance(plan, Plan) else plan

    @harmless
    def fleet_discover(call: Call, path: str = ".") -> dict[str, Any]:
        """Find Git repositories in the workspace that are not yet in the fleet, and give the
        entry that each would need under `fleet:` in the project file. Nothing is added.

        Args:
            path: The folder to look in.
        """
        entries, errors = discover(sandbox.workspace.of(call).resolve(path), registry, sandbox)
        return {"entries": entries, "errors": errors}

    @capability(effect="read", timeout=sandbox.timeout, searchable=False)
    def fleet_plan(call: Call, intent: Intent, run: bool = False) -> Any:
        """Return the plan for some actions on the fleet or, with `run`, propose it."""
        if not intent.actions:
            raise CallError(f"No plan was made: {intent.problem or 'the model gave no reason.'}")
        for each in intent.actions:
            if not call.may_call(f"fleet_{each.action}"):
                raise CallError(f"No plan was made: fleet_{each.action} is not allowed.")
        plan = plan_of(fleet(call), intent.actions)
        return (plan or "There is nothing to do.") if run else {"plan": plan and plan.plain()}

    asked = [fleet_status, fleet_scan, fleet_graph, fleet_config, fleet_discover, fleet_plan]
    asked += [fleet_merge, fleet_test, fleet_clean, fleet_release, fleet_do, fleet_scope]
    setup.provide("the fleet", [*asked, *steps(fleet, sandbox, remember)])
    setup.agents += _agents(registry)
    setup.schedules += _schedules()


def _agents(registry: Registry) -> list[Agent]:
    looking, reading = ("fleet_status", "fleet_graph"), ("list_directory", "read_file")
    return [
        Agent(
            name=PLANNER,
            description="A step of fleet_do: says which actions some plain words ask for.",
            system=_PLANNING + ", ".join(registry.entries),
            capabilities=looking,
            only=looking,
            output=Intent.model_json_schema(),  # fleet_plan checks the version in it.
        ),
        Agent(
            name=plans.ADVISER,
            description="Suggests the first tests for a repository of the fleet that has none.",
            system="Read the repository, then name the tests to write first and the command to "
            "run them. If you can't read it, say so.",
            capabilities=reading,
            only=reading,
        ),
    ]


def _schedules() -> list[Schedule]:
    def scan(*kinds: str) -> dict[str, Any]:
        return {"capability": "fleet_scan", "arguments": {"kinds": kinds, "propose": True}}

    hourly = scan("failing_tests", "unpushed_commits", "no_tests")
    nightly = {"autonomy": "scheduled", "preapproved": ["fleet_run_tests"]}
    schedules = [
        {"name": "fleet-scan", "cron": "@hourly", "plan": hourly},
        {"name": "fleet-test", "cron": "0 2 * * *", "plan": {"capability": "fleet_test"}} | nightly,
        {"name": "fleet-clean", "cron": "0 9 * * mon", "plan": scan("stale_branch")},
    ]
    return [Schedule.parse(each, "The fleet's schedule") for each in schedules]

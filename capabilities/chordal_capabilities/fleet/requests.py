"""What the terminal and Slack share: getting a plan from the workers, and showing it."""

from collections.abc import Sequence
from typing import Any

from chordal import Client, Code, InvalidInput, Plan, TaskFailed
from chordal_capabilities.fleet.plans import PLANNER, Action

WAIT_SECONDS = 600


def read(client: Client, capability: str, tenant: str | None = None, /, **arguments: Any) -> Any:
    """The result of one call that only looks."""
    _require_fleet(client)
    call = {"id": "fleet", "capability": capability, "arguments": arguments}
    task_id = client.submit_plan(call, tenant=tenant)
    try:
        return client.result(task_id, WAIT_SECONDS)["output"]["fleet"]
    except TaskFailed as error:
        if error.code != Code.PLAN_FAILED:
            raise InvalidInput(error.message) from None
        task = client.task(task_id)
        raise InvalidInput([*task.results.values()][-1].content) from None


def plan_for(client: Client, asked: Sequence[Any] | str, tenant: str | None = None) -> Plan | None:
    """For actions, or for plain words. None if there is nothing to do."""
    _require_fleet(client)
    if isinstance(asked, str):
        intent = client.run(asked, agent=PLANNER, tenant=tenant)["output"]
    else:
        intent = {"actions": [Action.parse(each, "The command").plain() for each in asked]}
    plan = read(client, "fleet_plan", tenant, intent=intent)["plan"]
    return Plan.load(plan) if plan else None


def has_fleet(client: Client) -> bool:
    return "fleet_plan" in client.catalog().capabilities


def _require_fleet(client: Client) -> None:
    if client.catalog().published and not has_fleet(client):
        raise InvalidInput(
            "The workers have no fleet. Add one with `chordal fleet discover DIR`, and restart "
            "them if they were running."
        )


STATUS = ("NAME", "BRANCH", "CHANGED", "AHEAD", "BEHIND", "TAG", "IDLE", "TEST", "LAST COMMIT")
DETECTIONS = ("SEVERITY", "NAME", "FOUND", "PROPOSAL")


def status(facts: dict[str, Any]) -> tuple[str, ...]:
    last = facts.get("last_commit")
    return (
        facts["name"],
        facts.get("branch") or "(detached)",
        *(str(facts[count] or "-") for count in ("changed", "ahead", "behind")),
        facts["tags"][0] if facts["tags"] else "-",
        str(len(facts["idle"]) or "-"),
        facts.get("test") or "-",
        f"{last['id'][:8]} {last['date'][:10]} {last['subject']}" if last else "-",
    )


def detection(facts: dict[str, Any]) -> tuple[str, ...]:
    task = (
        facts["task_id"]
        and f" ({'raised as' if facts['new'] else 'already'} task {facts['task_id'][:8]})"
    )
    return facts["severity"], facts["name"], facts["text"], facts["proposal"] + (task or "")

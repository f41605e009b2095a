"""What an agent with `evaluator: plan` is told, and how the plan in its reply is read."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from chordal.core import schemas
from chordal.core.call import Result, reads_as_error
from chordal.core.capability import PAGER, Definition
from chordal.core.catalog import Catalog
from chordal.core.errors import InvalidInput
from chordal.core.events import Proposed, Steered
from chordal.core.plan import Plan
from chordal.core.task_state import TaskState

CONTEXT_KEY = "planning"
"""The key of the `context` event that has the instructions for planning."""
REPORT_CHARS = 60_000
"""How much the model sees at once of all the results of a plan."""
_TEXT = {"type": "string"}
_CALL = {"id": _TEXT, "capability": _TEXT, "arguments": {"type": "object"}}
SHAPE: dict[str, Any] = {
    "type": "object",
    "properties": {
        "title": _TEXT,
        "calls": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": _CALL | {"after": {"type": "array", "items": _TEXT}},
                "required": ["capability"],
                "additionalProperties": False,
            },
        },
    },
    "required": ["calls"],
    "additionalProperties": False,
}


def is_due(progress: TaskState) -> bool:
    """Whether the agent's next reply must be a plan."""
    return progress.agent.evaluator == "plan" and not progress.since(Steered, Proposed)


def instruction(offered: Sequence[Definition]) -> str:
    fields = {"name", "description", "parameters"}
    return (
        f"First plan every call that the request needs, or none. Calls run side by side, unless "
        f"`after` lists the ids that must succeed first. To use an earlier call's result as an "
        f'argument, write {{"$result": "id"}} or {{"$result": "id.field"}}. Reply with '
        f"{schemas.instruction(SHAPE)}\n\nThe capabilities:\n"
    ) + "\n".join(each.model_dump_json(include=fields) for each in offered)


def read(text: str, offered: Sequence[Definition]) -> Plan | None:
    """Parse the plan in a reply. Return None if it has no calls. Raises `ValueError`."""
    data = schemas.read(SHAPE, text)
    if not data["calls"]:
        return None
    try:
        plan = Plan.parse(data, "plan")
        plan.check(Catalog(capabilities={each.name: each for each in offered}).capability)
    except InvalidInput as error:
        raise ValueError(str(error)) from None
    return plan


def _room(results: Mapping[str, Result | None]) -> int:
    return max(200, REPORT_CHARS // max(1, len(results)))


def _overflows(result: Result, room: int) -> bool:
    return bool(result.whole) or len(result.content) > room


def is_cut(results: Mapping[str, Result | None]) -> bool:
    """Say whether `report` shows only the start of one of these results."""
    room = _room(results)
    return any(_overflows(each, room) for each in results.values() if each)


def report(results: Mapping[str, Result | None], steps: Mapping[str, str], not_run: str) -> str:
    """Tell the model the results of its plan. `results` and `steps` are by the calls' ids."""
    room = _room(results)

    def told(id: str, result: Result | None) -> str:
        if not result:
            return not_run
        text = result.content[:room]
        if _overflows(result, room):
            text += (
                f" [cut short. To go on, call {PAGER} with step {steps[id]}, offset {len(text)}]"
            )
        return f"Error: {text}" if reads_as_error(result) else text

    outcome = to_json({id: told(id, result) for id, result in results.items()}).decode()
    return f"The plan's results, by call: {outcome}\n\nNow answer the request."

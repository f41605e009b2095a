"""Why a task's answer was missing or wrong, read from its journal."""

import re
from collections.abc import Collection, Sequence
from enum import StrEnum

from chordal.core import journal
from chordal.core.progress import Progress


class Cause(StrEnum):
    """A case gets the first that applies: what came early most likely led to the rest."""

    BAD_ROW = "bad row"
    UNFINISHED = "unfinished"
    RETRIEVAL_MISS = "retrieval miss"
    BAD_ARGUMENTS = "bad arguments"
    CALL_ERROR = "call error"
    INVALID_OUTPUT = "invalid output"
    LIMIT = "limit"
    TASK_ERROR = "task error"
    METRIC_ERROR = "metric error"
    WRONG_ANSWER = "wrong answer"


def diagnose(
    family: Sequence[Progress], error: str | None, needed: Collection[str], known: Collection[str]
) -> tuple[Cause, str] | None:
    """`family` is the task and its subtasks, and `needed` the capabilities that it should have
    been offered. None if nothing went wrong on the way to the answer."""
    offers = [event for task in family for event in task.find(journal.OFFERED)]
    offered = {name for event in offers for name in event.data["capabilities"]}
    failed = {name: text for task in family for name, text in _failed_calls(task).items()}
    wanted = [*needed, *(name for name in failed if name in known)]
    if offers and (missed := [name for name in wanted if name not in offered]):
        return Cause.RETRIEVAL_MISS, f"{missed[0]} was not offered."
    for name, text in failed.items():
        if text.removeprefix("Error: ").startswith("Invalid arguments"):
            return Cause.BAD_ARGUMENTS, f"{name}: {text}"
    for name, text in failed.items():
        return Cause.CALL_ERROR, f"{name}: {text}"
    if error and re.search(r"\binvalid (output|plan)\b", error):
        return Cause.INVALID_OUTPUT, error
    if error and re.search(r"(reached its|past the task's) .*limit|reply was truncated", error):
        return Cause.LIMIT, error
    return (Cause.TASK_ERROR, error) if error else None


def _failed_calls(task: Progress) -> dict[str, str]:
    """By capability. An error that a later turn made good is not why the task failed."""
    failed: dict[str, tuple[str, str]] = {}
    for event in task.find(journal.CALLED):
        name, turn = event.data["capability"], event.step.partition(".")[0]
        if result := task.results.get(event.step):
            if result.error:
                failed[name] = turn, result.content
            elif name in failed and failed[name][0] != turn:
                del failed[name]
    return {name: text for name, (_, text) in failed.items()}

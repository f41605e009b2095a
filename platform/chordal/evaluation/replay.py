"""Replaying archived tasks against a new prompt, model or policy, and reporting what changed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from pydantic_core import to_json

from chordal.client import Client
from chordal.client.fields import TaskFilterFields
from chordal.client.playback import compare
from chordal.concurrency import run as run_coroutine
from chordal.config.project import read_document
from chordal.core.comparison import ComparedCall, Comparison, Run
from chordal.core.errors import InvalidInput, unknown
from chordal.core.limits import Usage
from chordal.core.policy import Policy
from chordal.core.record import as_text

SECTIONS = ("answers", "calls", "cost", "holds")
CONCURRENCY = 8
SHOWN_CHARS = 300


def chosen_sections(given: Sequence[str] | None, known: Sequence[str] = SECTIONS) -> list[str]:
    """Check the names of a report's sections. With none given, all are chosen."""
    names = [given] if isinstance(given, str) else given or known
    names = [name.strip() for each in names for name in each.split(",")]
    for name in names:
        if name not in known:
            raise InvalidInput(unknown("section", name, known))
    return [*dict.fromkeys(names)]


@dataclass(frozen=True)
class Replay:
    tasks: list[Comparison]
    """Those that were replayed."""
    skipped: dict[str, str]
    """By id, why a task was not."""
    spent: Usage
    """What the replay itself used."""
    sections: Sequence[str] = SECTIONS

    @property
    def changed(self) -> list[Comparison]:
        """The tasks with another answer, other calls or other holds."""
        return [task for task in self.tasks if task.changed]

    def plain(self) -> dict[str, Any]:
        """The summary and the chosen sections, as JSON's types."""
        summary = {
            "replayed": len(self.tasks),
            "changed": len(self.changed),
            "asked_model": sum(task.asked_model for task in self.tasks),
            "skipped": self.skipped,
            "spent": self.spent.plain(),
        }
        return summary | {name: _DATA[name](self.tasks) for name in self.sections}

    def __str__(self) -> str:
        asked = sum(task.asked_model for task in self.tasks)
        lines = [f"{len(self.changed):,} of {len(self.tasks):,} replayed tasks changed."]
        if asked < len(self.tasks):
            ruled = len(self.tasks) - asked
            lines.append(
                f"For {ruled:,} no model was asked: the policy ruled on the recorded calls."
            )
        if self.spent.total_tokens:
            lines.append(f"The replay used {_amount(self.spent)}.")
        lines += [f"Skipped {id}: {_brief(why)}" for id, why in self.skipped.items()]
        for name in self.sections:
            body = [*_TEXT[name](self.tasks)] or ["None." if name == "holds" else "No change."]
            lines += ["", name.capitalize(), *(f"  {line}" for line in body)]
        return "\n".join(lines)


def replay(
    client: Client,
    tasks: Sequence[str] | None = None,
    *,
    system: str | None = None,
    model: str | None = None,
    policy: Mapping[str, Any] | str | Path | None = None,
    sections: Sequence[str] | None = None,
    max_cost: float | None = None,
    concurrency: int = CONCURRENCY,
    **filter: Unpack[TaskFilterFields],
) -> Replay:
    """Run ended tasks again with their recorded results in place of calls, and compare.

    Args:
        tasks: Their ids. Without them, the tasks that `client.tasks(**filter)` lists.
        system: In place of the agent's `system`.
        model: In place of every agent's model.
        policy: In place of the project's: its fields, or a YAML file with them.
        sections: Any of `answers`, `calls`, `cost` and `holds`, for `str()` and `plain()`.
        max_cost: Start no more tasks once the replay has spent this many US dollars.
    """
    chosen = chosen_sections(sections)
    if concurrency < 1 or not 0 < (math.inf if max_cost is None else max_cost) <= math.inf:
        raise InvalidInput("`concurrency` and `max_cost` must be more than 0.")
    if tasks is not None and filter:
        raise InvalidInput(f"Give the tasks' ids or a filter such as `{min(filter)}`, not both.")
    if tasks is None:
        tasks = [task.id for task in client.tasks(**filter) if task.finished]
    if not (ids := [*dict.fromkeys([tasks] if isinstance(tasks, str) else tasks)]):
        raise InvalidInput("No task that has ended matches, so there is nothing to replay.")
    found = run_coroutine(
        compare(client.aio, ids, system, model, _policy(policy), max_cost, concurrency)
    )
    skipped = {task.id: task.skipped for task in found if task.skipped}
    spent = Usage.total(task.spent for task in found)
    return Replay([task for task in found if not task.skipped], skipped, spent, chosen)


def _policy(given: Mapping[str, Any] | str | Path | None) -> Policy | None:
    if given is None:
        return None
    if not isinstance(given, str | Path):
        return Policy.parse(given, "The policy")
    document = read_document(Path(given))
    if isinstance(document.data, dict) and "policy" in document.data:  # A whole project file.
        return document.validate(Policy, document.data["policy"] or {}, ("policy",))
    return document.validate(Policy, document.data or {})


def _answers(tasks: Sequence[Comparison]) -> list[dict[str, Any]]:
    def answer(run: Run) -> dict[str, Any]:
        return run.model_dump(mode="json", include={"output", "error", "code"})

    return [
        {"id": task.id, "before": answer(task.before), "after": answer(task.after)}
        for task in tasks
        if task.answer_changed
    ]


def _calls(tasks: Sequence[Comparison]) -> list[dict[str, Any]]:
    return [
        {
            "id": task.id,
            "added": [call.plain() for call in task.calls_added],
            "dropped": [call.plain() for call in task.calls_dropped],
        }
        for task in tasks
        if task.calls_changed
    ]


def _totals(tasks: Sequence[Comparison]) -> dict[str, tuple[int, Usage]]:
    sides = {"before": [task.before for task in tasks], "after": [task.after for task in tasks]}
    return {
        side: (sum(run.turns for run in runs), Usage.total(run.usage for run in runs))
        for side, runs in sides.items()
    }


def _cost(tasks: Sequence[Comparison]) -> dict[str, Any]:
    totals = _totals(tasks).items()
    return {side: {"turns": turns, **usage.plain()} for side, (turns, usage) in totals}


def _holds(tasks: Sequence[Comparison]) -> list[dict[str, Any]]:
    return [
        {"id": task.id, **call.plain(), "before": was}
        for task in tasks
        for call, was in task.rulings
    ]


def _answers_text(tasks: Sequence[Comparison]) -> Iterator[str]:
    def answer(run: Run) -> str:
        return _brief(f"failed ({run.code}): {run.error}" if run.code else run.output)

    for task in tasks:
        if task.answer_changed:
            yield from (_title(task), f"  - {answer(task.before)}", f"  + {answer(task.after)}")


def _calls_text(tasks: Sequence[Comparison]) -> Iterator[str]:
    for task in tasks:
        if task.calls_changed:
            yield _title(task)
            yield from (f"  - {_call(call)}" for call in task.calls_dropped)
            for call in task.calls_added:
                yield f"  + {_call(call)}{'' if call.recorded else ' (no recorded result)'}"
            if not (task.calls_added or task.calls_dropped):
                yield "  The same calls, in another order."


def _cost_text(tasks: Sequence[Comparison]) -> Iterator[str]:
    for side, (turns, usage) in _totals(tasks).items():
        yield f"{side:<6}  {turns:,} turns, {_amount(usage)}"


def _holds_text(tasks: Sequence[Comparison]) -> Iterator[str]:
    for task in tasks:
        yield from [_title(task)] if task.rulings else []
        for call, was in task.rulings:
            change = "as before" if was == call.fate else f"was {was}" if was else "a new call"
            why = f": {_brief(call.reason)}" if call.reason else ""
            yield f"  {call.fate} ({change}) {_call(call)}{why}"


_DATA: dict[str, Callable[[Sequence[Comparison]], Any]] = dict(
    zip(SECTIONS, (_answers, _calls, _cost, _holds), strict=True)
)
_TEXT = dict(zip(SECTIONS, (_answers_text, _calls_text, _cost_text, _holds_text), strict=True))


def _title(task: Comparison) -> str:
    return f"{task.id} ({task.agent}): {_brief(task.prompt, 60)}"


def _call(call: ComparedCall) -> str:
    return _brief(f"{call.capability} {to_json(call.arguments).decode()}")


def _amount(usage: Usage) -> str:
    return f"{usage.total_tokens:,} tokens" + ("" if usage.cost is None else f", ${usage.cost:.4f}")


def _brief(value: Any, width: int = SHOWN_CHARS) -> str:
    line = " ".join(as_text(value).split())
    return line if len(line) <= width else f"{line[: width - 1]}…"

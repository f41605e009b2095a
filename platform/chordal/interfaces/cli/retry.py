"""`chordal retry`: of one task, or of all that failed."""

import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated

import typer

from chordal.client import Client
from chordal.client.fields import LimitsFields
from chordal.core.errors import Conflict, InvalidInput, NotFound
from chordal.core.record import Record
from chordal.core.task import State, Summary
from chordal.interfaces import pid_file
from chordal.interfaces.cli.app import Exit
from chordal.interfaces.cli.follow import attend, load_settings
from chordal.interfaces.cli.options import Detach, Quiet, Tenant, Wait, find_task, text
from chordal.interfaces.cli.output import Json, count, emit, say, table

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Retried(Record):
    """One line of the result of `--failed`."""

    id: str | None = None
    """The new task. None in a dry run, or if it was refused."""
    origin: str
    error: str | None = None
    """Why it was refused."""


def retry(
    task: Annotated[
        str | None, typer.Argument(metavar="[TASK]", help="The task's id, or how it begins.")
    ] = None,
    from_turn: Annotated[int | None, text("N", "Fork it: take turn N and later ones anew.")] = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Retry every failed task that the filters admit.")
    ] = False,
    since: Annotated[
        str | None, text("AGE", "Only those that failed within this: 30m, 2h, 7d. By default, 1d.")
    ] = None,
    error: Annotated[str | None, text("TEXT", "Only those whose error has this.")] = None,
    agent: Annotated[str | None, text("NAME", "Only this agent's.", "--agent", "-a")] = None,
    tenant: Tenant = None,
    conversation: Annotated[str | None, text("NAME", "Only this conversation's.")] = None,
    words: Annotated[
        str | None, text("TEXT", "Only those whose prompt has this.", "--text")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List them; retry none.")] = False,
    model: Annotated[str | None, text("NAME", "Another model.", "--model", "-m")] = None,
    max_turns: Annotated[
        int | None, text("N", "The limit on turns, earlier ones included.")
    ] = None,
    max_tokens: Annotated[int | None, text("N", "The limit on further tokens.")] = None,
    max_cost: Annotated[float | None, text("USD", "The limit on further cost.")] = None,
    max_seconds: Annotated[float | None, text("N", "The limit on further time.")] = None,
    wait: Wait = False,
    detach: Detach = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Go on from where a task failed or was cancelled, as a new task. Finished calls are not
    repeated."""
    limits = LimitsFields(turns=max_turns, tokens=max_tokens, cost=max_cost, seconds=max_seconds)
    filter = {"agent": agent, "tenant": tenant, "conversation": conversation, "text": words}
    if failed == (task is not None):
        raise InvalidInput("Give either a task's id or --failed.")
    if task is not None:
        if dry_run or any(value is not None for value in (since, error, *filter.values())):
            raise InvalidInput("Filters and --dry-run go only with --failed.")
        with Client(load_settings(detach)) as client:
            task_id = client.retry(find_task(client, task), from_turn, limits, model)
            return attend(client, task_id, wait, quiet, json, detach)

    if from_turn is not None:
        raise InvalidInput("--from-turn forks one task, so it doesn't go with --failed.")
    age = "1d" if since is None else since
    seconds = _seconds(age)
    with Client(load_settings(detach), workers=not dry_run) as client:
        found = client.failed(seconds, error or "", **filter)
        submit = partial(client.retry, limits=limits, model=model)
        lines = [Retried(origin=each.id) if dry_run else _retry(submit, each) for each in found]
        emit(lines) if json else _print(found, lines, age, dry_run)
        code = Exit.FAILED if any(line.error for line in lines) else None
        if wait or pid_file.workers_are_temporary(client.settings):
            code = _await(client, [line.id for line in lines if line.id], wait) or code
    raise typer.Exit(code or 0)


def _seconds(age: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd])", age.strip())):
        raise InvalidInput(f"--since: {age!r} is not a number and a unit, as in 30m, 2h or 7d.")
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def _retry(submit: Callable[[str], str], task: Summary) -> Retried:
    """Retry one task. A refusal is returned, so that it doesn't stop the others."""
    try:
        return Retried(id=submit(task.id), origin=task.id)
    except (Conflict, InvalidInput, NotFound) as error:
        return Retried(origin=task.id, error=str(error))


def _print(found: Sequence[Summary], lines: Sequence[Retried], age: str, dry_run: bool) -> None:
    if not found:
        return say(f"No such task has failed in the last {age}. --since looks further back.")
    if dry_run:
        rows = [(task.id, task.agent, task.error) for task in found]
        table(("task", "agent", "error"), rows)
        return say(f"Would retry {count(len(found), 'task')}.")
    table(("task", "retry"), [(each.origin, each.id or f"refused: {each.error}") for each in lines])
    return say(f"Retried {sum(not line.error for line in lines):,} of {count(len(lines), 'task')}.")


def _await(client: Client, task_ids: list[str], wait_for_holds: bool) -> Exit | None:
    """Wait until each task has ended or, unless `wait_for_holds`, is held."""
    unsuccessful = 0
    while task_ids:
        outcomes = client.outcomes(task_ids)
        unsuccessful += sum(outcome.state is not State.SUCCEEDED for outcome in outcomes.values())
        task_ids = [task_id for task_id in task_ids if task_id not in outcomes]
        if not wait_for_holds and all(client.holds(task_id=task_id) for task_id in task_ids):
            break
        time.sleep(0.2)
    if task_ids:
        say(f"Held: {count(len(task_ids), 'task')}. See `chordal holds`.", "yellow")
    if unsuccessful:
        say(f"Failed again or cancelled: {count(unsuccessful, 'task')}.", "red")
        return Exit.FAILED
    return Exit.HELD if task_ids else None

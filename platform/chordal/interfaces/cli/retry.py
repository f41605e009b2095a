"""`chordal retry`."""

from typing import Annotated

import typer

from chordal.client import Client
from chordal.core.errors import InvalidInput
from chordal.interfaces import standing
from chordal.interfaces.cli.options import Quiet, TaskId, Wait, text
from chordal.interfaces.cli.output import Json, emit, write
from chordal.interfaces.cli.run import attend
from chordal.interfaces.cli.show import find_task
from chordal.settings import Settings


def retry(
    task: TaskId,
    from_turn: Annotated[int | None, text("N", "Fork it: take turn N and later ones anew.")] = None,
    model: Annotated[str | None, text("NAME", "Another model.", "--model", "-m")] = None,
    max_turns: Annotated[
        int | None, text("N", "The limit on turns, earlier ones included.")
    ] = None,
    max_tokens: Annotated[int | None, text("N", "The limit on further tokens.")] = None,
    max_cost: Annotated[float | None, text("USD", "The limit on further cost.")] = None,
    max_seconds: Annotated[float | None, text("N", "The limit on further time.")] = None,
    wait: Wait = False,
    detach: Annotated[bool, typer.Option("--detach", help="Print the new id and exit.")] = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Go on from where a task failed or was cancelled, as a new task. Finished calls are not
    repeated."""
    limits = {"turns": max_turns, "tokens": max_tokens, "cost": max_cost, "seconds": max_seconds}
    settings = Settings.load()
    if detach and standing.is_fleeting(settings):
        raise InvalidInput("With --detach nothing would run the task. Start `chordal up` first.")
    with Client(settings) as client:
        task_id = client.retry(find_task(client, task), from_turn, limits, model)
        if detach:
            return emit({"id": task_id}) if json else write(task_id)
        return attend(client, task_id, wait, quiet, json)

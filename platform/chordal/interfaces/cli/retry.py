"""`chordal retry`."""

from typing import Annotated

from chordal.client import Client
from chordal.interfaces.cli.attending import attend, load_settings
from chordal.interfaces.cli.options import Detach, Quiet, TaskId, Wait, text
from chordal.interfaces.cli.output import Json
from chordal.interfaces.cli.session import find_task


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
    detach: Detach = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Go on from where a task failed or was cancelled, as a new task. Finished calls are not
    repeated."""
    limits = {"turns": max_turns, "tokens": max_tokens, "cost": max_cost, "seconds": max_seconds}
    with Client(load_settings(detach)) as client:
        task_id = client.retry(find_task(client, task), from_turn, limits, model)
        return attend(client, task_id, wait, quiet, json, detach)

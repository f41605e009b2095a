"""What the commands that submit a task share: the checks before it, and the wait for its end."""

import typer

from chordal.client import Client
from chordal.core.errors import ChordalError, InvalidInput
from chordal.core.handoff import AUTO
from chordal.core.model import LOCAL_NOTICE
from chordal.interfaces import standing
from chordal.interfaces.cli.app import Exit
from chordal.interfaces.cli.following import Follower
from chordal.interfaces.cli.output import emit, say, write
from chordal.interfaces.cli.prompts import at_terminal
from chordal.offline import check_model
from chordal.settings import Settings


def load_settings(detach: bool) -> Settings:
    settings = Settings.load()
    if detach and standing.is_fleeting(settings):
        raise InvalidInput("With --detach nothing would run the task. Start `chordal up` first.")
    return settings


def require_model(client: Client, agent: str | None, model: str | None) -> None:
    """Refuse at once what workers with this command's settings would have no model for."""
    if standing.is_fleeting(client.settings) and (model or agent != AUTO):
        found = client.catalog().agent(agent)
        if found.uses_model:
            check_model(client.settings, model or found.model)


def attend(
    client: Client, task_id: str, wait: bool, quiet: bool, json: bool, detach: bool = False
) -> None:
    """Follow a task that was just submitted to its end. Ctrl-C cancels it."""
    if detach:
        return emit({"id": task_id}) if json else write(task_id)
    try:
        _introduce(client, task_id, quiet)
        return _stay(Follower(client, task_id, json, quiet), wait, json)
    except KeyboardInterrupt:
        state = client.cancel(task_id)
        say(f"\nTask {task_id} is {state}.", "yellow")
        if json:
            emit({"id": task_id, "state": state})
        raise typer.Exit(Exit.INTERRUPTED) from None


def _introduce(client: Client, task_id: str, quiet: bool) -> None:
    task = client.task(task_id).task
    if (task.request.model or task.agent.model or "").partition(":")[0] == "local":
        say(LOCAL_NOTICE, "yellow")
    if not quiet:
        origin = task.origin and f", a new one after turn {task.origin.turns} of {task.origin.id}"
        say(f"task {task_id}{origin or ''}", "dim")


def _stay(follower: Follower, wait: bool, json: bool) -> None:
    progress = follower.follow(ask=at_terminal(), wait=wait)
    if not progress.outcome:
        emit(follower.standing(progress)) if json else follower.print_holds(progress)
        raise typer.Exit(Exit.HELD)
    try:
        result = progress.outcome.result(progress.task.id)
    except ChordalError as error:
        vars(error)["facts"] = {"id": progress.task.id, "state": progress.state}
        raise
    emit(result) if json else follower.print_answer(result["output"])

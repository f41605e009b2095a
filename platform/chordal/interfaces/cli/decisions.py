"""`chordal approve`, `deny`, `answer`, `cancel`, `say`, `signal`, `pause`, `resume`, `forget`."""

from contextlib import ExitStack, suppress
from typing import Annotated, Any, Literal

import typer
from pydantic_core import from_json

from chordal.client import Client
from chordal.client.offline import check_model
from chordal.core.errors import Conflict, InvalidInput
from chordal.core.hold import Verdict
from chordal.core.task import State
from chordal.core.task_state import TaskState
from chordal.interfaces import pid_file
from chordal.interfaces.cli import descriptions
from chordal.interfaces.cli.follow import Follower, confirm_erasure
from chordal.interfaces.cli.options import By, TaskId, connect, find_task, json_object, text
from chordal.interfaces.cli.output import Json, as_json, count, emit, say, write

HoldId = Annotated[str, typer.Argument(metavar="HOLD", help="The id from `chordal holds`.")]
Note = Annotated[str | None, text("TEXT", "For the record. The model sees a denial's.")]


def approve(
    hold: HoldId,
    arguments: Annotated[
        str | None, text("JSON", "Run the call with these in place of its own.")
    ] = None,
    note: Note = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Let a held call or task run, or an interrupted call run again."""
    _decide(hold, "approved", by, json, note=note, arguments=json_object(arguments, "--arguments"))


def deny(hold: HoldId, note: Note = None, by: By = None, json: Json = False) -> None:
    """Refuse a held call, task or question."""
    _decide(hold, "denied", by, json, note=note)


def answer(
    hold: HoldId,
    value: Annotated[str, typer.Argument(help="The answer or result, or a choice's number.")],
    by: By = None,
    json: Json = False,
) -> None:
    """Answer a question, or give an interrupted call's result."""
    _decide(hold, "answered", by, json, value=value)


def cancel(task: TaskId, by: By = None, json: Json = False) -> None:
    """Cancel a task. One that has ended stays as it is."""
    with connect() as client:
        task_id = find_task(client, task)
        state = client.cancel(task_id, by)
    already = "is" if state is State.CANCELLED else "had already"
    emit({"id": task_id, "state": state}) if json else write(f"Task {task_id} {already} {state}.")


def say_to(
    task: TaskId,
    message: Annotated[str, typer.Argument(metavar="TEXT", help="What its next turn sees.")],
    by: By = None,
    json: Json = False,
) -> None:
    """Add a message to a task. Its open approvals and questions close, and their calls don't
    run."""
    with ExitStack() as stack:
        client = stack.enter_context(connect())
        task_id = find_task(client, task)
        if must_follow := pid_file.workers_are_temporary(client.settings):
            before = client.task(task_id)
            start_workers(client, before, stack)
        client.say(task_id, message, by)
        told = f"Task {task_id} has the message."
        if not must_follow:
            return emit({"id": task_id}) if json else write(told)
        say(told)
        return _follow_task(client, before, {"id": task_id}, json)


def signal(
    task: TaskId,
    name: Annotated[str, typer.Argument(help="What the task waits for.")],
    value: Annotated[str | None, typer.Argument(help="JSON, or else text.")] = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Send a signal to a task. One that comes before its wait is kept."""
    given: Any = value
    with suppress(ValueError):
        given = from_json(value or "", allow_inf_nan=False)
    with connect() as client:
        task_id = find_task(client, task)
        client.signal(task_id, name, given, by)
    emit({"id": task_id, "name": name}) if json else write(f"Task {task_id} has the signal.")


def _decide(hold_id: str, verdict: Verdict, by: str | None, json: bool, **details: Any) -> None:
    with ExitStack() as stack:
        client = stack.enter_context(connect())
        hold, _ = client.hold(hold_id)
        if verdict == "answered":
            details["value"] = descriptions.chosen(hold, details["value"])
        if must_follow := pid_file.workers_are_temporary(client.settings):
            before = _top_task(client, hold.task_id)
            start_workers(client, client.task(hold.task_id), stack)
        decision = client.decide(hold_id, verdict, by, **details)
        told = f"Hold {hold_id} was {descriptions.decided(decision)}"
        if not must_follow:
            return emit(decision) if json else write(told)
        say(told)
        return _follow_task(client, before, decision.plain(), json)


def _follow_task(client: Client, before: TaskState, done: dict[str, Any], json: bool) -> None:
    """Follow the task to its end or its next hold, since the only workers are this command's.

    `before` is its state before this command changed anything. Every later event is shown.
    """
    follower = Follower(client, before.task.id, json)
    try:
        progress = follower.follow(ask=False, after=len(before.events))
    except KeyboardInterrupt:
        say("\nIt is on record. The task goes on when workers next run.", "yellow")
        raise
    if json:
        return emit(done | {"task": follower.status(progress)})
    if not progress.outcome:
        return follower.print_holds(progress)
    if progress.outcome.error:
        return say(f"The task {progress.state}: {progress.outcome.error}", "red")
    return follower.print_answer(progress.outcome.output)


def start_workers(client: Client, progress: TaskState, stack: ExitStack) -> None:
    """Start this command's workers, if the task needs them.

    Call this before the decision, so that a missing model key leaves the hold open and doesn't fail
    the task.
    """
    if progress.outcome:
        return
    if not (progress.task.request.plan or client.status()["queues"]["chordal.tasks"]["workers"]):
        try:
            check_model(client.settings, progress.task.request.model or progress.task.agent.model)
        except InvalidInput as error:
            raise InvalidInput(
                f"Nothing was decided, as the task couldn't go on. {error}"
            ) from None
    with suppress(Conflict):  # Pools with other settings are running, and they will do.
        stack.enter_context(connect(workers=True))


def _top_task(client: Client, task_id: str) -> TaskState:
    """Return the top task. Following only a subtask would strand its parent."""
    progress = client.task(task_id)
    return _top_task(client, progress.task.parent.id) if progress.task.parent else progress


Name = Annotated[str, typer.Argument(metavar="NAME", help="A capability or an agent.")]
Kind = Annotated[
    Literal["capability", "agent"] | None,
    typer.Option(help="If both have the name, the agent is meant."),
]


def pause(name: Name, kind: Kind = None, by: By = None, json: Json = False) -> None:
    """Start no more steps of a capability or an agent. They wait; running ones finish."""
    with connect() as client:
        paused = client.pause(name, kind, by)
    emit(paused) if json else write(f"The {paused.kind} {name} is paused by {paused.by}.")


def resume(name: Name, kind: Kind = None, json: Json = False) -> None:
    """End a pause, and send its waiting steps on."""
    with connect() as client:
        lifted = client.resume(name, kind)
    waiting = count(lifted.waiting, "step")
    emit(lifted) if json else write(f"The {lifted.kind} {name} is resumed; {waiting} waited.")


def forget(
    tenant: Annotated[str | None, text("NAME", "Whose tasks to erase.")] = None,
    user: Annotated[str | None, text("NAME", "Only this user's, in that tenant.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask first.")] = False,
    json: Json = False,
) -> None:
    """Cancel a tenant's tasks and erase them from the ledger, results, archive and indexes,
    and erase its workspace. With --user, only that user's tasks and notes."""
    if not (tenant or user):
        raise InvalidInput("Give --tenant, --user or both.")
    if not yes:
        named = {"user": user, "tenant": tenant}
        whose = " of ".join(f"the {kind} {as_json(name)}" for kind, name in named.items() if name)
        confirm_erasure("Forgetting", f"every task of {whose}")
    with connect(workers=user is None) as client:  # Only capability workers see the workspaces.
        report = client.forget(tenant, user)
    if not (report.files_erased or user):
        say("Its workspace remains until the capability workers next start.", "yellow")
    if not report.redis_rewritten:
        say("Redis did not rewrite its append-only file, so its disk may hold traces.", "yellow")
    if json:
        return emit(report)
    return write(
        f"Erased {count(report.tasks, 'task')}, of which {report.cancelled} had not ended."
    )

"""The commands that submit one task and follow it: `chordal run`, `plan` and `undo`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from chordal.client import Client
from chordal.client.offline import check_model
from chordal.config.project import read_document
from chordal.core.document import Document
from chordal.core.errors import InvalidInput
from chordal.core.plan import Plan
from chordal.core.task import MAX_REQUEST_BYTES, Request
from chordal.interfaces import pid_file
from chordal.interfaces.cli.app import Exit
from chordal.interfaces.cli.follow import attend, load_settings, require_model
from chordal.interfaces.cli.options import (
    AgentName,
    By,
    Context,
    Detach,
    EndUser,
    Files,
    Key,
    Metadata,
    Model,
    Owner,
    Quiet,
    SecretNames,
    TaskId,
    Wait,
    connect,
    find_task,
    json_object,
    labels,
    secrets,
    text,
    warn_of_missing_workers,
)
from chordal.interfaces.cli.output import Json, emit, say, write
from chordal.interfaces.conversation import preview_undo
from chordal.interfaces.conversation import undo as undo_task


def run(
    prompt: Annotated[str | None, typer.Argument(help="What to do. `-` reads stdin.")] = None,
    model: Model = None,
    agent: AgentName = None,
    input: Annotated[str | None, text("JSON", "The agent's typed input.")] = None,
    files: Files = None,
    system: Annotated[str | None, text("TEXT", "A system message.")] = None,
    capabilities: Annotated[
        list[str] | None,
        text(
            "NAMES", "Offer these. Repeat it or use commas.", "--capabilities", "--capability", "-c"
        ),
    ] = None,
    search: Annotated[
        int | None, text("N", "Retrieve this many more: 5 if none is named, else 0.")
    ] = None,
    tenant: Owner = None,
    user: EndUser = None,
    metadata: Metadata = None,
    secret: SecretNames = None,
    context: Context = None,
    conversation: Annotated[
        str | None, text("NAME", "Tasks that share it share a history.")
    ] = None,
    history: Annotated[
        Path | None, text("FILE", 'Earlier messages, as JSON: [{"role", "content"}].')
    ] = None,
    require_approval: Annotated[
        bool, typer.Option("--require-approval", help="Hold the task before it starts.")
    ] = False,
    idempotency_key: Key = None,
    max_turns: Annotated[int | None, text("N", "The limit on turns.")] = None,
    max_tokens: Annotated[int | None, text("N", "The limit on tokens.")] = None,
    max_cost: Annotated[float | None, text("USD", "The limit on cost.")] = None,
    max_seconds: Annotated[float | None, text("N", "The limit on time, holds included.")] = None,
    stream: Annotated[
        bool | None, typer.Option(help="Show text as it comes. By default, on a terminal.")
    ] = None,
    wait: Wait = False,
    detach: Detach = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Run a task. Progress goes to stderr and the answer to stdout. Ctrl-C cancels it."""
    names = [name.strip() for each in capabilities or () for name in each.split(",")]
    limits = {"turns": max_turns, "tokens": max_tokens, "cost": max_cost, "seconds": max_seconds}
    fields = {
        "prompt": _read_stdin() if prompt == "-" else prompt,
        "agent": agent,
        "input": json_object(input, "--input"),
        "files": files,
        "system": system,
        "model": model,
        "stream": sys.stdout.isatty() and not (json or detach) if stream is None else stream,
        "capabilities": [*filter(None, names)] if names else None,
        "search": search,
        "tenant": tenant,
        "user": user,
        "metadata": labels(metadata),
        "secrets": secrets(secret),
        "context": json_object(context, "--context") or {},
        "conversation": conversation,
        "history": history and read_document(history).data,
        "require_approval": require_approval,
        "idempotency_key": idempotency_key,
        "limits": limits,
    }
    request = Request.parse(fields, "The task")
    settings = load_settings(detach)
    # Temporary workers have this command's settings. If no agent can name the model, check it
    # now, and don't wait for the catalog.
    is_model_known = model or not (agent or settings.project_file.exists())
    if is_model_known and pid_file.workers_are_temporary(settings):
        check_model(settings, model)
    with Client(settings) as client:
        if not model:
            require_model(client, agent, None)
        task_id = client.submit_request(request)
        return attend(client, task_id, wait, quiet, json, detach)


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read(MAX_REQUEST_BYTES + 4).decode("utf-8-sig")
    except UnicodeDecodeError:
        limit = f"{MAX_REQUEST_BYTES:,} bytes"
        raise InvalidInput(f"The prompt on stdin must be UTF-8 text of at most {limit}.") from None


def plan(
    file: Annotated[str, typer.Argument(help="A plan in YAML or JSON. `-` reads stdin.")],
    scope: Annotated[
        bool, typer.Option("--scope", help="Show its blast radius, and run nothing.")
    ] = False,
    files: Files = None,
    tenant: Owner = None,
    user: EndUser = None,
    metadata: Metadata = None,
    secret: SecretNames = None,
    context: Context = None,
    idempotency_key: Key = None,
    wait: Wait = False,
    detach: Detach = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Run a plan: calls with dependencies, and no model."""
    if file == "-":
        document = Document.parse(sys.stdin.buffer.read(MAX_REQUEST_BYTES + 1), "stdin")
    else:
        document = read_document(Path(file))
    given = document.validate(Plan, document.data)
    fields: dict[str, Any] = {"tenant": tenant, "context": json_object(context, "--context") or {}}
    fields |= {"user": user, "metadata": labels(metadata), "secrets": secrets(secret)}
    fields["files"] = files
    with Client(load_settings(detach)) as client:
        if scope:
            radius = client.scope(given, **fields)
            return emit(radius) if json else write(f"{radius}\n{radius.fate}")
        task_id = client.submit_plan(given, idempotency_key=idempotency_key, **fields)
        return attend(client, task_id, wait, quiet, json, detach)


def undo(
    task: TaskId,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what it would do, and change nothing.")
    ] = False,
    by: By = None,
    json: Json = False,
) -> None:
    """Restore the files that a task changed, and remove those that it made."""
    with connect(workers=True) as client:
        task_id = find_task(client, task)
        warn_of_missing_workers(
            client, "chordal.tasks", "chordal.capabilities", "chordal.approvals"
        )
        if dry_run:
            report = preview_undo(client, task_id)
            return emit({"report": report}) if json else write(report)
        undone = undo_task(client, task_id, by)
    emit(asdict(undone)) if json else write(undone.report)
    if undone.changed and not json:
        say(f"To take this back: chordal undo {undone.id}", "dim")
    if not undone.whole:
        raise typer.Exit(Exit.FAILED)
    return None

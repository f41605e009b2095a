"""`chordal run`."""

import sys
from typing import Annotated

import typer

from chordal.client import Client
from chordal.core.errors import InvalidInput
from chordal.core.task import MAX_REQUEST_BYTES, Request
from chordal.interfaces import standing
from chordal.interfaces.cli.attending import attend, load_settings, require_model
from chordal.interfaces.cli.options import (
    AgentName,
    Context,
    Detach,
    Key,
    Model,
    Owner,
    Quiet,
    Wait,
    json_object,
    text,
)
from chordal.interfaces.cli.output import Json
from chordal.offline import check_model


def run(
    prompt: Annotated[str | None, typer.Argument(help="What to do. `-` reads stdin.")] = None,
    model: Model = None,
    agent: AgentName = None,
    input: Annotated[str | None, text("JSON", "The agent's typed input.")] = None,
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
    context: Context = None,
    conversation: Annotated[
        str | None, text("NAME", "Tasks that share it share a history.")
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
        "system": system,
        "model": model,
        "stream": sys.stdout.isatty() and not (json or detach) if stream is None else stream,
        "capabilities": [*filter(None, names)] if names else None,
        "search": search,
        "tenant": tenant,
        "context": json_object(context, "--context") or {},
        "conversation": conversation,
        "require_approval": require_approval,
        "idempotency_key": idempotency_key,
        "limits": limits,
    }
    request = Request.parse(fields, "The task")
    settings = load_settings(detach)
    fleeting = standing.is_fleeting(settings)  # Then the workers have this command's settings.
    if fleeting and (model or not (agent or settings.project_file.exists())):
        check_model(settings, model)  # No agent has a say, so this needn't wait for the catalog.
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

"""What several commands share: their options, and getting a client and a task."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from chordal.core.errors import InvalidInput, NotFound
from chordal.interfaces.cli.output import say

if TYPE_CHECKING:
    from chordal.client import Client


def text(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


By = Annotated[str | None, text("NAME", "Who goes on record. By default, your login name.")]
Tenant = Annotated[str | None, text("NAME", "Only this tenant's.")]
Owner = Annotated[str | None, text("NAME", "The tenant whose work it is.")]
User = Annotated[str | None, text("NAME", "Only this user's.")]
Labels = Annotated[
    list[str] | None, text("KEY=VALUE", "Only tasks with this metadata. Repeat it.", "--metadata")
]
After = Annotated[
    str | None, text("TIME", "Only tasks from then on, as in 2027-01-31T09:00 (UTC).")
]
Before = Annotated[str | None, text("TIME", "Only tasks from before then.")]
EndUser = Annotated[str | None, text("NAME", "The end user whom it is for.", "--user")]
Metadata = Annotated[list[str] | None, text("KEY=VALUE", "A label to find it by. Repeat it.")]
SecretNames = Annotated[
    list[str] | None,
    text("VARIABLE", "Give this environment variable to `call.secrets`. Repeat it.", "--secret"),
]
Within = Annotated[str | None, text("NAME", "As this tenant. By default, as a task with none.")]
AsUser = Annotated[str | None, text("NAME", "As this user. By default, as a task with none.")]
AgentName = Annotated[str | None, text("NAME", "The agent.", "--agent", "-a")]
Model = Annotated[str | None, text("NAME", "The model. `local` needs no key.", "--model", "-m")]
Context = Annotated[str | None, text("JSON", "Trusted values for capabilities.")]
Key = Annotated[str | None, text("KEY", "A repeat gets the first result.")]
Files = Annotated[
    list[Path] | None, text("PATH", "Attach a file. Repeat it for more.", "--file", "-f")
]
Wait = Annotated[
    bool, typer.Option("--wait", help="With no terminal, wait for holds to be decided.")
]
Detach = Annotated[bool, typer.Option("--detach", help="Print the task's id and exit.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
Limit = Annotated[int, typer.Option(metavar="N", help="List at most this many.")]
TaskId = Annotated[str, typer.Argument(metavar="TASK", help="The task's id, or how it begins.")]


def json_object(given: str | None, source: str) -> dict[str, Any] | None:
    if given is None:
        return None
    try:
        value = json.loads(given)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{source}: not JSON ({error}).") from None
    if not isinstance(value, dict):
        raise InvalidInput(f'{source}: expected a JSON object, such as {{"name": "value"}}.')
    return value


def labels(pairs: list[str] | None) -> dict[str, str]:
    if wrong := [pair for pair in pairs or () if "=" not in pair]:
        raise InvalidInput(f"--metadata: expected KEY=VALUE, not {wrong[0]!r}.")
    return dict(pair.partition("=")[::2] for pair in pairs or ())


def secrets(names: list[str] | None) -> dict[str, str]:
    """Read secrets from the environment, since other users can see a command's arguments."""
    if not all(name in os.environ for name in names or ()):
        raise InvalidInput("--secret takes the name of an environment variable that is set.")
    return {name: os.environ[name] for name in names or ()}


RECENT = 1000
"""How many tasks are searched for an id of which only the start is given."""


def connect(workers: bool = False) -> Client:
    """Return a client for a `with` block. `workers` starts the embedded stack's pools."""
    from chordal.client import Client

    return Client(workers=workers)


def find_task(client: Client, given: str) -> str:
    """Return the id of the task whose id starts with this text, or the text if there is none."""
    try:
        return client.task(given).task.id
    except NotFound:
        recent = client.tasks(limit=RECENT) if len(given) >= 4 else []
    found = [task.id for task in recent if task.id.startswith(given)]
    if len(found) > 1:
        raise InvalidInput(f"The ids of {len(found)} tasks begin with {given!r}. Give more of it.")
    return found[0] if found else given


def warn_of_index_lag(client: Client) -> None:
    if (behind := client.memory.behind()) > 100:
        say(f"The index is up to {behind:,} tasks behind. Run this again to go on.", "yellow")


def warn_of_missing_workers(client: Client, *queues: str) -> None:
    """Warn if nobody consumes one of these queues. An embedded stack starts its own workers."""
    if client.settings.redis_url:
        status = client.status()["queues"]
        for name in queues:
            if not status[name]["workers"]:
                say(f"Waiting for a worker on {name}. Ctrl-C gives up.", "yellow")


def attend(client: Client, task_id: str, wait: bool = False, json: bool = False) -> None:
    """Follow a task as `chordal run` does: its progress, holds, answer and exit code."""
    from chordal.interfaces.cli import follow

    follow.attend(client, task_id, wait, quiet=False, json=json)


def serve_mcp(tenant: str | None) -> None:
    """Be an MCP server on stdin and stdout, until the input ends."""
    import asyncio

    from chordal.interfaces.mcp import stdio

    with connect(workers=True) as client:
        asyncio.run(stdio.serve(client.aio, tenant))

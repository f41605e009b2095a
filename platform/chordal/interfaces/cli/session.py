"""How a command gets its client and its task, and says what it is waiting for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chordal.core.errors import InvalidInput, NotFound
from chordal.interfaces.cli.output import say

if TYPE_CHECKING:
    from chordal.client import Client

RECENT = 1000
"""How many tasks are searched for an id of which only the start is given."""


def connect(workers: bool = False) -> Client:
    """Use it in a `with`. `workers` says whether an embedded stack must run its pools."""
    from chordal.client import Client

    return Client(workers=workers)


def find_task(client: Client, given: str) -> str:
    """The id that begins so. What matches nothing is returned as it is, for the caller to try."""
    try:
        return client.task(given).task.id
    except NotFound:
        recent = client.tasks(limit=RECENT) if len(given) >= 4 else []
    found = [task.id for task in recent if task.id.startswith(given)]
    if len(found) > 1:
        raise InvalidInput(f"The ids of {len(found)} tasks begin with {given!r}. Give more of it.")
    return found[0] if found else given


def admit_lag(client: Client) -> None:
    if (behind := client.memory.behind()) > 100:
        say(f"The index is up to {behind:,} tasks behind. Run this again to go on.", "yellow")


def warn_of_missing_workers(client: Client, *queues: str) -> None:
    """For a command that would otherwise wait in silence. An embedded stack starts its own."""
    if client.settings.redis_url:
        status = client.status()["queues"]
        for name in queues:
            if not status[name]["workers"]:
                say(f"Waiting for a worker on {name}. Ctrl-C gives up.", "yellow")


def attend(client: Client, task_id: str, wait: bool = False, json: bool = False) -> None:
    """Follow a task as `chordal run` does: its progress, holds, answer and exit code."""
    from chordal.interfaces.cli import attending

    attending.attend(client, task_id, wait, quiet=False, json=json)

"""How a command gets its client, and stays with a task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chordal.interfaces.cli.output import say

if TYPE_CHECKING:
    from chordal.client import Client


def connect(workers: bool = False) -> Client:
    """Use it in a `with`. `workers` says whether an embedded stack must run its pools."""
    from chordal.client import Client

    return Client(workers=workers)


def warn_of_missing_workers(client: Client, *queues: str) -> None:
    """For a command that would otherwise wait in silence. An embedded stack starts its own."""
    if client.settings.redis_url:
        status = client.status()["queues"]
        for name in queues:
            if not status[name]["workers"]:
                say(f"Waiting for a worker on {name}. Ctrl-C gives up.", "yellow")


def attend(client: Client, task_id: str, wait: bool = False, json: bool = False) -> None:
    """Follow a task as `chordal run` does: its progress, holds, answer and exit code."""
    from chordal.interfaces.cli import run

    run.attend(client, task_id, wait, quiet=False, json=json)

"""How a command gets its client, and stays with a task."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chordal.client import Client


def connect(workers: bool = False) -> Client:
    """Use it in a `with`. `workers` says whether an embedded stack must run its pools."""
    from chordal.client import Client

    return Client(workers=workers)


def attend(client: Client, task_id: str, wait: bool = False, json: bool = False) -> None:
    """Follow a task as `chordal run` does: its progress, holds, answer and exit code."""
    from chordal.interfaces.cli import run

    run.attend(client, task_id, wait, quiet=False, json=json)

"""`chordal watch`."""

import sys
import time
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from chordal.client import Client
from chordal.concurrency import in_thread
from chordal.core.errors import InvalidInput
from chordal.core.hold import Decision, Hold, Verdict
from chordal.interfaces import pid_file
from chordal.interfaces.cli.decisions import start_workers
from chordal.interfaces.cli.follow import at_terminal
from chordal.interfaces.cli.options import By, Tenant, connect
from chordal.interfaces.cli.output import Json, as_json, write


def watch(tenant: Tenant = None, by: By = None, json: Json = False) -> None:
    """Show live tasks, and decide holds. With --json, print a line for each change instead."""
    if json:
        with connect() as client:
            return _print_changes(client, tenant)
    if not find_spec("textual"):
        raise InvalidInput("`chordal watch` needs an extra: install Chordal as `chordal[tui]`.")
    if not (at_terminal() and sys.stdout.isatty()):
        raise InvalidInput("`chordal watch` needs a terminal. Without one, add --json.")
    from chordal.interfaces.tui.app import Watch

    with ExitStack() as stack:
        client = stack.enter_context(connect())

        async def decide(hold: Hold, verdict: Verdict, details: dict[str, Any]) -> Decision:
            if pid_file.workers_are_temporary(client.settings):
                await in_thread(start_workers, client, await client.aio.task(hold.task_id), stack)
            return await client.aio.decide(hold.id, verdict, by, **details)

        return Watch(client.aio, tenant, decide).run()


def _print_changes(client: Client, tenant: str | None) -> None:
    """Print each recent task when it changes, and each hold when it opens, until stopped."""
    printed: set[str] = set()
    while True:
        tasks = [{"task": task} for task in client.tasks(tenant=tenant, limit=100)[::-1]]
        holds = [{"hold": hold} for hold in client.holds(tenant=tenant)]
        lines = [*map(as_json, [*tasks, *holds])]
        for line in lines:
            if line not in printed:
                write(line)
        printed = {*lines}
        time.sleep(1)

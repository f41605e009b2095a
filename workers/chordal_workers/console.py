"""The `chordal` command: the commands over the client, and those that run workers."""

import gc
import sys
from contextlib import ExitStack

SERVING = {
    "up": ("chordal_workers.commands.up:up", "Run the pools, the API, the console and Flower."),
    "serve": ("chordal.interfaces.cli.serve:serve", "Serve the API, the console and the inbox."),
    "worker": ("chordal_workers.commands.worker:worker", "Run one worker until stopped."),
    "doctor": ("chordal_workers.commands.doctor:doctor", "Check that everything is set up."),
    "migrate": (
        "chordal_workers.commands.migrate:migrate",
        "Update the archive's tables and publish the catalog.",
    ),
}


def main() -> None:
    try:
        _main()
    except KeyboardInterrupt:  # While still importing, or cleaning up.
        sys.exit(130)


def _main() -> None:
    # Imports make no garbage, so most commands now end before the first collection. Workers and
    # the server lower the threshold once they have started.
    gc.set_threshold(200_000)
    with ExitStack() as stack:
        stack.callback(gc.freeze)  # Spares the exit a collection over every imported module.
        # Others wait for a member who is starting the pools, and stdin (-) may wait for them.
        if sys.argv[1:2] == ["run"] and not {"-", "-h", "--help"} & {*sys.argv}:
            from chordal_workers.embedded import head_start

            stack.enter_context(head_start())
        from chordal.interfaces.cli.app import COMMANDS, execute

        execute(COMMANDS | SERVING)

"""The `chordal` command: the commands over the client, and those that run workers."""

from chordal.interfaces.cli.app import COMMANDS, execute

SERVING = {
    "up": ("chordal_workers.commands.up:up", "Run the three pools and Flower until stopped."),
    "worker": ("chordal_workers.commands.worker:worker", "Run one worker until stopped."),
}


def main() -> None:
    execute(COMMANDS | SERVING)

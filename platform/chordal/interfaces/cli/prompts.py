"""Asking the person at the terminal to decide a hold."""

import json
import select
import sys

from chordal.client import Client
from chordal.core.errors import Conflict, InvalidInput
from chordal.core.hold import Hold
from chordal.interfaces.cli import wording
from chordal.interfaces.cli.options import json_object
from chordal.interfaces.cli.output import say


class _DecidedElsewhere(Exception):
    pass


def at_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


class Prompt:
    def __init__(self, client: Client, hold: Hold) -> None:
        self._client, self._hold = client, hold

    def ask(self) -> None:
        """Returns once the hold is decided, here or elsewhere. Raises `EOFError` on Ctrl-D."""
        say(f"\n{wording.explain(self._hold)}", "yellow")
        while not self._client.hold(self._hold.id)[1]:
            try:
                self._question() if self._hold.kind == "question" else self._approval()
            except (InvalidInput, Conflict) as error:
                say(str(error), "red")
            except _DecidedElsewhere:
                say("")

    def _question(self) -> None:
        if text := self._read("Your answer: "):
            self._client.answer(self._hold.id, wording.chosen(self._hold, text))

    def _approval(self) -> None:
        client, hold = self._client, self._hold
        interrupted, editable = hold.kind == "interrupted", hold.capability is not None
        offer = "[y]es, [n]o" + ", [e]dit" * editable + ", give its [r]esult" * interrupted
        reply = self._read(f"{'Run it again' if interrupted else 'Approve'}? {offer}: ")
        word, _, note = reply.partition(" ")
        match word.lower().rstrip(",:"):
            case "y" | "yes":
                client.approve(hold.id, note=note or None)
            case "n" | "no":
                client.deny(hold.id, note=note or None)
            case "e" | "edit" if editable:
                if (edited := _edit(json.dumps(hold.arguments, indent=2))) is not None:
                    client.approve(hold.id, arguments=json_object(edited, "The arguments"))
            case "r" | "result" if interrupted:
                client.answer(hold.id, note or self._read("Its result: "))
            case _:
                say("A note for the model may follow, as in `n use the other file`.", "dim")

    def _read(self, prompt: str) -> str:
        say(prompt, end="")
        while not select.select([sys.stdin], [], [], 0.25)[0]:
            if self._client.hold(self._hold.id)[1]:
                raise _DecidedElsewhere
        if not (line := sys.stdin.readline()):
            raise EOFError
        return line.strip()


def _edit(text: str) -> str | None:
    """In $VISUAL or $EDITOR. None if it was not saved."""
    import click

    try:
        return click.edit(text, extension=".json")
    except click.ClickException as error:
        raise InvalidInput(f"{error.message}. Set EDITOR to an editor that is installed.") from None

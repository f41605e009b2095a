"""`chordal chat`."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from chordal.client import Client
from chordal.core.errors import ChordalError, InvalidInput, unknown
from chordal.core.handoff import AUTO
from chordal.interfaces import standing
from chordal.interfaces.cli import wording
from chordal.interfaces.cli.app import Exit
from chordal.interfaces.cli.following import Follower
from chordal.interfaces.cli.markdown import MarkdownFollower
from chordal.interfaces.cli.options import AgentName, Model, Owner, text
from chordal.interfaces.cli.output import Json, brief, emit, printable, say
from chordal.interfaces.cli.prompts import at_terminal
from chordal.interfaces.conversation import Conversation, latest
from chordal.offline import check_model
from chordal.settings import Settings

COMMANDS = {
    "/pin": "PATH: show the model a file with every message. Alone, list the pins.",
    "/unpin": "PATH: stop showing it. Alone, unpin all.",
    "/undo": "Take back the last changes to the workspace.",
    "/agent": "NAME: talk to that agent. Alone, list the agents.",
    "/auto": "Have an agent chosen for each message.",
    "/help": "Show this.",
    "/exit": "Leave, as Ctrl-D does. Ctrl-C cancels a task, and Alt-Enter adds a line.",
}


def chat(
    agent: AgentName = None,
    model: Model = None,
    conversation: Annotated[str | None, text("NAME", "Start or resume this one.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume your last chat.")] = False,
    tenant: Owner = None,
    json: Json = False,
) -> None:
    """Hold a conversation in the terminal. /help lists its commands."""
    settings = Settings.load()
    has_say = agent or resume or conversation or settings.project_file.exists()
    if standing.is_fleeting(settings) and not (has_say or model):
        check_model(settings, None)
    with Client(settings) as client:
        name = conversation or (latest(client, tenant) if resume else None)
        talk = Conversation(client, name, tenant, model)
        if agent:
            talk.choose(agent)
        say(f"Conversation {talk.name}. /help lists the commands.", "dim")
        if talk.earlier:
            say(f"> {brief(talk.earlier[-1].prompt)}", "dim")
            _follow(client, talk.earlier[-1].id, json)
        for line in _lines(talk):
            word, _, rest = line.partition(" ")
            try:
                if word == "/exit":
                    break
                if word.startswith("/") and word[1:].isalpha():  # Not a path such as /etc/hosts.
                    _command(client, talk, word, rest.strip())
                elif line:
                    _follow(client, talk.send(line, sys.stdout.isatty() and not json), json)
            except ChordalError as error:
                say(f"Error: {error}", "red")
            except KeyboardInterrupt:
                say("")
        owner = ["--tenant", tenant] if tenant else []
        say(f"To resume: chordal chat {shlex.join(['--conversation', talk.name, *owner])}", "dim")


def _lines(talk: Conversation) -> Iterator[str]:
    if not (at_terminal() and sys.stdout.isatty()):
        yield from map(str.strip, sys.stdin)
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.history import InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        history=InMemoryHistory([task.prompt for task in talk.earlier]),
        completer=WordCompleter([*COMMANDS], sentence=True),
        complete_while_typing=False,
        key_bindings=keys,
    )
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt(printable(f"\n{talk.agent or ''}> ")).strip()


def _follow(client: Client, task_id: str, json: bool) -> None:
    drawn = MarkdownFollower(client, task_id) if sys.stdout.isatty() and not json else None
    follower = drawn or Follower(client, task_id, json)
    try:
        try:
            progress = follower.follow(ask=at_terminal())
        finally:
            if drawn:
                drawn.close()
    except KeyboardInterrupt:
        return say(f"\nThe task is {client.cancel(task_id)}.", "yellow")
    if not (outcome := progress.outcome):  # A further message would only wait behind it.
        emit(follower.standing(progress)) if json else follower.print_holds(progress)
        raise typer.Exit(Exit.HELD)
    if outcome.state != "succeeded":
        if json:
            emit({"id": task_id, "state": outcome.state, "error": outcome.error})
        return say(str(outcome.error), "red")
    emit(outcome.result(task_id)) if json else follower.print_answer(outcome.output)
    return say(f"task {task_id[:8]}, {wording.spent(outcome.usage)}", "dim")


def _command(client: Client, talk: Conversation, word: str, rest: str) -> None:
    match word:
        case "/pin" | "/unpin":
            if word == "/unpin":
                talk.unpin(rest)
            elif rest:
                talk.pin(rest)
            say(f"Pinned: {', '.join(talk.pins) or 'nothing'}")
        case "/undo":
            say(talk.undo().report)
        case "/agent" if not rest:
            agents = {name: each.description for name, each in client.catalog().agents.items()}
            for name, description in ({"default": ""} | agents).items():
                mark = "*" if name == (talk.agent or "default") else " "
                say(f"{mark} {name}  {brief(description)}")
        case "/agent" | "/auto":
            talk.choose(rest if word == "/agent" else AUTO)
        case "/help":
            say("\n".join(f"{name:8}{line}" for name, line in COMMANDS.items()))
        case _:
            raise InvalidInput(unknown("command", word, COMMANDS))

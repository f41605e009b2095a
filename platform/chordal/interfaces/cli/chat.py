"""`chordal chat`, with replies drawn as Markdown while they stream."""

import math
import shlex
import sys
import termios
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment

from chordal.client import Client
from chordal.client.fields import LimitsFields
from chordal.client.offline import check_model
from chordal.config.settings import Settings
from chordal.core.agent import AUTO
from chordal.core.errors import ChordalError, InvalidInput, unknown
from chordal.core.events import Finished, Held, JournalEvent, Offered, Replied, Streamed
from chordal.core.task_state import TaskState
from chordal.interfaces import pid_file
from chordal.interfaces.autonomous import AutonomousRun, RunLimits, Stopped, listed
from chordal.interfaces.cli.descriptions import spent
from chordal.interfaces.cli.follow import Follower, at_terminal, exit_held, list_files
from chordal.interfaces.cli.options import AgentName, Model, Owner, text
from chordal.interfaces.cli.output import Json, as_json, brief, emit, printable, say
from chordal.interfaces.conversation import Conversation, latest


class Reply:
    """Markdown for Rich. `tail` keeps only what fits on the screen, as no more can be redrawn."""

    def __init__(self, text: str = "", tail: bool = False) -> None:
        self.text, self._tail = text, tail

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        markdown = Markdown(printable(self.text), hyperlinks=False)
        lines = console.render_lines(markdown, options.update(height=None), pad=False)
        for line in lines[-max(1, console.height - 2) :] if self._tail else lines:
            # Again, since an entity such as &#x202e; has only now become a character.
            yield from (Segment(printable(part.text), part.style) for part in line)
            yield Segment.line()


def draw(output: Any) -> None:
    text = output if isinstance(output, str) else f"```json\n{as_json(output, 2)}\n```"
    Console().print(Reply(text))


class MarkdownFollower(Follower):
    def __init__(self, client: Client, task_id: str, draws: bool = True) -> None:
        """With `draws=False`, show only the calls and holds, and none of the replies."""
        super().__init__(client, task_id, json=False)
        self._draws = draws
        self._reply = Reply(tail=True)
        self._live: Live | None = None
        self._drawn = ""

    def _show(self, event: JournalEvent) -> None:
        if isinstance(event, Streamed):
            self._reply.text = event.text if event.start else self._reply.text + event.text
            if not self._live:
                self._live = Live(self._reply, transient=True, refresh_per_second=10)
                self._live.start(refresh=True)
            return
        self.close()
        if isinstance(event, Replied) and self._draws and (text := event.message.text):
            self._drawn = text
            draw(text)
        if isinstance(event, Held) and at_terminal():
            termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed ahead decides nothing.
        if not isinstance(event, Offered | Finished):
            super()._show(event)

    def close(self) -> None:
        if self._live:
            self._live.stop()
        self._live, self._reply.text = None, ""

    def print_answer(self, output: Any) -> None:
        if output != self._drawn:
            draw(output)


COMMANDS = {
    "/attach": "PATH: send a file with the next message. Alone, take them all back.",
    "/pin": "PATH: show the model a file with every message. Alone, list the pins.",
    "/unpin": "PATH: stop showing it. Alone, unpin all.",
    "/undo": "Take back the last changes to the workspace.",
    "/agent": "NAME: talk to that agent. Alone, list the agents.",
    "/auto": "Have an agent chosen for each message.",
    "/autonomous": "GOAL: have the agent list the work, do it and check it. Alone, go on.",
    "/tasks": "Show that list.",
    "/help": "Show this.",
    "/exit": "Leave, as Ctrl-D does. Ctrl-C cancels a task, and Alt-Enter adds a line.",
}


def chat(
    agent: AgentName = None,
    model: Model = None,
    conversation: Annotated[str | None, text("NAME", "Start or resume this one.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume your last chat.")] = False,
    tenant: Owner = None,
    autonomous: Annotated[
        bool, typer.Option("--autonomous", help="Take each message as a goal for /autonomous.")
    ] = False,
    max_steps: Annotated[
        int, typer.Option(min=1, metavar="N", help="Attempts at tasks in an autonomous run.")
    ] = RunLimits.steps,
    max_minutes: Annotated[
        float, typer.Option(metavar="N", help="How long an autonomous run may take.")
    ] = RunLimits.minutes,
    max_cost: Annotated[float | None, text("USD", "What an autonomous run may spend.")] = None,
    json: Json = False,
) -> None:
    """Hold a conversation in the terminal. /help lists its commands."""
    if not all(0 < most < math.inf for most in (max_minutes, 1 if max_cost is None else max_cost)):
        raise InvalidInput("--max-minutes and --max-cost must be more than 0.")
    settings, limits = Settings.load(), RunLimits(max_steps, max_minutes, max_cost)
    may_name_model = agent or resume or conversation or settings.project_file.exists()
    if pid_file.workers_are_temporary(settings) and not (may_name_model or model):
        check_model(settings, None)
    with Client(settings) as client:
        name = conversation or (latest(client, tenant) if resume else None)
        talk = Conversation(client, name, tenant, model)
        if agent:
            talk.choose(agent)
        say(f"Conversation {talk.name}. /help lists the commands.", "dim")
        waiting: deque[str] = deque()
        lines, follow = _lines(talk), partial(_follow, client, talk, waiting, json)
        if talk.earlier:
            last = talk.earlier[-1]
            say(f"> {brief(last.prompt)}", "dim")
            if not (last.finished or at_terminal()) and (first := next(lines, "")):
                _steer_or_queue(talk, waiting, first)
            follow(last.id)
        while (line := waiting.popleft() if waiting else next(lines, None)) is not None:
            word, _, rest = line.partition(" ")
            try:
                if word == "/exit":
                    break
                if word == "/autonomous" or (autonomous and line and not _is_command(line)):
                    goal = rest.strip() if word == "/autonomous" else line
                    _work(client, talk, waiting, json, goal, limits)
                elif _is_command(line):
                    _command(client, talk, word, rest.strip())
                elif line:
                    follow(talk.send(line, sys.stdout.isatty() and not json))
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


def _is_command(line: str) -> bool:
    word = line.partition(" ")[0]
    return word.startswith("/") and word[1:].isalpha()  # Not a path such as /etc/hosts.


def _steer_or_queue(talk: Conversation, waiting: deque[str], line: str) -> None:
    """Send a line to the running task, or queue it until that task has ended."""
    if _is_command(line) or not talk.steer(line):
        waiting.append(line)
        say("That waits until the task has ended.", "dim")


def _work(
    client: Client,
    talk: Conversation,
    waiting: deque[str],
    json: bool,
    goal: str,
    limits: RunLimits,
) -> None:
    """Run the autonomous mode for a new goal or, with none, continue the current list."""
    if not goal and all(item.state == "done" for item in talk.items):
        raise InvalidInput("No task is left to go on with. Give a goal: /autonomous GOAL")

    def ask(prompt: str, left: LimitsFields, is_shown: bool) -> TaskState:
        if waiting:
            raise Stopped("you typed something")
        task_id = talk.send(prompt, is_shown and sys.stdout.isatty() and not json, left)
        _follow(client, talk, waiting, json, task_id, is_shown)
        return client.task(task_id)

    run, why = AutonomousRun(talk.items, limits, ask, partial(say, colour="cyan")), None
    try:
        if goal:
            run.plan(goal)
        run.work()
    except Stopped as stopped:
        why = str(stopped)
    say(listed(talk.items), "cyan")
    if json:
        emit({"tasks": talk.items, "stopped": why})
    if not why:
        return say("Every task is done and checked.", "green")
    return say(f"The run stopped: {why}. /autonomous goes on with the list.", "yellow")


def _follow(
    client: Client,
    talk: Conversation,
    waiting: deque[str],
    json: bool,
    task_id: str,
    is_shown: bool = True,
) -> None:
    """Follow a task to its end. With `is_shown=False`, its answer is not printed."""
    is_drawn = sys.stdout.isatty() and not json
    drawn = MarkdownFollower(client, task_id, is_shown) if is_drawn else None
    follower = drawn or Follower(client, task_id, json)
    if at_terminal():
        follower.on_line = partial(_steer_or_queue, talk, waiting)
    try:
        try:
            progress = follower.follow(ask=at_terminal())
        finally:
            if drawn:
                drawn.close()
    except KeyboardInterrupt:
        return say(f"\nThe task is {client.cancel(task_id)}.", "yellow")
    if not (outcome := progress.outcome):
        exit_held(follower, progress, json)
    if outcome.state != "succeeded":
        if json:
            emit(
                {
                    "id": task_id,
                    "state": outcome.state,
                    "error": outcome.error,
                    "code": outcome.code,
                }
            )
        return say(str(outcome.error), "red")
    if not is_shown:
        return None
    emit(outcome.result(task_id)) if json else follower.print_answer(outcome.output)
    list_files(progress)
    return say(f"task {task_id[:8]}, {spent(outcome.usage)}", "dim")


def _path(typed: str) -> Path:
    """Read a typed path. A terminal quotes or escapes that of a file that is dropped on it."""
    with suppress(ValueError):
        (word,) = shlex.split(typed)
        typed = typed if Path(typed).exists() else word
    return Path(typed).expanduser()


def _command(client: Client, talk: Conversation, word: str, rest: str) -> None:
    match word:
        case "/pin" | "/unpin":
            if word == "/unpin":
                talk.unpin(rest)
            elif rest:
                talk.pin(rest)
            say(f"Pinned: {', '.join(talk.pins) or 'nothing'}")
        case "/attach":
            talk.attach(_path(rest)) if rest else talk.files.clear()
            say(f"Attached: {', '.join(file.name for file in talk.files) or 'nothing'}")
        case "/undo":
            say(talk.undo().report)
        case "/agent" if not rest:
            agents = {name: each.description for name, each in client.catalog().agents.items()}
            for name, description in ({"default": ""} | agents).items():
                mark = "*" if name == (talk.agent or "default") else " "
                say(f"{mark} {name}  {brief(description)}")
        case "/agent" | "/auto":
            talk.choose(rest if word == "/agent" else AUTO)
        case "/tasks":
            say(listed(talk.items) or "There is no list. /autonomous GOAL makes one.")
        case "/help":
            say("\n".join(f"{name:13}{line}" for name, line in COMMANDS.items()))
        case _:
            raise InvalidInput(unknown("command", word, COMMANDS))

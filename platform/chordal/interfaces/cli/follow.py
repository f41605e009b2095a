"""Following a task: its progress on stderr, its holds at the terminal, and its answer."""

import json
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

import typer

from chordal.client import Client
from chordal.client.offline import check_model
from chordal.config.settings import Settings
from chordal.core import journal
from chordal.core.agent import AUTO
from chordal.core.errors import ChordalError, Conflict, InvalidInput
from chordal.core.events import (
    Answered,
    Called,
    Carried,
    Drafted,
    Expired,
    Finished,
    JournalEvent,
    Kept,
    Masked,
    Replied,
    Retried,
    Reviewed,
    Reviewing,
    Shown,
    Stepped,
    Streamed,
    Submitted,
    typed,
)
from chordal.core.hold import Hold
from chordal.core.model import LOCAL_NOTICE
from chordal.core.task_state import TaskState
from chordal.interfaces import pid_file
from chordal.interfaces.cli.app import Exit
from chordal.interfaces.cli.descriptions import chosen, describe, explain, ways
from chordal.interfaces.cli.options import json_object
from chordal.interfaces.cli.output import as_text, brief, emit, say, write

OnLine = Callable[[str], None]
"""Takes a line that was typed while a task is under way."""


class _DecidedElsewhere(Exception):
    pass


def at_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


class Prompt:
    def __init__(self, client: Client, hold: Hold, on_line: OnLine | None = None) -> None:
        self._client, self._hold, self._on_line = client, hold, on_line

    def ask(self) -> None:
        """Returns once the hold is decided, here or elsewhere. Raises `EOFError` on Ctrl-D."""
        say(f"\n{explain(self._hold)}", "yellow")
        if self._on_line and self._hold.kind == "approval":
            say("Or type a message, which takes this back.", "dim")
        while not self._client.hold(self._hold.id)[1]:
            try:
                self._question() if self._hold.kind == "question" else self._approval()
            except (InvalidInput, Conflict) as error:
                say(str(error), "red")
            except _DecidedElsewhere:
                say("")

    def _question(self) -> None:
        if text := self._read("Your answer: "):
            self._client.answer(self._hold.id, chosen(self._hold, text))

    def _approval(self) -> None:
        client, hold = self._client, self._hold
        interrupted, editable = hold.kind == "interrupted", hold.capability is not None
        offer = (
            "[y]es, [n]o"
            + (", [e]dit" if editable else "")
            + (", give its [r]esult" if interrupted else "")
        )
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
            case _ if self._on_line and len(reply) > 1:
                self._on_line(reply)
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
    """Open the text in $VISUAL or $EDITOR. Returns None if it was not saved."""
    import click

    try:
        return click.edit(text, extension=".json")
    except click.ClickException as error:
        raise InvalidInput(f"{error.message}. Set EDITOR to an editor that is installed.") from None


IDLE_SECONDS = 3
"""How long nothing may happen before we look whether any worker is there."""
SUBTASK_SECONDS = 0.5
"""How often we look for a subtask's holds."""
TYPING_SECONDS = 0.05
"""How often a chat looks for a typed line."""
_SILENT = (Submitted, Replied, Shown, Kept, Drafted, Answered, Reviewing, Reviewed, Carried)


def _delays(client: Client) -> Iterator[tuple[str, str]]:
    """Yield each thing that may keep a task waiting, and a warning about it."""
    published, status = client.catalog().published, client.status()
    for pause in status["paused"]:
        if pause["waiting"]:
            what = f"{pause['kind']} {pause['name']}"
            yield what, f"The {what} is paused, so the task may wait for `chordal resume`."
    for model in status["rate_limited"]:
        yield f"model {model}", f"The model {model} is at its rate limit, so the task may wait."
    for outage in status["outages"]:
        if outage["waiting"]:
            warning = f"A model is down, so the task may wait. {outage['reason']}"
            yield f"outage {outage['model']}", warning
    for name, queue in status["queues"].items():
        needed = queue["queued"] or (name == "chordal.capabilities" and not published)
        if needed and not queue["workers"]:
            kind = name.removeprefix("chordal.").replace(".", " --pool ")
            advice = f"Start one with `chordal worker {kind}`, or all with `chordal up`."
            yield name, f"No worker consumes {name}, so the task may wait. {advice}"


class Follower:
    def __init__(self, client: Client, task_id: str, json: bool, quiet: bool = False) -> None:
        self._client, self._task_id, self._quiet = client, task_id, quiet
        # Only a terminal can take text that may turn out not to be the answer.
        self._stream = write if sys.stdout.isatty() and not json else say
        self._streamed = self._last_reply = ""
        self._warned: set[str] = set()
        self.on_line: OnLine | None = None
        self._events: SimpleQueue[JournalEvent | Exception] = SimpleQueue()

    def follow(self, ask: bool, wait: bool = False, after: int = 0) -> TaskState:
        """Show the task's events, but for the first `after`, until it ends.

        Without `ask` or `wait`, also return once it only waits for holds.
        """
        progress = self._client.task(self._task_id)
        for past in progress.events[after:]:
            self._show(past)
        if not progress.outcome:
            threading.Thread(target=self._listen, args=(len(progress.events),), daemon=True).start()
        self._warn_of_delays()
        while not progress.outcome:
            if self._events.empty() and (holds := self._holds(progress)):
                ask = ask and self._ask(holds)
                if not (ask or wait) and self._is_stuck(progress):
                    break
            if event := self._next(SUBTASK_SECONDS if progress.open_subtasks else IDLE_SECONDS):
                self._show(event)
                if not isinstance(event, Streamed):
                    progress.extend([event])
        return progress

    def _holds(self, progress: TaskState) -> list[Hold]:
        """A subtask's holds are not in this task's journal, but it waits for them all the same."""
        if progress.open_subtasks:
            return self._client.holds(task_id=self._task_id)
        return progress.open_holds

    def _is_stuck(self, progress: TaskState) -> bool:
        """Whether nothing can move until a person decides."""
        held = {hold.step for hold in progress.open_holds}
        for step, child in progress.subtasks.items():
            if step not in progress.results and self._is_stuck(self._client.task(child)):
                held.add(step)
        calls = {event.step for event in progress.find(Called)}
        return bool(held) and calls <= held | progress.results.keys()

    def _listen(self, after: int) -> None:
        try:
            for event in self._client.events(self._task_id, after):
                self._events.put(typed(event))
        except Exception as error:
            self._events.put(error)

    def _next(self, seconds: float) -> JournalEvent | None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._read_typed()
            try:
                event = self._events.get(timeout=TYPING_SECONDS if self.on_line else seconds)
            except Empty:
                continue
            if isinstance(event, Exception):
                raise event
            return event
        self._warn_of_delays()
        return None

    def _read_typed(self) -> None:
        while self.on_line and select.select([sys.stdin], [], [], 0)[0]:
            if not (line := sys.stdin.readline()):  # Ctrl-D, or the terminal has closed.
                self.on_line = None
            elif line.strip():
                self.on_line(line.strip())

    def _ask(self, holds: list[Hold]) -> bool:
        """Ask about the first hold. Returns False once the input has ended."""
        hold = min(holds, key=lambda hold: [*map(int, hold.step.split("."))])
        try:
            if not self._client.hold(hold.id)[1]:
                Prompt(self._client, hold, self.on_line).ask()
        except EOFError:
            say("")
            return False
        return True

    def _warn_of_delays(self) -> None:
        for cause, warning in _delays(self._client):
            if cause not in self._warned:
                self._warned.add(cause)
                say(warning, "yellow")

    def _show(self, event: JournalEvent) -> None:
        if isinstance(event, Streamed):
            if event.start:
                self._end_stream("")
            if not (self._quiet and self._stream is say):
                self._streamed += event.text
                self._stream(event.text, end="")
            return
        if isinstance(event, Replied | Retried) and not journal.is_call(event.step):
            self._end_stream(event.message.text if isinstance(event, Replied) else "")
        if self._quiet or isinstance(event, (*_SILENT, Stepped, Expired, Masked)):
            return
        if not isinstance(event, Finished) or event.outcome.state == "succeeded":
            step = f"{event.step} " if journal.is_call(event.step) else ""
            say(brief(f"{step}{event.type} {describe(event)}", 180), "dim")

    def _end_stream(self, reply: str) -> None:
        """Print the rest of the reply. Streamed pieces aren't stored, so some may be missing."""
        self._last_reply = ""
        if self._streamed:
            self._last_reply = reply if reply.startswith(self._streamed) else ""
            self._stream(self._last_reply[len(self._streamed) :])
            self._streamed = ""

    def print_answer(self, output: Any) -> None:
        if not (self._stream is write and output and output == self._last_reply):
            write(as_text(output))

    def print_holds(self, progress: TaskState) -> None:
        for hold in self._holds(progress):
            write(f"{explain(hold)}\n  {ways(hold)}")
        say(f"Task {self._task_id} is held. It carries on once decided.", "yellow")

    def status(self, progress: TaskState) -> dict[str, Any]:
        """Return the task's outcome or its holds, for `--json`."""
        if progress.outcome:
            return {"id": self._task_id} | progress.outcome.plain()
        return {"id": self._task_id, "state": "held", "holds": self._holds(progress)}


def load_settings(detach: bool) -> Settings:
    settings = Settings.load()
    if detach and pid_file.workers_are_temporary(settings):
        raise InvalidInput("With --detach nothing would run the task. Start `chordal up` first.")
    return settings


def require_model(client: Client, agent: str | None, model: str | None) -> None:
    """Fail early if this command starts the workers, and its settings give them no model."""
    if pid_file.workers_are_temporary(client.settings) and (model or agent != AUTO):
        found = client.catalog().agent(agent)
        if found.uses_model:
            check_model(client.settings, model or found.model)


def attend(
    client: Client, task_id: str, wait: bool, quiet: bool, json: bool, detach: bool = False
) -> None:
    """Follow a task that was just submitted to its end. Ctrl-C cancels it."""
    if detach:
        return emit({"id": task_id}) if json else write(task_id)
    try:
        _print_start(client, task_id, quiet)
        return _follow_to_end(Follower(client, task_id, json, quiet), wait, json)
    except KeyboardInterrupt:
        state = client.cancel(task_id)
        say(f"\nTask {task_id} is {state}.", "yellow")
        if json:
            emit({"id": task_id, "state": state})
        raise typer.Exit(Exit.INTERRUPTED) from None


def _print_start(client: Client, task_id: str, quiet: bool) -> None:
    task = client.task(task_id).task
    if (task.request.model or task.agent.model or "").partition(":")[0] == "local":
        say(LOCAL_NOTICE, "yellow")
    if not quiet:
        origin = task.origin and f", a new one after turn {task.origin.turns} of {task.origin.id}"
        say(f"task {task_id}{origin or ''}", "dim")


def confirm_erasure(action: str, what: str) -> None:
    """Ask before erasing, and abort on a no. `action` is a word such as `Deleting`."""
    if not at_terminal():
        raise InvalidInput(f"{action} can't be undone. With no terminal to ask on, add --yes.")
    typer.confirm(f"Erase {what}? This can't be undone.", abort=True, err=True)


def exit_held(follower: Follower, progress: TaskState, json: bool) -> NoReturn:
    """Print the holds that the task waits for, and exit with the status that says so."""
    if json:
        emit(follower.status(progress))
    else:
        follower.print_holds(progress)
    raise typer.Exit(Exit.HELD)


def _follow_to_end(follower: Follower, wait: bool, json: bool) -> None:
    progress = follower.follow(ask=at_terminal(), wait=wait)
    if not progress.outcome:
        exit_held(follower, progress, json)
    try:
        result = progress.outcome.result(progress.task.id)
    except ChordalError as error:
        vars(error)["facts"] = {"id": progress.task.id, "state": progress.state, "code": error.code}
        raise
    emit(result) if json else follower.print_answer(result["output"])
    list_files(progress)


def list_files(progress: TaskState) -> None:
    for file in progress.files.values():
        say(f"{file.name} ({file.size:,} bytes): chordal download {file.id}")

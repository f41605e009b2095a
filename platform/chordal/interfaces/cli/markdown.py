"""Following a task with its replies drawn as Markdown while they stream."""

import sys
import termios
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment

from chordal.client import Client
from chordal.core import journal
from chordal.core.journal import Event
from chordal.interfaces.cli.following import Follower
from chordal.interfaces.cli.output import as_json, printable
from chordal.interfaces.cli.prompts import at_terminal


class Reply:
    """With `tail`, only as much as fits on the screen, since no more can be redrawn."""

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
    def __init__(self, client: Client, task_id: str) -> None:
        super().__init__(client, task_id, json=False)
        self._reply = Reply(tail=True)
        self._live: Live | None = None
        self._drawn = ""

    def _show(self, event: Event) -> None:
        if event.type == journal.TEXT:
            self._reply.text += event.data["text"]
            if not self._live:
                self._live = Live(self._reply, transient=True, refresh_per_second=10)
                self._live.start(refresh=True)
            return
        self.close()
        if event.type == journal.REPLIED and (text := event.data["message"].get("content")):
            self._drawn = text
            draw(text)
        if event.type == journal.HELD and at_terminal():
            termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed ahead decides nothing.
        if event.type not in (journal.OFFERED, journal.FINISHED):
            super()._show(event)

    def close(self) -> None:
        if self._live:
            self._live.stop()
        self._live, self._reply.text = None, ""

    def print_answer(self, output: Any) -> None:
        if output != self._drawn:
            draw(output)

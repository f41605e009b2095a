"""An agent's named context files. They are read once a task, and the journal keeps their text."""

from dataclasses import dataclass
from pathlib import Path

from chordal.core.errors import InvalidInput
from chordal.core.hook import Hook, Turn

MAX_CHARS = 500_000


@dataclass(frozen=True)
class ContextFiles(Hook):
    folder: Path

    def initialize(self, turn: Turn) -> None:
        agent = turn.progress.agent
        for name, path in (agent.context or {}).items():
            where = f"The context file {path} of agent {agent.name}"
            try:
                with (self.folder / path).open(encoding="utf-8-sig") as file:
                    text = file.read(MAX_CHARS + 1)
            except OSError as error:
                raise InvalidInput(f"{where} can't be read: {error.strerror}.") from None
            except UnicodeDecodeError:
                raise InvalidInput(f"{where} is not UTF-8 text.") from None
            if len(text) > MAX_CHARS:
                raise InvalidInput(f"{where} has more than {MAX_CHARS:,} characters.")
            turn.show(f"context {name}", f"# {name}\n\n{text}")

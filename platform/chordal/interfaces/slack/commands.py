"""Commands: a mention's first word. One that returns None leaves the message to the model."""

import logging
from collections.abc import Callable
from importlib.metadata import entry_points
from inspect import getdoc

from chordal.client import Client
from chordal.core.memory import Note
from chordal.core.notice import Follow
from chordal.interfaces.cli.output import brief, count
from chordal.project import Project

PLUGINS = "chordal.slack"
Command = Callable[[list[str], Client, str], str | Follow | None]
"""Takes the words after its name, the client and the user's Slack id."""

_UNASKED = {
    "cautious": "only reads run unasked",
    "proactive": "reads and local writes run unasked",
    "scheduled": "reads, local writes and what a schedule has pre-approved run unasked",
}
logger = logging.getLogger(__name__)


class Commands:
    def __init__(self, project: Project) -> None:
        self._policy, self._tenant = project.config.policy, project.config.slack.tenant
        own: list[Command] = [self.status, self.memory, self.autonomy, self.help]
        self.by_name = {command.__name__: [command] for command in own}
        """Several may share a name. Each is asked."""
        for plugin in sorted(entry_points(group=PLUGINS), key=lambda plugin: plugin.value):
            try:
                command = plugin.load()
            except Exception:
                logger.exception("The Slack command %s can't be loaded", plugin.name)
            else:
                self.by_name.setdefault(plugin.name, []).append(command)

    def status(self, words: list[str], client: Client, by: str) -> str | None:
        """What runs, and what waits for a person."""
        if words:
            return None
        lines = [] if self._tenant else _load(client)  # The load is that of every tenant.
        for hold in client.holds(tenant=self._tenant, limit=10):
            lines.append(f"• `{hold.id}` {hold.kind}: {brief(hold.capability or hold.reason, 80)}")
        return "\n".join(lines) or "Nothing is held."

    def memory(self, words: list[str], client: Client, by: str) -> str | None:
        """Notes and past tasks: the latest, or those like the words after it."""
        memory, query = client.memory, " ".join(words)
        found = memory.search(query, self._tenant, 5) if query else memory.recent(self._tenant, 10)
        lines = [
            f"• Note: {brief(each.text, 300)}"
            if isinstance(each, Note)
            else f"• `{each.id[:8]}` {'worked' if each.worked else 'failed'}: {brief(each.prompt)}"
            for each in found
        ]
        return "\n".join(lines) or "Nothing is remembered."

    def autonomy(self, words: list[str], client: Client, by: str) -> str | None:
        """What runs unasked."""
        if len(words) > 1:
            return None
        policy = self._policy
        lines = [f"Autonomy is *{policy.autonomy}*: {_UNASKED[policy.autonomy]}."]
        for name in ("allow", "ask", "deny"):
            if rules := getattr(policy, name):
                lines.append(f"{name}: " + ", ".join(f"`{rule}`" for rule in rules))
        return "\n".join([*lines, "Only the project file can change this."])

    def help(self, words: list[str], client: Client, by: str) -> str | None:
        """This list."""
        if words:
            return None
        lines = [
            "Mention me with a task, and reply in its thread to go on.",
            "`approve ID`, `deny ID [NOTE]`, `answer ID TEXT`: Decide a hold. "
            "In its thread, the id can be left out.",
        ]
        for name, commands in self.by_name.items():
            summaries = [(getdoc(command) or "").partition("\n")[0] for command in commands]
            lines.append(f"`{name}`: {' '.join(summaries)}")
        return "\n".join(lines)


def _load(client: Client) -> list[str]:
    status = client.status()
    lines = [count(status["unfinished"], "unfinished task"), count(status["holds"], "open hold")]
    for name, queue in status["queues"].items():
        workers = count(queue["workers"], "worker")
        lines.append(f"`{name}`: {queue['queued']} queued, {queue['running']} running, {workers}")
    return lines

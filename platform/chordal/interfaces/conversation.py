"""A person's conversation: its agent, its pinned files and what can be undone. All of it is kept
with its tasks, so it can be resumed from anywhere."""

from secrets import token_hex

from chordal.client import Client
from chordal.core.errors import InvalidInput
from chordal.core.handoff import AUTO
from chordal.core.task import Summary
from chordal.interfaces import workspace

RECALLED = 1000


class Conversation:
    def __init__(
        self, client: Client, name: str | None, tenant: str | None, model: str | None
    ) -> None:
        self._client, self._tenant, self._model = client, tenant, model
        self.name = name or f"{_prefix(client)}{token_hex(4)}"
        found = client.tasks(conversation=self.name, tenant=tenant, limit=RECALLED) if name else []
        self.earlier: list[Summary] = [task for task in found[::-1] if task.tenant == tenant]
        self._tasks = [task.id for task in self.earlier]
        self.agent: str | None = None
        self.pins: list[str] = []
        self._notes: list[str] = []
        if self.earlier:
            request = client.task(self._tasks[-1]).task.request
            kept = request.context.get("chat", {})
            self.agent, self.pins = kept.get("agent", request.agent), kept.get("pins", [])
            self._model = model or kept.get("model")

    def send(self, prompt: str, stream: bool) -> str:
        kept = {"agent": self.agent, "pins": self.pins, "model": self._model}
        system = [workspace.pinned(self._client, self.pins, self._tenant), *self._notes]
        task_id = self._client.submit(
            prompt,
            agent=self.agent,
            model=self._model,
            tenant=self._tenant,
            conversation=self.name,
            system="\n\n".join(filter(None, system)) or None,
            context={"chat": kept},
            stream=stream,
        )
        self._tasks.append(task_id)
        return task_id

    def choose(self, agent: str) -> None:
        if agent != AUTO:
            self._client.catalog().agent(agent)
        self.agent = agent

    def pin(self, path: str) -> None:
        workspace.pinned(self._client, [path], self._tenant)  # Raises if it can't be read.
        self.pins = [*dict.fromkeys([*self.pins, path])]

    def unpin(self, path: str) -> None:
        if path and path not in self.pins:
            raise InvalidInput(f"{path} is not pinned.")
        self.pins = [each for each in self.pins if path and each != path]

    def undo(self) -> workspace.Undone:
        """The latest task that did more than read. Each use goes one further back."""
        while self._tasks:
            if workspace.acts(self._client, task_id := self._tasks.pop()):
                undone = workspace.undo(self._client, task_id)
                asked = self._client.task(task_id).summary.prompt
                self._notes.append(f"The user undid your work for {asked!r}:\n{undone.report}")
                return undone
        raise InvalidInput("There is nothing to undo in this conversation.")


def _prefix(client: Client) -> str:
    return f"chat-{client.user}-"


def latest(client: Client, tenant: str | None) -> str:
    """The name of this person's last conversation."""
    for task in client.tasks(tenant=tenant, limit=RECALLED):
        if task.tenant == tenant and (task.conversation or "").startswith(_prefix(client)):
            return str(task.conversation)
    raise InvalidInput("No recent task is part of a chat of yours. Name one with --conversation.")

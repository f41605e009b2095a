"""A person's conversation: its agent, its pinned files and what can be undone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import Any

from chordal.client import Client
from chordal.client.fields import LimitsFields
from chordal.core.agent import AUTO
from chordal.core.call import Result
from chordal.core.errors import Conflict, InvalidInput, NotFound, TaskFailed
from chordal.core.events import Called, Held, typed
from chordal.core.files import Attachment
from chordal.core.task import Summary
from chordal.core.task_state import TaskState
from chordal.interfaces.autonomous import Item

_CHECKPOINTED = {"write_file", "edit_file", "run_command", "run_python"}
_CHECKPOINTED |= {"undo_last_change", "undo_task"}


@dataclass(frozen=True)
class Undone:
    id: str
    """The task that did it. Undoing that one brings the changes back."""
    report: str
    whole: bool
    """False if anything was left as it is. The report says what and why."""
    changed: bool
    """Whether any file was restored or removed."""


def undo(client: Client, task_id: str, by: str | None = None) -> Undone:
    """Undo what a finished task and its subtasks did to the workspace, in this person's name."""
    plan, fields = _undo_plan(client, task_id)
    progress = _approve_and_wait(client, client.submit_plan(plan, **fields), by)
    (result,) = _results(progress)
    report = result.content
    if others := sorted(side_effects(client, task_id) - _CHECKPOINTED):
        report += f"\nUndo covers only files. Whatever else these did stands: {', '.join(others)}"
    return Undone(progress.task.id, report, not result.error, bool(progress.find("undone")))


def side_effects(client: Client, task_id: str) -> set[str]:
    """Return the capabilities, other than reads, that a task and its subtasks called."""
    called: set[str] = set()
    for task in client.task(task_id).family(client.task):
        denied = task.denied
        called |= {e.capability for e in task.find(Called) if e.step not in denied}
    known = client.catalog().capabilities
    return {name for name in called if name in known and known[name].effect != "read"}


def preview_undo(client: Client, task_id: str) -> str:
    plan, fields = _undo_plan(client, task_id)
    review = client.submit_plan(plan, dry_run=True, **fields)
    (call,) = client.result(review)["output"]["calls"]
    if call["action"] == "deny":
        raise TaskFailed(f"Undo is not allowed: {call['reason']}.")
    if not call["preview"]:
        raise TaskFailed(" ".join(each.content for each in client.task(review).results.values()))
    return str(call["preview"])


def pinned(client: Client, paths: Sequence[str], tenant: str | None = None) -> str:
    """The files' present text as the model sees pinned files, for a task's `system`."""
    if not paths:
        return ""
    calls = [{"capability": "pin_file", "arguments": {"path": path}} for path in paths]
    progress = _approve_and_wait(client, client.submit_plan(calls, tenant=tenant), None)
    if errors := [result.content for result in _results(progress) if result.error]:
        raise InvalidInput(" ".join(errors))
    return "\n\n".join(text for _, text in sorted(progress.context.items()))


def _undo_plan(client: Client, task_id: str) -> tuple[dict[str, object], dict[str, Any]]:
    family = [*client.task(task_id).family(client.task)]
    for each in family:
        if not each.outcome:
            raise Conflict(
                f"Task {each.task.id} is still {each.state}. Wait for it, or cancel it first."
            )
    ids = [each.task.id for each in family]
    call = {"capability": "undo_task", "arguments": {"tasks": ids}}
    fields = {"tenant": family[0].task.request.tenant, "context": {"undo": ids}}
    return {"title": f"Undo task {task_id}", "calls": [call]}, fields


def _approve_and_wait(client: Client, task_id: str, by: str | None) -> TaskState:
    """Wait for a plan, and approve its hold in the name of the person who asked for it."""
    try:
        for event in map(typed, client.events(task_id)):
            if isinstance(event, Held):
                client.approve(event.hold.id, by)
    except KeyboardInterrupt:
        client.cancel(task_id, by)
        raise
    progress = client.task(task_id)
    if not _results(progress):
        raise TaskFailed(progress.summary.error, code=progress.summary.code)
    return progress


def _results(progress: TaskState) -> list[Result]:
    """Return the results of the plan's calls, without those of their reviews."""
    steps = [event.step for event in progress.find(Called)]
    return [progress.results[step] for step in steps if step in progress.results]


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
        self.files: list[Attachment] = []
        """For the next message."""
        self.items: list[Item] = []
        """The task list of the autonomous mode."""
        self._notes: list[str] = []
        if self.earlier:
            request = client.task(self._tasks[-1]).task.request
            kept = request.context.get("chat", {})
            self.agent, self.pins = kept.get("agent", request.agent), kept.get("pins", [])
            self._model = model or kept.get("model")
            self.items = [*map(Item.load, kept.get("items", ()))]

    def steer(self, text: str) -> bool:
        """Say this to the last task. False if that has ended, or can't read it."""
        if self.files or not self._tasks:
            return False
        try:
            self._client.say(self._tasks[-1], text)
        except (Conflict, NotFound):
            return False
        return True

    def send(self, prompt: str, stream: bool, limits: LimitsFields | None = None) -> str:
        """Submit a message and return its task's id. `limits` can only tighten the agent's."""
        kept: dict[str, Any] = {"agent": self.agent, "pins": self.pins, "model": self._model}
        if self.items:
            kept["items"] = [item.plain() for item in self.items]
        system = [pinned(self._client, self.pins, self._tenant), *self._notes]
        task_id = self._client.submit(
            prompt,
            files=self.files,
            agent=self.agent,
            model=self._model,
            tenant=self._tenant,
            conversation=self.name,
            system="\n\n".join(filter(None, system)) or None,
            context={"chat": kept},
            stream=stream,
            limits=self._tightened(limits) if limits else {},
        )
        self._tasks.append(task_id)
        self.files = []
        return task_id

    def _tightened(self, limits: LimitsFields) -> Any:
        catalog = self._client.catalog()
        agents = [*catalog.agents.values()] if self.agent == AUTO else [catalog.agent(self.agent)]
        return {
            name: min(filter(None, [most, *(getattr(agent.limits, name) for agent in agents)]))  # type: ignore[type-var]
            for name, most in limits.items()
        }

    def attach(self, path: Path) -> None:
        self.files.append(self._client.upload(path, self._tenant))

    def choose(self, agent: str) -> None:
        if agent != AUTO:
            self._client.catalog().agent(agent)
        self.agent = agent

    def pin(self, path: str) -> None:
        pinned(self._client, [path], self._tenant)  # Raises if it can't be read.
        self.pins = [*dict.fromkeys([*self.pins, path])]

    def unpin(self, path: str) -> None:
        if path and path not in self.pins:
            raise InvalidInput(f"{path} is not pinned.")
        self.pins = [each for each in self.pins if path and each != path]

    def undo(self) -> Undone:
        """Undo the latest task that did more than read. Each use goes one task further back."""
        while self._tasks:
            if side_effects(self._client, task_id := self._tasks.pop()):
                undone = undo(self._client, task_id)
                asked = self._client.task(task_id).summary.prompt
                self._notes.append(f"The user undid your work for {asked!r}:\n{undone.report}")
                return undone
        raise InvalidInput("There is nothing to undo in this conversation.")


def _prefix(client: Client) -> str:
    return f"chat-{client.user}-"


def latest(client: Client, tenant: str | None) -> str:
    """Return the name of this person's last conversation."""
    for task in client.tasks(tenant=tenant, limit=RECALLED):
        if task.tenant == tenant and (task.conversation or "").startswith(_prefix(client)):
            return str(task.conversation)
    raise InvalidInput("No recent task is part of a chat of yours. Name one with --conversation.")

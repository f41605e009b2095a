"""The built-ins that take back what a task did to the workspace."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from chordal import Call, CallError, Result, Setup, capability
from chordal_capabilities.sandbox import Sandbox
from chordal_capabilities.undo.commands import Commands
from chordal_capabilities.undo.restore import Restorer, Reversal, standing
from chordal_capabilities.workspace import Workspace
from chordal_capabilities.workspace.checkpoints import KEPT_DAYS, Checkpoint

Name = Annotated[str, Field(min_length=1, max_length=100)]
_DROPPED = "earlier changes, whose checkpoints were dropped to make room for newer ones"


def load(setup: Setup) -> None:
    project = Workspace(setup)
    Sandbox.of(setup).around.append(Commands().recorded)

    def restorer(call: Call, checkpoints: list[Checkpoint]) -> Restorer:
        """A tenant's task may have changed the project's workspace, while that was shared."""
        was_shared = {each.workspace for each in checkpoints} == {str(project.root)}
        return Restorer(project if was_shared else project.of(call))

    def plan(call: Call, checkpoints: list[Checkpoint], unknown: Sequence[str] = ()) -> Reversal:
        return restorer(call, checkpoints).plan(checkpoints, unknown)

    @capability(effect="read")
    def create_checkpoint(name: Name, call: Call) -> str:
        """Mark the present state of the files as a named checkpoint, to roll back to later.

        Args:
            name: What to call it.
        """
        store = project.of(call).checkpoints
        store.save(store.new(call, name=name))
        return f"Made the checkpoint {name!r}. To go back to it, pass it to undo_last_change."

    def since(call: Call, name: str | None) -> list[Checkpoint]:
        """The call's own task's, from the one to go back to."""
        checkpoints, dropped = project.checkpoints.of([call.task_id])
        marks = standing(checkpoints)
        if not (found := [mark for mark in marks if mark.name == name]):
            names = ", ".join(repr(mark.name) for mark in marks if mark.name) or "none"
            lack = f"no checkpoint {name!r}. It has: {names}" if name else "no change to undo"
            note = f" Undo can't reach {_DROPPED}." if dropped else ""
            raise CallError(f"This task has {lack}.{note}")
        return checkpoints[checkpoints.index(found[-1]) :]

    def protection(call: Call, checkpoint: str | None) -> str | None:
        changes = since(call, checkpoint)
        return restorer(call, changes).protection(plan(call, changes))

    @capability(
        effect="write",
        ask=protection,
        preview=lambda call, checkpoint: plan(call, since(call, checkpoint)).report(done=False),
    )
    def undo_last_change(call: Call, checkpoint: Name | None = None) -> Result:
        """Undo this task's last write, edit or command, or roll back to a checkpoint: restore the
        files that it changed and remove those that it made.

        Args:
            checkpoint: Revert every change since the checkpoint of this name.
        """
        changes = since(call, checkpoint)
        return _result(restorer(call, changes).restore(call, changes, undoes=changes[0].id))

    def of_tasks(call: Call, tasks: list[str]) -> tuple[list[Checkpoint], list[str]]:
        # A model can choose arguments, but not its task's context.
        if call.context.get("undo") != tasks:
            raise CallError("Only a person can undo a whole task, with `chordal undo`.")
        checkpoints, dropped = project.checkpoints.of(tasks)
        if any(each.tenant != call.tenant for each in checkpoints) or not (checkpoints or dropped):
            raise CallError(
                f"Nothing was undone: task {tasks[0]} has no checkpoints. It changed no file with "
                f"a built-in capability, or did so more than {KEPT_DAYS} days ago."
            )
        return checkpoints, [_DROPPED] if dropped else []

    def ask(call: Call, tasks: list[str]) -> str:
        of_tasks(call, tasks)
        return "it undoes another task's work"

    @capability(
        effect="write",
        idempotent=True,
        searchable=False,
        timeout=3600,
        ask=ask,
        preview=lambda call, tasks: plan(call, *of_tasks(call, tasks)).report(done=False),
    )
    def undo_task(tasks: Annotated[list[str], Field(min_length=1)], call: Call) -> Result:
        """Undo a task's changes to the workspace. This is what `chordal undo` calls.

        Args:
            tasks: The ids of the task and its subtasks.
        """
        changes, unknown = of_tasks(call, tasks)
        reversal = restorer(call, changes).restore(call, changes, unknown)
        if reversal.moves:  # `chordal undo` then says how to take the undo back.
            call.note("undone", {"paths": len(reversal.moves)})
        return _result(reversal)

    setup.provide("the built-in undo", [create_checkpoint, undo_last_change, undo_task])


def _result(reversal: Reversal) -> Result:
    return Result(reversal.report(done=True), error=not reversal.whole, certain=True)

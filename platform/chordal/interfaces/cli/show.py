"""`chordal show`."""

import time
from textwrap import indent
from typing import Annotated, Any

from chordal.client import Client
from chordal.core.chat_format import assistant
from chordal.core.events import Called, Raised, Replied, Returned
from chordal.core.reports import Tree
from chordal.core.task_state import TaskState
from chordal.interfaces.cli import descriptions
from chordal.interfaces.cli.options import TaskId, connect, find_task, text
from chordal.interfaces.cli.output import Json, as_json, as_text, brief, count, emit, table, write


def show(
    task: TaskId,
    turn: Annotated[
        int | None, text("N", "Show this turn's exact request, and why each call was held.")
    ] = None,
    json: Json = False,
) -> None:
    """Show a task's timeline, or one turn's request."""
    with connect() as client:
        progress = client.task(find_task(client, task))
        details = None if turn is None else _turn(client, progress, turn)
        tree = client.tree(progress.task.id)
    if details:
        emit(details) if json else _print_turn(details)
    elif json:
        output = progress.outcome and progress.outcome.output
        more = {"output": output, "holds": progress.open_holds, "events": progress.events}
        emit(progress.summary.plain() | more | {"tree": tree, "intact": tree.intact})
    else:
        _print_timeline(progress)
        _print_tree(progress, tree)


def _print_timeline(progress: TaskState) -> None:
    created = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(progress.created))
    write(f"Task {progress.task.id}: {progress.state}")
    write(
        f"{created}, {count(progress.turns, 'turn')}, {descriptions.spent(progress.usage)}\n", "dim"
    )
    rows = [
        (f"{event.at - progress.created:.2f}", event.step, event.type, descriptions.describe(event))
        for event in progress.events
    ]
    table(("seconds", "step", "event", ""), rows)
    for event in progress.find(Raised):
        write(f"\n{descriptions.traceback(event)}")
    for hold in progress.open_holds:
        write(f"\n{descriptions.explain(hold)}\n  {descriptions.ways(hold)}")
    if outcome := progress.outcome:
        write(f"\n{outcome.error or as_text(outcome.output)}")


def _print_tree(progress: TaskState, tree: Tree) -> None:
    if parent := progress.task.parent:
        write(f"\nIt is a subtask of {parent.id}, for its call {parent.step}.", "dim")
    if tree.subtasks or tree.missing:
        write("\n" + "\n".join(_branches(tree)))
        if tree.intact:
            write("The hash chain holds.", "dim")
        else:
            write("The hash chain is broken: a request has changed since it was admitted.", "red")


def _branches(tree: Tree) -> list[str]:
    task = tree.task
    facts = f"{task.id} {task.agent} {task.state} {tree.hash[:12]}"
    lines = [f"{facts}{' BROKEN' if tree.broken else ''}  {brief(task.prompt, 40)}"]
    below = [*map(_branches, tree.subtasks), *([f"{id} is no longer kept"] for id in tree.missing)]
    for position, (first, *rest) in enumerate(below, 1):
        fork, stem = ("└─ ", "   ") if position == len(below) else ("├─ ", "│  ")
        lines += [fork + first, *(stem + line for line in rest)]
    return lines


def _turn(client: Client, progress: TaskState, turn: int) -> dict[str, Any]:
    request = client.request(progress.task.id, turn)
    body = {"model": request.model, "messages": [*request.messages], **request.options}
    body |= {"tools": [*request.tools]} if request.tools else {}
    if turn > progress.turns:  # The request failed.
        return {"turn": turn, "request": body, "reply": None, "calls": []}
    replied = progress.find(Replied)[turn - 1]
    results = {step: Returned.of(result, step).data for step, result in progress.results.items()}
    calls = [
        {
            "step": event.step,
            **event.data,
            "holds": [
                hold.plain() | {"decision": progress.decisions.get(hold.id)}
                for hold in progress.holds.values()
                if hold.step == event.step
            ],
            "result": results.get(event.step),
        }
        for event in progress.find(Called)
        if event.step.startswith(f"{replied.step}.")
    ]
    return {"turn": turn, "request": body, "reply": assistant(replied.parts), "calls": calls}


def _print_turn(details: dict[str, Any]) -> None:
    write(f"Request of turn {details['turn']}", "cyan")
    write(as_json(details["request"], 2))
    if not details["reply"]:
        write("\nThe request got no reply.", "red")
    elif content := details["reply"].get("content"):
        write("\nReply", "cyan")
        write(content)
    for call in details["calls"]:
        write(
            f"\nCall {call['step']}: {descriptions.call(call['capability'], call['arguments'])}",
            "cyan",
        )
        for hold in call["holds"]:
            decision = descriptions.decided(hold["decision"]) if hold["decision"] else "still open"
            write(indent(f"Held ({hold['kind']} {hold['id']}): {hold['reason']}\n{decision}", "  "))
        if not call["holds"]:
            write("  Not held.")
        if result := call["result"]:
            write(
                indent(f"{'Error' if result.get('error') else 'Result'}: {result['content']}", "  ")
            )

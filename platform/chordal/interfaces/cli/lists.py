"""The commands that list: `chordal status`, `tasks`, `holds`, `route`, `stats` and `schedules`."""

from typing import Annotated, Any

import typer

from chordal.core.reports import Grouping
from chordal.core.task import State
from chordal.interfaces import pid_file
from chordal.interfaces.cli import descriptions
from chordal.interfaces.cli.options import (
    After,
    AsUser,
    Before,
    Labels,
    Limit,
    Tenant,
    User,
    Within,
    connect,
    find_task,
    text,
    warn_of_index_lag,
)
from chordal.interfaces.cli.output import Json, count, emit, say, table, when, write


def status(json: Json = False) -> None:
    """Show the queues, their workers and what waits."""
    with connect() as client:
        settings = client.settings
        found: dict[str, Any] = client.status() | {
            "embedded": not settings.redis_url,
            "home": str(settings.home),
            "flower": (pid_file.find(settings) or {}).get("flower"),
        }
    if json:
        return emit(found)
    columns = ("queued", "running", "workers")
    rows = [(name, *map(queue.get, columns)) for name, queue in found["queues"].items()]
    table(("queue", *columns), rows)
    write(
        f"\n{count(found['unfinished'], 'unfinished task')}, {count(found['holds'], 'open hold')}"
    )
    for pause in found["paused"]:
        what, waiting = f"{pause['kind']} {pause['name']}", count(pause["waiting"], "step")
        write(f"Paused by {pause['by']}: {what}, with {waiting} waiting", "yellow")
    for model, turns in found["rate_limited"].items():
        write(f"At its rate limit: model {model}, with {count(turns, 'turn')} waiting", "yellow")
    for outage in found["outages"]:
        since, waiting = when(outage["since"]), count(outage["waiting"], "turn")
        write(f"Down since {since}, with {waiting} waiting: {outage['reason']}", "yellow")
    if ids := found["unarchivable"]:
        which = f"{count(len(ids), 'task')} ({', '.join(ids[:3])})"
        write(f"Can't be archived, and kept in Redis: {which}. See the workers' logs.", "red")
    if found["embedded"]:
        write(f"Embedded state: {found['home']}")
    if found["flower"]:
        write(f"Flower: {found['flower']}")
    if not any(queue["workers"] for queue in found["queues"].values()):
        say("No worker is running. `chordal up` starts them.", "yellow")
    return None


def tasks(
    state: Annotated[State | None, typer.Option(help="Only those in this state.")] = None,
    agent: Annotated[str | None, text("NAME", "Only this agent's.")] = None,
    tenant: Tenant = None,
    user: User = None,
    metadata: Labels = None,
    after: After = None,
    before: Before = None,
    code: Annotated[str | None, text("CODE", "Only those that ended with this code.")] = None,
    conversation: Annotated[str | None, text("NAME", "Only this conversation's.")] = None,
    words: Annotated[
        str | None, text("TEXT", "Only those with this in the id, prompt or error.", "--text")
    ] = None,
    limit: Limit = 50,
    json: Json = False,
) -> None:
    """List tasks, newest first."""
    with connect() as client:
        found = client.tasks(
            state=state,
            agent=agent,
            tenant=tenant,
            user=user,
            metadata=metadata,
            after=after,
            before=before,
            code=code,
            conversation=conversation,
            text=words,
            limit=limit,
        )
    if json:
        return emit(found)
    if not found:
        return say("No tasks.")
    columns = ["id", "state", "created", "tenant", "agent", "turns", "prompt"]
    if not any(task.tenant for task in found):
        columns.remove("tenant")
    rows = [dict(task, created=when(task.created), tenant=task.tenant or "") for task in found]
    table(columns, [[row[name] for name in columns] for row in rows])
    return _more(len(found), limit)


def holds(
    task: Annotated[str | None, text("TASK", "Only this task's.")] = None,
    tenant: Tenant = None,
    user: User = None,
    limit: Limit = 100,
    json: Json = False,
) -> None:
    """List what waits for a person, oldest first, with all that is needed to decide."""
    with connect() as client:
        found = client.holds(
            task_id=task and find_task(client, task), tenant=tenant, user=user, limit=limit
        )
    if json:
        return emit(found)
    if not found:
        return say("Nothing is held.")
    for hold in found:
        write(descriptions.explain(hold))
        write(f"  task {hold.task_id}, expires {when(hold.expires_at.timestamp())}", "dim")
        write(f"  {descriptions.ways(hold)}\n")
    return _more(len(found), limit)


def _more(listed: int, limit: int) -> None:
    if listed == limit:
        say("There may be more. Raise --limit to see them.", "dim")


_BASES = {
    "description": "by its description, since no similar task is on record",
    "record": "by its record on similar tasks",
    "trial": "to learn how it does on such tasks",
}


def route(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    tenant: Within = None,
    user: AsUser = None,
    json: Json = False,
) -> None:
    """Show which agent `--agent auto` would choose, and on what evidence. Nothing is run."""
    with connect(workers=True) as client:
        found = client.route(prompt, tenant, user)
        warn_of_index_lag(client)
    if json:
        return emit(found)
    write(f"{found.agent}, {_BASES[found.basis]}.\n")
    rows = [
        (
            each.agent,
            f"{each.confidence:.0%}",
            "" if each.seconds is None else f"{each.seconds:.1f}",
            f"{each.successes:.1f} of {each.tasks:.1f}",
            f"{each.fit:.2f}",
            ", ".join(
                f"{task.task_id[:8]} {'worked' if task.worked else 'failed'}"
                for task in each.evidence[:3]
            ),
        )
        for each in found.candidates
    ]
    table(("agent", "confidence", "seconds", "record", "description", "nearest tasks"), rows)
    ways = [(f"{a.successes} of {a.tasks}", " > ".join(a.capabilities)) for a in found.approaches]
    if ways:
        write("")
        table(("worked", "approach"), ways)
    return None


def stats(
    by: Annotated[Grouping, typer.Option(help="What a row stands for.")] = "agent",
    days: Annotated[float | None, text("N", "Only tasks of the last N days.")] = None,
    agent: Annotated[str | None, text("NAME", "Only this agent's.")] = None,
    tenant: Tenant = None,
    user: User = None,
    metadata: Labels = None,
    after: After = None,
    before: Before = None,
    json: Json = False,
) -> None:
    """Show the success rate, mean duration, tokens and cost of finished tasks."""
    with connect() as client:
        found = client.stats(
            by=by,
            days=days,
            agent=agent,
            tenant=tenant,
            user=user,
            metadata=metadata,
            after=after,
            before=before,
        )
    if json:
        return emit(found)
    rows = [
        (
            each.name,
            f"{each.count:,}",
            "" if each.success_rate is None else f"{each.success_rate:.0%}",
            f"{each.seconds:.2f}",
            f"{each.tokens:,}",
            f"{each.cached_tokens:,}",
            f"{each.cache_write_tokens:,}",
            f"{each.reasoning_tokens:,}",
            "" if each.cost is None else f"${each.cost:.4f}",
        )
        for each in found
    ]
    headers = (
        by,
        "calls" if by == "capability" else "tasks",
        "success",
        "seconds",
        "tokens",
        "cached",
        "written",
        "reasoning",
        "cost",
    )
    return table(headers, rows) if rows else say("No finished tasks.")


def schedules(json: Json = False) -> None:
    """List the schedules with their next times, soonest first."""
    with connect() as client:
        statuses = client.schedules()
    if json:
        return emit(statuses)
    if not statuses:
        return say("There are no schedules. They go under `schedules:` in the project file.")
    rows = [
        (
            each.schedule.name,
            each.schedule.key,
            f"{each.next:%a %F %T %Z}" if each.next else "disabled",
            f"{each.last_state} {each.last_task[:8]}"
            if each.last_task and each.last_state
            else "-",
            each.schedule.request.text,
        )
        for each in statuses
    ]
    return table(("NAME", "WHEN", "NEXT", "LAST", "TASK"), rows)

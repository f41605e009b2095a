"""`chordal schedules`."""

from chordal.interfaces.cli.output import Json, emit, say, table
from chordal.interfaces.cli.session import connect


def schedules(json: Json = False) -> None:
    """List the schedules with their next times, soonest first."""
    with connect() as client:
        standings = client.schedules()
    if json:
        return emit(standings)
    if not standings:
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
        for each in standings
    ]
    return table(("NAME", "WHEN", "NEXT", "LAST", "TASK"), rows)

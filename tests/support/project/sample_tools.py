"""Capabilities for tests. Those that matter write each run to `runs/TASK_ID` in the project."""

import asyncio
import json
import sys
from datetime import date
from pathlib import Path

from chordal import Call, Later, capability


def _ran(call: Call, **facts: object) -> None:
    Path("runs").mkdir(exist_ok=True)
    with Path("runs", call.task_id).open("a") as runs:
        runs.write(json.dumps({"capability": call.capability, **facts}) + "\n")


@capability(effect="read")
def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


@capability(effect="read")
async def shout(text: str) -> str:
    """Turn text into capital letters."""
    await asyncio.sleep(0)
    return text.upper()


@capability(effect="read")
def whoami(call: Call) -> dict[str, object]:
    """Tell which call, tenant and context this is."""
    return {"id": call.id, "tenant": call.tenant, "context": call.context}


@capability(effect="read")
def fail(how: str, call: Call) -> Later:
    """Raise an exception, or misbehave in another way."""
    if how == "note":
        call.note("returned", {})
    if how == "later":
        return Later(0, object())
    if how == "exit":
        sys.exit(3)
    raise ValueError(how)


@capability(effect="read")
def digits(count: int) -> str:
    """Write a long run of digits."""
    return ("0123456789" * (count // 10 + 1))[:count]


@capability(effect="read")
def wait_for(gate: str, call: Call) -> str:
    """Wait until a file of this name exists."""
    _ran(call, gate=gate)
    while not Path(gate).exists():
        if call.stopped.wait(0.01):
            _ran(call, stopped=True)
            break
    return gate


@capability(effect="read")
def count_up(to: int, call: Call) -> int | Later:
    """Count in the background, one number for each attempt."""
    reached = call.state or 0
    return reached if reached == to else Later(0, reached + 1)


@capability(effect="read")
def read_salary(role: str) -> int:
    """Look up what a role is paid."""
    return 100


@capability()
def send_mail(to: str, call: Call) -> str:
    """Send an email."""
    _ran(call, to=to)
    return f"sent to {to}"


@capability()
def refund(order: str, cents: int, call: Call) -> str:
    """Refund an order."""
    _ran(call, order=order, cents=cents, approved_by=call.approved_by)
    return f"refunded {cents} for {order}"


@capability()
def book(day: date, call: Call) -> str:
    """Book a meeting room for a day."""
    _ran(call, day=day.isoformat())
    return f"booked for {day:%A}"


@capability(timeout=0.3)
def stall(call: Call) -> str:
    """Start a transfer that never answers the first time."""
    first = not Path("runs", call.task_id).exists()
    _ran(call)
    if first:
        call.stopped.wait()
        raise ConnectionError("gave up")
    return "transferred"


@capability(effect="read")
def drop_table(name: str, call: Call) -> str:
    """Delete a database table."""
    _ran(call, name=name)
    return "dropped"

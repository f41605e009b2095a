import time
from pathlib import Path

from chordal import Call, CallError, Footprint, Plan, capability

HERE = Path(__file__).parent


@capability(effect="read")
def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


@capability(effect="read")
def same(value):
    """Return the value."""
    return value


@capability(effect="read")
def fail() -> str:
    """Always fail."""
    raise CallError("out of paper")


@capability(effect="read")
def meet(room: str, count: int, call: Call) -> str:
    """Return once this many calls are in the room."""
    (HERE / room).mkdir(exist_ok=True)
    (HERE / room / call.id).touch()
    while len([*(HERE / room).iterdir()]) < count and not call.stopped.is_set():
        time.sleep(0.02)
    return "met"


@capability(ask=lambda call, to, cents: "it is large" if cents > 1000 else None)
def pay(to: str, cents: int, call: Call) -> str:
    """Pay someone."""
    return f"paid {cents} to {to}, approved by {call.approved_by}"


@capability()
def shred(name: str) -> str:
    """Destroy a file."""
    return "shredded"


def _branch(call, repo):
    head = HERE / f"{repo}.head"
    return Footprint(touches=[repo], version=head.read_text() if head.exists() else "")


@capability(effect="write", touches=_branch)
def tag(repo: str) -> str:
    """Tag a repository."""
    return f"tagged {repo}"


@capability(effect="read")
def release(repo: str) -> Plan:
    """Release a repository."""
    calls = [{"id": "tag", "capability": "tag", "arguments": {"repo": repo}}]
    return Plan(title=f"Release {repo}", calls=calls, require_approval=True)

import logging
import threading
import time
from pathlib import Path

from chordal import Call, Capability, Definition, Later, Question, Subtask, capability

MANAGERS = {"acme": ["maria", "ann"], "globex": 7}


@capability(effect="read")
def whoami(call: Call) -> dict:
    """Say whom the task is for."""
    return {"user": call.user, "metadata": call.metadata, "lengths": _lengths(call)}


def _lengths(call):
    return {name: len(value) for name, value in call.secrets.items()}


@capability(effect="read")
def delegate(prompt: str) -> Subtask:
    """Have the helper do something."""
    return Subtask("helper", prompt)


@capability(effect="read")
def leak(call: Call, how: str) -> object:
    """Be careless with the task's secret."""
    token = call.secrets["token"]
    logging.getLogger("careless").warning("Using %s", token)
    thread = threading.Thread(target=logging.getLogger("careless").warning, args=(token,))
    thread.start()
    thread.join()
    call.note("used", {"token": token})
    call.keep("token", token)
    if how == "raise":
        raise RuntimeError(f"401 for {token}")
    if how == "ask":
        return Question(f"Is {token} yours?")
    if how == "subtask":
        return Subtask("helper", f"Use {token}")
    if how == "later" and not call.state:
        return Later(0.01, {"token": token})
    return {"header": f"Bearer {token}"}


@capability(effect="read")
def slow() -> str:
    """Take a moment."""
    time.sleep(0.05)
    return "ok"


@capability(effect="external")
def refund(call: Call, customer: str) -> str:
    """Refund a customer."""
    return f"refunded, approved by {call.approved_by}"


@capability(effect="external")
def wire(cents: int) -> str:
    """Send money."""
    return "sent"


@capability(effect="external")
def post(text: str) -> str:
    """Publish a text."""
    return text


def _stop_export(call):
    Path(f"{call.task_id}.stopped").write_text(f"{call.tenant} {call.user} {call.state}")


export = Capability(
    Definition(name="export", description="Start a long export.", effect="read"),
    lambda call, arguments: Later(0.05, "job-1"),
    cancel=_stop_export,
)


def managers(call, arguments):
    return MANAGERS[arguments["customer"]]

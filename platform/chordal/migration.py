"""Reading what earlier releases stored. No other module knows an old format."""

import re
import sqlite3
from dataclasses import replace
from typing import Any

from msgspec import DecodeError, Raw
from pydantic_core import from_json

from chordal.core.approval import Approval, Stage
from chordal.core.call import CallSpec
from chordal.core.errors import Code
from chordal.core.events import (
    CLASSES,
    Custom,
    Drafted,
    Finished,
    JournalEvent,
    decode_event,
    reply_parts,
    typed,
)
from chordal.core.journal import Event

_ADDED_IN_JOURNAL_2 = ("raised", "carried", "compacted")
_CALL_FLAGS = frozenset(("approved", "waived", "must_ask", "hooked", "planned", "review"))


def load_event(type: str, step: str, stored: Raw | dict[str, Any], at: float) -> JournalEvent:
    """Read an event of any format. A task that ran during an upgrade has events of two."""
    if not isinstance(stored, Raw):
        return _with_code(_from_journal_1(Event(type, step, stored, at)))
    try:
        event = decode_event(type, step, stored, at)
    except DecodeError:
        return load_event(type, step, from_json(bytes(stored)), at)
    return _with_code(event) if type == "finished" else event


def _with_code(event: JournalEvent) -> JournalEvent:
    if not isinstance(event, Finished) or (outcome := event.outcome).code:
        return event
    code = code_of(outcome.state, outcome.error)
    return event.replace(outcome=outcome.replace(code=code)) if code else event


_WORDINGS = {
    Code.TURN_LIMIT: r"The task reached its limit of \d+ turn",
    Code.TOKEN_LIMIT: r"The task reached its limit of \d+ tokens|The prompt's \d+ words are past",
    Code.COST_LIMIT: r"The task reached its cost limit",
    Code.TIME_LIMIT: r"The task reached its limit of \S+ seconds",
    Code.HANDOFF_LIMIT: r"The task reached its limit of \d+ hand-offs",
    Code.SIZE_LIMIT: r"The task's journal reached|The model made \d+ calls|The plan's results are",
    Code.CHECK_FAILED: r"The answer failed its check|The task reached its limit of \d+ rounds",
    Code.NO_PRICE: r"The task has a cost limit, but",
    Code.MODEL_UNAVAILABLE: r"Model .* \(Tried \d+ times\.\)$",
    Code.UNAVAILABLE: r".* \(Tried \d+ times\.\)$",
    Code.CONTEXT_OVERFLOW: r"Model .*(context[ _](length|window|size|limit)|too long|HTTP 413)",
    Code.MODEL_ERROR: r"Model \S+ at ",
    Code.REPLY_REFUSED: r"The reply was refused",
    Code.REPLY_TRUNCATED: r"The reply was truncated",
    Code.INVALID_OUTPUT: r"The model gave an invalid|\S+ returned invalid output|A model gave",
    Code.GUARD_REFUSED: r"The (scope|safety) guard",
    Code.DENIED: r"The (task|plan|question .*) was (denied|closed)|The plan is not allowed",
    Code.PLAN_FAILED: r"The plan failed",
    Code.CONFLICT: r"A plan with the key",
    Code.WORKER_LOST: r"(Turn|Call|The call) .*was tried \d+ times",
    Code.INVALID_INPUT: r"Unknown (agent|capability|model)|The schedule |No agent can take",
    Code.EXCEPTION: r"\w*(Error|Exception|Exit): ",
}


def code_of(state: str, error: str | None) -> Code | None:
    """Work out a failure's code from its message, since journal 1 stored no code."""
    if state != "failed":
        return Code.CANCELLED if state == "cancelled" else None
    text = (error or "")[:2000]
    return next(
        (code for code, wording in _WORDINGS.items() if re.match(wording, text)), Code.FAILED
    )


def _from_journal_1(event: Event) -> JournalEvent:
    """Convert an event of journal 1, which kept a reply as a chat completion message."""
    data = event.data
    if event.type == Drafted.type and "message" in data["reply"]:
        parts = reply_parts(data["reply"]["message"], data["data"].get("model"))
        event = replace(event, data=data | {"reply": data["reply"] | {"parts": parts}})
    try:
        return typed(event)
    except ValueError:
        if CLASSES[event.type].reserved and event.type not in _ADDED_IN_JOURNAL_2:
            raise
        return Custom.of(event)  # A capability wrote it, and its data was not checked.


def upgrade_batch(progress: sqlite3.Connection) -> None:
    """Upgrade a batch's progress file, which had only its failures' messages, and no files."""
    columns = {column[1] for column in progress.execute("PRAGMA table_info(entries)")}
    if "code" in columns:
        return
    progress.execute("BEGIN")
    for column in ("code", "reached", "files"):
        progress.execute(f"ALTER TABLE entries ADD COLUMN {column}")
    failed = "SELECT key, error, allowance FROM entries WHERE error IS NOT NULL"
    for key, error, allowance in progress.execute(failed).fetchall():
        state = "cancelled" if error.startswith("Cancelled") else "failed"
        reached = allowance if allowance and f"cost limit of ${allowance:g} " in error else None
        values = (code_of(state, error), reached, key)
        progress.execute("UPDATE entries SET code = ?, reached = ? WHERE key = ?", values)
    progress.execute("COMMIT")


def load_call(stored: bytes) -> CallSpec:
    """Read a call from the ledger. Ledger 1 kept its approval and its purpose as flags."""
    call = from_json(stored)
    if not _CALL_FLAGS.isdisjoint(call):
        purpose = "review" if "review" in call else "plan" if "planned" in call else "turn"
        call |= {"purpose": purpose, "approval": _approval(call)}
    return CallSpec.load(call)


def _approval(call: dict[str, Any]) -> Approval:
    approval, by = Approval(arguments_final="hooked" in call), call.get("approved_by")
    if "approved" in call:
        # The flags don't tell a plan's approval from the call's own, so take the narrower one.
        stage = Stage.PLANNED if "planned" in call else Stage.APPROVED
        return approval.replace(stage=stage, by=by, definition=call["approved"])
    if "must_ask" in call:
        return approval.replace(stage=Stage.LAPSED, reason=call["must_ask"])
    if "waived" in call:
        granted = {"by": by, "definition": call["definition"], "reason": call["waived"]}
        return approval.replace(stage=Stage.PROVISIONAL, **granted)
    return approval

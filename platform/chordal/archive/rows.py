"""From a finished task to its rows. The journal is exact; the rest are views of it."""

import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC
from typing import Any

from msgspec import DecodeError, Raw
from msgspec.json import Decoder
from pydantic_core import from_json, to_json
from sqlalchemy import RowMapping, Table

from chordal.archive import tables
from chordal.archive.database import storable
from chordal.core.errors import ChordalError
from chordal.core.events import (
    Called,
    Drafted,
    Handed,
    Held,
    JournalEvent,
    Replied,
    Returned,
    Spawned,
    Spent,
)
from chordal.core.hold import Decision, Hold
from chordal.core.journal import FORMAT
from chordal.core.limits import Usage
from chordal.core.task import SEARCHED_ERROR_CHARS, Summary, labels
from chordal.core.task_state import TaskState
from chordal.migration import code_of, load_event

# Most journals are too short to repeat themselves, so the compressor starts with their usual
# phrases. Stored journals can't be read without these exact bytes: a change needs a new format.
_PHRASES = (
    b'"held","",{"hold":{"id":"","kind":"approval","task_id":"","reason":"its effect is external '
    b'and autonomy is cautious","definition":"","created_at":"","expires_at":"'
    b'"decided","",{"decision":{"hold_id":"","verdict":"approved","by":"","note":"'
    b'"submitted","",{"task":{"id":"","request":{"prompt":"","tenant":"","conversation":"'
    b'"offered","1",{"capabilities":{"read_file":"","write_file":"","list_directory":"'
    b'"tool_calls":[{"id":"call_","type":"function","function":{"name":"","arguments":"{\\"'
    b'"called","1.0",{"capability":"","arguments":{"path":"'
    b'"returned","1.0",{"content":"","error":true,"seconds":0.0'
    b'"replied","1",{"message":{"role":"assistant","content":null},"model":"'
    b'"finished","",{"outcome":{"state":"succeeded","output":"","turns":2,'
    b'"usage":{"prompt_tokens":1,"completion_tokens":1,"total_tokens":1,"cost":0.000'
)
_EVENTS = Decoder(list[tuple[str, str, Raw, float]])


def pack(events: Sequence[JournalEvent]) -> bytes:
    compressor = zlib.compressobj(level=3, zdict=_PHRASES)
    text = to_json([(event.type, event.step, event.stored, event.at) for event in events])
    return bytes([FORMAT]) + compressor.compress(text) + compressor.flush()


def unpack(packed: bytes) -> list[JournalEvent]:
    if packed[0] > FORMAT:
        raise ChordalError("This task was archived by a newer Chordal. Upgrade to read it.")
    text = zlib.decompressobj(zdict=_PHRASES).decompress(packed[1:])
    try:
        stored = _EVENTS.decode(text)
    except DecodeError:  # Such as for NaN, which is not strictly JSON.
        stored = from_json(text)
    return [load_event(*fields) for fields in stored]


@dataclass
class _Calls:
    calls: int = 0
    errors: int = 0
    seconds: float = 0.0


@dataclass
class _Work:
    """Of one agent, or of the whole task."""

    seconds: float = 0.0
    usage: list[Usage] = field(default_factory=list)
    calls: defaultdict[str, _Calls] = field(default_factory=lambda: defaultdict(_Calls))


def totals_of(first_agent: str, events: Sequence[JournalEvent]) -> list[dict[str, Any]]:
    """The task's rows of `task_totals`, without the task's sequence."""
    agents = _by_agent(first_agent, events)
    rows = [row for agent, work in agents.items() for row in _rows(agent, work, len(agents) == 1)]
    return rows if len(agents) == 1 else rows + _rows("", _whole([*agents.values()]), True)


def _by_agent(first_agent: str, events: Sequence[JournalEvent]) -> dict[str, _Work]:
    """Add up each agent's work. What a retry inherited, and subtasks' usage, are left out."""
    work, since, end = _Work(), events[0].at, events[-1].at
    agents = {storable(first_agent): work}
    calls: dict[str, _Calls] = {}
    spawned: dict[str, float] = {}
    drafts: dict[str, tuple[_Work, Usage]] = {}
    for event in events:
        step = event.step
        match event:
            case Handed():
                work.seconds += event.at - since
                work, since = agents.setdefault(storable(event.agent.name), _Work()), event.at
            case _ if event.inherited:
                continue
            case Called() if step not in calls:
                # A model can make up a name of any length, and an index can't hold that.
                calls[step] = work.calls[storable(event.capability[:255]) or "unnamed"]
                calls[step].calls += 1
            case Spawned():
                spawned[step] = event.at
            case Returned() if step in calls:
                calls[step].errors += event.error
                started = spawned.pop(step, None)
                calls[step].seconds += event.at - started if started else event.seconds or 0
            case Drafted():
                drafts[step] = work, event.facts.usage
            case Replied():
                work.usage.append(event.usage)
                drafts.pop(step, None)
            case Spent() if event.model:
                work.usage.append(event.usage)
    work.seconds += end - since
    for step in spawned.keys() & calls.keys():  # The task ended while these ran.
        calls[step].seconds += end - spawned[step]
    for payer, usage in drafts.values():  # The task ended while a hook had the reply.
        payer.usage.append(usage)
    return agents


def _whole(parts: Sequence[_Work]) -> _Work:
    whole = _Work()
    for work in parts:
        whole.seconds += work.seconds
        whole.usage += work.usage
        for capability, calls in work.calls.items():
            merged = whole.calls[capability]
            merged.calls += calls.calls
            merged.errors += calls.errors
            merged.seconds += calls.seconds
    return whole


def _rows(agent: str, work: _Work, whole: bool) -> list[dict[str, Any]]:
    usage = sum(work.usage, Usage())
    shared = {
        "agent": agent,
        "whole": whole,
        "tokens": usage.total_tokens,
        "cached_tokens": usage.cached_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "cost": usage.cost,
    }
    subjects = {"": _Calls(seconds=work.seconds), **work.calls}
    return [shared | vars(calls) | {"capability": name} for name, calls in subjects.items()]


Row = dict[str, Any]

_UNDECIDED = dict.fromkeys(
    ("verdict", "decided_by", "decided_at", "edited_arguments", "answer", "note")
)


def rows_of(task: TaskState) -> dict[Table, list[Row]]:
    """Return a task's rows by table, without the sequence that it gets as it is stored.

    The holds and calls that a retry inherited have their rows under its origin.
    """
    holds = [event.hold for event in task.find(Held) if not event.inherited]
    totals = totals_of(task.task.agent.name, task.events)
    return {
        tables.tasks: [_task(task)],
        tables.labels: [
            {"key": k, "value": v} for k, v in labels(task.task.request.metadata).items()
        ],
        tables.journals: [{"events": pack(task.events)}],
        tables.holds: [_hold(hold, task.decisions.get(hold.id)) for hold in holds],
        tables.call_counts: _call_counts(totals),
        tables.task_totals: totals,
    }


def summary_of(row: RowMapping) -> Summary:
    fields = dict(row)
    fields["code"] = row["code"] or code_of(row["state"], row["error"])
    fields["user"], fields["metadata"] = row["end_user"], _loaded(row["metadata"]) or {}
    return Summary.load(fields | {"usage": Usage.load(fields)})


def _storable_row(row: Row) -> Row:
    return {name: storable(cell) if isinstance(cell, str) else cell for name, cell in row.items()}


def _task(task: TaskState) -> Row:
    row = vars(task.summary) | vars(task.usage)
    del row["usage"]
    row["end_user"], row["metadata"] = row.pop("user"), _json(row["metadata"] or None)
    row["prompt_lower"] = row["prompt"].lower()
    row["error_lower"] = row["error"] and row["error"][:SEARCHED_ERROR_CHARS].lower()
    row["origin"] = task.task.origin and task.task.origin.id
    row["idempotency_key"] = task.task.request.idempotency_key
    return _storable_row(row)


def _hold(hold: Hold, decision: Decision | None) -> Row:
    row: Row = {
        "id": hold.id,
        "kind": hold.kind,
        "step": hold.step,
        "capability": hold.capability,
        "arguments": _json(hold.arguments),
        "reason": hold.reason,
        "created_at": hold.created_at.astimezone(UTC),
    }
    return _storable_row(row | (_decision(decision) if decision else _UNDECIDED))


def _decision(decision: Decision) -> Row:
    return {
        "verdict": decision.verdict,
        "decided_by": decision.by,
        "decided_at": decision.at.astimezone(UTC),
        "edited_arguments": _json(decision.arguments),
        "answer": _json(decision.value),
        "note": decision.note,
    }


def _json(value: Any) -> str | None:
    """JSON that PostgreSQL takes: no NUL, NaN or infinity."""
    if value is None:
        return None
    text = to_json(value, inf_nan_mode="strings").decode()
    # An escaped backslash is matched too, so that a `u0000` after it is left alone.
    return re.sub(r"(\\\\)|\\u0000", lambda match: match[1] or "\ufffd", text)


def _loaded(cell: Any) -> Any:
    """PostgreSQL's driver reads JSON itself."""
    return from_json(cell) if isinstance(cell, str) else cell


def _call_counts(totals: list[Row]) -> list[Row]:
    columns = ("capability", "calls", "errors", "seconds")
    of_calls = (row for row in totals if row["whole"] and row["calls"])
    return [{name: row[name] for name in columns} for row in of_calls]

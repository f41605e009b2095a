"""The secret scan. It stands at the ledger's door, which all that a worker stores must pass."""

from collections.abc import Sequence

from pydantic_core import from_json, to_json, to_jsonable_python

from chordal.core import journal
from chordal.core.hold import Hold
from chordal.core.journal import Event
from chordal.core.secrets import Secrets
from chordal.ledger.entries import encode

# The record of what was asked for and what ran must stay true.
_VERBATIM = (journal.SUBMITTED, journal.CALLED, journal.WAITING)


def screen_events(secrets: Secrets, events: Sequence[Event]) -> bytes:
    """The encoded events. Ahead of each that held a secret stands an event that says so."""
    encoded = encode(events)
    if not secrets.occur_in(encoded):
        return encoded
    screened = []
    for event in events:
        found: set[str] = set()
        if event.type not in _VERBATIM:
            data = secrets.redact(to_jsonable_python(event.data), found)
            event = Event(event.type, event.step, data)
        screened += [*_report(found, event.type, event.step), event]
    return encode(screened)


def screen_hold(secrets: Secrets, hold: Hold) -> tuple[Hold, list[Event]]:
    found: set[str] = set()
    reason, preview, choices = secrets.redact([hold.reason, hold.preview, hold.choices], found)
    hold = hold.replace(reason=reason, preview=preview, choices=tuple(choices))
    return hold, _report(found, journal.HELD, hold.step)


def screen_json(secrets: Secrets, encoded: bytes) -> bytes:
    return to_json(secrets.redact(from_json(encoded))) if secrets.occur_in(encoded) else encoded


def _report(found: set[str], type: str, step: str) -> list[Event]:
    return [Event(journal.REDACTED, step, {"names": sorted(found), "from": type})] if found else []

"""What scripts did in Notion, as the proxy saw it. It is worked out from the journal."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from chordal import Event
from chordal_capabilities.wording import listed

READ = "notion_read"  # ids: those that the call had not read before.
SENDING = "notion_sending"  # key, request, ids. Written first, so a crash can't hide a change.
CHANGED = "notion_changed"  # key, request, ids.
REJECTED = "notion_rejected"  # key, request, reason: the request changed nothing.
MAX_IDS = 50
"""How many the model is shown. The task's result has all."""


@dataclass
class Activity:
    read: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    uncertain: list[str] = field(default_factory=list)
    """Of changes that were sent and got no clear answer."""
    made: list[str] = field(default_factory=list)
    """The requests that changed something."""
    rejected: list[str] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, events: Iterable[Event]) -> Self:
        activity, pending = cls(), {}
        for event in events:
            data = event.data
            if event.type == READ:
                activity.read += data["ids"]
            elif event.type == SENDING:
                pending[data["key"]] = data
            elif event.type == CHANGED:
                pending.pop(data["key"], None)
                activity.changed += data["ids"]
                activity.made.append(data["request"])
            elif event.type == REJECTED:
                pending.pop(data["key"], None)
                activity.rejected.append(f"{data['request']}: {data['reason']}")
        activity.read = [*dict.fromkeys(activity.read)]
        activity.changed = [*dict.fromkeys(activity.changed)]
        activity.uncertain = [*{id: None for data in pending.values() for id in data["ids"]}]
        activity.unanswered = [data["request"] for data in pending.values()]
        return activity

    def __str__(self) -> str:
        made = f"Changed so far: {listed(self.changed, MAX_IDS)}, by {listed(self.made, MAX_IDS)}."
        unknown = f"It is not known whether this took effect: {listed(self.unanswered, MAX_IDS)}."
        parts = [made] * bool(self.made) + [unknown] * bool(self.unanswered)
        return " ".join(parts) or "Nothing in Notion was changed."

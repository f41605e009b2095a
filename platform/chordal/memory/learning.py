"""What each change in the archive does to the index."""

from collections.abc import Sequence

from chordal.archive.memories import Change
from chordal.core.memory import Experience, Note
from chordal.core.retrieval import Solved
from chordal.index.collection import Collection, Entry, point_id
from chordal.index.embedder import HOUR
from chordal.index.past import PastTasks, scope
from chordal.index.store import Layout, Where

NOTES = Layout("notes", keywords=("tenant",))


def solved(text: str, task: Experience) -> Solved:
    """Its answer stays out of the index: whoever finds the task reads that from the archive."""
    details = {"agents": list(task.agents), "worked": task.worked, "seconds": task.seconds}
    return Solved(text, task.capabilities if task.worked else (), task.tenant, task.id, details)


def learn_tasks(past: PastTasks, changes: Sequence[Change]) -> None:
    if gone := [change.id for change in changes if not change.memory]:
        past.forget(gone)
    if new := [solved(c.text, c.memory) for c in changes if isinstance(c.memory, Experience)]:
        past.learn(new)


def learn_notes(notes: Collection, changes: Sequence[Change]) -> None:
    if gone := [point_id(change.id) for change in changes if not change.memory]:
        notes.store.delete(Where(ids=gone))
    entries = [
        Entry(point_id(note.id), note.text, {"tenant": scope(note.tenant), "id": note.id})
        for change in changes
        if isinstance(note := change.memory, Note)
    ]
    notes.put(entries, keep_seconds=HOUR)
    notes.store.optimize()

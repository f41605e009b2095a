"""Similar tasks and notes. The index names them and the archive has the last word, so nothing
that was forgotten or erased comes back while an index lags."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from chordal.archive.memories import Memories
from chordal.core import memory
from chordal.core.agent import Agent
from chordal.core.memory import Approach, Experience, Note, Owner, Precedent, Recollection
from chordal.search.collection import Collection
from chordal.search.embeddings import Embedder
from chordal.search.history import PastTasks, owned_by, private_to, scope, user_scope
from chordal.search.ranking import clip, words
from chordal.search.stores import Hit, Where

SIMILAR = 0.3
"""The least closeness that makes a task or a note worth showing unasked."""
NEIGHBOURS = 200
"""How many tasks a route is judged on."""
NEAREST = 40
"""How many tasks a briefing is drawn from."""
WORKED, FAILED, NOTES = 3, 2, 3
"""How many of each a task starts with."""
T = TypeVar("T", Note, Experience)


class Reader(NamedTuple):
    """An agent that is shown memory. Another agent's answer may hold what that one's capabilities,
    files or instructions told it. So an agent sees only the tasks that it had a part in, and none
    that went beyond what it may call."""

    agent: str
    may_call: Callable[[str], bool]

    def sees(self, task: Experience) -> bool:
        return self.agent in task.agents and all(map(self.may_call, task.capabilities))

    def could_repeat(self, task: Precedent) -> bool:
        return self.agent in task.agents and all(map(self.may_call, task.approach))


def at_start(
    past: PastTasks,
    notes: Collection,
    archive: Memories,
    prompt: str,
    owner: Owner,
    reader: Reader,
) -> list[Recollection | Approach]:
    hits = _similar(past.tasks.near(prompt, NEAREST, private_to(owner)))
    near, ids = [_precedent(hit, owner) for hit in hits], []
    for worked, count in ((True, WORKED), (False, FAILED)):
        # Twice as many, since some may be hidden, gone or repeats.
        ids += [each.task_id for each in near if each.worked is worked][: 2 * count]
    tasks = _distinct(filter(reader.sees, _load(archive.experiences, owner, ids)))
    noted = [hit.payload["id"] for hit in _similar(notes.near(prompt, NOTES, _notes_for(owner)))]
    return [
        *_load(archive.notes, owner, noted),
        *_approaches(
            archive, [each for each in near if each.approach and reader.could_repeat(each)]
        ),
        *[task for task in tasks if task.worked][:WORKED],
        *[task for task in tasks if not task.worked][:FAILED],
    ]


def _approaches(archive: Memories, near: Sequence[Precedent]) -> Sequence[Approach]:
    """Return none for a single task, whose own record says as much."""
    kept = archive.remembered([each.task_id for each in near]) if len(near) > 1 else set()
    return memory.approaches(e for e in near if e.task_id in kept) if len(kept) > 1 else ()


def on_request(
    past: PastTasks, notes: Collection, archive: Memories, query: str, owner: Owner, limit: int
) -> list[Recollection]:
    """Search by words as well as meaning, since a query may be a name or a number."""
    noted = [each.payload["id"] for each in notes.search(query, limit, _notes_for(owner))]
    tasks = [e.payload["task_id"] for e in past.similar(query, owner.tenant, limit, owner.user)]
    return [*_load(archive.notes, owner, noted), *_load(archive.experiences, owner, tasks)]


def route(
    past: PastTasks, embedder: Embedder, prompt: str, owner: Owner, agents: Sequence[Agent]
) -> memory.Route:
    """Judge the agents by all of the tenant's tasks, or each user would have to try them anew."""
    hits = past.tasks.around(prompt, NEIGHBOURS, owned_by(owner.tenant))
    about = (clip(f"{words(a.name)}: {a.description or a.system or ''}") for a in agents)
    fits = embedder.closeness(
        np.array([*map(embedder.description, about)]) @ past.tasks.vector(prompt)
    )
    by_name = dict(zip((agent.name for agent in agents), fits.tolist(), strict=True))
    return memory.choose(by_name, [_precedent(hit, owner) for hit in hits])


def _precedent(hit: Hit, owner: Owner) -> Precedent:
    own = hit.payload["user"] == user_scope(owner.user)
    return Precedent(hit.payload["task_id"], closeness=hit.score, own=own, **hit.payload["details"])


def _notes_for(owner: Owner) -> Where:
    """The user's own notes, and those for the whole tenant."""
    users = sorted({user_scope(None), user_scope(owner.user)})
    return Where({"tenant": scope(owner.tenant)}, any_of=[("user", users)])


def _similar(hits: Iterable[Hit]) -> list[Hit]:
    return [hit for hit in hits if hit.score >= SIMILAR]


def _load(
    read: Callable[[Owner, int, list[str]], list[T]], owner: Owner, ids: list[str]
) -> list[T]:
    found = {each.id: each for each in read(owner, len(ids), ids)} if ids else {}
    return [found[id] for id in ids if id in found]


def _distinct(tasks: Iterable[Experience]) -> list[Experience]:
    first: dict[object, Experience] = {}
    for task in tasks:
        first.setdefault((task.prompt, task.capabilities, task.pitfalls, task.feedback), task)
    return [*first.values()]

"""Finished tasks, and what they say about the capabilities that a new one needs."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from chordal.core.memory import UNRELATED, Owner, Solved
from chordal.search.collection import BATCH, Backend, Entry, Found
from chordal.search.embeddings import HOUR, unit
from chordal.search.ranking import Scores, Terms, clip, standardized
from chordal.search.stores import EVERYWHERE, Layout, Payload, Point, Where, point_id

TASKS = Layout("tasks", keywords=("tenant", "capabilities", "solver", "user"))
"""`solver` is the tenant again if capabilities solved the task, so that only those tasks vote."""
PROFILES = Layout("profiles", keywords=("tenant", "user"))
"""A point for each tenant and capability: a sample of the tasks it helped, taken as one text.
`user` lists whose tasks those are, so that erasing a user reaches it."""

SAMPLE = 50
STORED_CHARACTERS = 500
PROFILE_TERMS = Terms(typical_length=200)
TWIN = 0.7
"""The closeness from which two tasks are nearly the same."""
STRAY_SHARE = 0.01
"""A share of the vote this small says next to nothing."""
PAR_TASKS = 10
"""A profile of this many tasks counts as much as a definition, and none counts twice as much."""


class Advice(NamedTuple):
    signals: Mapping[str, Mapping[str, float]]
    """For each capability with a history near the query, what each signal gives it."""
    proven: Collection[str]
    """The capabilities that solved what is nearly the same task."""


def scope(tenant: str | None) -> str:
    return "" if tenant is None else f"tenant:{tenant}"


def owned_by(tenant: str | None) -> Where:
    return Where({"tenant": scope(tenant)})


def user_scope(user: str | None) -> str:
    return "" if user is None else f"user:{user}"


def private_to(owner: Owner) -> Where:
    return Where({"tenant": scope(owner.tenant), "user": user_scope(owner.user)})


def _solved_by(tenant: str | None) -> Where:
    return Where({"tenant": scope(tenant), "solver": scope(tenant)})


class PastTasks:
    """Searches are safe from any thread. Let one thread in a worker learn and forget."""

    def __init__(self, backend: Backend) -> None:
        self.tasks = backend.collection(TASKS)
        self._profiles = backend.collection(PROFILES)

    def learn(self, solved: Iterable[Solved]) -> None:
        """Add tasks. Pass a batch, since each call rebuilds their capabilities' profiles."""
        entries = [_entry(task) for task in solved if clip(task.query)]
        replaced = self.tasks.store.payloads(Where(ids=[entry.id for entry in entries]))
        # Only workers that keep up need these vectors, and an archive's worth would fill Redis.
        self.tasks.put(entries, keep_seconds=HOUR)
        self._rebuild([*replaced.values(), *(entry.payload for entry in entries)])
        self.tasks.store.optimize()

    def forget(self, task_ids: Iterable[str]) -> None:
        """Remove tasks. Pass at most a few thousand at a time."""
        where = Where(ids=[point_id(task_id) for task_id in task_ids])
        forgotten = self.tasks.store.payloads(where)
        # Profiles first, so that a repeat after a crash still finds what it has to undo.
        self._rebuild(forgotten.values(), without={p["task_id"] for p in forgotten.values()})
        self.tasks.store.delete(where)

    def clear(self) -> None:
        self._profiles.store.delete(EVERYWHERE)
        self.tasks.store.delete(EVERYWHERE)

    def similar(
        self, query: str, tenant: str | None, limit: int, user: str | None = None
    ) -> list[Found]:
        """Each payload has `task_id`, `query`, `capabilities` and `details`."""
        return self.tasks.search(query, limit, private_to(Owner(tenant, user)))

    def advice(self, query: str, tenant: str | None) -> Advice:
        """Score the capabilities by the solved tasks that are near the query.

        Profiles and votes only compare capabilities, and have a winner however far off the whole
        history is. So they count by how close the nearest solved task really is.
        """
        tasks = self.tasks.rank(query, _solved_by(tenant))
        closeness = [self.tasks.closeness(reading) for reading in tasks.readings]
        trust = min(1, (max(closeness, default=0) - UNRELATED) / (TWIN - UNRELATED))
        if trust <= 0:
            return Advice({}, ())
        voters = [standardized(reading.scores) for reading in tasks.readings]
        twins = [*tasks.readings[0].dense][:1] if closeness[0] >= TWIN else []
        payloads = self.tasks.store.payloads(Where(ids=set(twins).union(*voters)))
        used = {id: task["capabilities"] for id, task in payloads.items()}
        votes, fits = tasks.blend([_vote(each, used) for each in voters]), self._fits(query, tenant)
        signals = {
            name: {
                "profile": trust * fits.get(name, 0),
                "votes": trust * math.log1p(votes.get(name, 0) / STRAY_SHARE),
            }
            for name in fits.keys() | votes.keys()
        }
        return Advice(signals, {name for id in twins for name in used.get(id, ())})

    def _fits(self, query: str, tenant: str | None) -> dict[str, float]:
        """How well the nearest profiles fit, by their capabilities' names."""
        fit = standardized(self._profiles.rank(query, owned_by(tenant)).scores())
        return {
            profile["name"]: fit[id] * 2 * profile["tasks"] / (profile["tasks"] + PAR_TASKS)
            for id, profile in self._profiles.store.payloads(Where(ids=fit)).items()
        }

    def _rebuild(self, tasks: Iterable[Payload], without: Collection[str] = ()) -> None:
        """Make the profiles that these tasks bear on. They depend on no order of learning."""
        points, emptied = [], []
        for tenant, name in {(t["tenant"], name) for t in tasks for name in t["capabilities"]}:
            id = point_id(repr((tenant, name)))
            where = Where({"tenant": tenant, "capabilities": name})
            sample = self.tasks.store.sample(where, SAMPLE + len(without))
            sample = [task for task in sample if task[1]["task_id"] not in without][:SAMPLE]
            if not sample:
                emptied.append(id)
                continue
            dense = unit(np.sum([vector for vector, _ in sample], axis=0))
            sparse = PROFILE_TERMS.of_document(" ".join(task["query"] for _, task in sample))
            users = sorted({task["user"] for _, task in sample})
            payload = {"tenant": tenant, "user": users, "name": name, "tasks": len(sample)}
            points.append(Point(id, dense, sparse, payload))
        for start in range(0, len(points), BATCH):
            self._profiles.store.upsert(points[start : start + BATCH])
        if emptied:
            self._profiles.store.delete(Where(ids=emptied))


def _entry(task: Solved) -> Entry:
    query, names = clip(task.query), sorted(set(task.capabilities))
    payload = {
        "tenant": scope(task.tenant),
        "user": user_scope(task.user),
        "task_id": task.task_id,
        "query": clip(query, STORED_CHARACTERS),
        "capabilities": names,
        "details": dict(task.details or {}),
        **({"solver": scope(task.tenant)} if names else {}),
    }
    return Entry(point_id(task.task_id or repr((task.tenant, query, names))), query, payload)


def _vote(voters: Scores, used: Mapping[int, Iterable[str]]) -> dict[str, float]:
    """Each capability's share of the nearest tasks, of which the nearer count for more."""
    weights = {id: math.exp(score) for id, score in voters.items()}
    total = sum(weights.values())
    shares: dict[str, float] = {}
    for id, weight in weights.items():
        for name in used.get(id, ()):
            shares[name] = shares.get(name, 0) + weight / total
    return shares

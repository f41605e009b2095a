"""Finished tasks, and what they say about the capabilities that a new one needs."""

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from chordal.core.retrieval import Solved
from chordal.index.backend import Backend
from chordal.index.collection import BATCH, Entry, Found, point_id
from chordal.index.embedder import HOUR, unit
from chordal.index.fusion import Scores, standardized
from chordal.index.store import EVERYWHERE, Layout, Payload, Point, Where
from chordal.index.text import Terms, clip

TASKS = Layout("tasks", keywords=("tenant", "capabilities", "solver"))
"""`solver` is the tenant again if capabilities solved the task, so that only those tasks vote."""
PROFILES = Layout("profiles", keywords=("tenant",))
"""A point for each tenant and capability: a sample of the tasks it helped, taken as one text."""

SAMPLE = 50
STORED_CHARACTERS = 500
PROFILE_TERMS = Terms(typical_length=200)
TWIN = 0.7
"""The closeness from which two tasks are nearly the same."""
STRAY_SHARE = 0.01
"""A share of the vote this small says next to nothing."""


def scope(tenant: str | None) -> str:
    return "" if tenant is None else f"tenant:{tenant}"


def owned_by(tenant: str | None) -> Where:
    return Where({"tenant": scope(tenant)})


def _solved_by(tenant: str | None) -> Where:
    return Where({"solver": scope(tenant)})


class PastTasks:
    """Searches are safe from any thread. Let one thread in a worker learn and forget."""

    def __init__(self, backend: Backend) -> None:
        self.tasks = backend.collection(TASKS)
        self._profiles = backend.collection(PROFILES)

    def learn(self, solved: Iterable[Solved]) -> None:
        """Pass a batch at a time: each capability's profile is rebuilt once for a call."""
        entries = [_entry(task) for task in solved if clip(task.query)]
        replaced = self.tasks.store.payloads(Where(ids=[entry.id for entry in entries]))
        # Only workers that keep up need these vectors, and an archive's worth would fill Redis.
        self.tasks.put(entries, keep_seconds=HOUR)
        self._rebuild([*replaced.values(), *(entry.payload for entry in entries)])
        self.tasks.store.optimize()

    def forget(self, task_ids: Iterable[str]) -> None:
        """Pass at most a few thousand at a time."""
        where = Where(ids=[point_id(task_id) for task_id in task_ids])
        forgotten = self.tasks.store.payloads(where)
        # Profiles first, so that a repeat after a crash still finds what it has to undo.
        self._rebuild(forgotten.values(), without={p["task_id"] for p in forgotten.values()})
        self.tasks.store.delete(where)

    def clear(self) -> None:
        self._profiles.store.delete(EVERYWHERE)
        self.tasks.store.delete(EVERYWHERE)

    def similar(self, query: str, tenant: str | None, limit: int) -> list[Found]:
        """Each payload has `task_id`, `query`, `capabilities` and `details`."""
        return self.tasks.search(query, limit, owned_by(tenant))

    def advice(self, query: str, tenant: str | None) -> dict[str, dict[str, float]]:
        """For each capability with a history near the query, what each signal gives it."""
        where = owned_by(tenant)
        profiles = self._profiles.rank(query, where, payloads=True)
        if not profiles.payloads:
            return {}
        fit = standardized(profiles.scores())
        tasks = self.tasks.rank(query, _solved_by(tenant), payloads=True)
        votes = tasks.blend([_vote(reading.scores, tasks.payloads) for reading in tasks.readings])
        return {
            payload["name"]: {
                "profile": fit.get(id, 0),
                "votes": math.log1p(votes.get(payload["name"], 0) / STRAY_SHARE),
            }
            for id, payload in profiles.payloads.items()
        }

    def proven(self, query: str, tenant: str | None) -> set[str]:
        """The capabilities that solved what is nearly the same task."""
        near = self.tasks.near(query, 1, _solved_by(tenant))
        return set(near[0].payload["capabilities"] if near and near[0].score >= TWIN else ())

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
            points.append(Point(id, dense, sparse, {"tenant": tenant, "name": name}))
        for start in range(0, len(points), BATCH):
            self._profiles.store.upsert(points[start : start + BATCH])
        if emptied:
            self._profiles.store.delete(Where(ids=emptied))


def _entry(task: Solved) -> Entry:
    query, names = clip(task.query), sorted(set(task.capabilities))
    payload = {
        "tenant": scope(task.tenant),
        "task_id": task.task_id,
        "query": clip(query, STORED_CHARACTERS),
        "capabilities": names,
        "details": dict(task.details or {}),
        **({"solver": scope(task.tenant)} if names else {}),
    }
    return Entry(point_id(task.task_id or repr((task.tenant, query, names))), query, payload)


def _vote(scores: Scores, payloads: Mapping[int, Payload]) -> dict[str, float]:
    """Each capability's share of the nearest tasks, of which the nearer count for more."""
    weights = {id: math.exp(score) for id, score in standardized(scores).items()}
    total = sum(weights.values())
    shares: dict[str, float] = {}
    for id, weight in weights.items():
        for name in payloads[id]["capabilities"]:
            shares[name] = shares.get(name, 0) + weight / total
    return shares

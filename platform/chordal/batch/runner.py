"""Keeping a window of rows in flight, within a budget. Each task is noted before it is sent."""

import json
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from chordal.batch.files import Entry, ProgressFile
from chordal.client import Client
from chordal.core.errors import Code, InvalidInput, NotFound, QueueFull
from chordal.core.limits import Limits
from chordal.core.task import Outcome, Request, State

MARGIN = 2
"""Beside other rows, a row needs room for this many times its expected cost."""
GROWTH = 1.1
"""A row that outgrew its allowance goes on only with at least this many times as much."""


@dataclass
class BatchBudget:
    most: float
    spent: float
    highest_cost: float = 0
    largest: int = 0
    samples: int = 0

    def learn(self, entry: Entry) -> None:
        if entry.cost or entry.state == "succeeded":
            self.highest_cost = max(self.highest_cost, entry.cost)
            self.largest = max(self.largest, entry.size)
            self.samples += 1

    def allowance(self, entry: Entry, in_flight: list[Entry], window: int) -> float | None:
        """Return the row's share of the budget, or None if the row can't start now."""
        # Few rows say little about the next, so the window opens as they come in.
        window = min(window, max(1, self.samples))
        if len(in_flight) >= window:
            return None
        free = self.most - self.spent - sum(each.allowance or self.most for each in in_flight)
        expected = self.highest_cost * max(1, entry.size / (self.largest or entry.size))
        if entry.outgrown:  # Perhaps at no cost, by a prompt that was refused unsent.
            expected = max(expected, (entry.allowance or 0) * GROWTH)
        if free <= 0 or free * (1 + 1e-9) < expected * (MARGIN if in_flight else 1):
            return None
        return min(free, max(expected * MARGIN, free / (window - len(in_flight))))


WINDOW = 32
_UNLIMITED = 1e9


@dataclass
class Tally:
    rows: int
    succeeded: int = 0
    failed: int = 0
    """Bad rows too."""
    reused: int = 0
    """Those of `succeeded` that an earlier run had finished."""
    held: int = 0
    rate_limited: bool = False
    """Whether no row ends just now, while turns wait for a model's rate limit."""
    cost: float = 0
    """In US dollars, with earlier runs."""
    stopped: Literal["budget", "held"] | None = None
    """Why rows are left."""

    @property
    def left(self) -> int:
        return self.rows - self.succeeded - self.failed


@dataclass(frozen=True)
class RunOptions:
    window: int = WINDOW
    max_cost: float | None = None
    wait: bool = False
    on_progress: Callable[[Tally], object] | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.window <= 1000:
            raise InvalidInput("The concurrency must be from 1 to 1,000.")
        Limits.parse({"cost": self.max_cost}, "The batch's budget")


def combined(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A row's task has the batch's files, and then its own."""
    return shared | own | {"files": [*(shared.get("files") or ()), *own.get("files", ())]}


def _when_there_is_room(submit: Callable[[], str]) -> str:
    while True:
        try:
            return submit()
        except QueueFull:  # The tenant's tasks, which may be the batch's own, will make room.
            time.sleep(0.1)


class Runner:
    def __init__(
        self,
        client: Client,
        progress: ProgressFile,
        stage: str,
        rows: int,
        shared: dict[str, Any],
        options: RunOptions,
    ) -> None:
        self._shared = shared
        self._client, self._progress, self._stage, self._options = client, progress, stage, options
        self._tally = Tally(rows, cost=progress.spent())
        self._budget = BatchBudget(options.max_cost, self._tally.cost) if options.max_cost else None
        self._in_flight: dict[str, Entry] = {}
        """By task id."""
        self._requests: dict[str, Request] = {}
        """By key, of the rows that this run has reached and not finished."""
        self._ready: deque[Entry] = deque()
        self._quiet_since = time.monotonic()

    def run(self) -> Tally:
        for entry in self._progress.running():
            self._adopt(entry)
        if self._budget:
            if self._progress.fact("unpriced"):
                raise InvalidInput(
                    "An earlier run used a model with no known price, so the batch's cost is "
                    "unknown. Go on without a cost limit, or start afresh with another output."
                )
            for item in self._progress.items(self._stage):
                if item.entry:
                    self._budget.learn(item.entry)
        for item in self._progress.items(self._stage):
            if not item.entry:
                self._tally.failed += 1
            elif item.entry.state == "succeeded":
                self._tally.succeeded += 1
                self._tally.reused += 1
            elif item.entry.state == "running" or not self._tally.stopped:
                self._requests[item.entry.key] = Request.parse(
                    combined(self._shared, item.fields or {}), "The row"
                )
                if item.entry.state != "running":
                    self._ready.append(item.entry)
                    self._work(lambda: bool(self._ready))
        self._work(lambda: bool(self._ready or self._in_flight))
        self._report()
        return self._tally

    def _adopt(self, entry: Entry) -> None:
        """Take over a row that an earlier run had sent, or was about to send, when it ended."""
        assert entry.task
        try:
            if entry.task == entry.charged:
                entry.task = self._client.last_attempt(entry.task)
            self._client.outcomes([entry.task])
        except NotFound:
            entry.task = entry.charged
        if entry.task == entry.charged:
            entry.state = "failed" if entry.charged else "new"
        else:
            self._in_flight[str(entry.task)] = entry
        self._progress.save(entry)

    def _work(self, unfinished: Callable[[], bool]) -> None:
        while unfinished() and not self._tally.stopped:
            if self._ready and self._start(self._ready[0]):
                self._ready.popleft()
            elif self._ready and not self._in_flight:
                self._tally.stopped = "budget"
            elif self._in_flight:
                self._collect()

    def _start(self, entry: Entry) -> bool:
        if len(self._in_flight) >= self._options.window:
            return False
        request, allowance = self._requests[entry.key], None
        if self._budget:
            allowance = self._budget.allowance(
                entry, [*self._in_flight.values()], self._options.window
            )
            if allowance is None:
                return False
        limits = filter(None, (allowance, self._own_limit(request)))
        # A retry would otherwise keep the allowance of the attempt before it.
        limit = min(limits, default=_UNLIMITED if entry.allowance else None)
        entry.state, entry.allowance = "running", allowance and limit
        try:
            entry.task = self._retry(entry, limit) or self._submit(entry, request, limit)
            self._in_flight[entry.task] = entry
        except InvalidInput as error:
            if not entry.charged:  # The row was checked, so the next would fare no better.
                raise
            entry.state, entry.error = "failed", f"{entry.error} {error}"
            self._count(entry)
        self._progress.save(entry)
        return True

    def _own_limit(self, request: Request) -> float | None:
        return request.limits.cost or self._client.catalog().agent(request.agent).limits.cost

    def _retry(self, entry: Entry, limit: float | None) -> str | None:
        """Continue a row's failed task, so that its turns and calls are not repeated."""
        if not entry.charged:
            return None
        self._progress.save(entry)
        try:
            if (last := self._client.last_attempt(entry.charged)) != entry.charged:
                return last
            secrets = self._shared.get("secrets")
            return _when_there_is_room(
                lambda: self._client.retry(last, limits={"cost": limit}, secrets=secrets)
            )
        except NotFound:
            return None

    def _submit(self, entry: Entry, request: Request, limit: float | None) -> str:
        entry.task = str(uuid.uuid5(self._progress.id, f"{entry.key} {entry.charged}"))
        self._progress.save(entry)
        request = request.replace(limits=request.limits.replace(cost=limit))
        return _when_there_is_room(lambda: self._client.submit_request(request, entry.task))

    def _collect(self) -> None:
        outcomes = self._client.outcomes([*self._in_flight])
        for task_id, outcome in outcomes.items():
            self._settle(self._in_flight.pop(task_id), outcome)
        quiet = time.monotonic() - self._quiet_since
        if outcomes:
            self._quiet_since, self._tally.held = time.monotonic(), 0
            self._tally.rate_limited = False
        elif quiet > 1:
            self._tally.rate_limited = bool(self._client.status()["rate_limited"])
            self._tally.held = sum(bool(self._client.holds(task_id=id)) for id in self._in_flight)
            if self._tally.held == len(self._in_flight) and not self._options.wait:
                self._tally.stopped = "held"
        self._report()
        if not outcomes:
            time.sleep(min(0.5, 0.005 + quiet / 10))

    def _settle(self, entry: Entry, outcome: Outcome) -> None:
        cost = outcome.usage.cost or 0
        if outcome.usage.cost is None and outcome.usage.total_tokens:
            self._progress.note("unpriced", True)
        entry.state = "succeeded" if outcome.state is State.SUCCEEDED else "failed"
        entry.charged, entry.cost = entry.task, entry.cost + cost
        entry.output, entry.error = json.dumps(outcome.output), outcome.error
        entry.code, entry.reached = outcome.code, outcome.limit
        listed = [file.listed() for file in outcome.files]
        entry.files = json.dumps(listed) if listed else None
        self._progress.save(entry)
        self._tally.cost += cost
        if self._budget:
            self._budget.spent += cost
            self._budget.learn(entry)
            if outcome.code == Code.NO_PRICE:
                raise InvalidInput(f"The batch can't keep to its budget. {outcome.error}")
        if request := self._requests.get(entry.key):
            if entry.outgrown and entry.allowance != self._own_limit(request):
                self._ready.append(entry)  # It cost more than its allowance. It may get more.
            else:
                self._count(entry)

    def _count(self, entry: Entry) -> None:
        del self._requests[entry.key]
        self._tally.succeeded += entry.state == "succeeded"
        self._tally.failed += entry.state == "failed"

    def _report(self) -> None:
        if self._options.on_progress:
            self._options.on_progress(self._tally)

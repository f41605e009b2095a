"""What comes before a task's first request: waiting its turn, approval, and what to offer."""

import logging
import time
from collections.abc import Callable, Sequence

from chordal.core import journal
from chordal.core.agent import MAX_OFFERED
from chordal.core.catalog import Catalog, Search
from chordal.core.errors import InvalidInput, Unavailable
from chordal.core.hold import Hold
from chordal.core.hook import Hook, Turn
from chordal.core.policy import Policy
from chordal.core.progress import Progress
from chordal.core.task import State, Task
from chordal.engine import resuming
from chordal.engine.moves import Move, Wait
from chordal.engine.stores import Stores

NEIGHBOURS = 20
"""How far back to look among the tasks that share a key or a conversation."""
logger = logging.getLogger(__name__)


def patiently(progress: Progress) -> Wait:
    """A wait that grows with the time waited, so that long waits cost little."""
    return Wait(min(10, max(0.05, (time.time() - progress.created) / 10)))


class Opening:
    def __init__(self, stores: Stores, policy: Policy, search: Callable[[], Search]) -> None:
        self._stores = stores
        self._policy = policy
        self._search = search

    def begin(self, turn: Turn, hooks: Sequence[Hook]) -> Move | None:
        """Returns a move if the task can't go to the model yet, or never will."""
        task = turn.progress.task
        if move := self._behind_others(turn.progress) or self._approval(turn):
            return move
        if task.origin and task.origin.turns:
            return resuming.inherit(self._stores, self._policy, turn, task.origin)
        catalog = self._stores.catalog.current()
        if not catalog.published and (task.request.plan or task.named or task.search):
            logger.info("Task %s waits for the first capability worker to start.", task.id)
            return patiently(turn.progress)
        if task.request.plan:
            turn.record(journal.OFFERED, {"capabilities": {}})
            return None
        for hook in hooks:
            hook.initialize(turn)
        offered = {name: catalog.capability(name).hash for name in self._choose(task, catalog)}
        turn.record(journal.OFFERED, {"capabilities": offered})
        return None

    def _behind_others(self, progress: Progress) -> Move | None:
        try:
            if twins := self._stores.earlier(progress, "idempotency_key", NEIGHBOURS):
                if outcome := twins[0].outcome:
                    return outcome.replace(original=outcome.original or twins[0].task.id)
            elif all(
                task.outcome for task in self._stores.earlier(progress, "conversation", NEIGHBOURS)
            ):
                return None
        except Unavailable as error:
            logger.warning("Task %s waits for the archive. %s", progress.task.id, error)
        return patiently(progress)

    def _approval(self, turn: Turn) -> Move | None:
        progress, request = turn.progress, turn.progress.task.request
        if not request.require_approval or request.plan:  # A plan has its own hold.
            return None
        if decision := next(iter(progress.decisions.values()), None):
            if decision.verdict == "approved":
                return None
            return progress.ending(State.FAILED, error=f"The task was {decision}.")
        return Hold.open(
            turn.scope,
            str(turn.number),
            self._policy.hold_seconds,
            kind="approval",
            arguments=request.model_dump(mode="json", exclude_defaults=True, exclude={"context"}),
            reason="it was submitted with require_approval",
            approvers=self._policy.approvers_of(None),
        )

    def _choose(self, task: Task, catalog: Catalog) -> list[str]:
        named = task.named
        if len(named) > MAX_OFFERED:
            raise InvalidInput(
                f"The task names {len(named)} capabilities; the limit is {MAX_OFFERED}."
            )
        if not (count := min(task.search, MAX_OFFERED - len(named))):
            return list(named)

        def allowed(name: str) -> bool:
            return name not in named and not self._policy.denies(name)

        matches = self._search().search(catalog, task.request.text, count, allowed)
        return [*named, *(match.name for match in matches)]

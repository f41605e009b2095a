"""Who may approve a hold, and counting the approvals of one that needs several people."""

import asyncio
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from chordal import wrapping
from chordal.concurrency import in_thread, settled
from chordal.core.call import Call
from chordal.core.errors import Forbidden, InvalidInput
from chordal.core.events import Endorsed
from chordal.core.hold import Decision, Hold
from chordal.core.policy import Policy
from chordal.core.task import Scope
from chordal.engine.lifecycle import call_in
from chordal.engine.stores import Stores
from chordal.process import exit_if_forked

if TYPE_CHECKING:
    from chordal.engine.hooks import UserCode

FUNCTION_SECONDS = 30
logger = logging.getLogger(__name__)


class HoldOpener:
    """Opens every hold, and first asks the policy's function who may approve it."""

    def __init__(self, stores: Stores, policy: Policy, code: "UserCode") -> None:
        self._stores = stores
        self._code = code
        self._functions = {rule.function for rule in policy.approvers.values() if rule.function}

    async def check(self) -> None:
        """Raises `InvalidInput` if the policy names a function that isn't there."""
        for reference in self._functions:
            if not callable(await in_thread(self._code.find, reference)):
                raise InvalidInput(
                    f"The policy's approvers name {reference}, which is no function."
                )

    async def open(self, task_id: str, step: str) -> None:
        found = await self._stores.queries.unopened_hold(task_id, step) if self._functions else None
        named = await self._with_approvers(*found) if found and found[1].approvers_from else None
        await self._stores.ledger.park(task_id, step, named)

    async def _with_approvers(self, scope: Scope, hold: Hold) -> Hold:
        """Add the approvers that the policy's function names.

        If the function fails, only the people whom the rule itself names may approve.
        """
        assert hold.approvers_from
        wrapping.scope.set(scope)
        call = call_in(scope, hold.step, hold.capability or "")
        try:
            function = await in_thread(self._code.find, hold.approvers_from)
            async with asyncio.timeout(FUNCTION_SECONDS):
                arguments = hold.model_copy(deep=True).arguments
                names = await in_thread(_ask, function, call, arguments)
        except (Exception, SystemExit) as error:
            logger.exception("%s failed for hold %s.", hold.approvers_from, hold.id)
            problem = f"its approvers can't be found, since that raised {type(error).__name__}"
            return hold.replace(reason=f"{hold.reason}; {problem}")
        return hold.replace(approvers=tuple(dict.fromkeys((*hold.approvers, *names))))


def _ask(function: Any, call: Call, arguments: dict[str, Any]) -> list[str]:
    """Call the function. Its result is read inside the wrapper too, since a query set is lazy."""
    with wrapping.wrapped(), exit_if_forked():
        return _names(settled(function(call, arguments)))


def _names(returned: Any) -> list[str]:
    """A name may be a number, as a task's `user` may."""
    many = isinstance(returned, Iterable) and not isinstance(returned, str | bytes)
    names = [name for name in (returned if many else [returned]) if name is not None]
    if wrong := [name for name in names if type(name) is not int and not isinstance(name, str)]:
        raise TypeError(f"an approver's name is text or a number, not {type(wrong[0]).__name__}")
    return [*map(str, names)]


def check(hold: Hold, decision: Decision) -> None:
    """Raises unless the hold's rule allows this decision. Anyone may deny."""
    if decision.verdict == "denied":
        return
    if decision.by in hold.barred:
        raise Forbidden(f"{decision.by} asked for this, and so may not approve hold {hold.id}.")
    if (hold.approvers or hold.approvers_from) and decision.by not in hold.approvers:
        who = f"only {' or '.join(hold.approvers)}" if hold.approvers else "nobody"
        raise Forbidden(f"The policy lets {who} approve hold {hold.id}, not {decision.by}.")
    if decision.arguments is not None and (hold.approvers_from or hold.people > 1):
        raise InvalidInput(
            f"Hold {hold.id} can't be edited, since who approves it depends on its arguments. "
            "Deny it with a note, and the model will ask again."
        )


async def counted(stores: Stores, hold: Hold, decision: Decision) -> Decision:
    """Record one person's approval. It is `pending` until enough people have given theirs.

    Each writes before reading, so of two who approve at once, at least one sees both.
    """
    if decision.by not in await _endorsers(stores, hold):
        endorsed = Endorsed(hold.id, decision.by, decision.note, step=hold.step)
        await stores.ledger.note(hold.task_id, endorsed)
    others = tuple(name for name in await _endorsers(stores, hold) if name != decision.by)
    missing = max(0, hold.people - 1 - len(others))
    verdict = "pending" if missing else decision.verdict
    return decision.replace(verdict=verdict, also_by=others, missing=missing)


async def with_progress(stores: Stores, hold: Hold) -> Hold:
    return hold.replace(approved_by=await _endorsers(stores, hold)) if hold.people > 1 else hold


async def _endorsers(stores: Stores, hold: Hold) -> tuple[str, ...]:
    events = (await stores.task(hold.task_id)).find(Endorsed)
    return tuple(dict.fromkeys(event.by for event in events if event.hold_id == hold.id))
